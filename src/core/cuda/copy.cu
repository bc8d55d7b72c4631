// A thread for each element. Dense copies do not come here.
#include "core/copy.hpp"
#include "core/cuda/launch.cuh"

namespace hotloop {
namespace {

__global__ void copy_elements(const __grid_constant__ StridedCopy copy) {
  if (gpu::thread_number() < copy.count) copy(gpu::thread_number());
}

}  // namespace

void enqueue(const Cuda& gpu, const StridedCopy& copy) {
  gpu::launch(gpu, copy_elements, gpu::grid_for(copy.count), copy);
}

}  // namespace hotloop
