// Routing, and the grouped product of experts. A pair is a token with one of its chosen experts.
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

// By insertion, so that whatever the logits are, the experts exist and differ.
void choose(const float* logits, Size count, Size chosen, std::int32_t* experts) {
  for (Size expert = 0; expert < count; ++expert) {
    Size rank = std::min(expert, chosen);
    for (; rank > 0 && logits[expert] > logits[experts[rank - 1]]; --rank) {
      if (rank < chosen) experts[rank] = experts[rank - 1];
    }
    if (rank < chosen) experts[rank] = expert;
  }
}

}  // namespace

void Kernels::route(const float* logits, Size count, bool renormalize, const Routing& routing) {
  const Size chosen = routing.chosen;
  for_each_row(pool_, routing.tokens, [&](Size token, int) {
    const float* own = logits + token * count;
    std::int32_t* experts = routing.experts + token * chosen;
    choose(own, count, chosen, experts);
    const auto odds = [&](Size expert) { return std::exp(own[expert] - own[experts[0]]); };
    float total = 0;
    for (Size i = 0; i < (renormalize ? chosen : count); ++i) total += odds(renormalize ? experts[i] : i);
    for (Size rank = 0; rank < chosen; ++rank)
      routing.weights[token * chosen + rank] = odds(experts[rank]) / total;
  });
}

void Kernels::mix(const Experts* experts, const float* input, const Routing& routing, float* output) {
  const Size width = outputs_of(experts->downs[0]), chosen = routing.chosen;
  for (Size slices = parts(routing.tokens, kTokensAtOnce), first = 0; slices > 0; --slices) {
    const Size tokens = (routing.tokens - first) / slices;
    const Routing slice = {routing.experts + first * chosen, routing.weights + first * chosen, tokens,
                           chosen};
    mix_slice(*experts, input + first * width, slice, output + first * width);
    first += tokens;
  }
}

void Kernels::mix_slice(const Experts& experts, const float* input, const Routing& routing, float* output) {
  const Weights &gate_up = experts.gate_ups[0], &down = experts.downs[0];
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
  const Rows gated = {Rows::gate, results, pairs, inner};
  for_each_row(pool_, pairs, [&](Size row, int thread) {
    packed_.put(down, prepared_row(gated, row, packed_.depth(), thread), row);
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

void Kernels::multiply_groups(const std::vector<Weights>& matrices, float* output) {
  runs_.clear();
  for (std::size_t expert = 0; expert < matrices.size(); ++expert) {
    const Size start = group_starts_[expert], stop = group_starts_[expert + 1];
    if (start == stop) continue;
    const Size run = rows_in_a_run(set_.tiling, stop - start, packed_.row_bytes());
    for (Size row = start; row < stop; row += run)
      runs_.push_back({&matrices[expert], row, std::min(run, stop - row)});
  }
  const Size panels = parts(outputs_of(matrices[0]), kPanelWidth);
  for_each_run_and_panel(pool_, runs_.size(), panels, [&](Size index, Size panel) {
    const ExpertRun& run = runs_[index];
    packed_.multiply(*run.weights, run.first_row, run.row_count, panel * kPanelWidth, kPanelWidth, output);
  });
}

}  // namespace saltgate
