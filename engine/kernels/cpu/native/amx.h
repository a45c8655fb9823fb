// The AMX instructions. Each of the eight tile registers holds up to 16 rows of 64 bytes.
//
// These are not the compiler's intrinsics, because GCC's do not declare the memory that they read. It then
// drops or delays the stores that fill a configuration or a tile.
#pragma once

#include "instruction_set.h"

namespace saltgate {
namespace {

inline void load_tile_config(const void* config) { asm volatile("ldtilecfg (%0)" ::"r"(config) : "memory"); }

inline void release_tiles() { asm volatile("tilerelease"); }

template <int Tile>
inline void zero_tile() {
  asm volatile("tilezero %%tmm%c0" ::"i"(Tile));
}

template <int Tile>
inline void load_tile(const void* source, Size stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(source), "r"(stride), "i"(Tile) : "memory");
}

// With a hint that the data need not stay in the L1 cache.
template <int Tile>
inline void stream_tile(const void* source, Size stride) {
  asm volatile("tileloaddt1 (%0,%1,1), %%tmm%c2" ::"r"(source), "r"(stride), "i"(Tile) : "memory");
}

template <int Tile>
inline void store_tile(void* target, Size stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(target), "r"(stride), "i"(Tile) : "memory");
}

// In these four, Sums[row][column] adds the dot product of A[row][word] and B[word][column] for each word.
template <int Sums, int A, int B>
inline void multiply_signed_tiles() {
  asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(A), "i"(B));
}

template <int Sums, int A, int B>
inline void multiply_unsigned_by_signed_tiles() {
  asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(A), "i"(B));
}

template <int Sums, int A, int B>
inline void multiply_signed_by_unsigned_tiles() {
  asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(A), "i"(B));
}

template <int Sums, int A, int B>
inline void multiply_bfloat16_tiles() {
  asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(Sums), "i"(A), "i"(B));
}

}  // namespace
}  // namespace saltgate
