// Filter and refine: the exact search on tensor cores, for maps of many channels.
//
// Tensor cores multiply float16 far faster than a GPU multiplies float32, but too coarsely to name
// the winner. They can still rule out nearly every key. The prefilter scores all pairs from float16
// copies, and puts around each result an interval that is sure to hold the true similarity. A key
// whose interval lies wholly below another's cannot win:
//
//   key 0    [-----]      :               ruled out
//   key 1                 [-----]         listed; it sets the query's lower bound
//   key 2             [---:-]             listed
//            -------------+----------->   similarity
//                    lower bound
//
// The few keys on a query's list are then rescored from float32, which settles it. These are the
// two phases of the VA-file in Weber, Schek and Blott, "A Quantitative Analysis and Performance
// Study for Similarity-Search Methods in High-Dimensional Spaces" (1998), with float16 as the
// approximation.
//
// A list has a fixed capacity, and also collects keys while the lower bound is still low, so
// whether it overflows depends on timing. A query whose list overflows is therefore prefiltered
// again, starting from its final lower bound, and with a longer list if there is room. The lists
// that overflow then are the same on every run, and those queries are left to the float32 sweeps.
//
// No bound can separate exact ties, of which flat, tiled and padded maps are full. So key patches
// that repeat an earlier one are closed beforehand, and, except for l2, queries of zeros are
// settled. Neither holds where some keys are barred, in a search for later matches.
//
//   half_maps.cu                       the float16 copies, and what is known of their patches
//   filter_refine.cu                   the plan, and the rounds of filtering and refining
//   rounding.hpp                       the error bound
//   prefilter.cuh                      what the prefilter is, which an Index uses too
//   prefilter.cu, prefilter_hopper.cu  its kernel for any GPU, and for Hopper
//   patch_tiles.cuh                    its tiles for two maps, and how it tests them
#pragma once

#include <optional>

#include "match/search/exact/nearest.hpp"
#include "match/search/exact/prefilter.cuh"

namespace hotloop::match {

/// A patch's side says where the border cuts it, as 3 * vertical + horizontal. On each axis, 0
/// means that it loses its first taps, 1 its last, and 2 none. The filter takes cut patches only at
/// 3 x 3.
inline constexpr int sides = 9;
inline constexpr int uncut = sides - 1;

/// A pixel's number shares a word with a side or a hash, and that limits the size of the maps.
inline constexpr int pixel_bits = 28;

/// With a thread for each pixel, only blocks this small spread a usual map over a whole GPU.
inline constexpr int pixel_block = 64;

/// What the prefilter needs to turn the dot product s of two patches into a similarity. Each patch
/// supplies one term, a or b:
///
///   cosine    s / (a b + epsilon)   the term is the patch's norm
///   dot       the same              the term is 1
///   mean_dot  the same              the term is the square root of the number of taps
///   l2        s - a - b             the term is half the squared norm
///
/// The last is minus half the squared distance. A closed patch has NaN terms, which fail every
/// test.
struct alignas(16) PatchInfo {
  /// Indexed by the other patch's side, since the taps that it loses are left out of this one too.
  float terms[sides];
  /// The computed s of two patches is off by at most the product of their error factors.
  float error_factor;
  /// For a query, a similarity that its best key is known to reach. It is infinite once the query
  /// is closed or settled, so that no key is listed.
  float lower_bound;
  uint32_t side : 4;
  uint32_t pixel : pixel_bits;
};

/// A key on a query's list.
struct Candidate {
  float upper;  ///< No less than the upper end of the key's interval.
  int32_t pixel;
};

/// A map in float16, with what the filter knows of its pixels and patches.
///
/// The map is split into columns one strip wide, and strips that no open patch needs are skipped.
/// Row 0 is blank, and stands in for the strips that a tile lacks. Below it comes the map inside a
/// border of zeros, so that no tap needs a test. position(p) is the top left tap of the patch
/// centred on p. Its PatchInfo is `lead` rows lower, at the strip whose products complete the
/// patch.
struct HalfMap {
  struct Pixel {
    float energy;        ///< The sum of squares; NaN unless all are finite.
    float error_factor;  ///< This pixel's share of the square of a patch's error factor.
    uint64_t hash;       ///< Of the float32 values, for finding repeated patches.
  };

  BlockedMap exact;  ///< The float32 copy, for rescoring.
  Mask mask;
  PerItem<uint32_t> peak = {};  ///< The bits of the largest finite magnitude.
  int32_t columns = 0;
  int32_t pitch = 0;
  int32_t positions = 0;

  PerItem<uint4> values = {};       ///< [channel_blocks, positions, 8]
  PerItem<Pixel> pixels = {};       ///< [positions]
  PerItem<PatchInfo> patches = {};  ///< [positions]
  PerItem<uint8_t> open = {};       ///< [H, columns * strip_width] 1 if open and not yet settled.
  /// The strip list: the positions of the strips that open patches need, down each column in turn.
  PerItem<int32_t> strip_list = {};
  PerItem<int32_t> strip_count = {};

  /// The power of two that brings the peak to between 2^14 and 2^15, near the top of float16's
  /// range.
  HOTLOOP_INLINE float scale() const { return scale_for(*peak, 14, -126, 127); }
  HOTLOOP_INLINE int32_t position(Point p) const { return (p.y + 1) * pitch + p.x; }
  HOTLOOP_INLINE uint8_t& is_open(Point p) const { return open[p.y * columns * strip_width + p.x]; }
};

/// One run of the filter. Every kernel of it takes this as its argument.
struct FilterRefine {
  HalfMap query;
  HalfMap key;
  Metric metric;
  Border border;
  int32_t radius;
  int32_t step;
  int32_t taps;  ///< On each axis.
  /// How many rows are multiplied before the one that completes a patch. It is 2 for 3 x 3 patches
  /// of adjacent taps, which reuse the products of earlier rows, and 0 for others, which do not.
  int32_t lead;
  int32_t channel_blocks;
  Earlier earlier;
  float rounding = 0;  ///< From rounding_bound(): the relative error of adding up.

  uint32_t list_capacity = 0;
  PerItem<Candidate> lists = {};  ///< [H W, list_capacity]

  // These three are one allocation, which starts at first_copies and is cleared in one go.
  PerItem<uint32_t> list_lengths = {};  ///< [H W] These count the keys that did not fit, too.
  PerItem<uint32_t> unsettled = {};     ///< Set to 1 if any query is left to the sweeps.
  PerItem<uint64_t> first_copies = {};  ///< A hash table from a key patch to its first occurrence.
  uint32_t table_size = 0;

  /// Takes the filter's memory. Returns nothing for a search that it cannot do, or would not speed
  /// up.
  static std::optional<FilterRefine> plan(const Cuda& gpu, const Nearest& job, Arena& arena);

  /// Writes the settled queries' results to `job.best`, and narrows the job's masks to the patches
  /// that are still open. The maps' peaks must have been found.
  void run(const Cuda& gpu, Nearest& job) const;

  /// The first part of run(), which fills both HalfMaps.
  void prepare(const Cuda& gpu) const;

  HOTLOOP_INLINE float& lower_bound_of(uint32_t pixel) const {
    return query.patches[query.position(query.exact.map.point(pixel)) + lead * query.pitch]
        .lower_bound;
  }

  HOTLOOP_INLINE bool cuts() const { return border != Border::zero && radius > 0; }

  /// Cosine's epsilon, rescaled like the float16 copies. It is clamped so that a denominator and
  /// its reciprocal are normal floats, which cannot lose the winner. Raising it to 2^-100 moves a
  /// similarity by far less than the interval allows, since two error factors multiply to at least
  /// 2^-80. Where it is lowered to 2^100 it still dwarfs every product of norms, so all of the
  /// similarities change by the same factor.
  HOTLOOP_INLINE float scaled_epsilon() const {
    const double exact =
        metric == Metric::cosine ? cosine_epsilon * query.scale() * key.scale() : 0;
    return static_cast<float>(min_of(max_of(exact, 0x1p-100), 0x1p100));
  }
};

/// Calls `body(offset)` for each tap, with its offset from the top left one.
__device__ void for_each_tap(const FilterRefine& filter, auto body) {
#pragma unroll 1
  for (int y = 0; y < filter.taps; ++y) {
#pragma unroll 3
    for (int x = 0; x < filter.taps; ++x) body(Point{x * filter.step, y * filter.step});
  }
}

}  // namespace hotloop::match
