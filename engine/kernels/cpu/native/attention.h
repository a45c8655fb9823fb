// Paged attention that reads the cache's blocks where they lie: scores, softmax, then the weighted values.
//
// A row's sums run in the same order whatever else is in its tile, so its result does not depend on
// batching or on how the prompt was cut into chunks.
#pragma once

#include "elements.h"

namespace saltgate {
namespace {

// Vectors that each row accumulates at once: as many as the registers allow.
constexpr int kRun = kLanes == 16 ? 4 : 2;
static_assert(kRun * kLanes <= kScorePadding);

template <int W, int Rows, class T>
void score_keys(const PagedKV& kv, const T* keys, const T* values, const AttentionTile& tile, Size length,
                Size stride) {
  const auto offset_of = [&](Size token) {
    // Past the end there may be no block, so read the last vector again. The softmax masks those scores.
    token = smaller(token, (length - 1) / W * W);
    return head_offset(kv, tile.blocks[token / kv.block_size], tile.kv_head) + token % kv.block_size;
  };
  // A lone token's keys and values come from main memory, in blocks that the processor cannot foresee.
  const bool is_cold = tile.visible[0] == length;
  for (Size first = 0; first < length; first += kRun * W) {
    Size here[kRun], next[kRun];
    for (int v = 0; v < kRun; ++v) {
      here[v] = offset_of(first + v * W);
      next[v] = offset_of(first + (kRun + v) * W);
    }
    Floats<W> scores[Rows][kRun] = {};
    for (Size d = 0; d < kv.head_size; ++d) {
#pragma GCC unroll 4
      for (int v = 0; v < kRun; ++v) {
        if (is_cold) {
          __builtin_prefetch(keys + next[v] + d * kv.block_size);
          __builtin_prefetch(values + here[v] + d * kv.block_size, 0, 2);
        }
        const Floats<W> key = load<W>(keys + here[v] + d * kv.block_size);
#pragma GCC unroll 8
        for (int r = 0; r < Rows; ++r) scores[r][v] += tile.queries[r][d] * key;
      }
    }
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kRun; ++v)
        write(tile.scores + r * stride + first + v * W, scores[r][v] * tile.scale);
    }
  }
}

// Turns the first `visible` scores into weights and the rest into zeros. Returns the weights' sum.
inline float exponentiate(float* scores, Size visible, Size length) {
  const Size padded = (length + kLanes - 1) / kLanes * kLanes;
  for (Size i = visible; i < padded; ++i) scores[i] = -__builtin_inff();
  Floats<> peaks = load(scores);
  for (Size i = kLanes; i < padded; i += kLanes) peaks = larger(peaks, load(scores + i));
  const float peak = max_of<kLanes>(peaks);
  Floats<> sums = {};
  for (Size i = 0; i < padded; i += kLanes) {
    const Floats<> weights = exp<kLanes>(load(scores + i) - peak);
    write(scores + i, weights);
    sums += weights;
  }
  return sum_of<kLanes>(sums);
}

// Writes Count vectors of each row's output, from dimension `first` on.
template <int W, int Rows, int Count, class T>
void weigh_values(const PagedKV& kv, const T* values, const AttentionTile& tile, Size length, Size stride,
                  Size first, const float* totals) {
  Floats<W> sums[Rows][Count] = {};
  for (Size start = 0, index = 0; start < length; start += kv.block_size, ++index) {
    const T* value = values + head_offset(kv, tile.blocks[index], tile.kv_head) + first;
    const Size stop = smaller(start + kv.block_size, length);
    for (Size token = start; token < stop; ++token, value += kv.head_size) {
#pragma GCC unroll 4
      for (int v = 0; v < Count; ++v) {
        const Floats<W> part = load<W>(value + v * W);
#pragma GCC unroll 8
        for (int r = 0; r < Rows; ++r) sums[r][v] += tile.scores[r * stride + token] * part;
      }
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Count; ++v) write(tile.outputs[r] + first + v * W, sums[r][v] / totals[r]);
  }
}

template <int W, int Rows, class T>
void attend_rows(const PagedKV& kv, const T* keys, const T* values, const AttentionTile& tile) {
  const Size length = tile.visible[Rows - 1], stride = length + kScorePadding;
  score_keys<W, Rows>(kv, keys, values, tile, length, stride);
  float totals[Rows];
  for (int r = 0; r < Rows; ++r) totals[r] = exponentiate(tile.scores + r * stride, tile.visible[r], length);
  Size first = 0;
  for (; first + kRun * W <= kv.head_size; first += kRun * W) {
    weigh_values<W, Rows, kRun>(kv, values, tile, length, stride, first, totals);
  }
  for (; first < kv.head_size; first += W)
    weigh_values<W, Rows, 1>(kv, values, tile, length, stride, first, totals);
}

void attend(const PagedKV& kv, const AttentionTile& tile) {
  const bool whole_vectors = kv.block_size % kLanes == 0 && kv.head_size % kLanes == 0;
  with_typed_cache(kv, [&](auto* keys, auto* values) {
    with_constant<kAttentionRows>(tile.row_count, [&](auto rows) {
      constexpr int Rows = decltype(rows)::value;
      if (whole_vectors) return attend_rows<kLanes, Rows>(kv, keys, values, tile);
      attend_rows<1, Rows>(kv, keys, values, tile);
    });
  });
}

}  // namespace
}  // namespace saltgate
