"""Routing, and a layer's experts as one call into the C++ module."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from saltgate.engine.kernels.activations import ClampedSwiglu, ExpertActivation
from saltgate.engine.kernels.cpu import _native
from saltgate.engine.kernels.cpu.matrices import Matrix
from saltgate.engine.kernels.cpu.memory import address
from saltgate.engine.kernels.layout import Routing, RoutingRule
from saltgate.engine.kernels.reference.kernels import Mixture, Product, apart_from_bias


def route(kernels: _native.Kernels, logits: Tensor, rule: RoutingRule) -> Routing:
    rows, count = logits.shape
    shape = rows, min(rule.chosen, count)
    routing = Routing(logits.new_empty(shape, dtype=torch.int32), logits.new_empty(shape))
    settings = rule.scores == "sigmoid", rule.renormalizes, rule.groups, rule.chosen_groups
    corrections, scales = (0 if one is None else address(one) for one in (rule.corrections, rule.scales))
    native_rule = _native.RoutingRule(count, *settings, corrections, scales)
    kernels.route(address(logits), native_rule, native_routing(routing))
    return routing


@dataclass(frozen=True, slots=True)
class _Grouped:
    kernels: _native.Kernels
    experts: _native.Experts
    products: tuple[Product, ...]  # which `experts` knows only by their addresses

    def __call__(self, x: Tensor, routing: Routing) -> Tensor:
        output = torch.empty_like(x)
        self.kernels.mix(self.experts, address(x), native_routing(routing), output.data_ptr())
        return output


def grouped(
    kernels: _native.Kernels,
    gate_ups: Sequence[Product],
    downs: Sequence[Product],
    activation: ExpertActivation,
) -> Mixture | None:
    """The experts as one native call, or `None` unless they are native matrices of one format and shape."""
    first, second = _matrices_if_alike(gate_ups), _matrices_if_alike(downs)
    if not first or not second:
        return None
    experts = _native.Experts(first, second, _native_activation(activation))
    return _Grouped(kernels, experts, (*gate_ups, *downs))


def _matrices_if_alike(products: Sequence[Product]) -> list[_native.ExpertMatrix]:
    matrices = [(one, bias) for one, bias in map(apart_from_bias, products) if isinstance(one, Matrix)]
    if len(matrices) < len(products) or len({one.form for one, _ in matrices}) > 1:
        return []
    return [_native.ExpertMatrix(one.weights, 0 if bias is None else address(bias)) for one, bias in matrices]


def _native_activation(activation: ExpertActivation) -> _native.Activation | _native.ClampedSwiglu:
    if isinstance(activation, ClampedSwiglu):
        return _native.ClampedSwiglu(*activation)
    return _native.Activation[activation]


def native_routing(routing: Routing) -> _native.Routing:
    experts, weights = routing
    return _native.Routing(address(experts, torch.int32), address(weights), *experts.shape)
