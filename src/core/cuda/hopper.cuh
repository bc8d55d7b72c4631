// Hopper's own instructions. Only files that are built for it may include this.
#pragma once

#include <cuda_runtime.h>

#include "core/scalar.hpp"

namespace hotloop::gpu {

/// Which cluster this block is in, its place there, and how many blocks that has.
__device__ inline int64_t cluster_number() {
  unsigned number = 0;
  asm("mov.u32 %0, %%clusterid.x;" : "=r"(number));
  return number;
}

__device__ inline int cluster_rank() {
  int rank = 0;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

__device__ inline int cluster_size() {
  int size = 0;
  asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(size));
  return size;
}

/// The halves of a barrier for all of a cluster's threads. What each wrote before it arrived is
/// seen by the others once they have waited.
__device__ inline void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
__device__ inline void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

/// Arrives with nothing to show, and so without waiting for this thread's loads and stores.
__device__ inline void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

/// Writes to where `shared` is in another block of the cluster.
__device__ inline void store_to_block(float4* shared, int rank, float4 value) {
  auto address = static_cast<unsigned>(__cvta_generic_to_shared(shared));
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(value.x),
               "f"(value.y), "f"(value.z), "f"(value.w)
               : "memory");
}

}  // namespace hotloop::gpu
