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

template <int W, int Rows, bool IsCold, class T>
void score_keys(const PagedKV& kv, const T* keys, const T* values, const AttentionTile& tile, Size length,
                Size stride) {
  // Each call gives the place of the next vector of tokens. Past the end there may be no block, so it gives
  // the last again. The softmax masks those scores.
  Size token = 0, index = 0, inside = 0;
  const auto next_offset = [&] {
    const Size offset = head_offset(kv, tile.blocks[index], tile.kv_head) + inside;
    if ((token += W) < length && (inside += W) == kv.block_size) inside = 0, ++index;
    return offset;
  };
  Size here[kRun], next[kRun];
  for (int v = 0; v < kRun; ++v) next[v] = next_offset();
  const Size head_size = kv.head_size, block_size = kv.block_size;
  for (Size first = 0; first < length; first += kRun * W) {
    for (int v = 0; v < kRun; ++v) {
      here[v] = next[v];
      next[v] = next_offset();
    }
    Floats<W> scores[Rows][kRun] = {};
    for (Size d = 0, at = 0; d < head_size; ++d, at += block_size) {
      Floats<W> parts[kRun];
#pragma GCC unroll 4
      for (int v = 0; v < kRun; ++v) {
        if constexpr (IsCold) {
          __builtin_prefetch(keys + next[v] + at);
          __builtin_prefetch(values + here[v] + at, 0, 2);
        }
        parts[v] = load<W>(keys + here[v] + at);
      }
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
        for (int v = 0; v < kRun; ++v) multiply_add<W>(scores[r][v], tile.queries[r][d], parts[v]);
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
      Floats<W> parts[Count];
#pragma GCC unroll 4
      for (int v = 0; v < Count; ++v) parts[v] = load<W>(value + v * W);
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
        for (int v = 0; v < Count; ++v)
          multiply_add<W>(sums[r][v], tile.scores[r * stride + token], parts[v]);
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
  // A lone token's keys and values come from main memory, in blocks that the processor cannot foresee.
  if (tile.visible[0] == length) {
    score_keys<W, Rows, true>(kv, keys, values, tile, length, stride);
  } else {
    score_keys<W, Rows, false>(kv, keys, values, tile, length, stride);
  }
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
