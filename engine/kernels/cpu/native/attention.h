// Paged attention that reads the cache's blocks where they lie: scores, softmax, then the weighted values.
//
// A row's sums run in the same order whatever else is in its tile, so its result does not depend on
// batching or on how the prompt was cut into chunks.
#pragma once

#include "cache.h"

namespace saltgate {
namespace {

// Vectors that each row accumulates at once: as many as the registers allow.
constexpr int kRun = kLanes == 16 ? 4 : 2;
static_assert(kRun * kLanes <= kScorePadding);

inline Size bytes_of_a_value(const PagedKV& kv) {
  Size bytes = 0;
  with_elements(kv.values,
                [&](auto* values) { bytes = kv.head_size / channels_in(values) * sizeof *values; });
  return bytes;
}

template <int W, int Rows, bool IsCold, class T>
void score_keys(const PagedKV& kv, const T* keys, const AttentionTile& tile, Size length, Size stride) {
  const Size width = kv.head_size / channels_in(keys), block_size = kv.block_size;
  const Size value_bytes = bytes_of_a_value(kv), value_step = W * value_bytes / kv.head_size;
  struct Place {
    const T* keys;
    Size slot;
  };
  // Each call gives the place of the next vector of tokens. Past the end there may be no block, so it gives
  // the last again. The softmax masks those scores.
  Size token = 0, index = 0, inside = 0;
  const auto next_place = [&] {
    const Size first = first_slot(kv, tile.blocks[index], tile.kv_head);
    const Place place = {keys + first * width + inside, first + inside};
    if ((token += W) < length && (inside += W) == block_size) inside = 0, ++index;
    return place;
  };
  Place here[kRun], next[kRun];
  const char* values[kRun];
  for (int v = 0; v < kRun; ++v) next[v] = next_place();
  for (Size first = 0; first < length; first += kRun * W) {
    for (int v = 0; v < kRun; ++v) {
      here[v] = next[v];
      next[v] = next_place();
      values[v] = static_cast<const char*>(kv.values.data) + here[v].slot * value_bytes;
    }
    Floats<W> scores[Rows][kRun] = {};
    Size channel = 0;
    for (int part = 0; part < channels_in(keys); ++part) {
      for (Size at = 0; at < width * block_size; ++channel, at += block_size) {
        Floats<W> own[kRun];
#pragma GCC unroll 4
        for (int v = 0; v < kRun; ++v) {
          if constexpr (IsCold) {
            __builtin_prefetch(next[v].keys + at);
            __builtin_prefetch(values[v] + channel * value_step, 0, 2);
          }
          own[v] = load<W>(here[v].keys + at, part);
        }
#pragma GCC unroll 8
        for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
          for (int v = 0; v < kRun; ++v) multiply_add<W>(scores[r][v], tile.queries[r][channel], own[v]);
        }
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < kRun; ++v) {
      Floats<W> scales = Floats<W>{} + tile.scale;
      if constexpr (sizeof(T) == 1) scales *= load<W>(kv.keys.scales + here[v].slot);
#pragma GCC unroll 8
      for (int r = 0; r < Rows; ++r) write(tile.scores + r * stride + first + v * W, scores[r][v] * scales);
    }
  }
}

// Turns the scores from `oldest` up to `visible` into weights and the rest into zeros. Returns their sum.
inline float exponentiate(float* scores, Size oldest, Size visible, Size length) {
  const Size padded = (length + kLanes - 1) / kLanes * kLanes;
  for (Size i = 0; i < oldest; ++i) scores[i] = -__builtin_inff();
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

inline void take_in_value_scales(const PagedKV& kv, const AttentionTile& tile, Size length, float* weights) {
  for (Size start = 0, index = 0; start < length; start += kv.block_size, ++index) {
    const float* scales = kv.values.scales + first_slot(kv, tile.blocks[index], tile.kv_head);
    for_each_vector(smaller(kv.block_size, length - start), [&](Size i, auto lanes) {
      constexpr int W = decltype(lanes)::value;
      write(weights + start + i, load<W>(weights + start + i) * load<W>(scales + i));
    });
  }
}

// Writes Count vectors of each row's output, from dimension `first` on.
template <int W, int Rows, int Count, class T>
void weigh_values(const PagedKV& kv, const T* values, const AttentionTile& tile, Size length, Size stride,
                  Size first, const float* totals) {
  const Size width = kv.head_size / channels_in(values);
  const int part = first / width;
  Floats<W> sums[Rows][Count] = {};
  for (Size start = 0, index = 0; start < length; start += kv.block_size, ++index) {
    const T* value = values + first_slot(kv, tile.blocks[index], tile.kv_head) * width + first % width;
    const Size stop = smaller(start + kv.block_size, length);
    for (Size token = start; token < stop; ++token, value += width) {
      Floats<W> parts[Count];
#pragma GCC unroll 4
      for (int v = 0; v < Count; ++v) parts[v] = load<W>(value + v * W, part);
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

template <int W, int Rows>
void attend_rows(const PagedKV& kv, const AttentionTile& tile) {
  const Size length = tile.visible[Rows - 1], stride = length + kScorePadding;
  with_elements(kv.keys, [&](const auto* keys) {
    // Cold keys and values come from main memory, in blocks that the processor cannot foresee.
    if (tile.is_cold) return score_keys<W, Rows, true>(kv, keys, tile, length, stride);
    score_keys<W, Rows, false>(kv, keys, tile, length, stride);
  });
  float totals[Rows];
  for (int r = 0; r < Rows; ++r) {
    totals[r] = exponentiate(tile.scores + r * stride, tile.oldest[r], tile.visible[r], length);
    if (kv.values.scales) take_in_value_scales(kv, tile, length, tile.scores + r * stride);
  }
  with_elements(kv.values, [&](const auto* values) {
    constexpr int kCount = channels_in(decltype(values){}) == 1 ? kRun : 2;  // half a head may have no more
    const Size width = kv.head_size / channels_in(values);
    for (Size first = 0; first < kv.head_size;) {
      if (first % width + kCount * W <= width) {
        weigh_values<W, Rows, kCount>(kv, values, tile, length, stride, first, totals);
        first += kCount * W;
      } else {
        weigh_values<W, Rows, 1>(kv, values, tile, length, stride, first, totals);
        first += W;
      }
    }
  });
}

// Drops the blocks that lie before every row's window. Only whole blocks go, so each token keeps its lane.
inline AttentionTile within_window(AttentionTile tile, Size block_size) {
  const Size unseen = tile.oldest[0] / block_size;
  tile.blocks += unseen;
  for (Size r = 0; r < tile.row_count; ++r) {
    tile.oldest[r] -= unseen * block_size;
    tile.visible[r] -= unseen * block_size;
  }
  return tile;
}

void attend(const PagedKV& kv, const AttentionTile& tile) {
  const Size value_width = kv.values.element == Element::int4 ? kv.head_size / 2 : kv.head_size;
  if (kv.block_size % kLanes == 0 && value_width % kLanes == 0) {
    return with_constant<kAttentionRows>(tile.row_count, [&](auto rows) {
      attend_rows<kLanes, decltype(rows)::value>(kv, within_window(tile, kv.block_size));
    });
  }
  AttentionTile row = tile;
  row.row_count = 1;
  for (Size r = 0; r < tile.row_count; ++r) {
    row.queries[0] = tile.queries[r], row.outputs[0] = tile.outputs[r];
    row.oldest[0] = tile.oldest[r], row.visible[0] = tile.visible[r];
    attend_rows<1, 1>(kv, within_window(row, kv.block_size));
  }
}

}  // namespace
}  // namespace saltgate
