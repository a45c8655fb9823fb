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

template <int W>
inline Vector<std::uint32_t, W> widen(const void* source) {
#ifdef __AVX512F__
  if constexpr (W == 16)
    return (Vector<std::uint32_t, W>)_mm512_maskz_cvtepu16_epi32(0xffff, read<__m256i>(source));
#endif
#ifdef __AVX2__
  if constexpr (W == 8) return (Vector<std::uint32_t, W>)_mm256_cvtepu16_epi32(read<__m128i>(source));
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
  // Move the bits into place, and mend the exponent's bias by multiplying. The cache holds no infinity.
  const auto bits = widen<W>(source);
  return (Floats<W>)((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * 0x1p112f;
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

// Calls `body(keys, values)` with pointers of the cache's own type.
template <class Body>
inline void with_typed_cache(const PagedKV& kv, Body body) {
  switch (kv.element) {
    case Element::float32:
      return body(static_cast<float*>(kv.keys), static_cast<float*>(kv.values));
    case Element::float16:
      return body(static_cast<Float16*>(kv.keys), static_cast<Float16*>(kv.values));
    case Element::bfloat16:
      return body(static_cast<BFloat16*>(kv.keys), static_cast<BFloat16*>(kv.values));
  }
}

constexpr Size kPanelStep = kPanelWidth * 4;  // bytes of a panel that hold one word of each channel

inline void prefetch_panel(const void* weights) {
  constexpr Size kDistance = 4096;
  __builtin_prefetch(static_cast<const char*>(weights) + kDistance);
  __builtin_prefetch(static_cast<const char*>(weights) + kDistance + 64);
}

inline Size head_offset(const PagedKV& kv, Size block, Size kv_head) {
  return (block * kv.kv_heads + kv_head) * kv.block_size * kv.head_size;
}

}  // namespace
}  // namespace saltgate
