// The small matrix products of attention.
//
// Both sides are made of words of four bytes, which hold one, two or four values. A Dot says what those
// values are, and adds the products of a row's word with each word of a vector of columns.
#pragma once

#include "dot_instructions.h"
#include "elements.h"

namespace saltgate {
namespace {

using Word = std::int32_t;

struct Range {
  Size start, stop;

  bool is_empty() const { return start >= stop; }
  Range within(Range other) const { return {larger(start, other.start), smaller(stop, other.stop)}; }
  Range from(Size origin) const { return {start - origin, stop - origin}; }
  Range over(Size divisor) const { return {start / divisor, (stop + divisor - 1) / divisor}; }
};

struct FloatDot {
  using Value = float;  // of a row
  using Sum = float;
  static constexpr int kPeak = 0;          // what an integer row's largest magnitude is scaled to
  static constexpr int kColumnOffset = 0;  // how much too high the columns are stored

  static void add(Floats<>& sums, Word row, Vector<Word> columns) {
    multiply_add<kLanes>(sums, read<float>(&row), (Floats<>)columns);
  }
};

template <class Dot>
constexpr int kInWord = sizeof(Word) / sizeof(typename Dot::Value);

// Whether a Dot's columns are packed even for few rows.
template <class Dot>
constexpr bool kNeedsPacking = false;

#ifdef HAS_BFLOAT16_DOT

struct BFloat16Dot {
  using Value = BFloat16;
  using Sum = float;
  static constexpr int kPeak = 0, kColumnOffset = 0;

  static void add(Floats<>& sums, Word row, Vector<Word> columns) {
    using Pairs = Vector<std::uint32_t>;
    sums = add_pair_products(sums, (Pairs)(row + Vector<Word>{}), (Pairs)columns);
  }
};

#else

using BFloat16Dot = FloatDot;

#endif

#if defined(__AVX512VNNI__) || defined(HAS_AMX)

// VNNI multiplies unsigned bytes by signed ones, so the columns are made unsigned if the rows are not.
template <bool IsSigned>
struct IntegerDot {
  using Value = std::int8_t;
  using Sum = std::int32_t;
  static constexpr int kPeak = IsSigned ? 127 : 255, kColumnOffset = IsSigned ? 128 : 0;

  static void add(Vector<Sum>& sums, Word row, Vector<Word> columns) {
    const Vector<Word> rows = row + Vector<Word>{};
    sums = IsSigned ? add_byte_products(sums, columns, rows) : add_byte_products(sums, rows, columns);
  }
};

#elif defined(__AVX2__)

// The product of bytes saturates, so both sides are widened to 16 bits.
template <bool IsSigned>
struct IntegerDot {
  using Value = std::int16_t;
  using Sum = std::int32_t;
  static constexpr int kPeak = IsSigned ? 127 : 255, kColumnOffset = 0;

  static void add(Vector<Sum>& sums, Word row, Vector<Word> columns) {
    Vector<Sum> total = sums, products;
    asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
        : "+x"(total), "=&x"(products)
        : "x"(row + Vector<Word>{}), "x"(columns));
    sums = total;
  }
};

#elif defined(__ARM_FEATURE_DOTPROD)

// Both sides are signed or both are not, so the columns are made unsigned if the rows are.
template <bool IsSigned>
struct IntegerDot {
  using Value = std::int8_t;
  using Sum = std::int32_t;
  static constexpr int kPeak = IsSigned ? 127 : 255, kColumnOffset = IsSigned ? 0 : 128;

  static void add(Vector<Sum>& sums, Word row, Vector<Word> columns) {
    const Vector<Word> rows = row + Vector<Word>{};
    if constexpr (IsSigned) {
      sums = (Vector<Sum>)vdotq_s32((int32x4_t)sums, (int8x16_t)columns, (int8x16_t)rows);
    } else {
      sums = (Vector<Sum>)vdotq_u32((uint32x4_t)sums, (uint8x16_t)columns, (uint8x16_t)rows);
    }
  }
};

#else

template <bool IsSigned>
using IntegerDot = FloatDot;

#endif

// The Dot for columns that are stored as `T`, and rows that may be negative or not.
template <bool IsSigned, class T>
FloatDot dot_for(const T*);
template <bool IsSigned>
BFloat16Dot dot_for(const BFloat16*);
template <bool IsSigned>
BFloat16Dot dot_for(const Float8*);
template <bool IsSigned>
IntegerDot<IsSigned> dot_for(const std::int8_t*);
template <bool IsSigned>
IntegerDot<true> dot_for(const Nibbles*);  // whose scales, which go into the rows, have signs

// These sums fill the registers.
#ifdef __aarch64__
constexpr int kVectorRows = 6, kDotVectors = 4;
#else
constexpr int kVectorRows = 6, kDotVectors = kLanes == 16 ? 4 : 2;
#endif

// The rows of a product. Packed columns lie in runs of kPackedColumns, and have whole steps of kPackedWords.
#ifdef HAS_AMX
constexpr int kDotRows = 32, kPackedColumns = 16, kPackedWords = 16;
#else
constexpr int kDotRows = kVectorRows, kPackedColumns = kLanes, kPackedWords = 1;
#endif
static_assert(kDotRows <= kMostDotRows && kTaskRows % kDotRows == 0);

// The rows of a product, and which of its columns and words they meet.
struct DotProduct {
  const Word* rows;
  Size row_count, row_stride;  // at most kDotRows
  Range columns, words;        // neither is empty, and the columns start at a whole vector
  void* sums;                  // [row][column], of the Dot's Sum, in whole vectors
  Size sum_stride;
};

// Any kind of columns has `from(column)`, whose `at(word)` gives that word of a vector of them.
struct PackedColumns {
  Word* data;  // [run][word][kPackedColumns]
  Size words;

  struct Cursor {
    Word* first;
    Vector<Word> at(Size word) const { return read<Vector<Word>>(first + word * kPackedColumns); }
  };
  Cursor from(Size column) const {
    return {data + column / kPackedColumns * words * kPackedColumns + column % kPackedColumns};
  }
};

// From columns that give `Source::kWidth` at a time.
template <class Source>
__attribute__((flatten)) void pack(const Source source, Range columns, Range words, PackedColumns packed) {
  for (Size column = columns.start; column < columns.stop; column += Source::kWidth) {
    const auto cursor = source.from(column);
    Word* target = packed.from(column).first;
    for (Size word = words.start; word < words.stop; ++word)
      write(target + word * kPackedColumns, cursor.at(word));
    for (Size word = words.stop; word % kPackedWords; ++word)
      write(target + word * kPackedColumns, Vector<Word, Source::kWidth>{});
  }
}

// Inlined among other loops, it would lose registers to them.
template <class Dot, int Rows, int Vectors, class Columns>
__attribute__((noinline, flatten)) void sum_words(const DotProduct& product, const Columns columns,
                                                  Size first) {
  typename Columns::Cursor cursors[Vectors];
#pragma GCC unroll 4
  for (int v = 0; v < Vectors; ++v) cursors[v] = columns.from(first + v * kLanes);
  const Word* rows = product.rows;
  const Size row_stride = product.row_stride, stop = product.words.stop;
  Vector<typename Dot::Sum> sums[Rows][Vectors] = {};
  Size word = product.words.start;
  do {
    asm("" : "+r"(word));  // or GCC would keep a pointer for every load, and run out of registers
    Vector<Word> parts[Vectors];
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) parts[v] = opaque(cursors[v].at(word));
#pragma GCC unroll 6
    for (int r = 0; r < Rows; ++r) {
      const Word row = read<Word>(rows + r * row_stride + word);
#pragma GCC unroll 4
      for (int v = 0; v < Vectors; ++v) Dot::add(sums[r][v], row, parts[v]);
    }
  } while (++word < stop);
  Word* target = static_cast<Word*>(product.sums) + first;
  const Size sum_stride = product.sum_stride;
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < Vectors; ++v) write(target + r * sum_stride + v * kLanes, opaque(sums[r][v]));
  }
}

template <class Dot, class Columns>
void multiply(Dot, const DotProduct& whole, const Columns& columns) {
  DotProduct product = whole;
  for (Size row = 0; row < whole.row_count; row += kVectorRows) {
    product.rows = whole.rows + row * whole.row_stride;
    product.sums = static_cast<Word*>(whole.sums) + row * whole.sum_stride;
    with_constant<kVectorRows>(whole.row_count - row, [&](auto rows) {
      constexpr int Rows = decltype(rows)::value, kRun = kDotVectors * kLanes;
      Size first = product.columns.start;
      for (; first + kRun <= product.columns.stop; first += kRun) {
        sum_words<Dot, Rows, kDotVectors>(product, columns, first);
      }
      for (; first < product.columns.stop; first += kLanes) sum_words<Dot, Rows, 1>(product, columns, first);
    });
  }
}

inline Floats<> in_values_of(FloatDot, Floats<> values) { return values; }
#ifdef HAS_BFLOAT16_DOT
inline Vector<std::uint16_t> in_values_of(BFloat16Dot, Floats<> values) { return to_bfloat16(values); }
#endif

// Writes a vector of a row's values. An integer Dot scales them by `factor`, adds `dither`, and returns
// them rounded.
template <class Dot>
inline Vector<Word> put_in_row(Dot, Floats<> values, float factor, Floats<> dither,
                               typename Dot::Value* target) {
  if constexpr (Dot::kPeak == 0) {
    write(target, in_values_of(Dot{}, values));
    return Vector<Word>{};
  } else {
    const auto shifted = (Vector<Word>)(opaque(values * factor + dither) + kRoundingShift);
    write(target, narrowed<typename Dot::Value>(shifted));
    return shifted - (Vector<Word>)(Floats<>{} + kRoundingShift);
  }
}

template <int W>
inline Vector<std::uint32_t, W> bfloat16_bits(const BFloat16* source) {
  return widen<W>(source);
}

template <int W>
inline Vector<std::uint32_t, W> bfloat16_bits(const Float8* source) {
  return (Vector<std::uint32_t, W>)load<W>(source) >> 16;
}

// The words of W columns. Their first values lie side by side at `runs[0]`, their second at `runs[1]`, and
// so on. `parts` are as for `load`.
template <int W, bool AreAdjacent = false, class Dot, class T>
inline Vector<Word, W> column_words(Dot, const T* const* runs, const int* parts) {
  using Bits = Vector<std::uint32_t, W>;
  if constexpr (kInWord<Dot> == 1) {
    return (Vector<Word, W>)load<W>(runs[0], parts[0]);
  } else if constexpr (Dot::kPeak == 0) {
    return (Vector<Word, W>)(bfloat16_bits<W>(runs[0]) | bfloat16_bits<W>(runs[1]) << 16);
  } else {
    constexpr int kBits = 32 / kInWord<Dot>;
    constexpr std::uint32_t kFlipped = Dot::kColumnOffset * 0x01010101u;
#ifdef __AVX512F__
    if constexpr (W == 16 && kBits == 8 && channels_in(static_cast<T*>(nullptr)) == 1) {
      __m512i bytes;
      if constexpr (AreAdjacent) {
        bytes = read<__m512i>(runs[0]);
      } else {
        bytes = _mm512_maskz_broadcast_i32x4(0xffff, read<__m128i>(runs[0]));
#pragma GCC unroll 3
        for (int i = 1; i < 4; ++i)
          bytes = _mm512_mask_broadcast_i32x4(bytes, 15 << 4 * i, read<__m128i>(runs[i]));
      }
      const Bits across = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
      const __m512i within = _mm512_set4_epi32(0x0f0b0703, 0x0e0a0602, 0x0d090501, 0x0c080400);
      bytes = _mm512_shuffle_epi8(_mm512_maskz_permutexvar_epi32(0xffff, (__m512i)across, bytes), within);
      return (Vector<Word, W>)((Bits)bytes ^ kFlipped);
    }
#endif
#ifdef __aarch64__
    if constexpr (W == 4 && channels_in(static_cast<T*>(nullptr)) == 1) {
      const Bits bytes = {read<std::uint32_t>(runs[0]), read<std::uint32_t>(runs[1]),
                          read<std::uint32_t>(runs[2]), read<std::uint32_t>(runs[3])};
      const uint8x16_t across = {0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15};
      return (Vector<Word, W>)((Bits)vqtbl1q_u8((uint8x16_t)bytes, across) ^ kFlipped);
    }
#endif
    Bits words = {};
#pragma GCC unroll 4
    for (int i = 0; i < kInWord<Dot>; ++i) {
      words |= ((Bits)levels<W>(runs[i], parts[i]) & ((1 << kBits) - 1)) << kBits * i;
    }
    return (Vector<Word, W>)(words ^ kFlipped);
  }
}

}  // namespace
}  // namespace saltgate
