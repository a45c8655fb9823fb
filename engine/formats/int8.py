"""The int8 format: rotate each run of 64 columns, then scale each row to ±127.

Weights and activations get the same. The rotation makes one scale for a whole row good enough, and so the
product is a single int32 sum that does not depend on the rest of the batch.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from saltgate.engine.formats.hadamard import rotated
from saltgate.engine.formats.rows import in_runs_of_rows

ROTATION_WIDTH = 64


class Int8Rows(NamedTuple):
    values: Tensor  # int8 [rows, columns padded to a multiple of 64]
    scales: Tensor  # float32 [rows]


def to_int8(matrix: Tensor) -> Int8Rows:
    return Int8Rows(*in_runs_of_rows(_quantize, matrix))


def _quantize(rows: Tensor) -> Int8Rows:
    spread = rotated(functional.pad(rows.float(), (0, -rows.shape[1] % ROTATION_WIDTH)), ROTATION_WIDTH)
    scales = spread.abs().amax(1).clamp_(min=1e-30) / 127
    return Int8Rows(spread.div_(scales[:, None]).round_().to(torch.int8), scales)
