"""Converts large matrices a few rows at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

_ROWS_AT_ONCE = 512


def in_runs_of_rows(convert: Callable[[Tensor], tuple[Tensor, ...]], matrix: Tensor) -> list[Tensor]:
    """Returns `convert(matrix)`, in pieces whose float32 copies fit the processor's cache."""
    return [torch.cat(parts) for parts in zip(*map(convert, torch.split(matrix, _ROWS_AT_ONCE)), strict=True)]
