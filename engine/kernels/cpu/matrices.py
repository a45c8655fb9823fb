"""Weights in the order that the C++ products read them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from engine.formats.int4 import Int4Groups
from engine.formats.int8 import Int8Rows
from engine.kernels.cpu import _native
from engine.kernels.cpu.addresses import address
from engine.kernels.cpu.huge_pages import HugePages
from engine.kernels.reference import Product


class Form(NamedTuple):
    element: str
    outputs: int
    depth: int  # the inputs, with their padding
    group: int | None = None


@dataclass(frozen=True, slots=True)
class IntegerMatrix:
    """`weights` knows the `tensors` only by their addresses, so they are kept alive here."""

    kernels: _native.Kernels
    weights: _native.Int8Weights | _native.Int4Weights
    form: Form
    tensors: tuple[Tensor, ...]

    def __call__(self, x: Tensor) -> Tensor:
        return self._times(x, _native.Rows.plain(address(x), *x.shape))

    def of_gated(self, activation: _native.Activation, gate_up: Tensor) -> Tensor:
        rows, both = gate_up.shape
        return self._times(gate_up, _native.Rows.gated(address(gate_up), rows, both // 2, activation))

    def of_normed(self, weight: Tensor, epsilon: float, residual: Tensor, update: Tensor | None) -> Tensor:
        (rows, width), added = residual.shape, 0 if update is None else address(update)
        normed = _native.Rows.normed(address(residual), rows, width, added, address(weight), epsilon)
        return self._times(residual, normed)

    def _times(self, source: Tensor, rows: _native.Rows) -> Tensor:
        output = source.new_empty(len(source), self.form.outputs)
        self.kernels.product(self.weights, rows, output.data_ptr())
        return output


@dataclass(frozen=True, slots=True)
class FloatMatrix:
    kernels: _native.Kernels
    weights: _native.FloatWeights
    form: Form
    tensors: tuple[Tensor | None, ...]

    def __call__(self, x: Tensor) -> Tensor:
        rows, inputs = x.shape
        if inputs != self.form.depth:
            x = functional.pad(x, (0, self.form.depth - inputs))
        output = x.new_empty(rows, self.form.outputs)
        self.kernels.float_product(self.weights, address(x), rows, output.data_ptr())
        return output


def of_int8(kernels: _native.Kernels, memory: HugePages, weight: Int8Rows) -> Product:
    outputs, depth = weight.values.shape
    tensors = _in_panels(memory, weight.values), weight.scales, weight.values.sum(1, dtype=torch.int32)
    panels, scales, sums = (tensor.data_ptr() for tensor in tensors)
    native = _native.Int8Weights(panels, scales, sums, outputs, depth)
    return IntegerMatrix(kernels, native, Form("int8", outputs, depth), tensors)


def of_int4(kernels: _native.Kernels, memory: HugePages, weight: Int4Groups) -> Product:
    outputs, depth = len(weight.values), 2 * weight.values.shape[1]
    panels = _in_panels(memory, weight.values)
    scales, zeros = (_across(part).flatten().view(torch.uint8) for part in (weight.scales, weight.zeros))
    width = _native.PANEL_WIDTH
    grids = memory.copy_of(torch.cat([scales.view(-1, 2 * width), zeros.view(-1, width)], dim=1))
    native = _native.Int4Weights(panels.data_ptr(), grids.data_ptr(), outputs, depth, weight.group)
    return IntegerMatrix(kernels, native, Form("int4", outputs, depth, weight.group), (panels, grids))


def of_floats(kernels: _native.Kernels, memory: HugePages, values: Tensor, scales: Tensor | None) -> Product:
    """Fp8 `values` have `scales`, and bfloat16 ones have none."""
    in_bytes = values.view(torch.uint8)
    panels = _in_panels(memory, functional.pad(in_bytes, (0, -in_bytes.shape[1] % 4)))
    outputs, depth = len(values), panels.shape[1] * 4 // values.itemsize
    native = _native.FloatWeights(panels.data_ptr(), 0 if scales is None else address(scales), outputs, depth)
    form = Form("bfloat16" if scales is None else "fp8", outputs, depth)
    return FloatMatrix(kernels, native, form, (panels, scales))


def _in_panels(memory: HugePages, matrix: Tensor) -> Tensor:
    """Four bytes of each of 32 outputs, then their next four."""
    return memory.copy_of(_across(matrix.view(torch.int32)))


def _across(matrix: Tensor) -> Tensor:
    """As [panels, columns, the panel's outputs]."""
    padded = functional.pad(matrix, (0, 0, 0, -len(matrix) % _native.PANEL_WIDTH))
    return padded.view(-1, _native.PANEL_WIDTH, matrix.shape[1]).mT
