// The kernels of History.step and Solver.tell. Each builds a team and its Pairs for a Method of
// problems.hpp, and runs a job of jobs.hpp on them:
//
//   by_lanes     a few lanes for each problem, and so several problems in a warp
//   by_reading   the same, for a history that is too long for shared memory
//   by_block     a block for each problem, with its vectors in registers
//   by_blocks    one or more blocks for each problem, with its vectors in global memory
//
// by_lanes and by_block fetch all the pairs into shared memory with every copy in flight at once,
// and so move (2m + 9) n values for a History.step with m pairs. Large batches are bound by memory
// traffic, and small ones by the latency of the reductions.
#include "lbfgs/teams/compact.cuh"
#include "lbfgs/teams/jobs.hpp"

namespace hotloop::lbfgs {
namespace {

// A block is one warp, so that shared memory is handed out in the smallest portions.
template <class T, int Run, class Job>
__global__ void __launch_bounds__(gpu::warp_size) by_lanes(const __grid_constant__ Job job) {
  const Problems& problems = job.problems;
  const int lanes = problems.partition.threads;
  const int lane = gpu::Block::rank();
  const int64_t problem = gpu::thread_number() >> (__ffs(lanes) - 1);
  if (problem >= problems.count) return;
  const int fetched = job.template slots<T>(problem);
  if (!job.template is_due<T>(problem)) return;
  const RunTeam<T, Run> team{
      {static_cast<int>(job.size(problem)), lanes, lane}, (lane & (lanes - 1)) * Run, true};
  FetchedPairs<RunTeam<T, Run>> pairs(team, gpu::dynamic_shared<T>(), problems.pairs<T>(problem),
                                      fetched);
  job(team, pairs, problem);
}

template <class T, class Job>
__global__ void __launch_bounds__(gpu::small_block) by_reading(const __grid_constant__ Job job) {
  const Problems& problems = job.problems;
  const int lanes = problems.partition.threads;
  const int64_t problem = gpu::thread_number() >> (__ffs(lanes) - 1);
  if (problem >= problems.count || !job.template is_due<T>(problem)) return;
  const int first = (gpu::Warp::rank() & (lanes - 1)) * reading_run;
  const RunTeam<T, reading_run> team{
      {static_cast<int>(job.size(problem)), lanes, gpu::Warp::rank()}, first, first < problems.n};
  ReadPairs<RunTeam<T, reading_run>> pairs(team, problems.pairs<T>(problem));
  job(team, pairs, problem);
}

// Step fits in the 64 registers that two full blocks on a multiprocessor allow. Tell does not, and
// spilling would cost it more than running fewer blocks does.
template <class T, class Job>
__global__ void __launch_bounds__(most_block_threads, std::is_same_v<Job, Step> ? 2 : 1)
    by_block(const __grid_constant__ Job job) {
  const int64_t problem = blockIdx.x;
  const int fetched = job.template slots<T>(problem);
  if (!job.template is_due<T>(problem)) return;
  const int pitch = job.problems.partition.tile;
  const BlockRunTeam<T> team(static_cast<int>(job.size(problem)), pitch);
  ResidentPairs<T> pairs(team, job.problems.template pairs<T>(problem), pitch, fetched);
  job(team, pairs, problem);
}

// Blocks that share a problem must all run at once, and blocks_for counts on two fitting on each
// multiprocessor.
template <class T, Method method, class Job>
__global__ void __launch_bounds__(most_block_threads, 2)
    by_blocks(const __grid_constant__ Job job) {
  const Problems& problems = job.problems;
  const Partition& partition = problems.partition;
  const int64_t problem = blockIdx.x / partition.blocks;
  if (!job.template is_due<T>(problem)) return;
  const BlockGroup<T> groups{partition.blocks, 0, static_cast<T*>(problems.partials),
                             problems.arrivals};
  const BlockGroup<T> group = groups.of_this_block();
  const int64_t begin = group.member * partition.segment;
  const BlockTeam<T> team(begin, min_of(begin + partition.segment, job.size(problem)), group);
  if constexpr (method == Method::plain) {
    detail::PlainPairs<BlockTeam<T>> pairs(team, problems.pairs<T>(problem));
    job(team, pairs, problem);
  } else {
    StreamedPairs<T> pairs(team, problems.pairs<T>(problem), partition.tile);
    job(team, pairs, problem);
  }
}

template <class T, class Job>
void launch(const Cuda& gpu, const Job& job) {
  const Problems& problems = job.problems;
  const Partition& partition = problems.partition;
  if (partition.method == Method::lanes) {
    gpu::Grid grid = gpu::grid_for(problems.count * partition.threads, gpu::warp_size);
    grid.shared_bytes = detail::warp_values(partition.run, problems.history) * sizeof(T);
    return gpu::launch(gpu, partition.run == 4 ? by_lanes<T, 4, Job> : by_lanes<T, 8, Job>, grid,
                       job);
  }
  if (partition.method == Method::reading) {
    return gpu::launch(gpu, by_reading<T, Job>,
                       gpu::grid_for(problems.count * partition.threads, gpu::small_block), job);
  }
  const int values = partition.is_compact()
                         ? compact_values(partition.method, problems.history, partition.tile)
                         : 0;
  gpu::launch(gpu,
              partition.method == Method::resident   ? by_block<T, Job>
              : partition.method == Method::streamed ? by_blocks<T, Method::streamed, Job>
                                                     : by_blocks<T, Method::plain, Job>,
              {problems.count * partition.blocks, partition.threads, values * sizeof(T),
               partition.blocks > 1},
              job);
}

}  // namespace

template <TeamJob Job>
void run(const Cuda& gpu, const Job& job, Arena& arena) {
  if (arena.sizing()) return;
  with_dtype<float, double>(job.problems.dtype, [&]<class T>(T) { launch<T>(gpu, job); });
}

template void run(const Cuda&, const Step&, Arena&);
template void run(const Cuda&, const Tell&, Arena&);

}  // namespace hotloop::lbfgs
