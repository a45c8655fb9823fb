"""The int8 format: rotate each run of 64 columns by a Hadamard matrix, then scale each row to ±127.

The rotation is orthogonal, so rotating weights and activations alike leaves their product unchanged. It
spreads outliers over their neighbours, which makes one scale for a whole row good enough, and the product
a single int32 sum that does not depend on the rest of the batch.
"""

import math
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

ROTATION_WIDTH = 64
_ROWS_AT_ONCE = 512  # keeps the float32 copies small enough for the processor's cache


class Int8Rows(NamedTuple):
    values: Tensor  # int8 [rows, columns padded to a multiple of 64]
    scales: Tensor  # float32 [rows]


def quantize(matrix: Tensor) -> Int8Rows:
    values, scales = zip(*map(_quantize_rows, torch.split(matrix, _ROWS_AT_ONCE)), strict=True)
    return Int8Rows(torch.cat(values), torch.cat(scales))


def _quantize_rows(rows: Tensor) -> Int8Rows:
    padded = functional.pad(rows.float(), (0, -rows.shape[1] % ROTATION_WIDTH))
    rotated = (padded.reshape(-1, ROTATION_WIDTH) @ _hadamard(rows.device)).view(padded.shape)
    scales = rotated.abs().amax(1).clamp_(min=1e-30) / 127
    return Int8Rows(rotated.div_(scales[:, None]).round_().to(torch.int8), scales)


@cache
def _hadamard(device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < ROTATION_WIDTH:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (matrix / math.sqrt(ROTATION_WIDTH)).to(device)
