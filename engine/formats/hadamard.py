"""An orthogonal rotation that spreads outliers over their neighbours. It is its own inverse.

Rotating both sides of a product alike leaves the product unchanged.
"""

import math
from functools import cache

import torch
from torch import Tensor


def rotated(values: Tensor, width: int) -> Tensor:
    """Rotates each run of `width` float32 values by itself. `width` is a power of two."""
    return (values.reshape(-1, width) @ hadamard(width, values.device)).view(values.shape)


@cache
def hadamard(width: int, device: torch.device) -> Tensor:
    matrix = torch.ones(1, 1)
    while len(matrix) < width:
        matrix = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), matrix)
    return (matrix / math.sqrt(width)).to(device)
