#include "kernels.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#include "tasks.h"

#ifdef HAS_X86_KERNELS
#include <cpuid.h>
#endif
#ifdef HAS_ARM_KERNELS
#include <sys/auxv.h>
#endif

namespace saltgate {
namespace {

constexpr Size kColdTiles = 2;
constexpr Size kFewestRowsForTwoPanels = 48;  // with fewer, the next two could not be fetched meanwhile

std::vector<std::pair<std::string, const InstructionSet*>> usable_sets() {
  std::vector<std::pair<std::string, const InstructionSet*>> sets;
#ifdef HAS_X86_KERNELS
  unsigned eax, ebx, ecx = 0, edx;
  __get_cpuid(1, &eax, &ebx, &ecx, &edx);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (ecx & bit_F16C)) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
        __builtin_cpu_supports("avx512vnni")) {
      sets.emplace_back("avx512_vnni", &avx512_vnni);
    }
    sets.emplace_back("avx2", &avx2);
  }
#endif
#ifdef HAS_ARM_KERNELS
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.emplace_back("arm_dotprod", &arm_dotprod);
#endif
  sets.emplace_back("portable", &portable);
  return sets;
}

const InstructionSet& find_set(const std::string& wanted) {
  for (const auto& [name, set] : usable_sets()) {
    if (name == wanted) return *set;
  }
  throw std::invalid_argument("this processor cannot run " + wanted);
}

}  // namespace

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& entry : usable_sets()) names.push_back(entry.first);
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
  for_each_panel(pool_, input.count, packed_.row_bytes(), outputs, width,
                 [&](Size row, Size count, Size column) {
                   packed_.multiply(weights, row, count, column, width, output);
                 });
}

void Kernels::float_product(const FloatWeights& weights, const float* input, Size rows, float* output) {
  const Size depth = weights.depth, outputs = weights.outputs;
  for_each_panel(pool_, rows, depth * sizeof *input, outputs, kPanelWidth,
                 [&](Size row, Size count, Size column) {
                   set_.multiply_float_panel(
                       panel_product(weights, input + row * depth, count, column, output + row * outputs));
                 });
}

void Kernels::rope_and_store(const float* qkv, const float* rotations, Size turned, Size heads,
                             const PagedKV& kv, const Batch& batch, float* queries) {
  const Size size = kv.head_size;
  reserve_scratch(size);
  for_each_row(pool_, batch.tokens, [&](Size token, int thread) {
    set_.rope_and_store(qkv + token * (heads + 2 * kv.kv_heads) * size,
                        rotations + batch.rope_positions[token] * turned, turned, heads, kv,
                        batch.slots[token], queries + token * heads * size, scratch_[thread].data());
  });
}

void Kernels::attention(const float* queries, Size heads, const PagedKV& kv, const Batch& batch, float scale,
                        Size window, float* output) {
  // A row is a token with one of the heads that share a KV head. Rows are numbered through the batch.
  const Size group = heads / kv.kv_heads;
  tiles_.clear();
  for (Size sequence = 0; sequence < batch.sequences; ++sequence) {
    const Size stop = batch.query_starts[sequence + 1] * group;
    for (Size row = batch.query_starts[sequence] * group; row < stop; row += kAttentionRows) {
      tiles_.push_back({sequence, row, std::min(kAttentionRows, stop - row)});
    }
  }
  const Size longest = batch.table_width * kv.block_size, reach = window ? window : longest;
  Size ahead = 0;
  for (Size token = 0; token < batch.tokens; ++token) {
    ahead = std::max<Size>(ahead, batch.last_visible[token] - batch.positions[token]);
  }
  // A tile's first window may start late in a block, and its other rows are of later tokens.
  const Size most_seen = std::min(longest, kv.block_size + reach + kAttentionRows + ahead);
  reserve_scratch(kAttentionRows * (most_seen + kScorePadding));

  const Size tile_count = tiles_.size();
  pool_.run(kv.kv_heads * tile_count, [&](Size task, int thread) {
    const TilePlace& place = tiles_[task % tile_count];
    AttentionTile tile;
    tile.row_count = place.row_count;
    tile.kv_head = task / tile_count;
    tile.blocks = batch.block_tables + place.sequence * batch.table_width;
    // The tiles of a few tokens may fall to different threads.
    const Size start = batch.query_starts[place.sequence] * group;
    tile.is_cold = place.first_row < start + kColdTiles * kAttentionRows;
    tile.scale = scale;
    tile.scores = scratch_[thread].data();
    for (Size r = 0; r < place.row_count; ++r) {
      const Size token = (place.first_row + r) / group;
      const Size head = tile.kv_head * group + (place.first_row + r) % group;
      tile.queries[r] = queries + (token * heads + head) * kv.head_size;
      tile.outputs[r] = output + (token * heads + head) * kv.head_size;
      tile.oldest[r] = std::max<Size>(0, batch.positions[token] + 1 - reach);
      tile.visible[r] = batch.last_visible[token] + 1;
    }
    set_.attend(kv, tile);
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
