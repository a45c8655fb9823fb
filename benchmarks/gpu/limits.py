"""What the device can do at best, and what a model's step asks of it."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from saltgate.engine.formats.sizes import INT4_WEIGHT_BYTES
from saltgate.engine.loading.source import ModelSource
from saltgate.engine.models.layers.experts import MixtureOfExperts

_REPEATS = 10


class Limits(NamedTuple):
    bandwidth: float  # bytes a second that a large copy reads and writes
    matrix_rate: float  # operations a second in a large product of bfloat16

    def __str__(self) -> str:
        return f"the limits are {self.bandwidth / 1e9:,.0f} GB/s and {self.matrix_rate / 1e12:,.1f} TFLOPS"


def measure_limits(device: str, side: int) -> Limits:
    """Multiplies squares of that `side`, and copies eight of them."""
    source, target = torch.randn(2, 8, side, side, dtype=torch.bfloat16, device=device)

    def seconds(operation: Callable[[], object]) -> float:
        times = []
        for _ in range(3):
            began = time.perf_counter()
            for _ in range(_REPEATS):
                operation()
            torch.get_device_module(device).synchronize()
            times.append((time.perf_counter() - began) / _REPEATS)
        return min(times)

    return Limits(
        2 * source.nbytes / seconds(lambda: target.copy_(source)),
        2 * side**3 / seconds(lambda: source[0] @ source[1].T),
    )


def decode_bytes(source: ModelSource, block_size: int, streams: int, context_tokens: float) -> float:
    """What a step must move, if routing is even: weights and KV once, and recurrent states both ways."""
    plan, placement, weights = source.plan, source.placement, 0.0
    for layer in plan.layers:
        block = layer.feed_forward
        unread = (1 - block.chosen / block.count) ** streams if isinstance(block, MixtureOfExperts) else 0
        weights += layer.mixer.weight_count(plan.hidden_size) + block.weight_count(plan.hidden_size) * (
            1 - unread
        )
    head_width = placement.dtype.itemsize if placement.quantization == "none" else 1
    width = INT4_WEIGHT_BYTES if placement.quantization == "int4" else head_width
    cache = context_tokens * source.page_bytes["full"] / block_size + 2 * streams * source.page_bytes.get(
        "state", 0
    )
    return weights * width + plan.vocab_size * plan.hidden_size * head_width + cache


def prefill_operations(source: ModelSource, tokens: int) -> float:
    """The multiplications and additions for a cold prompt, of which only the last token gets logits."""
    plan = source.plan
    return 2 * (
        tokens * plan.multiplications(tokens // 2) - (tokens - 1) * plan.vocab_size * plan.hidden_size
    )
