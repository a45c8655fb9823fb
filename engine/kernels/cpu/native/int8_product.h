// The int8 product of engine/kernels/int8.py: rotate and quantize the rows, then sum in int32.
#pragma once

#include "elements.h"

namespace saltgate {
namespace {

// Each instruction set has its own `sum_tile`: kTileRows rows at most, times one panel.
using TileSums = std::int32_t[kPanelWidth];
constexpr Size kPanelStep = kPanelWidth * 4;  // bytes of a panel for four columns of a row
constexpr Size kPrefetchDistance = 4096;

inline void prefetch_panel(const std::int8_t* weights) {
  __builtin_prefetch(weights + kPrefetchDistance);
  __builtin_prefetch(weights + kPrefetchDistance + 64);
}

#if defined(__AVX512VNNI__)

// VNNI multiplies unsigned bytes by signed ones, so rows are stored 128 too high and the sums mended after.
constexpr int kRowOffset = 128;
constexpr int kTileRows = 8;

// The intrinsic makes GCC copy every accumulator on each round.
inline __m512i add_dot_products(__m512i sums, __m512i row, __m512i weights) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(row), "v"(weights));
  return sums;
}

template <int Rows>
inline void sum_tile(const std::int8_t* rows, Size depth, const std::int8_t* weights, TileSums* sums) {
  __m512i low[Rows] = {}, high[Rows] = {};
  for (Size k = 0; k < depth; k += 4, weights += kPanelStep) {
    prefetch_panel(weights);
    const auto low_weights = read<__m512i>(weights), high_weights = read<__m512i>(weights + 64);
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) {
      const __m512i row = _mm512_set1_epi32(read<int>(rows + r * depth + k));
      low[r] = add_dot_products(low[r], row, low_weights);
      high[r] = add_dot_products(high[r], row, high_weights);
    }
  }
#pragma GCC unroll 16
  for (int r = 0; r < Rows; ++r) {
    write(sums[r], low[r]);
    write(sums[r] + 16, high[r]);
  }
}

#elif defined(__AVX2__)

constexpr int kRowOffset = 0;
constexpr int kTileRows = 2;

template <int Rows>
inline void sum_tile(const std::int8_t* rows, Size depth, const std::int8_t* weights, TileSums* sums) {
  __m256i totals[Rows][4] = {};
  for (Size k = 0; k < depth; k += 4, weights += kPanelStep) {
    prefetch_panel(weights);
#pragma GCC unroll 4
    for (int r = 0; r < Rows; ++r) {
      // With the row's signs moved onto the weights, a pair of products cannot saturate 16 bits.
      const __m256i row = _mm256_set1_epi32(read<int>(rows + r * depth + k));
      const __m256i magnitudes = _mm256_abs_epi8(row);
#pragma GCC unroll 4
      for (int part = 0; part < 4; ++part) {
        const __m256i signed_weights = _mm256_sign_epi8(read<__m256i>(weights + part * 32), row);
        const __m256i pairs = _mm256_maddubs_epi16(magnitudes, signed_weights);
        totals[r][part] = _mm256_add_epi32(totals[r][part], _mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
      }
    }
  }
  for (int r = 0; r < Rows; ++r) {
    for (int part = 0; part < 4; ++part) write(sums[r] + part * 8, totals[r][part]);
  }
}

#else

constexpr int kRowOffset = 0;
constexpr int kTileRows = 1;

template <int Rows>
inline void sum_tile(const std::int8_t* row, Size depth, const std::int8_t* weights, TileSums* sums) {
  // Sixteen bytes are four columns of four channels. Each 16-bit lane takes a pair of products.
  using Pairs = Vector<std::int16_t, 8>;
  using UnsignedPairs = Vector<std::uint16_t, 8>;
  using Sums = Vector<std::int32_t, 4>;
  using UnsignedSums = Vector<std::uint32_t, 4>;
  const auto even = [](Pairs bytes) { return (Pairs)((UnsignedPairs)bytes << 8) >> 8; };
  Sums totals[kPanelWidth / 4] = {};
  for (Size k = 0; k < depth; k += 4, weights += kPanelStep) {
    prefetch_panel(weights);
    const Pairs four = (Pairs)(Sums{} + read<std::int32_t>(row + k));
#pragma GCC unroll 8
    for (int part = 0; part < kPanelWidth / 4; ++part) {
      const auto bytes = read<Pairs>(weights + part * 16);
      const Sums pairs = (Sums)(even(bytes) * even(four) + (bytes >> 8) * (four >> 8));
      totals[part] += ((Sums)((UnsignedSums)pairs << 16) >> 16) + (pairs >> 16);
    }
  }
  std::memcpy(sums, totals, sizeof totals);
}

#endif

void multiply_panel(const PanelProduct& product) {
  for (Size first = 0; first < product.row_count; first += kTileRows) {
    const Size count = smaller<Size>(kTileRows, product.row_count - first);
    TileSums sums[kTileRows];
    with_constant<kTileRows>(count, [&](auto rows) {
      sum_tile<decltype(rows)::value>(product.rows + first * product.depth, product.depth, product.weights,
                                      sums);
    });
    for (Size r = 0; r < count; ++r) {
      const float row_scale = product.row_scales[first + r];
      float* output = product.output + (first + r) * product.output_stride;
      for_each_vector(product.columns, [&](Size c, auto lanes) {
        constexpr int W = decltype(lanes)::value;
        using Sums = Vector<std::int32_t, W>;
        const Sums exact = read<Sums>(sums[r] + c) - kRowOffset * read<Sums>(product.weight_sums + c);
        const Floats<W> scaled = __builtin_convertvector(exact, Floats<W>) * row_scale;
        write(output + c, scaled * load<W>(product.weight_scales + c));
      });
    }
  }
}

// One stage of the fast Walsh-Hadamard transform, between lanes that are Distance apart.
template <int Distance>
inline Floats<> mix_lanes(Floats<> vector) {
  if constexpr (Distance == kLanes) {
    return vector;
  } else {
    Floats<> partners, signs;
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) {
      partners[lane] = vector[lane ^ Distance];
      signs[lane] = lane & Distance ? -1.0f : 1.0f;
    }
    return mix_lanes<Distance * 2>(partners + signs * vector);
  }
}

// Rotates kRotationWidth values, and returns the larger of `peak` and their magnitudes.
inline Floats<> rotate(const float* values, float* rotated, Floats<> peak) {
  constexpr int kCount = kRotationWidth / kLanes;
  Floats<> parts[kCount];
  for (int i = 0; i < kCount; ++i) parts[i] = mix_lanes<1>(load(values + i * kLanes) * 0.125f);
  for (int distance = 1; distance < kCount; distance *= 2) {
    for (int i = 0; i < kCount; ++i) {
      if (i & distance) continue;
      const Floats<> a = parts[i], b = parts[i + distance];
      parts[i] = a + b;
      parts[i + distance] = a - b;
    }
  }
  for (int i = 0; i < kCount; ++i) {
    write(rotated + i * kLanes, parts[i]);
    peak = larger(peak, larger(parts[i], -parts[i]));
  }
  return peak;
}

float quantize_row(const float* row, Size depth, float* scratch, std::int8_t* output) {
  Floats<> peak = {};
  for (Size k = 0; k < depth; k += kRotationWidth) peak = rotate(row + k, scratch + k, peak);

  const float scale = larger(max_of<kLanes>(peak), 1e-30f) / 127;
  for (Size k = 0; k < depth; ++k) {
    const float shifted = scratch[k] / scale + kRoundingShift;
    output[k] = static_cast<std::int8_t>(read<std::uint32_t>(&shifted) + kRowOffset);
  }
  return scale;
}

}  // namespace
}  // namespace saltgate
