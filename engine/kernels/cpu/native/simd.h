// Vectors of the widest kind that this compilation may use. `W` is a number of lanes; 1 serves for tails.
#pragma once

#include <cstdint>
#include <cstring>

#ifdef __AVX2__
#include <immintrin.h>
#endif
#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "instruction_set.h"

namespace saltgate {
namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

template <class T, int W>
struct VectorOf {
  typedef T type __attribute__((vector_size(sizeof(T) * W)));
};
template <class T, int W = kLanes>
using Vector = typename VectorOf<T, W>::type;
template <int W = kLanes>
using Floats = Vector<float, W>;

// A number as a type, to hand to generic lambdas.
template <int N>
struct Constant {
  static constexpr int value = N;
};

// Calls `body` with `count`, which is from 1 to Most, as a Constant.
template <int Most, class Body>
inline void with_constant(Size count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_constant<Most - 1>(count, body);
  }
  body(Constant<Most>{});
}

// Calls `body(index, Constant<lanes>)` over whole vectors, then over the rest one at a time.
template <class Body>
inline void for_each_vector(Size count, Body body) {
  Size index = 0;
  for (; index + kLanes <= count; index += kLanes) body(index, Constant<kLanes>{});
  for (; index < count; ++index) body(index, Constant<1>{});
}

template <class T>
inline T smaller(T a, T b) {
  return a < b ? a : b;
}

template <class T>
inline T larger(T a, T b) {
  return a > b ? a : b;
}

template <class To>
inline To read(const void* source) {
  To value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
inline void write(void* target, T value) {
  std::memcpy(target, &value, sizeof value);
}

// Keeps the compiler from rearranging what leads to it, into a form that needs more registers.
template <class T>
inline T opaque(T vector) {
#ifdef __AVX2__
  if constexpr (sizeof vector >= 16) asm("" : "+v"(vector));
#endif
  return vector;
}

// sums += factor * vector. Left to itself, GCC moves the sums between registers, and then spills them.
template <int W>
inline void multiply_add(Floats<W>& sums, float factor, Floats<W> vector) {
#ifdef __AVX2__
  if constexpr (W == kLanes) {
    Floats<W> total = sums;
    asm("vfmadd231ps %2, %1, %0" : "+v"(total) : "v"(factor - Floats<W>{}), "v"(vector));
    sums = total;
    return;
  }
#endif
#ifdef __aarch64__
  if constexpr (W == kLanes) {
    sums = (Floats<W>)vfmaq_n_f32((float32x4_t)sums, (float32x4_t)vector, factor);
    return;
  }
#endif
#if defined(__AVX2__) || defined(__aarch64__)
  // A compiler may fuse in one loop and not in another, and then the same sum would come out differently.
  if constexpr (W == 1) {
    sums[0] = __builtin_fmaf(factor, vector[0], sums[0]);
    return;
  }
#endif
  sums += factor * vector;
}

// Swaps each lane with the one that is Distance away, a power of two.
template <int Distance>
inline Floats<> partners(Floats<> vector) {
  Floats<> swapped = {};
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) swapped[lane] = vector[lane ^ Distance];
  return swapped;
}

// Combines all the lanes in pairs, which is sooner done than one after another.
template <int Distance = kLanes / 2, class Combine>
__attribute__((always_inline)) inline float across_lanes(Floats<> vector, Combine combine) {
  if constexpr (Distance == 0) {
    return vector[0];
  } else {
    return across_lanes<Distance / 2>(combine(vector, partners<Distance>(opaque(vector))), combine);
  }
}

__attribute__((always_inline)) inline float sum_of_lanes(Floats<> vector) {
  return across_lanes(vector, [](Floats<> a, Floats<> b) { return a + b; });
}

__attribute__((always_inline)) inline float largest_lane(Floats<> vector) {
  return across_lanes(vector, [](Floats<> a, Floats<> b) { return larger(a, b); });
}

// The low bits of each lane. GCC would take the lanes to bytes one at a time.
template <class T>
inline Vector<T> narrowed(Vector<std::int32_t> words) {
#ifdef __AVX512F__
  if constexpr (sizeof(T) == 1) return (Vector<T>)_mm512_maskz_cvtepi32_epi8(0xffff, (__m512i)words);
#endif
  return __builtin_convertvector(__builtin_convertvector(words, Vector<std::int16_t>), Vector<T>);
}

inline Vector<std::int32_t> lane_numbers() {
  Vector<std::int32_t> numbers = {};
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) numbers[lane] = lane;
  return numbers;
}

// True in the lanes that come after their partners.
template <int Distance>
inline Vector<std::int32_t> later_lanes() {
  Vector<std::int32_t> mask;
#pragma GCC unroll 16
  for (int lane = 0; lane < kLanes; ++lane) mask[lane] = lane & Distance ? -1 : 0;
  return mask;
}

// Swaps the blocks off the diagonal, of Distance lanes a side and then of each smaller size.
template <int Distance = kLanes / 2>
[[gnu::always_inline]] inline void transpose(Floats<> (&square)[kLanes]) {
  const auto is_later = later_lanes<Distance>();
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) {
    if (row & Distance) continue;
    const Floats<> upper = square[row], lower = square[row + Distance];
    const Floats<> moved = opaque(partners<Distance>(opaque(is_later ? upper : lower)));
    square[row] = is_later ? moved : upper;
    square[row + Distance] = is_later ? lower : moved;
  }
  if constexpr (Distance > 1) transpose<Distance / 2>(square);
}

// The stages of the fast Walsh-Hadamard transform within a vector, from lanes that are Distance apart on.
template <int Distance>
inline Floats<> mix_lanes(Floats<> vector) {
  if constexpr (Distance == kLanes) {
    return vector;
  } else {
    const Floats<> signs = later_lanes<Distance>() ? Floats<>{} - 1.0f : Floats<>{} + 1.0f;
    return mix_lanes<Distance * 2>(partners<Distance>(vector) + signs * vector);
  }
}

template <int W>
inline Floats<W> magnitude(Floats<W> x) {
  return opaque((Floats<W>)((Vector<std::uint32_t, W>)x & 0x7fffffff));
}

// Adding this to a small float leaves the nearest integer in the low bits of the mantissa.
constexpr float kRoundingShift = 0x1.8p23f;

// e^x as 2^n * e^r, with |r| <= ln(2) / 2 and Taylor's series for e^r. Good to 3e-7; 0 below -87.
template <int W>
inline Floats<W> exp(Floats<W> x) {
  using Bits = Vector<std::uint32_t, W>;
  const Floats<W> zero = {};
  const Floats<W> bounded = smaller(zero + 88.0f, larger(zero - 87.0f, x));  // in this order NaN stays
  const Floats<W> shifted = bounded * 1.44269504f + kRoundingShift;
  const Floats<W> n = shifted - kRoundingShift;
  const Floats<W> r = bounded - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) in two parts
  Floats<W> series = r * (1.0f / 720) + 1.0f / 120;
  series = ((((series * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1.0f) * r + 1.0f;
  const Floats<W> power = (Floats<W>)(((Bits)shifted + 127) << 23);
  return x < -87.0f ? zero : series * power;
}

// 2^x for x <= 0, in half the steps of `exp`. Good to 2e-7. It stops at 2^-64, so that a product with it is
// not subnormal, which would be slow.
template <int W>
inline Floats<W> exp2_of_negative(Floats<W> x) {
  using Bits = Vector<std::uint32_t, W>;
  constexpr float kShift = kRoundingShift + 127;                     // with the exponent's bias
  const Floats<W> bounded = larger(opaque(Floats<W>{} - 64.0f), x);  // in this order NaN stays
  const Floats<W> shifted = bounded + kShift;
  const Floats<W> r = bounded - (shifted - kShift);
  Floats<W> series = r * 1.32764920e-3f + 9.67554913e-3f;  // a minimax fit
  series = (((series * r + 5.55071329e-2f) * r + 0.240221196f) * r + 0.693146967f) * r + 1.00000007f;
  return series * (Floats<W>)((Bits)shifted << 23);
}

// The same, but exactly 0 below 2^-64.
inline Floats<> exp2_or_zero(Floats<> x) {
#ifdef __AVX512DQ__
  const Floats<> r = _mm512_reduce_ps(x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);  // from 0 to 1
  Floats<> series = r * 1.87757670e-3f + 8.98934009e-3f;
  series = (((series * r + 5.58263180e-2f) * r + 0.240153617f) * r + 0.693153073f) * r + 0.999999925f;
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(x, _mm512_set1_ps(-64), _CMP_NLT_UQ), series, x);
#else
  return x < -64.0f ? Floats<>{} : exp2_of_negative<kLanes>(x);
#endif
}

}  // namespace
}  // namespace saltgate
