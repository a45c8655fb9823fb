"""Kernels with one program for each token's row, or part of it. They compute in float32."""

import triton
import triton.language as tl


@triton.jit
def add_rms_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    output: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    HAS_UPDATE: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED_WIDTH)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(residual + at, inside, other=0.0)
    if HAS_UPDATE:
        x = (x.to(tl.float32) + tl.load(update + at, inside, other=0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual + at, x, inside)
    wide = x.to(tl.float32)
    normalized = wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + epsilon)
    tl.store(output + at, normalized * tl.load(weight + columns, inside).to(tl.float32), inside)


@triton.jit
def silu_gate(gate_up: tl.tensor, output: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    inside = columns < WIDTH
    gate = tl.load(gate_up + row * 2 * WIDTH + columns, inside).to(tl.float32)
    up = tl.load(gate_up + row * 2 * WIDTH + WIDTH + columns, inside).to(tl.float32)
    tl.store(output + row * WIDTH + columns, gate * tl.sigmoid(gate) * up, inside)


@triton.jit
def rope_and_store(
    qkv: tl.tensor,
    rotations: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PADDED_HALF: tl.constexpr,
) -> None:
    """One program for each token and each query or key head. A key's program moves its value too."""
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    low = tl.arange(0, PADDED_HALF)
    high = low + HEAD_SIZE // 2
    inside = low < HEAD_SIZE // 2

    rotation = rotations + tl.load(positions + token).to(tl.int64) * HEAD_SIZE
    cos, sin = tl.load(rotation + low, inside), tl.load(rotation + high, inside)
    source = qkv + (token * (HEADS + 2 * KV_HEADS) + head) * HEAD_SIZE
    first, second = (
        tl.load(source + low, inside).to(tl.float32),
        tl.load(source + high, inside).to(tl.float32),
    )
    rotated_first, rotated_second = first * cos - second * sin, second * cos + first * sin

    if head < HEADS:
        query = queries + (token * HEADS + head) * HEAD_SIZE
        tl.store(query + low, rotated_first, inside)
        tl.store(query + high, rotated_second, inside)
    else:
        slot = tl.load(slots + token).to(tl.int64)
        at = ((slot // BLOCK_SIZE * KV_HEADS + head - HEADS) * BLOCK_SIZE + slot % BLOCK_SIZE) * HEAD_SIZE
        tl.store(keys + at + low, rotated_first, inside)
        tl.store(keys + at + high, rotated_second, inside)
        value = source + KV_HEADS * HEAD_SIZE
        tl.store(values + at + low, tl.load(value + low, inside), inside)
        tl.store(values + at + high, tl.load(value + high, inside), inside)
