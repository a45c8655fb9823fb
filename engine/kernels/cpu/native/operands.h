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
  const PanelExponents* exponents = nullptr;  // in place of the grids, and then the weights are MXFP4
};

struct FloatWeights {
  const char* panels;
  const float*
      scales;  // [panel][group][kPanelWidth]; with them the weights are fp8, and without them bfloat16
  Size outputs, depth;
  Size group;  // the columns that share a scale: the whole depth, or a multiple of 32
};

using Weights = std::variant<Int8Weights, Int4Weights, FloatWeights>;

Size outputs_of(const Weights& weights);
Size depth_of(const Weights& weights);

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
  // Rows start on cache lines, or each row of an AMX tile would take two loads.
  struct alignas(kCacheLine) Line {
    std::int8_t bytes[kCacheLine];
  };

  std::int8_t* start_of(Size row) { return reinterpret_cast<std::int8_t*>(lines_.data()) + row * row_bytes_; }
  const std::int8_t* start_of(Size row) const { return const_cast<PackedRows*>(this)->start_of(row); }

  const InstructionSet& set_;
  Size depth_ = 0, row_bytes_ = 0, groups_in_row_ = 0;
  std::vector<Line> lines_;
  std::vector<float> scales_;
  std::vector<RowGroup> groups_;
};

}  // namespace saltgate
