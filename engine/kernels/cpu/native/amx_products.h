// Int8, bfloat16 and fp8 products on AMX tiles. Sixteen words of a panel are two tiles just as they lie.
#pragma once

#include "amx_block.h"
#include "float_product.h"
#include "int8_product.h"

namespace saltgate {
namespace {

static_assert(kBlockColumns == kPanelWidth);

constexpr Size kStepBytes = kAmxWords * kPanelStep;

struct AmxPanel {
  const char *rows, *weights;
  Size row_count, row_bytes, weight_bytes, steps;
};

// Asks for a panel's weights a few lines at a time. A lone block fetches just ahead of itself. Several share
// out the next panel, which keeps the memory busy while they go over this one.
class PanelPrefetcher {
 public:
  explicit PanelPrefetcher(const AmxPanel& panel) {
    const Size blocks = (panel.row_count + kBlockRows - 1) / kBlockRows;
    const Size steps = blocks * panel.steps;
    next_ = panel.weights + (blocks == 1 ? 2 * kStepBytes : panel.weight_bytes);
    lines_ = (panel.weight_bytes / kCacheLine + steps - 1) / steps;
  }

  void step() {
    for (Size line = 0; line < lines_; ++line, next_ += kCacheLine) __builtin_prefetch(next_, 0, 2);
  }

 private:
  const char* next_;
  Size lines_;
};

// `weights_for(step)` gives a step's words, and `finish(row, sums)` turns a row's sums into results. A block
// is finished between the steps of the next, so that the vector units work while the tiles do.
template <Operands Kind, class Sum, class WeightsFor, class Finish>
inline void multiply_blocks(AmxPanel panel, WeightsFor weights_for, Finish finish) {
  const Size steps = panel.steps, share = (kBlockRows + steps - 1) / steps;
  alignas(64) Sum sums[kBlockRows][kPanelWidth];
  PanelPrefetcher prefetcher(panel);
  Size summed = 0, finished = 0;
  const auto finish_up_to = [&](Size stop) {
    for (; finished < stop; ++finished) finish(finished, sums[finished % kBlockRows]);
  };
  while (summed < panel.row_count) {  // once for the whole blocks, and once for the rest
    const Size count = smaller(kBlockRows, panel.row_count - summed);
    const AmxBlock block(count);
    for (; summed + count <= panel.row_count; summed += count) {
      const char* rows = panel.rows + summed * panel.row_bytes;
      block.zero();
      for (Size step = 0; step < steps; ++step) {
        const char* weights = weights_for(step);
        block.add<Kind, Reuse::columns>(rows + step * kAmxBytes, panel.row_bytes, weights,
                                        weights + kAmxBytes, kPanelStep);
        prefetcher.step();
        finish_up_to(smaller(finished + share, summed));
      }
      block.store(sums, sizeof *sums);
    }
  }
  finish_up_to(summed);
}

// The results of a row are written a block after its sums are begun, which is time enough for this.
inline void prefetch_results(const float* output) {
  __builtin_prefetch(output, 1, 2);
  __builtin_prefetch(output + kCacheLine / sizeof *output, 1, 2);
}

void multiply_int8_on_tiles(const PanelProduct& product, Size column) {
  constexpr Operands kKind = kRowOffset ? Operands::unsigned_by_signed_bytes : Operands::signed_bytes;
  constexpr int kParts = kPanelWidth / kLanes;
  const Size depth = product.depth, stride = product.output_stride;
  const char* weights = reinterpret_cast<const char*>(product.weights) + column * depth;
  ColumnScales<kLanes> scales[kParts];
  for (int part = 0; part < kParts; ++part) scales[part] = {product, column + part * kLanes};
  multiply_blocks<kKind, std::int32_t>(
      {static_cast<const char*>(product.rows), weights, product.row_count, depth, depth * kPanelWidth,
       depth / kAmxBytes},
      [=](Size step) { return weights + step * kStepBytes; },
      [=, output = product.output + column, row_scales = product.row_scales](Size row,
                                                                             const std::int32_t* sums) {
        prefetch_results(output + (row + kBlockRows) * stride);
#pragma GCC unroll 2
        for (int part = 0; part < kParts; ++part) {
          const auto own = read<Vector<std::int32_t>>(sums + part * kLanes);
          write(output + row * stride + part * kLanes, scales[part].results(own, row_scales[row]));
        }
      });
}

// A last panel that is not whole is left to the vectors.
void multiply_panels_on_tiles(const PanelProduct& product) {
  const Size whole = product.columns / kPanelWidth * kPanelWidth;
  for (Size column = 0; column < whole; column += kPanelWidth) multiply_int8_on_tiles(product, column);
  if (whole < product.columns) multiply_panel(product, whole);
}

// Lays `count` weights of each channel out as a step's bfloat16 pairs, with zeros after them.
template <class T>
inline void stage(const T* weights, Size count, char* staged) {
  constexpr int kInWord = 4 / sizeof(T);
  char* const end = staged + kStepBytes;
  for (Size k = 0; k < count; k += kInWord, weights += kPanelWidth * kInWord) {
#pragma GCC unroll 2
    for (int pair = 0; pair < kInWord / 2; ++pair) {
#pragma GCC unroll 2
      for (Size c = 0; c < kPanelWidth; c += kLanes, staged += 4 * kLanes) {
        write(staged, pairs_at(pair, weights + c * kInWord));
      }
    }
  }
  if (staged < end) std::memset(staged, 0, end - staged);
}

// Even one row goes to the tiles, because vectors would round its sums in another way.
template <class T>
void multiply_floats_on_tiles(const FloatPanelProduct& product, const T* weights) {
  constexpr Size kStepDepth = 2 * kAmxWords;
  const Size depth = product.depth, weight_bytes = depth * kPanelWidth * sizeof(T);
  alignas(64) char staged[kStepBytes];
  multiply_blocks<Operands::bfloat16, float>(
      {static_cast<const char*>(product.rows), reinterpret_cast<const char*>(weights), product.row_count,
       product.row_bytes, weight_bytes, (depth + kStepDepth - 1) / kStepDepth},
      [&](Size step) -> const char* {
        const T* own = weights + step * kStepDepth * kPanelWidth;
        const Size count = smaller(kStepDepth, depth - step * kStepDepth);
        if (sizeof(T) == 2 && count == kStepDepth) return reinterpret_cast<const char*>(own);
        stage(own, count, staged);
        return staged;
      },
      [&](Size row, const float* sums) {
        prefetch_results(product.output + (row + kBlockRows) * product.output_stride);
        write_results(product, row, sums);
      });
}

void multiply_float_panel_on_tiles(const FloatPanelProduct& product) {
  with_float_weights(product, [&](auto* weights) { multiply_floats_on_tiles(product, weights); });
}

}  // namespace
}  // namespace saltgate
