// Paged attention, one span of keys at a time: scores, their softmax, then the weighted values.
//
// Spans start at fixed positions. A row's result for a span depends on nothing else, and the results are
// merged in order. So the output is the same for any batch, any chunks of a prompt and any number of threads.
//
// With integer keys a query is rounded to int8, and with integer values each span's weights to 8 bits. A
// bfloat16 dot product, for bfloat16 or fp8 keys or values, has them rounded to bfloat16.
#pragma once

#include "latents.h"
#include "span.h"

#ifdef HAS_AMX
#include "amx_dots.h"
#endif

namespace saltgate {
namespace {

constexpr float kLog2E = 1.44269504f, kInfinity = __builtin_inff();
// So few read the blocks where they lie, at the memory's speed. More share a packed copy of each span.
constexpr Size kMostRowsInPlace = 12;

// A row's softmax over some of its keys, in `floats_for_a_partial` floats.
struct alignas(64) Partial {
  float peak;   // the largest score, as a power of two
  float total;  // of the weights, of which the peak's is 1

  float* sums() { return reinterpret_cast<float*>(this + 1); }  // of the weighted values
  static Partial& at(float* first, Size index, Size head_size) {
    return *reinterpret_cast<Partial*>(first + index * floats_for_a_partial(head_size));
  }
};

// Before any key, a row has only its sink.
inline void start(Partial& partial, const AttentionRow& row, Size head_size) {
  partial = {row.sink * kLog2E, 1};
  for (Size i = 0; i < head_size; i += kLanes) write(partial.sums() + i, Floats<>{});
}

// Not inlined, so that the compiler rounds alike wherever it is called.
__attribute__((noinline)) void merge(Partial& into, Partial& next, Size head_size) {
  const float peak = larger(into.peak, next.peak);
  const float earlier = exp2_or_zero(into.peak - peak + Floats<>{})[0];
  const float later = exp2_or_zero(next.peak - peak + Floats<>{})[0];
  for (Size i = 0; i < head_size; i += kLanes) {
    Floats<> sums = load(into.sums() + i) * earlier;
    multiply_add<kLanes>(sums, later, load(next.sums() + i));
    write(into.sums() + i, sums);
  }
  Floats<1> total = {into.total * earlier};
  multiply_add<1>(total, later, Floats<1>{next.total});
  into = {peak, total[0]};
}

inline void finish(Partial& partial, Size head_size, float* output) {
  for (Size i = 0; i < head_size; ++i) output[i] = partial.sums()[i] / partial.total;
}

inline Range seen_by(const AttentionRow* rows, Size count) {
  return {rows[0].oldest, rows[count - 1].visible};
}

// 0, or NaN if any value is not finite. An integer cannot hold that, so a scale must pass it on.
inline float flaw_in(const float* values, Range range) {
  Floats<> flaws = {};
  for (Size i = range.start; i < range.stop; i += kLanes) flaws += load(values + i) * 0;
  return sum_of_lanes(flaws);
}

// What turns a row's sums back into floats, if the row was rounded.
struct RowScale {
  float scale;
  std::int32_t offset;  // that the columns' offset adds to each sum
};

template <class Dot>
inline Floats<> unscaled(Dot, const float* sums, RowScale row) {
  auto own = read<Vector<typename Dot::Sum>>(sums);
  if constexpr (Dot::kColumnOffset != 0) own -= row.offset;
  return __builtin_convertvector(own, Floats<>);
}

// From -1/2 to 1/2 for each of a span's keys, spread evenly over any run of them. A head may look at one key
// and faintly at hundreds, whose weights would all be rounded down to 0. With this they keep their sum.
constexpr struct Dither {
  constexpr Dither() : of() {
    for (Size i = 0; i < kSpanKeys; ++i) of[i] = (i * 159 % 256 - 127.5f) / 256;
  }
  alignas(64) float of[kSpanKeys];
} kDither;

// Writes a row of a DotProduct, whose largest magnitude is `peak`.
template <bool IsDithered, class Dot>
inline RowScale put_row(Dot dot, const float* values, Range range, float peak, Word* row) {
  const float scale = Dot::kPeak ? larger(1e-30f, peak) / Dot::kPeak : 1, factor = 1 / scale;
  Vector<Word> sums = {};
  for (Size i = range.start; i < range.stop; i += kLanes) {
    const Floats<> dither = IsDithered ? load(kDither.of + i) : Floats<>{};
    sums +=
        put_in_row(dot, load(values + i), factor, dither, reinterpret_cast<typename Dot::Value*>(row) + i);
  }
  Word sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return {scale, sum * Dot::kColumnOffset};
}

inline bool fits_vectors(const PagedKV& kv) {
  const Size value_width = value_size_of(kv) / (kv.values.element == Element::int4 ? 2 : 1);
  return kv.block_size % kLanes == 0 && value_width % kLanes == 0 && kv.head_size % 4 == 0;
}

class SpanAttention {
 public:
  SpanAttention(const PagedKV& kv, const AttentionTask& task, float* scratch)
      : kv_(kv),
        task_(task),
        padded_(padded_head(kv.head_size)),
        padded_latent_(padded_head(kv.latent_size)),
        value_size_(value_size_of(kv)),
        is_in_vectors_(fits_vectors(kv)),
        is_packed_(task.row_count > kMostRowsInPlace || !is_in_vectors_) {
    const auto take = [&](Size floats) { return (scratch += floats) - floats; };
    keys_ = reinterpret_cast<Word*>(take(kSpanKeys * padded_));
    values_ = reinterpret_cast<Word*>(take(kSpanKeys * padded_head(value_size_)));
    latents_ = reinterpret_cast<Word*>(take(kSpanKeys * padded_latent_));
    key_scales_ = take(kSpanKeys);
    value_scales_ = take(kSpanKeys);
    scores_ = take(kDotRows * kSpanKeys);
    latent_scores_ = take(kv.latent_size ? kDotRows * kSpanKeys : 0);
    weights_ = reinterpret_cast<Word*>(take(kDotRows * kSpanKeys));
    tile_partials_ = take(kDotRows * floats_for_a_partial(value_size_));
    queries_ = reinterpret_cast<Word*>(take(rounded_up(task.row_count, kDotRows) * padded_));
    latent_queries_ = reinterpret_cast<Word*>(take(rounded_up(task.row_count, kDotRows) * padded_latent_));
    merged_ = scratch;
  }

  void run() {
    const Range seen = seen_by(task_.rows, task_.row_count);
    SpanSlots both[2];
    both[task_.first_span % 2].find(kv_, task_, task_.first_span, seen);
    fetch_keys(kv_, both[task_.first_span % 2]);
    with_keys([&](auto dot, auto*) {
      put_queries(dot, &AttentionRow::query, kv_.head_size, queries_, query_scales_);
    });
    with_latents([&](auto dot, auto*) {
      put_queries(dot, &AttentionRow::latent_query, kv_.latent_size, latent_queries_, latent_query_scales_);
    });
    for (Size r = 0; r < task_.row_count; ++r) start(merged(r), task_.rows[r], value_size_);
    for (Size span = task_.first_span; span < task_.stop_span; ++span) {
      slots_ = next_slots_ = &both[span % 2];
      if (span + 1 < task_.stop_span) (next_slots_ = &both[(span + 1) % 2])->find(kv_, task_, span + 1, seen);
      copy_span();
      for (Size row = 0; row < task_.row_count; row += kDotRows) attend_tile(row, span);
    }
    for (Size r = 0; !task_.partials && r < task_.row_count; ++r) {
      finish(merged(r), value_size_, task_.rows[r].output);
    }
  }

 private:
  // Rows that meet a span together.
  struct Tile {
    Size first, count;
    Range steps;  // as all of these, from the span's start
    Range seen[kDotRows];
    float score_scales[kDotRows];  // that the scores and their peaks are still to be multiplied by
    float peaks[kDotRows];
    RowScale weight_scales[kDotRows];
  };

  template <class Body>
  void with_keys(Body body) const {
    with_elements(kv_.keys, [&](const auto* keys) { body(decltype(dot_for<true>(keys)){}, keys); });
  }

  template <class Body>
  void with_values(Body body) const {
    with_elements(kv_.values, [&](const auto* values) { body(decltype(dot_for<false>(values)){}, values); });
  }

  // The values in their role as keys, if they are latents.
  template <class Body>
  void with_latents(Body body) const {
    if (!kv_.latent_size) return;
    with_elements(kv_.values, [&](const auto* values) { body(decltype(dot_for<true>(values)){}, values); });
  }

  template <class Dot>
  bool is_packed(Dot) const {
    return kNeedsPacking<Dot> || is_packed_;
  }

  template <class Dot>
  Range key_words(Dot) const {
    return Range{0, kv_.head_size}.over(kInWord<Dot>);
  }

  Partial& partial(Size row) const { return Partial::at(tile_partials_, row, value_size_); }
  Partial& merged(Size row) const { return Partial::at(merged_, row, value_size_); }

  template <class Dot>
  void put_queries(Dot dot, const float* AttentionRow::*part, Size size, Word* rows, RowScale* scales) {
    const Size padded = padded_head(size);
    float* query = reinterpret_cast<float*>(keys_);  // which are packed later
    for (Size i = size; i < padded; ++i) query[i] = 0;
    for (Size r = 0; r < task_.row_count; ++r) {
      std::memcpy(query, task_.rows[r].*part, size * sizeof *query);
      Floats<> peaks = {};
      for (Size i = 0; i < padded; i += kLanes) peaks = larger(peaks, magnitude<kLanes>(load(query + i)));
      const float peak = largest_lane(peaks) + flaw_in(query, {0, padded});
      scales[r] = put_row<false>(dot, query, {0, padded}, peak, rows + r * padded / kInWord<Dot>);
      scales[r].scale *= task_.scale * kLog2E;
    }
  }

  template <int W, class Dot, class T>
  KeyColumns<W, Dot, T> keys_in_cache(Dot, const T*) const {
    return {kv_, *slots_};
  }

  template <int W, class Dot, class T>
  ValueColumns<W, Dot, T> values_in_cache(Dot, const T*) const {
    return {kv_, *slots_, *next_slots_};
  }

  template <class Dot>
  PackedColumns packed_keys(Dot dot) const {
    return {keys_, rounded_up(key_words(dot).stop, kPackedWords)};
  }

  template <class Dot>
  PackedColumns packed_values(Dot) const {
    return {values_, kSpanKeys / kInWord<Dot>};
  }

  template <class Dot>
  PackedColumns packed_latents(Dot) const {
    return {latents_, padded_latent_ / kInWord<Dot>};
  }

  void copy_span() {
    with_latents([&](auto dot, auto* latents) {
      float* scratch = reinterpret_cast<float*>(values_);  // which are packed later
      pack_latents(dot, latents, kv_.latent_size, *slots_, scratch, packed_latents(dot));
    });
    const auto copy = [&](auto lanes) {
      constexpr int W = decltype(lanes)::value;
      const Range steps = in_steps(slots_->seen);
      copy_scales<W>(kv_.keys, *slots_, *next_slots_, key_scales_);
      copy_scales<W>(kv_.values, *slots_, *next_slots_, value_scales_);
      value_flaw_ = flaw_in(value_scales_, steps);
      with_keys([&](auto dot, auto* keys) {
        if (!is_packed(dot)) return;
        pack(keys_in_cache<W>(dot, keys), steps, key_words(dot), packed_keys(dot));
      });
      with_values([&](auto dot, auto* values) {
        if (!is_packed(dot)) return;
        const Range words = steps.over(kInWord<decltype(dot)>);
        pack(values_in_cache<W>(dot, values), {0, value_size_}, words, packed_values(dot));
      });
    };
    is_in_vectors_ ? copy(Constant<kLanes>{}) : copy(Constant<1>{});
  }

  void attend_tile(Size first, Size span) {
    const Range tokens = tokens_of(span);
    Tile tile;
    tile.first = first, tile.count = smaller<Size>(kDotRows, task_.row_count - first);
    const Range seen = seen_by(task_.rows + first, tile.count).within(tokens);
    if (seen.is_empty()) return;
    tile.steps = in_steps(seen.from(tokens.start));
    for (Size r = 0; r < tile.count; ++r) {
      tile.seen[r] = seen_by(task_.rows + first + r, 1).within(tokens).from(tokens.start);
    }
    with_latents([&](auto dot, auto*) { score_latents(dot, tile); });
    with_keys([&](auto dot, auto* keys) {
      const Size stride = padded_ / kInWord<decltype(dot)>;
      const DotProduct product = {
          queries_ + first * stride, tile.count, stride, tile.steps, key_words(dot), scores_, kSpanKeys};
      is_packed(dot) ? multiply(dot, product, packed_keys(dot))
                     : multiply(dot, product, keys_in_cache<kLanes>(dot, keys));
      kv_.latent_size ? scale_scores<true>(dot, tile) : scale_scores<false>(dot, tile);
    });
    with_values([&](auto dot, auto* values) {
      constexpr int kInRowWord = kInWord<decltype(dot)>;
      put_weights(dot, tile);
      const DotProduct product = {weights_,
                                  tile.count,
                                  kSpanKeys / kInRowWord,
                                  {0, value_size_},
                                  tile.steps.over(kInRowWord),
                                  partial(0).sums(),
                                  floats_for_a_partial(value_size_)};
      is_packed(dot) ? multiply(dot, product, packed_values(dot))
                     : multiply(dot, product, values_in_cache<kLanes>(dot, values));
      scale_sums(dot, tile);
    });
    for (Size r = 0; r < tile.count; ++r) {
      if (tile.seen[r].is_empty()) continue;
      if (task_.partials) {
        const Size index = (span - task_.first_span) * task_.row_count + first + r;
        std::memcpy(&Partial::at(task_.partials, index, value_size_), &partial(r),
                    floats_for_a_partial(value_size_) * sizeof(float));
      } else {
        merge(merged(first + r), partial(r), value_size_);
      }
    }
  }

  template <class Dot>
  __attribute__((noinline)) void score_latents(Dot dot, const Tile& tile) {
    const PackedColumns latents = packed_latents(dot);
    const Word* queries = latent_queries_ + tile.first * latents.words;
    const DotProduct product = {queries,        tile.count, latents.words, tile.steps, {0, latents.words},
                                latent_scores_, kSpanKeys};
    multiply(dot, product, latents);
    for (Size r = 0; r < tile.count; ++r) {
      float* scores = latent_scores_ + r * kSpanKeys;
      const RowScale query = latent_query_scales_[tile.first + r];
      for (Size i = tile.steps.start; i < tile.steps.stop; i += kLanes)
        write(scores + i, unscaled(dot, scores + i, query) * load(value_scales_ + i) * query.scale);
    }
  }

  // Leaves the tile's scores, and minus infinity where a row does not see.
  template <bool AddsLatents, class Dot>
  void scale_scores(Dot dot, Tile& tile) {
    const Range steps = tile.steps;
    const float* key_scales = key_scales_;
    for (Size r = 0; r < tile.count; ++r) {
      float* scores = scores_ + r * kSpanKeys;
      const RowScale query = query_scales_[tile.first + r];
      tile.score_scales[r] = AddsLatents ? 1 : query.scale;
      const auto score_at = [&](Size at) {
        const Floats<> of_keys = unscaled(dot, scores + at, query) * load(key_scales + at);
        if constexpr (!AddsLatents) return of_keys;
        Floats<> sums = load(latent_scores_ + r * kSpanKeys + at);
        multiply_add<kLanes>(sums, query.scale, of_keys);
        return sums;
      };
      const auto scale_row = [&](auto masked) {
        Floats<> peaks = Floats<>{} - kInfinity;
        for (Size step = steps.start; step < steps.stop; step += kKeyStep) {
          Floats<> own_peaks;
#pragma GCC unroll 16
          for (Size i = 0; i < kKeyStep; i += kLanes) {
            const Size at = step + i;
            const Floats<> own = masked(score_at(at), at);
            write(scores + at, own);
            own_peaks = i ? larger(own_peaks, own) : own;
          }
          peaks = larger(peaks, own_peaks);
        }
        tile.peaks[r] = largest_lane(peaks);
      };
      const Word start = tile.seen[r].start, stop = tile.seen[r].stop;
      if (start == steps.start && stop == steps.stop) {
        scale_row([](Floats<> own, Size) { return own; });
      } else {
        scale_row([=](Floats<> own, Size at) {
          const Vector<Word> keys = lane_numbers() + static_cast<Word>(at);
          return ((keys >= start) & (keys < stop)) ? own : Floats<>{} - kInfinity;
        });
      }
    }
  }

  // The weights take in the values' scales, which differ along the sum.
  template <class Dot>
  void put_weights(Dot dot, Tile& tile) {
    const Range steps = tile.steps;
    const float* value_scales = value_scales_;
    float largest[kDotRows];
    for (Size r = 0; r < tile.count; ++r) {
      float* scores = scores_ + r * kSpanKeys;
      const float scale = tile.score_scales[r], peak = tile.peaks[r] * scale;
      Floats<> totals = {}, peaks = {};
#pragma GCC unroll 2
      for (Size i = steps.start; i < steps.stop; i += kLanes) {
        Floats<> powers = Floats<>{} - peak;
        multiply_add<kLanes>(powers, scale, load(scores + i));
        const Floats<> weights = exp2_or_zero(powers), scaled = weights * load(value_scales + i);
        totals += opaque(weights);
        if constexpr (Dot::kPeak != 0)
          peaks = larger(peaks, Dot::kPeak < 128 ? magnitude<kLanes>(scaled) : scaled);
        write(scores + i, scaled);
      }
      partial(r) = {peak, sum_of_lanes(totals)};
      largest[r] = largest_lane(peaks) + value_flaw_;
    }
    for (Size r = 0; r < tile.count; ++r) {
      Word* row = weights_ + r * kSpanKeys / kInWord<Dot>;
      tile.weight_scales[r] = put_row<true>(dot, scores_ + r * kSpanKeys, steps, largest[r], row);
    }
  }

  template <class Dot>
  void scale_sums(Dot dot, const Tile& tile) {
    for (Size r = 0; Dot::kPeak != 0 && r < tile.count; ++r) {
      float* sums = partial(r).sums();
      const RowScale row = tile.weight_scales[r];
      for (Size i = 0; i < value_size_; i += kLanes)
        write(sums + i, unscaled(dot, sums + i, row) * row.scale);
    }
  }

  const PagedKV& kv_;
  const AttentionTask& task_;
  const Size padded_, padded_latent_, value_size_;
  const bool is_in_vectors_, is_packed_;
  SpanSlots *slots_, *next_slots_;
  Word *keys_, *values_, *latents_, *queries_, *latent_queries_, *weights_;
  float *key_scales_, *value_scales_, *scores_, *latent_scores_, *tile_partials_, *merged_;
  float value_flaw_;
  RowScale query_scales_[kTaskRows], latent_query_scales_[kTaskRows];
};

void attend(const PagedKV& kv, const AttentionTask& task, float* scratch) {
  SpanAttention(kv, task, scratch).run();
}

void merge_spans(const PagedKV& kv, const AttentionTask& task, float* scratch) {
  const Size size = value_size_of(kv);
  Partial& merged = Partial::at(scratch, 0, size);
  for (Size r = 0; r < task.row_count; ++r) {
    const AttentionRow& row = task.rows[r];
    start(merged, row, size);
    for (Size span = row.oldest / kSpanKeys; span * kSpanKeys < row.visible; ++span) {
      const Size index = (span - task.first_span) * task.row_count + r;
      merge(merged, Partial::at(task.partials, index, size), size);
    }
    finish(merged, size, row.output);
  }
}

}  // namespace
}  // namespace saltgate
