// Writing to the KV cache, in the formats of engine/formats/kv.py.
#pragma once

#include "elements.h"

namespace saltgate {
namespace {

// Calls `body` with the data as a pointer of its own type.
template <class Body>
inline void with_elements(const Heads& heads, Body body) {
  switch (heads.element) {
    case Element::float32:
      return body(static_cast<float*>(heads.data));
    case Element::float16:
      return body(static_cast<Float16*>(heads.data));
    case Element::bfloat16:
      return body(static_cast<BFloat16*>(heads.data));
    case Element::fp8:
      return body(static_cast<Float8*>(heads.data));
    case Element::int8:
      return body(static_cast<std::int8_t*>(heads.data));
    case Element::int4:
      return body(static_cast<Nibbles*>(heads.data));
  }
}

// Slots are numbered through all blocks and heads, as the scales lie.
inline Size first_slot(const PagedKV& kv, Size block, Size kv_head) {
  return (block * kv.kv_heads + kv_head) * kv.block_size;
}

inline void turn(const float* head, const float* rotation, Size turned, Size size, float* output) {
  const Size half = turned / 2;
  for (Size i = 0; i < half; ++i) {
    const float cos = rotation[i], sin = rotation[half + i];
    const float first = head[i], second = head[half + i];
    output[i] = first * cos - second * sin;
    output[half + i] = second * cos + first * sin;
  }
  for (Size i = turned; i < size; ++i) output[i] = head[i];
}

void rope_heads(float* row, const float* rotation, Size turned, Size heads, Size size) {
  for (float* head = row; head < row + heads * size; head += size) turn(head, rotation, turned, size, head);
}

// The fast Walsh-Hadamard transform, over runs of `key_rotation_width`.
inline void spread_outliers(float* head, Size size) {
  const Size half = size / 2, width = smaller(half & -half, kRotationWidth);
  for (Size distance = 1; distance < width; distance *= 2) {
    for (Size start = 0; start < size; start += 2 * distance) {
      for (Size i = start; i < start + distance; ++i) {
        const float a = head[i], b = head[i + distance];
        head[i] = a + b;
        head[i + distance] = a - b;
      }
    }
  }
  for (Size i = 0; i < size; ++i) head[i] *= 1 / __builtin_sqrtf(width);
}

inline float scale_for(const float* head, Size size, Element element) {
  float low = 0, high = 0;
  float flaw = 0;  // NaN if any value is not finite, which only the scale can pass on
  for (Size i = 0; i < size; ++i) {
    low = smaller(low, head[i]);
    high = larger(high, head[i]);
    flaw += head[i] * 0;
  }
  const float peak = larger(larger(high, -low), 1e-30f) + flaw;
  if (element == Element::int4) return (high > -low ? -peak : peak) / 8;
  return peak / (element == Element::fp8 ? 448 : 127);
}

template <class T>
inline void store_head(const float* head, Size size, float scale, T* target, Size stride) {
  for (Size i = 0; i < size; ++i) store(target + i * stride, sizeof(T) == 1 ? head[i] / scale : head[i]);
}

inline void store_head(const float* head, Size size, float scale, Nibbles* target, Size stride) {
  const auto level = [&](Size i) { return smaller(nearest(head[i] / scale), 7) + 8; };
  for (Size i = 0; i < size / 2; ++i) target[i * stride].bits = level(i) | level(size / 2 + i) << 4;
}

// `scratch` has room for a head.
void rope_and_store(const float* qkv, const float* rotation, Size turned, Size heads, const PagedKV& kv,
                    Size slot, float* queries, float* scratch) {
  const Size size = kv.head_size, block = slot / kv.block_size, offset = slot % kv.block_size;
  const auto turn_head = [&](Size head, float* output) {
    turn(qkv + head * size, rotation, turned, size, output);
    if (kv.keys.scales) spread_outliers(output, size);
  };
  for (Size head = 0; head < heads; ++head) turn_head(head, queries + head * size);
  for (Size head = 0; head < kv.kv_heads; ++head) {
    const Size first = first_slot(kv, block, head);
    const auto put = [&](const Heads& into, const float* values, bool is_across_tokens) {
      const float scale =
          into.scales ? into.scales[first + offset] = scale_for(values, size, into.element) : 1;
      with_elements(into, [&](auto* data) {
        const Size width = size / channels_in(data);
        if (is_across_tokens)
          return store_head(values, size, scale, data + first * width + offset, kv.block_size);
        store_head(values, size, scale, data + (first + offset) * width, 1);
      });
    };
    turn_head(heads + head, scratch);
    put(kv.keys, scratch, true);
    put(kv.values, qkv + (heads + kv.kv_heads + head) * size, false);
  }
}

}  // namespace
}  // namespace saltgate
