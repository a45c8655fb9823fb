// The single-threaded building blocks that exist once for each instruction set.
#pragma once

#include <cstdint>

namespace saltgate {

using Size = std::int64_t;

constexpr Size kRotationWidth = 64;  // as in engine/kernels/int8.py
constexpr Size kPanelWidth = 32;     // output channels that are packed together
constexpr Size kAttentionRows = 6;   // (token, head) pairs that share one pass over the cache
constexpr Size kScorePadding = 64;   // room for a whole run of vectors past a row's last score

enum class Element { float32, float16, bfloat16 };

struct PagedKV {
  void* keys;    // [block][kv head][head size][block size], so that one vector spans many tokens
  void* values;  // [block][kv head][block size][head size]
  Element element;
  Size kv_heads, block_size, head_size;
};

// Int8 rows times one panel of weights, laid out as [depth / 4][kPanelWidth][4].
struct PanelProduct {
  const void* rows;  // as `quantize_row` wrote them
  const float* row_scales;
  Size row_count, depth;
  const std::int8_t* weights;
  const float* weight_scales;
  const std::int32_t* weight_sums;
  float* output;
  Size output_stride, columns;
};

// Float32 rows times one panel of bfloat16 weights, laid out as [depth / 2][kPanelWidth][2].
struct DensePanelProduct {
  const float* rows;
  Size row_count, depth;
  const void* weights;
  float* output;
  Size output_stride, columns;
};

// Rows of one sequence that attend through the same KV head.
struct AttentionTile {
  Size row_count, kv_head;
  const float* queries[kAttentionRows];
  float* outputs[kAttentionRows];
  Size visible[kAttentionRows];  // cached tokens that each row may see, ascending
  const std::int32_t* blocks;
  float scale;
  float* scores;  // scratch: kAttentionRows rows, each kScorePadding longer than the most visible
};

struct InstructionSet {
  void (*add_rms_norm)(float* residual, const float* update, const float* weight, float epsilon, Size width,
                       float* output);
  void (*silu_gate)(const float* gate_up, Size width, float* output);
  // Returns the row's scale. `depth` is a multiple of kRotationWidth.
  float (*quantize_row)(const float* row, Size depth, float* scratch, void* output);
  Size quantized_bytes;  // that it writes for each value
  void (*multiply_panel)(const PanelProduct&);
  void (*multiply_bfloat16_panel)(const DensePanelProduct&);
  void (*rope_and_store)(const float* qkv, const float* rotation, Size heads, const PagedKV&, Size slot,
                         float* queries);
  void (*attend)(const PagedKV&, const AttentionTile&);
};

extern const InstructionSet portable, avx2, avx512_vnni, arm_dotprod;

}  // namespace saltgate
