"""Writing and reading the KV cache, in the formats of engine/formats/kv.py."""

import triton
import triton.language as tl

WIDEST_HADAMARD = tl.constexpr(64)  # wider halves go in runs, for a wider matrix would fill shared memory


@triton.jit
def nearest(x: tl.tensor) -> tl.tensor:
    """The nearest integer, as int32. Adding 1.5 * 2^23 leaves it in the low bits of the mantissa."""
    return (x + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    if DTYPE.is_int8():
        x = nearest(x)
    elif DTYPE.is_fp8():  # Triton's interpreter would drop a carry out of the mantissa
        bits = x.to(tl.int32, bitcast=True)
        x = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20 << 20).to(tl.float32, bitcast=True)
    return x.to(DTYPE)


@triton.jit
def _store_heads(
    data: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    is_head: tl.tensor,
    HALF: tl.constexpr,
) -> None:
    """Stores heads, given as their `first` and `second` halves in float32 [heads, padded half]."""
    kind: tl.constexpr = data.dtype.element_ty
    channels = tl.arange(0, first.shape[1])[None, :]
    inside = is_head[:, None] & (channels < HALF)
    if scales is not None:
        low, high = tl.min(tl.minimum(first, second), 1), tl.max(tl.maximum(first, second), 1)
        peak = tl.maximum(tl.maximum(high, -low), 1e-30)
        peak += tl.sum(first * 0 + second * 0, 1)  # NaN if any value is, which a GPU's maximum passes over
        if kind == tl.uint8:
            scale = tl.where(high > -low, -peak, peak) / 8
        else:
            scale = peak / (127 if kind == tl.int8 else 448)
        tl.store(scales + slots, scale, is_head)
        first, second = first / scale[:, None], second / scale[:, None]
    if kind == tl.uint8:
        pairs = (tl.minimum(nearest(first), 7) + 8) | (tl.minimum(nearest(second), 7) + 8) << 4
        tl.store(data + slots[:, None] * HALF + channels, pairs.to(kind), inside)
    else:
        at = data + slots[:, None] * (2 * HALF) + channels
        tl.store(at, rounded(first, kind), inside)
        tl.store(at + HALF, rounded(second, kind), inside)


@triton.jit
def load_heads(
    data: tl.tensor,
    scales: tl.tensor,
    slots: tl.tensor,
    exists: tl.tensor,
    DTYPE: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
) -> tl.tensor:
    """Loads keys or values as [slots, padded head size]. Slots that do not exist give finite numbers."""
    channels = tl.arange(0, PADDED_HEAD_SIZE)[None, :]
    inside = exists[:, None] & (channels < HEAD_SIZE)
    if data.dtype.element_ty == tl.uint8:
        pairs = tl.load(
            data + slots[:, None] * (HEAD_SIZE // 2) + channels % (HEAD_SIZE // 2), inside, other=0
        )
        heads = tl.where(channels < HEAD_SIZE // 2, pairs & 15, pairs >> 4).to(tl.float32) - 8
    else:
        heads = tl.load(data + slots[:, None] * HEAD_SIZE + channels, inside, other=0.0)
    if scales is not None:
        heads = heads.to(tl.float32) * tl.load(scales + slots, exists, other=0.0)[:, None]
    return heads.to(DTYPE)


@triton.jit
def _partly_turned(
    half: tl.tensor,
    heads: tl.tensor,
    channels: tl.tensor,
    inside: tl.tensor,
    rotation: tl.tensor,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    """Applies a partial RoPE to half a head. A channel's twin may be in either half, so it is reloaded."""
    turns = channels < 2 * PAIRS
    cos = tl.load(rotation + channels % PAIRS, turns, other=1.0)
    sin = tl.load(rotation + PAIRS + channels % PAIRS, turns, other=0.0)
    twins = tl.load(heads + (channels + PAIRS) % (2 * PAIRS), inside & turns, other=0.0)
    return half * cos + twins.to(tl.float32) * tl.where(channels < PAIRS, -sin, sin)


@triton.jit
def _halves(
    heads: tl.tensor,
    is_head: tl.tensor,
    rotation: tl.tensor,
    hadamard: tl.tensor,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Loads `heads` as two halves. Each one's `rotation` turns its first PAIRS channels with their twins."""
    channels = tl.arange(0, PADDED_HALF)[None, :]
    inside = is_head[:, None] & (channels < HALF)
    first = tl.load(heads + channels, inside, other=0.0).to(tl.float32)
    second = tl.load(heads + HALF + channels, inside, other=0.0).to(tl.float32)
    if rotation is not None:
        if PAIRS == HALF:
            cos = tl.load(rotation + channels, channels < HALF, other=0.0)
            sin = tl.load(rotation + HALF + channels, channels < HALF, other=0.0)
            first, second = first * cos - second * sin, second * cos + first * sin
        else:
            first = _partly_turned(first, heads, channels, inside, rotation, PAIRS)
            if 2 * PAIRS > HALF:
                second = _partly_turned(second, heads, HALF + channels, inside, rotation, PAIRS)
    if hadamard is not None:
        width: tl.constexpr = min(PADDED_HALF, WIDEST_HADAMARD)
        runs: tl.constexpr = heads.shape[0] * PADDED_HALF // width
        matrix = tl.load(hadamard + tl.arange(0, width)[:, None] * width + tl.arange(0, width)[None, :])
        first = tl.dot(first.reshape(runs, width), matrix, input_precision="tf32x3").reshape(first.shape)
        second = tl.dot(second.reshape(runs, width), matrix, input_precision="tf32x3").reshape(second.shape)
    return first, second


@triton.jit(do_not_specialize=["token_count"])
def rope_and_store(
    qkv: tl.tensor,
    rotations: tl.tensor,
    hadamard: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    key_scales: tl.tensor,
    values: tl.tensor,
    value_scales: tl.tensor,
    token_count: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    PAIRS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Rotates and stores a run of the step's query, key or value heads a program. HALF is half a head."""
    first_row, role = tl.program_id(0) * HEADS_AT_ONCE, tl.program_id(1)
    count = tl.where(role == 0, HEADS, KV_HEADS)
    if first_row >= token_count * count:
        return

    rows = first_row + tl.arange(0, HEADS_AT_ONCE)
    tokens, heads = (rows // count).to(tl.int64), rows % count
    is_head, columns = tokens < token_count, tl.where(role == 0, 0, HEADS + (role - 1) * KV_HEADS) + heads
    sources = (qkv + tokens * STRIDE + columns * (2 * HALF))[:, None]
    rotation = (rotations + tl.load(positions + tokens, is_head, other=0).to(tl.int64) * (2 * PAIRS))[:, None]
    slot = tl.load(slots + tokens, is_head, other=-1).to(tl.int64)
    places = (slot // BLOCK_SIZE * KV_HEADS + heads) * BLOCK_SIZE + slot % BLOCK_SIZE
    if role == 2:
        first, second = _halves(sources, is_head, None, None, HALF, PADDED_HALF, PAIRS)
        _store_heads(values, value_scales, places, first, second, slot >= 0, HALF)
    else:
        first, second = _halves(sources, is_head, rotation, hadamard, HALF, PADDED_HALF, PAIRS)
        if role == 1:
            _store_heads(keys, key_scales, places, first, second, slot >= 0, HALF)
        else:
            _store_heads(queries, None, rows.to(tl.int64), first, second, is_head, HALF)


@triton.jit(do_not_specialize=["token_count"])
def store_latents(
    compressed: tl.tensor,
    rotations: tl.tensor,
    key_hadamard: tl.tensor,
    latent_hadamard: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    keys: tl.tensor,
    key_scales: tl.tensor,
    latents: tl.tensor,
    latent_scales: tl.tensor,
    token_count: tl.tensor,
    STRIDE: tl.constexpr,
    TOKENS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    LATENT_HALF: tl.constexpr,
    PADDED_LATENT_HALF: tl.constexpr,
) -> None:
    """Stores the latents and RoPE keys of so many TOKENS a program. HALF is half a RoPE key."""
    tokens = (tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)).to(tl.int64)
    exists, rows = tokens < token_count, (compressed + tokens * STRIDE)[:, None]
    rotation = (rotations + tl.load(positions + tokens, exists, other=0).to(tl.int64) * (2 * HALF))[:, None]
    places = tl.load(slots + tokens, exists, other=-1).to(tl.int64)
    first, second = _halves(rows + 2 * LATENT_HALF, exists, rotation, key_hadamard, HALF, PADDED_HALF, HALF)
    _store_heads(keys, key_scales, places, first, second, places >= 0, HALF)
    first, second = _halves(rows, exists, None, latent_hadamard, LATENT_HALF, PADDED_LATENT_HALF, 0)
    _store_heads(latents, latent_scales, places, first, second, places >= 0, LATENT_HALF)
