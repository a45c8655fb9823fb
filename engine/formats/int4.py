"""The int4 format: a weight is (level - zero) * scale, and each group of columns has a zero and a scale."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from saltgate.engine.formats.rows import in_runs_of_rows

GROUP = 64  # that we quantize to; published checkpoints may have 32
TOP_LEVEL = 15


class Int4Groups(NamedTuple):
    values: Tensor  # uint8 [rows, columns padded to whole groups / 2]; the even column has the low bits
    scales: Tensor  # float16 [rows, groups]
    zeros: Tensor  # uint8 [rows, groups]
    order: Tensor | None = None  # which input each column takes, if not its own

    @property
    def group(self) -> int:
        return 2 * self.values.shape[1] // self.scales.shape[1]

    def levels(self) -> Tensor:
        """The unpacked levels, as [rows, groups, group]."""
        return torch.stack([self.values & 15, self.values >> 4], -1).view(*self.scales.shape, -1)

    def dense(self, columns: int) -> Tensor:
        weights = (self.levels().float() - self.zeros[..., None]) * self.scales[..., None]
        weights = weights.flatten(1)[:, :columns]
        return weights if self.order is None else weights[:, self.order.argsort()]


def packed(levels: Tensor) -> Tensor:
    pairs = levels.to(torch.uint8).contiguous().view(len(levels), -1, 2)
    return pairs[..., 0] | pairs[..., 1] << 4


def in_groups(matrix: Tensor) -> Tensor:
    return functional.pad(matrix.float(), (0, -matrix.shape[1] % GROUP)).view(len(matrix), -1, GROUP)


def grid_between(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Scales and zeros in float32 that the format holds exactly."""
    low, high = low.clamp(max=0), high.clamp(min=0)
    scales = ((high - low) / TOP_LEVEL).clamp_(min=2**-24).half().float()
    return scales, (-low / scales).round_().clamp_(0, TOP_LEVEL)


def nearest_levels(weights: Tensor, scales: Tensor, zeros: Tensor) -> Tensor:
    return (weights / scales).round_().add_(zeros).clamp_(0, TOP_LEVEL)


def to_int4(matrix: Tensor) -> Int4Groups:
    """Quantizes by plain rounding. `gptq.py` does far better, given a sample of the inputs."""
    return Int4Groups(*in_runs_of_rows(_round, matrix))


def _round(rows: Tensor) -> tuple[Tensor, ...]:
    groups = in_groups(rows)
    scales, zeros = grid_between(groups.amin(-1), groups.amax(-1))
    levels = nearest_levels(groups, scales[..., None], zeros[..., None])
    return packed(levels), scales.half(), zeros.to(torch.uint8)
