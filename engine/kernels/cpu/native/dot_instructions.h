// The dot product instructions of AVX-512 and of Arm. Each lane of `a` and of `b` is a word of two or four
// numbers, and each lane of `sums` adds their products. On x86 the intrinsics would make GCC copy the sums.
#pragma once

#include "simd.h"

namespace saltgate {
namespace {

#ifdef __AVX512VNNI__

inline Vector<std::int32_t> add_byte_products(Vector<std::int32_t> sums, Vector<std::int32_t> unsigned_a,
                                              Vector<std::int32_t> signed_b) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(unsigned_a), "v"(signed_b));
  return sums;
}

#endif

#if defined(__AVX512BF16__)

inline Floats<> add_pair_products(Floats<> sums, Vector<std::uint32_t> a, Vector<std::uint32_t> b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

inline Vector<std::uint16_t> to_bfloat16(Floats<> values) {
  return (Vector<std::uint16_t>)_mm512_cvtneps_pbh(values);
}

#elif defined(HAS_BFLOAT16_DOT)

inline Floats<> add_pair_products(Floats<> sums, Vector<std::uint32_t> a, Vector<std::uint32_t> b) {
  return (Floats<>)vbfdotq_f32((float32x4_t)sums, (bfloat16x8_t)a, (bfloat16x8_t)b);
}

inline Vector<std::uint16_t> to_bfloat16(Floats<> values) {
  return (Vector<std::uint16_t>)vreinterpret_u16_bf16(vcvt_bf16_f32((float32x4_t)values));
}

#endif

}  // namespace
}  // namespace saltgate
