// How the lanes of a GPU's team add up a fit's equations. There are two kinds of team.
//
// With few parameters, each lane keeps a whole solver in registers, and sums over its own points.
// Shuffles then give all of them the totals, and they all take the same step. A team is often one
// lane.
//
// With many, the team has one solver in shared memory, and a lane for each of its rows. Each lane
// evaluates one point into a tile, and then adds the whole tile's products into its own row:
//
//                 parameters               J^T J
//              +-------------+          +---------+
//     points   | lane 0      |          | lane 0  |
//              | lane 1      |   --->   | lane 1  |
//              | ...         |          | ...     |
#pragma once

#include "hotloop/detail/fit/answer.hpp"
#include "hotloop/detail/fit/rows.hpp"

namespace hotloop::fit::detail {

/// The lanes of a team that shares its rows, or 0 if each lane's registers can hold them all.
HOTLOOP_INLINE constexpr int row_lanes(int n, int value_bytes, bool precise) {
  const int sum_bytes = value_bytes * (precise ? 2 : 1);
  if (n <= (sum_bytes == 4 ? 12 : sum_bytes == 8 ? 8 : 4)) return 0;
  return n <= 8 ? 8 : n <= 16 ? 16 : warp_lanes;
}

/// The values in a row of the tile. Rows are read 16 bytes at a time, and an odd number of those
/// keeps the lanes that write them in different banks.
HOTLOOP_INLINE constexpr int tile_pitch(int n, int value_bytes) {
  const int each = 16 / value_bytes;
  return (ceil_div(n + 1, each) | 1) * each;
}

/// At least the shared memory that a warp declares, beside what it stages.
HOTLOOP_INLINE constexpr int declared_bytes(int n, int value_bytes, bool precise) {
  const int lanes = row_lanes(n, value_bytes, precise), sums = equations_size(n, precise);
  if (lanes == 0) return sums * value_bytes + 16;
  const int scratch = max_of(lanes * tile_pitch(n, value_bytes), triangle(n) + n);
  return warp_lanes / lanes * ((2 * sums + 9 * n + scratch) * value_bytes + 32);
}

#ifdef __CUDACC__
template <class Sum>
__device__ __forceinline__ Sum plus_partner(const Sum& sum, int distance) {
  return sum + by_part([=](auto part) { return __shfl_xor_sync(~0U, part, distance); }, sum);
}

/// The lanes of a team take the rows in turn. All of a warp's teams must come to `each` together.
struct SharedRows {
  int rank;
  int lanes;

  template <class Body>
  HOTLOOP_INLINE static void loop(int begin, int end, const Body& body) {
#ifdef __CUDA_ARCH__
#pragma unroll 2
#endif
    for (int i = begin; i < end; ++i) body(i);
  }

  template <class Body>
  HOTLOOP_INLINE void each(int begin, int end, const Body& body) const {
#ifdef __CUDA_ARCH__
    __syncwarp();
    HOTLOOP_ROLLED
    for (int i = begin + rank; i < end; i += lanes) body(i);
    __syncwarp();
#endif
  }
};

/// The warps of a crew each write their sums, wait for the others, and add them all up in order.
/// Two sets of places are used by turns, so that none is written while a slow warp still reads it.
class Crew {
 public:
  __device__ explicit Crew(const Plan& plan) : plan_(plan) {}

  /// `sums` are in shared memory.
  template <class Sums>
  __device__ __forceinline__ void add_up(Sums& sums) {
    const SharedRows rows{static_cast<int>(threadIdx.x), warp_lanes};
    const unsigned size = plan_.crew, first = blockIdx.x / size * size;
    Sums* const all = reinterpret_cast<Sums*>(plan_.partials) + rounds_ % 2 * gridDim.x + first;
    all[blockIdx.x - first].update(rows, [](const auto&, const auto& own) { return own; }, sums);
    __threadfence();
    __syncwarp();
    ++rounds_;
    if (threadIdx.x == 0) {
      volatile unsigned* const arrivals = plan_.arrivals + first / size;
      atomicAdd(const_cast<unsigned*>(arrivals), 1);
      while (static_cast<int>(*arrivals - rounds_ * size) < 0) __nanosleep(20);
    }
    __syncwarp();
    __threadfence();
    const auto add_others = [&](auto& sum, const auto& of) {
      sum = of(all[0]);
#pragma unroll 8
      for (unsigned other = 1; other < size; ++other) sum = sum + of(all[other]);
    };
    rows.each(0, Sums::entry_count, [&](int k) {
      add_others(sums.entries[k], [=](const Sums& each) { return each.entries[k]; });
    });
    rows.each(0, Sums::total_count, [&](int k) {
      add_others(sums.totals[k], [=](const Sums& each) { return each.totals[k]; });
    });
  }

 private:
  const Plan& plan_;
  unsigned rounds_ = 0;
};

template <class T, class Model, bool Precise>
class OwnTeam {
 public:
  static constexpr int N = Model::parameters;
  using Solver = Marquardt<T, Model, Precise, OwnRows>;
  using Sums = typename Solver::Sums;

  __device__ explicit OwnTeam(const Job& job) : job_(job), crew_(job.plan) {}

  __device__ __forceinline__ Solver make_solver() { return {job_, {}, workings_}; }
  __device__ __forceinline__ Spread<T, N>& spread() { return spread_; }
  __device__ __forceinline__ bool writes_rows() const {
    return (threadIdx.x & (job_.plan.lanes - 1)) == 0;
  }

  /// `row(k)` gives the k-th of this lane's `count` points.
  template <class MakeRow>
  __device__ __forceinline__ void sum(const Solver& solver, long long count, const MakeRow& row) {
    Sums& sums = workings_.next = {};
    constexpr int unrolling = Precise || N > 8 ? 1 : 2;
#pragma unroll unrolling
    for (int k = 0; k < static_cast<int>(count); ++k) row(k).add_to(solver.is, sums);
    HOTLOOP_ROLLED
    for (int distance = 1; distance < job_.plan.lanes; distance *= 2)
      sums.update(OwnRows{}, [=](const auto& sum) { return plus_partner(sum, distance); });
    if (job_.plan.crew == 1) return;
    __shared__ Sums shared;
    __syncwarp();
    if (threadIdx.x == 0) shared = sums;
    crew_.add_up(shared);
    sums = shared;
  }

 private:
  const Job& job_;
  Crew crew_;
  Workings<T, N, Precise> workings_{};
  Spread<T, N> spread_;
};

template <class T, class Model, bool Precise>
class SharingTeam {
 public:
  static constexpr int N = Model::parameters, lanes = row_lanes(N, sizeof(T), Precise);
  using Solver = Marquardt<T, Model, Precise, SharedRows>;
  using Sums = typename Solver::Sums;

  __device__ explicit SharingTeam(const Job& job)
      : job_(job),
        crew_(job.plan),
        rows_{static_cast<int>(threadIdx.x % lanes), lanes},
        memory_(declare()) {
    rows_.each(0, sizeof memory_ / sizeof(int),
               [&](int k) { reinterpret_cast<int*>(&memory_)[k] = 0; });
  }

  __device__ __forceinline__ Solver make_solver() { return {job_, rows_, memory_.workings}; }
  __device__ __forceinline__ Spread<T, N>& spread() { return memory_.spread; }
  __device__ __forceinline__ bool writes_rows() const { return true; }

  template <class MakeRow>
  __device__ __forceinline__ void sum(const Solver& solver, long long count, const MakeRow& row) {
    const int i = min_of(rows_.rank, N - 1);  // Spare lanes repeat the last row.
    typename Sums::Sum products[N + 1] = {};
    T totals[first_reach] = {}, own_reach = 0, data_reach = 0;
    HOTLOOP_ROLLED
    for (int k = 0; k < static_cast<int>(job_.plan.depth); ++k) {
      const Row own = k < count ? row(k) : Row{};
      own.add_totals(solver.is, totals);
      data_reach += own.reach;
      __syncwarp();
      Row::each([&](int j) { memory_.tile[rows_.rank][j] = own.entries[j]; });
      __syncwarp();
#pragma unroll 2
      for (int point = 0; point < lanes; ++point) {
        const T* const entries = memory_.tile[point];
        const T mine = entries[i];
        Row::each([&](int j) { add_product(products[j], mine, entries[j]); });
        own_reach += magnitude(mine);
      }
    }
    for (int distance = 1; distance < lanes; distance *= 2) {
      for (T& total : totals) total = plus_partner(total, distance);
      data_reach = plus_partner(data_reach, distance);
    }
    Sums& sums = memory_.workings.next;
    rows_.each(0, N, [&](int) {
      Row::each([&](int j) {
        if (j <= i || j == N) sums(max_of(i, j), min_of(i, j)) = products[j];
      });
      if constexpr (Precise) sums.totals[first_reach + i] = own_reach;
      if (i > 0) return;
      compiled::unrolled<first_reach>([&](int k) { sums.totals[k] = totals[k]; });
      if constexpr (Precise) sums.totals[first_reach + N] = data_reach;
    });
    if (job_.plan.crew > 1) crew_.add_up(sums);
  }

 private:
  using Row = detail::Row<T, N, Precise>;

  struct Memory {
    Workings<T, N, Precise> workings;
    union {
      alignas(16) T tile[lanes][tile_pitch(N, sizeof(T))];
      Spread<T, N> spread;
    };
  };

  __device__ __forceinline__ static Memory& declare() {
    __shared__ Memory teams[warp_lanes / lanes];
    static_assert(sizeof teams <= declared_bytes(N, sizeof(T), Precise));
    return teams[threadIdx.x / lanes];
  }

  const Job& job_;
  Crew crew_;
  const SharedRows rows_;
  Memory& memory_;
};
#endif

}  // namespace hotloop::fit::detail
