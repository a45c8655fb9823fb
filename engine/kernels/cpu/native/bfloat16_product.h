// Float32 rows times bfloat16 weights. Each sum runs along its own row, whatever else is in the batch.
#pragma once

#include "elements.h"

namespace saltgate {
namespace {

constexpr int kDenseRows = kLanes == 16 ? 12 : 6;  // with two vectors each, they fill the registers

// Keeps two shifts from becoming a mask, for which no register is free.
template <class T>
inline T opaque(T vector) {
#ifdef __AVX2__
  asm("" : "+v"(vector));
#endif
  return vector;
}

// For Parts vectors of channels, from `first` on.
template <int Rows, int Parts>
inline void sum_bfloat16(const float* rows, Size depth, const BFloat16* weights, int first,
                         float (*sums)[kPanelWidth]) {
  Floats<> totals[Rows][Parts] = {};
  for (Size k = 0; k < depth; k += 2, weights += kPanelStep / sizeof *weights) {
    if (first == 0) prefetch_panel(weights);
#pragma GCC unroll 2
    for (int odd = 0; odd < 2; ++odd) {
      asm("" : "+r"(weights));  // so that the pairs are read again, and take no registers meanwhile
      Floats<> wide[Parts];
#pragma GCC unroll 8
      for (int part = 0; part < Parts; ++part) {
        const auto pairs = read<Vector<std::uint32_t>>(weights + (first + part) * kLanes * 2);
        wide[part] = (Floats<>)((odd ? opaque(pairs >> 16) : pairs) << 16);
      }
#pragma GCC unroll 12
      for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
        for (int part = 0; part < Parts; ++part)
          multiply_add<kLanes>(totals[r][part], rows[r * depth + k + odd], wide[part]);
      }
    }
  }
#pragma GCC unroll 12
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
    for (int part = 0; part < Parts; ++part) write(sums[r] + (first + part) * kLanes, totals[r][part]);
  }
}

void multiply_bfloat16_panel(const DensePanelProduct& product) {
  const auto* weights = static_cast<const BFloat16*>(product.weights);
  for (Size row = 0; row < product.row_count; row += kDenseRows) {
    const Size count = smaller<Size>(kDenseRows, product.row_count - row);
    float sums[kDenseRows][kPanelWidth];
    with_constant<kDenseRows>(count, [&](auto rows) {
      constexpr int Rows = decltype(rows)::value, kWhole = kPanelWidth / kLanes;
      constexpr int kParts = Rows * kWhole <= 8 ? kWhole : 2;
      for (int first = 0; first < kWhole; first += kParts) {
        sum_bfloat16<Rows, kParts>(product.rows + row * product.depth, product.depth, weights, first, sums);
      }
    });
    for (Size r = 0; r < count; ++r) {
      std::memcpy(product.output + (row + r) * product.output_stride, sums[r],
                  product.columns * sizeof(float));
    }
  }
}

}  // namespace
}  // namespace saltgate
