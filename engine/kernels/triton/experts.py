"""Choosing each token's experts, grouping the tokens by expert, and adding up the results.

A pair is a token with one of its experts, and its number is `token * chosen + rank`. Each expert's pairs are
cut into tiles, which the kernels of `products.py` take as their rows.
"""

import triton
import triton.language as tl

from saltgate.engine.kernels.triton.rowwise import activated


@triton.jit
def _ranks(values: tl.tensor, numbers: tl.tensor, stands: tl.tensor, CHOSEN: tl.constexpr) -> tl.tensor:
    """Ranks the highest values that stand, of which the lowest number wins a tie. Others get CHOSEN."""
    values = tl.where(values == values, values, float("inf"))  # so a broken model picks experts that exist
    ranks = tl.full(values.shape, CHOSEN, tl.int32)
    for rank in range(CHOSEN):
        is_free = stands & (ranks == CHOSEN)
        best = tl.max(tl.where(is_free, values, float("-inf")))
        winner = tl.min(tl.where(is_free & (values == best), numbers, 1 << 30))
        ranks = tl.where(is_free & (numbers == winner), rank, ranks)
    return ranks


@triton.jit
def _sum_of_best_two(values: tl.tensor, places: tl.tensor) -> tl.tensor:
    best = tl.max(values, 1, keep_dims=True)
    first = tl.min(tl.where(values == best, places, values.shape[1]), 1, keep_dims=True)
    return best + tl.max(tl.where(places == first, float("-inf"), values), 1, keep_dims=True)


@triton.jit
def route(
    logits: tl.tensor,
    corrections: tl.tensor,
    scales: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    STRIDE: tl.constexpr,
    GROUPS: tl.constexpr,
    PADDED_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    PADDED_GROUP_SIZE: tl.constexpr,
    CHOSEN_GROUPS: tl.constexpr,
    CHOSEN: tl.constexpr,
    SCORES: tl.constexpr,
    LEAST_TOTAL: tl.constexpr,
) -> None:
    """Picks and weighs experts, with one program for each token. It renormalizes if it has a LEAST_TOTAL."""
    token = tl.program_id(0).to(tl.int64)
    groups, places = tl.arange(0, PADDED_GROUPS)[:, None], tl.arange(0, PADDED_GROUP_SIZE)[None, :]
    candidates, stands = groups * GROUP_SIZE + places, (groups < GROUPS) & (places < GROUP_SIZE)
    own = tl.load(logits + token * STRIDE + candidates, stands, other=float("-inf")).to(tl.float32)
    if SCORES == "sigmoid":
        scores = activated(own, "sigmoid")
    else:
        odds = tl.exp(own - tl.max(own))
        scores = odds / tl.sum(odds)
    preferences = scores
    if corrections is not None:
        preferences += tl.load(corrections + candidates, stands, other=0.0)
    if GROUPS > 1:
        merits = _sum_of_best_two(tl.where(stands, preferences, float("-inf")), places)
        stands &= _ranks(merits, groups, groups < GROUPS, CHOSEN_GROUPS) < CHOSEN_GROUPS
    ranks = _ranks(preferences, candidates, stands, CHOSEN)
    is_chosen = ranks < CHOSEN
    if LEAST_TOTAL is not None:
        scores /= tl.sum(tl.where(is_chosen, scores, 0.0)) + LEAST_TOTAL
    if scales is not None:
        scores *= tl.load(scales + candidates, is_chosen, other=0.0)
    tl.store(experts + token * CHOSEN + ranks, candidates, is_chosen)
    tl.store(weights + token * CHOSEN + ranks, scores, is_chosen)


@triton.jit
def _pairs_of_each(
    experts: tl.tensor, pair_count: tl.tensor, BINS: tl.constexpr, SPAN: tl.constexpr
) -> tl.tensor:
    """There are more BINS than experts, and the last takes what lies past the end."""
    counts = tl.zeros([BINS], tl.int32)
    for start in range(0, pair_count, SPAN):
        pairs = start + tl.arange(0, SPAN)
        counts += tl.histogram(tl.load(experts + pairs, pairs < pair_count, other=BINS - 1), BINS)
    return counts


@triton.jit(do_not_specialize=["pair_count"])
def count_experts(
    counters: tl.tensor,
    experts: tl.tensor,
    pair_count: tl.tensor,
    EXPERTS: tl.constexpr,
    BINS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    each = tl.arange(0, BINS)
    is_chosen = (_pairs_of_each(experts, pair_count, BINS, SPAN) > 0) & (each < EXPERTS)
    before = tl.load(counters + each, is_chosen)
    tl.debug_barrier()  # several warps may hold a counter
    tl.store(counters + each, before + 1, is_chosen)


@triton.jit(do_not_specialize=["pair_count"])
def group_pairs(
    members: tl.tensor,
    experts: tl.tensor,
    pair_count: tl.tensor,
    BINS: tl.constexpr,
    ROWS: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """Lists each expert's pairs in `members`, after the tiles of those before it. Each has one program."""
    expert = tl.program_id(0)
    counts = _pairs_of_each(experts, pair_count, BINS, SPAN)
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
def _row_of_pair(
    rows: tl.tensor,
    pair: tl.tensor,
    experts: tl.tensor,
    biases: tl.tensor,
    columns: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Some columns of a pair's product, with its expert's bias."""
    own = tl.load(rows + pair * WIDTH + columns, inside, other=0.0).to(tl.float32)
    if biases is not None:
        own += tl.load(biases + tl.load(experts + pair) * WIDTH + columns, inside, other=0.0).to(tl.float32)
    return own


@triton.jit
def gate_pairs(
    output: tl.tensor,
    gate_up: tl.tensor,
    experts: tl.tensor,
    biases: tl.tensor,
    INNER: tl.constexpr,
    SPAN: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    """Gates each pair's values by an ACTIVATION, or without one by the clamped SwiGLU."""
    pair, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    inside = columns < INNER
    gates = _row_of_pair(gate_up, pair, experts, biases, columns, inside, 2 * INNER)
    values = _row_of_pair(gate_up, pair, experts, biases, INNER + columns, inside, 2 * INNER)
    if ACTIVATION is None:
        gates = tl.where(gates > LIMIT, LIMIT, gates)  # unlike a GPU's minimum, this keeps a NaN
        values = tl.where(values > LIMIT, LIMIT, tl.where(values < -LIMIT, -LIMIT, values))
        gated = gates * activated(ALPHA * gates, "sigmoid") * (values + 1)
    else:
        gated = activated(gates, ACTIVATION) * values
    tl.store(output + pair * INNER + columns, gated, inside)


@triton.jit
def add_up_pairs(
    output: tl.tensor,
    results: tl.tensor,
    weights: tl.tensor,
    experts: tl.tensor,
    biases: tl.tensor,
    WIDTH: tl.constexpr,
    CHOSEN: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    inside, total = columns < WIDTH, tl.zeros([SPAN], tl.float32)
    for rank in tl.static_range(CHOSEN):
        pair = token * CHOSEN + rank
        result = _row_of_pair(results, pair, experts, biases, columns, inside, WIDTH)
        total += result * tl.load(weights + pair)
    tl.store(output + token * WIDTH + columns, total, inside)


@triton.jit
def add_gated(
    total: tl.tensor, x: tl.tensor, logits: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    at, inside = row * WIDTH + columns, columns < WIDTH
    own = tl.load(x + at, inside, other=0.0).to(tl.float32)
    if logits is not None:
        own *= activated(tl.load(logits + row), "sigmoid")
    tl.store(total + at, tl.load(total + at, inside, other=0.0).to(tl.float32) + own, inside)
