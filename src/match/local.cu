// A warp takes each item of a deep map, 16 bytes a lane along the channels; a thread takes each
// item of a shallow one. Every candidate's patch is read whole, from L2, which is the bound.
#include "core/cuda/team.cuh"
#include "match/local.hpp"

namespace hotloop::match {
namespace {

// From here up, a run of taps keeps most of a warp busy.
constexpr int64_t least_deep_channels = 32;

template <int Size>
struct Scorers : gpu::Lanes<Size> {
  using Base = gpu::Lanes<Size>;
  using Floats = float;

  template <class Real>
  __device__ static double sum(Real value) {
    return Base::reduce(value, gpu::Sum{});
  }

  __device__ static void each(const float* a, const float* b, int64_t count, auto body) {
#pragma unroll 4
    for (int64_t i = 4 * Base::rank(); i < count; i += int64_t{4} * Size) {
      const float4 x = a != nullptr ? __ldg(reinterpret_cast<const float4*>(a + i)) : float4{};
      const float4 y = b != nullptr ? __ldg(reinterpret_cast<const float4*>(b + i)) : float4{};
      body(x.x, y.x);
      body(x.y, y.y);
      body(x.z, y.z);
      body(x.w, y.w);
    }
  }
};

template <class Team>
__global__ void take_items(const __grid_constant__ Pass pass) {
  if (Team::number() < pass.items()) pass(Team{}, Team::number());
}

template <class Team>
void launch(const Cuda& gpu, const Pass& pass) {
  gpu::launch(gpu, take_items<Team>, gpu::grid_for(pass.items() * Team::size(), 128), pass);
}

}  // namespace

void take(const Cuda& gpu, const Pass& pass) {
  if (pass.pairs.query.pixel_stride >= least_deep_channels)
    return launch<Scorers<gpu::warp_size>>(gpu, pass);
  launch<Scorers<1>>(gpu, pass);
}

}  // namespace hotloop::match
