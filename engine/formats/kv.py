"""The KV cache's quantized formats. Each head of each token has a scale of its own.

A few channels of keys are far larger than the rest, so quantized keys are rotated first, as are queries.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from saltgate.engine.formats.fp8 import FP8, FP8_MAX
from saltgate.engine.formats.hadamard import rotated

INT4 = torch.uint8  # a byte has a channel of the head's first half in its low bits, and its twin in the high
QUANTIZED = {"fp8": FP8, "fp8_e4m3": FP8, "int8": torch.int8, "int4": INT4}


class KVTypes(NamedTuple):
    keys: torch.dtype
    values: torch.dtype


def is_quantized(dtype: torch.dtype) -> bool:
    return dtype.itemsize == 1


def name_of(dtype: torch.dtype) -> str:
    return next((name for name in QUANTIZED if QUANTIZED[name] == dtype), str(dtype).removeprefix("torch."))


def stored_width(head_size: int, dtype: torch.dtype) -> int:
    return head_size // 2 if dtype == INT4 else head_size


def key_rotation_width(head_size: int) -> int:
    return math.gcd(head_size // 2, 64)


def rotated_latents(latents: Tensor) -> Tensor:
    """Latents as they are cached, in float32. They are rotated in every format, as the weights undo that."""
    return rotated(latents.float().contiguous(), key_rotation_width(latents.shape[-1]))


def quantized(heads: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """What is stored for float32 `heads`, and their scales."""
    low, high = heads.amin(-1), heads.amax(-1)
    peaks = torch.maximum(high, -low).clamp_(min=1e-30)
    if dtype == INT4:
        # There is a level more below zero than above, so the scale's sign puts the peak there.
        scales = torch.where(high > -low, -peaks, peaks) / 8
        first, second = (heads / scales[..., None]).round_().clamp_(max=7).add_(8).to(INT4).chunk(2, -1)
        return first | second << 4, scales
    scales = peaks / (FP8_MAX if dtype == FP8 else 127)
    scaled = heads / scales[..., None]
    return (scaled if dtype == FP8 else scaled.round_()).to(dtype), scales


def dequantized(stored: Tensor, scales: Tensor) -> Tensor:
    wide = torch.cat([stored & 15, stored >> 4], -1).float() - 8 if stored.dtype == INT4 else stored.float()
    return wide * scales[..., None]
