// The prefilter's tiles for two maps: the order of the work, and the test of a tile. prefilter.cuh
// explains tiles, steps and stages.
//
// From one step to the next, every strip gives way to the next on its strip list, which within a
// column is the row below. Patches of 3 x 3 adjacent taps then share work in both directions:
//
//   pixels   0 1 2 3 4 5 6 7 8 9    A strip is loaded with two more pixels, and multiplied
//   shift 0  [-------------]        three times, a pixel further on each time. That sums
//   shift 1    [-------------]      one row of taps for eight patches. Adding the last
//   shift 2      [-------------]    three steps' tiles then sums the rows.
//
// Other patches share nothing: each of their taps is loaded as stages of its own.
//
// A tile's query strips are neighbours on their strip list, so a step needs only one that is new to
// the cache. Its key strips are spread evenly over theirs, so a query samples the whole key early,
// and its lower bound rises before many keys are listed.
#pragma once

#include "core/atomic.hpp"
#include "match/search/exact/filter_refine.cuh"

namespace hotloop::match {

struct TilePatches {
  PatchInfo queries[tile_side];
  PatchInfo keys[tile_side];
};

/// Says which strips a block multiplies at each of its steps.
///
/// The query's strip list is split into windows of 16 strips, and the key's into 16 parts of `turn`
/// strips. A window takes `turn` steps. At step s, the tile's i-th strips are
///
///   query   16 * window + i + s, wrapping around the padded list
///   key     turn * i + s
///
/// For any s the windows together cover the query, so every pair of strips meets exactly once. A
/// block takes whole windows while there are enough for all, which keeps the blocks on the same
/// keys at about the same time, and then an equal share of the steps that are left. Wherever it
/// starts, it first takes `lead` extra steps for the rows above.
class Steps {
 public:
  __device__ explicit Steps(const FilterRefine& filter)
      : lead_(filter.lead),
        queries_(*filter.query.strip_count),
        keys_(*filter.key.strip_count),
        turn_(ceil_div(keys_, tile_strips)) {
    const int32_t each = windows() / static_cast<int32_t>(gridDim.x);
    if (each == 0 || turn_ == 0) {
      share_the_rest();
    } else {
      start(int64_t{blockIdx.x} * each * turn_, int64_t{each} * turn_);
    }
  }

  __device__ bool more() const { return left_ > 0; }

  /// Whether this step completes patches. The extra steps at a start do not.
  __device__ bool is_complete() const { return lead_left_ == 0; }

  __device__ void advance() {
    ++step_;
    if (lead_left_ > 0) {
      --lead_left_;
    } else if (--left_ == 0) {
      if (!sharing_) share_the_rest();
    } else if (step_ == turn_) {
      ++window_;
      step_ = -lead_;
      lead_left_ = lead_;
    }
  }

  /// A strip's position. Past either end of a strip list it is the blank row's.
  __device__ int32_t query(const FilterRefine& filter, int strip) const {
    const auto cycle = static_cast<uint32_t>(windows() * tile_strips);
    const uint32_t index = (window_ * tile_strips + strip + step_ + cycle) % cycle;
    return index < static_cast<uint32_t>(queries_) ? filter.query.strip_list[index] : 0;
  }

  __device__ int32_t key(const FilterRefine& filter, int strip) const {
    const int32_t index = strip * turn_ + step_;
    return index >= 0 && index < keys_ ? filter.key.strip_list[index] : 0;
  }

 private:
  __device__ int32_t windows() const { return ceil_div(queries_, tile_strips); }

  __device__ void start(int64_t first, int64_t count) {
    left_ = count;
    if (count == 0) return;
    window_ = static_cast<int32_t>(first / turn_);
    step_ = static_cast<int32_t>(first % turn_) - lead_;
    lead_left_ = lead_;
  }

  __device__ void share_the_rest() {
    sharing_ = true;
    const int64_t rest = int64_t{windows() % gridDim.x} * turn_;
    const int64_t share = ceil_div(rest, gridDim.x);
    const int64_t before = min_of(blockIdx.x * share, rest);
    start(int64_t{windows()} * turn_ - rest + before, min_of(share, rest - before));
  }

  int lead_;
  int32_t queries_;
  int32_t keys_;
  int32_t turn_;
  int32_t window_ = 0;
  int32_t step_ = 0;
  int lead_left_ = 0;
  bool sharing_ = false;
  int64_t left_ = 0;
};

/// Adds the two previous steps' tiles to this one's, which turns sums over one row of taps into
/// sums over 3 x 3 patches. It never subtracts an old row, so no error builds up.
class LastRows {
 public:
  __device__ void add_to(Sums<tile_strips>& sums) {
#pragma unroll
    for (int i = 0; i < tile_strips * 4; ++i) {
      const float row = sums[i];
      sums[i] = two_[i] + row;
      two_[i] = one_[i] + row;
      one_[i] = row;
    }
  }

 private:
  Sums<tile_strips> one_ = {};
  Sums<tile_strips> two_ = {};
};

/// Tests a warp's part of a finished tile: raises its queries' lower bounds, and lists the keys
/// that reach them. `Distance` is for l2, and `Bars` for later matches (see Earlier). A `row` is
/// one of a lane's two queries, and `n` one of its 32 keys.
template <bool Distance, bool Cuts, bool Bars>
class TileFilter {
 public:
  __device__ TileFilter(const FilterRefine& filter, const TilePatches& patches, int warp)
      : filter_(filter),
        queries_(patches.queries + 2 * warp * strip_width + gpu::Warp::rank() / 4),
        keys_(patches.keys + gpu::Warp::rank() % 4 * 2) {}

  __device__ void prefilter(Sums<tile_strips>& sums, float scaled_epsilon) {
    bound(sums, scaled_epsilon);
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const PatchInfo& query = queries_[row * strip_width];
      if constexpr (Bars) {
        // A barred key must not raise the bound. It may be listed, since refining drops it.
        if (upper_[row] >= query.lower_bound &&
            has_barred(query, reaching(sums, row, query.lower_bound)))
          lower_[row] = -infinity<float>;
      }
      // Four lanes share a query, so they pool their bounds. The one from the PatchInfo may be
      // stale, but then it is only too low, which lists more keys and loses none.
      float lower_bound = fmaxf(lower_[row], __shfl_xor_sync(~0U, lower_[row], 1));
      lower_bound =
          fmaxf(fmaxf(lower_bound, __shfl_xor_sync(~0U, lower_bound, 2)), query.lower_bound);
      if (!(upper_[row] >= lower_bound)) continue;
      const uint32_t passed = reaching(sums, row, lower_bound);
      if (lower_[row] == lower_bound)
        atomic_raise(&filter_.lower_bound_of(query.pixel), lower_bound);
      list(query.pixel, passed, upper_[row]);
    }
  }

 private:
  __device__ const PatchInfo& key_at(int n) const { return keys_[n / 2 * strip_width + n % 2]; }

  // A bit for each key whose upper end reaches a bound.
  __device__ static uint32_t reaching(const Sums<tile_strips>& uppers, int row, float bound) {
    uint32_t keys = 0;
#pragma unroll
    for (int n = 0; n < 2 * tile_strips; ++n)
      keys |= uppers[n / 2 * 4 + 2 * row + n % 2] >= bound ? 1U << n : 0;
    return keys;
  }

  __device__ bool has_barred(const PatchInfo& query, uint32_t keys) const {
    const Point q = filter_.query.exact.map.point(query.pixel);
    for (; keys != 0; keys &= keys - 1) {
      const uint32_t key = key_at(__ffs(static_cast<int>(keys)) - 1).pixel;
      if (filter_.earlier.bars(q, filter_.key.exact.map.point(key))) return true;
    }
    return false;
  }

  // Replaces each sum with the upper end of its similarity's interval, and keeps each query's
  // greatest lower and upper ends.
  __device__ void bound(Sums<tile_strips>& sums, float scaled_epsilon) {
    const PatchInfo* const query[2] = {queries_, queries_ + strip_width};
    const float error_factors[2] = {query[0]->error_factor, query[1]->error_factor};
    const float terms[2] = {query[0]->terms[uncut], query[1]->terms[uncut]};
    const uint32_t sides[2] = {query[0]->side, query[1]->side};
#pragma unroll
    for (int n = 0; n < 2 * tile_strips; ++n) {
      const PatchInfo& key = key_at(n);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        const float a = Cuts ? query[row]->terms[key.side] : terms[row];
        const float b = key.terms[Cuts ? sides[row] : uncut];
        float& sum = sums[n / 2 * 4 + 2 * row + n % 2];
        const float least = fmaf(-error_factors[row], key.error_factor, sum);
        const float most = fmaf(error_factors[row], key.error_factor, sum);
        if constexpr (Distance) {
          // The terms are float32 sums too, so the interval is widened by their rounding.
          lower_[row] = fmaxf(lower_[row], fmaf(a + b, -1 - filter_.rounding, least));
          sum = fmaf(a + b, -1 + filter_.rounding, most);
        } else {
          const float weight = gpu::fast_reciprocal(fmaf(a, b, scaled_epsilon));
          lower_[row] = fmaxf(lower_[row], least * weight);
          sum = most * weight;
        }
        upper_[row] = fmaxf(upper_[row], sum);
      }
    }
  }

  // Appends the keys whose bits are set in `passed`. All get the lane's greatest upper end, which
  // saves indexing the sums, since an array that is indexed at run time cannot stay in registers.
  __device__ void list(int64_t query, uint32_t passed, float upper) const {
    uint32_t place = atomicAdd(filter_.list_lengths + query, __popc(passed));
    for (; passed != 0 && place < filter_.list_capacity; passed &= passed - 1, ++place) {
      filter_.lists[query * filter_.list_capacity + place] = {
          upper, static_cast<int32_t>(key_at(__ffs(static_cast<int>(passed)) - 1).pixel)};
    }
  }

  const FilterRefine& filter_;
  const PatchInfo* queries_;
  const PatchInfo* keys_;
  float lower_[2] = {-infinity<float>, -infinity<float>};
  float upper_[2] = {-infinity<float>, -infinity<float>};
};

/// The Tiles of `nearest`. `Shifts` is 3 for patches that share work, and otherwise 1.
template <int Shifts, class TileFilter>
class PatchTiles : public Steps {
 public:
  using Filter = FilterRefine;
  using Notes = TilePatches;
  using Carry = std::conditional_t<(Shifts > 1), LastRows, NoCarry>;
  static constexpr int shifts = Shifts;
  static constexpr int key_strips = tile_strips;

  __device__ explicit PatchTiles(const Filter& filter)
      : Steps(filter), scaled_epsilon_(filter.scaled_epsilon()) {}

  /// The blocks for each item of a batch: those that fill the GPU's waves best, given that each
  /// takes a few steps' time to start.
  static int blocks(const Cuda& gpu, const Filter& filter) {
    if (gpu.batch == 1) return gpu.multiprocessors;
    const int64_t steps = int64_t{ceil_div(filter.query.positions, tile_side)} *
                          ceil_div(filter.key.positions, tile_side);
    const auto time = [&](int blocks) {
      return ceil_div(int64_t{blocks} * gpu.batch, gpu.multiprocessors) *
             (ceil_div(steps, blocks) + 2 + 2 * filter.lead);
    };
    int best = 1;
    for (int blocks = 2; blocks <= gpu.multiprocessors; ++blocks)
      best = time(blocks) < time(best) ? blocks : best;
    return best;
  }

  __device__ static int stages(const Filter& filter) {
    return filter.channel_blocks * (Shifts > 1 ? 1 : filter.taps * filter.taps);
  }

  __device__ int32_t position(const Filter& filter, bool keys, int rank) const {
    return keys ? key(filter, rank / 8) : query(filter, rank / 8);
  }

  __device__ static void copy(const Filter& filter, bool keys, int32_t position, int stage,
                              int rank, Stage<key_strips, Shifts>& to) {
    const HalfMap& map = keys ? filter.key : filter.query;
    if constexpr (Shifts == 1) {
      const int tap = stage / filter.channel_blocks;
      position += (tap / filter.taps * map.pitch + tap % filter.taps) * filter.step;
      stage %= filter.channel_blocks;
    }
    (keys ? to.keys : to.queries)
        .copy(rank / 8, rank % 8, map.values + (int64_t{stage} * map.positions + position) * 8);
  }

  __device__ static void copy_notes(const Filter& filter, bool keys, int32_t position, int rank,
                                    Notes& notes) {
    const PatchInfo* const from = (keys ? filter.key : filter.query).patches + position;
    PatchInfo* const to = (keys ? notes.keys : notes.queries) + rank / 8 * strip_width;
#pragma unroll
    for (int part = rank % 8; part < strip_width * sizeof(PatchInfo) / 16; part += 8)
      gpu::copy_async(reinterpret_cast<uint4*>(to) + part,
                      reinterpret_cast<const uint4*>(from) + part);
  }

  __device__ void test(const Filter& filter, const Notes& notes, int warp,
                       Sums<key_strips>& sums) const {
    TileFilter(filter, notes, warp).prefilter(sums, scaled_epsilon_);
  }

 private:
  float scaled_epsilon_;
};

/// Calls `body.operator()<Tiles>()` with the Tiles that suit a search. Each case has its own
/// kernel, since one that branched between them would run out of registers.
void with_tiles_for(const FilterRefine& filter, auto body) {
  const auto choose = [&]<bool Distance, bool Bars>() {
    if (filter.lead == 0)
      return body.template operator()<PatchTiles<1, TileFilter<Distance, false, Bars>>>();
    if (filter.cuts())
      return body.template operator()<PatchTiles<3, TileFilter<Distance, true, Bars>>>();
    body.template operator()<PatchTiles<3, TileFilter<Distance, false, Bars>>>();
  };
  const auto choose_bars = [&]<bool Distance>() {
    filter.earlier.count > 0 ? choose.template operator()<Distance, true>()
                             : choose.template operator()<Distance, false>();
  };
  filter.metric == Metric::l2 ? choose_bars.template operator()<true>()
                              : choose_bars.template operator()<false>();
}

}  // namespace hotloop::match
