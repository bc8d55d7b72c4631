// remap and match_histograms, which both give a value a new one that depends on its rank.
//
// Both copy the map to the output, and sort each channel's values in the mask together with their
// pixels. The place in the sorted list is the rank, from which remap finds a point in the target
// histogram, and match_histograms a quantile of the sorted reference. The result is written back to
// the value's pixel. The formulas for both devices are here.
#pragma once

#include "match/histograms/histogram.hpp"

namespace hotloop::match {

inline constexpr FaultSite remap_site{"match.remap", "counts", "", throw_bad_channel};

/// Whether a type has values that no float holds. Its words are sorted twice: by the low halves of
/// their wide keys, and then by the high halves.
template <class T>
inline constexpr bool is_wide = sizeof(T) >= 4 && !std::is_same_v<T, float>;

HOTLOOP_INLINE double number_at(const Map& map, int64_t channel, uint64_t word) {
  const Point p = map.point(static_cast<uint32_t>(word));
  return visit_real(map.dtype, [&](auto type) -> double {
    return number_of(map.at<decltype(type)>(channel, p));
  });
}

/// The word that is sorted: an integer that orders as the value does, above the value's pixel.
template <class T>
HOTLOOP_INLINE uint64_t word_of(T value, uint32_t pixel) {
  if constexpr (is_wide<T>) {
    return wide_key_of(number_of(value)) << 32 | pixel;
  } else if constexpr (std::is_integral_v<T>) {
    return uint64_t{key_of(value)} << 32 | pixel;
  } else {
    return uint64_t{key_of(widen(value))} << 32 | pixel;
  }
}

HOTLOOP_INLINE uint64_t second_word(const Map& map, int64_t channel, uint64_t word) {
  return wide_key_of(number_at(map, channel, word)) >> 32 << 32 | static_cast<uint32_t>(word);
}

/// The ranks [first, end), which all have one value.
struct Run {
  int64_t first;
  int64_t end;
};

/// One channel's words, by rank. A GPU leaves the zeros out of its sort, and word() puts them back:
///
///   in memory   negatives | positives | zeros
///   by rank     negatives | zeros | positives
struct Ranked {
  const uint64_t* words;
  int64_t count;
  int64_t zeros = 0;  ///< This many zeros were not sorted, and come after the rest.
  int64_t negatives = 0;
  const Map* wide = nullptr;  ///< For a wide type, whose words do not hold their values.
  int64_t channel = 0;

  HOTLOOP_INLINE uint64_t word(int64_t rank) const {
    if (rank < negatives) return words[rank];
    return words[rank - zeros + (rank < negatives + zeros ? count - negatives : 0)];
  }

  /// Equal for equal values, and never 0.
  HOTLOOP_INLINE uint64_t key(int64_t rank) const {
    return wide != nullptr ? wide_key_of(value(rank)) : word(rank) >> 32;
  }

  HOTLOOP_INLINE double value(int64_t rank) const {
    return wide != nullptr ? number_at(*wide, channel, word(rank)) : value_of(word(rank));
  }

  /// How many words in a row have the key of `rank`, counting from it in `direction`, 1 or -1. It
  /// doubles its stride and then bisects, so a short run is quick and a long one logarithmic.
  HOTLOOP_INLINE int64_t run_from(int64_t rank, int direction) const {
    const uint64_t own = key(rank);
    const auto same = [&](int64_t distance) __attribute__((always_inline)) {
      const int64_t other = rank + direction * distance;
      return other >= 0 && other < count && key(other) == own;
    };
    int64_t step = 1;
    while (same(step)) step *= 2;
    int64_t last = step / 2;
    for (step /= 4; step > 0; step /= 2) last += same(last + step) ? step : 0;
    return last + 1;
  }

  HOTLOOP_INLINE Run run_at(int64_t rank) const {
    return {rank + 1 - run_from(rank, -1), rank + run_from(rank, 1)};
  }

  HOTLOOP_INLINE void drop_nans() {
    if (count > 0 && !(value(count - 1) <= infinity<double>)) count -= run_from(count - 1, -1);
  }
};

/// A map, and the mask that selects which of its values are ranked.
struct Masked {
  Map map;
  Mask mask;
};

/// Gives a word's pixel its new value, rounded once.
HOTLOOP_INLINE void assign(const MutableMap& out, int64_t channel, uint64_t word, double value) {
  const Point p = out.point(static_cast<uint32_t>(word));
  visit_real(out.dtype, [&](auto type) {
    out.at<decltype(type)>(channel, p) = rounded_to<decltype(type)>(value);
  });
}

/// A bin of remap's target histogram. Within one, the new value is linear in the rank.
struct Bin {
  int64_t first_rank;
  double first_value;
  double slope;
  /// Values of the output's type. One that rounded past them would be counted in another bin.
  double least = -infinity<double>;
  double most = infinity<double>;

  template <class T>
  HOTLOOP_INLINE void bound(double lo, double hi, int number, int bins) {
    using Real = NumberOf<T>;
    const auto edges = Binning<Real>::between(static_cast<Real>(lo), static_cast<Real>(hi), bins);
    const bool is_last = number == bins - 1;
    const double start = edges.edge(number, bins);
    const double end = is_last ? hi : edges.edge(number + 1, bins);
    if constexpr (std::is_integral_v<T>) {
      least = ceil(start);
      most = is_last ? floor(end) : ceil(end) - 1;
    } else {
      T first = rounded_to<T>(start), last = rounded_to<T>(end);
      if (widen(first) < start) first = next_to(first, 1);
      if (is_last ? widen(last) > end : widen(last) >= end) last = next_to(last, -1);
      if (widen(first) <= widen(last)) least = widen(first), most = widen(last);
    }
  }
};

struct Remap {
  static constexpr int64_t most_count = int64_t{1} << 38;

  Masked source;
  MutableMap out;
  Map counts;  ///< Each channel's are one row.
  Ends ends;
  int bins;

  HOTLOOP_INLINE int64_t count(int64_t channel, int bin) const {
    return counts.at<int64_t>(channel, {bin, 0});
  }
  HOTLOOP_INLINE static bool is_bad(int64_t count) { return count < 0 || count > most_count; }

  /// `before` is the sum of the channel's counts before this bin, `total` the sum of them all, and
  /// `values` how many values are ranked.
  HOTLOOP_INLINE Bin bin(int64_t channel, int number, uint64_t before, uint64_t total,
                         int64_t values) const {
    // The bin starts at the fractional rank start / total, which is c[b - 1] in the public header.
    // Integers keep that exact, so rounding cannot put a rank in the wrong bin.
    const __uint128_t start = __uint128_t{before} * static_cast<uint64_t>(values);
    const __uint128_t first_rank = ceil_div(start, total);
    const double lo = ends.lo[channel];
    const double width = (ends.hi[channel] - lo) / bins;
    const double unit =
        width /
        max_of(static_cast<double>(count(channel, number)) * static_cast<double>(values), 1.0);
    const auto past = static_cast<uint64_t>(first_rank * total - start);
    Bin bin{static_cast<int64_t>(first_rank),
            lo + number * width + static_cast<double>(past) * unit,
            static_cast<double>(total) * unit};
    visit_real(out.dtype,
               [&](auto type) { bin.bound<decltype(type)>(lo, ends.hi[channel], number, bins); });
    return bin;
  }

  /// The new value of a rank. `all` are the channel's bins, and `found` is that of a lower rank or
  /// 0, which becomes this one's.
  HOTLOOP_INLINE double value(const Bin* all, int64_t rank, int& found) const {
    if (found + 1 < bins && all[found + 1].first_rank <= rank) {
      // Bisects for the last bin that starts at or before `rank`, which passes over empty ones.
      for (int left = bins - ++found; left > 1; left -= left / 2)
        found += all[found + left / 2].first_rank <= rank ? left / 2 : 0;
    }
    const Bin& bin = all[found];
    const double exact = bin.first_value + static_cast<double>(rank - bin.first_rank) * bin.slope;
    const double value = out.dtype > DType::uint64 ? exact : floor(exact);
    const double raised = value < bin.least ? bin.least : value;  // NaN stays.
    return raised > bin.most ? bin.most : raised;
  }
};

/// Throws for bad ends or counts.
template <Isa isa>
void vet(Cpu<isa>, const Remap& job) {
  for (int64_t channel = 0; channel < job.out.channels; ++channel) {
    const int64_t position = job.out.in_batch(channel, job.out.channels);
    if (job.ends.are_bad(channel)) throw_bad_channel(remap_site, position, 0);
    for (int bin = 0; bin < job.bins; ++bin) {
      if (Remap::is_bad(job.count(channel, bin)))
        throw_bad_channel(remap_site, position, job.count(channel, bin));
    }
  }
}

struct MatchHistograms {
  Masked source;
  MutableMap out;
  Masked reference;

  /// The reference's value at the quantile `reached / count`. A value's quantile is the share of
  /// its list that is at most that value. `theirs` is like a Ranked, and has no NaN.
  template <class List>
  HOTLOOP_INLINE static double value(int64_t reached, int64_t count, const List& theirs) {
    // Quantiles are multiplied by both counts, so that they compare exactly. The reference's ranks
    // [first, end) hold its least value whose quantile reaches `place`. The result lies on the line
    // between that value and the distinct one below it.
    const int64_t place = reached * theirs.count;
    const auto [first, end] = theirs.run_at(ceil_div(place, count) - 1);
    const double above = theirs.value(first);
    if (first == 0 || place == end * count || !is_finite(above)) return above;
    const double below = theirs.value(first - 1);
    const double fraction =
        static_cast<double>(place - first * count) / static_cast<double>((end - first) * count);
    if (is_finite(above - below)) return below + fraction * (above - below);
    return is_finite(below) ? (1 - fraction) * below + fraction * above : below;
  }
};

template <Isa isa>
void run(Cpu<isa> cpu, const Remap& job, Arena& arena);
void run(const Cuda& gpu, const Remap& job, Arena& arena);

template <Isa isa>
void run(Cpu<isa> cpu, const MatchHistograms& job, Arena& arena);
void run(const Cuda& gpu, const MatchHistograms& job, Arena& arena);

}  // namespace hotloop::match
