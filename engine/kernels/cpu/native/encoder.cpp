// The operations of encoders and vision towers, whose steps have many rows and no cache.
#include <algorithm>

#include "kernels.h"
#include "tasks.h"

namespace saltgate {
namespace {

// A run of rows reads both of an MLP's matrices, and its inner rows should stay in the L2 cache meanwhile.
constexpr Size kShortestRun = 24, kLongestRun = 96;
constexpr Size kTileRows = 6;  // a multiple of those in every instruction set's tile for many rows

}  // namespace

void Kernels::add_layer_norm(float* residual, const float* update, const LayerNorm& norm, Size rows,
                             Size width, float* output) {
  for_each_row(pool_, rows, [&](Size row, int) {
    const Size at = row * width;
    set_.add_layer_norm(residual + at, update ? update + at : nullptr, norm, width, output + at);
  });
}

void Kernels::activate(const float* x, Activation activation, Size rows, Size width, float* output) {
  for_each_row(pool_, rows, [&](Size row, int) {
    set_.activate(x + row * width, activation, width, output + row * width);
  });
}

void Kernels::rope_heads(float* x, const float* rotations, Size turned, Size rows, Size width, Size heads,
                         Size head_size) {
  for_each_row(pool_, rows, [&](Size row, int) {
    set_.rope_heads(x + row * width, rotations + row * turned, turned, heads, head_size);
  });
}

void Kernels::mlp(const Weights& up, Activation activation, const Weights& down, const Rows& input,
                  float* output) {
  const Size inner = outputs_of(up), rows = input.count;
  const auto activated = [&](float* data, Size count) {
    return Rows{Rows::activate, data, count, inner, nullptr, nullptr, 0, activation};
  };
  if (rows < kShortestRun * pool_.size()) {  // so the threads share out the panels instead
    grow(inner_rows_, rows * inner);
    product(up, input, inner_rows_.data());
    return product(down, activated(inner_rows_.data(), rows), output);
  }

  const Size runs = parts(parts(rows, kLongestRun), pool_.size()) * pool_.size();
  const Size run = parts(parts(rows, runs), kTileRows) * kTileRows;
  const Size deepest = std::max(depth_of(up), depth_of(down));
  reserve_scratch(deepest + run * inner);
  for (PackedRows& packed : own_packed_) {
    for (const Weights* weights : {&up, &down}) packed.reserve(*weights, run);
  }
  pool_.run(parts(rows, run), [&](Size task, int thread) {
    const Size first = task * run, count = std::min(run, rows - first);
    PackedRows& packed = own_packed_[thread];
    const auto multiply = [&](const Weights& weights, const Rows& source, Size start, float* target) {
      packed.reserve(weights, count);
      for (Size row = 0; row < count; ++row) {
        packed.put(weights, prepared_row(source, start + row, packed.depth(), thread), row);
      }
      packed.multiply(weights, 0, count, 0, outputs_of(weights), target);
    };
    float* inner_rows = scratch_[thread].data() + deepest;
    multiply(up, input, first, inner_rows);
    multiply(down, activated(inner_rows, count), 0, output + first * outputs_of(down));
  });
}

void Kernels::packed_attention(const float* qkv, const PackedBatch& batch, const HeadShape& shape,
                               float scale, bool is_causal, float* output) {
  const Size heads = shape.heads, size = shape.size, stride = (heads + 2 * shape.kv_heads) * size;
  tiles_.clear();
  for (Size sequence = 0; sequence < batch.sequences; ++sequence) {
    const Size length = batch.starts[sequence + 1] - batch.starts[sequence];
    for (Size first = 0; first < length; first += kChunkQueries) {
      tiles_.push_back({sequence, first, std::min(kChunkQueries, length - first)});
    }
  }
  reserve_scratch(floats_for_a_chunk(size));
  pool_.run(tiles_.size() * heads, [&](Size task, int thread) {
    const TilePlace& place = tiles_[task / heads];
    const Size head = task % heads, start = batch.starts[place.sequence];
    const float* first = qkv + start * stride;
    PackedChunk chunk;
    chunk.queries = first + head * size;
    chunk.keys = first + (heads + head / (heads / shape.kv_heads)) * size;
    chunk.values = chunk.keys + shape.kv_heads * size;
    chunk.output = output + (start * heads + head) * size;
    chunk.stride = stride, chunk.output_stride = heads * size, chunk.head_size = size;
    chunk.length = batch.starts[place.sequence + 1] - start;
    chunk.first_query = place.first_row, chunk.query_count = place.row_count;
    chunk.scale = scale, chunk.is_causal = is_causal;
    set_.attend_packed(chunk, scratch_[thread].data());
  });
}

}  // namespace saltgate
