"""A gated MLP, whose inner columns the ranks divide."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Self

from saltgate.engine.devices.shard import Shard
from saltgate.engine.models.layers.base import FeedForward

if TYPE_CHECKING:
    from saltgate.engine.kernels.reference.kernels import NormedProduct, Product
    from saltgate.engine.models.builder import LayerBuilder


@dataclass(frozen=True)
class GatedMlp(FeedForward):
    """What a dense MLP and a mixture of experts have in common."""

    inner: int

    def why_not_split(self, ranks: int) -> str | None:
        return (
            f"the model's feed-forward blocks have only {self.inner} columns" if self.inner < ranks else None
        )

    def sharded(self, shard: Shard) -> Self:
        return replace(self, inner=len(shard.inner(self.inner).own))


@dataclass(frozen=True)
class Mlp(GatedMlp):
    activation: Literal["silu", "gelu"] = "silu"
    has_bias: bool = False

    def weight_count(self, hidden_size: int) -> int:
        return hidden_size * 3 * self.inner

    def build(self, builder: LayerBuilder, layer: str, norm: str) -> NormedProduct:
        gate_up, gated_down = self.products(builder, f"{layer}.mlp")
        normed_gate_up = builder.after_norm(norm, gate_up)
        return lambda residual, update: gated_down(normed_gate_up(residual, update))

    def products(self, builder: LayerBuilder, name: str) -> tuple[Product, Product]:
        """The product that gives the gates and values, and the one that gates them on the way down."""
        hidden, linear, inner = builder.hidden_size, builder.weights.linear, builder.shard.inner(self.inner)
        both = {f"{name}.gate_proj": self.inner, f"{name}.up_proj": self.inner}
        gate_up = linear(both, hidden, builder.rows(inner, inner), bias=self.has_bias)
        down = linear({f"{name}.down_proj": hidden}, self.inner, builder.columns(inner), bias=self.has_bias)
        return gate_up, builder.kernels.after_gate(down, self.activation)
