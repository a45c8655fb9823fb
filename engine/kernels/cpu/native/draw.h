// engine/kernels/reference/draw.py without sorting: the edges of top-k and top-p are found by bisection.
#pragma once

#include "elements.h"

namespace saltgate {
namespace {

static_assert(kDrawSpan % kLanes == 0);

inline Size likeliest(const float* logits, Size size) {
  Floats<> peaks = Floats<>{} + logits[0];
  Size i = 0;
  for (; i + kLanes <= size; i += kLanes) peaks = larger(load(logits + i), peaks);
  float peak = largest_lane(peaks);
  for (; i < size; ++i) peak = larger(logits[i], peak);
  for (i = 0; i < size; ++i) {
    if (logits[i] == peak) return i;
  }
  return 0;  // they are not numbers
}

inline double weight_from(float edge, const float* weights, Size size) {
  double total = 0;
  for (Size start = 0; start < size; start += kDrawSpan) {
    Floats<> sums = {};
    for (Size i = start; i < start + kDrawSpan; i += kLanes)
      sums += load(weights + i) >= edge ? load(weights + i) : 0;
    total += sum_of_lanes(sums);
  }
  return total;
}

// The highest weight, from `low` on, at and above which lie `wanted` tokens, or that much weight.
template <bool ByWeight>
float edge_from(float low, double wanted, const float* weights, Size size) {
  const Floats<> none = {};
  for (float high = 1; low < high;) {
    const float halfway = __builtin_sqrtf(low) * __builtin_sqrtf(high);
    const float middle = halfway > low && halfway < high ? halfway : high;
    Floats<> found = none, next_above = none - 1, next_below = none;  // `next_above` is negated
    for (Size i = 0; i < size; i += kLanes) {
      const Floats<> own = load(weights + i);
      found += own >= middle ? (ByWeight ? own : none + 1) : none;
      next_above = own >= middle ? larger(next_above, -own) : next_above;
      next_below = own < middle ? larger(next_below, own) : next_below;
    }
    if (sum_of_lanes(found) >= wanted) {
      low = -largest_lane(next_above);
    } else {
      high = largest_lane(next_below);
    }
  }
  return low;
}

// `weights` is scratch, for `size` rounded up to kDrawSpan.
Size draw(const float* logits, Size size, const Draw& how, float* weights) {
  Size token = likeliest(logits, size);
  if (how.temperature == 0) return token;
  const float peak = logits[token], temperature = how.temperature;
  for_each_vector(size, [&](Size i, auto lanes) {
    constexpr int W = decltype(lanes)::value;
    const Floats<W> levels = (load<W>(logits + i) - peak) / temperature;
    write(weights + i, levels <= 0 ? exp<W>(levels) : 0);
  });
  for (; size % kDrawSpan; ++size) weights[size] = 0;

  float edge = 1e-37f;
  if (how.top_k > 0) edge = edge_from<false>(edge, how.top_k, weights, size);
  if (how.top_p < 1)
    edge = edge_from<true>(edge, how.top_p * weight_from(edge, weights, size), weights, size);
  edge = larger<float>(edge, how.min_p);

  double left = how.noise * weight_from(edge, weights, size);
  Size i = 0;
  for (double span; i < size && (span = weight_from(edge, weights + i, kDrawSpan)) <= left; i += kDrawSpan)
    left -= span;
  for (; i < size && left >= 0; ++i) {
    if (weights[i] >= edge) token = i, left -= weights[i];
  }
  return token;
}

}  // namespace
}  // namespace saltgate
