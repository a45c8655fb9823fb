// Compiled once for each instruction set that adds instructions for products to BASE_SET. Only the entries
// that use them are compiled again. The rule about linkage in instruction_set.cpp holds here too.
#include "attention.h"
#include "float_product.h"
#include "instruction_set.h"

#ifdef HAS_AMX
#include "amx_products.h"
#endif
#ifdef HAS_I8MM
#include "int4_product.h"
#include "int8_product.h"
#endif

namespace saltgate {
namespace {

// A matrix instruction gains nothing with few rows. Integer sums are exact, so those may stay with the base
// set, and the results are the same.
template <auto Entry, auto Own, Size FewestRows, class Product>
void with_enough_rows(const Product& product) {
  static const auto base = BASE_SET().*Entry;
  (product.row_count < FewestRows ? base : Own)(product);
}

}  // namespace

InstructionSet INSTRUCTION_SET() {
  InstructionSet set = BASE_SET();
  set.attend = attend;
  set.merge_spans = merge_spans;
  set.pack_floats = pack_floats;
  set.float_bytes = sizeof(FloatRowValue);
#ifdef HAS_AMX
  set.tiling = {kBlockRows, 1024 * 1024, kBlockRows};  // half of the L2 cache of the Xeons that have AMX
  set.multiply_float_panel = multiply_float_panel_on_tiles;
  set.multiply_panels = with_enough_rows<&InstructionSet::multiply_panels, multiply_panels_on_tiles, 5>;
#else
  set.multiply_float_panel = multiply_float_panel;
#endif
#ifdef HAS_I8MM
  set.multiply_panels = with_enough_rows<&InstructionSet::multiply_panels, multiply_panels, 2>;
  set.multiply_int4_panel = with_enough_rows<&InstructionSet::multiply_int4_panel, multiply_int4_panel, 2>;
#endif
  return set;
}

}  // namespace saltgate
