// Operations on one token's row.
#pragma once

#include "elements.h"

namespace saltgate {
namespace {

inline float sum_of_squares(const float* row, Size width) {
  Floats<> squares = {};
  Size i = 0;
  for (; i + kLanes <= width; i += kLanes) squares += load(row + i) * load(row + i);
  float sum = sum_of<kLanes>(squares);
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

template <Activation Kind, int W>
inline Floats<W> activated(Floats<W> x) {
  if constexpr (Kind == Activation::sigmoid) return 1.0f / (1.0f + exp<W>(-x));
  // (1 + tanh(y)) / 2 is the sigmoid of 2y.
  if constexpr (Kind == Activation::gelu)
    return x / (1.0f + exp<W>(x * (-1.59576912f - 0.0713548163f * x * x)));
  return x / (1.0f + exp<W>(-x));
}

template <Activation Kind>
void gate_with(const float* gates, const float* values, Size width, float* output) {
  for_each_vector(width, [&](Size i, auto lanes) {
    constexpr int W = decltype(lanes)::value;
    write(output + i, activated<Kind, W>(load<W>(gates + i)) * load<W>(values + i));
  });
}

void gate(const float* gates, const float* values, Activation activation, Size width, float* output) {
  switch (activation) {
    case Activation::silu:
      return gate_with<Activation::silu>(gates, values, width, output);
    case Activation::gelu:
      return gate_with<Activation::gelu>(gates, values, width, output);
    case Activation::sigmoid:
      return gate_with<Activation::sigmoid>(gates, values, width, output);
  }
}

}  // namespace
}  // namespace saltgate
