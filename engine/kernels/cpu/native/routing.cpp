// From a router's logits to each token's experts and their weights. See RoutingRule in layout.py.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "kernels.h"
#include "tasks.h"

namespace saltgate {
namespace {

constexpr float kLeastTotalScore = 1e-20f;  // as in engine/kernels/layout.py

void score(const float* logits, const RoutingRule& rule, float* scores) {
  const Size count = rule.experts;
  if (rule.is_sigmoid) {
    for (Size i = 0; i < count; ++i) scores[i] = 1 / (1 + std::exp(-logits[i]));
    return;
  }
  const float peak = *std::max_element(logits, logits + count);
  for (Size i = 0; i < count; ++i) scores[i] = std::exp(logits[i] - peak);
  const float total = std::accumulate(scores, scores + count, 0.0f);
  for (Size i = 0; i < count; ++i) scores[i] /= total;
}

// The indices of the highest values. By insertion, so that whatever the values are, these exist and differ.
void choose(const float* values, Size count, Size chosen, std::int32_t* indices) {
  for (Size index = 0; index < count; ++index) {
    Size rank = std::min(index, chosen);
    for (; rank > 0 && values[index] > values[indices[rank - 1]]; --rank) {
      if (rank < chosen) indices[rank] = indices[rank - 1];
    }
    if (rank < chosen) indices[rank] = index;
  }
}

void leave_out_worse_groups(float* preferences, const RoutingRule& rule, float* merits) {
  const Size size = rule.experts / rule.groups;
  for (Size group = 0; group < rule.groups; ++group) {
    const float* own = preferences + group * size;
    std::int32_t best[2] = {};
    choose(own, size, 2, best);
    merits[group] = own[best[0]] + own[best[1]];
  }
  for (Size group = 0; group < rule.groups; ++group) {
    Size rank = 0;
    for (Size other = 0; other < rule.groups; ++other) {
      rank += other < group ? merits[other] >= merits[group] : merits[other] > merits[group];
    }
    if (rank >= rule.chosen_groups) std::fill_n(preferences + group * size, size, -INFINITY);
  }
}

}  // namespace

void Kernels::route(const float* logits, const RoutingRule& rule, const Routing& routing) {
  const Size count = rule.experts, chosen = routing.chosen;
  reserve_scratch(2 * count + rule.groups);
  for_each_row(pool_, routing.tokens, [&](Size token, int thread) {
    float *scores = scratch_[thread].data(), *preferences = scores + count;
    score(logits + token * count, rule, scores);
    for (Size i = 0; i < count; ++i)
      preferences[i] = scores[i] + (rule.corrections ? rule.corrections[i] : 0);
    if (rule.groups > 1) leave_out_worse_groups(preferences, rule, preferences + count);
    std::int32_t* experts = routing.experts + token * chosen;
    choose(preferences, count, chosen, experts);

    float total = 0;
    for (Size rank = 0; rank < chosen; ++rank) total += scores[experts[rank]];
    const float divisor = rule.renormalizes ? total + kLeastTotalScore : 1;
    for (Size rank = 0; rank < chosen; ++rank) {
      const float scale = rule.scales ? rule.scales[experts[rank]] : 1;
      routing.weights[token * chosen + rank] = scores[experts[rank]] / divisor * scale;
    }
  });
}

}  // namespace saltgate
