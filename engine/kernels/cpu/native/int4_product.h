// The products of engine/formats/int4.py and mxfp4.py. Each group of a row is rounded to int8, and summed in
// int32. In both a weight is (level - zero) * scale, and the type of a group's grid tells which it is.
#pragma once

#include "elements.h"

#ifdef HAS_I8MM
#include "i8mm.h"
#endif

namespace saltgate {
namespace {

using Words = Vector<std::int32_t>;

constexpr int kInt4Parts = kPanelWidth / kLanes;

// In these two, each byte of `codes` has one weight's four bits.
inline Words levels_of(Words codes, const PanelGrid&) { return codes; }

// Twice an E2M1 number is an integer from -12 to 12.
constexpr int kMxfp4Zero = 12;

inline Words levels_of(Words codes, const PanelExponents&) {
#if defined(__AVX2__) || defined(__aarch64__)
  constexpr Vector<std::uint8_t, 16> kLevels = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};
#endif
#if defined(__AVX512F__)
  return (Words)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, (__m128i)kLevels), (__m512i)codes);
#elif defined(__AVX2__)
  return (Words)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256((__m128i)kLevels), (__m256i)codes);
#elif defined(__aarch64__)
  return (Words)vqtbl1q_u8((uint8x16_t)kLevels, (uint8x16_t)codes);
#else
  using Bytes = Vector<std::int8_t, sizeof(Words)>;
  const Bytes index = (Bytes)codes & 7, is_negative = (Bytes)codes > 7;  // comparisons give 0 or -1
  const Bytes magnitude = index + ((index > 4) & (index - 4)) + ((index == 7) & 2);
  return (Words)(((magnitude ^ is_negative) - is_negative) + kMxfp4Zero);
#endif
}

inline Floats<> scales_of(const PanelGrid& grid, int part) {
  return load<kLanes>(reinterpret_cast<const Float16*>(grid.scales) + part * kLanes);
}

inline Floats<> scales_of(const PanelExponents& grid, int part) {
  return (Floats<>)((widen_bytes<kLanes>(grid.biased + part * kLanes) & 255) << 23) * 0.5f;
}

inline Floats<> zeros_of(const PanelGrid& grid, int part) { return load<kLanes>(grid.zeros + part * kLanes); }
inline Floats<> zeros_of(const PanelExponents&, int /* part */) { return Floats<>{} + float{kMxfp4Zero}; }

#ifdef HAS_I8MM

constexpr int kInt4Rows = kMatrixRows;

// The sums of `group` values of each row with their levels.
template <int Rows, class Grid>
inline void sum_group(const std::int8_t* rows, Size depth, Size group, const std::uint8_t* weights,
                      const Grid& grid, Words (&sums)[Rows][kInt4Parts]) {
  const auto words_at = [=, &grid](Size k, int column) {
    const std::uint8_t* own = weights + k / 8 * kPanelStep + 4 * column;
    if (column == 0) prefetch_panel(own);
    const uint8x16_t bytes = vld1q_u8(own);
    return WordPairs{(int32x4_t)levels_of((Words)(bytes & 15), grid),
                     (int32x4_t)levels_of((Words)(bytes >> 4), grid)};
  };
  sum_matrices<Rows>(rows, depth, group, words_at, sums);
}

#else

// As many as the registers allow.
#ifdef __aarch64__
constexpr int kInt4Rows = 2;
#else
constexpr int kInt4Rows = kLanes == 16 ? 8 : kLanes == 8 ? 2 : 1;
#endif

// Each lane adds the products of its four `low` and four `high` levels with eight of the row's values.
inline Words add_level_products(Words sums, Words low, Words high, const std::int8_t* row) {
  const Words even = Words{} + read<std::int32_t>(row), odd = Words{} + read<std::int32_t>(row + 4);
#if defined(__AVX512VNNI__)
  asm("vpdpbusd %2, %1, %0; vpdpbusd %4, %3, %0" : "+&v"(sums) : "v"(low), "v"(even), "v"(high), "v"(odd));
  return sums;
#elif defined(__AVX2__)
  const __m256i pairs = _mm256_add_epi16(_mm256_maddubs_epi16((__m256i)low, (__m256i)even),
                                         _mm256_maddubs_epi16((__m256i)high, (__m256i)odd));
  return opaque(sums + (Words)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
#elif defined(__ARM_FEATURE_DOTPROD)
  const int32x4_t half = vdotq_s32((int32x4_t)sums, (int8x16_t)low, (int8x16_t)even);
  return (Words)vdotq_s32(half, (int8x16_t)high, (int8x16_t)odd);
#else
  using Pairs = Vector<std::int16_t, 2 * kLanes>;
  const auto products = [](Pairs levels, Pairs values) {
    return (levels & 255) * ((Pairs)((Vector<std::uint16_t, 2 * kLanes>)values << 8) >> 8) +
           (levels >> 8) * (values >> 8);
  };
  const Words pairs = (Words)(products((Pairs)low, (Pairs)even) + products((Pairs)high, (Pairs)odd));
  return sums + ((Words)((Vector<std::uint32_t>)pairs << 16) >> 16) + (pairs >> 16);
#endif
}

template <int Rows, class Grid>
inline void sum_group(const std::int8_t* rows, Size depth, Size group, const std::uint8_t* weights,
                      const Grid& grid, Words (&sums)[Rows][kInt4Parts]) {
  for (const std::int8_t* stop = rows + group; rows < stop; rows += 8, weights += kPanelStep) {
    prefetch_panel(weights);
#pragma GCC unroll 8
    for (int part = 0; part < kInt4Parts; ++part) {
      const Words bytes = read<Words>(weights + part * sizeof(Words));
      const Words low = levels_of(bytes & 0x0f0f0f0f, grid), high = levels_of(bytes >> 4 & 0x0f0f0f0f, grid);
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r)
        sums[r][part] = add_level_products(sums[r][part], low, high, rows + r * depth);
    }
  }
}

#endif

template <int Rows, class Grid>
inline void sum_int4(const Int4PanelProduct& product, const Grid* grids, Size first_row,
                     float (*totals)[kPanelWidth]) {
  const Size depth = product.depth, groups = depth / product.group;
  const std::int8_t* rows = product.rows + first_row * depth;
  const std::uint8_t* weights = product.weights;
  for (Size group = 0; group < groups; ++group) {
    const Grid& grid = grids[group];
    prefetch_panel<512>(&grid);
    Words sums[Rows][kInt4Parts] = {};
    sum_group<Rows>(rows, depth, product.group, weights, grid, sums);
    rows += product.group, weights += product.group / 8 * kPanelStep;
#pragma GCC unroll 8
    for (int part = 0; part < kInt4Parts; ++part) {
      const Floats<> scales = scales_of(grid, part), zeros = zeros_of(grid, part);
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
        const RowGroup own = product.row_groups[(first_row + r) * groups + group];
        const Floats<> exact = __builtin_convertvector(sums[r][part], Floats<>) - zeros * own.sum;
        Floats<> total = load(totals[r] + part * kLanes);
        multiply_add<kLanes>(total, own.scale, exact * scales);
        write(totals[r] + part * kLanes, total);
      }
    }
  }
}

template <class Grid>
void multiply_levels(const Int4PanelProduct& product, const Grid* grids) {
  for (Size row = 0; row < product.row_count; row += kInt4Rows) {
    const Size count = smaller<Size>(kInt4Rows, product.row_count - row);
    with_constant<kInt4Rows>(count, [&](auto rows) {
      float totals[decltype(rows)::value][kPanelWidth] = {};
      sum_int4<decltype(rows)::value>(product, grids, row, totals);
      for (Size r = 0; r < count; ++r) {
        std::memcpy(product.output + (row + r) * product.output_stride, totals[r],
                    product.columns * sizeof(float));
      }
    });
  }
}

void multiply_int4_panel(const Int4PanelProduct& product) {
  product.grids ? multiply_levels(product, product.grids) : multiply_levels(product, product.exponents);
}

// Of each eight values the even ones come first, as they meet the low bits of the weights' bytes.
inline void quantize_groups(const float* row, Size depth, Size group, std::int8_t* values, RowGroup* groups) {
  for (Size start = 0; start < depth; start += group) {
    Floats<> peaks = {}, sums = {};
    for (Size k = start; k < start + group; k += kLanes)
      peaks = larger(peaks, larger(load(row + k), -load(row + k)));
    const float scale = larger(largest_lane(peaks), 1e-30f) / 127;
    for (Size k = start; k < start + group; k += kLanes) {
      const Floats<> shifted = load(row + k) / scale + kRoundingShift;
      sums += shifted - kRoundingShift;
      write(values + k, narrowed<std::int8_t>((Words)shifted));
    }
    *groups++ = {scale, sum_of_lanes(sums)};
  }
  for (Size k = 0; k < depth; k += 16) {
    const auto v = read<Vector<std::int8_t, 16>>(values + k);
    write(values + k, decltype(v){v[0], v[2], v[4], v[6], v[1], v[3], v[5], v[7], v[8], v[10], v[12], v[14],
                                  v[9], v[11], v[13], v[15]});
  }
}

}  // namespace
}  // namespace saltgate
