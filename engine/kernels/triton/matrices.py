"""Quantized weights on a GPU, and the launches that multiply by them."""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.nn import functional

from engine.formats.fp8 import Fp8Rows
from engine.formats.hadamard import hadamard
from engine.formats.int4 import Int4Groups
from engine.formats.int8 import ROTATION_WIDTH, Int8Rows
from engine.kernels.triton import products, tiles
from engine.kernels.triton.tiles import Tiling

_DENSE_CHANNELS = 32


class _Matrix:
    def __init__(self, outputs: int, device: torch.device, processors: int) -> None:
        self._outputs = outputs
        self._processors = processors
        self._arrivals = torch.zeros(tiles.MOST_SPLIT_TILES, dtype=torch.int32, device=device)

    def _launch(self, kernel: Any, tiling: Tiling, x: Tensor, *operands: Tensor, **sizes: int) -> Tensor:
        output, count = x.new_empty(len(x), self._outputs), tiling.tiles(len(x), self._outputs)
        partials = None
        if tiling.splits > 1:
            partials = x.new_empty(count * tiling.splits * tiling.rows * tiling.channels, dtype=torch.float32)
        kernel[(count, tiling.splits)](
            output,
            *operands,
            partials,
            self._arrivals,
            len(x),
            OUTPUTS=self._outputs,
            ROWS=tiling.rows,
            CHANNELS=tiling.channels,
            SPLITS=tiling.splits,
            **sizes,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        return output


class ByteMatrix(_Matrix):
    def __init__(self, weight: Int8Rows | Fp8Rows, processors: int) -> None:
        values, self._scales = weight
        super().__init__(len(values), values.device, processors)
        padding = (0, -values.shape[1] % ROTATION_WIDTH)
        self._values = functional.pad(values.view(torch.uint8), padding).view(values.dtype)
        self._hadamard = hadamard(ROTATION_WIDTH, values.device) if isinstance(weight, Int8Rows) else None

    def __call__(self, x: Tensor) -> Tensor:
        (rows, width), depth = x.shape, self._values.shape[1]
        if self._hadamard is not None:
            self._hadamard = self._hadamard.to(x.dtype)  # eighths, which every type holds
        values, scales = self._values.new_empty(rows, depth), self._scales.new_empty(rows)
        runs = max(triton.next_power_of_2(depth // ROTATION_WIDTH), 16)
        products.quantize_rows[(rows,)](
            x,
            self._hadamard,
            values,
            scales,
            WIDTH=width,
            DEPTH=depth,
            RUNS=runs,
            num_warps=4 if runs <= 64 else 16,
        )
        tiling = tiles.for_bytes(rows, self._outputs, self._processors)
        operands = values, scales, self._values, self._scales
        return self._launch(products.byte_product, tiling, x, *operands, DEPTH=depth, STEP=tiling.step)


class Int4Matrix(_Matrix):
    def __init__(self, weight: Int4Groups, processors: int) -> None:
        outputs, groups = weight.scales.shape
        super().__init__(outputs, weight.values.device, processors)
        self._group = weight.group
        quads = functional.pad(weight.levels(), (0, 0, 0, -groups % 4)).view(outputs, -1, 4, self._group)
        a, b, c, d = quads.transpose(0, 1).unbind(2)
        self._words = torch.stack([a | b << 4, c | d << 4], -1).contiguous().view(torch.int16)[..., 0]
        grids = weight.zeros.int() << 16 | weight.scales.view(torch.int16).int() & 0xFFFF
        self._grids = functional.pad(grids, (0, -groups % 4)).T.contiguous()

    def __call__(self, x: Tensor) -> Tensor:
        rows, width = x.shape
        if rows > tiles.MOST_FUSED_INT4_ROWS:
            dense = x.new_empty(self._outputs, width)
            products.int4_to_dense[(triton.cdiv(self._outputs, _DENSE_CHANNELS), len(self._words))](
                dense, self._words, self._grids, self._outputs, width, self._group, _DENSE_CHANNELS
            )
            return functional.linear(x, dense)
        tiling = tiles.for_int4(rows, self._outputs, self._processors)
        return self._launch(
            products.int4_product, tiling, x, x, self._words, self._grids, WIDTH=width, GROUP=self._group
        )
