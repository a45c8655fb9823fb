// The fused operations over whole batches: one instruction set's building blocks, spread over threads.
#pragma once

#include <string>
#include <vector>

#include "instruction_set.h"
#include "thread_pool.h"

namespace saltgate {

// All weights are [panel][words of an output][kPanelWidth][4 bytes].
struct Int8Weights {
  const std::int8_t* panels;
  const float* scales;
  const std::int32_t* sums;  // of each output's values
  Size outputs, depth;       // depth is a multiple of kRotationWidth
};

struct Int4Weights {
  const std::uint8_t* panels;
  const PanelGrid* grids;  // [panel][depth / group]
  Size outputs, depth, group;
};

struct FloatWeights {
  const char* panels;
  const float* scales;  // with them the weights are fp8, and without them bfloat16
  Size outputs, depth;
};

// What a quantized product multiplies. Each row is normalized or gated, rotated and rounded while it is in
// the L1 cache.
struct Rows {
  enum Preparation { none, norm, gate } preparation;
  float* data;  // for `norm` the residual, and for `gate` twice as wide
  Size count, width;
  const float *update = nullptr, *norm_weight = nullptr;
  float epsilon = 0;
  Activation activation = Activation::silu;
};

// As in engine/kernels/layout.py.
struct Batch {
  const std::int32_t *positions, *slots, *query_starts, *block_tables;
  Size tokens, sequences, table_width;
};

// The instruction sets that this processor can run, fastest first.
std::vector<std::string> instruction_sets();

class Kernels {
 public:
  Kernels(const std::string& instruction_set, int threads);

  void add_rms_norm(float* residual, const float* update, const float* weight, float epsilon, Size rows,
                    Size width, float* output);
  void add_bias(float* x, const float* bias, Size rows, Size width);
  void norm_heads(float* x, const float* weights, float epsilon, Size rows, Size width, Size heads,
                  Size head_size);
  // The rows of `gates`, and those of `values`, are `stride` apart.
  void gate(const float* gates, const float* values, Activation activation, Size rows, Size width,
            Size stride, float* output);
  void int8_product(const Int8Weights& weights, const Rows& input, float* output);
  void int4_product(const Int4Weights& weights, const Rows& input, float* output);
  void float_product(const FloatWeights& weights, const float* input, Size rows, float* output);
  void rope_and_store(const float* qkv, const float* rotations, Size turned, Size heads, const PagedKV& kv,
                      const Batch& batch, float* queries);
  // A `window` of 0 is none.
  void attention(const float* queries, Size heads, const PagedKV& kv, const Batch& batch, float scale,
                 Size window, float* output);
  void draw(const float* logits, Size rows, Size stride, Size size, const Draw* draws, std::int32_t* tokens);

 private:
  struct TilePlace {
    Size sequence, first_row, row_count;
  };

  template <class Body>
  void for_each_row(Size rows, const Body& body);
  // Calls `body(row, row count, column, column count)`.
  template <class Body>
  void for_each_panel(Size rows, Size row_bytes, Size outputs, const Body& body);
  void reserve_scratch(Size floats);
  // Writes it to `scratch`, padded to `depth`.
  void prepare_row(const Rows& rows, Size row, Size depth, float* scratch) const;

  const InstructionSet& set_;
  ThreadPool pool_;
  // Kept between calls, so that a step allocates nothing here.
  std::vector<std::vector<float>> scratch_;  // one for each thread
  std::vector<std::int8_t> quantized_;
  std::vector<float> row_scales_;
  std::vector<RowGroup> row_groups_;
  std::vector<TilePlace> tiles_;
};

}  // namespace saltgate
