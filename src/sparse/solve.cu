// A team is one block, and the whole solve is one launch: levels are separated by block barriers.
// Neighbouring lanes hold four systems, so an index is fetched once for the four and a value fills
// a 32-byte sector. Storage is in shared memory if it fits, and blocks take teams in turn.
// Bound by latency: each level is a few dependent loads, and there may be hundreds of levels.
#include "core/cuda/team.cuh"
#include "sparse/checked_solve.hpp"

namespace hotloop::sparse {
namespace {

// More systems to a team share more index loads; fewer give a small batch more blocks.
constexpr int width = 4;
constexpr int members_per_warp = gpu::warp_size / width;
constexpr int most_threads = 512;
// Larger storage goes to global memory, so that a multiprocessor can still hold several blocks.
constexpr std::size_t most_shared_bytes = std::size_t{96} * 1024;
// Fewer blocks run if their storage would pass this.
constexpr std::size_t most_workspace_bytes = std::size_t{4} << 30;

__device__ double sum_over_members(double value) {
  return gpu::butterfly<gpu::warp_size, width>(value, gpu::Sum{});
}

__device__ Pair<double> sum_over_members(Pair<double> pair) {
  return {sum_over_members(pair.lower), sum_over_members(pair.upper)};
}

class BlockTeam {
 public:
  using Value = double;

  // Lanes past the end of the batch repeat its last system, and write nothing.
  __device__ BlockTeam(double* storage, int64_t first, int64_t systems)
      : storage_(storage + lane()),
        system_(lesser(first + lane(), systems - 1)),
        real_(first + lane() < systems) {}

  __device__ double& operator[](int32_t slot) const { return storage_[int64_t{slot} * width]; }

  template <class T>
  __device__ double read(const Batched<T>& array, int64_t side, int64_t i) const {
    return array(system_, side, i);
  }

  template <class T>
  __device__ void write(const Batched<T>& array, int64_t side, int64_t i, double value) const {
    if (real_) array(system_, side, i) = static_cast<T>(value);
  }

  template <class Body>
  __device__ static void each(int32_t begin, int32_t end, Body body) {
    for (int32_t i = begin + member(); i < end; i += members()) body(i);
    __syncthreads();
  }

  // Low in the tree, sums are many and short: a member takes one each. Near the root they are few
  // and long: a warp shares each.
  template <class Partial, class Finish>
  __device__ static void each_sum(int32_t begin, int32_t end, Partial partial, Finish finish) {
    const bool shared = end - begin < members() / 2;
    const int32_t group = shared ? members_per_warp : 1;
    const Share share{member() % group, group};
    for (int32_t i = begin + member() / group; i < end; i += members() / group) {
      auto sum = partial(i, share);
      if (shared) sum = sum_over_members(sum);
      if (share.first == 0) finish(i, sum);
    }
    __syncthreads();
  }

  template <class Body>
  __device__ static void once(Body body) {
    if (member() == 0) body();
  }

  __device__ static double max(double value) {
    return gpu::Block::reduce<width>(value, gpu::Max{});
  }
  __device__ static bool any(bool condition) { return __syncthreads_or(condition ? 1 : 0) != 0; }

 private:
  __device__ static int32_t lane() { return gpu::Block::rank() % width; }
  __device__ static int32_t member() { return gpu::Block::rank() / width; }
  __device__ static int32_t members() { return gpu::Block::size() / width; }

  double* storage_;
  int64_t system_;
  bool real_;
};

template <bool InShared>
__global__ void __launch_bounds__(most_threads, 2)
    solve_teams(const __grid_constant__ Solve job, double* workspace) {
  double* const storage = InShared ? gpu::dynamic_shared<double>()
                                   : workspace + int64_t{blockIdx.x} * job.schedule.slots() * width;
  for (int64_t first = int64_t{blockIdx.x} * width; first < job.systems;
       first += int64_t{gridDim.x} * width) {
    const BlockTeam team(storage, first, job.systems);
    CheckedSolve<BlockTeam>(team, job).run();
  }
}

// Enough for an average level. The order of a sum depends on this, so the batch size must not.
int threads_for(const Schedule& schedule) {
  const int64_t per_level = (int64_t{schedule.pairs} + schedule.n) / greater(schedule.levels, 1);
  return static_cast<int>(
      lesser<int64_t>(round_up(2 * per_level * width + 1, gpu::warp_size), most_threads));
}

}  // namespace

void run(const Cuda& gpu, const Solve& job, Arena& arena) {
  const int64_t team_values = int64_t{job.schedule.slots()} * width;
  const std::size_t team_bytes = team_values * sizeof(double);
  const bool in_shared = team_bytes <= most_shared_bytes;
  const auto kernel = in_shared ? solve_teams<true> : solve_teams<false>;

  gpu::Grid grid{ceil_div(job.systems, width), threads_for(job.schedule),
                 in_shared ? team_bytes : 0};
  double* workspace = nullptr;
  if (!in_shared) {
    const auto affordable = static_cast<int64_t>(ceil_div(most_workspace_bytes, team_bytes));
    grid.blocks =
        lesser(grid.blocks,
               lesser<int64_t>(affordable, gpu::resident_blocks(gpu, kernel, grid.threads, 0)));
    workspace = arena.take<double>(grid.blocks * team_values);
  }
  if (!arena.sizing()) gpu::launch(gpu, kernel, grid, job, workspace);
}

}  // namespace hotloop::sparse
