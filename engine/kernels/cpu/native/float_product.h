// Rows times bfloat16 or fp8 weights. Each sum runs along its own row, whatever else is in the batch.
#pragma once

#include "dot_instructions.h"
#include "elements.h"

namespace saltgate {
namespace {

// So many rows by so many vectors of channels fill the registers.
#ifdef __aarch64__
constexpr int kDenseRows = 6, kDenseParts = 4;
#else
constexpr int kDenseRows = kLanes == 16 ? 12 : 6, kDenseParts = 2;
#endif

// Each word holds the next two or four weights of one channel.
inline Floats<> weights_at(int place, const BFloat16* words) {
  const auto pairs = read<Vector<std::uint32_t>>(words);
  return (Floats<>)((place ? opaque(pairs >> 16) : pairs) << 16);
}

inline Floats<> weights_at(int place, const Float8* words) {
  return from_fp8<kLanes>(read<Vector<std::uint32_t>>(words) << (24 - 8 * place));
}

#ifdef HAS_BFLOAT16_DOT

// Rows are rounded to bfloat16, and one instruction multiplies two of their values.
using FloatRowValue = BFloat16;
using Factors = Vector<std::uint32_t>;

inline Factors pairs_at(int /* pair */, const BFloat16* words) { return read<Factors>(words); }

// Bfloat16 holds every fp8 number.
inline Factors pairs_at(int pair, const Float8* words) {
  return (Factors)weights_at(2 * pair, words) >> 16 | (Factors)weights_at(2 * pair + 1, words);
}

template <class T>
inline Factors factors_at(int place, const T* words) {
  return pairs_at(place / 2, words);
}

inline void add_products(Floats<>& sums, const FloatRowValue* row, Factors weights) {
  sums = add_pair_products(sums, Factors{} + read<std::uint32_t>(row), weights);
}

#else

using FloatRowValue = float;
using Factors = Floats<>;

template <class T>
inline Factors factors_at(int place, const T* words) {
  return weights_at(place, words);
}

inline void add_products(Floats<>& sums, const FloatRowValue* row, Factors weights) {
  multiply_add<kLanes>(sums, *row, weights);
}

#endif

inline void pack_floats(const float* row, Size depth, void* output) {
  auto* values = static_cast<FloatRowValue*>(output);
  for (Size k = 0; k < depth; ++k) store(values + k, row[k]);
}

// For Parts vectors of channels, from `first` on.
template <int Rows, int Parts, class T>
inline void sum_floats(const FloatRowValue* rows, Size stride, Size depth, const T* weights, int first,
                       float (*sums)[kPanelWidth]) {
  constexpr int kInWord = 4 / sizeof(T), kAtOnce = 4 / sizeof *rows;
  Floats<> totals[Rows][Parts] = {};
  for (Size k = 0; k < depth; k += kInWord, weights += kPanelStep / sizeof *weights) {
    if (first == 0) prefetch_panel(weights);
#pragma GCC unroll 4
    for (int place = 0; place < kInWord; place += kAtOnce) {
      asm("" : "+r"(weights));  // so that the words are read again, and take no registers meanwhile
      Factors wide[Parts];
#pragma GCC unroll 8
      for (int part = 0; part < Parts; ++part)
        wide[part] = factors_at(place, weights + (first + part) * kLanes * kInWord);
#pragma GCC unroll 12
      for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
        for (int part = 0; part < Parts; ++part)
          add_products(totals[r][part], rows + r * stride + k + place, wide[part]);
      }
    }
  }
#pragma GCC unroll 12
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
    for (int part = 0; part < Parts; ++part) write(sums[r] + (first + part) * kLanes, totals[r][part]);
  }
}

inline void write_results(const FloatPanelProduct& product, Size row, const float* sums) {
  float* output = product.output + row * product.output_stride;
  for_each_vector(product.columns, [&](Size c, auto lanes) {
    constexpr int W = decltype(lanes)::value;
    if (!product.scales) return write(output + c, load<W>(sums + c));
    const Floats<W> before = product.adds_to_output ? load<W>(output + c) : Floats<W>{};
    write(output + c, before + load<W>(sums + c) * load<W>(product.scales + c));
  });
}

// Calls `body` with the weights as a pointer of their own type.
template <class Body>
inline void with_float_weights(const FloatPanelProduct& product, Body body) {
  if (product.scales) return body(static_cast<const Float8*>(product.weights));
  body(static_cast<const BFloat16*>(product.weights));
}

template <class T>
void multiply_floats(const FloatPanelProduct& product, const T* weights) {
  const Size stride = product.row_bytes / sizeof(FloatRowValue);
  for (Size row = 0; row < product.row_count; row += kDenseRows) {
    const Size count = smaller<Size>(kDenseRows, product.row_count - row);
    const FloatRowValue* values = static_cast<const FloatRowValue*>(product.rows) + row * stride;
    float sums[kDenseRows][kPanelWidth];
    with_constant<kDenseRows>(count, [&](auto rows) {
      constexpr int Rows = decltype(rows)::value, kWhole = kPanelWidth / kLanes;
      constexpr int kParts = Rows * kWhole <= 8 ? kWhole : kDenseParts;
      for (int first = 0; first < kWhole; first += kParts) {
        sum_floats<Rows, kParts>(values, stride, product.depth, weights, first, sums);
      }
    });
    for (Size r = 0; r < count; ++r) write_results(product, row + r, sums[r]);
  }
}

inline void multiply_float_panel(const FloatPanelProduct& product) {
  with_float_weights(product, [&](auto* weights) { multiply_floats(product, weights); });
}

}  // namespace
}  // namespace saltgate
