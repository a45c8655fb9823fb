// Attention's products on AMX tiles. Sixteen words of sixteen packed columns are one tile.
#pragma once

#include "amx_block.h"
#include "dots.h"

namespace saltgate {
namespace {

static_assert(kDotRows == kBlockRows && kPackedColumns == kAmxWords && kPackedWords == kAmxWords);

// The tiles round a sum unlike the vectors, which read columns in place. Integer sums are the same on both.
template <>
constexpr bool kNeedsPacking<BFloat16Dot> = true;

// It takes whole steps of words, and writes the sums of whole blocks of columns.
template <Operands Kind>
void multiply_on_tiles(const DotProduct product, const PackedColumns columns) {
  const AmxBlock block(product.row_count);
  for (Size column = product.columns.start; column < product.columns.stop; column += kBlockColumns) {
    const Word *left = columns.from(column).first, *right = columns.from(column + kAmxWords).first;
    block.zero();
    for (Size word = product.words.start; word < product.words.stop; word += kAmxWords) {
      const Size at = word * kPackedColumns;
      block.add<Kind, Reuse::rows>(product.rows + word, product.row_stride * sizeof(Word), left + at,
                                   right + at, kAmxBytes);
    }
    block.store(static_cast<Word*>(product.sums) + column, product.sum_stride * sizeof(Word));
  }
}

template <bool IsSigned>
void multiply(IntegerDot<IsSigned>, const DotProduct& product, const PackedColumns& columns) {
  multiply_on_tiles<IsSigned ? Operands::signed_by_unsigned_bytes : Operands::unsigned_by_signed_bytes>(
      product, columns);
}

inline void multiply(BFloat16Dot, const DotProduct& product, const PackedColumns& columns) {
  multiply_on_tiles<Operands::bfloat16>(product, columns);
}

}  // namespace
}  // namespace saltgate
