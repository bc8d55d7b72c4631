// A warp routes a token, or takes its gradient, going over its logits several times in L1. Memory
// sees them once, and the probabilities pass through L2 to the balance loss. Bound by instructions.
#include "core/cuda/team.cuh"
#include "loss/router.hpp"

namespace hotloop::loss {
namespace {

struct TokenTeam : gpu::Warp {
  __device__ static float sum(float value) { return reduce(value, gpu::Sum{}); }
  __device__ static float max(float value) { return reduce(value, gpu::Max{}); }
  __device__ static uint64_t max(uint64_t value) { return gpu::warp_max(value); }
};

template <class T, class Job, class... Scratch>
__global__ void for_each_token(const __grid_constant__ Job job, Scratch... scratch) {
  if (TokenTeam::number() < job.tokens.count)
    job(T{}, TokenTeam{}, TokenTeam::number(), scratch...);
}

template <class Job, class... Scratch>
void launch(const Cuda& gpu, const Job& job, Scratch... scratch) {
  with_gpu_type(job.dtype, [&]<class T>(T) {
    gpu::launch(gpu, for_each_token<T, Job, Scratch...>,
                gpu::grid_for(job.tokens.count * gpu::warp_size), job, scratch...);
  });
}

}  // namespace

void run(const Cuda& gpu, const Route& job, Arena& arena) {
  float* probs = nullptr;
  float* squares = nullptr;
  const LoadBalance adding = job.take(arena, probs, squares);
  if (!arena.sizing()) launch(gpu, job, probs, squares);
  run(gpu, adding, arena);
}

void run(const Cuda& gpu, const RouteBackward& job, Arena& arena) {
  if (!arena.sizing()) launch(gpu, job);
}

}  // namespace hotloop::loss
