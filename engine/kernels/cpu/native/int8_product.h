// The int8 product of engine/formats/int8.py: rotate and quantize the rows, then sum in int32.
#pragma once

#include "int8_tiles.h"

namespace saltgate {
namespace {

// What turns the sums of W columns into results.
template <int W>
struct ColumnScales {
  using Sums = Vector<std::int32_t, W>;

  ColumnScales() = default;
  ColumnScales(const PanelProduct& product, Size column)
      : offsets(kRowOffset * read<Sums>(product.weight_sums + column)),
        scales(load<W>(product.weight_scales + column)),
        biases(product.biases ? load<W>(product.biases + column) : Floats<W>{}) {}

  Floats<W> results(Sums sums, float row_scale) const {
    return __builtin_convertvector(sums - offsets, Floats<W>) * row_scale * scales + biases;
  }

  Sums offsets;
  Floats<W> scales, biases;
};

inline void multiply_panel(const PanelProduct& product, Size column) {
  const std::int8_t* weights = product.weights + column * product.depth;
  const auto* values = static_cast<const RowValue*>(product.rows);
  const Size bytes = product.depth * kPanelWidth;
  const int tiles = (product.row_count + kTileRows - 1) / kTileRows;
  const int sharing = smaller(tiles, 3);  // they give the memory time enough, and fetching slows a tile
  for (int tile = 0; tile < tiles; ++tile) {
    const Size first = tile * kTileRows, count = smaller<Size>(kTileRows, product.row_count - first);
    const Lookahead next = {weights + bytes, tile, tile < sharing ? sharing : 0};
    TileSums sums[kTileRows];
    with_constant<kTileRows>(count, [&](auto rows) {
      sum_tile<decltype(rows)::value>(values + first * product.depth, product.depth, weights, next, sums);
    });
    float* output = product.output + first * product.output_stride + column;
    for_each_vector(smaller(kPanelWidth, product.columns - column), [&](Size c, auto lanes) {
      constexpr int W = decltype(lanes)::value;
      const ColumnScales<W> scales(product, column + c);
      for (Size r = 0; r < count; ++r) {
        const auto own = read<Vector<std::int32_t, W>>(sums[r] + c);
        write(output + r * product.output_stride + c, scales.results(own, product.row_scales[first + r]));
      }
    });
  }
}

#ifdef __AVX512VNNI__

// A tile of two panels needs fewer loads for each product, which counts once the rows are many.
constexpr int kWideRows = 6, kWideParts = 2 * kPanelWidth / kLanes;

// With each word of the depth, it fetches from `ahead`, which then moves on by `step`.
template <int Rows>
inline void multiply_wide_tile(const PanelProduct& product, Size first, Size column, const std::int8_t* ahead,
                               Size step) {
  const Size depth = product.depth, stride = product.output_stride;
  const auto* rows = static_cast<const RowValue*>(product.rows) + first * depth;
  const std::int8_t* weights = product.weights + column * depth;
  float* output = product.output + first * stride + column;
#pragma GCC unroll 24
  for (int i = 0; i < Rows * kWideParts; ++i) {
    __builtin_prefetch(output + i / kWideParts * stride + i % kWideParts * kLanes, 1, 2);
  }
  __m512i sums[Rows][kWideParts] = {};
  for (const RowValue* stop = rows + depth; rows < stop; rows += 4, weights += kPanelStep, ahead += step) {
    __builtin_prefetch(ahead, 0, 2);
    __m512i parts[kWideParts];
#pragma GCC unroll 4
    for (int p = 0; p < kWideParts; ++p) {
      parts[p] = read<__m512i>(weights + p / 2 * depth * kPanelWidth + p % 2 * 64);
    }
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      const __m512i row = _mm512_set1_epi32(read<int>(rows + r * depth));
#pragma GCC unroll 4
      for (int p = 0; p < kWideParts; ++p) sums[r][p] = add_dot_products(sums[r][p], row, parts[p]);
    }
  }
  const float* row_scales = product.row_scales + first;
#pragma GCC unroll 4
  for (int p = 0; p < kWideParts; ++p) {
    const ColumnScales<kLanes> scales(product, column + p * kLanes);
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      write(output + r * stride + p * kLanes,
            scales.results((Vector<std::int32_t>)opaque(sums[r][p]), row_scales[r]));
    }
  }
}

inline void multiply_two_panels(const PanelProduct& product, Size column) {
  const Size bytes = 2 * kPanelWidth * product.depth, tiles = (product.row_count + kWideRows - 1) / kWideRows;
  const std::int8_t* next = product.weights + column * product.depth + bytes;
  // Each tile fetches its share of the next two panels.
  const Size step = smaller<Size>(64, (2 * kPanelStep + tiles - 1) / tiles);
  for (Size tile = 0; tile < tiles; ++tile) {
    const Size first = tile * kWideRows;
    with_constant<kWideRows>(product.row_count - first, [&](auto rows) {
      multiply_wide_tile<decltype(rows)::value>(product, first, column, next + bytes * tile / tiles, step);
    });
  }
}

#endif

inline void multiply_panels(const PanelProduct& product) {
  Size column = 0;
#ifdef __AVX512VNNI__
  for (; column + 2 * kPanelWidth <= product.columns; column += 2 * kPanelWidth) {
    multiply_two_panels(product, column);
  }
#endif
  for (; column < product.columns; column += kPanelWidth) multiply_panel(product, column);
}

// Rotates kRotationWidth values, and returns the larger of `peak` and their magnitudes.
inline Floats<> rotate(float* values, Floats<> peak) {
  constexpr int kCount = kRotationWidth / kLanes;
  Floats<> parts[kCount];
#pragma GCC unroll 16
  for (int i = 0; i < kCount; ++i) parts[i] = mix_lanes<1>(load(values + i * kLanes) * 0.125f);
#pragma GCC unroll 4
  for (int distance = 1; distance < kCount; distance *= 2) {
#pragma GCC unroll 16
    for (int i = 0; i < kCount; ++i) {
      if (i & distance) continue;
      const Floats<> a = parts[i], b = parts[i + distance];
      parts[i] = a + b;
      parts[i + distance] = a - b;
    }
  }
  Floats<> own_peak = magnitude<kLanes>(parts[0]);
#pragma GCC unroll 16
  for (int i = 0; i < kCount; ++i) {
    write(values + i * kLanes, parts[i]);
    own_peak = larger(own_peak, magnitude<kLanes>(parts[i]));
  }
  return larger(peak, own_peak);
}

// The same as `x / divisor`, in half the time: one step of Newton's method mends the product's rounding.
inline float quotient(float x, float divisor) {
#ifdef __FMA__
  const float inverse = 1 / divisor, estimate = x * inverse;
  return __builtin_fmaf(__builtin_fmaf(-estimate, divisor, x), inverse, estimate);
#else
  return x / divisor;
#endif
}

inline float quantize_row(float* row, Size depth, void* output) {
  Floats<> peak = {};
  float flaw = 0;  // NaN if any value is not finite, which an integer cannot hold and `larger` passes over
  for (Size k = 0; k < depth; k += kRotationWidth) {
    peak = rotate(row + k, peak);
    flaw += row[k] * 0;  // the rotation has mixed the whole run into it
  }

  const float scale = larger(largest_lane(peak), 1e-30f) / 127 + flaw;
  auto* values = static_cast<RowValue*>(output);
  constexpr int kMixed = place_of(1) == 1 ? 1 : 4;  // GCC would shuffle a group even where nothing moves
  for (Size k = 0; k < depth; k += kMixed) {
#pragma GCC unroll 4
    for (int i = 0; i < kMixed; ++i) {
      const float shifted = quotient(row[k + i], scale) + kRoundingShift;
      values[k + place_of(i)] = static_cast<RowValue>(read<std::uint32_t>(&shifted) + kRowOffset);
    }
  }
  return scale;
}

}  // namespace
}  // namespace saltgate
