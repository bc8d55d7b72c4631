// Pooling by segments on a GPU. A warp goes through its window (see windows.cuh) 32 terms at a
// time, in three phases that each keep its lanes busy, whatever the rows' width and the segments'
// lengths:
//
//   plan    Each lane turns one term into a *step*, such as a row's address and weight.
//   stage   The teams (see team.cuh) take the steps in turn. Each has several rows in flight,
//           regardless of where segments end, and brings them into shared memory.
//   pool    The teams take the segments in turn, and each adds up its own in order.
//
//   terms              a a a b c c d d d d      d goes on in the next round, with the same team
//   staged by team     0 1 2 0 1 2 0 1 2 0
//   pooled by team     0 0 0 1 2 2 0 0 0 0
//
// The teams share a sum's stretch instead: each adds up the terms that it staged.
//
// Bandwidth is the bound for wide rows, and for narrow ones the latency of an id and then its row.
//
// An operation is a struct with:
//
//   Floats, Pool, Step          a lane's word, what it pools (pools.cuh), and a BasicStep
//   depth                       the rows that a lane has in flight
//   resident_blocks             the occupancy to compile for, which those rows and registers limit
//   reads_targets               whether it may stage those too
//   segments()
//   reaches(from, to, me)       false if none of those segments has a word for this warp
//   term(i, segment, me)        the step for term i
//   aim(step, segment, i, me)   adds where the segment's result goes; i is its last term
//   stage(share, me)            these two are in the terms of stage.cuh
//   take(pool, staged)
//   finish(pool, step, old, me) `old` is this lane's word of the target, if that was staged
#pragma once

#include "rows/sums/pools.cuh"
#include "rows/sums/windows.cuh"

namespace hotloop::rows {

template <class Op>
class Pooler {
  using Floats = typename Op::Floats;
  using Pool = typename Op::Pool;
  using Step = typename Op::Step;
  static constexpr uint32_t span = gpu::warp_size;

 public:
  struct Memory {
    Floats words[(Op::reads_targets ? 2 : 1) * Op::depth * span];
    Step steps[span + span / 2];    ///< Teams that do not divide the span take some empty ones.
    std::uint8_t starts[span + 2];  ///< The first step of each of a round's segments.
  };

  __device__ Pooler(const Op& op, const Windows& windows)
      : op_(op), windows_(windows), teams_(windows.teams), me_(windows.teams) {}

  __device__ void pool_window(Memory& memory) const {
    const Cut &from = windows_.cuts[windows_.own()], &to = (&from)[1];
    if (!op_.reaches(from.segment, to.segment, me_)) return;
    if (gpu::Warp::rank() < span / 2) memory.steps[span + gpu::Warp::rank()] = {};
    // A later stretch of a long segment may come first, and the first stretch of another last.
#pragma unroll 1
    for (int64_t begin = from.position; begin < to.position;) {
      const bool is_later = begin < from.end && from.is_inside();
      const bool is_stretch = is_later || begin == to.begin;
      const int64_t end = is_later     ? min_of(from.end, to.position)
                          : is_stretch ? to.position
                                       : to.begin;
      const Pool pool =
          walk(memory, begin, end, is_stretch && !is_later ? to.segment : from.segment, is_stretch);
      if (is_stretch && me_.team == 0) climb_apart(op_, windows_, pool, is_later);
      begin = end;
    }
    if constexpr (FromOffsets<decltype(op_.segments())>)
      finish_empty_bags(from.segment, to.segment);
  }

  /// Bad offsets make nonsense of the cuts. The bags that are sound must still be right.
  __noinline__ __device__ static void pool_bag_by_bag(const Op& op, const Windows& windows,
                                                      Memory& memory) {
    const Pooler own(op, windows);
    const auto& offsets = op.segments();
    if (gpu::Warp::rank() < span / 2) memory.steps[span + gpu::Warp::rank()] = {};
    // With no bags there is still an offset to report.
    for (int64_t bag = windows.own(); bag < max_of<int64_t>(offsets.bags(), 1);
         bag += windows.count) {
      Pool pool{};
      if (!op.check_bag(bag)) {
        pool.spoil();
      } else if (bag < offsets.bags()) {
        pool = own.walk(memory, offsets[bag], offsets[bag + 1], bag, true);
      }
      if (own.me_.team == 0 && bag < offsets.bags()) own.finish(pool, bag, 0);
    }
  }

 private:
  struct Words {
    uint32_t at[sizeof(Pool) / 4];
  };

  /// What planning found out about a round's steps.
  struct Round {
    int64_t first;
    uint32_t ends;  ///< How many segments end in it.
    uint32_t present;
    uint32_t bad;
  };

  __device__ bool is_member() const { return me_.team < teams_.per_warp; }

  /// Finishes whole segments, from `segment` on. Or if it `is_stretch` of that one, returns its
  /// pool to the first team.
  __device__ Pool walk(Memory& memory, int64_t begin, int64_t end, int64_t segment,
                       bool is_stretch) const {
    const uint32_t teams = teams_.per_warp, pitch = teams * teams_.lanes;
    const bool shares = std::is_same_v<Pool, Total<Floats>> && is_stretch && teams > 1;
    Floats* const words = memory.words + gpu::Warp::rank();
    Pool pool{};
    uint32_t mine = me_.team;  // This team's next segment, counted from the round's first.
#pragma unroll 1
    for (; begin < end; begin += span) {
      const uint32_t count = min_of<int64_t>(end - begin, span);
      const Round round = plan(memory, begin, count, segment, is_stretch);
#pragma unroll 1
      for (uint32_t low = 0; low < count; low += Op::depth * teams) {
        const uint32_t high = min_of(low + Op::depth * teams, count);
        const Step* const steps = memory.steps + low + me_.team;
        const uint32_t each = teams_.each_takes(high - low);
        if (is_member()) op_.stage({steps, teams, each, words, pitch}, me_);
        gpu::commit_copies();
        gpu::await_copies<0>();
        __syncwarp();
        if (is_member() && shares) {
          op_.take(pool, {steps, teams, words, pitch, each, low == 0 ? round.present : 0, 0});
          if (round.bad != 0) pool.spoil();
        } else if (is_member()) {
          pool_staged(memory, round, low, high, mine, pool);
        }
        __syncwarp();
      }
      mine -= round.ends;
    }
    if (!shares) return pool;
    *words = pool.row();
    __syncwarp();
    const Staged<Floats, Step> others{nullptr, 0, words + teams_.lanes, teams_.lanes, teams - 1,
                                      0,       0};
    if (me_.team == 0) pool.take(others, Floats::own_type, false);
    __syncwarp();
    return pool;
  }

  __device__ Round plan(Memory& memory, int64_t first, uint32_t count, int64_t& segment,
                        bool is_stretch) const {
    const uint32_t rank = gpu::Warp::rank();
    Step step{};
    Membership found{segment, false};
    if (rank < count) {
      if (!is_stretch) found = op_.segments().locate(first + rank, segment);
      step = op_.term(first + rank, found.segment, me_);
      if (found.is_last) op_.aim(step, found.segment, first + rank, me_);
    }
    memory.steps[rank] = step;
    segment = __shfl_sync(~0U, found.segment, count - 1);
    const uint32_t ends = __ballot_sync(~0U, found.is_last);
    if (found.is_last) memory.starts[1 + __popc(ends & ~(~0U << rank))] = rank + 1;
    if (rank == 0) memory.starts[0] = 0, memory.starts[1 + __popc(ends)] = span + 1;
    __syncwarp();
    return {first, static_cast<uint32_t>(__popc(ends)), __ballot_sync(~0U, step.lanes > 0),
            __ballot_sync(~0U, step.is_bad)};
  }

  __device__ void pool_staged(const Memory& memory, const Round& round, uint32_t low, uint32_t high,
                              uint32_t& mine, Pool& pool) const {
#pragma unroll 1
    for (; mine <= round.ends; mine += teams_.per_warp) {
      const uint32_t first = max_of<uint32_t>(memory.starts[mine], low),
                     next = memory.starts[mine + 1];
      if (first >= high) return;
      const uint32_t count = min_of(next, high) - first, all = ~0U >> (span - count);
      op_.take(pool,
               {memory.steps + first, 1, memory.words + (first - low) * teams_.lanes + me_.lane,
                teams_.lanes, count, round.present >> first & all, round.first + first});
      if ((round.bad >> first & all) != 0) pool.spoil();
      if (next > high) return;
      const Floats* const old =
          memory.words + Op::depth * span + (next - 1 - low) * teams_.lanes + me_.lane;
      op_.finish(pool, memory.steps[next - 1], old, me_);
      pool = {};
    }
  }

  __device__ void finish(const Pool& pool, int64_t segment, int64_t last) const {
    Step step{};
    op_.aim(step, segment, last, me_);
    op_.finish(pool, step, nullptr, me_);
  }

  __device__ void finish_empty_bags(int64_t first, int64_t end) const {
    for (const auto& offsets = op_.segments(); first < end; first += span) {
      const int64_t own = first + gpu::Warp::rank();
      const uint32_t empty = __ballot_sync(~0U, own < end && offsets[own] == offsets[own + 1]);
      for (uint32_t i = me_.team; is_member() && i < span && empty >> i != 0;
           i += teams_.per_warp) {
        if ((empty >> i & 1) != 0) finish({}, first + i, 0);
      }
    }
  }

  /// Slots are written by other multiprocessors, so they go past L1.
  __device__ void climb(Pool pool, const Cut& segment, int64_t stretch) const {
    const int64_t pitch = teams_.pieces * int64_t{teams_.lanes};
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
      uint32_t* const counter = windows_.counters + group.counter * teams_.pieces + me_.piece;
      if (me_.from_leader(me_.lane == 0 ? atomicAdd(counter, 1) : 0) + 1 < group.count)
        return false;
      __threadfence();
      pool = {};
      constexpr int in_flight = sizeof(Pool) <= 24 ? 4 : 1;
#pragma unroll in_flight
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
    const Cut& cut = windows.cuts[windows.own() + (is_later ? 0 : 1)];
    Pooler(op, windows).climb(pool, cut, is_later ? windows.stretches.number_of(cut) : 0);
  }

  const Op& op_;
  const Windows& windows_;
  const Teams& teams_;
  const Member me_;
};

template <class Op>
__global__ void __launch_bounds__(Windows::block_threads, Op::resident_blocks)
    pool_windows(const __grid_constant__ Op op, const __grid_constant__ Windows windows) {
  __shared__ typename Pooler<Op>::Memory memory[Windows::per_block];
  const bool has_window = windows.own() < windows.count;
  if constexpr (FromOffsets<decltype(op.segments())>) {
    if (windows.has_bad_offsets()) {
      if (has_window) Pooler<Op>::pool_bag_by_bag(op, windows, memory[gpu::Block::warp()]);
      return;
    }
  }
  if (has_window) Pooler<Op>(op, windows).pool_window(memory[gpu::Block::warp()]);
}

template <class Op, class Segments>
void pool_segments(const Cuda& gpu, const Op& op, const Segments& segments,
                   const Windows& windows) {
  gpu::launch(gpu, find_cuts<Segments>, {windows.finders, gpu::largest_block}, segments, windows);
  gpu::launch(gpu, pool_windows<Op>, windows.grid(), op, windows);
}

}  // namespace hotloop::rows
