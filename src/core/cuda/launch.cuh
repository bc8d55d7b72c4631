// Launching kernels, and what they all need to know about where they are.
#pragma once

#include <cuda_runtime.h>

#include "core/cuda/runtime.hpp"
#include "core/scalar.hpp"
#include "core/text.hpp"
#include "hotloop/core/error.hpp"

namespace hotloop::gpu {

inline constexpr int warp_size = 32;

/// Threads to a block. A block holds its registers until its slowest warp ends, so the small size
/// is for items of long or uneven work. The largest is for running sums over a block.
inline constexpr int usual_block = 256;
inline constexpr int small_block = 128;
inline constexpr int largest_block = 1024;

struct Grid {
  int64_t blocks;
  int threads;
  std::size_t shared_bytes = 0;
  bool together = false;  ///< The blocks wait for each other, so all must run at once.
  int cluster = 1;  ///< Blocks to a cluster. Only for kernels built for Hopper, and not `together`.
};

/// A thread for each of `count` items.
inline Grid grid_for(int64_t count, int threads = usual_block) {
  return {ceil_div(count, threads), threads};
}

__device__ inline int64_t thread_number() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }

template <class T>
__device__ T* dynamic_shared() {
  extern __shared__ uint4 memory[];
  return reinterpret_cast<T*>(memory);
}

/// How many blocks of a kernel the whole device runs at once.
template <class Kernel>
int resident_blocks(const Cuda& gpu, Kernel* kernel, int threads, std::size_t shared_bytes) {
  allow_shared(gpu, reinterpret_cast<const void*>(kernel), shared_bytes);
  int each = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, threads, shared_bytes),
        "asking about a kernel");
  // These two matter only where a smaller GPU is imitated.
  constexpr std::size_t reserved = 1024;
  each = min_of<int>(each, (gpu.shared_bytes + reserved) / (shared_bytes + reserved));
  each = min_of(each, gpu.resident_threads / threads);
  return max_of(each, 1) * gpu.multiprocessors;
}

/// Enqueues a kernel, unless the grid is empty.
template <class... Parameters, class... Arguments>
void launch(const Cuda& gpu, void (*kernel)(Parameters...), Grid grid,
            const Arguments&... arguments) {
  if (grid.blocks == 0) return;
  if (grid.blocks > largest<int32_t>) {
    throw ValueError(text("the input is too large: it needs ", grid.blocks, " CUDA blocks"));
  }
  allow_shared(gpu, reinterpret_cast<const void*>(kernel), grid.shared_bytes);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(grid.blocks), gpu.batch);
  config.blockDim = grid.threads;
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = gpu.stream;
  cudaLaunchAttribute attribute{};
  if (grid.together) {
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  } else {
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  config.attrs = &attribute;
  config.numAttrs = grid.together || grid.cluster > 1 ? 1 : 0;
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace hotloop::gpu
