// The grouped product of experts. A pair is a token with one of its chosen experts.
#include <algorithm>
#include <cmath>
#include <numeric>
#include <stdexcept>

#include "kernels.h"
#include "tasks.h"

namespace saltgate {
namespace {

// This bounds the memory for the pairs, and leaves each expert rows enough to be worth reading.
constexpr Size kTokensAtOnce = 512;

// Changes a row so that gating it by SiLU gives the clamped SwiGLU.
// That uses x * sigmoid(alpha * x) = silu(alpha * x) / alpha.
void clamp_for_silu(ClampedSwiglu swiglu, float* gates, float* values, Size inner) {
  const float limit = swiglu.limit, inverse = 1 / swiglu.alpha;
  for (Size i = 0; i < inner; ++i) gates[i] = std::min(gates[i], limit) * swiglu.alpha;
  for (Size i = 0; i < inner; ++i) values[i] = (std::min(std::max(values[i], -limit), limit) + 1) * inverse;
}

// By the panels of `width` columns from `column` on, into the same rows of `output`.
void multiply(const PackedRows& rows, const ExpertMatrix& matrix, Size first, Size count, Size column,
              Size width, float* output) {
  const Size outputs = outputs_of(matrix.weights), stop = std::min(outputs, column + width);
  const Size at_once = count < kFewestRowsForTwoPanels ? kPanelWidth : width;
  for (Size at = column; at < stop; at += at_once)
    rows.multiply(matrix.weights, first, count, at, at_once, output);
  if (!matrix.biases) return;
  for (Size row = first; row < first + count; ++row) {
    for (Size i = column; i < stop; ++i) output[row * outputs + i] += matrix.biases[i];
  }
}

}  // namespace

void Kernels::add_gated(float* total, const float* x, const float* logits, Size rows, Size width) {
  for_each_row(pool_, rows, [&](Size row, int) {
    const float share = logits ? 1 / (1 + std::exp(-logits[row])) : 1;
    for (Size i = row * width; i < (row + 1) * width; ++i) total[i] += share * x[i];
  });
}

void Kernels::count_experts(const Routing& routing, Size count, std::int64_t* counters) {
  group_pairs(routing, count);
  for (Size expert = 0; expert < count; ++expert)
    counters[expert] += group_starts_[expert + 1] > group_starts_[expert];
}

void Kernels::mix(const Experts* experts, const float* input, const Routing& routing, float* output) {
  const Size width = outputs_of(experts->downs[0].weights), chosen = routing.chosen;
  for (Size slices = parts(routing.tokens, kTokensAtOnce), first = 0; slices > 0; --slices) {
    const Size tokens = (routing.tokens - first) / slices;
    const Routing slice = {routing.experts + first * chosen, routing.weights + first * chosen, tokens,
                           chosen};
    mix_slice(*experts, input + first * width, slice, output + first * width);
    first += tokens;
  }
}

void Kernels::mix_slice(const Experts& experts, const float* input, const Routing& routing, float* output) {
  const Weights &gate_up = experts.gate_ups[0].weights, &down = experts.downs[0].weights;
  const Size width = outputs_of(down), inner = outputs_of(gate_up) / 2;
  const Size chosen = routing.chosen, pairs = routing.tokens * chosen;
  group_pairs(routing, experts.downs.size());
  grow(pair_results_, pairs * std::max(2 * inner, width));
  float* results = pair_results_.data();

  reserve_rows(gate_up, pairs);
  const Rows plain = {Rows::none, const_cast<float*>(input), routing.tokens, width};
  for_each_row(pool_, routing.tokens, [&](Size token, int thread) {
    const Size* rows = &pair_rows_[token * chosen];
    packed_.put(gate_up, prepared_row(plain, token, packed_.depth(), thread), rows[0]);
    for (Size rank = 1; rank < chosen; ++rank) packed_.copy(rows[0], rows[rank]);
  });
  multiply_groups(experts.gate_ups, results);

  reserve_rows(down, pairs);
  for_each_row(pool_, pairs, [&](Size row, int thread) {
    packed_.put(
        down, gated_row(experts.activation, results + row * 2 * inner, inner, packed_.depth(), thread), row);
  });
  multiply_groups(experts.downs, results);

  // In the order of the ranks, which owes nothing to the batch.
  for_each_row(pool_, routing.tokens, [&](Size token, int) {
    float* sums = output + token * width;
    std::fill_n(sums, width, 0.0f);
    for (Size pair = token * chosen; pair < (token + 1) * chosen; ++pair) {
      const float *result = results + pair_rows_[pair] * width, weight = routing.weights[pair];
      for (Size i = 0; i < width; ++i) sums[i] += weight * result[i];
    }
  });
}

float* Kernels::gated_row(const ExpertActivation& activation, float* gate_up, Size inner, Size depth,
                          int thread) {
  Rows row = {Rows::gate, gate_up, 1, inner};
  if (const auto* swiglu = std::get_if<ClampedSwiglu>(&activation)) {
    clamp_for_silu(*swiglu, gate_up, gate_up + inner, inner);
  } else {
    row.activation = std::get<Activation>(activation);
  }
  return prepared_row(row, 0, depth, thread);
}

// A counting sort.
void Kernels::group_pairs(const Routing& routing, Size experts) {
  const Size pairs = routing.tokens * routing.chosen;
  group_starts_.assign(experts + 1, 0);
  for (Size pair = 0; pair < pairs; ++pair) {
    const Size expert = routing.experts[pair];
    if (expert < 0 || expert >= experts) throw std::out_of_range("the mixture has no such expert");
    ++group_starts_[expert];
  }
  std::partial_sum(group_starts_.begin(), group_starts_.end(), group_starts_.begin());
  grow(pair_rows_, pairs);
  for (Size pair = pairs - 1; pair >= 0; --pair) pair_rows_[pair] = --group_starts_[routing.experts[pair]];
}

void Kernels::multiply_groups(const std::vector<ExpertMatrix>& matrices, float* output) {
  runs_.clear();
  for (std::size_t expert = 0; expert < matrices.size(); ++expert) {
    const Size start = group_starts_[expert], stop = group_starts_[expert + 1];
    if (start == stop) continue;
    const Size run = rows_in_a_run(set_.tiling, stop - start, packed_.row_bytes());
    for (Size row = start; row < stop; row += run)
      runs_.push_back({&matrices[expert], row, std::min(run, stop - row)});
  }
  const bool has_long_run = std::any_of(runs_.begin(), runs_.end(), [](const ExpertRun& run) {
    return run.row_count >= kFewestRowsForTwoPanels;
  });
  const Size width = has_long_run ? 2 * kPanelWidth : kPanelWidth, outputs = outputs_of(matrices[0].weights);
  for_each_run_and_panel(pool_, runs_.size(), parts(outputs, width), [&](Size index, Size panel) {
    const ExpertRun& run = runs_[index];
    multiply(packed_, *run.matrix, run.first_row, run.row_count, panel * width, width, output);
  });
}

}  // namespace saltgate
