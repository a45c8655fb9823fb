// The operations with a running state. A task takes one part of one sequence's state through all its tokens.
#include <algorithm>

#include "kernels.h"
#include "tasks.h"

namespace saltgate {
namespace {

// Tasks take whole vectors and whole strips, so that no result depends on where they are cut.
constexpr Size kFewestChannels = 64, kMostChannels = 512;

StateChunk chunk_of(const StateBatch& batch, Size sequence, float* states, Size slot_size) {
  const Size start = batch.query_starts[sequence];
  return {batch.query_starts[sequence + 1] - start, batch.sources[sequence], batch.targets + start, states,
          slot_size};
}

}  // namespace

void Kernels::convolve(const float* input, const float* taps, Size tap_count, Size channels, float* history,
                       const StateBatch& batch, float* output) {
  const Size share = share_of(pool_, batch.sequences * channels, kFewestChannels, kMostChannels);
  const Size spans = parts(channels, share), kept = tap_count - 1;
  reserve_scratch(kept * share);
  pool_.run(batch.sequences * spans, [&](Size task, int thread) {
    const Size sequence = task / spans, first = task % spans * share;
    const Size at = batch.query_starts[sequence] * channels + first;
    const Convolution span = {
        input + at, taps + first, output + at, tap_count, std::min(share, channels - first), channels};
    set_.convolve(span, chunk_of(batch, sequence, history + first, kept * channels), scratch_[thread].data());
  });
}

void Kernels::delta_rule(const float* qkv, const float* rates, const float* decays, const DeltaStates& states,
                         const StateBatch& batch, float* output) {
  const Size heads = states.heads, key_size = states.key_size, value_size = states.value_size;
  const Size keys = states.key_heads * key_size, width = 2 * keys + heads * value_size;
  const Size state_size = key_size * value_size;
  reserve_scratch((key_size + 1) * kStripWidth + value_size + kDeltaFactors * batch.tokens);
  const Size share = share_of(pool_, batch.sequences * heads * value_size, kStripWidth, value_size);
  const Size spans = parts(value_size, share);
  pool_.run(batch.sequences * heads * spans, [&](Size task, int thread) {
    const Size sequence = task / spans / heads, index = task / spans % heads, first = task % spans * share;
    const Size token = batch.query_starts[sequence];
    DeltaHead head;
    head.queries = qkv + token * width + index / (heads / states.key_heads) * key_size;
    head.keys = head.queries + keys;
    head.values = qkv + token * width + 2 * keys + index * value_size + first;
    head.writing = rates + token * 2 * heads + index;
    head.forgetting = head.writing + heads;
    head.output = output + (token * heads + index) * value_size + first;
    head.input_stride = width, head.rate_stride = 2 * heads, head.output_stride = heads * value_size;
    head.key_size = key_size, head.value_size = value_size,
    head.columns = std::min(share, value_size - first);
    head.decay = decays[index], head.decay_bias = decays[heads + index];
    float* state = states.data + index * state_size + first;
    set_.delta_rule(head, chunk_of(batch, sequence, state, heads * state_size), scratch_[thread].data());
  });
}

}  // namespace saltgate
