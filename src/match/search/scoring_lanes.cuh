// Some lanes of a warp, or a whole block, as the team that PatchScorer asks for. Each thread reads
// 16 bytes at a time.
#pragma once

#include "core/cuda/team.cuh"

namespace hotloop::match {

template <class Base>
struct Scoring : Base {
  using Floats = float;

  template <class Real>
  __device__ static double sum(Real value) {
    return Base::reduce(value, gpu::Sum{});
  }

  __device__ static void each(const float* a, const float* b, int64_t count, auto body) {
#pragma unroll 4
    for (int64_t i = 4 * Base::rank(); i < count; i += int64_t{4} * Base::size()) {
      const float4 x = a != nullptr ? __ldg(reinterpret_cast<const float4*>(a + i)) : float4{};
      const float4 y = b != nullptr ? __ldg(reinterpret_cast<const float4*>(b + i)) : float4{};
      body(x.x, y.x);
      body(x.y, y.y);
      body(x.z, y.z);
      body(x.w, y.w);
    }
  }
};

template <int Size>
using ScoringLanes = Scoring<gpu::Lanes<Size>>;

}  // namespace hotloop::match
