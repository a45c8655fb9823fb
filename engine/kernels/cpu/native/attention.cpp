// Divides writing to the KV cache among the threads, and attention: by sequence, KV head, rows and context.
#include <algorithm>
#include <limits>

#include "kernels.h"

namespace saltgate {
namespace {

constexpr Size kTokensToStore = 16;
constexpr Size kTasksPerThread = 4;
constexpr Size kFewestRows = 48;              // in a task, where a sequence has more
constexpr Size kRowsLikePacking = 8;          // cost as much as copying the keys and values that they meet
constexpr Size kMostPartialFloats = 1 << 24;  // past this, rows keep their whole context
constexpr float kNoSink = -std::numeric_limits<float>::infinity();

Size oldest_seen(const Batch& batch, Size token, Size window) {
  return window ? std::max<Size>(0, batch.positions[token] + 1 - window) : 0;
}

Size cost_of(const AttentionShare& share) {
  return (share.stop_span - share.first_span) * (share.row_count + kRowsLikePacking);
}

}  // namespace

void Kernels::rope_and_store(const float* qkv, const float* rotations, Size turned, Size heads,
                             const PagedKV& kv, const Batch& batch, float* queries) {
  const Size size = kv.head_size, kv_heads = kv.kv_heads;
  reserve_scratch(size);
  // A block's keys share cache lines, so a task takes a run of tokens. A lone token's heads are shared out.
  const Size run_heads = batch.tokens < kTokensToStore * pool_.size() ? 1 : kv_heads;
  const Size head_runs = kv_heads / run_heads;
  pool_.run(parts(batch.tokens, kTokensToStore) * head_runs, [&](Size task, int thread) {
    const Size start = task / head_runs * kTokensToStore, first_head = task % head_runs * run_heads;
    for (Size token = start; token < std::min(batch.tokens, start + kTokensToStore); ++token) {
      for (Size head = first_head; head < first_head + run_heads; ++head) {
        set_.rope_and_store(qkv + token * (heads + 2 * kv_heads) * size,
                            rotations + batch.rope_positions[token] * turned, turned, heads, kv, head,
                            batch.slots[token], queries + token * heads * size, scratch_[thread].data());
      }
    }
  });
}

void Kernels::rope_queries(const float* x, const float* rotations, Size turned, Size heads, const PagedKV& kv,
                           const Batch& batch, float* queries) {
  for_each_row(pool_, batch.tokens * heads, [&](Size row, int) {
    const float* rotation = rotations + batch.rope_positions[row / heads] * turned;
    set_.rope_for_cache(x + row * kv.head_size, rotation, turned, kv, queries + row * kv.head_size);
  });
}

void Kernels::store_latents(const float* compressed, const float* rotations, const PagedKV& kv,
                            const Batch& batch) {
  const Size width = kv.latent_size + kv.head_size;
  reserve_scratch(width);
  for_each_row(pool_, batch.tokens, [&](Size token, int thread) {
    const float* rotation = rotations + batch.rope_positions[token] * kv.head_size;
    set_.store_latent(compressed + token * width, rotation, kv, batch.slots[token], scratch_[thread].data());
  });
}

void Kernels::divide_attention(const Batch& batch, const HeadShape& shape, Size window) {
  const Size group = shape.heads / shape.kv_heads, wanted = kTasksPerThread * pool_.size();
  const Size even_rows = rounded_up(parts(batch.tokens * shape.heads, 4 * wanted), kFewestRows);
  const Size most_rows = std::min(even_rows, kTaskRows);
  whole_shares_.clear();
  Size total = 0;
  for (Size kv_head = 0; kv_head < shape.kv_heads; ++kv_head) {
    for (Size sequence = 0; sequence < batch.sequences; ++sequence) {
      const Size stop = batch.query_starts[sequence + 1] * group;
      for (Size row = batch.query_starts[sequence] * group; row < stop; row += most_rows) {
        const Size count = std::min(most_rows, stop - row);
        const Size first_span = oldest_seen(batch, row / group, window) / kSpanKeys;
        const Size stop_span = batch.last_visible[(row + count - 1) / group] / kSpanKeys + 1;
        whole_shares_.push_back({sequence, kv_head, row, count, first_span, stop_span});
        total += cost_of(whole_shares_.back());
      }
    }
  }

  shares_.clear();
  Size floats = 0;
  for (AttentionShare& whole : whole_shares_) {
    const Size spans = whole.stop_span - whole.first_span;
    const Size pieces = std::min(spans, parts(cost_of(whole) * wanted, total));
    const Size span_floats = whole.row_count * floats_for_a_partial(shape.size);
    if (pieces == 1 || floats + spans * span_floats > kMostPartialFloats) {
      shares_.push_back(whole);
      continue;
    }
    whole.partials = floats;
    floats += spans * span_floats;
    for (Size piece = 0; piece < pieces; ++piece) {
      AttentionShare& share = shares_.emplace_back(whole);
      share.first_span = whole.first_span + spans * piece / pieces;
      share.stop_span = whole.first_span + spans * (piece + 1) / pieces;
      share.partials += (share.first_span - whole.first_span) * span_floats;
    }
  }
  const auto is_undivided = [](const AttentionShare& whole) { return whole.partials < 0; };
  whole_shares_.erase(std::remove_if(whole_shares_.begin(), whole_shares_.end(), is_undivided),
                      whole_shares_.end());
  partials_.reserve(floats);
}

void Kernels::attention(const float* queries, const float* latent_queries, Size heads, const PagedKV& kv,
                        const Batch& batch, float scale, Size window, const float* sinks, float* output) {
  if (batch.tokens == 0) return;
  divide_attention(batch, {heads, kv.kv_heads, value_size_of(kv)}, window);
  reserve_scratch(floats_for_attention(kv));
  const Size group = heads / kv.kv_heads;
  const auto run = [&](const std::vector<AttentionShare>& shares, auto kernel) {
    pool_.run(shares.size(), [&](Size index, int thread) {
      const AttentionShare& share = shares[index];
      AttentionRow rows[kTaskRows];
      for (Size r = 0; r < share.row_count; ++r) {
        const Size row = share.first_row + r, token = row / group;
        const Size head = share.kv_head * group + row % group, at = token * heads + head;
        rows[r] = {queries + at * kv.head_size,     latent_queries + at * kv.latent_size,
                   output + at * value_size_of(kv), oldest_seen(batch, token, window),
                   batch.last_visible[token] + 1,   sinks ? sinks[head] : kNoSink};
      }
      const std::int32_t* blocks = batch.block_tables + share.sequence * batch.table_width;
      float* partials = share.partials < 0 ? nullptr : partials_.data() + share.partials;
      kernel(
          kv,
          {rows, share.row_count, share.kv_head, blocks, scale, share.first_span, share.stop_span, partials},
          scratch_[thread].data());
    });
  };
  run(shares_, set_.attend);
  if (!whole_shares_.empty()) run(whole_shares_, set_.merge_spans);
}

}  // namespace saltgate
