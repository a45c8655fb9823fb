"""The reference's draw without sorting: the edges of top-k and top-p are found by bisection.

A level is the log of a token's weight, and the likeliest token's is 0. One program takes one row.
"""

import triton
import triton.language as tl

_LOWEST_LEVEL = tl.constexpr(-87.0)  # below it, a weight is 0 in float32


@triton.jit
def _levels(row: tl.tuple, start: tl.tensor, SIZE: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    logits, peak, temperature = row
    tokens = start + tl.arange(0, SPAN)
    return (tl.load(logits + tokens, tokens < SIZE, other=float("-inf")) - peak) * (1 / temperature)


@triton.jit
def _weights(levels: tl.tensor, edge: tl.tensor) -> tl.tensor:
    return tl.where(levels >= edge, tl.exp(levels), 0.0)


@triton.jit
def _weight_from(row: tl.tuple, edge: tl.tensor, SIZE: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    totals = tl.zeros([SPAN], tl.float32)
    for start in range(0, SIZE, SPAN):
        totals += _weights(_levels(row, start, SIZE, SPAN), edge)
    return tl.sum(totals)


@triton.jit
def _edge(
    row: tl.tuple,
    low: tl.tensor,
    wanted: tl.tensor,
    BY_WEIGHT: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """The highest level, from `low` on, at and above which lie `wanted` tokens, or that much weight."""
    high = low * 0
    while low < high:
        middle = (low + high) / 2
        middle = tl.where(middle > low, middle, high)
        found = tl.zeros([SPAN], tl.float32)
        next_above, next_below = found, found + _LOWEST_LEVEL
        for start in range(0, SIZE, SPAN):
            levels = _levels(row, start, SIZE, SPAN)
            found += _weights(levels, middle) if BY_WEIGHT else (levels >= middle).to(tl.float32)
            next_above = tl.where(levels >= middle, tl.minimum(next_above, levels), next_above)
            next_below = tl.where(levels < middle, tl.maximum(next_below, levels), next_below)
        if tl.sum(found) >= wanted:
            low = tl.min(next_above)
        else:
            high = tl.max(next_below)
    return low


@triton.jit
def _token_at(
    row: tl.tuple,
    edge: tl.tensor,
    left: tl.tensor,
    token: tl.tensor,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
) -> tl.tensor:
    """The first token at which the weights add up to over `left`, or `token` if rounding leaves none."""
    start = token * 0
    while (left >= 0) & (start < SIZE):
        weights = _weights(_levels(row, start, SIZE, SPAN), edge)
        total = tl.sum(weights)
        if total > left:
            is_past = (tl.cumsum(weights, 0) > left) & (weights > 0)
            first = tl.min(tl.where(is_past, tl.arange(0, SPAN), SPAN))
            token = tl.where(first < SPAN, start + first, token)
        left -= total
        start += SPAN
    return token


@triton.jit
def _likeliest(logits: tl.tensor, SIZE: tl.constexpr, SPAN: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The highest logit, and the first token that has it."""
    peaks, starts = tl.full([SPAN], float("-inf"), tl.float32), tl.zeros([SPAN], tl.int32)
    for start in range(0, SIZE, SPAN):
        own = tl.load(
            logits + start + tl.arange(0, SPAN), start + tl.arange(0, SPAN) < SIZE, other=float("-inf")
        )
        peaks, starts = tl.where(own > peaks, own, peaks), tl.where(own > peaks, start, starts)
    peak = tl.max(peaks)
    return peak, tl.min(tl.where(peaks == peak, starts + tl.arange(0, SPAN), SIZE - 1))


@triton.jit
def _lowest_kept(row: tl.tuple, params: tl.tensor, SIZE: tl.constexpr, SPAN: tl.constexpr) -> tl.tensor:
    """The level below which top-k, top-p and min-p leave no token."""
    top_k, top_p = tl.load(params + 1).to(tl.float32), tl.load(params + 2).to(tl.float32)
    edge = tl.full([], _LOWEST_LEVEL, tl.float32)
    if top_k > 0:
        edge = _edge(row, edge, top_k, False, SIZE, SPAN)
    if top_p < 1:
        edge = _edge(row, edge, top_p * _weight_from(row, edge, SIZE, SPAN), True, SIZE, SPAN)
    return tl.maximum(edge, tl.log(tl.maximum(tl.load(params + 3).to(tl.float32), 1e-37)))


@triton.jit
def draw(
    logits: tl.tensor,
    draws: tl.tensor,
    tokens: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    logits += tl.program_id(0).to(tl.int64) * STRIDE
    draws += tl.program_id(0) * 5
    peak, token = _likeliest(logits, SIZE, SPAN)
    temperature = tl.load(draws).to(tl.float32)
    if temperature > 0:
        row = (logits, peak, temperature)
        edge = _lowest_kept(row, draws, SIZE, SPAN)
        left = tl.load(draws + 4) * _weight_from(row, edge, SIZE, SPAN)
        token = _token_at(row, edge, left, token, SIZE, SPAN)
    tl.store(tokens + tl.program_id(0), token)


@triton.jit
def probabilities(
    logits: tl.tensor,
    draws: tl.tensor,
    output: tl.tensor,
    STRIDE: tl.constexpr,
    SIZE: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    logits += tl.program_id(0).to(tl.int64) * STRIDE
    output += tl.program_id(0).to(tl.int64) * SIZE
    draws += tl.program_id(0) * 5
    peak, _ = _likeliest(logits, SIZE, SPAN)
    row = (logits, peak, tl.load(draws).to(tl.float32))
    edge = _lowest_kept(row, draws, SIZE, SPAN)
    total = _weight_from(row, edge, SIZE, SPAN)
    for start in range(0, SIZE, SPAN):
        tokens = start + tl.arange(0, SPAN)
        tl.store(output + tokens, _weights(_levels(row, start, SIZE, SPAN), edge) / total, tokens < SIZE)
