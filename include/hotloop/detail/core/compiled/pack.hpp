// Code that is written once for a GPU thread's scalar and a CPU's vector, which is called a pack.
// Either is a `Real`. Comparing two gives a mask, and `mask ? a : b` chooses lane by lane.
#pragma once

#include "hotloop/detail/core/arithmetic.hpp"

// For a rare path that would otherwise be copied into a GPU's kernel many times.
#ifdef __CUDACC__
#define HOTLOOP_OUTLINED __host__ __device__ __noinline__
#else
#define HOTLOOP_OUTLINED
#endif

namespace hotloop::compiled {

inline constexpr int warp_lanes = 32;

/// As std::conditional_t, which NVRTC lacks.
template <bool First, class A, class B>
struct Choice : Same<A> {};
template <class A, class B>
struct Choice<false, A, B> : Same<B> {};
template <bool First, class A, class B>
using Either = typename Choice<First, A, B>::type;

template <class T, int Width>
struct PackOf {
#ifndef __CUDACC__
  using type [[gnu::vector_size(Width * sizeof(T))]] = T;
#endif
};

template <class T>
struct PackOf<T, 1> {
  using type = T;
};

inline constexpr int widest_pack_bytes = 64;

/// The widest pack that this file is being compiled for.
template <class T>
using NativePack = typename PackOf<T,
#if defined(__CUDACC__)
                                   1  // nvcc takes no vector types in code that a GPU could call.
#elif defined(__AVX512F__)
                                   64 / sizeof(T)
#elif defined(__AVX__)
                                   32 / sizeof(T)
#else
                                   16 / sizeof(T)
#endif
                                   >::type;

template <class Real>
concept Packed = requires(Real pack) { pack[0]; };

template <class Real>
HOTLOOP_INLINE auto get_lane(const Real& value, [[maybe_unused]] int lane) {
  if constexpr (Packed<Real>) {
    return value[lane];
  } else {
    return value;
  }
}

template <class Real>
using ScalarOf = decltype(get_lane(Real{}, 0));
template <class Real>
using MaskOf = decltype(Real{} < Real{1});
template <class Real>  // NOLINTNEXTLINE(bugprone-sizeof-expression): a scalar has a width of 1.
inline constexpr int width_of = sizeof(Real) / sizeof(ScalarOf<Real>);
template <class Real>
inline constexpr bool is_single = sizeof(ScalarOf<Real>) == sizeof(float);

template <class Real>
HOTLOOP_INLINE void set_lane(Real& value, [[maybe_unused]] int lane, ScalarOf<Real> to) {
  if constexpr (Packed<Real>) {
    value[lane] = to;
  } else {
    value = to;
  }
}

template <class Real>
HOTLOOP_INLINE Real splat(double value) {
  return static_cast<ScalarOf<Real>>(value) - Real{};  // Unlike adding zero, this keeps -0.
}

template <class Real>
HOTLOOP_INLINE MaskOf<Real> mask_of(bool holds) {
  return splat<Real>(holds ? 1 : 0) > 0;
}

/// Applies a function of scalars to each lane.
template <class Function, class Real, class... More>
HOTLOOP_INLINE Real by_lane(Function function, Real first, More... more) {
  Real result = first;
  for (int lane = 0; lane < width_of<Real>; ++lane)
    set_lane(result, lane, function(get_lane(first, lane), get_lane(more, lane)...));
  return result;
}

/// Whether a mask holds in any lane of a pack, or of a warp, all of whose threads must call this.
template <class Mask>
HOTLOOP_INLINE bool any(Mask mask) {
  if constexpr (!Packed<Mask>) {
#ifdef __CUDA_ARCH__
    return __any_sync(~0U, mask) != 0;
#else
    return mask;
#endif
  } else if constexpr (sizeof mask == sizeof(long long)) {
    return bits_as<long long>(mask) != 0;
  } else {
    struct Halves {
      typename PackOf<int, sizeof mask / sizeof(int) / 2>::type low, high;
    };
    const auto [low, high] = bits_as<Halves>(mask);
    return any(low | high);
  }
}

#ifdef __CUDACC__
/// Starts to bring a line of a GPU's main memory into its L2.
__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}
#endif

/// Gives each lane the value of the one whose number differs from its own by these bits.
template <int Bits, class Real>
HOTLOOP_INLINE Real swap_lanes(Real pack) {
  Real swapped = pack;
  for (int lane = 0; lane < width_of<Real>; ++lane) swapped[lane] = pack[lane ^ Bits];
  return swapped;
}

}  // namespace hotloop::compiled
