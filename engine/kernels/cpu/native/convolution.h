// The causal convolution of each channel, and its SiLU.
#pragma once

#include "rowwise.h"

namespace saltgate {
namespace {

// `scratch` has room for the history of these channels.
void convolve(const Convolution& span, const StateChunk& chunk, float* scratch) {
  const Size kept = span.tap_count - 1, width = span.width, stride = span.stride;
  const Size bytes = width * sizeof(float);
  // A copy, because a target may be the source.
  for (Size row = 0; row < kept; ++row) {
    if (chunk.source < 0) {
      std::memset(scratch + row * width, 0, bytes);
    } else {
      std::memcpy(scratch + row * width, slot_of(chunk, chunk.source) + row * stride, bytes);
    }
  }
  const auto input = [&](Size token) {
    return token < 0 ? scratch + (kept + token) * width : span.input + token * stride;
  };
  for (Size token = 0; token < chunk.tokens; ++token) {
    float* output = span.output + token * stride;
    const float* next = input(smaller(token + 1, chunk.tokens - 1));
    std::memset(output, 0, bytes);
    for (Size tap = 0; tap <= kept; ++tap) {
      const float *values = input(token - kept + tap), *factors = span.taps + tap * stride;
      for_each_vector(width, [&](Size i, auto lanes) {
        constexpr int W = decltype(lanes)::value;
        write(output + i, load<W>(output + i) + load<W>(factors + i) * load<W>(values + i));
      });
    }
    for_each_vector(width, [&](Size i, auto lanes) {
      constexpr int W = decltype(lanes)::value;
      __builtin_prefetch(next + i);
      write(output + i, activated<Activation::silu, W>(load<W>(output + i)));
    });
    for (Size row = 0; chunk.targets[token] >= 0 && row < kept; ++row) {
      std::memcpy(slot_of(chunk, chunk.targets[token]) + row * stride, input(token + 1 - kept + row), bytes);
    }
  }
}

}  // namespace
}  // namespace saltgate
