"""The router of a mixture of experts, which chooses each token's experts and weighs them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from torch import Tensor

    from saltgate.engine.kernels.layout import Routing
    from saltgate.engine.models.builder import LayerBuilder


@dataclass(frozen=True, kw_only=True)
class Router:
    """Names are within the decoder layer. `RoutingRule` says what the settings do."""

    name: str = "mlp.gate"
    scores: Literal["softmax", "sigmoid"] = "softmax"
    renormalizes: bool = True
    groups: int = 1
    chosen_groups: int = 1
    scale: float = 1  # of every chosen expert's weight
    expert_scales: str | None = None  # the tensor with a further scale for each expert
    has_bias: bool = False
    has_corrections: bool = False
    norm: str | None = None  # the weight of an RMS norm of its own, which also divides by sqrt(hidden size)

    def check(self, count: int, chosen: int) -> None:
        """Raises `ValueError` unless it can choose so many experts out of `count`."""
        if chosen > count:
            raise ValueError("num_experts_per_tok is more than the number of experts")
        if self.groups > 1 and (count % self.groups or count == self.groups):
            raise ValueError("n_group must divide the experts into equal groups of two or more")
        if self.chosen_groups > self.groups:
            raise ValueError("topk_group is more than n_group")
        if chosen > self.chosen_groups * count // self.groups:
            raise ValueError("num_experts_per_tok is more than the experts in topk_group groups")

    def build(
        self, builder: LayerBuilder, layer: str, count: int, chosen: int
    ) -> Callable[[Tensor, Tensor], Routing]:
        """Returns a function of the residual and of the experts' input, which is that normalized."""
        name, weights, kernels = f"{layer}.{self.name}", builder.weights, builder.kernels
        logits_of = weights.logits(name, count, builder.hidden_size, bias=self.has_bias)
        corrections = None
        if self.has_corrections:
            corrections = weights.floats(f"{name}.e_score_correction_bias", count)
        rule = builder.routing_rule(
            chosen=chosen,
            scores=self.scores,
            renormalizes=self.renormalizes,
            groups=self.groups,
            chosen_groups=self.chosen_groups,
            corrections=corrections,
            scales=self._scales(builder, layer, count),
        )
        if self.norm is None:
            return lambda residual, x: kernels.route(logits_of(x), rule)
        weight = weights.floats(f"{layer}.{self.norm}", builder.hidden_size) * builder.hidden_size**-0.5
        normed_logits_of = kernels.after_norm(logits_of, weight, builder.norm_epsilon)
        return lambda residual, x: kernels.route(normed_logits_of(residual, None), rule)

    def _scales(self, builder: LayerBuilder, layer: str, count: int) -> Tensor | None:
        if self.expert_scales:
            return self.scale * builder.weights.floats(f"{layer}.{self.expert_scales}", count)
        return None if self.scale == 1 else builder.repeated(self.scale, count)
