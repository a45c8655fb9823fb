"""Gemma 4's attention, and its decoder layers."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from saltgate.engine.devices.shard import Shard
from saltgate.engine.models.layers.attention import Attention
from saltgate.engine.models.layers.base import Sublayer
from saltgate.engine.models.layers.layer import LayerForward, SandwichLayer
from saltgate.engine.models.layers.layer_embeddings import EmbeddingGate
from saltgate.engine.models.layers.mlp import Mlp

if TYPE_CHECKING:
    from torch import Tensor

    from saltgate.engine.kernels.reference.kernels import NormedProduct
    from saltgate.engine.models.builder import LayerBuilder


@dataclass(frozen=True, kw_only=True)
class NormedValueAttention(Attention):
    """Its values have a norm too, without weights."""

    def _head_norms(self, builder: LayerBuilder, name: str) -> list[Tensor]:
        norms = super()._head_norms(builder, name)
        return norms + [norms[0].new_ones(self.head_size)] * builder.shard.head_count(self.kv_heads)


@dataclass(frozen=True, kw_only=True)
class KeyAsValueAttention(NormedValueAttention):
    """Its values are its keys as they are projected. Their norms and RoPE differ, so both are cached."""

    def _projections(self) -> dict[str, int]:
        return {"q_proj": self.heads, "k_proj": self.kv_heads}

    def _build_projection(self, builder: LayerBuilder, name: str, norm: str) -> NormedProduct:
        project, own = super()._build_projection(builder, name, norm), self.sharded(builder.shard)
        start, stop = own.heads * self.head_size, (own.heads + own.kv_heads) * self.head_size
        return lambda *inputs: builder.kernels.columns(project(*inputs), range(stop), range(start, stop))


@dataclass(frozen=True)
class Gemma4Layer(SandwichLayer):
    """It goes on to take in its own embedding, if the model has those, and ends by scaling the residual."""

    embedding_gate: EmbeddingGate | None

    @property
    def sublayers(self) -> tuple[Sublayer, ...]:
        return (*super().sublayers, self.embedding_gate) if self.embedding_gate else super().sublayers

    def build(self, builder: LayerBuilder, name: str) -> LayerForward:
        mix, feed_forward = self._build_mixer(builder, name), self._build_feed_forward(builder, name)
        gate = self.embedding_gate.build(builder, name) if self.embedding_gate else None
        add_and_scale = builder.kernels.add_and_scale
        scalar = float(builder.weights.floats(f"{name}.layer_scalar", 1))

        def forward(
            residual: Tensor, update: Tensor | None, cache: Any, batch: Any, own_input: Tensor | None
        ) -> None:
            update = feed_forward(residual, mix(residual, update, cache, batch))
            if gate:
                assert own_input is not None
                update = gate(add_and_scale(residual, update, 1), own_input)
            add_and_scale(residual, update, scalar)

        return forward


@dataclass(frozen=True)
class Gemma4ExpertLayer(Gemma4Layer):
    """Its experts have a `dense` MLP beside them. Each has norms of its own, and their sum has one more."""

    dense: Mlp

    @property
    def sublayers(self) -> tuple[Sublayer, ...]:
        return *super().sublayers, self.dense

    def sharded(self, shard: Shard) -> Self:
        return replace(super().sharded(shard), dense=self.dense.sharded(shard))

    def _build_feed_forward(self, builder: LayerBuilder, name: str) -> NormedProduct:
        before, after = f"{name}.pre_feedforward_layernorm", f"{name}.post_feedforward_layernorm"
        dense = builder.all_reduced(self.dense.build(builder, name, before))
        experts = builder.all_reduced(self.feed_forward.build(builder, name, f"{before}_2"))
        of_dense, of_experts, of_sum = (builder.norm(after + ending) for ending in ("_1", "_2", ""))

        def forward(residual: Tensor, update: Tensor | None) -> Tensor:
            return of_sum(of_dense(dense(residual, update), None), of_experts(experts(residual, None), None))

        return forward
