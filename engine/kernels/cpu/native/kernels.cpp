#include "kernels.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

#ifdef HAS_X86_KERNELS
#include <cpuid.h>
#endif
#ifdef HAS_ARM_KERNELS
#include <sys/auxv.h>
#endif

namespace saltgate {
namespace {

constexpr Size kColdTiles = 2;
constexpr Size kRowsPerTask = 8;
constexpr Size kRowBytesPerTask = 320 * 1024;  // few enough to stay in the L2 cache while panels stream by
constexpr Size kWholeTiles = 24;               // a multiple of every instruction set's rows in a tile

Size parts(Size whole, Size part) { return (whole + part - 1) / part; }

template <class T>
void grow(std::vector<T>& buffer, Size size) {
  if (static_cast<Size>(buffer.size()) < size) buffer.resize(size);
}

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

Kernels::Kernels(const std::string& instruction_set, int threads)
    : set_(find_set(instruction_set)), pool_(threads), scratch_(threads) {}

template <class Body>
void Kernels::for_each_row(Size rows, const Body& body) {
  pool_.run(parts(rows, kRowsPerTask), [&](Size task, int thread) {
    const Size stop = std::min(rows, (task + 1) * kRowsPerTask);
    for (Size row = task * kRowsPerTask; row < stop; ++row) body(row, thread);
  });
}

template <class Body>
void Kernels::for_each_panel(Size rows, Size row_bytes, Size outputs, const Body& body) {
  if (rows == 0) return;
  // Every run of rows reads all the weights, so the runs are few and even.
  const Size runs = parts(rows, std::max(kWholeTiles, kRowBytesPerTask / row_bytes));
  const Size run = parts(parts(rows, runs), kWholeTiles) * kWholeTiles, panels = parts(outputs, kPanelWidth);
  pool_.run(parts(rows, run) * panels, [&](Size task, int) {
    const Size row = task / panels * run, column = task % panels * kPanelWidth;
    body(row, std::min(run, rows - row), column, std::min(kPanelWidth, outputs - column));
  });
}

void Kernels::reserve_scratch(Size floats) {
  for (auto& buffer : scratch_) grow(buffer, floats);
}

void Kernels::add_rms_norm(float* residual, const float* update, const float* weight, float epsilon,
                           Size rows, Size width, float* output) {
  for_each_row(rows, [&](Size row, int) {
    const Size at = row * width;
    set_.add_rms_norm(residual + at, update ? update + at : nullptr, weight, epsilon, width, output + at);
  });
}

void Kernels::add_bias(float* x, const float* bias, Size rows, Size width) {
  for_each_row(rows, [&](Size row, int) {
    for (Size i = 0; i < width; ++i) x[row * width + i] += bias[i];
  });
}

void Kernels::norm_heads(float* x, const float* weights, float epsilon, Size rows, Size width, Size heads,
                         Size head_size) {
  for_each_row(rows, [&](Size row, int) {
    for (Size at = 0; at < heads * head_size; at += head_size) {
      float* head = x + row * width + at;
      set_.add_rms_norm(head, nullptr, weights + at, epsilon, head_size, head);
    }
  });
}

void Kernels::gate(const float* gates, const float* values, Activation activation, Size rows, Size width,
                   Size stride, float* output) {
  for_each_row(rows, [&](Size row, int) {
    set_.gate(gates + row * stride, values + row * stride, activation, width, output + row * width);
  });
}

void Kernels::prepare_row(const Rows& rows, Size row, Size depth, float* scratch) const {
  const Size width = rows.width, at = row * width;
  if (rows.preparation == Rows::norm) {
    const float* update = rows.update ? rows.update + at : nullptr;
    set_.add_rms_norm(rows.data + at, update, rows.norm_weight, rows.epsilon, width, scratch);
  } else if (rows.preparation == Rows::gate) {
    set_.gate(rows.data + 2 * at, rows.data + 2 * at + width, rows.activation, width, scratch);
  } else {
    std::copy_n(rows.data + at, width, scratch);
  }
  std::fill(scratch + width, scratch + depth, 0.0f);
}

void Kernels::int8_product(const Int8Weights& weights, const Rows& input, float* output) {
  const Size rows = input.count, depth = weights.depth, outputs = weights.outputs;
  const Size row_bytes = depth * set_.quantized_bytes;
  reserve_scratch(depth);
  grow(quantized_, rows * row_bytes);
  grow(row_scales_, rows);
  for_each_row(rows, [&](Size row, int thread) {
    float* own = scratch_[thread].data();
    prepare_row(input, row, depth, own);
    row_scales_[row] = set_.quantize_row(own, depth, &quantized_[row * row_bytes]);
  });
  for_each_panel(rows, row_bytes, outputs, [&](Size row, Size row_count, Size column, Size columns) {
    set_.multiply_panel({&quantized_[row * row_bytes], &row_scales_[row], row_count, depth,
                         weights.panels + column * depth, weights.scales + column, weights.sums + column,
                         output + row * outputs + column, outputs, columns});
  });
}

void Kernels::int4_product(const Int4Weights& weights, const Rows& input, float* output) {
  const Size rows = input.count, depth = weights.depth, outputs = weights.outputs,
             groups = depth / weights.group;
  reserve_scratch(depth);
  grow(quantized_, rows * depth);
  grow(row_groups_, rows * groups);
  for_each_row(rows, [&](Size row, int thread) {
    float* own = scratch_[thread].data();
    prepare_row(input, row, depth, own);
    set_.quantize_groups(own, depth, weights.group, &quantized_[row * depth], &row_groups_[row * groups]);
  });
  for_each_panel(rows, depth, outputs, [&](Size row, Size row_count, Size column, Size columns) {
    set_.multiply_int4_panel({&quantized_[row * depth], &row_groups_[row * groups], row_count, depth,
                              weights.group, weights.panels + column * depth / 2,
                              weights.grids + column / kPanelWidth * groups, output + row * outputs + column,
                              outputs, columns});
  });
}

void Kernels::float_product(const FloatWeights& weights, const float* input, Size rows, float* output) {
  const Size depth = weights.depth, outputs = weights.outputs,
             output_bytes = weights.scales ? depth : 2 * depth;
  for_each_panel(rows, depth * sizeof *input, outputs,
                 [&](Size row, Size row_count, Size column, Size columns) {
                   set_.multiply_float_panel({input + row * depth, row_count, depth,
                                              weights.panels + column * output_bytes,
                                              weights.scales ? weights.scales + column : nullptr,
                                              output + row * outputs + column, outputs, columns});
                 });
}

void Kernels::rope_and_store(const float* qkv, const float* rotations, Size turned, Size heads,
                             const PagedKV& kv, const Batch& batch, float* queries) {
  const Size size = kv.head_size;
  reserve_scratch(size);
  for_each_row(batch.tokens, [&](Size token, int thread) {
    set_.rope_and_store(qkv + token * (heads + 2 * kv.kv_heads) * size,
                        rotations + batch.positions[token] * turned, turned, heads, kv, batch.slots[token],
                        queries + token * heads * size, scratch_[thread].data());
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
  // A tile's first window may start late in a block, and its other rows are of later tokens.
  const Size most_seen = std::min(longest, kv.block_size + reach + kAttentionRows);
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
    tile.window = reach;
    tile.scale = scale;
    tile.scores = scratch_[thread].data();
    for (Size r = 0; r < place.row_count; ++r) {
      const Size token = (place.first_row + r) / group;
      const Size head = tile.kv_head * group + (place.first_row + r) % group;
      tile.queries[r] = queries + (token * heads + head) * kv.head_size;
      tile.outputs[r] = output + (token * heads + head) * kv.head_size;
      tile.visible[r] = batch.positions[token] + 1;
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
