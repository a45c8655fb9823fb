// The dot product instruction for bfloat16, of AVX-512 and of Arm.
#pragma once

#include "simd.h"

namespace saltgate {
namespace {

// Each lane of `a` and of `b` holds two numbers, and each lane of `sums` adds their two products.
inline Floats<> add_pair_products(Floats<> sums, Vector<std::uint32_t> a, Vector<std::uint32_t> b) {
#ifdef __aarch64__
  return (Floats<>)vbfdotq_f32((float32x4_t)sums, (bfloat16x8_t)a, (bfloat16x8_t)b);
#else
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));  // the intrinsic makes GCC copy the sums
  return sums;
#endif
}

}  // namespace
}  // namespace saltgate
