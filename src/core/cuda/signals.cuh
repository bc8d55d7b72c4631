// Waiting for other warps and blocks of the same kernel, through counters in global memory.
//
// A wait ends only if whoever it waits for is running. So either the launch is cooperative, or work
// is handed out in an order in which nothing waits for what comes later.
#pragma once

#include "core/cuda/team.cuh"

namespace hotloop::gpu {

/// Who may be at the other end of a signal. One that stays within a block is much quicker.
enum class Reach : std::uint8_t { block, device };

/// Reads a counter. What was written before it got that value is visible afterwards.
__device__ inline int32_t read_signal(const int32_t* counter, Reach reach) {
  int32_t value = 0;
  if (reach == Reach::block) {
    asm volatile("ld.acquire.cta.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  } else {
    asm volatile("ld.acquire.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  }
  return value;
}

/// A whole warp adds 1 to a counter, after all that its lanes have written.
__device__ inline void send_signal(int32_t* counter, Reach reach) {
  __syncwarp();
  if (Warp::rank() != 0) return;
  if (reach == Reach::block) {
    asm volatile("red.release.cta.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
  } else {
    asm volatile("red.release.gpu.global.add.s32 [%0], 1;" ::"l"(counter) : "memory");
  }
}

/// A warp's view of a counter that only rises. It is not read again for a value that it has passed.
class Progress {
 public:
  __device__ Progress(const int32_t* counter, Reach reach) : counter_(counter), reach_(reach) {}

  __device__ void await(int32_t count) {
    while (seen_ < count) seen_ = read_signal(counter_, reach_);
    __syncwarp();
  }

 private:
  const int32_t* counter_;
  Reach reach_;
  int32_t seen_ = 0;
};

/// A barrier for several blocks. Each adds 1 to a counter that starts at 0, and waits for it to
/// reach the next multiple of their number, so nothing ever has to reset it.
__device__ inline void meet(unsigned long long* arrivals, int blocks) {
  __syncthreads();
  if (Block::rank() == 0) {
    __threadfence();
    const auto before = atomicAdd(arrivals, 1);
    const auto all = before - before % blocks + blocks;
    while (*static_cast<volatile unsigned long long*>(arrivals) < all) {
    }
    __threadfence();
  }
  __syncthreads();
}

}  // namespace hotloop::gpu
