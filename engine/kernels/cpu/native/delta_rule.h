// Gated DeltaNet's recurrence for one head, whose state is [key size][value size].
//
// The state's columns owe nothing to each other. So a strip of them, small enough for the L1 cache, goes
// through all the tokens before the next strip starts. Each sum runs down its own column in one order, so
// results do not depend on how the tokens were cut into chunks.
#pragma once

#include "rowwise.h"

namespace saltgate {
namespace {

constexpr int kStripVectors = kLanes == 4 ? 4 : 2;  // at least a cache line
static_assert(kStripVectors * kLanes <= kStripWidth);

// Of one token. Queries and keys are read as they are, and their norms are applied to the sums.
struct DeltaFactors {
  float query, key, strength, retained;
};
static_assert(sizeof(DeltaFactors) == kDeltaFactors * sizeof(float));

inline DeltaFactors factors_of(const DeltaHead& head, Size token) {
  constexpr float kEpsilon = 1e-6f;  // as in engine/kernels/reference/kernels.py
  const auto inverse_norm = [&](const float* rows) {
    return 1 / __builtin_sqrtf(sum_of_squares(rows + token * head.input_stride, head.key_size) + kEpsilon);
  };
  const float forgetting = head.forgetting[token * head.rate_stride] + head.decay_bias;
  const float softplus = forgetting > 20 ? forgetting : __builtin_log1pf(__builtin_expf(forgetting));
  return {inverse_norm(head.queries) / __builtin_sqrtf(head.key_size), inverse_norm(head.keys),
          activated<Activation::sigmoid, 1>(load<1>(head.writing + token * head.rate_stride))[0],
          exp<1>(Floats<1>{head.decay * softplus})[0]};
}

// The first key times the state. It reads the state from end to end, which is how memory delivers it fastest.
inline void recall(const DeltaHead& head, const float* state, float* recalled) {
  for (Size row = 0; row < head.key_size; ++row, state += head.value_size) {
    const float key = head.keys[row];
    for_each_vector(head.columns, [&](Size i, auto lanes) {
      constexpr int W = decltype(lanes)::value;
      __builtin_prefetch(state + i + 1024);
      Floats<W> sum = load<W>(recalled + i);
      multiply_add<W>(sum, key, load<W>(state + i));
      write(recalled + i, sum);
    });
  }
}

// GCC drops calls of functions that only prefetch, so these two must be inlined.
// Writes down a strip would wait for main memory one line at a time.
__attribute__((always_inline)) inline void prefetch_targets(const DeltaHead& head, const StateChunk& chunk) {
  for (Size token = 0; token < chunk.tokens; ++token) {
    const Size target = chunk.targets[token];
    if (target < 0 || target == chunk.source) continue;
    for (Size row = 0; row < head.key_size; ++row) {
      const float* state = slot_of(chunk, target) + row * head.value_size;
      for (Size i = 0; i < head.columns; i += 16) __builtin_prefetch(state + i, 0, 2);
    }
  }
}

__attribute__((always_inline)) inline void prefetch_inputs(const DeltaHead& head, Size token, Size column) {
  const Size at = token * head.input_stride;
  for (Size i = 0; i < head.key_size; i += 16) {
    __builtin_prefetch(head.queries + at + i);
    __builtin_prefetch(head.keys + at + i);
  }
  __builtin_prefetch(head.values + at + column);
  __builtin_prefetch(head.values + at + column + 16);
}

// For Count vectors of columns. One pass for each token updates them, and sums them by its query and by the
// next key. They are written to the token's target if it has one, or else to `strip`, and read again from
// there.
template <int W, int Count>
void advance_strip(const DeltaHead& head, const StateChunk& chunk, const float* factors,
                   const float* first_recalled, Size column, float* strip) {
  constexpr Size kWidth = Count * W;
  const Size key_size = head.key_size;
  const auto place = [&](Size slot) { return slot < 0 ? strip : slot_of(chunk, slot) + column; };
  const auto stride = [&](Size slot) { return slot < 0 ? kWidth : head.value_size; };
  if (chunk.source < 0) std::memset(strip, 0, key_size * kWidth * sizeof(float));
  Floats<W> recalled[Count];
#pragma GCC unroll 4
  for (int v = 0; v < Count; ++v) recalled[v] = load<W>(first_recalled + column + v * W);

  for (Size token = 0, source = chunk.source; token < chunk.tokens; source = chunk.targets[token++]) {
    if (token + 2 < chunk.tokens) prefetch_inputs(head, token + 2, column);
    const auto own = read<DeltaFactors>(factors + token * kDeltaFactors);
    const Size at = token * head.input_stride;
    const float *query = head.queries + at, *key = head.keys + at;
    const float* next_key = token + 1 < chunk.tokens ? key + head.input_stride : key;
    Floats<W> news[Count], answers[Count] = {};
#pragma GCC unroll 4
    for (int v = 0; v < Count; ++v) {
      news[v] = load<W>(head.values + at + column + v * W);
      multiply_add<W>(news[v], -own.retained * own.key, recalled[v]);
      news[v] *= own.strength * own.key;
      recalled[v] = Floats<W>{};
    }
    const float* from = place(source);
    float* to = place(chunk.targets[token]);
    const Size from_stride = stride(source), to_stride = stride(chunk.targets[token]);
    for (Size row = 0; row < key_size; ++row, from += from_stride, to += to_stride) {
      const float by_key = key[row];
      Floats<W> state[Count];
#pragma GCC unroll 4
      for (int v = 0; v < Count; ++v) {
        state[v] = by_key * news[v];
        multiply_add<W>(state[v], own.retained, load<W>(from + v * W));
        write(to + v * W, state[v]);
      }
#pragma GCC unroll 4
      for (int v = 0; v < Count; ++v) {
        multiply_add<W>(answers[v], query[row], state[v]);
        multiply_add<W>(recalled[v], next_key[row], state[v]);
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < Count; ++v)
      write(head.output + token * head.output_stride + column + v * W, answers[v] * own.query);
  }
}

// `scratch` has room for key size + 1 rows of kStripWidth, a value, and kDeltaFactors for each token.
void delta_rule(const DeltaHead& head, const StateChunk& chunk, float* scratch) {
  if (chunk.tokens == 0) return;
  const Size width = head.columns;
  float* strip =
      scratch + -reinterpret_cast<std::uintptr_t>(scratch) % 64 / sizeof(float);  // on a cache line
  float *recalled = strip + head.key_size * kStripWidth, *factors = recalled + width;
  for (Size token = 0; token < chunk.tokens; ++token)
    write(factors + token * kDeltaFactors, factors_of(head, token));
  std::memset(recalled, 0, width * sizeof(float));
  if (chunk.source >= 0) recall(head, slot_of(chunk, chunk.source), recalled);
  prefetch_targets(head, chunk);

  Size column = 0;
  for (; column + kStripVectors * kLanes <= width; column += kStripVectors * kLanes) {
    advance_strip<kLanes, kStripVectors>(head, chunk, factors, recalled, column, strip);
  }
  for_each_vector(width - column, [&](Size i, auto lanes) {
    advance_strip<decltype(lanes)::value, 1>(head, chunk, factors, recalled, column + i, strip);
  });
}

}  // namespace
}  // namespace saltgate
