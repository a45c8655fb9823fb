// The fused operations over whole batches: one instruction set's building blocks, spread over threads.
#pragma once

#include <string>
#include <vector>

#include "instruction_set.h"
#include "operands.h"
#include "tasks.h"
#include "thread_pool.h"

namespace saltgate {

// What a product multiplies. Each row is normalized, gated or activated, rotated and rounded while it is in
// the L1 cache.
struct Rows {
  enum Preparation { none, norm, gate, activate } preparation;
  float* data;  // for `norm` the residual, and for `gate` twice as wide
  Size count, width;
  const float *update = nullptr, *norm_weight = nullptr;
  float epsilon = 0;
  Activation activation = Activation::silu;
};

struct ExpertMatrix {
  Weights weights;
  const float* biases;  // or null
};

// As in engine/kernels/activations.py.
struct ClampedSwiglu {
  float alpha, limit;
};
using ExpertActivation = std::variant<Activation, ClampedSwiglu>;

// The matrices in each list have the same format and shape.
struct Experts {
  std::vector<ExpertMatrix> gate_ups, downs;
  ExpertActivation activation;
};

// A matrix for each head, all of one format and shape.
struct HeadMatrices {
  std::vector<Weights> weights;
  Size inputs;
};

struct HeadShape {
  Size heads, kv_heads, size;
};

// Floats that start on a cache line, so that no whole vector of them lies across two.
class Scratch {
 public:
  void reserve(Size floats) { grow(lines_, parts(floats, kLineFloats)); }
  float* data() { return reinterpret_cast<float*>(lines_.data()); }

 private:
  static constexpr Size kLineFloats = 16;
  struct alignas(64) Line {
    float floats[kLineFloats];
  };
  std::vector<Line> lines_;
};

struct DeltaStates {
  float* data;  // [slot][head][key size][value size]
  Size key_heads, heads, key_size, value_size;
};

// These five are as in engine/kernels/layout.py.
struct Batch {
  const std::int32_t *positions, *rope_positions, *last_visible, *slots, *query_starts, *block_tables;
  Size tokens, sequences, table_width;
};

struct PackedBatch {
  const std::int32_t* starts;
  Size sequences;
};

struct StateBatch {
  const std::int32_t *query_starts, *sources, *targets;
  Size tokens, sequences;
};

struct RoutingRule {
  Size experts;
  bool is_sigmoid, renormalizes;
  Size groups, chosen_groups;
  const float *corrections, *scales;  // or null
};

struct Routing {
  std::int32_t* experts;
  float* weights;
  Size tokens, chosen;
};

// What an AttentionTask will work on. Rows are numbered through the batch, within one KV head.
struct AttentionShare {
  Size sequence, kv_head, first_row, row_count, first_span, stop_span;
  Size partials = -1;  // where its own start, if it has any
};

// The instruction sets that this processor can run, fastest first.
std::vector<std::string> instruction_sets();

class Kernels {
 public:
  Kernels(const std::string& instruction_set, int threads, const std::vector<NodeThreads>& nodes = {});

  auto& task_counts() { return pool_.task_counts; }

  void add_rms_norm(float* residual, const float* update, const float* weight, float epsilon, Size rows,
                    Size width, float* output);
  void add_bias(float* x, const float* bias, Size rows, Size width);
  void add_and_scale(float* residual, const float* update, float factor, Size rows, Size width);
  void scale_rows(float* x, const float* factors, const std::int32_t* indices, Size rows, Size width);
  void copy_columns(const float* x, Size stride, Size rows, Size width, float* output, Size output_stride);
  void norm_heads(float* x, const float* weights, float epsilon, Size rows, Size width, Size heads,
                  Size head_size);
  // The rows of `gates`, and those of `values`, are `stride` apart.
  void gate(const float* gates, const float* values, Activation activation, Size rows, Size width,
            Size stride, float* output);
  void product(const Weights& weights, const Rows& input, float* output);
  void draw(const float* logits, Size rows, Size stride, Size size, const Draw* draws, std::int32_t* tokens);

  // In attention.cpp. A `window` of 0 is none, and `sinks` may be null.
  void rope_and_store(const float* qkv, const float* rotations, Size turned, Size heads, const PagedKV& kv,
                      const Batch& batch, float* queries);
  void rope_queries(const float* x, const float* rotations, Size turned, Size heads, const PagedKV& kv,
                    const Batch& batch, float* queries);
  void store_latents(const float* compressed, const float* rotations, const PagedKV& kv, const Batch& batch);
  void attention(const float* queries, const float* latent_queries, Size heads, const PagedKV& kv,
                 const Batch& batch, float scale, Size window, const float* sinks, float* output);

  // In head_products.cpp. `matrices` is a pointer so that a recording keeps no copy.
  void head_product(const HeadMatrices* matrices, const float* input, Size rows, float* output);

  // In encoder.cpp.
  void add_layer_norm(float* residual, const float* update, const LayerNorm& norm, Size rows, Size width,
                      float* output);
  void activate(const float* x, Activation activation, Size rows, Size width, float* output);
  void rope_heads(float* x, const float* rotations, Size turned, Size rows, Size width, Size heads,
                  Size head_size);
  void mlp(const Weights& up, Activation activation, const Weights& down, const Rows& input, float* output);
  void packed_attention(const float* qkv, const PackedBatch& batch, const HeadShape& shape, float scale,
                        bool is_causal, float* output);

  // In routing.cpp.
  void route(const float* logits, const RoutingRule& rule, const Routing& routing);

  // In experts.cpp. `experts` is a pointer so that a recording keeps no copy.
  void add_gated(float* total, const float* x, const float* logits, Size rows, Size width);
  void count_experts(const Routing& routing, Size count, std::int64_t* counters);
  void mix(const Experts* experts, const float* input, const Routing& routing, float* output);

  // In recurrent.cpp.
  void convolve(const float* input, const float* taps, Size tap_count, Size channels, float* history,
                const StateBatch& batch, float* output);
  void delta_rule(const float* qkv, const float* rates, const float* decays, const DeltaStates& states,
                  const StateBatch& batch, float* output);

 private:
  struct TilePlace {
    Size sequence, first_row, row_count;
  };
  struct ExpertRun {
    const ExpertMatrix* matrix;
    Size first_row, row_count;
  };

  void reserve_scratch(Size floats);
  void reserve_rows(const Weights& weights, Size rows);
  // At the start of the thread's scratch, padded to `depth`.
  float* prepared_row(const Rows& rows, Size row, Size depth, int thread);

  // Into `shares_`, which are the tasks. `whole_shares_` is left with those that were divided by context.
  void divide_attention(const Batch& batch, const HeadShape& shape, Size window);

  void mix_slice(const Experts& experts, const float* input, const Routing& routing, float* output);
  // Gives each (token, rank) pair a row, so that each expert's rows lie together.
  void group_pairs(const Routing& routing, Size experts);
  void multiply_groups(const std::vector<ExpertMatrix>& matrices, float* output);
  // Like `prepared_row`, from a row of gates and values, which it may overwrite.
  float* gated_row(const ExpertActivation& activation, float* gate_up, Size inner, Size depth, int thread);

  const InstructionSet set_;
  ThreadPool pool_;
  // Kept between calls, so that a step allocates nothing here.
  std::vector<Scratch> scratch_;  // one for each thread
  PackedRows packed_;
  std::vector<PackedRows> own_packed_;  // one for each thread
  std::vector<TilePlace> tiles_;
  std::vector<AttentionShare> shares_, whole_shares_;
  Scratch partials_;
  std::vector<Size> pair_rows_, group_starts_;
  std::vector<ExpertRun> runs_;
  std::vector<float> pair_results_, inner_rows_;
};

}  // namespace saltgate
