// A block for each item of a job (see teams.hpp). Its threads take buses or branches in turn. The
// network is shared by all blocks and stays in L2, so the bound is the latency of each bus's short
// list of gathers, which the other warps hide.
#include "core/cuda/team.cuh"
#include "grid/branch_power.hpp"
#include "grid/newton/round.hpp"

namespace hotloop::grid {
namespace {

// Two blocks fit a multiprocessor, so that one can work while the other is at a barrier.
constexpr int most_threads = 512;

template <class Job>
__global__ void __launch_bounds__(most_threads, 2) run_blocks(const __grid_constant__ Job job) {
  job.template run<gpu::Block>(blockIdx.x);
}

}  // namespace

template <class Job>
void launch(const Cuda& gpu, const Job& job) {
  const int64_t useful = round_up(ceil_div<int64_t>(job.widest() + 1, 4), gpu::warp_size);
  gpu::launch(gpu, run_blocks<Job>,
              {job.items(), static_cast<int>(min_of<int64_t>(useful, most_threads))}, job);
}

template void launch(const Cuda&, const Round&);
template void launch(const Cuda&, const BranchPower&);

}  // namespace hotloop::grid
