// histogram, as its back ends see it, and the ranges that it shares with remap.
#pragma once

#include "core/arena.hpp"
#include "core/backend.hpp"
#include "hotloop/match/histograms.hpp"
#include "match/maps.hpp"
#include "match/reals.hpp"

namespace hotloop {
struct Argument;
}

namespace hotloop::match {

/// One end of every channel's range.
struct End {
  bool given = false;
  bool single = false;  ///< It is rounded to float32, as it is for maps whose numbers are floats.
  double all = 0;
  Map each = {};  ///< If not null, in place of `all`.

  HOTLOOP_INLINE double operator[](int64_t channel) const {
    const double end = each.data == nullptr           ? all
                       : each.dtype == DType::float32 ? each.at<float>(channel, {})
                                                      : each.at<double>(channel, {});
    return single ? static_cast<float>(end) : end;
  }
};

struct Ends {
  End lo;
  End hi;

  HOTLOOP_INLINE bool are_bad(int64_t channel) const {
    return !is_finite(lo[channel]) || !is_finite(hi[channel]) ||
           (lo.given && hi.given && lo[channel] > hi[channel]);
  }
};

class MapCall;
struct Item;

Ends check_ends(MapCall& call, const std::optional<Bound>& lo, const std::optional<Bound>& hi,
                const Map& map);
Item check_counts(MapCall& call, const Argument& counts, int64_t channels);

/// The position of the fault is a channel. Its value is 0 for bad ends, or else a bad count.
[[noreturn]] void throw_bad_channel(const FaultSite& site, int64_t channel, int64_t value);

inline constexpr FaultSite histogram_site{"match.histogram", "lo", "", throw_bad_channel};

/// key_of and value_of_key for doubles.
HOTLOOP_INLINE uint64_t wide_key_of(double value) {
  return static_cast<uint64_t>(ranking(value, 0) >> 32);
}

HOTLOOP_INLINE double value_of_wide_key(uint64_t key) {
  return bits_as<double>(key >> 63 != 0 ? key << 1 >> 1 : ~key);
}

/// The least and the greatest finite value so far, as wide keys. The least is inverted, so that
/// both are updated by an atomic maximum, and cleared memory means that none has been seen.
struct Extremes {
  uint64_t inverted_least;
  uint64_t greatest;

  HOTLOOP_INLINE static Extremes of(double least, double greatest) {
    return least <= greatest ? Extremes{~wide_key_of(least), wide_key_of(greatest)} : Extremes{};
  }
};

/// In place of a bin.
inline constexpr int uncounted = -1;
inline constexpr int unsure = -2;

template <class Real>
struct Binning;

/// Finds a channel's bins. As in NumPy, bin k starts at lo + k (hi - lo) / bins rounded to float32,
/// so that a value which stands for an edge, such as 0.7F, is in the bin that starts there.
///
/// estimate() places nearly every value with one float32 product. Only a value that falls within
/// that product's error of an edge goes on to settle(), which compares it with the edge itself.
template <>
struct alignas(16) Binning<float> {
  float lo;
  float hi;
  float scale;   ///< Bins per unit of the values.
  float margin;  ///< In bins: bounds the product's error and an edge's rounding together.

  HOTLOOP_INLINE static Binning between(float lo, float hi, int bins) {
    const float scale = static_cast<float>(bins) / (hi - lo);
    // Outside this range the product could underflow or overflow, or the ends are equal or NaN. An
    // infinite margin then leaves the values to settle().
    const bool safe = scale >= 0x1p-100F && scale <= 0x1p100F;
    if (!safe) return {lo, hi, 0, infinity<float>};
    // A value's place comes from four roundings, so it is off by up to 4 * bins * 2^-24. Rounding
    // an edge moves it by up to reach * 2^-24. The margin is twice their sum.
    const float reach = max_of(magnitude(lo), magnitude(hi)) * scale;
    return {lo, hi, scale, (4 * static_cast<float>(bins) + reach) * 0x1p-23F};
  }

  /// The value's bin, `uncounted` or `unsure`.
  HOTLOOP_INLINE int estimate(float value) const { return static_cast<int>(place_of(value)); }

  /// The same before it is truncated, for a float or a vector of them.
  template <class Floats>
  HOTLOOP_INLINE Floats place_of(Floats value) const {
    constexpr float rounder = 0x1p23F;  // Adding this rounds to a whole number.
    const Floats zero = {}, place = (value - lo) * scale;
    const Floats sure =
        magnitude(place - ((place + rounder) - rounder)) > margin ? place : zero + unsure;
    // After a ReLU, half of a map equals lo. That is on an edge, but must not take the slow way.
    const Floats inside = value == (lo < hi ? lo : not_a_number<float>) ? zero : sure;
    return value >= lo ? (value <= hi ? inside : zero + uncounted) : zero + uncounted;
  }

  /// The bin of a value from lo to hi.
  HOTLOOP_INLINE int settle(float value, int bins) const {
    if (lo == hi) return bins / 2;  // Beyond 2^24, moving them out by 1 leaves them equal.
    const double place = (double{value} - lo) / (double{hi} - lo) * bins;
    const int bin = min_of(static_cast<int>(place), bins - 1);
    const float start = edge(bin, bins);
    if (value <= start) return value < start ? bin - 1 : bin;
    return bin + 1 < bins && value >= edge(bin + 1, bins) ? bin + 1 : bin;
  }

  /// The products are exact, so it does not matter whether a device fuses them with the sum.
  HOTLOOP_INLINE float edge(int bin, int bins) const {
    return static_cast<float>((double{lo} * (bins - bin) + double{hi} * bin) / bins);
  }
};

/// The same for integers and doubles, whose edges are doubles too. Integers often lie on edges, so
/// every value is compared with them, and none is `unsure`.
template <>
struct Binning<double> {
  double lo;
  double hi;
  double shrink;  ///< A half if the range is too wide for a double, and otherwise 1.
  double width;   ///< Of a bin, shrunk.
  int last;

  HOTLOOP_INLINE static Binning between(double lo, double hi, int bins) {
    const double shrink = is_finite(hi - lo) ? 1 : 0.5;
    return {lo, hi, shrink, (hi * shrink - lo * shrink) / bins, bins - 1};
  }

  /// The product is rounded by itself, as in NumPy. A plain one might be fused with the sum.
  HOTLOOP_INLINE double edge(int bin) const {
    return fma(static_cast<double>(bin), width, 0.0) + lo * shrink;
  }

  HOTLOOP_INLINE int estimate(double value) const {
    const bool counted = (value >= lo) & (value <= hi);
    const double shrunk = value * shrink, place = (shrunk - lo * shrink) / width;
    const int bin = static_cast<int>(place > 0 ? min_of(place, last) : 0);
    const int moved =
        shrunk < edge(bin) ? bin - 1 : min_of(shrunk < edge(bin + 1) ? bin : bin + 1, last);
    return counted ? (lo < hi ? moved : (last + 1) / 2) : uncounted;
  }

  HOTLOOP_INLINE int settle(double value, int) const { return estimate(value); }
  HOTLOOP_INLINE double edge(int bin, int) const { return edge(bin) / shrink; }
};

struct Histogram {
  Map map;
  Mask mask;
  Ends ends;
  MutableMap counts;  ///< Each channel's are one row.
  int bins;

  HOTLOOP_INLINE bool needs_extremes() const { return !ends.lo.given || !ends.hi.given; }
  HOTLOOP_INLINE uint64_t* counts_of(int64_t channel) const {
    return &counts.at<uint64_t>(channel, {});
  }

  template <class Real>
  HOTLOOP_INLINE Binning<Real> binning(int64_t channel, const Extremes* all) const {
    auto lo = static_cast<Real>(ends.lo.given ? ends.lo[channel]
                                              : value_of_wide_key(~all[channel].inverted_least));
    const auto hi = static_cast<Real>(ends.hi.given ? ends.hi[channel]
                                                    : value_of_wide_key(all[channel].greatest));
    if (ends.are_bad(channel)) lo = not_a_number<Real>;
    return lo == hi ? Binning<Real>::between(lo - 1, hi + 1, bins)
                    : Binning<Real>::between(lo, hi, bins);
  }
};

/// Throws for bad ends.
template <Isa isa>
void vet(Cpu<isa>, const Histogram& job) {
  for (int64_t channel = 0; channel < job.map.channels; ++channel) {
    if (job.ends.are_bad(channel))
      throw_bad_channel(histogram_site, job.map.in_batch(channel, job.map.channels), 0);
  }
}

template <Isa isa>
void run(Cpu<isa> cpu, const Histogram& job, Arena& arena);
void run(const Cuda& gpu, const Histogram& job, Arena& arena);

}  // namespace hotloop::match
