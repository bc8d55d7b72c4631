// The exact search, which compares every query patch with every key patch. Start reading here.
//
// The inputs are two maps, the query and the key: images with any number of channels. A patch is a
// square grid of pixels, its taps, around one position. "A query" or "a key" is one such patch.
//
// The score of two patches is built from a sum of one-pixel scores over the taps, and neighbouring
// pairs share most of those terms. So take a run of consecutive query positions and a run of key
// positions, and multiply them over the channels into a tile of one-pixel scores. A row of taps is
// then a piece of a diagonal:
//
//             key
//             0 1 2 3 4
//   query  0  . x . . .     The three x add up to one row of the score of the 3 x 3 patches
//          1  . . x . .     that start at query 0 and at key 1.
//          2  . . . x .
//
// A sweep moves both runs down their maps a row at a time, and adds the diagonal sums of the last
// few rows to get whole patches. Where a kernel keeps those rows, a large patch takes about as many
// products as a single pixel. Sweeps work in float32, and sum every pair in the same order wherever
// it falls in a tile, so identical patches get identical scores.
//
// A patch is open if it takes part in the search, and closed if something, such as a mask, rules it
// out. It is cut if it reaches past its map and the border rule leaves those taps out. A query is
// settled once its answer is known.
//
//   packed.hpp              the copy of a map that the sweeps read
//   packing.hpp             how a CPU makes it
//   nearest.cpu.cpp         the sweeps on a CPU
//   nearest.cu              the order of the work on a GPU
//   diagonals.cu, tiles.cu  the sweeps on a GPU, for few channels and for any number
//   unfolded.cu             a plain product in their place, for pixels and tables of small patches
//   table.cuh               how all three write a table of scores
//   selection.hpp           the k best, from a table that the sweeps fill
//   filter_refine.cuh       a faster way on tensor cores, which a GPU tries first on maps of many
//                           channels; the sweeps get only the queries that it could not settle
#pragma once

#include "core/backend.hpp"
#include "match/search/exact/packed.hpp"

#ifdef __CUDACC__
#include "core/cuda/ptx.cuh"
#endif

namespace hotloop::match {

/// A GPU reads runs 16 bytes at a time, so they start on multiples of this many floats.
inline constexpr int run_alignment = 4;

/// Products are summed this many channels at a time, and then those sums are added. One long
/// float32 sum would gather more rounding error than hotloop/match.hpp allows.
inline constexpr int block_depth = 64;

/// One unit of work: a run of queries goes down some rows, and a run of keys goes down with it,
/// wrapping from the key's last row to its first. In any one query row, the sweeps' key runs
/// together cover the whole key.
struct Sweep {
  int32_t query_x;
  int32_t key_start;  ///< The position of the key run that faces query row 0.
  int32_t first_row;
  int32_t end_row;
};

/// The rectangle of queries that the sweeps cover.
struct Window : Extent {
  Point first = {};

  /// Its queries are numbered in row-major order.
  HOTLOOP_INLINE int32_t number_of(Point q) const { return pixel({q.x - first.x, q.y - first.y}); }
  HOTLOOP_INLINE Point query_at(int32_t number) const {
    return {first.x + point(number).x, first.y + point(number).y};
  }
};

/// Sweeps that carry nothing from one row to the next need not follow the map's rows, whose ends
/// would leave tiles partly empty. The window's positions, gaps included, are then cut afresh into
/// rows of whole runs.
struct Reflow : Extent {
  int32_t first = 0;  ///< The window's first position, and one past its last.
  int32_t end = 0;
};

/// A few best take a search each, in which the keys near a query's better matches are barred to it.
/// Few pairs could win at all, so kernels ask about those alone.
struct Earlier {
  Map field;  ///< Of the best matches. Each next field is `stride` further on.
  int64_t stride = 0;
  int32_t count = 0;
  int32_t radius = 0;

  HOTLOOP_INLINE bool bars(Point q, Point k) const {
    const int32_t* match = &field.at<int32_t>(0, q);
    bool near = false;
    HOTLOOP_ROLLED
    for (int32_t place = 0; place < count; ++place, match += stride)
      near |= max_of(magnitude(match[0] - k.x), magnitude(match[field.channel_stride] - k.y)) <=
                  radius &&
              match[0] >= 0;
    return near;
  }
};

/// The job of one search, with the formulas that every kernel of sweeps shares.
struct Nearest {
  PatchScorer scorer;
  Packed query;
  Packed key;
  MutableMap field = {};
  MutableMap score = {};
  Earlier earlier = {};

  Window window;
  Reflow reflow = {};  ///< It has no width unless it is in use.

  /// The sweeps find no winners, but fill a table with a row for each query of the window, and a
  /// column for each key. It holds scores, or if the job `ranks` similarities, for a Selection.
  bool fills_table = false;
  bool ranks = false;
  MutableMap table = {};
  float fill = 0;
  PerItem<uint32_t> declined;  ///< Gets 1 if the table was not filled, and otherwise 0.

  int32_t query_run = 0;  ///< How many query patches a tile scores.
  int32_t key_run = 0;    ///< How many keys it scores each of them against.
  int32_t band_rows = 0;  ///< The query's rows are split into bands, to make enough sweeps.
  /// [H, W] Each query's greatest candidate() so far, or 0 for none.
  PerItem<uint64_t> best;
  PerItem<uint32_t> unsettled;  ///< If the filter ran: 0 if it settled every query.

  explicit Nearest(const PatchScorer& scorer);

  /// Takes `best`, and one more word for the maps' peaks. They must be cleared before the search.
  void take_results(Arena& arena);

  /// Sets `reflow`, once the runs' lengths are set. The window must be whole rows, or part of one.
  void reflow_window();

  /// Sets band_rows so that the sweeps end soonest, once the runs' lengths are set. The machine
  /// runs `at_once` sweeps at a time, and each multiplies `lead` rows before its first patch is
  /// complete.
  void choose_bands(int at_once, int lead);

  /// Whether the sweeps have nothing to do. They decline a table of huge values, since scaling
  /// those down could flush the scores of ordinary ones, and a table owes each pair its own
  /// precision.
  HOTLOOP_INLINE bool is_settled() const {
    if (fills_table) return !ranks && max_of(*query.peak, *key.peak) >= bits_as<uint32_t>(0x1p36F);
    return unsettled != nullptr && *unsettled == 0;
  }

  /// On each axis: how many taps there are, and how far the last is from the first.
  HOTLOOP_INLINE int taps() const { return 2 * scorer.radius / scorer.step + 1; }
  HOTLOOP_INLINE int span() const { return (taps() - 1) * scorer.step; }

  /// The rows that the sweeps go down.
  HOTLOOP_INLINE Window course() const { return reflow.width > 0 ? Window{reflow} : window; }

  HOTLOOP_INLINE int64_t query_runs() const { return ceil_div(course().width, query_run); }
  HOTLOOP_INLINE int64_t key_runs() const {
    return key.map.pixels() > 0 ? ceil_div(key.length, key_run) : 0;
  }
  HOTLOOP_INLINE int64_t sweeps() const {
    return query_runs() * key_runs() * ceil_div(course().height, band_rows);
  }

  /// Sweeps with neighbouring numbers share a key run, so those that run together find it cached.
  HOTLOOP_INLINE Sweep sweep(int64_t number) const {
    const auto first_row = static_cast<int32_t>(number / (query_runs() * key_runs()) * band_rows);
    const Window rows = course();
    return {rows.first.x + static_cast<int32_t>(number % query_runs() * query_run),
            static_cast<int32_t>(number / query_runs() % key_runs() * key_run),
            rows.first.y + first_row, rows.first.y + min_of(first_row + band_rows, rows.height)};
  }

  /// The position of a sweep's query run in row `y`.
  HOTLOOP_INLINE int32_t query_start(const Sweep& sweep, int32_t y) const {
    return reflow.first + y * (reflow.width > 0 ? reflow.width : query.pitch) + sweep.query_x;
  }

  /// How many positions of that run are the window's. It is not positive past a reflow's end.
  HOTLOOP_INLINE int queries_in(const Sweep& sweep, int32_t y = 0) const {
    return min_of(query_run, reflow.width > 0 ? reflow.end - query_start(sweep, y)
                                              : window.first.x + window.width - sweep.query_x);
  }

  /// Calls `body()` with the window at each place in turn, until it has covered the query.
  template <class Body>
  void for_each_window(Body body) {
    const Extent most = window, all = query.map;
    for (int32_t y = 0; y < all.height; y += most.height) {
      for (int32_t x = 0; x < all.width; x += most.width) {
        window = {{min_of(most.height, all.height - y), min_of(most.width, all.width - x)}, {x, y}};
        body();
      }
    }
  }

  HOTLOOP_INLINE float& cell(Point q, int32_t key_pixel) const {
    return table.at<float>(0, {key_pixel, window.number_of(q)});
  }

  /// Whether row `y` of a sweep, `keys` wide, may hold an open pair. If not, it can be skipped.
  HOTLOOP_INLINE bool is_wanted(const Sweep& sweep, int32_t y, int keys) const {
    if (queries_in(sweep, y) <= 0) return false;
    return fills_table || (query.is_busy(query_start(sweep, y), queries_in(sweep, y)) &&
                           key.is_busy(key.below(sweep.key_start, y), keys));
  }

  HOTLOOP_INLINE bool is_barred(Point q, int32_t key_position) const {
    return earlier.count > 0 && earlier.bars(q, key.point(key_position));
  }

  /// Turns a pair's sum over the taps into its similarity: the score at the packed maps' scale,
  /// negated for l2 so that greater is always better. It is not finite for a pair that cannot win.
  struct Similarity {
    bool cosine;
    float epsilon;  ///< Cosine's epsilon, at the packed maps' scale.
    float weight;   ///< Multiplies the sum, for the other metrics.

    /// The norms must be real ones, not Packed::cut. A closed patch's is NaN, and so is the result.
    template <class Floats>
    HOTLOOP_INLINE Floats operator()(Floats sum, float query_norm, Floats key_norm) const {
#ifdef __CUDA_ARCH__
      // This is within two units in the last place, and has none of exact division's branches.
      if (cosine) return __fmul_rn(sum, gpu::fast_reciprocal(fmaf(query_norm, key_norm, epsilon)));
#else
      if (cosine) return sum / (query_norm * key_norm + epsilon);
#endif
      return sum * weight + zero_if_finite(key_norm + zero_if_finite(query_norm)) +
             zero_if_finite(sum);
    }
  };

  HOTLOOP_INLINE Similarity similarity() const {
    const double epsilon = cosine_epsilon * query.scale() * key.scale();
    const float mean = scorer.metric == Metric::mean_dot ? 1.0F / (taps() * taps()) : 1;
    return {scorer.metric == Metric::cosine, static_cast<float>(max_of(epsilon, 0x1p-120)),
            scorer.metric == Metric::l2 ? -1 : mean};
  }

  /// Whether both patches are open and either is cut, given their norms.
  HOTLOOP_INLINE static bool is_cut(float query_norm, float key_norm) {
    return (query_norm == Packed::cut && key_norm >= Packed::cut) ||
           (key_norm == Packed::cut && query_norm >= Packed::cut);
  }

  /// The similarity of such a pair. Only the taps inside both maps count, so the norms, or the
  /// number of taps, must be worked out for this pair alone.
  HOTLOOP_INLINE float cut_similarity(Similarity similarity, float sum, Point q, Point k) const {
    if (!scorer.may_face(q, k)) return not_a_number<float>;
    const Packed::Taps a = query.taps_inside(q);
    const Packed::Taps b = key.taps_inside(k);
    const Packed::Taps both{{max_of(a.first.x, b.first.x), max_of(a.first.y, b.first.y)},
                            {min_of(a.last.x, b.last.x), min_of(a.last.y, b.last.y)}};
    if (similarity.cosine) return similarity(sum, query.norm(q, both), key.norm(k, both));
    if (scorer.metric == Metric::mean_dot) {
      const auto count = [&](int32_t first, int32_t last) {
        return last < first ? 0 : (last - first) / scorer.step + 1;
      };
      similarity.weight =
          1.0F / (count(both.first.x, both.last.x) * count(both.first.y, both.last.y));
    }
    return similarity(sum, 0.0F, 0.0F);
  }

  /// Packs a similarity and a key into one integer. The greatest has the best similarity and, among
  /// equals, the first key, so an atomic maximum finds the same winner in any order.
  HOTLOOP_INLINE static uint64_t candidate(float similarity, int32_t key_position) {
    return is_finite(similarity) ? ranking(similarity, key_position) : 0;
  }

  /// The ratio of a similarity to the score that it stands for.
  HOTLOOP_INLINE double similarity_scale() const {
    if (scorer.metric == Metric::cosine) return 1;
    return (scorer.metric == Metric::l2 ? -1.0 : 1.0) * query.scale() * key.scale();
  }

  /// Turns a similarity into its score. One float might not hold the product of the two factors.
  struct Unscale {
    float first;
    float second;

    template <class Floats>
    HOTLOOP_INLINE Floats operator()(Floats similarity) const {
      return similarity * first * second + 0;
    }
  };

  HOTLOOP_INLINE Unscale unscale() const {
    if (ranks || scorer.metric == Metric::cosine) return {1, 1};
    return {(scorer.metric == Metric::l2 ? -1 : 1) / query.scale(), 1 / key.scale()};
  }

  /// The table's entry for a pair whose similarity is not finite.
  HOTLOOP_INLINE float odd_score(float sum, float query_norm, float key_norm, Point q,
                                 Point k) const {
    const bool is_open = query_norm >= Packed::cut && key_norm >= Packed::cut;
    if (!is_open || !scorer.may_face(q, k)) return ranks ? not_a_number<float> : fill;
    return scorer.metric == Metric::cosine || is_finite(sum) ? not_a_number<float> : sum;
  }

  /// Turns one query's best candidate into its outputs.
  HOTLOOP_INLINE void finish(int32_t pixel) const {
    if (fills_table) {
      if (pixel == 0) *declined = is_settled() ? 1 : 0;
      return;
    }
    const uint64_t own = best[pixel];
    report(query.map.point(pixel), earlier.count,
           own != 0 ? key.point(static_cast<int32_t>(index_of(own))) : Point{-1, -1}, own);
  }

  /// Writes one of a query's places.
  HOTLOOP_INLINE void report(Point q, int32_t place, Point match, uint64_t winner) const {
    (&field.at<int32_t>(0, q))[place * earlier.stride] = match.x;
    (&field.at<int32_t>(1, q))[place * earlier.stride] = match.y;
    score.at<float>(place, q) = winner != 0
                                    ? static_cast<float>(value_of(winner) / similarity_scale() + 0)
                                    : not_a_number<float>;
  }
};

template <Isa isa>
void run(Cpu<isa> cpu, const Nearest& request, Arena& arena);
void run(const Cuda& gpu, const Nearest& request, Arena& arena);

}  // namespace hotloop::match
