// The GPU's kernels for sweeps, and the helpers that they share. nearest.hpp explains sweeps.
#pragma once

#include "core/atomic.hpp"
#include "core/cuda/team.cuh"
#include "match/search/exact/nearest.hpp"

namespace hotloop::match {

/// No kernel reads a longer run of positions.
inline constexpr int longest_run = 128;

/// Runs the sweeps of any search.
void sweep_tiles(const Cuda& gpu, Nearest job);

/// Runs them faster for few channels and patches from 3 x 3 to 9 x 9 with a step of 1. For any
/// other search it does nothing and returns false.
bool sweep_diagonals(const Cuda& gpu, Nearest job);

/// Does without sweeps, for a table or a search of single pixels, if the patches have few terms and
/// are not cut. For any other job it does nothing and returns false.
bool multiply_unfolded(const Cuda& gpu, const Nearest& job);

/// The product if both taps are inside their maps, or else 0. The flags are words of
/// Packed::inside. Masking the bits also clears a NaN, which multiplying by 0 would not.
__device__ inline float if_both_inside(float product, float query_flag, float key_flag) {
  return bits_as<float>(bits_as<uint32_t>(product) & bits_as<uint32_t>(query_flag) &
                        bits_as<uint32_t>(key_flag));
}

/// `value_at(index)`, written so that an array that it reads can stay in registers.
template <int Count>
__device__ float pick(int index, auto value_at) {
  float value = 0;
#pragma unroll
  for (int i = 0; i < Count; ++i) value = i == index ? value_at(i) : value;
  return value;
}

template <int Count>
__device__ float pick(const float (&values)[Count], int index) {
  return pick<Count>(index, [&](int i) { return values[i]; });
}

/// The least similarity with which a key from `first_key` on could beat the candidate `best`. If
/// that comes before them all, a tie cannot win, so the bar is the next float up. In a flat picture
/// nearly every pair ties, and would otherwise reach it.
__device__ inline float bar_of(uint64_t best, uint32_t first_key) {
  if (best == 0) return -infinity<float>;
  return value_of(best + (index_of(best) < first_key ? uint64_t{1} << 32 : 0));
}

/// The first row of a sweep, from `y` on, for which is_wanted() returns `wanted`; or else the
/// sweep's end. The whole warp must call it, and tests 32 rows at a time.
__device__ inline int32_t first_row_where(const Nearest& job, const Sweep& sweep, int32_t y,
                                          int keys, bool wanted) {
  for (; y < sweep.end_row; y += gpu::warp_size) {
    const int32_t mine = y + gpu::Warp::rank();
    const uint32_t found =
        __ballot_sync(~0U, mine >= sweep.end_row || job.is_wanted(sweep, mine, keys) == wanted);
    if (found != 0) return y + __ffs(static_cast<int>(found)) - 1;
  }
  return sweep.end_row;
}

/// Calls `body(part)` for each stretch of a sweep's rows that the masks leave work in.
__device__ void for_each_part(const Nearest& job, const Sweep& sweep, int keys, auto body) {
  Sweep part = sweep;
  for (int32_t y = sweep.first_row; y < sweep.end_row; y = part.end_row) {
    part.first_row = first_row_where(job, sweep, y, keys, true);
    part.end_row = first_row_where(job, sweep, part.first_row, keys, false);
    if (part.first_row < part.end_row) body(part);
  }
}

}  // namespace hotloop::match
