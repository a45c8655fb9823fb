"""The fp8 formats: E4M3 numbers, with a scale for each row or, as some are published, for each block."""

from typing import NamedTuple

import torch
from torch import Tensor

from saltgate.engine.formats.rows import in_runs_of_rows

FP8 = torch.float8_e4m3fn
FP8_MAX = 448


class Fp8Rows(NamedTuple):
    values: Tensor  # [rows, columns]
    scales: Tensor  # float32 [rows]

    def dense(self, columns: int) -> Tensor:
        return self.values[:, :columns].float() * self.scales[:, None]


class Fp8Blocks(NamedTuple):
    """Each row has its own copy of its blocks' scales, so that rows can be picked and joined freely."""

    values: Tensor  # [rows, columns]
    scales: Tensor  # float32 [rows, groups]; the last group may be short
    group: int  # the columns that share a scale: 32, 64 or 128

    def dense(self, columns: int) -> Tensor:
        return self.values[:, :columns].float() * self.scales.repeat_interleave(self.group, 1)[:, :columns]


def to_fp8(matrix: Tensor) -> Fp8Rows:
    return Fp8Rows(*in_runs_of_rows(_quantize, matrix))


def _quantize(rows: Tensor) -> Fp8Rows:
    scales = rows.abs().amax(1).float().clamp_(min=1e-30) / FP8_MAX
    return Fp8Rows((rows / scales[:, None]).to(FP8), scales)
