"""Paged flash attention for batches that mix prefill chunks and single tokens.

A row is a token with one of the heads that share a KV head, so that the group reads its keys once. Each
sequence's rows are cut into tiles, and one program takes one tile and one KV head.
"""

import triton
import triton.language as tl


@triton.jit
def _first_tile(
    query_starts: tl.tensor, sequence: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    # One spare tile for each sequence makes this a closed form, which the host can bound without a sync.
    return tl.load(query_starts + sequence) * GROUP // ROWS + sequence


@triton.jit(do_not_specialize=["sequence_count", "table_width"])
def paged_attention(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    output: tl.tensor,
    query_starts: tl.tensor,
    context_lengths: tl.tensor,
    block_tables: tl.tensor,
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
) -> None:
    tile, kv_head = tl.program_id(0), tl.program_id(1)
    sequence, past = tile * 0, sequence_count
    while past - sequence > 1:
        middle = (sequence + past) // 2
        reached = _first_tile(query_starts, middle, GROUP, ROWS) <= tile
        sequence, past = tl.where(reached, middle, sequence), tl.where(reached, past, middle)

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
    row_at = heads[:, None] * HEAD_SIZE + dimensions[None, :]
    is_row = (tokens[:, None] < token_count) & in_head
    query = tl.load(queries + row_at, is_row, other=0.0)

    cached = tl.load(context_lengths + sequence) - token_count
    positions = cached + tokens
    length = cached + tl.minimum((first_row + ROWS - 1) // GROUP + 1, token_count)

    peak = tl.full([ROWS], float("-inf"), tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    weighted = tl.zeros([ROWS, PADDED_HEAD_SIZE], tl.float32)
    for start in range(0, length, KEYS_AT_ONCE):
        seen = start + tl.arange(0, KEYS_AT_ONCE)
        exists = seen < length
        blocks = tl.load(block_tables + sequence * table_width + seen // BLOCK_SIZE, exists, other=0)
        slots = (blocks.to(tl.int64) * KV_HEADS + kv_head) * BLOCK_SIZE + seen % BLOCK_SIZE
        at = slots[:, None] * HEAD_SIZE + dimensions[None, :]
        key = tl.load(keys + at, exists[:, None] & in_head, other=0.0)
        value = tl.load(values + at, exists[:, None] & in_head, other=0.0)

        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        scores = tl.where(seen[None, :] <= positions[:, None], scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - new_peak[:, None])
        shrink = tl.exp(peak - new_peak)
        total = total * shrink + tl.sum(weights, 1)
        weighted = weighted * shrink[:, None] + tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        peak = new_peak

    tl.store(output + row_at, weighted / total[:, None], is_row)
