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

template <class T>
inline void rotate_head(const float* head, const float* rotation, Size size, T* output, Size stride) {
  const Size half = size / 2;
  for (Size i = 0; i < half; ++i) {
    const float cos = rotation[i], sin = rotation[half + i];
    store(output + i * stride, head[i] * cos - head[half + i] * sin);
    store(output + (half + i) * stride, head[half + i] * cos + head[i] * sin);
  }
}

void rope_and_store(const float* qkv, const float* rotation, Size heads, const PagedKV& kv, Size slot,
                    float* queries) {
  const Size size = kv.head_size, block = slot / kv.block_size, offset = slot % kv.block_size;
  for (Size head = 0; head < heads; ++head) {
    rotate_head(qkv + head * size, rotation, size, queries + head * size, 1);
  }
  with_typed_cache(kv, [&](auto* keys, auto* values) {
    for (Size head = 0; head < kv.kv_heads; ++head) {
      const float* key = qkv + (heads + head) * size;
      const float* value = key + kv.kv_heads * size;
      const Size start = head_offset(kv, block, head);
      rotate_head(key, rotation, size, keys + start + offset, kv.block_size);
      for (Size i = 0; i < size; ++i) store(values + start + offset * size + i, value[i]);
    }
  });
}

}  // namespace
}  // namespace saltgate
