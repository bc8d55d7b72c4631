// Patch matching on images and feature maps. This header declares the exact search. Those in match/
// declare the search of a bank of vectors, the approximate searches, the operations that use a
// field of matches, and histograms.
#pragma once

#include <cstddef>

#include "hotloop/core.hpp"
#include "hotloop/match/fields.hpp"
#include "hotloop/match/histograms.hpp"
#include "hotloop/match/index.hpp"
#include "hotloop/match/local.hpp"

namespace hotloop::match {

/// For each patch of `query`, finds the best patch of `key`, comparing it with every one.
///
/// The maps are [C, H, W] and [C, H', W']. Work on masked-out positions is skipped.
///
/// Scored in float64, the key that is returned is within 5e-6 of the best: absolutely for cosine,
/// relative to the product of the patch norms for dot, and relative to the best distance for l2.
/// That holds at any overall scale, with three limits:
///
///   - Values below 1e-30 times a map's largest may count as zero. For l2, so may differences
///     that are below both that and 1e-9.
///   - A distance above 1e57 counts as infinite.
///   - The score that is stored may overflow float32.
///
/// Among identical patches, the first in row-major order wins. A score that is not finite never
/// wins, and a query that has no finite score gets (-1, -1) and NaN.
///
/// A map may have up to 2^30 positions with its padding: (H + r + 1)(W + r + 4), for a patch of
/// radius r.
void nearest(const View& query, const View& key, const Matches& out,
             const Comparison& comparison = {}, const Context& context = {});

/// The workspace is linear in the maps: a padded float32 copy of each, and a few words a position.
/// With 16 channels or more, a GPU makes further copies. If the channels are a multiple of 64, all
/// of it comes to less than four times both maps in float32, their padding included.
std::size_t nearest_workspace(const View& query, const View& key,
                              const Comparison& comparison = {});

struct RankingOptions {
  /// Each later match is more than this many pixels, in x or in y, from every better one.
  int exclude_radius = 0;
  /// Keeps a match only if the query is that key's own best, in the search the other way.
  bool mutual = false;
};

/// `nearest` for the k best, up to most_neighbours. The field is [k, H, W, 2] and the score
/// [k, H, W], after any batch axis. A place with no match gets (-1, -1) and NaN. Each of a few
/// places takes one search, and `mutual` one more. More places are picked from the scores of all
/// pairs, of which the workspace holds a part at a time.
void k_nearest(const View& query, const View& key, const Matches& out,
               const RankingOptions& options = {}, const Comparison& comparison = {},
               const Context& context = {});

std::size_t k_nearest_workspace(const View& query, const View& key, const Matches& out,
                                const RankingOptions& options = {},
                                const Comparison& comparison = {});

}  // namespace hotloop::match
