// The sums of up to 32 rows and 32 columns in four AMX tiles, so that each tile that is loaded serves twice.
#pragma once

#include "amx.h"
#include "simd.h"

namespace saltgate {
namespace {

constexpr Size kAmxRows = 16, kAmxBytes = 64;  // of one tile
constexpr Size kAmxWords = kAmxBytes / 4;      // of the depth that one step takes
constexpr Size kBlockRows = 2 * kAmxRows, kBlockColumns = 2 * kAmxWords;

enum class Operands { signed_bytes, unsigned_by_signed_bytes, signed_by_unsigned_bytes, bfloat16 };

// The side that the next block meets again. The other is loaded so that it does not push that out of the L1
// cache.
enum class Reuse { rows, columns };

// It configures the thread's tiles for as long as it lives. A configuration cannot be kept for longer,
// because torch runs on the same thread and loads its own.
class AmxBlock {
 public:
  // The tiles get just so many rows, so nothing past the last is read or written.
  explicit AmxBlock(Size rows) : has_lower_(rows > kAmxRows) {
    struct alignas(64) {
      std::uint8_t palette = 1, reserved[15] = {};
      std::uint16_t bytes[16] = {};
      std::uint8_t rows[16] = {};
    } config;
    const auto shape = [&](int tile, Size count) {
      config.rows[tile] = count;
      config.bytes[tile] = count ? kAmxBytes : 0;
    };
    const Size upper = smaller(rows, kAmxRows), lower = rows - upper;
    shape(kUpper, upper), shape(kUpperLeft, upper), shape(kUpperRight, upper);
    shape(kLower, lower), shape(kLowerLeft, lower), shape(kLowerRight, lower);
    shape(kLeft, kAmxWords), shape(kRight, kAmxWords);
    load_tile_config(&config);
  }
  AmxBlock(const AmxBlock&) = delete;
  ~AmxBlock() { release_tiles(); }

  void zero() const {
    zero_tile<kUpperLeft>(), zero_tile<kUpperRight>();
    if (has_lower_) zero_tile<kLowerLeft>(), zero_tile<kLowerRight>();
  }

  // Adds the products of kAmxWords words of each row with as many of each column. The `left` and the `right`
  // columns lie as [word][column], and strides are in bytes. Tiles are not renamed, so a load waits for the
  // last product that read its tile. In this order another product runs meanwhile.
  template <Operands Kind, Reuse Side>
  void add(const void* rows, Size row_stride, const void* left, const void* right, Size word_stride) const {
    load<kUpper, Side == Reuse::rows>(rows, row_stride);
    load<kLeft, Side == Reuse::columns>(left, word_stride);
    multiply<Kind, kUpperLeft, kUpper, kLeft>();
    load<kRight, Side == Reuse::columns>(right, word_stride);
    multiply<Kind, kUpperRight, kUpper, kRight>();
    if (!has_lower_) return;
    load<kLower, Side == Reuse::rows>(static_cast<const char*>(rows) + kAmxRows * row_stride, row_stride);
    multiply<Kind, kLowerLeft, kLower, kLeft>();
    multiply<Kind, kLowerRight, kLower, kRight>();
  }

  void store(void* sums, Size stride) const {
    char *upper = static_cast<char*>(sums), *lower = upper + kAmxRows * stride;
    store_tile<kUpperLeft>(upper, stride), store_tile<kUpperRight>(upper + kAmxBytes, stride);
    if (!has_lower_) return;
    store_tile<kLowerLeft>(lower, stride), store_tile<kLowerRight>(lower + kAmxBytes, stride);
  }

 private:
  enum { kUpperLeft, kUpperRight, kLowerLeft, kLowerRight, kUpper, kLower, kLeft, kRight };

  template <int Tile, bool IsReused>
  static void load(const void* source, Size stride) {
    IsReused ? load_tile<Tile>(source, stride) : stream_tile<Tile>(source, stride);
  }

  template <Operands Kind, int Sums, int A, int B>
  static void multiply() {
    if constexpr (Kind == Operands::signed_bytes) multiply_signed_tiles<Sums, A, B>();
    if constexpr (Kind == Operands::unsigned_by_signed_bytes) multiply_unsigned_by_signed_tiles<Sums, A, B>();
    if constexpr (Kind == Operands::signed_by_unsigned_bytes) multiply_signed_by_unsigned_tiles<Sums, A, B>();
    if constexpr (Kind == Operands::bfloat16) multiply_bfloat16_tiles<Sums, A, B>();
  }

  const bool has_lower_;
};

}  // namespace
}  // namespace saltgate
