// Compiled once for each instruction set, with INSTRUCTION_SET as its name.
//
// Everything included here has internal linkage and uses no template of the standard library. Otherwise the
// linker could keep the AVX-512 copy of a shared function, and run it on a processor without AVX-512.
#include "instruction_set.h"

#include "attention.h"
#include "cache.h"
#include "convolution.h"
#include "delta_rule.h"
#include "draw.h"
#include "float_product.h"
#include "int4_product.h"
#include "int8_product.h"
#include "latents.h"
#include "packed_attention.h"
#include "rowwise.h"

namespace saltgate {

InstructionSet INSTRUCTION_SET() {
  InstructionSet set = {};
  set.tiling = {24, 320 * 1024, kLanes == 16 ? 256 : 24};
  set.add_rms_norm = add_rms_norm;
  set.add_layer_norm = add_layer_norm;
  set.activate = activate;
  set.gate = gate;
  set.quantize_row = quantize_row;
  set.quantized_bytes = sizeof(RowValue);
  set.multiply_panels = multiply_panels;
  set.quantize_groups = quantize_groups;
  set.multiply_int4_panel = multiply_int4_panel;
  set.pack_floats = pack_floats;
  set.float_bytes = sizeof(FloatRowValue);
  set.multiply_float_panel = multiply_float_panel;
  set.rope_and_store = rope_and_store;
  set.rope_for_cache = rope_for_cache;
  set.rope_heads = rope_heads;
  set.store_latent = store_latent;
  set.attend = attend;
  set.merge_spans = merge_spans;
  set.attend_packed = attend_packed;
  set.convolve = convolve;
  set.delta_rule = delta_rule;
  set.draw = draw;
  return set;
}

}  // namespace saltgate
