#include "operands.h"

#include <algorithm>

#include "tasks.h"

namespace saltgate {

Size outputs_of(const Weights& weights) {
  return std::visit([](const auto& own) { return own.outputs; }, weights);
}

Size depth_of(const Weights& weights) {
  return std::visit([](const auto& own) { return own.depth; }, weights);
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
    // With an odd number of lines, a tile's rows fall into different sets of the L1 cache.
    row_bytes_ = (parts(depth_ * set_.float_bytes, kCacheLine) | 1) * kCacheLine;
  }
  grow(lines_, parts(rows * row_bytes_, kCacheLine));
  grow(scales_, rows);
  grow(groups_, rows * groups_in_row_);
}

void PackedRows::put(const Weights& weights, float* values, Size row) {
  std::int8_t* target = start_of(row);
  if (std::holds_alternative<Int8Weights>(weights)) {
    scales_[row] = set_.quantize_row(values, depth_, target);
  } else if (const auto* int4 = std::get_if<Int4Weights>(&weights)) {
    set_.quantize_groups(values, depth_, int4->group, target, &groups_[row * groups_in_row_]);
  } else {
    set_.pack_floats(values, depth_, target);
    std::fill(target + depth_ * set_.float_bytes, target + row_bytes_, 0);
  }
}

void PackedRows::copy(Size from, Size to) {
  std::copy_n(start_of(from), row_bytes_, start_of(to));
  std::copy_n(groups_.data() + from * groups_in_row_, groups_in_row_, groups_.data() + to * groups_in_row_);
  scales_[to] = scales_[from];
}

void PackedRows::multiply(const Weights& weights, Size row, Size count, Size column, Size width,
                          float* output) const {
  const Size outputs = outputs_of(weights), stop = std::min(column + width, outputs);
  const std::int8_t* rows = start_of(row);
  output += row * outputs;
  if (const auto* int8 = std::get_if<Int8Weights>(&weights)) {
    const float* biases = int8->biases ? int8->biases + column : nullptr;
    return set_.multiply_panels({rows, &scales_[row], count, depth_, int8->panels + column * depth_,
                                 int8->scales + column, int8->sums + column, biases, output + column, outputs,
                                 stop - column});
  }
  for (; column < stop; column += kPanelWidth) {
    if (const auto* int4 = std::get_if<Int4Weights>(&weights)) {
      const Size first_group = column / kPanelWidth * groups_in_row_;
      set_.multiply_int4_panel({rows, &groups_[row * groups_in_row_], count, depth_, int4->group,
                                int4->panels + column * depth_ / 2,
                                int4->grids ? int4->grids + first_group : nullptr,
                                int4->exponents ? int4->exponents + first_group : nullptr, output + column,
                                outputs, std::min(kPanelWidth, stop - column)});
      continue;
    }
    // Each group is a product of its own, which adds to the results of those before it.
    const auto& floats = std::get<FloatWeights>(weights);
    const float* scales = floats.scales ? floats.scales + column * parts(depth_, floats.group) : nullptr;
    for (Size k = 0; k < depth_; k += floats.group) {
      const char* panel = floats.panels + (column * depth_ + k * kPanelWidth) * (scales ? 1 : 2);
      set_.multiply_float_panel({rows + k * set_.float_bytes, count, row_bytes_,
                                 std::min(floats.group, depth_ - k), panel, scales, k > 0, output + column,
                                 outputs, std::min(kPanelWidth, stop - column)});
      if (scales) scales += kPanelWidth;
    }
  }
}

}  // namespace saltgate
