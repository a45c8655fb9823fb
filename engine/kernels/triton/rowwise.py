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
