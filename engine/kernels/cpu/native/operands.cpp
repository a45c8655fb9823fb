#include "operands.h"

#include <algorithm>
#include <cstring>

#include "tasks.h"

namespace saltgate {

Size outputs_of(const Weights& weights) {
  return std::visit([](const auto& own) { return own.outputs; }, weights);
}

Size depth_of(const Weights& weights) {
  return std::visit([](const auto& own) { return own.depth; }, weights);
}

FloatPanelProduct panel_product(const FloatWeights& weights, const float* rows, Size count, Size column,
                                float* output) {
  const Size output_bytes = weights.scales ? weights.depth : 2 * weights.depth;
  return {rows,
          count,
          weights.depth,
          weights.panels + column * output_bytes,
          weights.scales ? weights.scales + column : nullptr,
          output + column,
          weights.outputs,
          std::min(kPanelWidth, weights.outputs - column)};
}

void PackedRows::reserve(const Weights& weights, Size rows) {
  depth_ = depth_of(weights);
  groups_in_row_ = 0;
  if (std::holds_alternative<Int8Weights>(weights)) {
    row_bytes_ = depth_ * set_.quantized_bytes;
  } else if (const auto* int4 = std::get_if<Int4Weights>(&weights)) {
    row_bytes_ = depth_;
    groups_in_row_ = depth_ / int4->group;
  } else {
    row_bytes_ = depth_ * sizeof(float);
  }
  grow(bytes_, rows * row_bytes_);
  grow(scales_, rows);
  grow(groups_, rows * groups_in_row_);
}

void PackedRows::put(const Weights& weights, float* values, Size row) {
  std::int8_t* target = &bytes_[row * row_bytes_];
  if (std::holds_alternative<Int8Weights>(weights)) {
    scales_[row] = set_.quantize_row(values, depth_, target);
  } else if (const auto* int4 = std::get_if<Int4Weights>(&weights)) {
    set_.quantize_groups(values, depth_, int4->group, target, &groups_[row * groups_in_row_]);
  } else {
    std::memcpy(target, values, row_bytes_);
  }
}

void PackedRows::copy(Size from, Size to) {
  std::copy_n(&bytes_[from * row_bytes_], row_bytes_, &bytes_[to * row_bytes_]);
  std::copy_n(groups_.data() + from * groups_in_row_, groups_in_row_, groups_.data() + to * groups_in_row_);
  scales_[to] = scales_[from];
}

void PackedRows::multiply(const Weights& weights, Size row, Size count, Size column, Size width,
                          float* output) const {
  const Size outputs = outputs_of(weights), stop = std::min(column + width, outputs);
  const std::int8_t* rows = &bytes_[row * row_bytes_];
  output += row * outputs;
  if (const auto* int8 = std::get_if<Int8Weights>(&weights)) {
    const float* biases = int8->biases ? int8->biases + column : nullptr;
    return set_.multiply_panels({rows, &scales_[row], count, depth_, int8->panels + column * depth_,
                                 int8->scales + column, int8->sums + column, biases, output + column, outputs,
                                 stop - column});
  }
  for (; column < stop; column += kPanelWidth) {
    if (const auto* int4 = std::get_if<Int4Weights>(&weights)) {
      set_.multiply_int4_panel({rows, &groups_[row * groups_in_row_], count, depth_, int4->group,
                                int4->panels + column * depth_ / 2,
                                int4->grids + column / kPanelWidth * groups_in_row_, output + column, outputs,
                                std::min(kPanelWidth, stop - column)});
    } else {
      const auto* floats = reinterpret_cast<const float*>(rows);
      set_.multiply_float_panel(
          panel_product(std::get<FloatWeights>(weights), floats, count, column, output));
    }
  }
}

}  // namespace saltgate
