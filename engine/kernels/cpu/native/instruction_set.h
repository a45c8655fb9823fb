// The single-threaded building blocks that exist once for each instruction set.
#pragma once

#include <cstdint>

namespace saltgate {

using Size = std::int64_t;

constexpr Size kCacheLine = 64;  // bytes

constexpr Size kRotationWidth = 64;    // as in engine/formats/int8.py
constexpr Size kPanelWidth = 32;       // output channels that are packed together
constexpr Size kSpanKeys = 256;        // cached tokens that are attended to at once
constexpr Size kTaskRows = 192;        // the most (token, head) pairs that share one pass over the cache
constexpr Size kMostDotRows = 32;      // of those, that meet a span together
constexpr Size kDrawSpan = 256;        // weights that are added up in float32
constexpr Size kStripWidth = 32;       // the most columns of a running state that advance together
constexpr Size kDeltaFactors = 4;      // numbers that the delta rule works out for each token
constexpr Size kChunkQueries = 384;    // that share one pass over a packed sequence's keys
constexpr Size kMostTileQueries = 48;  // of those, that are scored together
constexpr Size kBlockKeys = 64;        // that they are scored against at once
constexpr Size kHeadPadding = 8;       // room for a whole run of channels past a head's last

static inline Size rounded_up(Size count, Size step) { return (count + step - 1) / step * step; }

enum class Element { float32, float16, bfloat16, fp8, int8, int4 };
enum class Activation { silu, gelu, gelu_erf, sigmoid };
constexpr int kActivations = 4;

struct Heads {
  void* data;
  float* scales;  // [block][kv head][block size], for the narrow elements
  Element element;
};

struct PagedKV {
  Heads keys;    // [block][kv head][head size][block size], so that one vector spans many tokens
  Heads values;  // [block][kv head][block size][value size]
  Size kv_heads, block_size, head_size;
  Size latent_size = 0;  // of the values, if they are latents
};

static inline Size value_size_of(const PagedKV& kv) { return kv.latent_size ? kv.latent_size : kv.head_size; }

// Int8 rows times the panels of some `columns`, each laid out as [depth / 4][kPanelWidth][4].
struct PanelProduct {
  const void* rows;  // as `quantize_row` wrote them
  const float* row_scales;
  Size row_count, depth;
  const std::int8_t* weights;
  const float* weight_scales;
  const std::int32_t* weight_sums;
  const float* biases;  // or null
  float* output;
  Size output_stride, columns;
};

// One group of a row that was rounded to int8.
struct RowGroup {
  float scale, sum;
};

// One group of a panel's int4 weights.
struct PanelGrid {
  std::uint16_t scales[kPanelWidth];  // float16
  std::int8_t zeros[kPanelWidth];
};

// One group of a panel's MXFP4 weights.
struct PanelExponents {
  std::uint8_t biased[kPanelWidth];
};

// Int8 rows times one panel of int4 or MXFP4 weights, laid out as [depth / 8][kPanelWidth][4 bytes].
struct Int4PanelProduct {
  const std::int8_t* rows;  // as `quantize_groups` wrote them
  const RowGroup* row_groups;
  Size row_count, depth, group;
  const std::uint8_t* weights;
  const PanelGrid* grids;           // for int4, or else null
  const PanelExponents* exponents;  // for MXFP4, or else null
  float* output;
  Size output_stride, columns;
};

// Rows times one panel of weights, laid out as [words of a channel][kPanelWidth][4 bytes].
struct FloatPanelProduct {
  const void* rows;  // as `pack_floats` wrote them, and then zeros up to a whole cache line
  Size row_count, row_bytes, depth;
  const void* weights;
  const float* scales;  // with them the weights are fp8, and without them bfloat16
  bool adds_to_output;  // only with scales
  float* output;
  Size output_stride, columns;
};

// A token with one of its heads.
struct AttentionRow {
  const float *query, *latent_query;
  float* output;
  Size oldest, visible;  // it sees the cached tokens from the first on, and none from the second on
  float sink;            // the score of a further key, whose value is zero; minus infinity for none
};

// Rows of one sequence that attend through the same KV head, in the order of their tokens, to some spans.
struct AttentionTask {
  const AttentionRow* rows;
  Size row_count, kv_head;
  const std::int32_t* blocks;
  float scale;
  Size first_span, stop_span;
  float* partials;  // [span][row], to be merged later; null if these are all the spans that the rows see
};

static inline Size padded_head(Size head_size) { return rounded_up(head_size, 64); }

// AMX writes the sums of 32 channels at once.
static inline Size floats_for_a_partial(Size head_size) { return 16 + rounded_up(head_size, 32); }

// Of scratch, which must start on a cache line.
static inline Size floats_for_attention(const PagedKV& kv) {
  const Size query = padded_head(kv.head_size) + padded_head(kv.latent_size);
  const Size value = padded_head(value_size_of(kv)), partial = floats_for_a_partial(value_size_of(kv));
  return kSpanKeys * (query + value + 2) + kMostDotRows * (3 * kSpanKeys + partial) +
         kTaskRows * (query + partial);
}

// Up to kChunkQueries of one head's queries in a packed sequence. The pointers are to its first token.
struct PackedChunk {
  const float *queries, *keys, *values;
  float* output;
  Size stride, output_stride, head_size;
  Size length, first_query, query_count;
  float scale;
  bool is_causal;
};

// Of scratch: for a query, itself, its sums, its peak and its total.
static inline Size floats_for_a_query(Size head_size) { return 2 * head_size + kHeadPadding + 2; }

static inline Size floats_for_a_chunk(Size head_size) {
  return kBlockKeys * (kMostTileQueries + 2 * head_size) + kChunkQueries * floats_for_a_query(head_size);
}

struct LayerNorm {
  const float *weight, *bias;
  float epsilon;
};

// One sequence's tokens in a step, and the slots of one part of its running state. A slot of -1 is none.
struct StateChunk {
  Size tokens, source;
  const std::int32_t* targets;
  float* states;  // that part of the first slot
  Size slot_size;
};

static inline float* slot_of(const StateChunk& chunk, Size slot) {
  return chunk.states + slot * chunk.slot_size;
}

// Some channels of a chunk. The rows of these, and of the history, are `stride` apart.
struct Convolution {
  const float *input, *taps;
  float* output;
  Size tap_count, width, stride;
};

// Some `columns` of one value head of a chunk, from its first token on.
struct DeltaHead {
  const float *queries, *keys, *values;
  const float *writing, *forgetting;
  float* output;
  Size input_stride, rate_stride, output_stride;
  Size key_size, value_size, columns;
  float decay, decay_bias;
};

// As in engine/kernels/layout.py.
struct Draw {
  double temperature, top_k, top_p, min_p, noise;
};

// How a product's rows are cut into runs, each of which meets all the weights.
struct RowTiling {
  Size tile_rows;  // a multiple of the rows in each kind of tile
  Size run_bytes;  // few enough to stay in the L2 cache while panels stream by
  Size run_rows;   // that a run may have however deep they are, since reading the weights again costs more
};

struct InstructionSet {
  RowTiling tiling;
  void (*add_rms_norm)(float* residual, const float* update, const float* weight, float epsilon, Size width,
                       float* output);
  void (*add_layer_norm)(float* residual, const float* update, const LayerNorm&, Size width, float* output);
  void (*activate)(const float* x, Activation, Size width, float* output);
  void (*gate)(const float* gates, const float* values, Activation, Size width, float* output);
  // Returns the row's scale, and leaves it rotated. `depth` is a multiple of kRotationWidth.
  float (*quantize_row)(float* row, Size depth, void* output);
  Size quantized_bytes;  // that it writes for each value
  void (*multiply_panels)(const PanelProduct&);
  void (*quantize_groups)(const float* row, Size depth, Size group, std::int8_t* values, RowGroup* groups);
  void (*multiply_int4_panel)(const Int4PanelProduct&);
  void (*pack_floats)(const float* row, Size depth, void* output);
  Size float_bytes;  // that it writes for each value
  void (*multiply_float_panel)(const FloatPanelProduct&);
  void (*rope_and_store)(const float* qkv, const float* rotation, Size turned, Size heads, const PagedKV&,
                         Size kv_head, Size slot, float* queries, float* scratch);
  void (*rope_for_cache)(const float* head, const float* rotation, Size turned, const PagedKV&,
                         float* output);
  void (*rope_heads)(float* row, const float* rotation, Size turned, Size heads, Size head_size);
  void (*store_latent)(const float* compressed, const float* rotation, const PagedKV&, Size slot,
                       float* scratch);
  void (*attend)(const PagedKV&, const AttentionTask&, float* scratch);
  void (*merge_spans)(const PagedKV&, const AttentionTask&, float* scratch);  // from all its rows' partials
  void (*attend_packed)(const PackedChunk&, float* scratch);
  void (*convolve)(const Convolution&, const StateChunk&, float* scratch);
  void (*delta_rule)(const DeltaHead&, const StateChunk&, float* scratch);
  Size (*draw)(const float* logits, Size size, const Draw&, float* scratch);
};

// Each of these may itself use its instructions. Those of the second line are from extension.cpp.
InstructionSet portable(), avx2(), avx512_vnni(), arm_dotprod();
InstructionSet avx512_bf16(), amx(), arm_i8mm();

}  // namespace saltgate
