"""Flash attention: paged, for batches that mix prefill chunks and single tokens, and packed, with no cache.

A row is a token with one of the heads that share a KV head, so that the group reads its keys once. Each
sequence's rows are cut into tiles, and one program takes one tile and one KV head. A few single
tokens would leave most of the GPU idle, so then their contexts are split too, and the parts merged after.
"""

import triton
import triton.language as tl

from saltgate.engine.kernels.triton.cache import load_heads


@triton.jit
def _first_tile(
    query_starts: tl.tensor, sequence: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    # One spare tile for each sequence makes this a closed form, which the host can bound without a sync.
    return tl.load(query_starts + sequence) * GROUP // ROWS + sequence


@triton.jit
def _sequence_of(
    tile: tl.tensor,
    query_starts: tl.tensor,
    sequence_count: tl.tensor,
    GROUP: tl.constexpr,
    ROWS: tl.constexpr,
) -> tl.tensor:
    sequence, past = tile * 0, sequence_count
    while past - sequence > 1:
        middle = (sequence + past) // 2
        reached = _first_tile(query_starts, middle, GROUP, ROWS) <= tile
        sequence, past = tl.where(reached, middle, sequence), tl.where(reached, past, middle)
    return sequence


@triton.jit
def _take_in(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    visible: tl.tensor,
    scale: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The running softmax after some more keys: each row's peak score, total weight and weighted values."""
    scores = tl.where(visible, tl.dot(query, tl.trans(key), input_precision="ieee") * scale, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - new_peak[:, None])
    shrink = tl.exp2(peak - new_peak)
    total = total * shrink + tl.sum(weights, 1)
    weighted = tl.dot(weights.to(value.dtype), value, weighted * shrink[:, None], input_precision="ieee")
    return new_peak, total, weighted


@triton.jit(do_not_specialize=["sequence_count"])
def packed_attention(
    output: tl.tensor,
    qkv: tl.tensor,
    starts: tl.tensor,
    sequence_count: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS_AT_ONCE: tl.constexpr,
    IS_CAUSAL: tl.constexpr,
) -> None:
    stride: tl.constexpr = (GROUP + 2) * KV_HEADS * HEAD_SIZE
    tile, kv_head = tl.program_id(0), tl.program_id(1)
    sequence = _sequence_of(tile, starts, sequence_count, GROUP, ROWS)
    first_token = tl.load(starts + sequence)
    length = tl.load(starts + sequence + 1) - first_token
    first_row = (tile - _first_tile(starts, sequence, GROUP, ROWS)) * ROWS
    if first_row >= length * GROUP:
        return

    rows = first_row + tl.arange(0, ROWS)[:, None]
    tokens, dimensions = rows // GROUP, tl.arange(0, PADDED_HEAD_SIZE)[None, :]
    columns = (kv_head * GROUP + rows % GROUP) * HEAD_SIZE + dimensions
    own_tokens, is_row = (first_token + tokens).to(tl.int64), (tokens < length) & (dimensions < HEAD_SIZE)
    query = tl.load(qkv + own_tokens * stride + columns, is_row, other=0.0)
    keys = qkv + (KV_HEADS * GROUP + kv_head) * HEAD_SIZE + dimensions
    if IS_CAUSAL:
        length = tl.minimum(length, (first_row + ROWS - 1) // GROUP + 1)
    scale *= 1.44269504  # for powers of two

    peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, PADDED_HEAD_SIZE], tl.float32)
    for start in range(0, length, KEYS_AT_ONCE):
        seen = start + tl.arange(0, KEYS_AT_ONCE)
        at = keys + (first_token + seen[:, None]).to(tl.int64) * stride
        exists = (seen[:, None] < length) & (dimensions < HEAD_SIZE)
        key, value = tl.load(at, exists, other=0.0), tl.load(at + KV_HEADS * HEAD_SIZE, exists, other=0.0)
        visible = seen[None, :] <= (tokens if IS_CAUSAL else length - 1)
        peak, total, weighted = _take_in(query, key, value, visible, scale, peak, total, weighted)
    tl.store(
        output + own_tokens * (KV_HEADS * GROUP * HEAD_SIZE) + columns, weighted / total[:, None], is_row
    )


@triton.jit(do_not_specialize=["sequence_count", "table_width"])
def paged_attention(
    queries: tl.tensor,
    keys: tl.tensor,
    key_scales: tl.tensor,
    values: tl.tensor,
    value_scales: tl.tensor,
    output: tl.tensor,
    log_totals: tl.tensor,
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    block_tables: tl.tensor,
    last_visible: tl.tensor,
    sequence_count: tl.tensor,
    table_width: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS_AT_ONCE: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    """Attends for one tile. With `log_totals`, `output` is [tokens, heads, splits, head size]."""
    tile = tl.num_programs(0) - 1 - tl.program_id(0)  # a prompt's last tiles take longest, so they go first
    kv_head, split, splits = tl.program_id(1), tl.program_id(2), tl.num_programs(2)
    sequence = _sequence_of(tile, query_starts, sequence_count, GROUP, ROWS)
    first_token = tl.load(query_starts + sequence)
    token_count = tl.load(query_starts + sequence + 1) - first_token
    first_row = (tile - _first_tile(query_starts, sequence, GROUP, ROWS)) * ROWS
    if first_row >= token_count * GROUP:
        return

    rows = first_row + tl.arange(0, ROWS)
    tokens = rows // GROUP
    dimensions = tl.arange(0, PADDED_HEAD_SIZE)
    in_head = dimensions[None, :] < HEAD_SIZE
    heads = ((first_token + tokens).to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    is_row = (tokens[:, None] < token_count) & in_head
    query = tl.load(queries + heads[:, None] * HEAD_SIZE + dimensions[None, :], is_row, other=0.0)

    cached = tl.load(context_lengths + sequence) - token_count
    positions = cached + tokens
    if last_visible is None:
        last = positions
        length = cached + tl.minimum((first_row + ROWS - 1) // GROUP + 1, token_count)
    else:
        last = tl.load(last_visible + first_token + tokens, tokens < token_count, other=0)
        length = tl.max(last) + 1
    # No slot is read before the window of the tile's first token, for its block may have been freed.
    oldest = 0 if WINDOW is None else tl.maximum(cached + first_row // GROUP - WINDOW + 1, 0)
    share = tl.cdiv(length - oldest, splits * KEYS_AT_ONCE) * KEYS_AT_ONCE
    first_key = oldest + split * share
    table = block_tables + sequence * table_width
    scale *= 1.44269504  # for powers of two

    peak = tl.full([ROWS], -1e30, tl.float32)  # finite, since a row may see none of the first keys
    total = tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, PADDED_HEAD_SIZE], tl.float32)
    for start in range(first_key, tl.minimum(first_key + share, length), KEYS_AT_ONCE):
        seen = start + tl.arange(0, KEYS_AT_ONCE)
        exists = seen < length
        blocks = tl.load(table + seen // BLOCK_SIZE, exists, other=0)
        slots = (blocks.to(tl.int64) * KV_HEADS + kv_head) * BLOCK_SIZE + seen % BLOCK_SIZE
        key = load_heads(keys, key_scales, slots, exists, query.dtype, HEAD_SIZE, PADDED_HEAD_SIZE)
        value = load_heads(values, value_scales, slots, exists, query.dtype, HEAD_SIZE, PADDED_HEAD_SIZE)

        visible = seen[None, :] <= last[:, None]
        if WINDOW is not None:
            visible &= seen[None, :] > positions[:, None] - WINDOW
        peak, total, weighted = _take_in(query, key, value, visible, scale, peak, total, weighted)

    total = tl.maximum(total, 1e-30)  # a split may be empty
    places = heads * splits + split
    tl.store(output + places[:, None] * HEAD_SIZE + dimensions[None, :], weighted / total[:, None], is_row)
    if log_totals is not None:
        tl.store(log_totals + places, peak + tl.log2(total), tokens < token_count)


@triton.jit(do_not_specialize=["splits"])
def merge_splits(
    output: tl.tensor,
    parts: tl.tensor,
    log_totals: tl.tensor,
    splits: tl.tensor,
    MOST_SPLITS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
) -> None:
    """Merges the parts of `paged_attention`, with one program for each head of each token."""
    head, dimensions = tl.program_id(0), tl.arange(0, PADDED_HEAD_SIZE)
    places, exists = head * splits + tl.arange(0, MOST_SPLITS), tl.arange(0, MOST_SPLITS) < splits
    logs = tl.load(log_totals + places, exists, other=float("-inf"))
    weights = tl.exp2(logs - tl.max(logs))
    inside = exists[:, None] & (dimensions[None, :] < HEAD_SIZE)
    own = tl.load(parts + places[:, None] * HEAD_SIZE + dimensions[None, :], inside, other=0.0)
    merged = tl.sum(own * weights[:, None], 0) / tl.sum(weights)
    tl.store(output + head * HEAD_SIZE + dimensions, merged, dimensions < HEAD_SIZE)
