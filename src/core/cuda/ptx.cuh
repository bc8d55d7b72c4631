// Names for the PTX instructions that CUDA C++ does not offer as plain functions. All exist from
// sm_80 on, and NVIDIA's PTX ISA manual specifies each.
//
// The asynchronous copies let a kernel load its next data while it computes:
//
//   copy_async(...);      // As many as needed.
//   commit_copies();      // They become one group.
//   ...                   // Other work, which may commit more groups.
//   await_copies<0>();    // This thread's copies have landed.
//   __syncthreads();      // Now everyone's have.
#pragma once

#include <cuda_runtime.h>

#include "core/scalar.hpp"
#include "core/tanh.hpp"

namespace hotloop::gpu {

__device__ inline uint32_t shared_address(const void* shared) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(shared));
}

/// Starts copying 16 aligned bytes from global to shared memory, bypassing registers and L1. If
/// not `present`, it reads nothing and writes zeros.
__device__ inline void copy_async(void* shared, const void* global, bool present = true) {
  const auto address = shared_address(shared);
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(global),
               "r"(present ? 16 : 0)
               : "memory");
}

/// The same for one object of 4, 8 or 16 bytes. It goes through L1, so that copies of its
/// neighbours in the cache line hit there.
template <class T>
__device__ void copy_async_cached(T* shared, const T* global, bool present = true) {
  const auto address = shared_address(shared);
  asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(address), "l"(global),
               "n"(sizeof(T)), "r"(present ? static_cast<int>(sizeof(T)) : 0)
               : "memory");
}

/// Closes a group of the copies that this thread has started.
__device__ inline void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

/// Waits until at most the newest `Pending` of this thread's groups are unfinished.
template <int Pending>
__device__ void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

/// Like __ldg, but the compiler may not move it down to its first use. That lets a load be in
/// flight across a barrier.
__device__ inline int load_early(const int* global) {
  int value = 0;
  asm volatile("ld.global.nc.s32 %0, [%1];" : "=r"(value) : "l"(global));
  return value;
}

__device__ inline int2 load_early(const int2* global) {
  int2 value{};
  asm volatile("ld.global.nc.v2.s32 {%0, %1}, [%2];" : "=r"(value.x), "=r"(value.y) : "l"(global));
  return value;
}

__device__ inline int4 load_early(const int4* global) {
  int4 value{};
  asm volatile("ld.global.nc.v4.s32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "l"(global));
  return value;
}

/// Asks for the line that holds a valid address to be brought into L2.
__device__ inline void prefetch(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(global));
}

/// e^x from one multiplication and one special-function instruction. The relative error is about
/// (2 + |x|) * 2^-23, and results below 2^-126 become 0.
__device__ inline float fast_exp(float x) {
  float result = 0;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * 1.44269504F));
  return result;
}

/// 1 / x to one unit in the last place, for a normal x whose reciprocal is normal too.
__device__ inline float fast_reciprocal(float x) {
  float result = 0;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

/// tanh x, with a relative error under 5e-7. Unlike tanhf it has no branch, so the calls on a
/// thread's many values overlap.
__device__ inline float branchless_tanh(float x) {
  const float decay = fast_exp(-2 * fabsf(x));
  return tanh_of(x, decay * fast_reciprocal(1 + decay));
}

/// A warp loads four 8 x 8 matrices of 16-bit values, in the layout that the tensor cores take.
/// Each lane l passes the address of one row: row l % 8 of matrix l / 8.
__device__ inline uint4 load_matrices(const void* shared_row) {
  uint4 parts{};
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(parts.x), "=r"(parts.y), "=r"(parts.z), "=r"(parts.w)
               : "r"(shared_address(shared_row))
               : "memory");
  return parts;
}

/// A warp multiplies float16 matrices of 16 x 16 and 16 x 8 on the tensor cores, and adds the
/// result to its float32 sums. Lane l holds four sums: in rows l / 4 and l / 4 + 8, the two columns
/// from l % 4 * 2.
__device__ inline void multiply_16x8(float* sums, uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

/// Two floats rounded to nearest-even bfloat16, in memory order.
__device__ inline uint32_t pack_bfloat16(float first, float second) {
  uint32_t pair = 0;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

__device__ inline uint32_t pack_float16(float first, float second) {
  uint32_t pair = 0;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}

}  // namespace hotloop::gpu
