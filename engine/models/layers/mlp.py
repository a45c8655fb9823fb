"""Gated MLPs: a dense one, and a mixture of experts. Ranks divide the inner columns of both."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal, Self

from saltgate.engine.devices.shard import Shard
from saltgate.engine.models.layers.base import FeedForward

if TYPE_CHECKING:
    from torch import Tensor

    from saltgate.engine.kernels.reference.kernels import NormedProduct
    from saltgate.engine.models.builder import LayerBuilder
    from saltgate.engine.weights.weights import Outputs, Weights


@dataclass(frozen=True)
class _GatedMlp(FeedForward):
    inner: int

    def why_not_split(self, ranks: int) -> str | None:
        return (
            f"the model's feed-forward blocks have only {self.inner} columns" if self.inner < ranks else None
        )

    def sharded(self, shard: Shard) -> Self:
        return replace(self, inner=len(shard.inner(self.inner).own))


@dataclass(frozen=True)
class Mlp(_GatedMlp):
    activation: Literal["silu", "gelu"] = "silu"
    has_bias: bool = False

    def weight_count(self, hidden_size: int) -> int:
        return hidden_size * 3 * self.inner

    def build(self, builder: LayerBuilder, layer: str, norm: str) -> NormedProduct:
        name, hidden, linear = f"{layer}.mlp", builder.hidden_size, builder.weights.linear
        inner = builder.shard.inner(self.inner)
        both = {f"{name}.gate_proj": self.inner, f"{name}.up_proj": self.inner}
        rows, columns = builder.rows(inner, inner), builder.columns(inner)
        gate_up = builder.after_norm(norm, linear(both, hidden, rows, bias=self.has_bias))
        down = linear({f"{name}.down_proj": hidden}, self.inner, columns, bias=self.has_bias)
        gated_down = builder.kernels.after_gate(down, self.activation)
        return lambda residual, update: gated_down(gate_up(residual, update))


@dataclass(frozen=True)
class ExpertNames:
    """What a checkpoint calls a mixture's matrices. It has the experts' one by one, or in two `stacks`."""

    module: str = "mlp"
    router: str = "gate"
    matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    stacks: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")


@dataclass(frozen=True, kw_only=True)
class MixtureOfExperts(_GatedMlp):
    """`count` MLPs, of which a router picks `chosen` for each token."""

    count: int
    chosen: int
    renormalizes: bool = True
    names: ExpertNames = ExpertNames()

    def __post_init__(self) -> None:
        if self.chosen > self.count:
            raise ValueError("num_experts_per_tok is more than the number of experts")

    def weight_count(self, hidden_size: int) -> int:
        return hidden_size * self.count * (3 * self.inner + 1)

    def active_weight_count(self, hidden_size: int) -> int:
        return hidden_size * (self.chosen * 3 * self.inner + self.count)

    def unshared_weight_count(self, hidden_size: int) -> float:
        return self.active_weight_count(hidden_size) * (1 - self.chosen / self.count)

    def build(self, builder: LayerBuilder, layer: str, norm: str) -> NormedProduct:
        name, hidden, linear = f"{layer}.{self.names.module}", builder.hidden_size, builder.weights.linear
        kernels, normed = builder.kernels, builder.norm(norm)
        router = builder.weights.unquantized({f"{name}.{self.names.router}": self.count}, hidden)
        experts = [self._matrices(builder.weights, name, index) for index in range(self.count)]
        inner = builder.shard.inner(self.inner)
        rows, columns = builder.rows(inner, inner), builder.columns(inner)
        mixture = kernels.mixture(
            [linear(gate_up, hidden, rows) for gate_up, _ in experts],
            [linear({down: hidden}, self.inner, columns) for _, down in experts],
        )

        def forward(residual: Tensor, update: Tensor | None) -> Tensor:
            x = normed(residual, update)
            return mixture(x, kernels.route(router(x), self.chosen, renormalize=self.renormalizes))

        return forward

    def _matrices(self, weights: Weights, module: str, index: int) -> tuple[Outputs, str]:
        """Where one expert's gates and values are, and its matrix for the way down."""
        gate_up, down = (f"{module}.{stack}[{index}]" for stack in self.names.stacks)
        if f"{down}.weight" in weights:
            return {gate_up: 2 * self.inner}, down
        gate, up, down = (f"{module}.experts.{index}.{matrix}" for matrix in self.names.matrices)
        return {gate: self.inner, up: self.inner}, down
