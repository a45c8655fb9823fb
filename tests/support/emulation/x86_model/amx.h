// Stands in for native/amx.h: the instructions as Intel's manual defines them. It traps where they would.
#pragma once

#include "dot_instructions.h"

namespace saltgate {
namespace {

struct TileRegister {
  int rows, bytes;
  std::uint32_t words[16][16];
};

thread_local TileRegister tile_registers[8];

inline void require(bool condition) {
  if (!condition) __builtin_trap();
}

inline TileRegister& configured(int tile) {
  require(tile_registers[tile].rows > 0 && tile_registers[tile].bytes % 4 == 0);
  return tile_registers[tile];
}

inline void load_tile_config(const void* config) {
  const auto* bytes = static_cast<const std::uint8_t*>(config);
  require(bytes[0] == 1);
  for (int i = 1; i < 16; ++i) require(bytes[i] == 0);
  for (int tile = 0; tile < 16; ++tile) {
    const int width = read<std::uint16_t>(bytes + 16 + 2 * tile), rows = bytes[48 + tile];
    require(tile < 8 ? width <= 64 && rows <= 16 && !width == !rows : !width && !rows);
    if (tile < 8) tile_registers[tile] = {rows, width, {}};
  }
}

inline void release_tiles() { std::memset(tile_registers, 0, sizeof tile_registers); }

template <int Tile>
inline void zero_tile() {
  std::memset(configured(Tile).words, 0, sizeof TileRegister::words);
}

template <int Tile>
inline void load_tile(const void* source, Size stride) {
  TileRegister& tile = configured(Tile);
  for (int r = 0; r < tile.rows; ++r) {
    std::memcpy(tile.words[r], static_cast<const char*>(source) + r * stride, tile.bytes);
  }
}

template <int Tile>
inline void stream_tile(const void* source, Size stride) {
  load_tile<Tile>(source, stride);
}

template <int Tile>
inline void store_tile(void* target, Size stride) {
  const TileRegister& tile = configured(Tile);
  for (int r = 0; r < tile.rows; ++r)
    std::memcpy(static_cast<char*>(target) + r * stride, tile.words[r], tile.bytes);
}

// Calls `add(a sum, its row of A, B, its column)`.
template <int Sums, int A, int B, class Add>
inline void for_each_sum(Add add) {
  static_assert(Sums != A && Sums != B && A != B);
  TileRegister &sums = configured(Sums), &a = configured(A), &b = configured(B);
  require(sums.rows == a.rows && sums.bytes == b.bytes && a.bytes == 4 * b.rows);
  for (int r = 0; r < sums.rows; ++r) {
    for (int c = 0; c < sums.bytes / 4; ++c) add(sums.words[r][c], a.words[r], b, c);
  }
}

template <int Sums, int A, int B, class RowByte, class ColumnByte>
inline void multiply_byte_tiles() {
  for_each_sum<Sums, A, B>(
      [](std::uint32_t& sum, const std::uint32_t* row, const TileRegister& b, int column) {
        for (int k = 0; k < b.rows; ++k) sum += dot_of_bytes<RowByte, ColumnByte>(row[k], b.words[k][column]);
      });
}

template <int Sums, int A, int B>
inline void multiply_signed_tiles() {
  multiply_byte_tiles<Sums, A, B, std::int8_t, std::int8_t>();
}

template <int Sums, int A, int B>
inline void multiply_unsigned_by_signed_tiles() {
  multiply_byte_tiles<Sums, A, B, std::uint8_t, std::int8_t>();
}

template <int Sums, int A, int B>
inline void multiply_signed_by_unsigned_tiles() {
  multiply_byte_tiles<Sums, A, B, std::int8_t, std::uint8_t>();
}

// The even products and the odd are summed apart, so it rounds unlike VDPBF16PS.
template <int Sums, int A, int B>
inline void multiply_bfloat16_tiles() {
  for_each_sum<Sums, A, B>(
      [](std::uint32_t& sum, const std::uint32_t* row, const TileRegister& b, int column) {
        float even = 0, odd = 0;
        for (int k = 0; k < b.rows; ++k) {
          even += half_of(row[k], 0) * half_of(b.words[k][column], 0);
          odd += half_of(row[k], 1) * half_of(b.words[k][column], 1);
        }
        write(&sum, read<float>(&sum) + (even + odd));
      });
}

}  // namespace
}  // namespace saltgate
