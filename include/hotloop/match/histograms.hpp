// Histograms of a map's channels, and changing a map's values to fit a histogram or another map's
// distribution. See fields.hpp for maps, masks and batches.
//
// These maps may also be float64 or of any integer type, and are then worked on in float64.
#pragma once

#include <cstddef>
#include <optional>
#include <variant>

#include "hotloop/core.hpp"

namespace hotloop::match {

/// One end of a range: a number for all channels, or float32 or float64 [C]. For a map of
/// float32 or narrower floats it is rounded to float32. Ends that are not finite, or are
/// the wrong way round, are a ValueError; a GPU reports that as it does a bad index.
using Bound = std::variant<float, View, double>;

inline constexpr int most_bins = 1 << 24;

struct HistogramOptions {
  std::optional<Bound> lo = {};  ///< By default, the channel's least finite value in the mask.
  std::optional<Bound> hi = {};  ///< By default, its greatest.
  std::optional<View> mask = {};
};

/// `counts` is int64 [C, bins], contiguous along bins. Bin k starts at the float32 or float64
/// nearest to lo + k (hi - lo) / bins, as in NumPy, and the last includes hi. Every device gives
/// the same counts. Values outside [lo, hi], and NaN, are not counted. Where lo = hi, each moves
/// out by 1.
void histogram(const View& x, const MutableView& counts, const HistogramOptions& options = {},
               const Context& context = {});

std::size_t histogram_workspace(const View& x, const MutableView& counts,
                                const HistogramOptions& options = {});

struct RemapOptions {
  std::optional<View> mask = {};
};

/// Gives the values of `x` in the mask the histogram `counts`, int64 [C, bins], each from 0 to
/// 2^38.
///
/// Scale the counts to h, which sums to the n values that are not NaN, and let c be its running
/// sum. The value of rank r, with ties by position, lies in the bin b with c[b - 1] <= r < c[b],
/// and becomes lo + (b + (r - c[b - 1]) / h[b]) (hi - lo) / bins. Values outside the mask, NaN, and
/// channels with no counts pass through. An integer is rounded down, but stays in its bin if it
/// can.
void remap(const View& x, const View& counts, const Bound& lo, const Bound& hi,
           const MutableView& out, const RemapOptions& options = {}, const Context& context = {});

/// About 16 bytes for each value and 24 for each bin. On the CPU that is only for one channel, or
/// if they are small for one on each thread.
std::size_t remap_workspace(const View& x, const View& counts, const MutableView& out,
                            const RemapOptions& options = {});

struct MatchHistogramsOptions {
  std::optional<View> source_mask = {};
  std::optional<View> reference_mask = {};
};

/// Gives each value of `source` in its mask the reference's value at the same quantile,
/// interpolating between the reference's distinct values. Equal values stay equal.
///
/// The maps' types may differ. `out` has the source's type, and integers are rounded to
/// nearest and clamped. NaN is left out and kept, and a channel with no reference passes through.
void match_histograms(const View& source, const View& reference, const MutableView& out,
                      const MatchHistogramsOptions& options = {}, const Context& context = {});

/// The workspace is as for remap, for each of the two maps.
std::size_t match_histograms_workspace(const View& source, const View& reference,
                                       const MutableView& out,
                                       const MatchHistogramsOptions& options = {});

}  // namespace hotloop::match
