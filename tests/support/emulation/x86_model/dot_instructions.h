// Stands in for native/dot_instructions.h: those of AVX-512, as Intel's manual defines them.
#pragma once

#include "simd.h"

namespace saltgate {
namespace {

// `place` is 0 for the low half of a word, and 1 for the high.
inline float half_of(std::uint32_t word, int place) {
  const std::uint32_t bits = word >> 16 * place << 16;
  return bits & 0x7f800000 ? read<float>(&bits) : 0;  // subnormal numbers count as zero
}

inline Floats<> add_pair_products(Floats<> sums, Vector<std::uint32_t> a, Vector<std::uint32_t> b) {
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int place = 1; place >= 0; --place) sums[lane] += half_of(a[lane], place) * half_of(b[lane], place);
  }
  return sums;
}

inline Vector<std::uint16_t> to_bfloat16(Floats<> values) {
  const auto bits = (Vector<std::uint32_t>)values;
  return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, Vector<std::uint16_t>);
}

template <class A, class B>
inline int dot_of_bytes(std::uint32_t a, std::uint32_t b) {
  return A(a) * B(b) + A(a >> 8) * B(b >> 8) + A(a >> 16) * B(b >> 16) + A(a >> 24) * B(b >> 24);
}

inline Vector<std::int32_t> add_byte_products(Vector<std::int32_t> sums, Vector<std::int32_t> a,
                                              Vector<std::int32_t> b) {
  for (int lane = 0; lane < kLanes; ++lane)
    sums[lane] += dot_of_bytes<std::uint8_t, std::int8_t>(a[lane], b[lane]);
  return sums;
}

}  // namespace
}  // namespace saltgate
