"""Gated DeltaNet's recurrence: token by token for decoding and drafts, and in chunks for prompts.

The chunked form is that of Yang et al. (2024). What a chunk's tokens write to the state is the solution of a
triangular system that does not depend on the state. So `solve_chunks` inverts all those systems at once, and
`chunk_by_chunk` then carries the state over a whole chunk with a few products on the tensor cores.

A state's columns do not mix, so a program takes some of them through all of a sequence's tokens. It reads
them before it writes any, so a target may be the sequence's own source.
"""

import triton
import triton.language as tl

from saltgate.engine.kernels.reference.kernels import NORM_EPSILON
from saltgate.engine.kernels.triton.rowwise import activated
from saltgate.engine.kernels.triton.work import owner_of, tokens_of

MOST_SINGLE_TOKENS = tl.constexpr(16)  # more than a token and its drafts, each of whose states is saved
_LEVELS = tl.constexpr(6)
CHUNK = tl.constexpr(2**_LEVELS.value)
_NORM_EPSILON = tl.constexpr(NORM_EPSILON)


@triton.jit
def _unit(x: tl.tensor) -> tl.tensor:
    return x * tl.rsqrt(tl.sum(x * x, len(x.shape) - 1, keep_dims=True) + _NORM_EPSILON)


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x)))


@triton.jit
def token_by_token(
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
    """Takes the short sequences, with a program for SPAN channels of each head of each."""
    head, sequence = tl.program_id(1), tl.program_id(2)
    first, count = tokens_of(sequence, query_starts)
    if count > MOST_SINGLE_TOKENS:
        return

    rows, columns = tl.arange(0, PADDED_KEY_SIZE), tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    is_row, is_column = rows < KEY_SIZE, columns < VALUE_SIZE
    cells = states + (head * KEY_SIZE + rows[:, None]) * VALUE_SIZE + columns[None, :]
    is_cell = is_row[:, None] & is_column[None, :]
    source = tl.load(sources + sequence).to(tl.int64)
    state = tl.load(cells + source * SLOT_STRIDE, is_cell & (source >= 0), other=0.0)
    factor, bias = tl.load(decays + head), tl.load(decays + HEADS + head)

    stop = first + count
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
            unit_key = _unit(key)[:, None]
            state *= tl.exp(factor * _softplus(forgetting + bias))
            surprise = value - tl.sum(state * unit_key, 0)
            state += unit_key * (surprise * activated(writing, "sigmoid"))[None, :]
            read = tl.sum(state * _unit(query)[:, None], 0) * KEY_SIZE**-0.5
            tl.store(output + ((coming - 1) * HEADS + head) * VALUE_SIZE + columns, read, is_column)
            if target >= 0:
                tl.store(cells + tl.cast(target, tl.int64) * SLOT_STRIDE, state, is_cell)
        query, key, value = next_query.to(tl.float32), next_key.to(tl.float32), next_value.to(tl.float32)
        writing, forgetting, target = next_writing.to(tl.float32), next_forgetting.to(tl.float32), next_target


@triton.jit
def _chunk_count(sequence: tl.tensor, query_starts: tl.tensor) -> tl.tensor:
    _, count = tokens_of(sequence, query_starts)
    return tl.where(count > MOST_SINGLE_TOKENS, tl.cdiv(count, CHUNK), 0)


@triton.jit
def _one_if_chunked(sequence: tl.tensor, query_starts: tl.tensor) -> tl.tensor:
    return tl.minimum(_chunk_count(sequence, query_starts), 1)


@triton.jit
def _load_chunk(
    rows: tl.tensor,
    rates: tl.tensor,
    decays: tl.tensor,
    exists: tl.tensor,
    head: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    PADDED_KEY_SIZE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Each token's unit query and key, and the log of the share of the state that it retains.

    `rows` and `rates` point at each token's own. A token that does not exist changes no state.
    """
    channels = tl.arange(0, PADDED_KEY_SIZE)[None, :]
    at = rows[:, None] + head // (HEADS // KEY_HEADS) * KEY_SIZE + channels
    inside = exists[:, None] & (channels < KEY_SIZE)
    query, key = tl.load(at, inside, other=0.0), tl.load(at + KEY_HEADS * KEY_SIZE, inside, other=0.0)
    logits = tl.load(rates + HEADS + head, exists, other=0.0).to(tl.float32) + tl.load(decays + HEADS + head)
    logs = tl.where(exists, tl.load(decays + head) * _softplus(logits), 0.0)
    return _unit(query.to(tl.float32)).to(query.dtype), _unit(key.to(tl.float32)).to(key.dtype), logs


@triton.jit
def _inverse(lower: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """The inverse of the identity plus a strictly lower triangle, from diagonal blocks that double in size.

    A power series takes as many products, but its terms grow without bound when keys are alike.
    """
    apart = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(apart == 0, 1.0, tl.where(apart == 1, -lower, 0.0))
    for level in range(1, _LEVELS):
        corners = tl.dot(tl.where(apart >> level == 1, lower, 0.0), inverse, input_precision=PRECISION)
        inverse -= tl.dot(inverse, corners, input_precision=PRECISION)
    return inverse


@triton.jit(do_not_specialize=["sequence_count"])
def solve_chunks(
    mixes: tl.tensor,
    qkv: tl.tensor,
    rates: tl.tensor,
    decays: tl.tensor,
    query_starts: tl.tensor,
    sequence_count: tl.tensor,
    QKV_STRIDE: tl.constexpr,
    RATES_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    PADDED_KEY_SIZE: tl.constexpr,
) -> None:
    """Fills `mixes` [tokens, heads, 2, CHUNK], with a program for each head of each chunk.

    A token's first row says how much of each token's surprise in its chunk it writes. A surprise is a value,
    less what the state before the chunk has for its key. The second says how much of each one's write it
    reads.
    """
    sequence, chunk = owner_of(tl.program_id(0), sequence_count, _chunk_count, query_starts)
    if sequence < 0:
        return

    first, count = tokens_of(sequence, query_starts)
    head, places = tl.program_id(1), tl.arange(0, CHUNK)
    tokens, exists = (first + chunk * CHUNK + places).to(tl.int64), chunk * CHUNK + places < count
    rows, own_rates = qkv + tokens * QKV_STRIDE, rates + tokens * RATES_STRIDE
    query, key, logs = _load_chunk(
        rows, own_rates, decays, exists, head, KEY_HEADS, HEADS, KEY_SIZE, PADDED_KEY_SIZE
    )
    strengths = activated(tl.load(own_rates + head, exists, other=0.0).to(tl.float32), "sigmoid")
    is_earlier = places[None, :] < places[:, None]
    # Summed for each pair, as the difference of two running sums would lose their low bits.
    retained = tl.exp(tl.cumsum(tl.where(is_earlier, logs[:, None], 0.0), 0))
    overlaps = tl.dot(key, tl.trans(key), input_precision="ieee") * retained * strengths[:, None]
    inverse = _inverse(tl.where(is_earlier, overlaps, 0.0), "ieee" if key.dtype.is_fp32() else "tf32")
    scores = tl.dot(query, tl.trans(key), input_precision="ieee") * retained
    at = mixes + (tokens[:, None] * HEADS + head) * (2 * CHUNK) + places[None, :]
    tl.store(at, inverse * strengths[None, :], exists[:, None])
    tl.store(at + CHUNK, tl.where(places[None, :] <= places[:, None], scores, 0.0), exists[:, None])


@triton.jit
def _state_after(
    last: tl.tensor, state: tl.tensor, key: tl.tensor, writes: tl.tensor, logs: tl.tensor
) -> tl.tensor:
    """The state after a chunk's token `last`, from the one before the chunk."""
    places = tl.arange(0, CHUNK)
    logs = tl.where(places <= last, logs, 0.0)
    since = tl.sum(tl.where(places[None, :] > places[:, None], logs[None, :], 0.0), 1)
    retained = writes * tl.where(places <= last, tl.exp(since), 0.0)[:, None]
    return tl.dot(tl.trans(key), retained.to(key.dtype), state * tl.exp(tl.sum(logs)), input_precision="ieee")


@triton.jit(do_not_specialize=["sequence_count"])
def chunk_by_chunk(
    output: tl.tensor,
    qkv: tl.tensor,
    rates: tl.tensor,
    decays: tl.tensor,
    states: tl.tensor,
    query_starts: tl.tensor,
    sources: tl.tensor,
    targets: tl.tensor,
    mixes: tl.tensor,
    sequence_count: tl.tensor,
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
    """Takes the long sequences. The programs for SPAN channels of a head take them in turn."""
    head, item, places = tl.program_id(1), tl.program_id(2), tl.arange(0, CHUNK)
    channels, columns = (
        tl.arange(0, PADDED_KEY_SIZE)[:, None],
        tl.program_id(0) * SPAN + tl.arange(0, SPAN)[None, :],
    )
    cells = states + (head * KEY_SIZE + channels) * VALUE_SIZE + columns
    is_cell = (channels < KEY_SIZE) & (columns < VALUE_SIZE)
    sequence = owner_of(item, sequence_count, _one_if_chunked, query_starts)[0]
    while sequence >= 0:
        first, count = tokens_of(sequence, query_starts)
        source = tl.load(sources + sequence).to(tl.int64)
        state = tl.load(cells + source * SLOT_STRIDE, is_cell & (source >= 0), other=0.0)
        for start in range(0, count, CHUNK):
            tokens, exists = (first + start + places).to(tl.int64), start + places < count
            rows, own_rates = qkv + tokens * QKV_STRIDE, rates + tokens * RATES_STRIDE
            query, key, logs = _load_chunk(
                rows, own_rates, decays, exists, head, KEY_HEADS, HEADS, KEY_SIZE, PADDED_KEY_SIZE
            )
            inside, own_heads = exists[:, None] & (columns < VALUE_SIZE), tokens[:, None] * HEADS + head
            value = tl.load(
                rows[:, None] + 2 * KEY_HEADS * KEY_SIZE + head * VALUE_SIZE + columns, inside, other=0.0
            )
            own_mixes = mixes + own_heads * (2 * CHUNK) + places[None, :]
            writing = tl.load(own_mixes, exists[:, None], other=0.0)
            reading = tl.load(own_mixes + CHUNK, exists[:, None], other=0.0)

            before, retained = state.to(key.dtype), tl.exp(tl.cumsum(logs, 0))[:, None]
            surprises = value.to(tl.float32) - retained * tl.dot(key, before, input_precision="ieee")
            writes = tl.dot(writing, surprises.to(key.dtype), input_precision="ieee")
            read = retained * tl.dot(query, before, input_precision="ieee")
            read = tl.dot(reading, writes.to(key.dtype), read, input_precision="ieee")
            tl.store(output + own_heads * VALUE_SIZE + columns, read * KEY_SIZE**-0.5, inside)

            unsaved = tl.load(targets + tokens, exists, other=-1) >= 0
            for _ in range(tl.sum(unsaved.to(tl.int32))):
                last = tl.min(tl.where(unsaved, places, CHUNK))
                target = tl.load(targets + first + start + last).to(tl.int64)
                tl.store(cells + target * SLOT_STRIDE, _state_after(last, state, key, writes, logs), is_cell)
                unsaved &= places > last
            state = _state_after(CHUNK - 1, state, key, writes, logs)
        item += tl.num_programs(2)
        sequence = owner_of(item, sequence_count, _one_if_chunked, query_starts)[0]
