// A span of one head's keys and values in the cache's blocks, as the columns of a DotProduct.
//
// The processor cannot foresee where the next block lies. So reading keys fetches the same tokens' values,
// and reading values fetches the next span's keys.
#pragma once

#include "cache.h"
#include "dots.h"

namespace saltgate {
namespace {

constexpr Size kKeyStep = 64;  // products take a span's keys in whole steps

inline Range in_steps(Range tokens) {
  return {tokens.start / kKeyStep * kKeyStep, rounded_up(tokens.stop, kKeyStep)};
}

inline Range tokens_of(Size span) { return {span * kSpanKeys, (span + 1) * kSpanKeys}; }

// Where a span's tokens are in the cache. Those that nobody sees may have no block, or hold anything, so they
// get the slot of the nearest one that is seen. The softmax gives them no weight.
struct SpanSlots {
  Range seen;  // from the span's start
  Size of[kSpanKeys];

  void find(const PagedKV& kv, const AttentionTask& task, Size span, Range all_seen) {
    const Size size = kv.block_size, origin = span * kSpanKeys;
    const auto [start, stop] = all_seen.within(tokens_of(span)).from(origin);
    for (Size i = start, block = (origin + i) / size; i < stop; ++block) {
      const Size first = first_slot(kv, task.blocks[block], task.kv_head) + origin - block * size;
      for (const Size end = smaller(stop, (block + 1) * size - origin); i < end; ++i) of[i] = first + i;
    }
    const Size first = of[start], last = of[stop - 1];
    for (Size i = 0; i < start; ++i) of[i] = first;
    for (Size i = stop; i < kSpanKeys; ++i) of[i] = last;
    seen = {start, stop};
  }
};

// For a task's first span, which no span before it has fetched.
inline void fetch_keys(const PagedKV& kv, const SpanSlots& slots) {
  const Size bytes = stored_bytes(kv.keys, kv.head_size);
  for (Size i = slots.seen.start; i < slots.seen.stop; ++i) {
    const char* key = static_cast<const char*>(kv.keys.data) + slots.of[i] * bytes;
    for (Size at = 0; at < bytes; at += 64) __builtin_prefetch(key + at);
  }
}

// W tokens at a time, which lie together if W divides a block. They are 0 where nobody sees.
template <int W>
inline void copy_scales(const Heads& heads, const SpanSlots& slots, const SpanSlots& next, float* scales) {
  const Range steps = in_steps(slots.seen);
  for (Size i = steps.start; i < steps.stop; i += W) {
    if (heads.scales) __builtin_prefetch(heads.scales + next.of[i]);
    write(scales + i, heads.scales ? load<W>(heads.scales + (slots.of[i] & -W)) : Floats<W>{} + 1.0f);
  }
  for (Size i = steps.start; i < slots.seen.start; ++i) scales[i] = 0;
  for (Size i = slots.seen.stop; i < steps.stop; ++i) scales[i] = 0;
}

// A column is a token. W divides a block, and unless it is 1 a head is whole words.
template <int W, class Dot, class T>
struct KeyColumns {
  static constexpr int kWidth = W;
  const PagedKV& kv;
  const SpanSlots& slots;

  struct Cursor {
    const T* first;
    Size width, block_size;
    const char* ahead;
    Size step;

    Vector<Word, W> at(Size word) const {
      __builtin_prefetch(ahead + word * step);
      const T* runs[kInWord<Dot>];
      int parts[kInWord<Dot>];
#pragma GCC unroll 4
      for (int place = 0; place < kInWord<Dot>; ++place) {
        Size channel = word * kInWord<Dot> + place;
        // Queries are zero past the head's end, so any finite value will do there.
        if constexpr (W == 1) channel = smaller(channel, width * channels_in(first) - 1);
        parts[place] = channels_in(first) > 1 && channel >= width;
        runs[place] = first + (channel - parts[place] * width) * block_size;
      }
      if (kInWord<Dot> == 4 && block_size == W) return column_words<W, true>(Dot{}, runs, parts);
      return column_words<W>(Dot{}, runs, parts);
    }
  };

  Cursor from(Size token) const {
    const auto* keys = static_cast<const T*>(kv.keys.data);
    const Size width = kv.head_size / channels_in(keys),
               value_bytes = stored_bytes(kv.values, value_size_of(kv));
    const Size slot = slots.of[token] & -W, inside = slot % kv.block_size;
    return {keys + (slot - inside) * width + inside, width, kv.block_size,
            static_cast<const char*>(kv.values.data) + slot * value_bytes,
            W * kInWord<Dot> * value_bytes / kv.head_size};
  }
};

// A column is a channel. W divides a value's stored width.
template <int W, class Dot, class T>
struct ValueColumns {
  static constexpr int kWidth = W;
  const PagedKV& kv;
  const SpanSlots &slots, &next_slots;

  struct Cursor {
    const T* first;
    Size width;
    int part;
    const Size *slots, *next_slots;
    const char* ahead;
    Size key_bytes;

    Vector<Word, W> at(Size word) const {
      __builtin_prefetch(ahead + next_slots[word * kInWord<Dot>] * key_bytes);
      const T* runs[kInWord<Dot>];
      int parts[kInWord<Dot>];
#pragma GCC unroll 4
      for (int place = 0; place < kInWord<Dot>; ++place) {
        runs[place] = first + slots[word * kInWord<Dot> + place] * width;
        parts[place] = part;
      }
      return column_words<W>(Dot{}, runs, parts);
    }
  };

  Cursor from(Size channel) const {
    const auto* values = static_cast<const T*>(kv.values.data);
    const Size size = value_size_of(kv), width = size / channels_in(values);
    const Size key_bytes = stored_bytes(kv.keys, kv.head_size);
    const int part = channels_in(values) > 1 && channel >= width;
    const char* ahead = static_cast<const char*>(kv.keys.data) + channel * kInWord<Dot> * key_bytes / size;
    return {values + channel - part * width, width, part, slots.of, next_slots.of, ahead, key_bytes};
  }
};

}  // namespace
}  // namespace saltgate
