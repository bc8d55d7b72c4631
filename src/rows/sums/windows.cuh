// How a GPU divides a job of pooling by segments (segments.hpp has the method), and the kernel that
// finds the cuts. A warp then takes each window, or each piece of its rows; see pooling.cuh.
#pragma once

#include "core/arena.hpp"
#include "rows/sums/segments.hpp"
#include "rows/sums/team.cuh"

namespace hotloop::rows {

/// Segments that come from the caller's offsets, which may be empty or bad.
template <class Segments>
concept FromOffsets = requires(const Segments& offsets) { offsets.is_bad(0); };

struct Windows {
  static constexpr int block_threads = gpu::small_block;
  static constexpr int per_block = block_threads / gpu::warp_size;

  Teams teams;
  Stretches stretches;
  int64_t length;
  int64_t count;
  int finders;  ///< The blocks that find cuts. Each leaves a verdict on its share of the offsets.
  bool* verdicts;
  Cut* cuts;
  uint32_t* counters;  ///< For each piece.
  uint32_t* slots;     ///< [slots, words of a pool, all the pieces' lanes]

  template <class Segments>
  Windows(const Cuda& gpu, Arena& arena, const Segments& segments, const Teams& teams,
          const Stretches& stretches, int pool_bytes)
      : teams(teams), stretches(stretches) {
    // Short windows give a small job more warps, but a warp with no start in its window is idle.
    constexpr int64_t warps_to_fill = 48;
    const int64_t places = max_of<int64_t>(segments.places(), 1);
    const int64_t wanted = ceil_div<int64_t>(warps_to_fill * gpu.multiprocessors, teams.pieces);
    length = max_of(ceil_div(places, wanted), min_of<int64_t>(4 * teams.per_warp, gpu::warp_size));
    if constexpr (FromOffsets<Segments>)
      length = max_of(length, places / max_of<int64_t>(segments.bags(), 1));
    length = min_of(length, stretches.length());
    count = ceil_div(places, length);
    finders = min_of<int64_t>(ceil_div(places + 1, 2 * gpu::largest_block), block_threads);
    verdicts = arena.take<bool>(finders);
    cuts = arena.take<Cut>(count + 1);
    counters = arena.take<uint32_t>(stretches.counters() * teams.pieces);
    slots = arena.take<uint32_t>(stretches.slots() * (pool_bytes / 4) * teams.pieces * teams.lanes);
  }

  gpu::Grid grid() const { return {ceil_div(count, per_block) * teams.pieces, block_threads}; }

  /// The number of this warp's window.
  __device__ int64_t own() const {
    return int64_t{blockIdx.x / teams.pieces} * per_block + gpu::Block::warp();
  }

  /// All of a block's threads must ask.
  __device__ bool has_bad_offsets() const {
    return __syncthreads_or(threadIdx.x < finders && verdicts[threadIdx.x]) != 0;
  }
};

template <class Segments>
__global__ void __launch_bounds__(gpu::largest_block)
    find_cuts(const __grid_constant__ Segments segments, const __grid_constant__ Windows windows) {
  // Neighbouring warps' worth of items go to different blocks, so that a short list uses them all.
  const auto in_turn = [](int64_t count, auto work) {
    const int64_t warp = gpu::Block::warp() * gridDim.x + blockIdx.x;
    for (int64_t i = warp * gpu::warp_size + gpu::Warp::rank(); i < count;
         i += gridDim.x * blockDim.x)
      work(i);
  };
  in_turn(windows.count + 1, [&](int64_t i) {
    windows.cuts[i] = windows.stretches.cut_at(segments, i * windows.length);
  });
  in_turn(windows.stretches.counters() * windows.teams.pieces,
          [&](int64_t i) { windows.counters[i] = 0; });
  if constexpr (FromOffsets<Segments>) {
    const bool is_bad = __syncthreads_or(segments.has_bad(gpu::thread_number(), segments.count,
                                                          gridDim.x * blockDim.x)) != 0;
    if (threadIdx.x == 0) windows.verdicts[blockIdx.x] = is_bad;
  }
}

}  // namespace hotloop::rows
