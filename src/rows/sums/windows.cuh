// Pooling by segments on a GPU (segments.hpp has the method). A first kernel finds the cuts. In the
// second, a team (see team.cuh) walks down each window's terms with several rows in flight, across
// the ends of segments, and each lane pools its own word in registers. Bandwidth is the bound.
//
// An operation is a struct with:
//
//   Floats, Pool, Step, Loaded   a lane's word; what it pools (pools.cuh); a BasicStep, perhaps
//   with
//                                more fields; and the registers that one step's loads go to
//   segments()
//   reaches(from, to, me)        false if no segment from `from` to `to` has a word for this team
//   term(i, segment, me)         the step for term i
//   aim(step, segment, i, me)    adds to a step where its segment's result goes; i is its last term
//   load<Count>(steps, loaded, me), take(pool, step, loaded, i), finish(pool, step, loaded, me)
#pragma once

#include "core/arena.hpp"
#include "rows/sums/pools.cuh"
#include "rows/sums/team.cuh"

namespace hotloop::rows {

template <class Real>
struct alignas(8) BasicStep {
  const char* row;
  char* target;  ///< Null unless `aim` has been called, and there is something to write.
  Real weight;
  std::uint8_t lanes;  ///< Those that have a word of `row`. It is 0 if there is no term.
  std::uint8_t target_lanes;
  bool ends;
  bool is_bad;
};

/// Loads this lane's word of each step's row, into `bits(k)`.
template <class Floats, int Count, class Step, class BitsOf>
__device__ void load_rows(const Step* steps, const Member& me, const Format& format, BitsOf bits) {
  const int64_t offset = me.column<Floats>() * format.bytes;
  Floats::load(format.bytes, [&](auto load) {
#pragma unroll
    for (int k = 0; k < Count; ++k) {
      if (me.lane < steps[k].lanes) load(bits(k), steps[k].row + offset);
    }
  });
}

/// Segments that come from the caller's offsets, which may be empty or bad.
template <class Segments>
concept FromOffsets = requires(const Segments& offsets) { offsets.is_bad(0); };

/// The division of one job, and its scratch.
struct Windows {
  Teams teams;
  Stretches stretches;
  int64_t length;
  int64_t count;
  int finders;  ///< The first kernel's blocks. Each leaves a verdict on its share of the offsets.
  bool* verdicts;
  Cut* cuts;
  uint32_t* counters;  ///< For each piece.
  uint32_t* slots;     ///< [slots, words of a pool, all the pieces' lanes]

  template <class Segments>
  Windows(const Cuda& gpu, Arena& arena, const Segments& segments, const Teams& teams,
          const Stretches& stretches, int pool_bytes)
      : teams(teams), stretches(stretches) {
    // Short windows give a small job more teams, but a team with no start in its window is idle.
    constexpr int64_t least_length = 4, warps_to_fill = 128;
    const int64_t places = max_of<int64_t>(segments.places(), 1);
    const int64_t wanted =
        ceil_div(warps_to_fill * gpu.multiprocessors * teams.per_warp, teams.pieces);
    length = max_of(ceil_div(places, wanted), least_length);
    if constexpr (FromOffsets<Segments>)
      length = max_of(length, places / max_of<int64_t>(segments.bags(), 1));
    length = min_of(length, stretches.length());
    count = ceil_div(places, length);
    finders = min_of<int64_t>(ceil_div(places + 1, 2 * gpu::largest_block), Teams::block_threads);
    verdicts = arena.take<bool>(finders);
    cuts = arena.take<Cut>(count + 1);
    counters = arena.take<uint32_t>(stretches.counters() * teams.pieces);
    slots = arena.take<uint32_t>(stretches.slots() * (pool_bytes / 4) * teams.pieces * teams.lanes);
  }
};

template <class Segments>
__global__ void __launch_bounds__(gpu::largest_block)
    find_cuts(const __grid_constant__ Segments segments, const __grid_constant__ Windows windows) {
  const auto in_turn = [](int64_t count, auto work) {
    for (int64_t i = gpu::thread_number(); i < count; i += gridDim.x * blockDim.x) work(i);
  };
  in_turn(windows.count + 1, [&](int64_t i) {
    windows.cuts[i] = windows.stretches.cut_at(segments, i * windows.length);
  });
  in_turn(windows.stretches.counters() * windows.teams.pieces,
          [&](int64_t i) { windows.counters[i] = 0; });
  if constexpr (FromOffsets<Segments>) {
    bool is_bad = false;
    in_turn(segments.count, [&](int64_t i) { is_bad |= segments.is_bad(i); });
    is_bad = __syncthreads_or(is_bad) != 0;
    if (threadIdx.x == 0) windows.verdicts[blockIdx.x] = is_bad;
  }
}

template <class Op>
class WindowWorker {
 public:
  __device__ WindowWorker(const Op& op, const Windows& windows, const Member& me)
      : op_(op), windows_(windows), me_(me) {}

  __device__ void pool_window() const {
    const Cut &from = windows_.cuts[me_.number], &to = windows_.cuts[me_.number + 1];
    if (!op_.reaches(from.segment, to.segment, me_)) return;
    if constexpr (FromOffsets<decltype(op_.segments())>) {
      for (int64_t bag = from.segment, last = to.segment; bag < last; ++bag) {
        if (op_.segments()[bag] == op_.segments()[bag + 1]) finish({}, bag, 0);
      }
    }
    // A later stretch of a long segment may come first, and the first stretch of another last.
#pragma unroll 1
    for (int64_t begin = from.position; begin < to.position;) {
      const bool is_later = begin < from.end && from.is_inside();
      const int64_t end = is_later ? min_of(from.end, to.position) : to.position;
      const Pool pool = walk(begin, end, from.segment, !is_later);
      if (is_later || to.is_inside()) climb_apart(op_, windows_, pool, is_later);
      begin = end;
    }
  }

  /// Bad offsets make nonsense of the cuts. The bags that are sound must still be right.
  __device__ void pool_bag_by_bag() const {
    const auto& offsets = op_.segments();
    // With no bags there is still an offset to report.
    for (int64_t bag = me_.number; bag < max_of<int64_t>(offsets.bags(), 1);
         bag += windows_.count) {
      Pool pool{};
      const int64_t end = offsets[min_of(bag + 1, offsets.bags())];
      const bool is_sound = op_.check_bag(bag);
      for (int64_t i = offsets[bag]; is_sound && i < end; ++i) {
        const Step step = op_.term(i, bag, me_);
        Loaded loaded;
        op_.template load<1>(&step, &loaded, me_);
        take(pool, step, loaded, i);
      }
      if (!is_sound) pool.spoil();
      if (bag < offsets.bags()) finish(pool, bag, 0);
    }
  }

 private:
  using Pool = typename Op::Pool;
  using Step = typename Op::Step;
  using Loaded = typename Op::Loaded;

  struct Words {
    uint32_t at[sizeof(Pool) / 4];
  };

  __device__ void take(Pool& pool, const Step& step, const Loaded& loaded, int64_t i) const {
    if (me_.lane < step.lanes) op_.take(pool, step, loaded, i);
    if (step.is_bad) pool.spoil();
  }

  /// Returns the pool of the terms after the last segment that it has finished.
  __device__ Pool walk(int64_t begin, int64_t end, int64_t segment, bool finishes) const {
    constexpr int in_flight = rows_in_flight<typename Op::Floats>;
    const auto plan = [&](int64_t i) {
      const Membership found = op_.segments().locate(i, segment);
      segment = found.segment;
      Step step = op_.term(i, segment, me_);
      step.ends = finishes && found.is_last;
      if (step.ends) op_.aim(step, segment, i, me_);
      return step;
    };
    Pool pool{};
    me_.walk<in_flight>(windows_.teams, begin, end, plan, [&](const Step* steps, int64_t first) {
      Loaded loaded[in_flight];
      op_.template load<in_flight>(steps, loaded, me_);
#pragma unroll
      for (int k = 0; k < in_flight; ++k) {
        take(pool, steps[k], loaded[k], first + k);
        if (!steps[k].ends) continue;
        op_.finish(pool, steps[k], loaded[k], me_);
        pool = {};
      }
    });
    return pool;
  }

  __device__ void finish(Pool pool, int64_t segment, int64_t last) const {
    Step step{};
    op_.aim(step, segment, last, me_);
    Loaded loaded;
    op_.template load<1>(&step, &loaded, me_);
    op_.finish(pool, step, loaded, me_);
  }

  /// Slots are written by other multiprocessors, so they go past L1.
  __device__ void climb(Pool pool, const Cut& segment, int64_t stretch) const {
    const int64_t pitch = windows_.teams.pieces * int64_t{windows_.teams.lanes};
    const auto word = [&](int64_t of, int i) {
      const int64_t slot = windows_.stretches.slot(segment, of);
      return windows_.slots + (slot * (sizeof(Pool) / 4) + i) * pitch + me_.word;
    };
    const auto meet = [&](int64_t own, const Group& group) {
      auto words = bits_as<Words>(pool);
#pragma unroll
      for (int i = 0; i < sizeof(Pool) / 4; ++i) __stcg(word(own, i), words.at[i]);
      __threadfence();
      __syncwarp(me_.mask);
      uint32_t* const counter =
          windows_.counters + group.counter * windows_.teams.pieces + me_.piece;
      if (me_.from_leader(me_.lane == 0 ? atomicAdd(counter, 1) : 0) + 1 < group.count)
        return false;
      __threadfence();
      pool = {};
#pragma unroll(sizeof(Pool) <= 24 ? 4 : 1)
      for (int k = 0; k < group.count; ++k) {
#pragma unroll
        for (int i = 0; i < sizeof(Pool) / 4; ++i)
          words.at[i] = __ldcg(word(group.first + k * group.step, i));
        pool.append(bits_as<Pool>(words));
      }
      return true;
    };
    if (windows_.stretches.climb(segment, stretch, meet))
      finish(pool, segment.segment, segment.end - 1);
  }

  /// Inlined, the rare work's loop invariants would take registers from the walk.
  __noinline__ __device__ static void climb_apart(const Op& op, const Windows& windows, Pool pool,
                                                  bool is_later) {
    const Member me(windows.teams);
    const Cut& cut = windows.cuts[me.number + (is_later ? 0 : 1)];
    WindowWorker(op, windows, me).climb(pool, cut, is_later ? windows.stretches.number_of(cut) : 0);
  }

  const Op& op_;
  const Windows& windows_;
  const Member& me_;
};

template <class Op>
__global__ void __launch_bounds__(Teams::block_threads, Op::resident_blocks)
    pool_windows(const __grid_constant__ Op op, const __grid_constant__ Windows windows) {
  const Member me(windows.teams);
  const bool has_work = me.mask != 0 && me.number < windows.count;
  const WindowWorker<Op> worker(op, windows, me);
  if constexpr (FromOffsets<decltype(op.segments())>) {
    if (__syncthreads_or(threadIdx.x < windows.finders && windows.verdicts[threadIdx.x]) != 0) {
      if (has_work) worker.pool_bag_by_bag();
      return;
    }
  }
  if (has_work) worker.pool_window();
}

template <class Op, class Segments>
void pool_segments(const Cuda& gpu, const Op& op, const Segments& segments,
                   const Windows& windows) {
  gpu::launch(gpu, find_cuts<Segments>, {windows.finders, gpu::largest_block}, segments, windows);
  gpu::launch(gpu, pool_windows<Op>, windows.teams.grid<typename Op::Step>(windows.count), op,
              windows);
}

}  // namespace hotloop::rows
