// The two sides of a product: weights in each format, and rows in the form that each of those multiplies.
#pragma once

#include <variant>
#include <vector>

#include "instruction_set.h"

namespace saltgate {

// All weights are [panel][words of an output][kPanelWidth][4 bytes].
struct Int8Weights {
  const std::int8_t* panels;
  const float* scales;
  const std::int32_t* sums;  // of each output's values
  Size outputs, depth;       // depth is a multiple of kRotationWidth
  const float* biases = nullptr;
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

using Weights = std::variant<Int8Weights, Int4Weights, FloatWeights>;

Size outputs_of(const Weights& weights);
Size depth_of(const Weights& weights);

// For the panel that starts at `column`. `output` is where the first row's first column goes.
FloatPanelProduct panel_product(const FloatWeights& weights, const float* rows, Size count, Size column,
                                float* output);

// After `reserve`, it serves all weights of the same format and depth. Threads may work on different rows.
class PackedRows {
 public:
  explicit PackedRows(const InstructionSet& set) : set_(set) {}

  Size depth() const { return depth_; }
  Size row_bytes() const { return row_bytes_; }

  void reserve(const Weights& weights, Size rows);
  // From `depth()` values, which it may overwrite.
  void put(const Weights& weights, float* values, Size row);
  void copy(Size from, Size to);
  // By the panels of `width` columns from `column` on, into the same rows of `output`.
  void multiply(const Weights& weights, Size row, Size count, Size column, Size width, float* output) const;

 private:
  const InstructionSet& set_;
  Size depth_ = 0, row_bytes_ = 0, groups_in_row_ = 0;
  std::vector<std::int8_t> bytes_;
  std::vector<float> scales_;
  std::vector<RowGroup> groups_;
};

}  // namespace saltgate
