// A block for each item of a job (see teams.hpp). Its threads take buses or branches in turn. The
// network is shared by all blocks and stays in L2. The bound is the number of cache lines that the
// warps' gathers and scatters touch.
#include "core/cuda/team.cuh"
#include "grid/branch_power.hpp"
#include "grid/newton/round.hpp"

namespace hotloop::grid {
namespace {

// Two blocks fit a multiprocessor, so that one can work while the other is at a barrier.
constexpr int most_threads = 512;

// With fewer, a small grid's threads would spend their time at barriers.
constexpr int items_per_thread = 4;

template <class Job>
__global__ void __launch_bounds__(most_threads, 2) run_blocks(const __grid_constant__ Job job) {
  job.template work<gpu::Block>(blockIdx.x);
}

template <class Job>
void launch(const Cuda& gpu, const Job& job, const Arena& arena) {
  if (arena.sizing()) return;
  const int64_t useful = round_up(job.widest() / items_per_thread + 1, gpu::warp_size);
  const auto threads = static_cast<int>(min_of<int64_t>(useful, most_threads));
  gpu::launch(gpu, run_blocks<Job>, {job.items(), threads}, job);
}

}  // namespace

void run(const Cuda& gpu, const Round& job, Arena& arena) { launch(gpu, job, arena); }
void run(const Cuda& gpu, const BranchPower& job, Arena& arena) { launch(gpu, job, arena); }

}  // namespace hotloop::grid
