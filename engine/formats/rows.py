from collections.abc import Callable

import torch
from torch import Tensor

_ROWS_AT_ONCE = 512


def in_runs_of_rows(convert: Callable[[Tensor], tuple[Tensor, ...]], matrix: Tensor) -> list[Tensor]:
    """As `convert(matrix)`, but its float32 copies stay small enough for the processor's cache."""
    return [torch.cat(parts) for parts in zip(*map(convert, torch.split(matrix, _ROWS_AT_ONCE)), strict=True)]
