// The instructions that CUDA C++ does not name. All exist from sm_80 on.
#pragma once

#include <cuda_runtime.h>

#include "core/scalar.hpp"

namespace hotloop::gpu {

/// Starts copying 16 aligned bytes from global to shared memory, bypassing registers and L1. If
/// not `present`, it reads nothing and writes zeros.
__device__ inline void copy_async(void* shared, const void* global, bool present = true) {
  const auto address = static_cast<unsigned>(__cvta_generic_to_shared(shared));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(global),
               "r"(present ? 16 : 0)
               : "memory");
}

/// Closes a group of the copies that this thread has started.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most the newest `Pending` of this thread's groups are unfinished.
template <int Pending>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// e^x from one multiplication and one special-function instruction. The relative error is about
/// (2 + |x|) * 2^-23, and results below 2^-126 become 0.
__device__ inline float fast_exp(float x) {
  float result = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * 1.44269504F));
  return result;
}

/// The greater of each half of two pairs of bfloat16. As in fmaxf, a NaN loses.
__device__ inline uint32_t max_bfloat16(uint32_t a, uint32_t b) {
  uint32_t pair = 0;
  asm("max.bf16x2 %0, %1, %2;" : "=r"(pair) : "r"(a), "r"(b));
  return pair;
}

/// Two floats rounded to nearest-even bfloat16, in memory order.
__device__ inline uint32_t pack_bfloat16(float first, float second) {
  uint32_t pair = 0;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

}  // namespace hotloop::gpu
