// One triangular system on a GPU, with no analysis of its levels (after Liu and others, "A
// synchronization-free algorithm for parallel sparse triangular solves", 2016).
//
// A warp takes a chunk of 32 rows, a lane to a row, and signals when its unknowns are written.
// Chunks are handed out in order, so whatever one waits for is already running.
//
//   | far: one entry at a time | previous chunk | own chunk |
//                              '------ a dense tile --------'
//
// In a long chain, each chunk waits for the one before it, and that latency is the bound. So the
// near entries wait in shared memory, and unknowns then go round by shuffle.
#pragma once

#include "core/cuda/signals.cuh"
#include "sparse/planless/planless.hpp"

namespace hotloop::sparse {

inline constexpr int chunk_rows = gpu::warp_size;

/// `signals` starts as zeros: the next ticket, and then one for each chunk of each side.
template <class T>
__global__ void __launch_bounds__(chunk_rows)
    substitute_chunks(const __grid_constant__ Planless job, int32_t* signals) {
  __shared__ T tile[2 * chunk_rows][chunk_rows];  // By columns. A lane uses only its own row.
  const int lane = gpu::Warp::rank();
  const auto sides = static_cast<int>(job.sides);
  const int ticket = gpu::shuffle(lane == 0 ? atomicAdd(signals, 1) : 0, 0);
  const int side = ticket % sides;
  const int64_t chunk = ticket / sides;
  const auto signal_of = [&](int64_t any) { return signals + 1 + any * sides + side; };
  const auto await = [&](int64_t any) {
    while (gpu::read_signal(signal_of(any), gpu::Reach::device) == 0) {
    }
  };

  const int64_t tile_start = (chunk - 1) * chunk_rows;
  const bool has_row = chunk * chunk_rows + lane < job.n();
  const int64_t row = job.in_order(chunk * chunk_rows + lane);
  for (auto& column : tile) column[lane] = {};
  T sum{};
  bool needs_previous = false;
  if (has_row) {
    sum = job.rhs.at<T>(0, side, row);
    int64_t awaited = -1;
    job.for_each_entry<T>(row, [&](int64_t column, T value) {
      const int64_t step = job.in_order(column);
      if (step >= tile_start) {
        tile[step - tile_start][lane] = value;
        needs_previous |= step < tile_start + chunk_rows;
        return;
      }
      if (step / chunk_rows != awaited) await(awaited = step / chunk_rows);
      subtract_product(sum, value, job.x<T>(side, column));
    });
  }
  const T inverse = has_row ? reciprocal(tile[chunk_rows + lane][lane]) : T{};

  if (__any_sync(~0U, needs_previous)) {
    await(chunk - 1);
    const T previous = job.x<T>(side, job.in_order(tile_start + lane));
#pragma unroll 8
    for (int k = 0; k < chunk_rows; ++k)
      subtract_product(sum, tile[k][lane], gpu::shuffle(previous, k));
  }
#pragma unroll 8
  for (int k = 0; k < chunk_rows; ++k) {
    const T found = gpu::shuffle(inverse * sum, k);
    if (lane > k) subtract_product(sum, tile[chunk_rows + k][lane], found);
  }
  if (has_row) job.x<T>(side, row) = inverse * sum;
  gpu::send_signal(signal_of(chunk), gpu::Reach::device);
}

}  // namespace hotloop::sparse
