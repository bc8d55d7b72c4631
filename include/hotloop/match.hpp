// Patch matching on images and feature maps. This is the exact search; match/ has the others, what
// uses their results, and histograms.
//
// For the search, a map is float32 [C, H, W], with any strides. The patch at a position is the
// square of side `patch` centred there, across all channels; taps outside the map are zero.
#pragma once

#include <cstddef>
#include <cstdint>

#include "hotloop/core.hpp"
#include "hotloop/match/fields.hpp"
#include "hotloop/match/histograms.hpp"
#include "hotloop/match/local.hpp"

namespace hotloop::match {

struct NearestOptions {
  int patch = 3;  ///< Odd, and at most largest_patch.
  Metric metric = Metric::cosine;
};

/// For each patch of `query`, finds the best patch of `key`, comparing it with every one.
///
///   query  [C, H, W]
///   key    [C, H', W']
///   field  int32 [H, W, 2]: the best key position, as (x, y)
///   score  float32 [H, W]: its score
///
/// The float64 score of the key that is returned is within 5e-6 of the best: absolutely for cosine,
/// relative to the product of the patch norms for dot, and relative to the best distance for l2.
/// That holds at any overall scale, within three limits: values below 1e-30 times a map's largest
/// may count as zero, or for l2 differences below the lesser of that and 1e-9; a distance above
/// 1e57 counts as infinite; and the score that is stored may overflow float32. Among identical
/// patches, the first in row-major order wins. A score that is not finite never wins, and a query
/// with no other gets (-1, -1) and NaN.
///
/// A map may have up to 2^30 positions.
void nearest(const View& query, const View& key, const MutableView& field, const MutableView& score,
             const NearestOptions& options = {}, const Context& context = {});

/// A padded copy of each map, and a few words a position.
std::size_t nearest_workspace(const View& query, const View& key, const MutableView& field,
                              const MutableView& score, const NearestOptions& options = {});

}  // namespace hotloop::match
