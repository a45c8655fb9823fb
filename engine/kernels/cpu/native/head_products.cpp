// A product in which each head of a row has a matrix of its own.
#include <algorithm>

#include "kernels.h"

namespace saltgate {
namespace {

constexpr Size kRowsInATask = 96;  // a multiple of the rows in each kind of tile

}  // namespace

void Kernels::head_product(const HeadMatrices* matrices, const float* input, Size rows, float* output) {
  const Weights& first = matrices->weights[0];
  const Size heads = matrices->weights.size(), outputs = outputs_of(first), depth = depth_of(first);
  const Size runs = parts(rows, kRowsInATask);
  reserve_scratch(depth + kRowsInATask * outputs);
  for (PackedRows& packed : own_packed_) packed.reserve(first, kRowsInATask);
  const Rows by_head = {Rows::none, const_cast<float*>(input), rows * heads, matrices->inputs};
  pool_.run(heads * runs, [&](Size task, int thread) {
    const Size head = task / runs, start = task % runs * kRowsInATask;
    const Size count = std::min(kRowsInATask, rows - start);
    const Weights& weights = matrices->weights[head];
    PackedRows& packed = own_packed_[thread];
    for (Size row = 0; row < count; ++row) {
      packed.put(weights, prepared_row(by_head, (start + row) * heads + head, depth, thread), row);
    }
    float* results = scratch_[thread].data() + depth;
    packed.multiply(weights, 0, count, 0, outputs, results);
    for (Size row = 0; row < count; ++row) {
      std::copy_n(results + row * outputs, outputs, output + ((start + row) * heads + head) * outputs);
    }
  });
}

}  // namespace saltgate
