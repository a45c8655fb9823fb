"""A mixture of experts. Ranks divide the inner columns of every expert, and each has the whole router."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

from saltgate.engine.devices.shard import Shard
from saltgate.engine.kernels.activations import ExpertActivation
from saltgate.engine.models.layers.mlp import GatedMlp, Mlp
from saltgate.engine.models.layers.router import Router

if TYPE_CHECKING:
    from torch import Tensor

    from saltgate.engine.kernels.reference.kernels import Mixture, NormedProduct, Product
    from saltgate.engine.models.builder import LayerBuilder
    from saltgate.engine.weights.outputs import Outputs


@dataclass(frozen=True, kw_only=True)
class ExpertNames:
    """Where a decoder layer's `module` has the experts: their `matrices` one by one, or in two `stacks`."""

    module: str = "mlp.experts"
    matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    stacks: tuple[str, str] = ("gate_up_proj", "down_proj")
    is_interleaved: bool = False  # in the first stack, each gate is followed by its value


@dataclass(frozen=True)
class SharedExpert:
    """An MLP that every token goes through as well. The sigmoid of the layer `gate` weighs its result."""

    inner: int
    name: str = "mlp.shared_experts"
    gate: str | None = None

    def weight_count(self, hidden_size: int) -> int:
        return Mlp(self.inner).weight_count(hidden_size)

    def build(self, builder: LayerBuilder, layer: str) -> Callable[[Tensor, Tensor], Tensor]:
        """Returns a function that takes the experts' input, and adds to their result."""
        kernels = builder.kernels
        gate_up, gated_down = Mlp(self.inner).products(builder, f"{layer}.{self.name}")
        gate = builder.weights.logits(f"{layer}.{self.gate}", 1, builder.hidden_size) if self.gate else None
        return lambda x, total: kernels.add_gated(total, gated_down(gate_up(x)), gate(x) if gate else None)


@dataclass(frozen=True, kw_only=True)
class MixtureOfExperts(GatedMlp):
    """`count` MLPs, of which a router picks `chosen` for each token."""

    count: int
    chosen: int
    router: Router = field(default_factory=Router)
    activation: ExpertActivation = "silu"
    has_bias: bool = False
    shared: SharedExpert | None = None
    names: ExpertNames = ExpertNames()

    def __post_init__(self) -> None:
        self.router.check(self.count, self.chosen)

    def weight_count(self, hidden_size: int) -> int:
        return self._weights_with(self.count, hidden_size)

    def active_weight_count(self, hidden_size: int) -> int:
        return self._weights_with(self.chosen, hidden_size)

    def expert_weight_count(self, hidden_size: int) -> int:
        return hidden_size * self.count * 3 * self.inner

    def unshared_weight_count(self, hidden_size: int) -> float:
        return hidden_size * 3 * self.inner * self.chosen * (1 - self.chosen / self.count)

    def _weights_with(self, experts: int, hidden_size: int) -> int:
        shared = self.shared.weight_count(hidden_size) if self.shared else 0
        return hidden_size * (experts * 3 * self.inner + self.count) + shared

    def why_not_split(self, ranks: int) -> str | None:
        narrowest = min(self.inner, self.shared.inner) if self.shared else self.inner
        return Mlp(narrowest).why_not_split(ranks)

    def sharded(self, shard: Shard) -> Self:
        shared = self.shared and replace(self.shared, inner=Mlp(self.shared.inner).sharded(shard).inner)
        return replace(super().sharded(shard), shared=shared)

    def build(self, builder: LayerBuilder, layer: str, norm: str) -> NormedProduct:
        normed, route = builder.norm(norm), self.router.build(builder, layer, self.count, self.chosen)
        mixture = self._mixture(builder, layer)
        add_shared = self.shared.build(builder, layer) if self.shared else None

        def forward(residual: Tensor, update: Tensor | None) -> Tensor:
            x = normed(residual, update)
            total = mixture(x, route(residual, x))
            return add_shared(x, total) if add_shared else total

        return forward

    def _mixture(self, builder: LayerBuilder, layer: str) -> Mixture:
        hidden, linear, inner = builder.hidden_size, builder.weights.linear, builder.shard.inner(self.inner)
        rows, columns = builder.rows(inner, inner), builder.columns(inner)

        def load(index: int) -> tuple[Product, Product]:
            gate_up, down = self._matrices(builder, f"{layer}.{self.names.module}", index)
            return (
                linear(gate_up, hidden, rows, bias=self.has_bias),
                linear({down: hidden}, self.inner, columns, bias=self.has_bias),
            )

        return builder.mixture(self.count, load, self.activation)

    def _matrices(self, builder: LayerBuilder, module: str, index: int) -> tuple[Outputs, str]:
        """Where one expert's gates and values are, and its matrix for the way down."""
        weights, hidden = builder.weights, builder.hidden_size
        gate_up, down = (f"{module}.{stack}[{index}]" for stack in self.names.stacks)
        if not any(f"{down}.{part}" in weights for part in ("weight", "blocks")):
            gate, up, down = (f"{module}.{index}.{matrix}" for matrix in self.names.matrices)
            return {gate: self.inner, up: self.inner}, down
        # Stacks may have inputs by outputs. That takes both to tell, since either one can be square.
        if weights.has_matrix(gate_up, hidden, 2 * self.inner) and weights.has_matrix(
            down, self.inner, hidden
        ):
            gate_up, down = f"{gate_up}.T", f"{down}.T"
        if self.names.is_interleaved:
            return builder.evens_then_odds(gate_up, 2 * self.inner), down
        return {gate_up: 2 * self.inner}, down
