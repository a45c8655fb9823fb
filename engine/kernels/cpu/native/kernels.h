// The fused operations over whole batches: one instruction set's building blocks, spread over threads.
#pragma once

#include <string>
#include <vector>

#include "instruction_set.h"
#include "thread_pool.h"

namespace saltgate {

// Weights as [panel][depth / 4][kPanelWidth][4], with a scale and the sum of its values for each output.
struct PackedWeights {
  const std::int8_t* panels;
  const float* scales;
  const std::int32_t* sums;
  Size outputs, depth;  // depth is a multiple of kRotationWidth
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
  void silu_gate(const float* gate_up, Size rows, Size width, float* output);
  void int8_product(const PackedWeights& weights, const float* input, Size rows, float* output);
  // `panels` are [panel][depth / 2][kPanelWidth][2].
  void bfloat16_product(const std::uint16_t* panels, Size outputs, Size depth, const float* input, Size rows,
                        float* output);
  void rope_and_store(const float* qkv, const float* rotations, Size heads, const PagedKV& kv,
                      const Batch& batch, float* queries);
  void attention(const float* queries, Size heads, const PagedKV& kv, const Batch& batch, float scale,
                 float* output);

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

  const InstructionSet& set_;
  ThreadPool pool_;
  // Kept between calls, so that a step allocates nothing here.
  std::vector<std::vector<float>> scratch_;  // one for each thread
  std::vector<std::int8_t> quantized_;
  std::vector<float> row_scales_;
  std::vector<TilePlace> tiles_;
};

}  // namespace saltgate
