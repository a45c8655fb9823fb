"""From the bits of quantized weights to floats, with no conversion instruction, as those are slow."""

import triton
import triton.language as tl


@triton.jit
def _from_small_floats(
    tops: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    """From floats with fields of so many bits, which lie at the top of int16 words."""
    # Move the bits into place, and mend the exponent's bias by multiplying. That holds for subnormals too.
    width: tl.constexpr = DTYPE.primitive_bitwidth
    place: tl.constexpr = DTYPE.fp_mantissa_width - MANTISSA
    mask: tl.constexpr = (((1 << EXPONENT + MANTISSA) - 1) << place) - (1 << width - 1)
    factor: tl.constexpr = 2.0 ** (DTYPE.exponent_bias - (1 << EXPONENT - 1) + 1)
    words = tops.to(tl.int32) << 16 if width == 32 else tops
    moved = (words >> width - 1 - EXPONENT - MANTISSA - place) & mask
    return moved.to(DTYPE, bitcast=True) * tl.full([], factor, DTYPE)


@triton.jit
def from_e4m3(bits: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    return _from_small_floats(bits.to(tl.int16) << 8, 4, 3, DTYPE)


@triton.jit
def from_four_bits(words: tl.tensor, PART: tl.constexpr, grid: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The weights in one PART of int16 `words`, counted from their low bits.

    For MXFP4, `grid` is uint8 exponents. For int4 it is int32, with a zero above the bits of a float16 scale.
    """
    if grid.dtype == tl.uint8:
        steps = _from_small_floats(words << 12 - 4 * PART, 2, 1, DTYPE)
        scale = (grid.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    else:
        levels, zero = (words >> 4 * PART) & 15, (grid >> 16).to(tl.int16)
        scale = grid.to(tl.int16).to(tl.float16, bitcast=True)
        if DTYPE.is_fp32():
            steps = (levels - zero).to(DTYPE)
        else:  # they go in the mantissa of a float whose last bit counts 1
            base: tl.constexpr = 0x6400 if DTYPE.is_fp16() else 0x4300
            steps = (levels | base).to(DTYPE, bitcast=True) - (zero | base).to(DTYPE, bitcast=True)
    return steps * scale.to(DTYPE)
