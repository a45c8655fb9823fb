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
#include "packed_attention.h"
#include "rowwise.h"

namespace saltgate {

const InstructionSet INSTRUCTION_SET = {add_rms_norm,
                                        add_layer_norm,
                                        activate,
                                        gate,
                                        quantize_row,
                                        sizeof(RowValue),
                                        multiply_panels,
                                        quantize_groups,
                                        multiply_int4_panel,
                                        multiply_float_panel,
                                        rope_and_store,
                                        rope_heads,
                                        attend,
                                        merge_spans,
                                        attend_packed,
                                        convolve,
                                        delta_rule,
                                        draw};

}  // namespace saltgate
