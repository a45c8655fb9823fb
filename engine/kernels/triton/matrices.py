"""Quantized or stacked weights on a GPU, and the launches that multiply by them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from typing import Any, NamedTuple, Self

import torch
import triton
from torch import Tensor
from torch.nn import functional

from saltgate.engine.formats.fp8 import Fp8Blocks, Fp8Rows
from saltgate.engine.formats.hadamard import hadamard
from saltgate.engine.formats.int4 import Int4Groups
from saltgate.engine.formats.int8 import ROTATION_WIDTH, Int8Rows
from saltgate.engine.formats.mxfp4 import Mxfp4Groups
from saltgate.engine.kernels.layout import WeightMemory
from saltgate.engine.kernels.reference.kernels import DenseMatrix, Product, beside
from saltgate.engine.kernels.triton import products, tiles
from saltgate.engine.kernels.triton.tiles import Tiling

_DENSE_CHANNELS = 32


class ExpertGroups(NamedTuple):
    """Pairs of a token and an expert, in tiles that each have one expert."""

    experts: Tensor  # int32 [tokens, chosen]
    members: Tensor | None  # int32 [tiles * height]: each tile's pairs, then -1. None for one pair a tile
    height: int
    tiles: int  # the most that any routing fills


class Matrix(ABC):
    """One matrix, or a stack with one for each expert. Each of its `tensors` then has a leading axis more.

    The first tensor has the values. Offloading may put those in host memory. A stack then has none, but
    `addresses` with those of each expert's.
    """

    tallest = 128  # of its tiles
    result_type: torch.dtype | None = None  # if not that of the activations
    addresses: Tensor | None = None

    def __init__(self, outputs: int, tensors: Sequence[Tensor], processors: int) -> None:
        self.tensors = tensors
        self._outputs = outputs
        self._processors = processors
        self._arrivals = torch.zeros(tiles.MOST_SPLIT_TILES, dtype=torch.int32, device=tensors[0].device)

    @abstractmethod
    def __call__(self, x: Tensor, groups: ExpertGroups | None = None) -> Tensor:
        """Multiplies `x`, which has a row a token or a pair. A stack needs `groups`, and gives one a pair."""

    def stacked_with(self, others: Sequence["Matrix"], memory: WeightMemory | None) -> Self:
        """It copies their tensors, but for the values that a `memory` holds."""
        stack = copy(self)
        values, *scales = zip(self.tensors, *(one.tensors for one in others), strict=True)
        if memory:
            stack.addresses = memory.addresses_of(values)
            joined = stack.addresses.new_empty(0, *values[0].shape, dtype=values[0].dtype)
        else:
            joined = torch.stack(values)
        stack.tensors = [joined, *map(torch.stack, scales)]
        stack._arrivals = self._arrivals.to(joined.device)
        return stack

    def _tensors_beside(self, x: Tensor) -> list[Tensor]:
        values, *scales = self.tensors
        return [beside(x, values), *scales]

    def _tile_rows(self, x: Tensor, groups: ExpertGroups | None) -> tuple[int, int]:
        """The height of a tile, and the rows to cover."""
        if groups:
            return groups.height, groups.tiles * groups.height
        return min(tiles.height(len(x)), self.tallest), len(x)

    def _launch(
        self,
        kernel: Any,
        tiling: Tiling,
        x: Tensor,
        groups: ExpertGroups | None,
        *operands: Tensor | None,
        **sizes: int,
    ) -> Tensor:
        _, rows = self._tile_rows(x, groups)
        output = x.new_empty(
            groups.experts.numel() if groups else rows, self._outputs, dtype=self.result_type
        )
        count, partials = tiling.tiles(rows, self._outputs), None
        if tiling.splits > 1:
            partials = x.new_empty(count * tiling.splits * tiling.rows * tiling.channels, dtype=torch.float32)
        kernel[(count, tiling.splits)](
            output,
            *operands,
            *(groups[:2] if groups else (None, None)),
            self.addresses,
            partials,
            self._arrivals,
            rows,
            OUTPUTS=self._outputs,
            FANOUT=len(output) // len(x),
            ROWS=tiling.rows,
            CHANNELS=tiling.channels,
            SPLITS=tiling.splits,
            **sizes,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        return output

    def _launch_plain(
        self, x: Tensor, groups: ExpertGroups | None, values: Tensor, *operands: Tensor | None
    ) -> Tensor:
        """Launches `plain_product`. `values` is `x` in the type of the weights."""
        height, rows = self._tile_rows(x, groups)
        tiling = tiles.for_plain(height, rows, self._outputs, values.element_size(), self._processors)
        sizes = {"DEPTH": values.shape[1], "STEP": tiling.step}
        return self._launch(products.plain_product, tiling, x, groups, values, *operands, **sizes)


class _FloatMatrix(Matrix):
    """An unquantized matrix for a stack, whose groups cuBLAS takes only if the host knows their sizes."""

    def __init__(self, weight: Tensor, processors: int) -> None:
        super().__init__(len(weight), [weight], processors)
        if weight.dtype == torch.float32:  # without tensor cores, a taller tile runs out of registers
            self.tallest = 64

    def __call__(self, x: Tensor, groups: ExpertGroups | None = None) -> Tensor:
        [weights] = self._tensors_beside(x)
        return self._launch_plain(x, groups, x.to(weights.dtype), None, weights, None)


class WideMatrix(_FloatMatrix):
    """An unquantized matrix whose sums stay float32."""

    result_type = torch.float32


class ByteMatrix(Matrix):
    def __init__(self, weight: Int8Rows | Fp8Rows, processors: int) -> None:
        values, scales = weight
        padded = functional.pad(values.view(torch.uint8), (0, -values.shape[1] % ROTATION_WIDTH))
        super().__init__(len(values), [padded.view(values.dtype), scales], processors)
        self._hadamard = hadamard(ROTATION_WIDTH, values.device) if isinstance(weight, Int8Rows) else None

    def __call__(self, x: Tensor, groups: ExpertGroups | None = None) -> Tensor:
        weights, weight_scales = self._tensors_beside(x)
        (rows, width), depth = x.shape, weights.shape[-1]
        if self._hadamard is not None:
            self._hadamard = self._hadamard.to(x.dtype)  # eighths, which every type holds
        values, scales = weights.new_empty(rows, depth), weight_scales.new_empty(rows)
        runs = max(triton.next_power_of_2(depth // ROTATION_WIDTH), 16)
        sizes, warps = {"WIDTH": width, "DEPTH": depth, "RUNS": runs}, 4 if runs <= 64 else 16
        products.quantize_rows[(rows,)](x, self._hadamard, values, scales, **sizes, num_warps=warps)
        return self._launch_plain(x, groups, values, scales, weights, weight_scales)


class BlockFp8Matrix(Matrix):
    def __init__(self, weight: Fp8Blocks, processors: int) -> None:
        values, scales, self._group = weight
        padded = functional.pad(values.view(torch.int8), (0, -values.shape[1] % self._group))
        super().__init__(len(values), [padded, scales.T.contiguous()], processors)

    def __call__(self, x: Tensor, groups: ExpertGroups | None = None) -> Tensor:
        tiling = tiles.for_plain(
            *self._tile_rows(x, groups), self._outputs, x.element_size(), self._processors
        )
        sizes = {"WIDTH": x.shape[1], "GROUP": self._group, "STEP": min(tiling.step, self._group)}
        return self._launch(
            products.block_fp8_product, tiling, x, groups, x, *self._tensors_beside(x), **sizes
        )


class FourBitMatrix(Matrix):
    tallest = 64

    def __init__(self, weight: Int4Groups | Mxfp4Groups, processors: int) -> None:
        if isinstance(weight, Mxfp4Groups):
            codes, grids = weight.codes(), weight.exponents
        else:
            codes = weight.levels()
            grids = weight.zeros.int() << 16 | weight.scales.view(torch.int16).int() & 0xFFFF
        outputs, groups, group = codes.shape
        quads = functional.pad(codes, (0, 0, 0, -groups % 4)).view(outputs, -1, 4, group)
        a, b, c, d = quads.transpose(0, 1).unbind(2)
        words = torch.stack([a | b << 4, c | d << 4], -1).contiguous().view(torch.int16)[..., 0]
        super().__init__(outputs, [words, functional.pad(grids, (0, -groups % 4)).T.contiguous()], processors)

    def __call__(self, x: Tensor, groups: ExpertGroups | None = None) -> Tensor:
        words, grids = self._tensors_beside(x)
        (rows, width), group = x.shape, words.shape[-1]
        if groups is None and rows > tiles.MOST_FUSED_INT4_ROWS:
            dense = x.new_empty(self._outputs, width)
            products.int4_to_dense[(triton.cdiv(self._outputs, _DENSE_CHANNELS), len(words))](
                dense, words, grids, self._outputs, width, group, _DENSE_CHANNELS
            )
            return functional.linear(x, dense)
        tiling = tiles.for_int4(*self._tile_rows(x, groups), self._outputs, self._processors)
        return self._launch(
            products.int4_product, tiling, x, groups, x, words, grids, WIDTH=width, GROUP=group
        )


def stacked(parts: Sequence[Product], processors: int, memory: WeightMemory | None) -> Matrix | None:
    """`parts` as one stack, or `None` unless they are all matrices of one format and shape."""
    own = (_FloatMatrix(one.weight, processors) if isinstance(one, DenseMatrix) else one for one in parts)
    matrices = [one for one in own if isinstance(one, Matrix)]
    forms = {tuple((tensor.dtype, tensor.shape) for tensor in one.tensors) for one in matrices}
    if len(matrices) < len(parts) or len(forms) != 1:
        return None
    return matrices[0].stacked_with(matrices[1:], memory)
