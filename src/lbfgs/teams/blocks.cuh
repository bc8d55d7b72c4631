// A team of one block, or of several, for problems too large for a warp. Each block owns a segment
// of the variables, and its threads stride over it, on vectors that stay in global memory. A block
// has a power of two of threads, from 64 to 512.
//
// Members need each other only for sums and maxima, which climb three levels:
//
//   lanes of a warp     shuffles
//   warps of a block    shared memory, and one barrier
//   blocks of a team    global memory, and a barrier that spins on a counter
//
// Every block combines the same partial results in the same order, so all get the same bits and
// take the same branches. The spinning would never end unless all the blocks were running at once,
// so a team of several needs a cooperative launch.
#pragma once

#include "core/cuda/ptx.cuh"
#include "core/cuda/signals.cuh"
#include "core/cuda/team.cuh"
#include "lbfgs/problems.hpp"

namespace hotloop::lbfgs {

struct Element {
  int64_t index;

  template <class T>
  __device__ T load(const T* row) const {
    return row[index];
  }

  template <class T>
  __device__ void store(T* row, T value) const {
    row[index] = value;
  }
};

/// An element of a pass that stores between its loads, which keeps the compiler from issuing later
/// ones early. So each load also sends for one that is `ahead`.
struct LeadingElement : Element {
  int64_t ahead;

  template <class T>
  __device__ T load(const T* row) const {
    if (ahead > index) gpu::prefetch(row + ahead);
    return row[index];
  }
};

/// Combines the totals of a block's threads, with one barrier.
template <class T>
class BlockReducer {
 public:
  template <class... Totals>
  __device__ void operator()(Totals&... totals) const {
    static_assert(sizeof...(Totals) <= most_totals);
    WarpTotals& warp_totals = next_warp_totals();
    across_lanes(gpu::warp_size, totals...);
    int row = 0;
    if (gpu::Warp::rank() == 0) ((warp_totals[row++][gpu::Block::warp()] = totals.total), ...);
    __syncthreads();
    row = 0;
    ((totals.total = warp_totals[row++][gpu::Block::rank() & (gpu::Block::warps() - 1)]), ...);
    across_lanes(gpu::Block::warps(), totals...);
  }

 private:
  static constexpr int most_totals = 7;
  using WarpTotals = T[most_totals][most_block_threads / gpu::warp_size];

  // Two buffers are used by turns, so that a fast warp can write its next totals while a slow one
  // still reads the last. That saves a second barrier.
  __device__ WarpTotals& next_warp_totals() const {
    __shared__ WarpTotals buffers[2];
    return buffers[turn_ ^= 1];
  }

  template <class... Totals>
  __device__ static void across_lanes(int lanes, Totals&... totals) {
#pragma unroll
    for (int distance = 1; distance < gpu::warp_size; distance *= 2) {
      if (distance > 1 && distance >= lanes) break;
      ((totals.total = Totals::combine(totals.total, __shfl_xor_sync(~0U, totals.total, distance))),
       ...);
    }
  }

  mutable int turn_ = 0;
};

/// A block's place among those that share its problem.
template <class T>
struct BlockGroup {
  int blocks = 1;
  int member = 0;
  T* partials = nullptr;  ///< [2, blocks * partials_per_block]
  unsigned long long* arrivals = nullptr;

  /// Given the first problem's group. Each problem has consecutive blocks of the grid.
  __device__ BlockGroup of_this_block() const {
    const int64_t problem = blockIdx.x / blocks;
    return {blocks, static_cast<int>(blockIdx.x % blocks),
            partials + problem * 2 * blocks * partials_per_block, arrivals + problem};
  }
};

template <class T>
class BlockTeam {
 public:
  using Scalar = T;
  using Pack = T;

  const int64_t begin;
  const int64_t end;  ///< It is before `begin` if the problem ends before this segment.

  __device__ BlockTeam(int64_t begin, int64_t end, const BlockGroup<T>& group = {})
      : begin(begin), end(end), group_(group) {}

  template <class Body>
  __device__ void each(Body body) const {
#pragma unroll 4
    for (int64_t i = begin + gpu::Block::rank(); i < end; i += gpu::Block::size()) body(Element{i});
  }

  template <class... Totals>
  __device__ void reduce(Totals&... totals) const {
    ((totals.total = totals.part), ...);
    across_block_(totals...);
    if (group_.blocks == 1) return;
    T* const partials = next_partials();
    int column = 0;
    if (gpu::Block::rank() == 0)
      ((partials[column++ * group_.blocks + group_.member] = totals.total), ...);
    meet();
    const int sender = gpu::Block::rank();
    column = 0;
    ((totals.total =
          sender < group_.blocks ? __ldcg(partials + column++ * group_.blocks + sender) : 0),
     ...);
    across_block_(totals...);
  }

  /// Replaces each of `count` sums in shared memory by its total over the team's blocks. It acts as
  /// a barrier both before and after.
  __device__ void total(T* sums, int count) const {
    __syncthreads();
    if (group_.blocks == 1) return;
    T* const partials = next_partials();
    const int rank = gpu::Block::rank();
    if (rank < count) partials[rank * group_.blocks + group_.member] = sums[rank];
    meet();
    for (int column = gpu::Block::warp(); column < count; column += gpu::Block::warps()) {
      T sum = 0;
#pragma unroll 8
      for (int sender = gpu::Warp::rank(); sender < group_.blocks; sender += gpu::warp_size)
        sum += __ldcg(partials + column * group_.blocks + sender);
      sum = gpu::Warp::reduce(sum, gpu::Sum{});
      if (gpu::Warp::rank() == 0) sums[column] = sum;
    }
    __syncthreads();
  }

  template <class Body>
  __device__ T sum_over(Body body) const {
    // Further ahead hides more of the wait, but leaves more of a short segment with no prefetch.
    constexpr int turns_ahead = 32 / sizeof(T);
    return detail::plain_sum(*this, [&](Element at) {
      const int64_t ahead = at.index + turns_ahead * gpu::Block::size();
      return body(LeadingElement{at, ahead < end ? ahead : 0});
    });
  }

  __device__ static detail::InPlace<T> open(T* row) { return {row}; }
  __device__ static detail::InPlace<T> open(detail::InPlace<T> row) { return row; }
  __device__ static detail::InPlace<T> blank(T* row) { return {row}; }
  template <class Row>
  __device__ static void close(detail::InPlace<T>, Row) {}
  __device__ bool in_first_block() const { return group_.member == 0; }
  __device__ bool leads() const { return in_first_block() && gpu::Block::rank() == 0; }

 private:
  // Two buffers are used by turns, as in BlockReducer. They are read with __ldcg, which bypasses
  // L1, since other multiprocessors write them.
  __device__ T* next_partials() const {
    return group_.partials + (partials_turn_ ^= 1) * group_.blocks * partials_per_block;
  }

  __device__ void meet() const { gpu::meet(group_.arrivals, group_.blocks); }

  const BlockGroup<T> group_;
  const BlockReducer<T> across_block_{};
  mutable int partials_turn_ = 0;
};

}  // namespace hotloop::lbfgs
