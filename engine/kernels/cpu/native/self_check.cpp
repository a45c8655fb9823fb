#include "self_check.h"

#include <setjmp.h>
#include <signal.h>

#include <cmath>
#include <numeric>

#include "kernels.h"

namespace saltgate {
namespace {

using Results = std::vector<float>;

// The same numbers each time.
class Noise {
 public:
  // Each is random in the bits of `mask`, and has those of `fixed`.
  template <class T>
  std::vector<T> bits(Size count, unsigned mask, unsigned fixed = 0) {
    std::vector<T> values(count);
    for (T& value : values) value = static_cast<T>((next() & mask) | fixed);
    return values;
  }

  std::vector<float> floats(Size count) {
    std::vector<float> values(count);
    for (float& value : values) value = next() / 32768.0f - 1;
    return values;
  }

 private:
  unsigned next() { return (state_ = state_ * 1664525 + 1013904223) >> 16; }
  std::uint32_t state_ = 1;
};

constexpr Size kPanels = 2, kColumns = kPanels * kPanelWidth, kDepth = 128;

// One row, and then enough for whole tiles of every kind and a part of one.
Results products(Kernels& kernels, const Weights& weights) {
  constexpr Size kRows = 38;
  std::vector<float> rows = Noise().floats(kRows * kDepth);
  Results results(kRows * kColumns);
  kernels.product(weights, {Rows::none, rows.data(), 1, kDepth}, results.data());
  kernels.product(weights, {Rows::none, &rows[kDepth], kRows - 1, kDepth}, &results[kColumns]);
  return results;
}

Results int8_products(Kernels& kernels) {
  const auto panels = Noise().bits<std::int8_t>(kColumns * kDepth, 0xff, 1);  // never -128
  const std::vector<float> scales(kColumns, 1);
  std::vector<std::int32_t> sums(kColumns);
  for (Size at = 0; at < kColumns * kDepth; ++at) {
    sums[at / (kPanelWidth * kDepth) * kPanelWidth + at / 4 % kPanelWidth] += panels[at];
  }
  return products(kernels, Int8Weights{panels.data(), scales.data(), sums.data(), kColumns, kDepth});
}

Results int4_products(Kernels& kernels) {
  constexpr Size kGroup = 64;
  const auto panels = Noise().bits<std::uint8_t>(kColumns * kDepth / 2, 0xff);
  PanelGrid grid;
  std::fill_n(grid.scales, kPanelWidth, 0x3c00);  // 1
  std::fill_n(grid.zeros, kPanelWidth, 8);
  const std::vector<PanelGrid> grids(kPanels * kDepth / kGroup, grid);
  return products(kernels, Int4Weights{panels.data(), grids.data(), kColumns, kDepth, kGroup});
}

Results mxfp4_products(Kernels& kernels) {
  constexpr Size kGroup = 32;
  const auto panels = Noise().bits<std::uint8_t>(kColumns * kDepth / 2, 0xff);
  PanelExponents group;
  std::fill_n(group.biased, kPanelWidth, 127);  // 1
  const std::vector<PanelExponents> exponents(kPanels * kDepth / kGroup, group);
  return products(kernels, Int4Weights{panels.data(), nullptr, kColumns, kDepth, kGroup, exponents.data()});
}

Results bfloat16_products(Kernels& kernels) {
  const auto panels = Noise().bits<std::uint16_t>(kColumns * kDepth, 0x80ff, 0x3f00);  // from 0.5 to 2
  const char* bytes = reinterpret_cast<const char*>(panels.data());
  return products(kernels, FloatWeights{bytes, nullptr, kColumns, kDepth, kDepth});
}

Results fp8_products(Kernels& kernels) {
  const auto panels = Noise().bits<char>(kColumns * kDepth, 0x8f, 0x30);  // from 0.5 to 2
  const std::vector<float> scales = Noise().floats(2 * kColumns);
  return products(kernels, FloatWeights{panels.data(), scales.data(), kColumns, kDepth, kDepth / 2});
}

// For a chunk of a prompt that crosses into a second span, and then for its last token alone, as in decoding.
template <Element Kind>
Results attention(Kernels& kernels) {
  constexpr Size kHeads = 2, kSize = 64, kBlockSize = 16, kSlots = kSpanKeys + 2 * kBlockSize;
  constexpr Size kTokens = kSlots - 11, kChunk = 37, kFirst = kTokens - kChunk, kLast = kTokens - 1;
  std::vector<float> keys(kSlots * kSize), values(kSlots * kSize), scales(2 * kSlots);
  const auto heads = [](float* data, float* own) {
    return Heads{data, Kind == Element::bfloat16 || Kind == Element::float16 ? nullptr : own, Kind};
  };
  const PagedKV kv = {heads(keys.data(), &scales[0]), heads(values.data(), &scales[kSlots]), 1, kBlockSize,
                      kSize};
  std::int32_t counting[kSlots];  // serves as the positions, the slots and the table of blocks
  std::iota(counting, counting + kSlots, 0);
  const auto batch = [&](Size first, const std::int32_t* starts) {
    const std::int32_t* own = counting + first;
    return Batch{own, own, own, own, starts, counting, starts[1], 1, kSlots / kBlockSize};
  };
  const std::int32_t whole[] = {0, kTokens}, chunk[] = {0, kChunk}, one[] = {0, 1};

  constexpr Size kWidth = kHeads * kSize;
  const std::vector<float> qkv = Noise().floats(kTokens * (kHeads + 2) * kSize);
  std::vector<float> queries(kTokens * kWidth);
  Results results((kChunk + 1) * kWidth);
  kernels.rope_and_store(qkv.data(), qkv.data(), 0, kHeads, kv, batch(0, whole), queries.data());
  kernels.attention(&queries[kFirst * kWidth], nullptr, kHeads, kv, batch(kFirst, chunk), 0.25f, 0, nullptr,
                    results.data());
  kernels.attention(&queries[kLast * kWidth], nullptr, kHeads, kv, batch(kLast, one), 0.25f, 0, nullptr,
                    &results[kChunk * kWidth]);
  return results;
}

constexpr struct {
  const char* name;
  Results (*run)(Kernels&);
} kTrials[] = {{"the int8 product", int8_products},
               {"the int4 product", int4_products},
               {"the MXFP4 product", mxfp4_products},
               {"the bfloat16 product", bfloat16_products},
               {"the fp8 product", fp8_products},
               {"attention over bfloat16", attention<Element::bfloat16>},
               {"attention over float16", attention<Element::float16>},
               {"attention over int8", attention<Element::int8>},
               {"attention over int4", attention<Element::int4>},
               {"attention over fp8", attention<Element::fp8>}};

// There is room for operands that were rounded to fewer bits. A wrong kernel is off by far more.
bool agree(const Results& actual, const Results& expected) {
  float peak = 0;
  for (float value : expected) peak = std::max(peak, std::abs(value));
  return std::equal(actual.begin(), actual.end(), expected.begin(),
                    [=](float a, float b) { return std::abs(a - b) <= 0.03f * peak; });
}

std::optional<std::string> wrong_result_of(const std::string& instruction_set) {
  // With one thread, an illegal instruction can only come on the caller's.
  Kernels own(instruction_set, 1), plain("portable", 1);
  for (const auto& trial : kTrials) {
    if (!agree(trial.run(own), trial.run(plain))) return trial.name + std::string(" gave wrong results");
  }
  return std::nullopt;
}

sigjmp_buf before_the_trials;

}  // namespace

std::optional<std::string> fault_of(const std::string& instruction_set) {
  struct Handler {
    Handler() {
      struct sigaction action = {};
      action.sa_handler = [](int) { siglongjmp(before_the_trials, 1); };
      sigaction(SIGILL, &action, &previous);
    }
    ~Handler() { sigaction(SIGILL, &previous, nullptr); }
    struct sigaction previous;
  } handler;
  // The jump leaks the trial's few buffers.
  if (sigsetjmp(before_the_trials, 1)) return "an instruction was illegal";
  return wrong_result_of(instruction_set);
}

}  // namespace saltgate
