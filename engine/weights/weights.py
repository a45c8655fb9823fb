from collections.abc import Callable, Mapping
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from engine.errors import ModelError
from engine.formats.fp8 import Fp8Rows, to_fp8
from engine.formats.int4 import Int4Groups
from engine.formats.int8 import Int8Rows, to_int8
from engine.kernels.reference import Product
from engine.placement import Placement
from engine.weights.cuts import WHOLE, Cut, rows_of
from engine.weights.published import Matrix, read_matrix
from engine.weights.schemes import Scheme, own_format
from engine.weights.store import WeightStore
from engine.weights.tensors import Tensors

_Format = TypeVar("_Format", Int8Rows, Fp8Rows, Int4Groups)
_Rows = TypeVar("_Rows", bound=Matrix)


class SomeRows(NamedTuple):
    """The `rows`, which are called `name`, of a layer that has `total`."""

    name: str
    rows: Tensor
    total: int


Outputs = Mapping[str, int | SomeRows]
"""Layers that share their input, each with its number of rows. Their outputs lie side by side."""


class NotCalibratedError(Exception):
    """An int4 matrix is not in the store yet."""


class Weights:
    """Gives a model its tensors, and its matrices as products in the format that was chosen."""

    computes_with_torch = False  # even where the kernels have products of their own

    def __init__(
        self, tensors: Tensors, scheme: Scheme | None, store: WeightStore | None, placement: Placement
    ) -> None:
        self._tensors = tensors
        self._scheme = scheme
        self._store = store
        self._placement = placement
        self._kernels = placement.kernels

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def table(self, layer: str, rows: int, columns: int) -> Tensor:
        return self._dense({layer: rows}, columns).to(self._placement.dtype)

    def vector(self, name: str, length: int) -> Tensor:
        vector = self._tensors.read(name, (length,))
        return vector.to(self._placement.device, self._placement.activation_dtype, copy=True)

    def differ(self, layer: str, other: str, rows: int, columns: int) -> bool:
        """Whether the checkpoint has a plain matrix for `layer` that is not `other`'s."""
        if f"{layer}.weight" not in self:
            return False
        one, another = (self._tensors.read(f"{name}.weight", (rows, columns)) for name in (layer, other))
        return not one.equal(another.to(one.dtype))

    def floats(self, name: str, *shape: int) -> Tensor:
        return self._tensors.read(name, shape).to(self._placement.device, torch.float32, copy=True)

    def unquantized(self, outputs: Outputs, inputs: int, cut: Cut = WHOLE) -> Product:
        """For a small matrix whose errors would count for much."""
        self._check_unbiased(outputs)
        return self._unquantized(outputs, inputs, cut)

    def head(self, layer: str, rows: int, columns: int, table: Tensor | None) -> Product:
        """`table` is the layer's matrix, if that is loaded already."""
        # No later layer evens out its errors, so it is never narrower than int8.
        if self._placement.quantization != "none":
            return self._int8({layer: rows}, columns)
        return self._kernels.dense_product(self.table(layer, rows, columns) if table is None else table)

    def linear(self, outputs: Outputs, inputs: int, cut: Cut = WHOLE, *, bias: bool = False) -> Product:
        """`outputs` and `inputs` are of the whole matrix, of which the product has the `cut`."""
        product = self._product(outputs, inputs, cut)
        if not bias:
            self._check_unbiased(outputs)
        if not (bias and cut.has_bias):
            return product
        biases = torch.cat(
            [_picked(self.vector(f"{layer}.bias", _total(rows)), rows) for layer, rows in outputs.items()]
        )
        biases = biases if cut.rows is None else cut.of(biases)
        add_bias = self._kernels.add_bias
        return lambda x: add_bias(product(x), biases)

    def _check_unbiased(self, outputs: Outputs) -> None:
        # Some quantizers write biases of zeros for every layer.
        for layer, rows in outputs.items():
            if (name := f"{layer}.bias") in self and self._tensors.read(name, (_total(rows),)).any():
                raise ModelError(
                    f"the checkpoint has {name}, but config.json says that the layer has no bias"
                )

    def _unquantized(self, outputs: Outputs, inputs: int, cut: Cut) -> Product:
        return self._kernels.dense_product(self._dense(outputs, inputs, cut).to(self._placement.dtype))

    def _product(self, outputs: Outputs, inputs: int, cut: Cut) -> Product:
        match self._placement.quantization:
            case "none":
                return self._unquantized(outputs, inputs, cut)
            case "int8":
                return self._int8(outputs, inputs, cut)
            case wanted if self._scheme and own_format(self._scheme) == wanted:
                return self._as_published(_cut(self._read(outputs, inputs), cut))
            case "fp8":
                return self._kernels.fp8_product(self._kept("fp8", Fp8Rows, to_fp8, outputs, inputs, cut))
        return self._int4(outputs, inputs) if cut is WHOLE else self._calibrated(outputs, cut)

    def _int8(self, outputs: Outputs, inputs: int, cut: Cut = WHOLE) -> Product:
        return self._kernels.int8_product(self._kept("int8", Int8Rows, to_int8, outputs, inputs, cut))

    def _int4(self, outputs: Outputs, inputs: int) -> Product:
        return self._calibrated(outputs, WHOLE)

    def _calibrated(self, outputs: Outputs, cut: Cut) -> Product:
        if (stored := self._stored("int4", Int4Groups, outputs)) is None:
            raise NotCalibratedError
        return self._kernels.int4_product(cut.of(stored))

    def _kept(
        self,
        kind: str,
        form: type[_Format],
        quantize: Callable[[Tensor], _Format],
        outputs: Outputs,
        inputs: int,
        cut: Cut,
    ) -> _Format:
        if (matrix := self._stored(kind, form, outputs, cut)) is None:
            matrix = quantize(self._dense(outputs, inputs, cut))
            if self._store:
                self._store.offer(kind, stored_name(outputs) + cut.suffix, matrix._asdict())
        return matrix

    def _stored(self, kind: str, form: type[_Format], outputs: Outputs, cut: Cut = WHOLE) -> _Format | None:
        if not (self._store and (found := self._store.get(kind, stored_name(outputs) + cut.suffix))):
            return None
        return form(**{name: tensor.to(self._placement.device, copy=True) for name, tensor in found.items()})

    def _as_published(self, parts: list[Matrix]) -> Product:
        first = parts[0]
        if not all(_can_join(first, part) for part in parts):
            apart = [self._as_published([part]) for part in parts]
            return lambda x: torch.cat([product(x) for product in apart], dim=1)
        if isinstance(first, Tensor):  # its publisher left it as it was
            return self._kernels.dense_product(
                self._joined(*cast(list[Tensor], parts)).to(self._placement.dtype)
            )
        if isinstance(first, Fp8Rows):
            return self._kernels.fp8_product(Fp8Rows(*map(self._joined, *parts)))
        product = self._kernels.int4_product(Int4Groups(*map(self._joined, *(part[:3] for part in parts))))
        if first.order is None:
            return product
        return partial(_reordered, product, first.order.to(self._placement.device))

    def _dense(self, outputs: Outputs, inputs: int, cut: Cut = WHOLE) -> Tensor:
        parts = [one if isinstance(one, Tensor) else one.dense(inputs) for one in self._read(outputs, inputs)]
        return self._joined(*_cut(parts, cut))

    def _read(self, outputs: Outputs, inputs: int) -> list[Matrix]:
        return [
            _picked(read_matrix(self._tensors, self._scheme, layer, _total(rows), inputs), rows)
            for layer, rows in outputs.items()
        ]

    def _joined(self, *parts: Tensor) -> Tensor:
        """A copy on the device."""
        return torch.cat([part.to(self._placement.device) for part in parts])


def stored_name(outputs: Outputs) -> str:
    layer, rows = next(iter(outputs.items()))
    return f"{layer}.{rows.name}" if isinstance(rows, SomeRows) else layer


def _total(rows: int | SomeRows) -> int:
    return rows.total if isinstance(rows, SomeRows) else rows


def _picked(whole: _Rows, wanted: int | SomeRows) -> _Rows:
    return rows_of(whole, wanted.rows) if isinstance(wanted, SomeRows) else whole


def _cut(parts: list[_Rows], cut: Cut) -> list[_Rows]:
    heights = (
        len(part if isinstance(part, Tensor) else cast(Fp8Rows | Int4Groups, part).values) for part in parts
    )
    bounds = pairwise(accumulate(heights, initial=0))
    return [cut.within(*rows).of(part) for part, rows in zip(parts, bounds, strict=True)]


def _can_join(one: Matrix, other: Matrix) -> bool:
    if not (isinstance(one, Int4Groups) and isinstance(other, Int4Groups)):
        return type(one) is type(other)
    if one.order is None or other.order is None:
        return one.group == other.group and one.order is other.order
    return one.group == other.group and one.order.equal(other.order)


def _reordered(product: Product, order: Tensor, x: Tensor) -> Tensor:
    return product(x.index_select(1, order))
