"""The short causal convolution of a recurrent layer.

A program takes some of one sequence's channels through all its tokens. It reads their history before it
writes any, so a target may be the sequence's own source.
"""

import triton
import triton.language as tl

from saltgate.engine.kernels.triton.rowwise import activated


@triton.jit
def convolve(
    output: tl.tensor,
    x: tl.tensor,
    taps: tl.tensor,
    history: tl.tensor,
    query_starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    KEPT: tl.constexpr,
    PADDED_KEPT: tl.constexpr,
    TOKENS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Convolves SPAN of a sequence's channels a program, TOKENS at a time. KEPT is the taps less one."""
    sequence, channels = tl.program_id(1), tl.program_id(0) * SPAN + tl.arange(0, SPAN)[None, :]
    first, stop = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    source, is_channel = tl.load(sources + sequence).to(tl.int64), channels < CHANNELS
    ages = tl.arange(0, PADDED_KEPT)[:, None]
    is_kept = (source >= 0) & (ages < KEPT) & is_channel
    before = tl.load(history + source * SLOT_STRIDE + ages * CHANNELS + channels, is_kept, other=0.0)
    tl.debug_barrier()  # other threads write what this one has read

    for start in range(first, stop, TOKENS):
        tokens = start + tl.arange(0, TOKENS)[:, None].to(tl.int64)
        inside = (tokens < stop) & is_channel
        own_targets = tl.load(targets + tokens, tokens < stop, other=-1).to(tl.int64)
        total = tl.zeros([TOKENS, SPAN], tl.float32)
        for tap in tl.static_range(KEPT + 1):
            rows = tokens - KEPT + tap
            inputs = tl.load(x + rows * STRIDE + channels, inside & (rows >= first), other=0.0).to(tl.float32)
            for age in tl.static_range(tap, KEPT):
                earlier = tl.sum(tl.where(ages == age, before, 0.0), 0)[None, :]
                inputs = tl.where(rows == first - KEPT + age, earlier, inputs)
            total += inputs * tl.load(taps + tap * CHANNELS + channels, is_channel, other=0.0)
            if tap > 0:
                saved = history + own_targets * SLOT_STRIDE + (tap - 1) * CHANNELS + channels
                tl.store(saved, inputs, (own_targets >= 0) & is_channel)
        tl.store(output + tokens * CHANNELS + channels, activated(total, "silu"), inside)
