// The int8 product of engine/formats/int8.py: rotate and quantize the rows, then sum in int32.
#pragma once

#include "int8_tiles.h"

namespace saltgate {
namespace {

void multiply_panel(const PanelProduct& product) {
  const auto* values = static_cast<const RowValue*>(product.rows);
  const Size bytes = product.depth * kPanelWidth;
  const int tiles = (product.row_count + kTileRows - 1) / kTileRows;
  const int sharing = smaller(tiles, 3);  // they give the memory time enough, and fetching slows a tile
  for (int tile = 0; tile < tiles; ++tile) {
    const Size first = tile * kTileRows, count = smaller<Size>(kTileRows, product.row_count - first);
    const Lookahead next = {product.weights + bytes + bytes / 2 * tile / sharing,
                            tile < sharing ? sharing : 0};
    TileSums sums[kTileRows];
    with_constant<kTileRows>(count, [&](auto rows) {
      sum_tile<decltype(rows)::value>(values + first * product.depth, product.depth, product.weights, next,
                                      sums);
    });
    for (Size r = 0; r < count; ++r) {
      const float row_scale = product.row_scales[first + r];
      float* output = product.output + (first + r) * product.output_stride;
      for_each_vector(product.columns, [&](Size c, auto lanes) {
        constexpr int W = decltype(lanes)::value;
        using Sums = Vector<std::int32_t, W>;
        const Sums exact = read<Sums>(sums[r] + c) - kRowOffset * read<Sums>(product.weight_sums + c);
        const Floats<W> scaled = __builtin_convertvector(exact, Floats<W>) * row_scale;
        const Floats<W> biases = product.biases ? load<W>(product.biases + c) : Floats<W>{};
        write(output + c, scaled * load<W>(product.weight_scales + c) + biases);
      });
    }
  }
}

// One stage of the fast Walsh-Hadamard transform, between lanes that are Distance apart.
template <int Distance>
inline Floats<> mix_lanes(Floats<> vector) {
  if constexpr (Distance == kLanes) {
    return vector;
  } else {
    Floats<> partners, signs;
#pragma GCC unroll 16
    for (int lane = 0; lane < kLanes; ++lane) {
      partners[lane] = vector[lane ^ Distance];
      signs[lane] = lane & Distance ? -1.0f : 1.0f;
    }
    return mix_lanes<Distance * 2>(partners + signs * vector);
  }
}

// Rotates kRotationWidth values, and returns the larger of `peak` and their magnitudes.
inline Floats<> rotate(float* values, Floats<> peak) {
  constexpr int kCount = kRotationWidth / kLanes;
  Floats<> parts[kCount];
  for (int i = 0; i < kCount; ++i) parts[i] = mix_lanes<1>(load(values + i * kLanes) * 0.125f);
  for (int distance = 1; distance < kCount; distance *= 2) {
    for (int i = 0; i < kCount; ++i) {
      if (i & distance) continue;
      const Floats<> a = parts[i], b = parts[i + distance];
      parts[i] = a + b;
      parts[i + distance] = a - b;
    }
  }
  for (int i = 0; i < kCount; ++i) {
    write(values + i * kLanes, parts[i]);
    peak = larger(peak, larger(parts[i], -parts[i]));
  }
  return peak;
}

float quantize_row(float* row, Size depth, void* output) {
  Floats<> peak = {};
  float flaw = 0;  // NaN if any value is not finite, which an integer cannot hold and `larger` passes over
  for (Size k = 0; k < depth; k += kRotationWidth) {
    peak = rotate(row + k, peak);
    flaw += row[k] * 0;  // the rotation has mixed the whole run into it
  }

  const float scale = larger(max_of<kLanes>(peak), 1e-30f) / 127 + flaw;
  auto* values = static_cast<RowValue*>(output);
  for (Size k = 0; k < depth; k += 4) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      const float shifted = row[k + i] / scale + kRoundingShift;
      values[k + place_of(i)] = static_cast<RowValue>(read<std::uint32_t>(&shifted) + kRowOffset);
    }
  }
  return scale;
}

}  // namespace
}  // namespace saltgate
