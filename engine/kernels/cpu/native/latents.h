// Latent attention's cache. Its keys are the RoPE keys and its values the latents, which count in the scores
// too. A latent is stored once, as a value, so it is transposed to serve as a key.
#pragma once

#include <type_traits>

#include "span.h"

namespace saltgate {
namespace {

// `compressed` is the token's latent and then its RoPE key. `scratch` has room for either.
inline void store_latent(const float* compressed, const float* rotation, const PagedKV& kv, Size slot,
                         float* scratch) {
  rope_for_cache(compressed + kv.latent_size, rotation, kv.head_size, kv, scratch);
  store_key(kv, 0, slot, scratch);
  std::memcpy(scratch, compressed, kv.latent_size * sizeof *scratch);
  spread_outliers(scratch, kv.latent_size);
  store_value(kv, 0, slot, scratch);
}

// Writes a stored latent as the values that a Dot takes, which hold it exactly. `floats` is scratch.
template <class Dot, class T>
inline void put_latent(Dot dot, const T* latent, Size size, float* floats, typename Dot::Value* row) {
  if constexpr (std::is_same_v<T, typename Dot::Value>) {
    std::memcpy(row, latent, size * sizeof *row);
  } else {
    const Size width = size / channels_in(latent);
    for (int part = 0; part < channels_in(latent); ++part) {
      for_each_vector(width, [&](Size i, auto lanes) {
        write(floats + part * width + i, load<decltype(lanes)::value>(latent + i, part));
      });
    }
    for (Size i = 0; i < size; i += kLanes) put_in_row(dot, load(floats + i), 1, Floats<>{}, row + i);
  }
}

// Packs a span's latents so that a column is a token. `scratch` has room for kLanes + 1 padded latents.
template <class Dot, class T>
__attribute__((noinline)) void pack_latents(Dot dot, const T* latents, Size size, const SpanSlots& slots,
                                            float* scratch, PackedColumns packed) {
  constexpr std::uint32_t kFlipped = Dot::kColumnOffset * 0x01010101u;
  const Size width = size / channels_in(latents), padded = padded_head(size);
  const Range steps = in_steps(slots.seen);
  float* rows = scratch + padded;
  std::memset(scratch, 0, (kLanes + 1) * padded * sizeof *scratch);  // for the padding
  for (Size token = steps.start; token < steps.stop; token += kLanes) {
    for (int i = 0; i < kLanes; ++i) {
      auto* row = reinterpret_cast<typename Dot::Value*>(rows + i * packed.words);
      put_latent(dot, latents + slots.of[token + i] * width, size, scratch, row);
    }
    Word* target = packed.from(token).first;
    for (Size word = 0; word < packed.words; word += kLanes) {
      Floats<> square[kLanes];
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) square[i] = load(rows + i * packed.words + word);
      transpose(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i)
        write(target + (word + i) * kPackedColumns, (Vector<std::uint32_t>)square[i] ^ kFlipped);
    }
  }
}

}  // namespace
}  // namespace saltgate
