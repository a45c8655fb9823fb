// Operations on one token's row.
#pragma once

#include "elements.h"

namespace saltgate {
namespace {

inline float sum_of_squares(const float* row, Size width) {
  Floats<> squares = {};
  Size i = 0;
  for (; i + kLanes <= width; i += kLanes) squares += load(row + i) * load(row + i);
  float sum = sum_of_lanes(squares);
  for (; i < width; ++i) sum += row[i] * row[i];
  return sum;
}

void add_rms_norm(float* residual, const float* update, const float* weight, float epsilon, Size width,
                  float* output) {
  if (update) {
    for (Size i = 0; i < width; ++i) residual[i] += update[i];
  }
  const float factor = 1 / __builtin_sqrtf(sum_of_squares(residual, width) / width + epsilon);
  for (Size i = 0; i < width; ++i) output[i] = residual[i] * factor * weight[i];
}

// The sum of `term(index, Constant<lanes>)` along a row.
template <class Term>
inline float sum_along(Size width, Term term) {
  Floats<> sums = {};
  Size i = 0;
  for (; i + kLanes <= width; i += kLanes) sums += term(i, Constant<kLanes>{});
  float sum = sum_of_lanes(sums);
  for (; i < width; ++i) sum += term(i, Constant<1>{})[0];
  return sum;
}

void add_layer_norm(float* residual, const float* update, const LayerNorm& norm, Size width, float* output) {
  const float sum = sum_along(width, [=](Size i, auto lanes) {
    constexpr int W = decltype(lanes)::value;
    Floats<W> values = load<W>(residual + i);
    if (update) write(residual + i, values += load<W>(update + i));
    return values;
  });
  const float mean = sum / width;
  const float squares = sum_along(width, [=](Size i, auto lanes) {
    const auto centered = load<decltype(lanes)::value>(residual + i) - mean;
    return centered * centered;
  });
  const float factor = 1 / __builtin_sqrtf(squares / width + norm.epsilon);
  for (Size i = 0; i < width; ++i) output[i] = (residual[i] - mean) * factor * norm.weight[i] + norm.bias[i];
}

// x * P(Z < x) is max(x, 0) - |x| * P(Z > |x|), and the logarithm of that tail is nearly a polynomial.
// The fit is good to 6e-7.
template <int W>
inline Floats<W> gelu_erf(Floats<W> x) {
  const Floats<W> zero = opaque(Floats<W>{}), far = smaller(opaque(zero + 6.0f), magnitude<W>(x));
  Floats<W> tail = far * -4.92511534e-4f + 7.22965317e-3f;
  tail = (((tail * far - 5.22209249e-2f) * far - 0.459526255f) * far - 1.15101812f) * far - 1.00000328f;
  return larger(zero, x) - far * exp2_of_negative<W>(tail);
}

template <Activation Kind, int W>
inline Floats<W> activated(Floats<W> x) {
  if constexpr (Kind == Activation::sigmoid) return 1.0f / (1.0f + exp<W>(-x));
  // (1 + tanh(y)) / 2 is the sigmoid of 2y.
  if constexpr (Kind == Activation::gelu)
    return x / (1.0f + exp<W>(x * (-1.59576912f - 0.0713548163f * x * x)));
  if constexpr (Kind == Activation::gelu_erf) return gelu_erf<W>(x);
  return x / (1.0f + exp<W>(-x));
}

// Calls `body(index, a vector of activated values)` along a row.
template <class Body>
inline void for_each_activated(const float* x, Activation activation, Size width, Body body) {
  with_constant<kActivations>(static_cast<Size>(activation) + 1, [&](auto number) {
    constexpr auto kKind = static_cast<Activation>(decltype(number)::value - 1);
    for_each_vector(width, [&](Size i, auto lanes) {
      constexpr int W = decltype(lanes)::value;
      body(i, activated<kKind, W>(load<W>(x + i)));
    });
  });
}

void activate(const float* x, Activation activation, Size width, float* output) {
  for_each_activated(x, activation, width, [=](Size i, auto values) { write(output + i, values); });
}

void gate(const float* gates, const float* values, Activation activation, Size width, float* output) {
  for_each_activated(gates, activation, width,
                     [=](Size i, auto own) { write(output + i, own * read<decltype(own)>(values + i)); });
}

}  // namespace
}  // namespace saltgate
