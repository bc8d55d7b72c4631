// Searches that try some of the keys, and the table of all scores. See fields.hpp for maps, masks
// and fields.
//
// Sums are float32, and are taken again in float64 where they overflow or nearly underflow. A pair
// is closed if a mask or `same_side` excludes it. A closed pair never wins, nor does a score that
// is not finite. A query that has nothing else gets (-1, -1) and NaN, and so does one whose entry
// in the starting field was (-1, -1).
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "hotloop/core.hpp"

namespace hotloop::match {

enum class Metric : std::uint8_t {
  cosine,    ///< dot / (the product of the two patches' norms + 1e-9)
  dot,       ///< The sum of products over the patch.
  mean_dot,  ///< dot / the number of taps that count
  l2,        ///< The squared distance. The lowest wins.
};

enum class Border : std::uint8_t {
  zero,     ///< Taps outside a map are zero vectors.
  overlap,  ///< Only taps inside both maps count, in norms too.
  /// As overlap, but a key within a patch's radius of a border is open only to queries that are
  /// within it of the same border.
  same_side,
};

inline constexpr int largest_patch = 61;

/// How two patches are compared. A patch's taps are the pixels of it that are read.
struct Comparison {
  int patch = 3;  ///< Odd, and at most largest_patch.
  Metric metric = Metric::cosine;
  Border border = Border::zero;
  int step = 1;  ///< With radius r, the taps are at -r, -r + step and so on up to r, on both axes.
  std::optional<View> query_mask = {};
  std::optional<View> key_mask = {};
};

struct Matches {
  MutableView field;  ///< int32 [H, W, 2]
  MutableView score;  ///< float32 [H, W]
};

/// The best key within ±radius_x and ±radius_y of each query's match in `field`. On a tie that
/// match stays, or else the first in row-major order wins.
void search_window(const View& query, const View& key, const View& field, const Matches& out,
                   int radius_x, int radius_y, const Comparison& comparison = {},
                   const Context& context = {});

struct RandomOptions {
  std::optional<View> field = {};  ///< Where to start; by default, at random.
  std::optional<int> radius = {};  ///< Of the first random window; by default, the whole key.
  int iterations = 10;
  std::uint64_t seed = 0;
};

/// An approximate search by PatchMatch (Barnes, Shechtman, Finkelstein and Goldman, 2009).
///
/// In each iteration, a query tries the matches of its four neighbours at distances of 8, 4, 2 and
/// 1, shifted back by that distance. It then tries one random key in each of a series of windows
/// around its best match, which halve from `radius` to 1. No score gets worse, and the seed fixes
/// the result.
///
/// A query starts from a key that is open to it, if there is any. A closed one in `field` is
/// replaced at random, unless `iterations` is 0.
void search_random(const View& query, const View& key, const Matches& out,
                   const RandomOptions& options = {}, const Comparison& comparison = {},
                   const Context& context = {});

/// `out` is float32 [H W, H' W']: the score of every pair, or `fill` for a closed one.
void scores(const View& query, const View& key, const MutableView& out, float fill = -1,
            const Comparison& comparison = {}, const Context& context = {});

/// The workspace of any of the three holds a float32 copy of each map, 48 bytes for each query, and
/// 1 for each key. If only a mask or a field has a batch axis, give one to `query` for this, with a
/// stride of 0.
std::size_t search_workspace(const View& query, const View& key);

/// With this larger workspace, or with none given, `scores` shares products between pairs as
/// `nearest` does, and is many times quicker. Its last bits then differ.
std::size_t scores_workspace(const View& query, const View& key, const Comparison& comparison = {});

}  // namespace hotloop::match
