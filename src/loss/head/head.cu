// The head's jobs on a GPU. A team walks each row of a tile (walk/gpu_team.cuh), and the jobs on
// tokens take a thread each.
#include "core/cuda/fault.hpp"
#include "loss/head/divergence.hpp"
#include "loss/head/tokens.hpp"
#include "loss/walk/gpu_team.cuh"

namespace hotloop::loss {
namespace {

__global__ void conclude(const __grid_constant__ Conclude job, gpu::FaultReporter bad_targets,
                         gpu::FaultReporter unsealed) {
  const int64_t token = gpu::thread_number();
  if (token >= job.whole.rows()) return;
  const int64_t target = job.whole.targets[token];
  const TokenSums<float> sums = job.total<float>(token);
  if (job.whole.is_bad(target)) bad_targets.report(token, target, job.whole.classes);
  if (!job.is_sealed(token, sums)) unsealed.report(token, 0, 0);
  job.write(token, sums);
}

__global__ void find_slopes(const __grid_constant__ FindSlopes job) {
  if (gpu::thread_number() < job.whole.rows()) job.write<float>(gpu::thread_number());
}

}  // namespace

void run(const Cuda& gpu, const SummarizeTile& job, Arena& arena) {
  if (!arena.sizing()) walk_rows(gpu, job.whole.rows(), job.columns.count, job);
}

void run(const Cuda& gpu, const Conclude& job, Arena& arena) {
  if (arena.sizing()) return;
  gpu::launch(gpu, conclude, gpu::grid_for(job.whole.rows(), gpu::small_block), job,
              gpu::fault_reporter(gpu, *job.whole.site), gpu::fault_reporter(gpu, unsealed_site));
}

void run(const Cuda& gpu, const FindSlopes& job, Arena& arena) {
  if (!arena.sizing())
    gpu::launch(gpu, find_slopes, gpu::grid_for(job.whole.rows(), gpu::small_block), job);
}

void run(const Cuda& gpu, const TileGradient& job, Arena& arena) {
  if (!arena.sizing()) walk_rows(gpu, job.whole.rows(), job.columns.count, job);
}

void run(const Cuda& gpu, const SummarizeDivergence& job, Arena& arena) {
  if (!arena.sizing()) walk_rows(gpu, job.tokens, job.count, job);
}

void run(const Cuda& gpu, const SummarizeMixture& job, Arena& arena) {
  if (!arena.sizing()) walk_rows(gpu, job.tokens, job.count, job);
}

void run(const Cuda& gpu, const DivergenceGradient& job, Arena& arena) {
  if (!arena.sizing()) walk_rows(gpu, job.tokens, job.count, job);
}

}  // namespace hotloop::loss
