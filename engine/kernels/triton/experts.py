"""Choosing each token's experts, grouping the tokens by expert, and adding up the results.

A pair is a token with one of its experts, and its number is `token * chosen + rank`. Each expert's pairs are
cut into tiles, which the kernels of `products.py` take as their rows.
"""

import triton
import triton.language as tl


@triton.jit
def route(
    logits: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    STRIDE: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    CHOSEN: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    """Picks and weighs experts, with one program for each token."""
    token, candidates = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_EXPERTS)
    exists = candidates < EXPERTS
    own = tl.load(logits + token * STRIDE + candidates, exists, other=float("-inf")).to(tl.float32)
    own = tl.where(own == own, own, float("inf"))  # so that a broken model still picks experts that exist
    ranks = tl.full([PADDED_EXPERTS], CHOSEN, tl.int32)
    for rank in range(CHOSEN):
        is_free = exists & (ranks == CHOSEN)
        best = tl.max(tl.where(is_free, own, float("-inf")))
        winner = tl.min(tl.where(is_free & (own == best), candidates, EXPERTS))
        ranks = tl.where(candidates == winner, rank, ranks)
    is_chosen, odds = ranks < CHOSEN, tl.exp(own - tl.max(own))
    total = tl.sum(tl.where(is_chosen, odds, 0.0) if RENORMALIZE else odds)
    tl.store(experts + token * CHOSEN + ranks, candidates, is_chosen)
    tl.store(weights + token * CHOSEN + ranks, odds / total, is_chosen)


@triton.jit(do_not_specialize=["pair_count"])
def group_pairs(
    members: tl.tensor,
    experts: tl.tensor,
    pair_count: tl.tensor,
    BINS: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Lists each expert's pairs in `members`, after the tiles of those before it. Each has one program.

    There are more BINS than experts, and the last takes what lies past the end.
    """
    expert = tl.program_id(0)
    counts = tl.zeros([BINS], tl.int32)
    for start in range(0, pair_count, SPAN):
        pairs = start + tl.arange(0, SPAN)
        counts += tl.histogram(tl.load(experts + pairs, pairs < pair_count, other=BINS - 1), BINS)
    place = tl.sum(tl.where(tl.arange(0, BINS) < expert, tl.cdiv(counts, ROWS), 0)) * ROWS
    for start in range(0, pair_count, SPAN):
        pairs = start + tl.arange(0, SPAN)
        is_own = tl.load(experts + pairs, pairs < pair_count, other=-1) == expert
        tl.store(members + place + tl.cumsum(is_own.to(tl.int32), 0) - 1, pairs, is_own)
        place += tl.sum(is_own.to(tl.int32))


@triton.jit
def tile_of_pairs(
    tile: tl.tensor, experts: tl.tensor, members: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A tile's expert and pairs, with -1 for none. Without `members`, each pair has a tile to itself."""
    if members is None:
        first, pairs = tile, tl.where(tl.arange(0, ROWS) == 0, tile, -1)
    else:
        first, pairs = tl.load(members + tile * ROWS), tl.load(members + tile * ROWS + tl.arange(0, ROWS))
    return tl.load(experts + first, first >= 0, other=-1), pairs


@triton.jit
def add_up_pairs(
    output: tl.tensor,
    results: tl.tensor,
    weights: tl.tensor,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    total = tl.zeros([SPAN], tl.float32)
    for rank in tl.static_range(CHOSEN):
        pair = token * CHOSEN + rank
        result = tl.load(results + pair * WIDTH + columns, columns < WIDTH, other=0.0)
        total += result.to(tl.float32) * tl.load(weights + pair)
    tl.store(output + token * WIDTH + columns, total, columns < WIDTH)
