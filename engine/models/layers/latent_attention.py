"""Multi-head latent attention (DeepSeek-AI, 2024). All heads' keys and values follow from one latent a token.

It is computed in the absorbed form, which never makes those keys and values. Each query is taken into the
latent's space by its head's matrix for keys, and the weighted latents are taken out by the one for values.
Prompts use that form too. Expanding the latents would take them less arithmetic, but it rounds differently,
so a reply would depend on where its prompt was cut, and on what came from the cache.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from saltgate.engine.devices.shard import Shard
from saltgate.engine.formats.sizes import KVFormats, head_bytes
from saltgate.engine.models.layers.base import (
    CacheSpec,
    LayerCache,
    Mixer,
    MixerForward,
    why_heads_do_not_split,
)
from saltgate.engine.models.rope import Rope

if TYPE_CHECKING:
    from torch import Tensor

    from saltgate.engine.devices.placement import Placement
    from saltgate.engine.kernels.layout import AttentionBatch, PagedKV
    from saltgate.engine.kernels.reference.kernels import Product
    from saltgate.engine.models.builder import LayerBuilder

_NORM_EPSILON = 1e-6  # of the two norms within the layer, whatever the model's own is


@dataclass(frozen=True)
class LatentSpec(CacheSpec):
    """A RoPE key and a latent for each token, which are the keys and the values of a `PagedKV`."""

    rope_size: int
    latent_size: int

    is_replicated = True

    def page_bytes(self, block_size: int, formats: KVFormats) -> int:
        return block_size * sum(map(head_bytes, (self.rope_size, self.latent_size), formats))

    def allocate(self, pages: int, block_size: int, placement: Placement) -> LayerCache:
        return placement.allocate_kv(pages, 1, block_size, self.rope_size, self.latent_size)


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Mixer):
    """Ranks divide the heads. Each computes and caches the whole latent."""

    heads: int
    latent_size: int
    query_rank: int | None  # of the product that makes the queries, if that is in two factors
    key_size: int  # the channels of a head's key that come from the latent, and have no RoPE
    rope_size: int  # its further channels, which all heads share
    value_size: int
    rope: Rope
    is_interleaved: bool  # RoPE turns neighbouring channels together
    has_bias: bool = False

    def __post_init__(self) -> None:
        if self.latent_size % 2 or self.rope_size % 2:
            raise ValueError("kv_lora_rank and qk_rope_head_dim must be even")
        if self.rope.partial_rotary_factor != 1 or self.rope.mrope_section:
            raise ValueError("latent attention takes no partial_rotary_factor and no mrope_section")

    @property
    def cache(self) -> LatentSpec:
        return LatentSpec(self.rope_size, self.latent_size)

    def weight_count(self, hidden_size: int) -> int:
        queries = self.heads * (self.key_size + self.rope_size)
        to_queries = self.query_rank * (hidden_size + queries) if self.query_rank else hidden_size * queries
        others = hidden_size * (self.latent_size + self.rope_size + self.heads * self.value_size)
        return to_queries + others + self.unquantized_weight_count(hidden_size)

    def unquantized_weight_count(self, hidden_size: int) -> int:
        return self.latent_size * self.heads * (self.key_size + self.value_size)

    def context_multiplications(self, context: int) -> int:
        return self.heads * (2 * self.latent_size + self.rope_size) * context

    def why_not_split(self, ranks: int) -> str | None:
        return why_heads_do_not_split(ranks, self.heads, "attention", 1, "latent")

    def sharded(self, shard: Shard) -> Self:
        return replace(self, heads=shard.head_count(self.heads))

    def build(self, builder: LayerBuilder, layer: str, norm: str) -> MixerForward:
        name, hidden, weights = f"{layer}.self_attn", builder.hidden_size, builder.weights
        kernels, normed = builder.kernels, builder.norm(norm)
        reduce_queries, to_queries, to_rope_queries = self._query_products(builder, name)
        order = [*range(self.latent_size), *self._in_halves(self.latent_size)]
        rows = builder.of_each_head(f"{name}.kv_a_proj_with_mqa", "halves", order, 1, len(order))
        compress = weights.linear(rows, hidden, bias=self.has_bias)
        latent_norm = builder.norm_weight(f"{name}.kv_a_layernorm", self.latent_size)[None]
        into_latent, out_of_latent = self._latent_products(builder, name)
        values = builder.shard.heads(self.heads, self.value_size)
        columns = builder.columns(values)
        output = weights.linear({f"{name}.o_proj": hidden}, values.total, columns, bias=self.has_bias)
        rotations = builder.rotations(self.rope, self.rope_size)
        scale = (self.key_size + self.rope_size) ** -0.5 * self.rope.magnitude_of_all**2

        def forward(residual: Tensor, update: Tensor | None, kv: PagedKV, batch: AttentionBatch) -> Tensor:
            x, (table, indexed) = normed(residual, update), rotations.for_step(batch)
            kernels.store_latents(
                kernels.norm_heads(compress(x), latent_norm, _NORM_EPSILON), table, kv, indexed
            )
            reduced = reduce_queries(x)
            turned = kernels.rope_queries(to_rope_queries(reduced), table, kv, indexed)
            absorbed = into_latent(to_queries(reduced))
            return output(out_of_latent(kernels.attention(turned, kv, batch, scale, latent_queries=absorbed)))

        return forward

    def _query_products(self, builder: LayerBuilder, name: str) -> tuple[Product, Product, Product]:
        """The step that all queries share, and those from there to their channels without RoPE and with."""
        rank, size, linear = self.query_rank, self.key_size + self.rope_size, builder.weights.linear
        matrix, inputs = (f"{name}.q_b_proj", rank) if rank else (f"{name}.q_proj", builder.hidden_size)

        def to_part(part: str, channels: list[int]) -> Product:
            own = builder.rows(builder.shard.heads(self.heads, len(channels)))
            return linear(builder.of_each_head(matrix, part, channels, self.heads, size), inputs, own)

        parts = to_part("plain", [*range(self.key_size)]), to_part("rope", self._in_halves(self.key_size))
        if not rank:
            return lambda x: x, *parts
        down = linear({f"{name}.q_a_proj": rank}, builder.hidden_size, bias=self.has_bias)
        kernels, weight = builder.kernels, builder.norm_weight(f"{name}.q_a_layernorm", rank)
        return lambda x: kernels.add_rms_norm(down(x), None, weight, _NORM_EPSILON), *parts

    def _latent_products(self, builder: LayerBuilder, name: str) -> tuple[Product, Product]:
        """Each head's products into and out of the latent's space, which is rotated as the cache has it.

        They are never quantized, since the first sums along the rows of the checkpoint's matrix.
        """
        size, own = self.key_size + self.value_size, builder.shard.heads(self.heads).own
        whole = builder.weights.table(f"{name}.kv_b_proj", self.heads * size, self.latent_size)
        matrices = builder.as_cached(whole.view(self.heads, size, -1)[own.start : own.stop])
        for_keys, for_values = matrices[:, : self.key_size].mT, matrices[:, self.key_size :]
        return builder.weights.by_head(for_keys), builder.weights.by_head(for_values)

    def _in_halves(self, start: int) -> list[int]:
        """The RoPE channels from `start` on, in the kernels' order, where a pair has one in each half."""
        channels = range(start, start + self.rope_size)
        return [*channels[::2], *channels[1::2]] if self.is_interleaved else [*channels]
