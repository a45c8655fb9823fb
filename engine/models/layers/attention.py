"""Grouped-query attention with RoPE, over the whole context or a sliding window."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from saltgate.engine.devices.shard import Shard
from saltgate.engine.models.layers.base import (
    CacheSpec,
    KVSpec,
    Mixer,
    MixerForward,
    SharedKVSpec,
    why_heads_do_not_split,
)
from saltgate.engine.models.rope import QueryGrowth, Rope

if TYPE_CHECKING:
    from torch import Tensor

    from saltgate.engine.kernels.layout import AttentionBatch, PagedKV
    from saltgate.engine.kernels.reference.kernels import Kernels, NormedProduct, Product
    from saltgate.engine.models.builder import LayerBuilder
    from saltgate.engine.weights.outputs import Outputs

    _RopeKernel = Callable[[Tensor, Tensor, PagedKV, AttentionBatch], Tensor]


@dataclass(frozen=True, kw_only=True)
class Attention(Mixer):
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope | None
    scale: float
    window: int | None = None
    query_growth: QueryGrowth | None = None
    has_sinks: bool = False  # each head has a learned score, whose share of the softmax goes to no token
    has_bias: bool = False
    has_output_bias: bool = False
    has_head_norms: bool = False
    is_gated: bool = False  # in q_proj, each head's query is followed by as many gates for its result

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads")
        turned = self.rope.turned_channels(self.head_size) if self.rope else self.head_size
        if self.head_size % 2 or turned % 2 or not turned:
            raise ValueError("head_dim, and the part of it that RoPE turns, must be even and not 0")
        if self.rope:
            self.rope.axes(self.head_size)  # raises if mrope_section does not fit

    @property
    def cache(self) -> CacheSpec:
        return KVSpec(self.kv_heads, self.head_size, self.window)

    def weight_count(self, hidden_size: int) -> int:
        heads = sum(self._projections().values()) + (1 + self.is_gated) * self.heads
        return hidden_size * heads * self.head_size

    def context_multiplications(self, context: int) -> int:
        return 2 * self.heads * self.head_size * min(context, self.window or context)

    def why_not_split(self, ranks: int) -> str | None:
        return why_heads_do_not_split(ranks, self.heads, "attention", self.kv_heads, "KV")

    def sharded(self, shard: Shard) -> Self:
        return replace(self, heads=shard.head_count(self.heads), kv_heads=shard.head_count(self.kv_heads))

    def build(self, builder: LayerBuilder, layer: str, norm: str) -> MixerForward:
        name, kernels, epsilon = f"{layer}.self_attn", builder.kernels, builder.norm_epsilon
        project = self._build_projection(builder, name, norm)
        gates = self._build_gates(builder, name, norm) if self.is_gated else None
        head_norms = builder.stack(self._head_norms(builder, name)) if self.has_head_norms else None
        rope, rotations = self._rope(kernels), builder.rotations(self.rope, self.head_size)
        query_factors = builder.query_factors(self.query_growth) if self.query_growth else None
        sinks = self._sinks(builder, name) if self.has_sinks else None
        query = builder.shard.heads(self.heads, self.head_size)
        output_rows, columns = {f"{name}.o_proj": builder.hidden_size}, builder.columns(query)
        output = builder.weights.linear(output_rows, query.total, columns, bias=self.has_output_bias)

        def forward(residual: Tensor, update: Tensor | None, kv: PagedKV, batch: AttentionBatch) -> Tensor:
            heads = project(residual, update)
            if head_norms is not None:
                kernels.norm_heads(heads, head_norms, epsilon)
            table, indexed = rotations.for_step(batch)
            queries = rope(heads, table, kv, indexed)
            if query_factors is not None:
                kernels.scale_rows(queries, query_factors, batch.positions)
            attended = kernels.attention(queries, kv, batch, self.scale, self.window, sinks)
            if gates:
                attended = kernels.gate(gates(residual, None), attended, "sigmoid")
            return output(attended)

        return forward

    def _projections(self) -> dict[str, int]:
        """The matrices that make heads of the input, with the number of heads that each makes."""
        return {"q_proj": self.heads, "k_proj": self.kv_heads, "v_proj": self.kv_heads}

    def _build_projection(self, builder: LayerBuilder, name: str, norm: str) -> NormedProduct:
        return builder.after_norm(norm, self._heads_product(builder, name, builder.hidden_size))

    def _heads_product(self, builder: LayerBuilder, name: str, inputs: int) -> Product:
        channels = {
            f"{name}.{matrix}": builder.shard.heads(count, self.head_size)
            for matrix, count in self._projections().items()
        }
        outputs: Outputs = {matrix: one.total for matrix, one in channels.items()}
        if self.is_gated:
            outputs = {**outputs, **self._queries_and_gates(builder, name)[0]}
        return builder.weights.linear(outputs, inputs, builder.rows(*channels.values()), bias=self.has_bias)

    def _build_gates(self, builder: LayerBuilder, name: str, norm: str) -> NormedProduct:
        _, outputs = self._queries_and_gates(builder, name)
        rows = builder.rows(builder.shard.heads(self.heads, self.head_size))
        product = builder.weights.linear(outputs, builder.hidden_size, rows, bias=self.has_bias)
        return builder.after_norm(norm, product)

    def _queries_and_gates(self, builder: LayerBuilder, name: str) -> list[Outputs]:
        return builder.interleaved(f"{name}.q_proj", ("queries", "gates"), self.heads, self.head_size)

    def _head_norms(self, builder: LayerBuilder, name: str) -> list[Tensor]:
        """The weights for each of this rank's leading heads."""
        own = self.sharded(builder.shard)
        of_query, of_key = (builder.norm_weight(f"{name}.{one}_norm", self.head_size) for one in "qk")
        return [of_query] * own.heads + [of_key] * own.kv_heads

    def _sinks(self, builder: LayerBuilder, name: str) -> Tensor:
        sinks = builder.weights.floats(f"{name}.sinks", self.heads)
        return builder.rows(builder.shard.heads(self.heads)).of(sinks)

    def _rope(self, kernels: Kernels) -> _RopeKernel:
        return kernels.rope_and_store


@dataclass(frozen=True, kw_only=True)
class WideInputAttention(Attention):
    """EAGLE-3's. In place of the residual it takes two vectors side by side, which are normalized already."""

    def weight_count(self, hidden_size: int) -> int:
        second = hidden_size * sum(self._projections().values()) * self.head_size
        return super().weight_count(hidden_size) + second

    def _build_projection(self, builder: LayerBuilder, name: str, norm: str) -> NormedProduct:
        product = self._heads_product(builder, name, 2 * builder.hidden_size)
        return lambda both, _update: product(both)


@dataclass(frozen=True, kw_only=True)
class SharedKVAttention(Attention):
    """It makes only queries, and reads the keys and values of the layer that is `layers_back`."""

    layers_back: int

    @property
    def cache(self) -> CacheSpec:
        return SharedKVSpec(self.layers_back, self.window)

    def _projections(self) -> dict[str, int]:
        return {"q_proj": self.heads}

    def _head_norms(self, builder: LayerBuilder, name: str) -> list[Tensor]:
        return [builder.norm_weight(f"{name}.q_norm", self.head_size)] * builder.shard.head_count(self.heads)

    def _rope(self, kernels: Kernels) -> _RopeKernel:
        return kernels.rope_queries
