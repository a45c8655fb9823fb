// Operations on one token's row.
#pragma once

#include "elements.h"

namespace saltgate {
namespace {

void add_rms_norm(float* residual, const float* update, const float* weight, float epsilon, Size width,
                  float* output) {
  if (update) {
    for (Size i = 0; i < width; ++i) residual[i] += update[i];
  }
  Floats<> squares = {};
  Size i = 0;
  for (; i + kLanes <= width; i += kLanes) squares += load(residual + i) * load(residual + i);
  float sum = sum_of<kLanes>(squares);
  for (; i < width; ++i) sum += residual[i] * residual[i];

  const float factor = 1 / __builtin_sqrtf(sum / width + epsilon);
  for (i = 0; i < width; ++i) output[i] = residual[i] * factor * weight[i];
}

void silu_gate(const float* gate_up, Size width, float* output) {
  for_each_vector(width, [&](Size i, auto lanes) {
    constexpr int W = decltype(lanes)::value;
    const Floats<W> gate = load<W>(gate_up + i);
    write(output + i, gate / (1.0f + exp<W>(-gate)) * load<W>(gate_up + width + i));
  });
}

}  // namespace
}  // namespace saltgate
