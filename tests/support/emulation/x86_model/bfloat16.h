// Stands in for native/bfloat16.h: VDPBF16PS as Intel's manual defines it.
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

}  // namespace
}  // namespace saltgate
