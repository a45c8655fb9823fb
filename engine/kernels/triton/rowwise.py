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
def add_layer_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    output: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
) -> None:
    columns = tl.arange(0, PADDED_WIDTH)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    x = tl.load(residual + at, inside, other=0.0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + at, inside, other=0.0).to(tl.float32)).to(x.dtype)
        tl.store(residual + at, x, inside)
    wide = x.to(tl.float32)
    centered = tl.where(inside, wide - tl.sum(wide) / WIDTH, 0.0)
    normalized = centered * tl.rsqrt(tl.sum(centered * centered) / WIDTH + epsilon)
    scaled = normalized * tl.load(weight + columns, inside).to(tl.float32)
    tl.store(output + at, scaled + tl.load(bias + columns, inside).to(tl.float32), inside)


@triton.jit
def add_and_scale(
    residual: tl.tensor, update: tl.tensor, factor: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr
) -> None:
    columns = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    total = tl.load(residual + at, inside).to(tl.float32) + tl.load(update + at, inside).to(tl.float32)
    tl.store(residual + at, total * factor, inside)


@triton.jit
def scale_rows(
    x: tl.tensor, factors: tl.tensor, indices: tl.tensor, WIDTH: tl.constexpr, SPAN: tl.constexpr
) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    at, factor = x + row * WIDTH + columns, tl.load(factors + tl.load(indices + row))
    tl.store(at, tl.load(at, columns < WIDTH).to(tl.float32) * factor, columns < WIDTH)


@triton.jit
def rope_heads(
    x: tl.tensor,
    rotations: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    PADDED_PAIRS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)[:, None]
    pairs = tl.arange(0, PADDED_PAIRS)[None, :]
    at, inside = x + row * STRIDE + heads * SIZE + pairs, (heads < HEADS) & (pairs < PAIRS)
    cos = tl.load(rotations + row * (2 * PAIRS) + pairs, pairs < PAIRS)
    sin = tl.load(rotations + row * (2 * PAIRS) + PAIRS + pairs, pairs < PAIRS)
    first, second = tl.load(at, inside).to(tl.float32), tl.load(at + PAIRS, inside).to(tl.float32)
    tl.store(at, first * cos - second * sin, inside)
    tl.store(at + PAIRS, second * cos + first * sin, inside)


@triton.jit
def norm_heads(
    x: tl.tensor,
    weights: tl.tensor,
    epsilon: tl.tensor,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
    SIZE: tl.constexpr,
    PADDED_SIZE: tl.constexpr,
) -> None:
    heads = tl.program_id(1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)[:, None]
    channels = tl.arange(0, PADDED_SIZE)[None, :]
    columns, inside = heads * SIZE + channels, (heads < HEADS) & (channels < SIZE)
    at = x + tl.program_id(0).to(tl.int64) * STRIDE + columns
    wide = tl.load(at, inside, other=0.0).to(tl.float32)
    normalized = wide * tl.rsqrt(tl.sum(wide * wide, 1) / SIZE + epsilon)[:, None]
    tl.store(at, normalized * tl.load(weights + columns, inside, other=0.0).to(tl.float32), inside)


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "gelu_erf":
        share = 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)
    else:
        logit = x
        if ACTIVATION == "gelu":  # (1 + tanh(y)) / 2 is the sigmoid of 2y
            logit = 1.5957691216057308 * (x + 0.044715 * x * x * x)
        share = tl.sigmoid(tl.where(logit < -88.0, -88.0, logit))  # below that its exponential overflows
    return share if ACTIVATION == "sigmoid" else x * share


@triton.jit
def activate(
    output: tl.tensor,
    x: tl.tensor,
    STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    own = tl.load(x + row * STRIDE + columns, columns < WIDTH, other=0.0).to(tl.float32)
    tl.store(output + row * WIDTH + columns, activated(own, ACTIVATION), columns < WIDTH)


@triton.jit
def gate(
    output: tl.tensor,
    gates: tl.tensor,
    x: tl.tensor,
    GATES_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * SPAN + tl.arange(0, SPAN)
    inside = columns < WIDTH
    own_gates = tl.load(gates + row * GATES_STRIDE + columns, inside, other=0.0).to(tl.float32)
    own = tl.load(x + row * X_STRIDE + columns, inside, other=0.0).to(tl.float32)
    tl.store(output + row * WIDTH + columns, activated(own_gates, ACTIVATION) * own, inside)
