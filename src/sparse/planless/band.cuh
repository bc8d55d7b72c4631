// One band system on a GPU, by block cyclic reduction (Heller, "Some aspects of the cyclic
// reduction algorithm for block tridiagonal linear systems", 1976).
//
// In blocks as wide as its half band, the matrix is tridiagonal. Block rows are numbered from 1,
// and each is kept with the identity on its diagonal:
//
//   L x[p - s] + x[p] + U x[p + s] = d        at first with the spacing s = 1
//
// A level puts the equations of p - s and p + s into that of every second p, which doubles the
// spacing. When one is left, the levels are gone through backwards to find the others' unknowns:
//
//   spacing 1    1  2  3  4  5  6  7
//   spacing 2       2     4     6
//   spacing 4             4
//
// A block row takes a team, whose threads each have one row of it and every so many columns. The
// levels' latency is the bound, so those that fit in one CUDA block share a launch.
#pragma once

#include <bit>

#include "core/cuda/team.cuh"
#include "sparse/planless/planless.hpp"

namespace hotloop::sparse {

/// Each block row is [L | U | d], by columns. Its d ends as x.
template <class T>
struct BlockRows {
  T* data;
  int width;
  int64_t count;
  int sides;

  HOTLOOP_INLINE int columns() const { return 2 * width + sides; }
  /// The threads that share one row.
  HOTLOOP_INLINE int sharers() const { return min_of(width, gpu::usual_block / width); }
  HOTLOOP_INLINE int team_size() const { return width * sharers(); }
  HOTLOOP_INLINE int teams_per_block() const { return gpu::usual_block / team_size(); }
  /// The values in a block row that still has its diagonal block D: [D | L | U | d].
  HOTLOOP_INLINE int working_size() const { return width * (width + columns()); }

  __device__ T* column(int64_t p, int j) const { return data + ((p - 1) * columns() + j) * width; }
  __device__ bool has(int64_t p) const { return p >= 1 && p <= count; }

  /// Takes row i of L or U, times column j of the block row that this couples p with, from `value`.
  __device__ void subtract(T& value, int64_t p, int64_t other, int i, int j) const {
    if (!has(other)) return;
    const T* const row = column(p, other < p ? 0 : width) + i;
    const T* const theirs = column(other, j);
#pragma unroll 4
    for (int k = 0; k < width; ++k) subtract_product(value, row[k * width], theirs[k]);
  }
};

/// A thread's place in its team, and the team's.
struct BandMember {
  int row;
  int sharer;
  int team_in_block;
  int64_t team;

  template <class T>
  __device__ explicit BandMember(const BlockRows<T>& rows)
      : row(gpu::Block::rank() % rows.width),
        sharer(gpu::Block::rank() / rows.width % rows.sharers()),
        team_in_block(gpu::Block::rank() / rows.team_size()),
        team(gpu::Block::number() * rows.teams_per_block() + team_in_block) {}
};

/// Writes block row p's entries over the zeros of `work`. Rows past the end are the identity's.
template <class T>
__device__ void spread_entries(const Planless& job, const BlockRows<T>& rows, BandMember me,
                               int64_t p, T* work) {
  const int w = rows.width;
  const int64_t first = (p - 1) * w;
  if (first + me.row >= job.n()) {
    if (me.sharer == 0) work[me.row * w + me.row] = from_real<T>(1);
    return;
  }
  const auto place = [&](int64_t column, T value) {
    const auto j = static_cast<int>(column - first);
    work[(j < 0 ? j + 2 * w : j < w ? j : j + w) * w + me.row] = value;
  };
  job.for_each_entry<T>(first + me.row, place, me.sharer, rows.sharers());
  for (int side = me.sharer; side < rows.sides; side += rows.sharers())
    work[(3 * w + side) * w + me.row] = job.rhs.at<T>(0, side, first + me.row);
}

/// Entry (i, j) of [D | L | U | d], once the equations of p - s and p + s are put into p's.
template <class T>
__device__ T combined(const BlockRows<T>& rows, int64_t p, int64_t s, int i, int j) {
  const int w = rows.width;
  const bool in_d = j < w;
  const bool in_l = !in_d && j < 2 * w;
  const bool in_u = j >= 2 * w && j < 3 * w;
  T value = j >= 3 * w ? rows.column(p, j - w)[i] : from_real<T>(i == j ? 1 : 0);
  if (!in_u) rows.subtract(value, p, p - s, i, in_d ? j + w : j - w);
  if (!in_l) rows.subtract(value, p, p + s, i, in_d ? j : j - w);
  return value;
}

/// Makes the block rows of each spacing from `first` to `last`. Several need a grid of one block.
template <class T>
__global__ void __launch_bounds__(gpu::usual_block)
    reduce_band(const __grid_constant__ Planless job, BlockRows<T> rows, int64_t first,
                int64_t last) {
  const BandMember me(rows);
  const int w = rows.width;
  const int i = me.row;
  T* const work = gpu::dynamic_shared<T>() + me.team_in_block * rows.working_size();
  for (int64_t spacing = first; spacing <= last; spacing *= 2) {
    const int64_t p = (me.team + 1) * spacing;
    const auto for_my_columns = [&](int least, auto body) {
      for (int j = me.sharer; rows.has(p) && j < w + rows.columns(); j += rows.sharers()) {
        if (j >= least) body(j);
      }
    };
    for_my_columns(0, [&](int j) {
      work[j * w + i] = spacing == 1 ? T{} : combined(rows, p, spacing / 2, i, j);
    });
    __syncthreads();
    if (spacing == 1 && rows.has(p)) spread_entries(job, rows, me, p, work);
    __syncthreads();

    // Gauss-Jordan elimination. Step k changes neither row k nor column k, so one barrier does.
    for (int k = 0; k < w; ++k) {
      if (rows.has(p) && i != k) {
        const T factor = work[k * w + i] * reciprocal(work[k * w + k]);
        for_my_columns(k + 1,
                       [&](int j) { subtract_product(work[j * w + i], factor, work[j * w + k]); });
      }
      __syncthreads();
    }
    const T inverse = rows.has(p) ? reciprocal(work[i * w + i]) : T{};
    for_my_columns(w, [&](int j) { rows.column(p, j - w)[i] = inverse * work[j * w + i]; });
    __syncthreads();
  }
}

/// Finds the unknowns of the odd multiples of each spacing, from `first` down to `last`.
template <class T>
__global__ void __launch_bounds__(gpu::usual_block)
    substitute_band(const __grid_constant__ Planless job, BlockRows<T> rows, int64_t first,
                    int64_t last) {
  const BandMember me(rows);
  for (int64_t spacing = first; spacing >= last; spacing /= 2) {
    const int64_t p = (2 * me.team + 1) * spacing;
    const int64_t unknown = (p - 1) * rows.width + me.row;
    for (int side = me.sharer; rows.has(p) && side < rows.sides; side += rows.sharers()) {
      const int j = 2 * rows.width + side;
      T value = rows.column(p, j)[me.row];
      rows.subtract(value, p, p - spacing, me.row, j);
      rows.subtract(value, p, p + spacing, me.row, j);
      rows.column(p, j)[me.row] = value;
      if (unknown < job.n()) job.x<T>(side, unknown) = value;
    }
    __syncthreads();
  }
}

template <class T>
void solve_band(const Cuda& gpu, const Planless& job, const BlockRows<T>& rows) {
  const int teams = rows.teams_per_block();
  const auto launch = [&](auto kernel, std::size_t shared_bytes, int64_t first, int64_t last) {
    const int64_t blocks = ceil_div(rows.count / min_of(first, last), teams);
    gpu::launch(gpu, kernel, {blocks, teams * rows.team_size(), shared_bytes}, job, rows, first,
                last);
  };
  const std::size_t work_bytes = sizeof(T) * teams * rows.working_size();
  const auto widest = static_cast<int64_t>(std::bit_floor<uint64_t>(rows.count));
  int64_t spacing = 1;
  for (; rows.count / spacing > teams; spacing *= 2)
    launch(reduce_band<T>, work_bytes, spacing, spacing);
  launch(reduce_band<T>, work_bytes, spacing, widest);
  launch(substitute_band<T>, 0, widest, spacing);
  while ((spacing /= 2) > 0) launch(substitute_band<T>, 0, spacing, spacing);
}

}  // namespace hotloop::sparse
