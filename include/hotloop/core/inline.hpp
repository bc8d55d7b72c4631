// HOTLOOP_INLINE marks a function that both back ends call.
//
// It is always inlined, and not only for speed: the CPU kernels are compiled once per instruction
// set, and an out-of-line copy from the AVX-512 build could be the one that the linker keeps.
#pragma once

#ifdef __CUDACC__
#define HOTLOOP_INLINE __host__ __device__ __forceinline__
#else
#define HOTLOOP_INLINE inline __attribute__((always_inline))
#endif

// Keeps a GPU's compiler from unrolling the loop that follows.
#ifdef __CUDA_ARCH__
#define HOTLOOP_ROLLED _Pragma("unroll 1")
#else
#define HOTLOOP_ROLLED
#endif
