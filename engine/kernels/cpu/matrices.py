"""Matrices in the order that the C++ products read them.

A product keeps only copies of what it is given, which may map a file.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from saltgate.engine.formats.fp8 import Fp8Blocks
from saltgate.engine.formats.int4 import Int4Groups
from saltgate.engine.formats.int8 import Int8Rows
from saltgate.engine.formats.mxfp4 import Mxfp4Groups
from saltgate.engine.formats.sizes import MXFP4_GROUP
from saltgate.engine.kernels.cpu import _native
from saltgate.engine.kernels.cpu.memory import address
from saltgate.engine.kernels.reference.kernels import Product

_Weights = _native.Int8Weights | _native.Int4Weights | _native.FloatWeights
_Copy = Callable[[Tensor], Tensor]  # into the memory where a matrix is to lie


class MatrixFormat(NamedTuple):
    element: str
    outputs: int
    depth: int  # the inputs, with their padding
    group: int | None = None


@dataclass(frozen=True, slots=True)
class Matrix:
    """A product. It keeps alive the `tensors`, which `weights` knows only by address."""

    kernels: _native.Kernels
    weights: _Weights
    form: MatrixFormat
    tensors: tuple[Tensor | None, ...]
    bias: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        return self._times(x, _native.Rows.plain(address(x), *x.shape))

    def of_gated(self, activation: _native.Activation, gate_up: Tensor) -> Tensor:
        rows, both = gate_up.shape
        return self._times(gate_up, _native.Rows.gated(address(gate_up), rows, both // 2, activation))

    def of_normed(self, weight: Tensor, epsilon: float, residual: Tensor, update: Tensor | None) -> Tensor:
        (rows, width), added = residual.shape, 0 if update is None else address(update)
        normed = _native.Rows.normed(address(residual), rows, width, added, address(weight), epsilon)
        return self._times(residual, normed)

    def with_bias(self, bias: Tensor) -> Product | None:
        """The product that adds `bias` as it writes its results, or `None` if this one cannot."""
        if not isinstance(self.weights, _native.Int8Weights) or self.bias is not None:
            return None
        return replace(self, weights=self.weights.with_biases(address(bias)), bias=bias)

    def of_activated(self, up: "Matrix", activation: _native.Activation, x: Tensor) -> Tensor:
        output, rows = x.new_empty(len(x), self.form.outputs), _native.Rows.plain(address(x), *x.shape)
        self.kernels.mlp(up.weights, activation, self.weights, rows, output.data_ptr())
        return output

    def _times(self, source: Tensor, rows: _native.Rows) -> Tensor:
        output = source.new_empty(len(source), self.form.outputs)
        self.kernels.product(self.weights, rows, output.data_ptr())
        return output


def of_int8(kernels: _native.Kernels, copy_of: _Copy, weight: Int8Rows) -> Product:
    outputs, depth = weight.values.shape
    row_sums = weight.values.numpy().sum(1, dtype=np.int32)  # torch would first widen the whole matrix
    tensors = _in_panels(copy_of, weight.values), weight.scales.clone(), torch.from_numpy(row_sums)
    panels, scales, sums = (tensor.data_ptr() for tensor in tensors)
    native = _native.Int8Weights(panels, scales, sums, outputs, depth)
    return Matrix(kernels, native, MatrixFormat("int8", outputs, depth), tensors)


def of_int4(kernels: _native.Kernels, copy_of: _Copy, weight: Int4Groups) -> Product:
    outputs, depth = len(weight.values), 2 * weight.values.shape[1]
    panels = _in_panels(copy_of, weight.values)
    scales, zeros = (_across(part).flatten().view(torch.uint8) for part in (weight.scales, weight.zeros))
    width = _native.PANEL_WIDTH
    grids = copy_of(torch.cat([scales.view(-1, 2 * width), zeros.view(-1, width)], dim=1))
    native = _native.Int4Weights(panels.data_ptr(), grids.data_ptr(), outputs, depth, weight.group)
    return Matrix(kernels, native, MatrixFormat("int4", outputs, depth, weight.group), (panels, grids))


def of_mxfp4(kernels: _native.Kernels, copy_of: _Copy, weight: Mxfp4Groups) -> Product:
    outputs, depth = len(weight.values), 2 * weight.values.shape[1]
    panels, exponents = _in_panels(copy_of, weight.values), copy_of(_across(weight.exponents))
    native = _native.Int4Weights.of_mxfp4(
        panels.data_ptr(), exponents.data_ptr(), outputs, depth, MXFP4_GROUP
    )
    return Matrix(kernels, native, MatrixFormat("mxfp4", outputs, depth, MXFP4_GROUP), (panels, exponents))


def of_block_fp8(kernels: _native.Kernels, copy_of: _Copy, weight: Fp8Blocks) -> Product:
    panels, scales = (
        _in_panels(copy_of, _in_whole_words(weight.values)),
        copy_of(_across(weight.scales)),
    )
    outputs, depth = len(weight.values), panels.shape[1] * 4
    native = _native.FloatWeights(panels.data_ptr(), scales.data_ptr(), outputs, depth, weight.group)
    return Matrix(kernels, native, MatrixFormat("fp8", outputs, depth, weight.group), (panels, scales))


def of_floats(kernels: _native.Kernels, copy_of: _Copy, values: Tensor, scales: Tensor | None) -> Matrix:
    """A product of fp8 `values` with their `scales`, or of bfloat16 ones without."""
    panels, scales = _in_panels(copy_of, _in_whole_words(values)), None if scales is None else scales.clone()
    outputs, depth = len(values), panels.shape[1] * 4 // values.itemsize
    native = _native.FloatWeights(
        panels.data_ptr(), 0 if scales is None else address(scales), outputs, depth, depth
    )
    form = MatrixFormat("bfloat16" if scales is None else "fp8", outputs, depth)
    return Matrix(kernels, native, form, (panels, scales))


@dataclass(frozen=True, slots=True)
class _ByHead:
    kernels: _native.Kernels
    native: _native.HeadMatrices
    matrices: list[Matrix]  # which `native` knows only by their addresses

    def __call__(self, x: Tensor) -> Tensor:
        output = x.new_empty(len(x), len(self.matrices) * self.matrices[0].form.outputs)
        self.kernels.head_product(self.native, address(x), len(x), output.data_ptr())
        return output


def of_heads(kernels: _native.Kernels, copy_of: _Copy, weights: Tensor) -> Product:
    """A product of each head with its own matrix of bfloat16 `weights`."""
    matrices = [of_floats(kernels, copy_of, one, None) for one in weights]
    return _ByHead(
        kernels, _native.HeadMatrices([one.weights for one in matrices], weights.shape[2]), matrices
    )


def _in_whole_words(matrix: Tensor) -> Tensor:
    in_bytes = matrix.view(torch.uint8)
    return functional.pad(in_bytes, (0, -in_bytes.shape[1] % 4))


def _in_panels(copy_of: _Copy, matrix: Tensor) -> Tensor:
    """Lays a matrix out in panels: four bytes of each of 32 outputs, then their next four."""
    return copy_of(_across(matrix.view(torch.int32)))


def _across(matrix: Tensor) -> Tensor:
    """A matrix as [panels, columns, the panel's outputs]."""
    if missing := -len(matrix) % _native.PANEL_WIDTH:  # `pad` copies even if it adds nothing
        matrix = functional.pad(matrix, (0, 0, 0, missing))
    return matrix.reshape(-1, _native.PANEL_WIDTH, matrix.shape[1]).mT
