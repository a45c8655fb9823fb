"""Reads the matrices of GPTQ, AWQ, FP8 and compressed-tensors checkpoints."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from engine.errors import ModelError
from engine.formats.fp8 import FP8, Fp8Rows
from engine.formats.int4 import GROUP, Int4Groups, packed
from engine.weights.schemes import Awq, Compressed, CompressedWeights, Fp8, Gptq, Scheme
from engine.weights.tensors import Tensors

Matrix = Tensor | Fp8Rows | Int4Groups

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight outputs in their word


def read_matrix(tensors: Tensors, scheme: Scheme | None, layer: str, rows: int, columns: int) -> Matrix:
    """In one of our formats if that holds it exactly, and otherwise dense."""
    reader = _Reader(tensors, layer, rows, columns)
    match scheme:
        case Gptq() if reader.has("qweight"):
            return reader.gptq(scheme)
        case Awq() if reader.has("qweight"):
            return reader.awq(scheme)
        case Compressed(weights=weights) if reader.has("weight_packed"):
            return reader.pack_quantized(weights)
        case Compressed(weights=weights) if reader.has("weight_scale"):
            block = weights.block_structure or (1, reader.group(weights.group_size))
            return reader.scaled("weight_scale", block, has_zeros=not weights.symmetric)
        case Fp8(weight_block_size=given):
            for name in filter(reader.has, ("weight_scale_inv", "weight_scale")):
                return reader.scaled(name, given or (1, columns))
    weight = tensors.read(f"{layer}.weight", (rows, columns))
    if weight.itemsize == 1 or not weight.is_floating_point():
        raise ModelError(
            f"{layer}.weight is {weight.dtype}, but the checkpoint does not say how it is scaled"
        )
    return weight


class _Reader:
    def __init__(self, tensors: Tensors, layer: str, rows: int, columns: int) -> None:
        self._tensors = tensors
        self._layer = layer
        self._rows = rows
        self._columns = columns

    def has(self, name: str) -> bool:
        return f"{self._layer}.{name}" in self._tensors

    def group(self, size: int | None) -> int:
        return size if size and size > 0 else self._columns

    def gptq(self, scheme: Gptq) -> Matrix:
        rows, columns, bits, group = self._rows, self._columns, scheme.bits, self.group(scheme.group_size)
        groups = math.ceil(columns / group)
        levels = _fields(self._words("qweight", math.ceil(columns * bits / 32), rows).T, bits)[:, :columns]
        zeros = self._words("qzeros", groups, math.ceil(rows * bits / 32))
        if scheme.checkpoint_format == "gptq":  # the first version stores each zero less one
            zeros = zeros + sum(1 << shift for shift in range(0, 32, bits))
        scales = self._read("scales", (groups, rows)).T
        return self._grouped(levels, scales, _fields(zeros, bits)[:, :rows].T, bits, group, "g_idx")

    def awq(self, scheme: Awq) -> Matrix:
        group, width = self.group(scheme.group_size), self._rows // 8
        groups = math.ceil(self._columns / group)
        levels, zeros = (
            _fields(words, 4).view(len(words), -1, 8)[..., _AWQ_PLACES].flatten(1).T
            for words in (self._words("qweight", self._columns, width), self._words("qzeros", groups, width))
        )
        return self._grouped(levels, self._read("scales", (groups, self._rows)).T, zeros, 4, group, "g_idx")

    def pack_quantized(self, weights: CompressedWeights) -> Matrix:
        rows, columns, bits = self._rows, self._columns, weights.num_bits
        group = self.group(weights.group_size)
        groups = math.ceil(columns / group)
        levels = _fields(self._words("weight_packed", rows, math.ceil(columns * bits / 32)), bits)[
            :, :columns
        ]
        zeros = levels.new_full((rows, groups), 1 << bits - 1)
        if not weights.symmetric:
            words = self._words("weight_zero_point", math.ceil(rows * bits / 32), groups)
            zeros = _fields(words.T, bits)[:, :rows].T
        scales = self._read("weight_scale", (rows, groups), (1,), ()).expand(rows, groups)
        return self._grouped(levels, scales, zeros, bits, group, "weight_g_idx")

    def scaled(self, name: str, block: tuple[int, int], *, has_zeros: bool = False) -> Matrix:
        """A weight in a byte, and a scale for each block, each row or the whole."""
        rows, columns = self._rows, self._columns
        grid = math.ceil(rows / block[0]), math.ceil(columns / block[1])

        def for_each_block(name: str) -> Tensor:
            return self._read(name, grid, (1, 1), (1,), ()).float().expand(grid)

        def for_each_weight(values: Tensor) -> Tensor:
            return values[torch.arange(rows) // block[0]][:, torch.arange(columns) // block[1]]

        weight, scales = self._read("weight", (rows, columns)), for_each_block(name)
        if weight.dtype == FP8 and block == (1, columns) and not has_zeros:
            return Fp8Rows(weight, scales[:, 0])
        zeros = for_each_weight(for_each_block("weight_zero_point")) if has_zeros else 0
        return (weight.float() - zeros) * for_each_weight(scales)

    def _grouped(
        self, levels: Tensor, scales: Tensor, zeros: Tensor, bits: int, group: int, index: str
    ) -> Matrix:
        """`index` names the tensor, if there is one, that says which group each column is in."""
        columns = self._columns
        in_turn = groups = torch.arange(columns, device=levels.device) // group
        order = None
        if self.has(index) and not (given := self._read(index, (columns,)).long()).equal(in_turn):
            groups, order = given, given.argsort(stable=True)
            if not groups[order].equal(in_turn):
                raise ModelError(f"{self._layer}.{index} does not put {group} columns in each group")
        own_group = GROUP if group >= columns else math.gcd(group, GROUP)
        if bits > 4 or own_group < 32:
            return (levels.float() - zeros[:, groups]) * scales[:, groups]
        ordered = functional.pad(levels if order is None else levels[:, order], (0, -columns % own_group))
        firsts = in_turn[::own_group]
        return Int4Groups(packed(ordered), scales[:, firsts].half(), zeros[:, firsts], order)

    def _words(self, name: str, *shape: int) -> Tensor:
        if (words := self._read(name, shape)).dtype != torch.int32:
            raise ModelError(f"{self._layer}.{name} is {words.dtype}, but its method packs into int32")
        return words

    def _read(self, name: str, *shapes: tuple[int, ...]) -> Tensor:
        return self._tensors.read(f"{self._layer}.{name}", *shapes)


def _fields(words: Tensor, bits: int) -> Tensor:
    """Each row's fields as uint8, from the lowest bits on."""
    parts = words.flatten().view(torch.uint8).view(len(words), -1)
    return torch.stack([parts >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], -1).flatten(1)
