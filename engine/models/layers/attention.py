"""Grouped-query attention with RoPE, over the whole context or a sliding window."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from saltgate.engine.devices.shard import Shard
from saltgate.engine.models.layers.base import KVSpec, Mixer, MixerForward, why_heads_do_not_split
from saltgate.engine.models.rope import Rope

if TYPE_CHECKING:
    from torch import Tensor

    from saltgate.engine.kernels.layout import AttentionBatch, PagedKV
    from saltgate.engine.models.builder import LayerBuilder
    from saltgate.engine.weights.weights import Outputs


@dataclass(frozen=True, kw_only=True)
class Attention(Mixer):
    heads: int
    kv_heads: int
    head_size: int
    rope: Rope | None
    scale: float
    window: int | None = None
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
    def cache(self) -> KVSpec:
        return KVSpec(self.kv_heads, self.head_size, self.window)

    def weight_count(self, hidden_size: int) -> int:
        return hidden_size * ((2 + self.is_gated) * self.heads + 2 * self.kv_heads) * self.head_size

    def context_multiplications(self, context: int) -> int:
        return 2 * self.heads * self.head_size * min(context, self.window or context)

    def why_not_split(self, ranks: int) -> str | None:
        return why_heads_do_not_split(ranks, self.heads, "attention", self.kv_heads, "KV")

    def sharded(self, shard: Shard) -> Self:
        return replace(self, heads=shard.head_count(self.heads), kv_heads=shard.head_count(self.kv_heads))

    def build(self, builder: LayerBuilder, layer: str, norm: str) -> MixerForward:
        name, hidden, linear = f"{layer}.self_attn", builder.hidden_size, builder.weights.linear
        kernels, shard, size = builder.kernels, builder.shard, self.head_size
        query, key = shard.heads(self.heads, size), shard.heads(self.kv_heads, size)
        query_rows: Outputs = {f"{name}.q_proj": query.total}
        gates = head_norms = None
        if self.is_gated:
            parts = "queries", "gates"
            query_rows, gate_rows = builder.interleaved(f"{name}.q_proj", parts, self.heads, size)
            gate_product = linear(gate_rows, hidden, builder.rows(query), bias=self.has_bias)
            gates = builder.after_norm(norm, gate_product)
        outputs = {**query_rows, f"{name}.k_proj": key.total, f"{name}.v_proj": key.total}
        rows, columns = builder.rows(query, key, key), builder.columns(query)
        to_qkv = builder.after_norm(norm, linear(outputs, hidden, rows, bias=self.has_bias))
        output = linear({f"{name}.o_proj": hidden}, query.total, columns, bias=self.has_output_bias)
        if self.has_head_norms:
            own = self.sharded(shard)
            of_query, of_key = (builder.norm_weight(f"{name}.{one}_norm", size) for one in "qk")
            head_norms = builder.stack([of_query] * own.heads + [of_key] * own.kv_heads)
        rotations, epsilon = builder.rotations(self.rope, size), builder.norm_epsilon

        def forward(residual: Tensor, update: Tensor | None, kv: PagedKV, batch: AttentionBatch) -> Tensor:
            qkv = to_qkv(residual, update)
            if head_norms is not None:
                kernels.norm_heads(qkv, head_norms, epsilon)
            table, indexed = rotations.for_step(batch)
            queries = kernels.rope_and_store(qkv, table, kv, indexed)
            attended = kernels.attention(queries, kv, batch, self.scale, self.window)
            if gates:
                attended = kernels.gate(gates(residual, None), attended, "sigmoid")
            return output(attended)

        return forward
