// Hopper's own instructions, behind names. Only files that are built for it may include this.
//
// A cluster is a few blocks that run at the same time and can reach each other's shared memory. A
// bulk copy moves a whole range between global and shared memory at one thread's request, and a
// load reports its progress to a barrier. NVIDIA's PTX ISA manual specifies each instruction.
#pragma once

#include <cuda_runtime.h>

#include "core/cuda/ptx.cuh"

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

/// Arrives without publishing this thread's writes, and so without waiting for its loads and
/// stores.
__device__ inline void cluster_arrive_relaxed() {
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}

/// Writes to where `shared` is in another block of the cluster.
__device__ inline void store_to_block(float4* shared, int rank, float4 value) {
  auto address = shared_address(shared);
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  asm volatile("st.shared::cluster.v4.f32 [%0], {%1, %2, %3, %4};" ::"r"(address), "f"(value.x),
               "f"(value.y), "f"(value.z), "f"(value.w)
               : "memory");
}

/// The reverse of load_matrices.
__device__ inline void store_matrices(void* shared_row, uint4 parts) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                   shared_address(shared_row)),
               "r"(parts.x), "r"(parts.y), "r"(parts.z), "r"(parts.w)
               : "memory");
}

/// Bulk copies and a warpgroup's products see ordinary writes to shared memory only after this.
__device__ inline void show_to_bulk_copies() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/// A barrier in shared memory (PTX's mbarrier). It opens once enough threads have arrived and the
/// bytes of bulk copies that they announced have landed. It then resets itself for its next phase.
class BulkBarrier {
 public:
  /// One thread calls this, and the block must synchronise before any uses the barrier.
  __device__ void start(int arrivals) {
    asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address()), "r"(arrivals) : "memory");
    show_to_bulk_copies();
  }

  /// Arrives, and announces that bulk copies of so many bytes are to be waited for.
  __device__ void arrive(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(address()), "r"(bytes)
                 : "memory");
  }

  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  /// Arrives at the barrier that is in this one's place in a block of the cluster.
  __device__ void arrive_in_block(int rank) {
    asm volatile(
        "{ .reg .b32 far; mapa.shared::cluster.u32 far, %0, %1;"
        "mbarrier.arrive.shared::cluster.b64 _, [far]; }" ::"r"(address()),
        "r"(rank)
        : "memory");
  }

  /// This thread arrives once all that it gave to copy_async has landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(address()) : "memory");
  }

  /// Starts a bulk copy that reports to this barrier. Both addresses and the size are multiples of
  /// 16.
  __device__ void bulk_load(void* shared, const void* global, uint32_t bytes) {
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
            "r"(shared_address(shared)),
        "l"(global), "r"(bytes), "r"(address())
        : "memory");
  }

  /// Waits until the barrier has opened for `phase`, counting from 0. Only the phase's parity is
  /// tested, so a thread must not fall two phases behind, and on a new barrier phase -1 has passed.
  __device__ void wait(uint32_t phase = 0) {
    // NOLINTNEXTLINE(bugprone-infinite-loop): the instruction sets `open`.
    for (uint32_t open = 0; open == 0;) {
      asm volatile(
          "{ .reg .pred p; mbarrier.try_wait.parity.shared.b64 p, [%1], %2; selp.u32 %0, 1, 0, p; }"
          : "=r"(open)
          : "r"(address()), "r"(phase % 2)
          : "memory");
    }
  }

 private:
  __device__ uint32_t address() { return shared_address(&state_); }

  uint64_t state_;
};

/// A bulk copy from shared to global memory. It returns once the shared memory may be reused.
__device__ inline void bulk_store(void* global, const void* shared, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(global),
               "r"(shared_address(shared)), "r"(bytes)
               : "memory");
  asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::: "memory");
}

}  // namespace hotloop::gpu
