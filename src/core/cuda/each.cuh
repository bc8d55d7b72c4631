// The GPU's half of each.hpp.
#pragma once

#include "core/cuda/launch.cuh"
#include "core/each.hpp"

namespace hotloop {

template <class Pass>
__global__ void run_pass(const __grid_constant__ Pass pass, int64_t count) {
  if (const int64_t i = gpu::thread_number(); i < count) pass(i, i + 1);
}

template <class Pass>
void each(const Cuda& gpu, int64_t count, const Pass& pass) {
  gpu::launch(gpu, run_pass<Pass>, gpu::grid_for(count), pass, count);
}

}  // namespace hotloop
