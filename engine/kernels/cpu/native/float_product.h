// Float32 rows times bfloat16 or fp8 weights. Each sum runs along its own row, whatever else is in the batch.
#pragma once

#include "elements.h"

namespace saltgate {
namespace {

constexpr int kDenseRows = kLanes == 16 ? 12 : 6;  // with two vectors each, they fill the registers

// Each word holds the next two or four weights of one channel.
inline Floats<> weights_at(int place, const BFloat16* words) {
  const auto pairs = read<Vector<std::uint32_t>>(words);
  return (Floats<>)((place ? opaque(pairs >> 16) : pairs) << 16);
}

inline Floats<> weights_at(int place, const Float8* words) {
  return from_fp8<kLanes>(read<Vector<std::uint32_t>>(words) << (24 - 8 * place));
}

// For Parts vectors of channels, from `first` on.
template <int Rows, int Parts, class T>
inline void sum_floats(const float* rows, Size depth, const T* weights, int first,
                       float (*sums)[kPanelWidth]) {
  constexpr int kInWord = 4 / sizeof(T);
  Floats<> totals[Rows][Parts] = {};
  for (Size k = 0; k < depth; k += kInWord, weights += kPanelStep / sizeof *weights) {
    if (first == 0) prefetch_panel(weights);
#pragma GCC unroll 4
    for (int place = 0; place < kInWord; ++place) {
      asm("" : "+r"(weights));  // so that the words are read again, and take no registers meanwhile
      Floats<> wide[Parts];
#pragma GCC unroll 8
      for (int part = 0; part < Parts; ++part)
        wide[part] = weights_at(place, weights + (first + part) * kLanes * kInWord);
#pragma GCC unroll 12
      for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
        for (int part = 0; part < Parts; ++part)
          multiply_add<kLanes>(totals[r][part], rows[r * depth + k + place], wide[part]);
      }
    }
  }
#pragma GCC unroll 12
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
    for (int part = 0; part < Parts; ++part) write(sums[r] + (first + part) * kLanes, totals[r][part]);
  }
}

template <class T>
void multiply_floats(const FloatPanelProduct& product, const T* weights) {
  for (Size row = 0; row < product.row_count; row += kDenseRows) {
    const Size count = smaller<Size>(kDenseRows, product.row_count - row);
    float sums[kDenseRows][kPanelWidth];
    with_constant<kDenseRows>(count, [&](auto rows) {
      constexpr int Rows = decltype(rows)::value, kWhole = kPanelWidth / kLanes;
      constexpr int kParts = Rows * kWhole <= 8 ? kWhole : 2;
      for (int first = 0; first < kWhole; first += kParts) {
        sum_floats<Rows, kParts>(product.rows + row * product.depth, product.depth, weights, first, sums);
      }
    });
    for (Size r = 0; r < count; ++r) {
      for (Size c = 0; product.scales && c < product.columns; ++c) sums[r][c] *= product.scales[c];
      std::memcpy(product.output + (row + r) * product.output_stride, sums[r],
                  product.columns * sizeof(float));
    }
  }
}

void multiply_float_panel(const FloatPanelProduct& product) {
  if (product.scales) return multiply_floats(product, static_cast<const Float8*>(product.weights));
  multiply_floats(product, static_cast<const BFloat16*>(product.weights));
}

}  // namespace
}  // namespace saltgate
