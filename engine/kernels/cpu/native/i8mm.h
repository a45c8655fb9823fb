// Arm's int8 matrix instruction, which multiplies two rows by two columns over eight bytes of the depth.
#pragma once

#include "elements.h"

namespace saltgate {
namespace {

constexpr int kMatrixRows = 8;  // by eight columns, their sums take half of the registers

// Two words of each of four columns.
struct WordPairs {
  int32x4_t first, second;
};

// The sums of `depth` bytes of each row, by one panel. `words_at(k, column)` gives the eight weights from
// depth `k` on. A last odd row is paired with itself.
template <int Rows, class WordsAt>
inline void sum_matrices(const std::int8_t* rows, Size stride, Size depth, WordsAt words_at, void* sums) {
  constexpr int kPairs = (Rows + 1) / 2, kParts = kPairs == 1 ? 8 : kPairs == 2 ? 4 : 2;
  for (int column = 0; column < kPanelWidth; column += 4 * kParts) {
    int32x4_t totals[kPairs][kParts][2] = {};  // each is [row][column] of two by two
    for (Size k = 0; k < depth; k += 8) {
      int8x16_t pairs[kPairs];
#pragma GCC unroll 4
      for (int p = 0; p < kPairs; ++p) {
        const std::int8_t* upper = rows + 2 * p * stride + k;
        pairs[p] = vcombine_s8(vld1_s8(upper), vld1_s8(2 * p + 1 < Rows ? upper + stride : upper));
      }
#pragma GCC unroll 8
      for (int part = 0; part < kParts; ++part) {
        const WordPairs words = words_at(k, column + 4 * part);
        const auto left = (int8x16_t)vzip1q_s32(words.first, words.second);
        const auto right = (int8x16_t)vzip2q_s32(words.first, words.second);
#pragma GCC unroll 4
        for (int p = 0; p < kPairs; ++p) {
          totals[p][part][0] = vmmlaq_s32(totals[p][part][0], pairs[p], left);
          totals[p][part][1] = vmmlaq_s32(totals[p][part][1], pairs[p], right);
        }
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 8
      for (int part = 0; part < kParts; ++part) {
        const auto left = (int64x2_t)totals[r / 2][part][0], right = (int64x2_t)totals[r / 2][part][1];
        write(static_cast<std::int32_t*>(sums) + r * kPanelWidth + column + 4 * part,
              r % 2 ? vzip2q_s64(left, right) : vzip1q_s64(left, right));
      }
    }
  }
}

}  // namespace
}  // namespace saltgate
