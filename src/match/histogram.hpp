// histogram, as its back ends see it, and the ranges that it shares with remap.
#pragma once

#include "core/arena.hpp"
#include "core/backend.hpp"
#include "hotloop/match/histograms.hpp"
#include "match/maps.hpp"

namespace hotloop::match {

/// One end of every channel's range.
struct End {
  bool given = false;
  float all = 0;
  SpacedSource each;  ///< If not null, in place of `all`.

  HOTLOOP_INLINE float operator[](int64_t channel) const {
    return each.data != nullptr ? *each.at<float>(channel) : all;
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

Ends check_ends(Call& call, const std::optional<Bound>& lo, const std::optional<Bound>& hi,
                int64_t channels);
int check_bins(const Call& call, const Argument& counts, int64_t channels);

/// The position of the fault is a channel. Its value is 0 for bad ends, or else a bad count.
[[noreturn]] void throw_bad_channel(const FaultSite& site, int64_t channel, int64_t value);

inline constexpr FaultSite histogram_site{"match.histogram", "lo", "", throw_bad_channel};

/// The least and the greatest finite value so far. Both words only rise, from 0 for none.
struct Extremes {
  uint32_t inverted_least;
  uint32_t greatest;

  HOTLOOP_INLINE static Extremes of(float least, float greatest) {
    return least <= greatest ? Extremes{~key_of(least), key_of(greatest)} : Extremes{};
  }
};

/// Finds a channel's bins.
struct alignas(16) Binning {
  float lo;
  float hi;
  float start;
  float span;
  float shrink;  ///< What values are multiplied by first, which `start` and `span` have been.

  HOTLOOP_INLINE static Binning between(float lo, float hi) {
    if (lo == hi)
      return {lo, hi, -1, 2, 0};  // Beyond 2^24, moving them out by 1 leaves them equal.
    const float shrink = is_finite(hi - lo) ? 1 : 0.5F;
    return {lo, hi, shrink * lo, shrink * hi - shrink * lo, shrink};
  }

  /// -1 if the value is not counted.
  HOTLOOP_INLINE int bin(float value, int bins) const {
    const float above = shrink * value - start;
    // A GPU divides 0 by a slow path, and half of a rectified map is lo.
    const float place =
        (above == 0 ? span : above) / span * static_cast<float>(above == 0 ? 0 : bins);
    return value >= lo && value <= hi ? lesser(static_cast<int>(place), bins - 1) : -1;
  }
};

struct Histogram {
  Map map;
  Mask mask;
  Ends ends;
  SpacedSink counts;
  int bins;

  HOTLOOP_INLINE bool needs_extremes() const { return !ends.lo.given || !ends.hi.given; }

  HOTLOOP_INLINE Binning binning(int64_t channel, const Extremes* all) const {
    float lo = ends.lo.given ? ends.lo[channel] : value_of_key(~all[channel].inverted_least);
    const float hi = ends.hi.given ? ends.hi[channel] : value_of_key(all[channel].greatest);
    if (ends.are_bad(channel)) lo = not_a_number<float>;
    return lo == hi ? Binning::between(lo - 1, hi + 1) : Binning::between(lo, hi);
  }
};

template <Isa isa>
void run(Cpu<isa> cpu, const Histogram& job, Arena& arena);
void run(const Cuda& gpu, const Histogram& job, Arena& arena);

}  // namespace hotloop::match
