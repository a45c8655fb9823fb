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

inline Size stored_bytes(const Heads& heads, Size head_size) {
  Size bytes = 0;
  with_elements(heads, [&](auto* data) { bytes = head_size / channels_in(data) * sizeof *data; });
  return bytes;
}

// Slots are numbered through all blocks and heads, as the scales lie.
inline Size first_slot(const PagedKV& kv, Size block, Size kv_head) {
  return (block * kv.kv_heads + kv_head) * kv.block_size;
}

inline void turn(const float* head, const float* rotation, Size turned, Size size, float* output) {
  const Size half = turned / 2;
  for_each_vector(half, [=](Size i, auto lanes) {
    constexpr int W = decltype(lanes)::value;
    const Floats<W> cos = load<W>(rotation + i), sin = load<W>(rotation + half + i);
    const Floats<W> first = load<W>(head + i), second = load<W>(head + half + i);
    write(output + i, first * cos - second * sin);
    write(output + half + i, second * cos + first * sin);
  });
  for (Size i = turned; i < size; ++i) output[i] = head[i];
}

inline void rope_heads(float* row, const float* rotation, Size turned, Size heads, Size size) {
  for (float* head = row; head < row + heads * size; head += size) turn(head, rotation, turned, size, head);
}

// The fast Walsh-Hadamard transform, over runs of `key_rotation_width`.
inline void spread_outliers(float* head, Size size) {
  const Size half = size / 2, width = smaller(half & -half, kRotationWidth);
  const float factor = 1 / __builtin_sqrtf(width);
  const bool is_in_vectors = width >= kLanes;
  for (Size i = 0; is_in_vectors && i < size; i += kLanes)
    write(head + i, mix_lanes<1>(load(head + i) * factor));
  for (Size i = 0; !is_in_vectors && i < size; ++i) head[i] *= factor;
  for (Size distance = is_in_vectors ? kLanes : 1; distance < width; distance *= 2) {
    for (float* run = head; run < head + size; run += 2 * distance) {
      for_each_vector(distance, [=](Size i, auto lanes) {
        constexpr int W = decltype(lanes)::value;
        const Floats<W> a = load<W>(run + i), b = load<W>(run + distance + i);
        write(run + i, a + b);
        write(run + distance + i, a - b);
      });
    }
  }
}

inline float scale_for(const float* head, Size size, Element element) {
  Floats<> depths = {}, highs = {};
  Floats<> flaws = {};  // NaN if any value is not finite, which only the scale can pass on
  for_each_vector(size, [&](Size i, auto lanes) {
    Floats<> values = head[i] + Floats<>{};
    if constexpr (decltype(lanes)::value == kLanes) values = load(head + i);
    depths = larger(depths, -values);
    highs = larger(highs, values);
    flaws += values * 0;
  });
  const float depth = largest_lane(depths), high = largest_lane(highs);
  const float peak = larger(larger(high, depth), 1e-30f) + sum_of_lanes(flaws);
  if (element == Element::int4) return (high > depth ? -peak : peak) / 8;
  return peak / (element == Element::fp8 ? 448 : 127);
}

inline float stored_scale(const Heads& heads, Size place, const float* head, Size size) {
  return heads.scales ? heads.scales[place] = scale_for(head, size, heads.element) : 1;
}

template <class T>
inline void store_head(const float* head, Size size, float scale, T* target, Size stride) {
  constexpr Size kRun = 64;
  for (Size start = 0; start < size; start += kRun, head += kRun) {
    T run[kRun];  // side by side, so that the compiler converts whole vectors
    const Size count = smaller(kRun, size - start);
    for (Size i = 0; i < count; ++i) store(run + i, sizeof(T) == 1 ? head[i] / scale : head[i]);
    if (stride == 1) {
      std::memcpy(target + start, run, count * sizeof(T));
    } else {
#pragma GCC unroll 8
      for (Size i = 0; i < count; ++i) target[(start + i) * stride] = run[i];
    }
  }
}

inline void store_head(const float* head, Size size, float scale, Nibbles* target, Size stride) {
  const auto level = [&](Size i) { return smaller(nearest(head[i] / scale), 7) + 8; };
  for (Size i = 0; i < size / 2; ++i) target[i * stride].bits = level(i) | level(size / 2 + i) << 4;
}

inline void store_key(const PagedKV& kv, Size kv_head, Size slot, const float* key) {
  const Size first = first_slot(kv, slot / kv.block_size, kv_head), offset = slot % kv.block_size;
  const Size size = kv.head_size;
  const float scale = stored_scale(kv.keys, first + offset, key, size);
  with_elements(kv.keys, [&](auto* data) {
    store_head(key, size, scale, data + first * size / channels_in(data) + offset, kv.block_size);
  });
}

inline void store_value(const PagedKV& kv, Size kv_head, Size slot, const float* value) {
  const Size place = first_slot(kv, slot / kv.block_size, kv_head) + slot % kv.block_size;
  const Size size = value_size_of(kv);
  const float scale = stored_scale(kv.values, place, value, size);
  with_elements(kv.values, [&](auto* data) {
    store_head(value, size, scale, data + place * size / channels_in(data), 1);
  });
}

// A key as the cache is to hold it, or a query that is to meet such keys.
inline void rope_for_cache(const float* head, const float* rotation, Size turned, const PagedKV& kv,
                           float* output) {
  turn(head, rotation, turned, kv.head_size, output);
  if (kv.keys.scales) spread_outliers(output, kv.head_size);
}

// For one KV head and the query heads that share it. `scratch` has room for a head.
inline void rope_and_store(const float* qkv, const float* rotation, Size turned, Size heads,
                           const PagedKV& kv, Size kv_head, Size slot, float* queries, float* scratch) {
  const Size size = kv.head_size, group = heads / kv.kv_heads;
  rope_for_cache(qkv + (heads + kv_head) * size, rotation, turned, kv, scratch);
  store_key(kv, kv_head, slot, scratch);
  store_value(kv, kv_head, slot, qkv + (heads + kv.kv_heads + kv_head) * size);
  for (Size head = kv_head * group; head < (kv_head + 1) * group; ++head)
    rope_for_cache(qkv + head * size, rotation, turned, kv, queries + head * size);
}

}  // namespace
}  // namespace saltgate
