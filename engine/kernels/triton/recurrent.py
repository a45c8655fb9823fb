"""The operations that carry a recurrent state from token to token.

A program takes a part of one sequence's state through all its tokens. It reads that part before it writes
any, so a target may be the sequence's own source.
"""

import triton
import triton.language as tl

from saltgate.engine.kernels.reference.kernels import NORM_EPSILON
from saltgate.engine.kernels.triton.rowwise import activated

_NORM_EPSILON = tl.constexpr(NORM_EPSILON)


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


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x) + _NORM_EPSILON)


@triton.jit
def delta_rule(
    output: tl.tensor,
    qkv: tl.tensor,
    rates: tl.tensor,
    decays: tl.tensor,
    states: tl.tensor,
    query_starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    QKV_STRIDE: tl.constexpr,
    RATES_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    PADDED_KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Runs the delta rule on SPAN of a value head's channels a program, as a state's columns do not mix."""
    head, sequence = tl.program_id(1), tl.program_id(2)
    rows, columns = tl.arange(0, PADDED_KEY_SIZE), tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    is_row, is_column = rows < KEY_SIZE, columns < VALUE_SIZE
    cells = states + (head * KEY_SIZE + rows[:, None]) * VALUE_SIZE + columns[None, :]
    is_cell = is_row[:, None] & is_column[None, :]
    source = tl.load(sources + sequence).to(tl.int64)
    state = tl.load(cells + source * SLOT_STRIDE, is_cell & (source >= 0), other=0.0)
    factor, bias = tl.load(decays + head), tl.load(decays + HEADS + head)

    first, stop = tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)
    queries = qkv + head // (HEADS // KEY_HEADS) * KEY_SIZE + rows
    values = qkv + 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + columns
    keys, writings = queries + KEY_HEADS * KEY_SIZE, rates + head
    # Each round loads a token and works on the one before, so that the two overlap.
    query, key = tl.zeros([PADDED_KEY_SIZE], tl.float32), tl.zeros([PADDED_KEY_SIZE], tl.float32)
    value, writing, forgetting, target = tl.zeros([SPAN], tl.float32), 0.0, 0.0, -1
    for index in range(first, stop + 1):
        coming, exists = tl.cast(index, tl.int64), index < stop
        next_query = tl.load(queries + coming * QKV_STRIDE, is_row & exists, other=0.0)
        next_key = tl.load(keys + coming * QKV_STRIDE, is_row & exists, other=0.0)
        next_value = tl.load(values + coming * QKV_STRIDE, is_column & exists, other=0.0)
        next_writing = tl.load(writings + coming * RATES_STRIDE, exists, other=0.0)
        next_forgetting = tl.load(writings + coming * RATES_STRIDE + HEADS, exists, other=0.0)
        next_target = tl.load(targets + coming, exists, other=-1)
        if index > first:
            logit, unit_key = forgetting + bias, _unit(key)[:, None]
            softplus = tl.maximum(logit, 0.0) + tl.log(1 + tl.exp(-tl.abs(logit)))
            state *= tl.exp(factor * softplus)
            surprise = value - tl.sum(state * unit_key, 0)
            state += unit_key * (surprise * activated(writing, "sigmoid"))[None, :]
            read = tl.sum(state * _unit(query)[:, None], 0) * KEY_SIZE**-0.5
            tl.store(output + ((coming - 1) * HEADS + head) * VALUE_SIZE + columns, read, is_column)
            if target >= 0:
                tl.store(cells + tl.cast(target, tl.int64) * SLOT_STRIDE, state, is_cell)
        query, key, value = next_query.to(tl.float32), next_key.to(tl.float32), next_value.to(tl.float32)
        writing, forgetting, target = next_writing.to(tl.float32), next_forgetting.to(tl.float32), next_target
