"""Reads the matrices of GPTQ, AWQ, FP8, MXFP4 and compressed-tensors checkpoints."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from saltgate.engine.errors import ModelError
from saltgate.engine.formats.fp8 import FP8, Fp8Blocks, Fp8Rows
from saltgate.engine.formats.int4 import GROUP, Int4Groups, packed
from saltgate.engine.formats.mxfp4 import Mxfp4Groups, from_e8m0
from saltgate.engine.formats.sizes import LEAST_GROUP, MXFP4_GROUP, WIDEST_FP8_GROUP
from saltgate.engine.weights.schemes import Awq, Compressed, Fp8, Gptq, Layout, ModelOpt, Mxfp4, Scheme
from saltgate.engine.weights.tensors import Tensors

Matrix = Tensor | Fp8Rows | Fp8Blocks | Int4Groups | Mxfp4Groups

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight outputs in their word
_SIGNS_OF_QUANTIZATION = ("qweight", "weight_packed", "scales", "weight_scale_inv")


def read_matrix(tensors: Tensors, scheme: Scheme | None, layer: str, rows: int, columns: int) -> Matrix:
    """Reads a layer's matrix, in one of our formats if that holds it exactly, and otherwise dense."""
    reader = _Reader(tensors, scheme.layouts if scheme else [], layer, rows, columns)
    match scheme:
        case Gptq() if reader.has("qweight"):
            return reader.gptq(scheme)
        case Awq() if reader.has("qweight"):
            return reader.awq()
        case Mxfp4() if reader.has("blocks"):
            return reader.mxfp4("blocks", "scales")
        case Compressed() if scheme.is_mxfp4 and reader.has("weight_packed"):
            return reader.mxfp4("weight_packed", "weight_scale")
        case Compressed() if reader.has("weight_packed") or reader.has("weight_scale"):
            return reader.compressed(scheme)
        case Fp8() | ModelOpt():
            for name in filter(reader.has, ("weight_scale_inv", "weight_scale")):
                return reader.fp8(scheme, name)
    for name in filter(reader.has, _SIGNS_OF_QUANTIZATION):
        raise ModelError(f"the checkpoint has {layer}.{name}, which no quantization_config explains")
    weight = tensors.read(f"{layer}.weight", (rows, columns))
    if weight.itemsize == 1 or not weight.is_floating_point():
        raise ModelError(
            f"{layer}.weight is {weight.dtype}, but the checkpoint does not say how it is scaled"
        )
    return weight


class _Reader:
    def __init__(self, tensors: Tensors, layouts: list[Layout], layer: str, rows: int, columns: int) -> None:
        self._tensors = tensors
        self._layer = layer
        self._rows = rows
        self._columns = columns
        self._widths = [layout.bits for layout in layouts]
        blocks = [(layout.rows, layout.columns or columns) for layout in layouts]
        # By the shape of their scales.
        self._blocks = {(math.ceil(rows / one[0]), math.ceil(columns / one[1])): one for one in blocks}

    def has(self, name: str) -> bool:
        return f"{self._layer}.{name}" in self._tensors

    def gptq(self, scheme: Gptq) -> Matrix:
        rows, columns = self._rows, self._columns
        widths = {(_word_count(columns, bits), rows): bits for bits in self._widths}
        words = self._words("qweight", *widths)
        bits = widths[len(words), rows]
        scales, group = self._transposed_scales()
        zeros = self._words("qzeros", (scales.shape[1], _word_count(rows, bits)))
        stored, middle = _fields(zeros, bits)[:, :rows], 1 << bits - 1
        is_first_version = scheme.is_first_version
        # Some checkpoints are labelled with the wrong version, which symmetric zeros give away.
        if scheme.sym and any((stored == zero).all() for zero in (middle - 1, middle)):
            is_first_version = int(stored[0, 0]) < middle
        if is_first_version:
            # Each zero is stored less one. GPTQModel subtracts from whole words, so a 0 borrows.
            stored = _fields(zeros + sum(1 << shift for shift in range(0, 32, bits)), bits)[:, :rows]
        return self._grouped(_fields(words.T, bits)[:, :columns], scales, stored.T, bits, group, "g_idx")

    def awq(self) -> Matrix:
        scales, group = self._transposed_scales()
        levels, zeros = (
            _fields(self._words(name, (length, _word_count(self._rows, 4))), 4)
            .view(length, -1, 8)[..., _AWQ_PLACES]
            .flatten(1)
            .T[: self._rows]
            for name, length in (("qweight", self._columns), ("qzeros", scales.shape[1]))
        )
        return self._grouped(levels, scales, zeros, 4, group, "g_idx")

    def fp8(self, scheme: Fp8 | ModelOpt, name: str) -> Matrix:
        weight, scales = self._bytes(), self._read(name, *self._scale_shapes())
        if isinstance(scheme, Fp8) and scheme.scale_fmt == "ue8m0" and scales.dtype == torch.uint8:
            scales = from_e8m0(scales)
        scales, group = self._for_each_row(self._as_floats(name, scales))
        if not weight.is_floating_point():
            raise ModelError(f"{self._layer}.weight is {weight.dtype}, but its method is fp8")
        divides = isinstance(scheme, Fp8) and scheme.weight_scale_semantics
        return self._scaled(weight, 1 / scales if divides else scales, group)

    def mxfp4(self, values_name: str, exponents_name: str) -> Matrix:
        rows, groups, size = self._rows, math.ceil(self._columns / MXFP4_GROUP), MXFP4_GROUP // 2
        shapes = (rows, groups, size), (rows, math.ceil(self._columns / 2))
        values = self._read(values_name, *shapes).flatten(1)
        exponents = self._read(exponents_name, (rows, groups))
        if values.dtype != torch.uint8 or exponents.dtype not in (torch.uint8, torch.float8_e8m0fnu):
            raise ModelError(
                f"{self._layer} has {values.dtype} weights and {exponents.dtype} scales, but MXFP4 has bytes"
            )
        if missing := groups * size - values.shape[1]:
            values = functional.pad(values, (0, missing))
        return Mxfp4Groups(values, exponents.view(torch.uint8))

    def compressed(self, scheme: Compressed) -> Matrix:
        rows, columns = self._rows, self._columns
        scales, group = self._scales("weight_scale")
        if self.has("weight_packed"):
            widths = {(rows, _word_count(columns, bits)): bits for bits in self._widths}
            words = self._words("weight_packed", *widths)
            bits = widths[rows, words.shape[1]]
            levels = _fields(words, bits)[:, :columns]
        elif (weight := self._bytes()).dtype == torch.int8:
            bits = max(self._widths)
            levels = _unsigned(weight, bits)
        else:
            return self._scaled(weight, scales, group)
        zeros = levels.new_full(scales.shape, 1 << bits - 1)
        if self.has("weight_zero_point") or not any(one.symmetric for one in scheme.weights):
            zeros = self._zero_points(bits).expand(scales.shape)
        return self._grouped(levels, scales, zeros, bits, group, "weight_g_idx")

    def _zero_points(self, bits: int) -> Tensor:
        """Reads the zero points, which are packed only beside packed weights, and only by later writers."""
        words = [(_word_count(self._rows, bits), groups) for _, groups in self._blocks]
        zeros = self._read("weight_zero_point", *self._scale_shapes(), *words)
        if zeros.dtype == torch.int32 and zeros.shape in words:
            return _fields(zeros.T, bits)[:, : self._rows].T
        return _unsigned(self._for_each_row(zeros)[0], bits)

    def _scaled(self, weight: Tensor, scales: Tensor, group: int) -> Matrix:
        if weight.dtype == FP8 and scales.shape[1] == 1:
            return Fp8Rows(weight, scales[:, 0])
        (groups, order), own_group = self._groups(group, "weight_g_idx"), math.gcd(group, WIDEST_FP8_GROUP)
        if weight.dtype != FP8 or order is not None or own_group < LEAST_GROUP:
            return weight.float() * scales[:, groups]
        return Fp8Blocks(weight, scales[:, groups[::own_group]], own_group)

    def _grouped(
        self, levels: Tensor, scales: Tensor, zeros: Tensor, bits: int, group: int, index: str
    ) -> Matrix:
        columns = self._columns
        groups, order = self._groups(group, index)
        own_group = GROUP if group >= columns else math.gcd(group, GROUP)
        if bits > 4 or own_group < LEAST_GROUP:
            return (levels.float() - zeros[:, groups]) * scales[:, groups]
        ordered = functional.pad(levels if order is None else levels[:, order], (0, -columns % own_group))
        firsts = torch.arange(0, columns, own_group) // group
        return Int4Groups(packed(ordered), scales[:, firsts].half(), zeros[:, firsts], order)

    def _groups(self, size: int, index: str) -> tuple[Tensor, Tensor | None]:
        """Each column's group, and the columns sorted by group if the tensor `index` shuffles them."""
        in_turn = torch.arange(self._columns) // size
        given = self._read(index, (self._columns,)).long() if self.has(index) else in_turn
        if given.equal(in_turn) or (given == -1).all():  # compressed-tensors leaves an unused one at -1
            return in_turn, None
        order = given.argsort(stable=True)
        if not given[order].equal(in_turn):
            raise ModelError(f"{self._layer}.{index} does not put {size} columns in each group")
        return given, order

    def _transposed_scales(self) -> tuple[Tensor, int]:
        scales = self._as_floats("scales", self._read("scales", *(shape[::-1] for shape in self._blocks)))
        return self._for_each_row(scales.T)

    def _scales(self, name: str) -> tuple[Tensor, int]:
        return self._for_each_row(self._as_floats(name, self._read(name, *self._scale_shapes())))

    def _scale_shapes(self) -> list[tuple[int, ...]]:
        """The shapes that scales may have: one for each block, for each row, or for the whole matrix."""
        spaced = [(high, 1, wide, 1) for high, wide in self._blocks]  # as ModelOpt saves those of blocks
        return [*self._blocks, *spaced, (self._rows, 1), (self._rows,), (1, 1), (1,), ()]

    def _for_each_row(self, values: Tensor) -> tuple[Tensor, int]:
        """Spreads scales or zeros to [rows, groups]. Also returns the number of columns in a group."""
        grid = values.flatten(1) if values.dim() >= 2 else values.reshape(-1, 1)
        whole = (self._rows if len(grid) == 1 else 1, self._columns)
        height, width = self._blocks.get((len(grid), grid.shape[1]), whole)
        return grid[torch.arange(self._rows) // height], width

    def _as_floats(self, name: str, scales: Tensor) -> Tensor:
        if not scales.is_floating_point():
            raise ModelError(f"{self._layer}.{name} is {scales.dtype}, but scales must be floats")
        return scales.float()

    def _bytes(self) -> Tensor:
        weight = self._read("weight", (self._rows, self._columns))
        # Of a wider one, nothing says whether the scales are applied already.
        if weight.itemsize > 1 or not (weight.is_floating_point() or weight.dtype == torch.int8):
            raise ModelError(f"{self._layer}.weight has scales, but is {weight.dtype}, not fp8 or int8")
        return weight

    def _words(self, name: str, *shapes: tuple[int, ...]) -> Tensor:
        if (words := self._read(name, *shapes)).dtype != torch.int32:
            raise ModelError(f"{self._layer}.{name} is {words.dtype}, but its method packs into int32")
        return words

    def _read(self, name: str, *shapes: tuple[int, ...]) -> Tensor:
        return self._tensors.read(f"{self._layer}.{name}", *shapes)


def _word_count(fields: int, bits: int) -> int:
    return math.ceil(fields * bits / 32)


def _unsigned(values: Tensor, bits: int) -> Tensor:
    return (values.short() + (1 << bits - 1)).byte()


def _fields(words: Tensor, bits: int) -> Tensor:
    """Each row's fields as uint8, from the lowest bits on."""
    parts = words.flatten().view(torch.uint8).view(len(words), -1)
    return torch.stack([parts >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1).flatten(1)
