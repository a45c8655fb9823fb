// Sums of int8 products. Each instruction set has its own `sum_tile`: kTileRows rows at most, times one
// panel.
#pragma once

#include "elements.h"

#ifdef HAS_I8MM
#include "i8mm.h"
#endif

namespace saltgate {
namespace {

using TileSums = std::int32_t[kPanelWidth];

// A tile's share of the next panel. Fetching it keeps the memory busy while this panel is gone over again.
struct Lookahead {
  const std::int8_t* panel;
  int tile, tiles;  // that share the panel; there are 0 if this one has no share

  // Where the share starts in the first of the panel's parts, each of so many `bytes`.
  const std::int8_t* start_in(Size bytes) const { return panel + (tiles ? bytes * tile / tiles : 0); }
};

#if defined(__AVX512VNNI__)

// VNNI multiplies unsigned bytes by signed ones, so rows are stored 128 too high and the sums mended after.
using RowValue = std::int8_t;
constexpr int kRowOffset = 128;
constexpr int kTileRows = 8;

// The intrinsic makes GCC copy every accumulator on each round.
inline __m512i add_dot_products(__m512i sums, __m512i row, __m512i weights) {
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(row), "v"(weights));
  return sums;
}

// A core gets a fifth more from memory in many streams, so in its only pass a panel's parts take turns.
template <int Rows>
inline void sum_tile(const RowValue* rows, Size depth, const std::int8_t* weights, Lookahead next,
                     TileSums* sums) {
  __m512i low[Rows] = {}, high[Rows] = {};
  const auto add_word = [&](const RowValue* values, const std::int8_t* word) {
    const auto low_weights = read<__m512i>(word), high_weights = read<__m512i>(word + 64);
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) {
      const __m512i row = _mm512_set1_epi32(read<int>(values + r * depth));
      low[r] = add_dot_products(low[r], row, low_weights);
      high[r] = add_dot_products(high[r], row, high_weights);
    }
  };
  const Size bytes = depth * kPanelWidth;
  if (next.tiles == 1) {
    constexpr Size kNear = 640, kPageBytes = 4096;
    const Size streams = bytes >= 16 * kPageBytes ? 16 : 8;  // the processor follows one stream in a page
    const Size columns = depth / streams, part = bytes / streams;
    for (Size at = 0; at < part; at += kPanelStep, rows += 4) {
      const Size jump = at + kNear < part ? 0 : bytes - part;  // to the same part of the next panel
      for (Size stream = 0; stream < streams; ++stream) {
        prefetch_panel<kNear>(weights + stream * part + at + jump);
        add_word(rows + stream * columns, weights + stream * part + at);
      }
    }
  } else {
    constexpr Size kStreams = 4;
    const Size part = bytes / kStreams, step = next.tiles ? (kPanelStep - 1) / next.tiles + 1 : 0;
    const std::int8_t* ahead = next.start_in(part);
    for (const RowValue* stop = rows + depth; rows < stop; ahead += step) {
#pragma GCC unroll 4
      for (Size stream = 0; stream < kStreams; ++stream, rows += 4, weights += kPanelStep) {
        __builtin_prefetch(ahead + stream * part);
        add_word(rows, weights);
      }
    }
  }
#pragma GCC unroll 16
  for (int r = 0; r < Rows; ++r) {
    write(sums[r], low[r]);
    write(sums[r] + 16, high[r]);
  }
}

#elif defined(__AVX2__)

// Bytes can be multiplied only with their signs moved first, in three steps that compete for two ports. Words
// take two, so rows are kept wide, and the weights are widened once for a whole tile.
using RowValue = std::int16_t;
constexpr int kRowOffset = 0;
constexpr int kTileRows = 6;

// GCC would keep each product in a register of its own, and spill the sums.
inline __m256i add_pairs(__m256i sums, __m256i row, __m256i weights) {
  __m256i products;
  asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+x"(sums), "=&x"(products) : "x"(row), "x"(weights));
  return sums;
}

// Four columns, for Parts vectors of eight channels.
template <int Rows, int Parts>
inline void add_columns(const RowValue* rows, Size depth, const std::int8_t* weights,
                        __m256i (&totals)[Rows][Parts]) {
#pragma GCC unroll 2
  for (int odd = 0; odd < 2; ++odd) {
    asm("" : "+r"(weights));  // so that the bytes are read again, and take no registers meanwhile
#pragma GCC unroll 2
    for (int part = 0; part < Parts; part += 2) {
      __m256i wide[2];
#pragma GCC unroll 2
      for (int i = 0; i < 2; ++i) {
        const auto bytes = read<__m256i>(weights + (part + i) * 32);
        wide[i] = _mm256_srai_epi16(odd ? bytes : _mm256_slli_epi16(bytes, 8), 8);
      }
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) {
        const __m256i pair = _mm256_set1_epi32(read<int>(rows + r * depth + 2 * odd));
        totals[r][part] = add_pairs(totals[r][part], pair, wide[0]);
        totals[r][part + 1] = add_pairs(totals[r][part + 1], pair, wide[1]);
      }
    }
  }
}

// For the parts from `first` on. A core gets more from memory in two streams, so the panel's halves take
// turns.
template <int Rows, int Parts, bool IsOnlyPass>
inline void sum_parts(const RowValue* rows, Size depth, const std::int8_t* weights, int first,
                      const std::int8_t* ahead, Size step, TileSums* sums) {
  constexpr Size kNear = 512;
  const Size half = depth / 2 * kPanelWidth;
  __m256i totals[Rows][Parts] = {};
  if constexpr (IsOnlyPass) {
    for (Size at = 0; at < half; at += kPanelStep, rows += 4) {
      const Size jump = at + kNear < half ? 0 : half;  // to the same half of the next panel
#pragma GCC unroll 2
      for (int side = 0; side < 2; ++side) {
        prefetch_panel<kNear>(weights + side * half + at + jump);
        add_columns(rows + side * (depth / 2), depth, weights + side * half + at, totals);
      }
    }
  } else if (step == 0) {
    for (Size at = 0; at < 2 * half; at += kPanelStep, rows += 4)
      add_columns(rows, depth, weights + at + first * 32, totals);
  } else {
    for (Size at = 0, side = 0; at < 2 * half; at += kPanelStep, rows += 4, side ^= half) {
      __builtin_prefetch((ahead += step) + side, 0, 2);
      add_columns(rows, depth, weights + at + first * 32, totals);
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int part = 0; part < Parts; ++part) write(sums[r] + (first + part) * 8, totals[r][part]);
  }
}

template <int Rows>
inline void sum_tile(const RowValue* rows, Size depth, const std::int8_t* weights, Lookahead next,
                     TileSums* sums) {
  constexpr int kParts = Rows <= 3 ? 4 : 2, kPasses = 4 / kParts;  // as many parts as the registers allow
  if (kPasses * next.tiles == 1)
    return sum_parts<Rows, kParts, true>(rows, depth, weights, 0, nullptr, 0, sums);
  const Size step = next.tiles ? (kPanelStep / 2 - 1) / (kPasses * next.tiles) + 1 : 0;
  for (int pass = 0; pass < kPasses; ++pass) {
    const std::int8_t* ahead = next.start_in(depth / 2 * kPanelWidth) + pass * step * depth / 4;
    sum_parts<Rows, kParts, false>(rows, depth, weights, pass * kParts, ahead, step, sums);
  }
}

#elif defined(HAS_I8MM)

using RowValue = std::int8_t;
constexpr int kRowOffset = 0;
constexpr int kTileRows = kMatrixRows;

template <int Rows>
inline void sum_tile(const RowValue* rows, Size depth, const std::int8_t* weights, Lookahead,
                     TileSums* sums) {
  const auto words_at = [=](Size k, int column) {
    const std::int8_t* first = weights + k * kPanelWidth + 4 * column;
    if (column == 0) prefetch_panel(first), prefetch_panel(first + kPanelStep);
    return WordPairs{read<int32x4_t>(first), read<int32x4_t>(first + kPanelStep)};
  };
  sum_matrices<Rows>(rows, depth, depth, words_at, sums);
}

#elif defined(__ARM_FEATURE_DOTPROD)

using RowValue = std::int8_t;
constexpr int kRowOffset = 0;
constexpr int kTileRows = 3;

template <int Rows>
inline void sum_tile(const RowValue* rows, Size depth, const std::int8_t* weights, Lookahead,
                     TileSums* sums) {
  int32x4_t totals[Rows][kPanelWidth / 4] = {};
  for (Size k = 0; k < depth; k += 4, weights += kPanelStep) {
    prefetch_panel(weights);
    int8x16_t fours[Rows];
#pragma GCC unroll 3
    for (int r = 0; r < Rows; ++r)
      fours[r] = (int8x16_t)vdupq_n_s32(read<std::int32_t>(rows + r * depth + k));
#pragma GCC unroll 8
    for (int part = 0; part < kPanelWidth / 4; ++part) {
      const int8x16_t bytes = vld1q_s8(weights + part * 16);
#pragma GCC unroll 3
      for (int r = 0; r < Rows; ++r) totals[r][part] = vdotq_s32(totals[r][part], bytes, fours[r]);
    }
  }
  std::memcpy(sums, totals, sizeof totals);
}

#else

using RowValue = std::int8_t;
constexpr int kRowOffset = 0;
constexpr int kTileRows = 1;

template <int Rows>
inline void sum_tile(const RowValue* row, Size depth, const std::int8_t* weights, Lookahead, TileSums* sums) {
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

// Where a row keeps column k. Wide values lie as 0, 2, 1, 3: each pair meets the weights' even or odd bytes.
constexpr Size place_of(Size k) { return sizeof(RowValue) == 1 ? k : (k & ~3) | (k & 1) << 1 | (k & 2) >> 1; }

}  // namespace
}  // namespace saltgate
