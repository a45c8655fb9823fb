"""A layer's experts, as one native call."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from engine.kernels.cpu import _native
from engine.kernels.cpu.addresses import address
from engine.kernels.cpu.matrices import FloatMatrix, IntegerMatrix
from engine.kernels.layout import Routing
from engine.kernels.reference import Mixture, Product

_Weights = _native.Int8Weights | _native.Int4Weights | _native.FloatWeights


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
    kernels: _native.Kernels, gate_ups: Sequence[Product], downs: Sequence[Product]
) -> Mixture | None:
    """None unless all are native, and a row rounded for one expert would do for every other."""
    first, second = _weights_if_alike(gate_ups), _weights_if_alike(downs)
    if not first or not second:
        return None
    return _Grouped(kernels, _native.Experts(first, second), (*gate_ups, *downs))


def native_routing(routing: Routing) -> _native.Routing:
    experts, weights = routing
    return _native.Routing(address(experts, torch.int32), address(weights), *experts.shape)


def _weights_if_alike(products: Sequence[Product]) -> list[_Weights]:
    matrices = [one for one in products if isinstance(one, IntegerMatrix | FloatMatrix)]
    are_alike = len(matrices) == len(products) and len({one.form for one in matrices}) == 1
    return [one.weights for one in matrices] if are_alike else []
