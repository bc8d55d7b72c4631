// The exact search, as its back ends see it.
//
// A patch's score is a sum of shifted one-pixel scores. So take a run of query positions and a run
// of key positions, and multiply them over the channels into a tile. Summing along the tile's
// diagonals gives the horizontal taps. For the vertical taps, move both runs down a row at a time
// and add the last three tiles: a 3 x 3 search then costs what a 1 x 1 search does. Other patch
// sizes fold their rows into the product's depth instead.
//
// All of it is float32, and every pair of patches is summed in the same order wherever it falls in
// a tile, so identical patches get identical scores.
#pragma once

#include "core/backend.hpp"
#include "core/strided.hpp"
#include "hotloop/match.hpp"
#include "match/packed.hpp"

namespace hotloop::match {

inline constexpr int tile_queries = 64;
inline constexpr int tile_keys = longest_run;

/// Products are summed in blocks of this many, which is what keeps the error within the promise.
inline constexpr int block_depth = 64;

/// Where one tile goes: down some rows of the query, and as many rows around the key's cycle.
struct Walk {
  int32_t query_x;
  int32_t key_start;  ///< The key run that faces query row 0.
  int32_t first_row;
  int32_t end_row;
};

struct Nearest {
  Packed query;
  Packed key;
  Sink field;
  Sink score;
  int patch;
  Metric metric;

  int32_t band_rows = 0;     ///< The query's rows are cut into bands, to make enough walks.
  uint64_t* best = nullptr;  ///< [H, W] Candidates; 0 for none.

  /// `best`, and the two peaks that follow it, must start at zero. Returns the bytes to clear.
  HOTLOOP_INLINE std::size_t take_memory(Arena& arena) {
    query.take_memory(arena);
    key.take_memory(arena);
    best = arena.take<uint64_t>(queries() + 1);
    if (!arena.sizing()) {
      query.peak = reinterpret_cast<uint32_t*>(best + queries());
      key.peak = query.peak + (metric == Metric::l2 ? 0 : 1);  // A difference needs one scale.
    }
    return (queries() + 1) * sizeof(uint64_t);
  }

  HOTLOOP_INLINE int64_t queries() const { return int64_t{query.height} * query.width; }
  HOTLOOP_INLINE int summed_rows() const { return patch == 3 ? 3 : 1; }
  HOTLOOP_INLINE int folded_rows() const { return patch / summed_rows(); }

  /// How many of a run's positions have all their horizontal taps in it.
  HOTLOOP_INLINE int complete(int run) const {
    return (run - patch + 1) / run_alignment * run_alignment;
  }

  HOTLOOP_INLINE int64_t query_runs() const {
    return ceil_div(query.width, complete(tile_queries));
  }
  HOTLOOP_INLINE int64_t key_runs() const {
    return key.height > 0 ? ceil_div(key.length, complete(tile_keys)) : 0;
  }
  HOTLOOP_INLINE int64_t walks() const {
    return query_runs() * key_runs() * ceil_div(query.height, band_rows);
  }

  /// Neighbouring walks share their key runs, which keeps the key's busy part in the cache.
  HOTLOOP_INLINE Walk walk(int64_t number) const {
    const auto first_row = static_cast<int32_t>(number / (query_runs() * key_runs()) * band_rows);
    return {static_cast<int32_t>(number % query_runs() * complete(tile_queries)),
            static_cast<int32_t>(number / query_runs() % key_runs() * complete(tile_keys)),
            first_row, lesser(first_row + band_rows, query.height)};
  }

  /// Sets band_rows for a machine that runs `at_once` walks at a time.
  void choose_bands(int at_once);

  /// The 1e-9 in cosine's divisor, at the packed maps' scale.
  HOTLOOP_INLINE float cosine_floor() const {
    const double floor = 1e-9 * query.scale() * key.scale();
    return static_cast<float>(greater(floor, 0x1p-120));
  }

  /// What is maximised, from a patch pair's sum. NaN where the key is no patch, or is not finite.
  template <class Floats>
  HOTLOOP_INLINE Floats merit(Floats sum, float query_norm, Floats key_norm, float floor) const {
#ifdef __CUDA_ARCH__
    // Two units in the last place, with none of the exact division's branches.
    if (metric == Metric::cosine) return __fdividef(sum, query_norm * key_norm + floor);
#else
    if (metric == Metric::cosine) return sum / (query_norm * key_norm + floor);
#endif
    return (metric == Metric::l2 ? -sum : sum) + zero_if_finite(key_norm) + zero_if_finite(sum);
  }

  /// Finite merits, mapped to positive integers in the same order.
  HOTLOOP_INLINE static uint32_t rank_of(float merit) {
    const auto bits = bits_as<uint32_t>(merit + 0.0F);  // -0 becomes 0.
    return bits >> 31 != 0 ? ~bits : bits | 0x80000000;
  }

  /// The greatest candidate is the best merit at the first position, so an atomic maximum finds
  /// the same winner in any order.
  HOTLOOP_INLINE static uint64_t candidate(uint32_t rank, int32_t key_position) {
    return uint64_t{rank} << 32 | ~static_cast<uint32_t>(key_position);
  }

  /// Turns one query's best candidate into its outputs.
  HOTLOOP_INLINE void finish(int64_t item) const {
    const bool found = best[item] != 0;
    const auto position = static_cast<int32_t>(~best[item]);
    *field.at<int32_t>(2 * item) = found ? position % key.pitch : -1;
    *field.at<int32_t>(2 * item + 1) = found ? position / key.pitch : -1;

    const auto rank = static_cast<uint32_t>(best[item] >> 32);
    double value = bits_as<float>(rank >> 31 != 0 ? rank & 0x7FFFFFFF : ~rank);
    if (metric != Metric::cosine) value /= double{query.scale()} * key.scale();
    if (metric == Metric::mean_dot) value /= patch * patch;
    if (metric == Metric::l2) value = 0 - value;
    *score.at<float>(item) = found ? static_cast<float>(value) : not_a_number<float>;
  }
};

template <Isa isa>
void run(Cpu<isa> cpu, const Nearest& request, Arena& arena);
void run(const Cuda& gpu, const Nearest& request, Arena& arena);

}  // namespace hotloop::match
