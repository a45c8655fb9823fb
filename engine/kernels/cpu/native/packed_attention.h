// Attention without a cache: flash attention with a query in each lane.
//
// Keys and values are then only broadcast, so any head size fills the vectors, and the softmax needs no sum
// across lanes. A query's result does not depend on the other sequences in the batch.
#pragma once

#include "elements.h"

namespace saltgate {
namespace {

// With the vectors that are being multiplied, kSumRows * kQueryVectors sums fill the registers.
constexpr int kSumRows = kLanes == 16 ? 8 : 4;
constexpr int kQueryVectors = 3;
constexpr Size kTileQueries = kQueryVectors * kLanes;
static_assert(kChunkQueries % kTileQueries == 0 && kTileQueries <= kMostTileQueries);
static_assert(kBlockKeys % kSumRows == 0 && kHeadPadding % kSumRows == 0);

// Up to kTileQueries queries and their running softmax. Each of the arrays is [rows][Count vectors].
template <int Count>
struct QueryTile {
  static constexpr Size kWidth = Count * kLanes;

  QueryTile(float* memory, Size head_size)
      : peaks(memory), totals(peaks + kWidth), queries(totals + kWidth), sums(queries + head_size * kWidth) {}

  float *peaks, *totals;  // one row each
  float *queries, *sums;  // a row for each channel, and `sums` is padded to whole kSumRows
};

// Up to kBlockKeys of them, copied together. In `qkv` they lie so far apart that they evict each other.
struct KeyBlock {
  float *keys, *values;  // [kBlockKeys][head size]
  Size first, count;
};

// Fetches the next head's part of the chunk's rows, a few tokens at a time, while this head is computed.
// The parts are too short and too far apart for the processor to foresee.
class NextHead {
 public:
  explicit NextHead(const PackedChunk& chunk) : chunk_(chunk), token_(chunk.first_query) {}

  void fetch_some() {
    constexpr Size kTokens = 2, kLineFloats = 16;
    const Size size = chunk_.head_size,
               stop = smaller(token_ + kTokens, chunk_.first_query + chunk_.query_count);
    for (; token_ < stop; ++token_) {
      for (Size i = size; i < 2 * size; i += kLineFloats) {
        const Size at = token_ * chunk_.stride + i;
        __builtin_prefetch(chunk_.queries + at, 0, 2);
        __builtin_prefetch(chunk_.keys + at, 0, 2);
        __builtin_prefetch(chunk_.values + at, 0, 2);
        __builtin_prefetch(chunk_.output + token_ * chunk_.output_stride + i, 1, 2);
      }
    }
  }

 private:
  const PackedChunk& chunk_;
  Size token_;
};

// sums[r] += factors[r * row_step + k * step] * rows[k], over all k below `depth`.
template <int Count>
inline void accumulate(Floats<> (&sums)[kSumRows][Count], const float* factors, Size row_step, Size step,
                       const float* rows, Size depth) {
  for (Size k = 0; k < depth; ++k, factors += step, rows += Count * kLanes) {
    Floats<> row[Count];
#pragma GCC unroll 3
    for (int v = 0; v < Count; ++v) row[v] = load(rows + v * kLanes);
#pragma GCC unroll 8
    for (int r = 0; r < kSumRows; ++r) {
#pragma GCC unroll 3
      for (int v = 0; v < Count; ++v) multiply_add<kLanes>(sums[r][v], factors[r * row_step], row[v]);
    }
  }
}

template <int Count>
inline void write_rows(float* target, const Floats<> (&sums)[kSumRows][Count]) {
#pragma GCC unroll 24
  for (int i = 0; i < kSumRows * Count; ++i) write(target + i * kLanes, sums[i / Count][i % Count]);
}

// Turns scores into weights, and gives the factors by which the earlier blocks' sums shrink.
template <int Count>
inline void advance_softmax(const QueryTile<Count>& tile, float* scores, Size keys,
                            Floats<> (&shrinks)[Count]) {
  Floats<> peaks[Count], totals[Count];
  for (int v = 0; v < Count; ++v) peaks[v] = load(tile.peaks + v * kLanes);
  for (Size key = 0; key < keys; ++key) {
#pragma GCC unroll 3
    for (int v = 0; v < Count; ++v) peaks[v] = larger(peaks[v], load(scores + (key * Count + v) * kLanes));
  }
  for (int v = 0; v < Count; ++v) {
    shrinks[v] = exp2_of_negative<kLanes>(load(tile.peaks + v * kLanes) - peaks[v]);
    totals[v] = load(tile.totals + v * kLanes) * shrinks[v];
  }
  for (Size key = 0; key < keys; ++key) {
#pragma GCC unroll 3
    for (int v = 0; v < Count; ++v, scores += kLanes) {
      const Floats<> weights = exp2_of_negative<kLanes>(load(scores) - peaks[v]);
      write(scores, weights);
      totals[v] += weights;
    }
  }
  for (int v = 0; v < Count; ++v) {
    write(tile.peaks + v * kLanes, peaks[v]);
    write(tile.totals + v * kLanes, totals[v]);
  }
}

template <int Count>
void attend_block(const PackedChunk& chunk, const QueryTile<Count>& tile, Size first_query,
                  const KeyBlock& block, float* scores, NextHead& next) {
  constexpr Size kWidth = Count * kLanes;
  const Size size = chunk.head_size;
  const Size keys = chunk.is_causal ? smaller(block.count, first_query + kWidth - block.first) : block.count;
  if (keys <= 0) return;

  for (Size key = 0; key < keys; key += kSumRows) {
    next.fetch_some();
    Floats<> sums[kSumRows][Count] = {};
    accumulate(sums, block.keys + key * size, size, 1, tile.queries, size);
    write_rows(scores + key * kWidth, sums);
  }
  for (Size key = 0; chunk.is_causal && key < keys; ++key) {
    for (Size query = 0; query < block.first + key - first_query; ++query) {
      scores[key * kWidth + query] = -__builtin_inff();
    }
  }
  Floats<> shrinks[Count];
  advance_softmax(tile, scores, keys, shrinks);
  for (Size channel = 0; channel < size; channel += kSumRows) {
    next.fetch_some();
    float* kept = tile.sums + channel * kWidth;
    Floats<> sums[kSumRows][Count] = {};
    if (block.first > 0) {
#pragma GCC unroll 24
      for (int i = 0; i < kSumRows * Count; ++i) {
        sums[i / Count][i % Count] = load(kept + i * kLanes) * shrinks[i % Count];
      }
    }
    accumulate(sums, block.values + channel, 1, size, scores, keys);
    write_rows(kept, sums);
  }
}

// Puts `count` queries in the lanes of a vector for each channel, `width` apart. Spare lanes repeat the last.
[[gnu::noinline]] void queries_to_lanes(const PackedChunk& chunk, Size first, Size count, float* target,
                                        Size width) {
  const float factor = chunk.scale * 1.44269504f;  // for powers of two
  const Size stride = chunk.stride, size = chunk.head_size;
  const float* source = chunk.queries + first * stride;
  Size channel = 0;
  for (; channel + kLanes <= size; channel += kLanes) {
    Floats<> square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i)
      square[i] = load(source + smaller<Size>(i, count - 1) * stride + channel);
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) write(target + (channel + i) * width, square[i] * factor);
  }
  for (; channel < size; ++channel) {
    for (Size i = 0; i < kLanes; ++i) {
      target[channel * width + i] = source[smaller(i, count - 1) * stride + channel] * factor;
    }
  }
}

// The reverse, for the sums, which it divides by their `totals`.
[[gnu::noinline]] void lanes_to_output(const PackedChunk& chunk, Size first, Size count, const float* sums,
                                       Size width, const float* totals) {
  const Floats<> factors = 1.0f / load(totals);
  const Size stride = chunk.output_stride, size = chunk.head_size;
  float* target = chunk.output + first * stride;
  Size channel = 0;
  for (; channel + kLanes <= size; channel += kLanes) {
    Floats<> square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = load(sums + (channel + i) * width) * factors;
    transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if (i < count) write(target + i * stride + channel, square[i]);
    }
  }
  for (; channel < size; ++channel) {
    for (Size i = 0; i < count; ++i) target[i * stride + channel] = sums[channel * width + i] * factors[i];
  }
}

template <int Count>
void begin_tile(const PackedChunk& chunk, const QueryTile<Count>& tile, Size first, Size count) {
  for (Size lane = 0; lane < count; lane += kLanes) {
    queries_to_lanes(chunk, first + lane, smaller<Size>(kLanes, count - lane), tile.queries + lane,
                     tile.kWidth);
    write(tile.peaks + lane, Floats<>{} - __builtin_inff());
    write(tile.totals + lane, Floats<>{});
  }
}

template <int Count>
void finish_tile(const PackedChunk& chunk, const QueryTile<Count>& tile, Size first, Size count) {
  for (Size lane = 0; lane < count; lane += kLanes) {
    lanes_to_output(chunk, first + lane, smaller<Size>(kLanes, count - lane), tile.sums + lane, tile.kWidth,
                    tile.totals + lane);
  }
}

inline void fill_block(const PackedChunk& chunk, const KeyBlock& block) {
  const Size size = chunk.head_size;
  for (Size key = 0; key < block.count; ++key) {
    const Size at = (block.first + key) * chunk.stride;
    for_each_vector(size, [&](Size i, auto lanes) {
      constexpr int W = decltype(lanes)::value;
      write(block.keys + key * size + i, load<W>(chunk.keys + at + i));
      write(block.values + key * size + i, load<W>(chunk.values + at + i));
    });
  }
}

void attend_packed(const PackedChunk& chunk, float* scratch) {
  const Size size = chunk.head_size, stop = chunk.first_query + chunk.query_count;
  float* scores = scratch;
  float* keys = scores + kBlockKeys * kMostTileQueries;
  float* values = keys + kBlockKeys * size;
  float* tiles = values + kBlockKeys * size;
  // Calls `body(tile, its first query, its count of queries)`.
  const auto for_each_tile = [&](auto body) {
    for (Size first = chunk.first_query; first < stop; first += kTileQueries) {
      const Size count = smaller(kTileQueries, stop - first);
      float* memory = tiles + (first - chunk.first_query) * floats_for_a_query(size);
      with_constant<kQueryVectors>((count + kLanes - 1) / kLanes, [&](auto vectors) {
        body(QueryTile<decltype(vectors)::value>(memory, size), first, count);
      });
    }
  };

  for_each_tile([&](const auto& tile, Size first, Size count) { begin_tile(chunk, tile, first, count); });
  NextHead next(chunk);
  const Size seen = chunk.is_causal ? stop : chunk.length;
  for (Size first_key = 0; first_key < seen; first_key += kBlockKeys) {
    const KeyBlock block = {keys, values, first_key, smaller(kBlockKeys, seen - first_key)};
    fill_block(chunk, block);
    for_each_tile(
        [&](const auto& tile, Size first, Size) { attend_block(chunk, tile, first, block, scores, next); });
  }
  for_each_tile([&](const auto& tile, Size first, Size count) { finish_tile(chunk, tile, first, count); });
}

}  // namespace
}  // namespace saltgate
