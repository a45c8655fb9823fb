// Loads and stores of the number formats of weights and of the KV cache. Stores round to nearest even.
#pragma once

#include "simd.h"

namespace saltgate {
namespace {

struct Float16 {
  std::uint16_t bits;
};
struct BFloat16 {
  std::uint16_t bits;
};
struct Float8 {
  std::uint8_t bits;
};
struct Nibbles {
  std::uint8_t bits;
};

// Of a head, in one element. With two, the second is from the head's second half.
constexpr int channels_in(const void*) { return 1; }
constexpr int channels_in(const Nibbles*) { return 2; }

template <int W>
inline Vector<std::int32_t, W> widen_bytes(const void* source) {
#ifdef __AVX512F__
  if constexpr (W == 16)
    return (Vector<std::int32_t, W>)_mm512_maskz_cvtepi8_epi32(0xffff, read<__m128i>(source));
#endif
#ifdef __AVX2__
  if constexpr (W == 8)
    return (Vector<std::int32_t, W>)_mm256_cvtepi8_epi32(__m128i{read<long long>(source)});
#endif
#ifdef __aarch64__
  if constexpr (W == 4) {
    const auto bytes = (int8x8_t)vdup_n_s32(read<std::int32_t>(source));
    return (Vector<std::int32_t, W>)vmovl_s16(vget_low_s16(vmovl_s8(bytes)));
  }
#endif
  return __builtin_convertvector(read<Vector<std::int8_t, W>>(source), Vector<std::int32_t, W>);
}

// From fp8 numbers in the top bytes of the lanes: move the bits into place, and mend the exponent's bias.
template <int W>
inline Floats<W> from_fp8(Vector<std::uint32_t, W> tops) {
  return (Floats<W>)((Vector<std::uint32_t, W>)((Vector<std::int32_t, W>)tops >> 4) & 0x87f00000) * 0x1p120f;
}

template <int W>
inline Vector<std::uint32_t, W> widen(const void* source) {
#ifdef __AVX512F__
  if constexpr (W == 16)
    return (Vector<std::uint32_t, W>)_mm512_maskz_cvtepu16_epi32(0xffff, read<__m256i>(source));
#endif
#ifdef __AVX2__
  if constexpr (W == 8) return (Vector<std::uint32_t, W>)_mm256_cvtepu16_epi32(read<__m128i>(source));
#endif
#ifdef __aarch64__
  if constexpr (W == 4) return (Vector<std::uint32_t, W>)vmovl_u16(read<uint16x4_t>(source));
#endif
  return __builtin_convertvector(read<Vector<std::uint16_t, W>>(source), Vector<std::uint32_t, W>);
}

template <int W = kLanes>
inline Floats<W> load(const float* source) {
  return read<Floats<W>>(source);
}

template <int W>
inline Floats<W> load(const BFloat16* source) {
  return (Floats<W>)(widen<W>(source) << 16);
}

template <int W>
inline Floats<W> load(const Float16* source) {
#ifdef __AVX512F__
  if constexpr (W == 16) return _mm512_maskz_cvtph_ps(0xffff, read<__m256i>(source));
#endif
#ifdef __AVX2__
  if constexpr (W == 8) return _mm256_cvtph_ps(read<__m128i>(source));
#endif
#ifdef __aarch64__
  if constexpr (W == 4) return (Floats<W>)vcvt_f32_f16(read<float16x4_t>(source));
#endif
  // Move the bits into place, and mend the exponent's bias by multiplying. The cache holds no infinity.
  const auto bits = widen<W>(source);
  return (Floats<W>)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
}

template <int W>
inline Floats<W> load(const Float8* source) {
  return from_fp8<W>((Vector<std::uint32_t, W>)widen_bytes<W>(source) << 24);
}

template <int W>
inline Floats<W> load(const std::int8_t* source) {
  return __builtin_convertvector(widen_bytes<W>(source), Floats<W>);
}

// `part` counts up to `channels_in`.
template <int W, class T>
inline Floats<W> load(const T* source, int /* part */) {
  return load<W>(source);
}

template <int W>
inline Vector<std::int32_t, W> levels(const std::int8_t* source, int /* part */) {
  return widen_bytes<W>(source);
}

template <int W>
inline Vector<std::int32_t, W> levels(const Nibbles* source, int part) {
  return (widen_bytes<W>(source) >> 4 * part & 15) - 8;
}

template <int W>
inline Floats<W> load(const Nibbles* source, int part) {
  return __builtin_convertvector(levels<W>(source, part), Floats<W>);
}

inline int nearest(float value) { return static_cast<int>(value + kRoundingShift - kRoundingShift); }

inline void store(std::int8_t* target, float value) { *target = nearest(value); }

inline void store(Float8* target, float value) {
  const float rebiased = smaller(__builtin_fabsf(value), 448.0f) * 0x1p-120f;
  const auto bits = read<std::uint32_t>(&rebiased);
  target->bits = (read<std::uint32_t>(&value) >> 24 & 0x80) | (bits + 0x7ffff + (bits >> 20 & 1)) >> 20;
}

inline void store(float* target, float value) { *target = value; }

inline void store(BFloat16* target, float value) {
  const auto bits = read<std::uint32_t>(&value);
  target->bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline void store(Float16* target, float value) {
  const float rebiased = smaller(__builtin_fabsf(value), 65504.0f) * 0x1p-112f;
  const auto bits = read<std::uint32_t>(&rebiased);
  target->bits = (read<std::uint32_t>(&value) >> 16 & 0x8000) | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

constexpr Size kPanelStep = kPanelWidth * 4;  // bytes of a panel that hold one word of each channel

template <Size Distance = 4096>
inline void prefetch_panel(const void* weights) {
  __builtin_prefetch(static_cast<const char*>(weights) + Distance);
  __builtin_prefetch(static_cast<const char*>(weights) + Distance + 64);
}

}  // namespace
}  // namespace saltgate
