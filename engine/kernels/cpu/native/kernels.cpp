#include "kernels.h"

#include <algorithm>
#include <stdexcept>

#include "processor.h"
#include "tasks.h"

namespace saltgate {
namespace {

InstructionSet find_set(const std::string& wanted) {
  for (const auto& [name, entries] : supported_sets()) {
    if (name == wanted) return entries();
  }
  throw std::invalid_argument("this processor cannot run " + wanted);
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const NamedSet& set : supported_sets()) names.push_back(set.name);
  return names;
}

Kernels::Kernels(const std::string& instruction_set, int threads, const std::vector<NodeThreads>& nodes)
    : set_(find_set(instruction_set)),
      pool_(threads, nodes),
      scratch_(threads),
      packed_(set_),
      own_packed_(threads, packed_) {}

void Kernels::reserve_scratch(Size floats) {
  for (auto& buffer : scratch_) buffer.reserve(floats);
}

void Kernels::add_rms_norm(float* residual, const float* update, const float* weight, float epsilon,
                           Size rows, Size width, float* output) {
  for_each_row(pool_, rows, [&](Size row, int) {
    const Size at = row * width;
    set_.add_rms_norm(residual + at, update ? update + at : nullptr, weight, epsilon, width, output + at);
  });
}

void Kernels::add_bias(float* x, const float* bias, Size rows, Size width) {
  for_each_row(pool_, rows, [&](Size row, int) {
    for (Size i = 0; i < width; ++i) x[row * width + i] += bias[i];
  });
}

void Kernels::add_and_scale(float* residual, const float* update, float factor, Size rows, Size width) {
  for_each_row(pool_, rows, [=](Size row, int) {
    for (Size i = row * width; i < (row + 1) * width; ++i) residual[i] = (residual[i] + update[i]) * factor;
  });
}

void Kernels::scale_rows(float* x, const float* factors, const std::int32_t* indices, Size rows, Size width) {
  for_each_row(pool_, rows, [=](Size row, int) {
    const float factor = factors[indices[row]];
    for (Size i = row * width; i < (row + 1) * width; ++i) x[i] *= factor;
  });
}

void Kernels::copy_columns(const float* x, Size stride, Size rows, Size width, float* output,
                           Size output_stride) {
  for_each_row(pool_, rows,
               [=](Size row, int) { std::copy_n(x + row * stride, width, output + row * output_stride); });
}

void Kernels::norm_heads(float* x, const float* weights, float epsilon, Size rows, Size width, Size heads,
                         Size head_size) {
  for_each_row(pool_, rows, [&](Size row, int) {
    for (Size at = 0; at < heads * head_size; at += head_size) {
      float* head = x + row * width + at;
      set_.add_rms_norm(head, nullptr, weights + at, epsilon, head_size, head);
    }
  });
}

void Kernels::gate(const float* gates, const float* values, Activation activation, Size rows, Size width,
                   Size stride, float* output) {
  for_each_row(pool_, rows, [&](Size row, int) {
    set_.gate(gates + row * stride, values + row * stride, activation, width, output + row * width);
  });
}

void Kernels::reserve_rows(const Weights& weights, Size rows) {
  packed_.reserve(weights, rows);
  reserve_scratch(packed_.depth());
}

float* Kernels::prepared_row(const Rows& rows, Size row, Size depth, int thread) {
  float* scratch = scratch_[thread].data();
  const Size width = rows.width, at = row * width;
  if (rows.preparation == Rows::norm) {
    const float* update = rows.update ? rows.update + at : nullptr;
    set_.add_rms_norm(rows.data + at, update, rows.norm_weight, rows.epsilon, width, scratch);
  } else if (rows.preparation == Rows::gate) {
    set_.gate(rows.data + 2 * at, rows.data + 2 * at + width, rows.activation, width, scratch);
  } else if (rows.preparation == Rows::activate) {
    set_.activate(rows.data + at, rows.activation, width, scratch);
  } else {
    std::copy_n(rows.data + at, width, scratch);
  }
  std::fill(scratch + width, scratch + depth, 0.0f);
  return scratch;
}

void Kernels::product(const Weights& weights, const Rows& input, float* output) {
  reserve_rows(weights, input.count);
  for_each_row(pool_, input.count, [&](Size row, int thread) {
    packed_.put(weights, prepared_row(input, row, packed_.depth(), thread), row);
  });
  const Size outputs = outputs_of(weights);
  const bool is_large = input.count >= kFewestRowsForTwoPanels && outputs >= 4 * kPanelWidth * pool_.size();
  const Size width = is_large ? 2 * kPanelWidth : kPanelWidth;
  for_each_panel(pool_, set_.tiling, input.count, packed_.row_bytes(), outputs, width,
                 [&](Size row, Size count, Size column) {
                   packed_.multiply(weights, row, count, column, width, output);
                 });
}

void Kernels::draw(const float* logits, Size rows, Size stride, Size size, const Draw* draws,
                   std::int32_t* tokens) {
  reserve_scratch(size + kDrawSpan);
  pool_.run(rows, [&](Size row, int thread) {
    tokens[row] = set_.draw(logits + row * stride, size, draws[row], scratch_[thread].data());
  });
}

}  // namespace saltgate
