"""Flash attention: paged, for batches that mix prefill chunks and single tokens, and packed, with no cache.

A row is a token with one of the heads that share a KV head, so that the group reads its keys once. Each
sequence's rows are cut into tiles. A few tiles would leave most of the GPU idle, so the context of a sequence
that has few is cut into parts too, which are merged after. An item of work is one part for one tile and one
KV head. How a sequence is cut follows from its own tokens and length, so its result owes nothing to others.
"""

import triton
import triton.language as tl

from saltgate.engine.kernels.triton import tiles
from saltgate.engine.kernels.triton.cache import load_heads
from saltgate.engine.kernels.triton.work import owner_of, tokens_of

_SHORT_TILE = tl.constexpr(tiles.SMALLEST_DOT)
_LOG2_E = tl.constexpr(1.44269504)  # scores are scaled by it, so that their weights are powers of two


@triton.jit
def _scores(query: tl.tensor, key: tl.tensor) -> tl.tensor:
    return tl.dot(query, tl.trans(key), input_precision="ieee")


@triton.jit
def _take_in(
    scores: tl.tensor,
    value: tl.tensor,
    visible: tl.tensor,
    scale: tl.tensor,
    peak: tl.tensor,
    total: tl.tensor,
    weighted: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The running softmax after some more keys: each row's peak score, total weight and weighted values."""
    scores = tl.where(visible, scores * scale, float("-inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - new_peak[:, None])
    shrink = tl.exp2(peak - new_peak)
    total = total * shrink + tl.sum(weights, 1)
    weighted = tl.dot(weights.to(value.dtype), value, weighted * shrink[:, None], input_precision="ieee")
    return new_peak, total, weighted


@triton.jit
def _packed_tiles(sequence: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    starts, group, tile_rows = sizes
    _, length = tokens_of(sequence, starts)
    return tl.cdiv(length * group, tile_rows)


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
    sequence, tile = owner_of(tl.program_id(0), sequence_count, _packed_tiles, (starts, GROUP, ROWS))
    if sequence < 0:
        return

    first_token, length = tokens_of(sequence, starts)
    first_row, kv_head = tile * ROWS, tl.program_id(1)
    rows = first_row + tl.arange(0, ROWS)[:, None]
    tokens, dimensions = rows // GROUP, tl.arange(0, PADDED_HEAD_SIZE)[None, :]
    columns = (kv_head * GROUP + rows % GROUP) * HEAD_SIZE + dimensions
    own_tokens, is_row = (first_token + tokens).to(tl.int64), (tokens < length) & (dimensions < HEAD_SIZE)
    query = tl.load(qkv + own_tokens * stride + columns, is_row, other=0.0)
    keys = qkv + (KV_HEADS * GROUP + kv_head) * HEAD_SIZE + dimensions
    if IS_CAUSAL:
        length = tl.minimum(length, (first_row + ROWS - 1) // GROUP + 1)
    scale *= _LOG2_E

    peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, PADDED_HEAD_SIZE], tl.float32)
    for start in range(0, length, KEYS_AT_ONCE):
        seen = start + tl.arange(0, KEYS_AT_ONCE)
        at = keys + (first_token + seen[:, None]).to(tl.int64) * stride
        exists = (seen[:, None] < length) & (dimensions < HEAD_SIZE)
        key, value = tl.load(at, exists, other=0.0), tl.load(at + KV_HEADS * HEAD_SIZE, exists, other=0.0)
        visible = seen[None, :] <= (tokens if IS_CAUSAL else length - 1)
        peak, total, weighted = _take_in(_scores(query, key), value, visible, scale, peak, total, weighted)
    tl.store(
        output + own_tokens * (KV_HEADS * GROUP * HEAD_SIZE) + columns, weighted / total[:, None], is_row
    )


@triton.jit
def division(sequence: tl.tensor, sizes: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """A sequence's count of tiles, and of parts. `sizes` ends with the fields of a `tiles.ContextSplit`.

    Parts grow with the square root of the context. More would pay too often for starting and merging one when
    many streams fill the GPU anyway, and fewer would leave a lone stream with long ones.
    """
    query_starts, context_lengths, group, tile_rows, keys_at_once, window = sizes[:6]
    most_parts, split_rows, full_context = sizes[6:]
    _, tokens = tokens_of(sequence, query_starts)
    keys = tl.minimum(tl.load(context_lengths + sequence) - tokens, window - 1) + tokens
    most = tl.minimum(tl.cdiv(split_rows, tl.maximum(tokens * group, 1)), most_parts)
    parts = tl.ceil(most * tl.sqrt(tl.minimum(keys / full_context, 1.0)))
    return tl.cdiv(tokens * group, tile_rows), tl.minimum(parts.to(tl.int32), tl.cdiv(keys, keys_at_once))


@triton.jit
def paged_items(sequence: tl.tensor, sizes: tl.tuple) -> tl.tensor:
    tile_count, parts = division(sequence, sizes)
    return tile_count * parts


@triton.jit
def _attend_to_part(
    inputs: tl.tuple,
    outputs: tl.tuple,
    chunk: tl.tuple,
    first_row: tl.tensor,
    part: tl.tensor,
    parts: tl.tensor,
    latent_queries: tl.tensor,
    key_scales: tl.tensor,
    value_scales: tl.tensor,
    last_visible: tl.tensor,
    sinks: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_VALUE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS_AT_ONCE: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    queries, keys, values, scale = inputs
    output, partials, log_totals, merges = outputs
    first_token, token_count, cached, table, first_partial = chunk
    kv_head, rows = tl.program_id(0), first_row + tl.arange(0, ROWS)
    tokens, dimensions = rows // GROUP, tl.arange(0, PADDED_HEAD_SIZE)[None, :]
    is_token = tokens < token_count
    channels = tl.arange(0, PADDED_VALUE_SIZE)[None, :]
    is_query = is_token[:, None] & (dimensions < HEAD_SIZE)
    is_row = is_token[:, None] & (channels < VALUE_SIZE)
    heads = ((first_token + tokens).to(tl.int64) * KV_HEADS + kv_head) * GROUP + rows % GROUP
    query = tl.load(queries + heads[:, None] * HEAD_SIZE + dimensions, is_query, other=0.0)
    if latent_queries is not None:
        latent_query = tl.load(latent_queries + heads[:, None] * VALUE_SIZE + channels, is_row, other=0.0)

    positions = cached + tokens
    if last_visible is None:
        last = positions
        length = cached + tl.minimum((first_row + ROWS - 1) // GROUP + 1, token_count)
    else:
        last = tl.load(last_visible + first_token + tokens, is_token, other=0)
        length = tl.max(last) + 1
    # No slot is read before the window of the tile's first token, for its block may have been freed.
    oldest = 0 if WINDOW is None else tl.maximum(cached + first_row // GROUP - WINDOW + 1, 0)
    share = tl.cdiv(length - oldest, parts * KEYS_AT_ONCE) * KEYS_AT_ONCE
    first_key = oldest + part * share

    peak = tl.full([ROWS], -1e30, tl.float32)  # finite, since a row may see none of the first keys
    total = tl.full([ROWS], 0, tl.float32)
    if sinks is not None:  # the first part begins with each, as a key whose value is zero
        peak = tl.where(part == 0, tl.load(sinks + kv_head * GROUP + rows % GROUP) * _LOG2_E, peak)
        total = tl.where(part == 0, 1.0, total)
    weighted = tl.full([ROWS, PADDED_VALUE_SIZE], 0, tl.float32)
    for start in range(first_key, tl.minimum(first_key + share, length), KEYS_AT_ONCE):
        seen = start + tl.arange(0, KEYS_AT_ONCE)
        exists = seen < length
        blocks = tl.load(table + seen // BLOCK_SIZE, exists, other=0)
        slots = (blocks.to(tl.int64) * KV_HEADS + kv_head) * BLOCK_SIZE + seen % BLOCK_SIZE
        key = load_heads(keys, key_scales, slots, exists, query.dtype, HEAD_SIZE, PADDED_HEAD_SIZE)
        value = load_heads(values, value_scales, slots, exists, query.dtype, VALUE_SIZE, PADDED_VALUE_SIZE)
        scores = _scores(query, key)
        if latent_queries is not None:
            scores += _scores(latent_query, value)

        visible = seen[None, :] <= last[:, None]
        if WINDOW is not None:
            visible &= seen[None, :] > positions[:, None] - WINDOW
        peak, total, weighted = _take_in(scores, value, visible, scale, peak, total, weighted)

    total = tl.maximum(total, 1e-30)  # a part may be empty
    attended, own_partials = weighted / total[:, None], first_partial + rows * parts
    if parts == 1:
        tl.store(output + heads[:, None] * VALUE_SIZE + channels, attended, is_row)
    else:
        places = (own_partials + part).to(tl.int64) * KV_HEADS + kv_head
        tl.store(partials + places[:, None] * VALUE_SIZE + channels, attended, is_row)
        tl.store(log_totals + places, peak + tl.log2(total), is_token)
    if kv_head + part == 0:
        is_first_row = is_token & (rows % GROUP == 0)
        tl.store(merges + 2 * (first_token + tokens), parts, is_first_row)
        tl.store(merges + 2 * (first_token + tokens) + 1, own_partials, is_first_row)


@triton.jit(do_not_specialize=["sequence_count", "table_stride"])
def paged_attention(
    queries: tl.tensor,
    latent_queries: tl.tensor,
    keys: tl.tensor,
    key_scales: tl.tensor,
    values: tl.tensor,
    value_scales: tl.tensor,
    output: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    merges: tl.tensor,
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    block_tables: tl.tensor,
    last_visible: tl.tensor,
    sinks: tl.tensor,
    sequence_count: tl.tensor,
    table_stride: tl.tensor,
    scale: tl.tensor,
    MOST_PARTS: tl.constexpr,
    SPLIT_ROWS: tl.constexpr,
    FULL_CONTEXT: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_VALUE_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS_AT_ONCE: tl.constexpr,
    WINDOW: tl.constexpr,
) -> None:
    """Attends for one KV head a program. The programs of a head take its items in turn.

    A whole context's result goes to `output`. A part's goes to `partials` [rows and parts, KV heads, value
    size], where a sequence has room for SPLIT_ROWS more than its rows. `merges` gets, for each token, its
    count of parts and its first place there.
    """
    reach: tl.constexpr = 2**30 if WINDOW is None else WINDOW
    sizes = (
        query_starts,
        context_lengths,
        GROUP,
        ROWS,
        KEYS_AT_ONCE,
        reach,
        MOST_PARTS,
        SPLIT_ROWS,
        FULL_CONTEXT,
    )
    inputs, outputs = (queries, keys, values, scale * _LOG2_E), (output, partials, log_totals, merges)
    item = tl.program_id(1)
    sequence, place = owner_of(item, sequence_count, paged_items, sizes)
    while sequence >= 0:
        tile_count, parts = division(sequence, sizes)
        first_row = (tile_count - 1 - place // parts) * ROWS  # a prompt's last tiles take longest
        first_token, token_count = tokens_of(sequence, query_starts)
        cached, table = (
            tl.load(context_lengths + sequence) - token_count,
            block_tables + sequence * table_stride,
        )
        chunk = (first_token, token_count, cached, table, sequence * SPLIT_ROWS + first_token * GROUP)
        for is_short in tl.static_range(2):  # compiled for both heights of tile, of which one is run
            if (token_count * GROUP <= _SHORT_TILE) == is_short:
                _attend_to_part(
                    inputs,
                    outputs,
                    chunk,
                    first_row,
                    place % parts,
                    parts,
                    latent_queries,
                    key_scales,
                    value_scales,
                    last_visible,
                    sinks,
                    KV_HEADS,
                    GROUP,
                    HEAD_SIZE,
                    PADDED_HEAD_SIZE,
                    VALUE_SIZE,
                    PADDED_VALUE_SIZE,
                    BLOCK_SIZE,
                    _SHORT_TILE if is_short else ROWS,
                    KEYS_AT_ONCE,
                    WINDOW,
                )
        item += tl.num_programs(1)
        sequence, place = owner_of(item, sequence_count, paged_items, sizes)


@triton.jit(do_not_specialize=["sequence_count"])
def merge_parts(
    output: tl.tensor,
    partials: tl.tensor,
    log_totals: tl.tensor,
    merges: tl.tensor,
    query_starts: tl.tensor,
    sequence_count: tl.tensor,
    PADDED_PARTS: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    PADDED_VALUE_SIZE: tl.constexpr,
) -> None:
    """Merges the parts of `paged_attention`. The programs for HEADS_AT_ONCE heads take the tokens in turn."""
    heads = tl.program_id(0) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)[:, None]
    indices, dimensions = tl.arange(0, PADDED_PARTS)[None, :], tl.arange(0, PADDED_VALUE_SIZE)[None, :]
    inside = (heads < KV_HEADS * GROUP) & (dimensions < VALUE_SIZE)
    heads = tl.minimum(heads, KV_HEADS * GROUP - 1)
    for token in range(tl.program_id(1), tl.load(query_starts + sequence_count), tl.num_programs(1)):
        parts = tl.load(merges + 2 * token)
        if parts > 1:
            first, exists = tl.load(merges + 2 * token + 1) + heads % GROUP * parts, indices < parts
            places = (first + indices).to(tl.int64) * KV_HEADS + heads // GROUP
            logs = tl.load(log_totals + places, exists, other=float("-inf"))
            weights = tl.exp2(logs - tl.max(logs, 1)[:, None])
            at = partials + places[:, :, None] * VALUE_SIZE + dimensions[:, None, :]
            own = tl.load(at, exists[:, :, None] & inside[:, None, :], other=0.0).to(tl.float32)
            merged = tl.sum(own * weights[:, :, None], 1) / tl.sum(weights, 1)[:, None]
            rows = tl.cast(token, tl.int64) * (KV_HEADS * GROUP) + heads
            tl.store(output + rows * VALUE_SIZE + dimensions, merged, inside)
