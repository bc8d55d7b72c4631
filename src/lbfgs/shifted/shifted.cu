// The kernels for shifting buffers. The shift must read and write every pair, so the recursion is
// run on the same copy, and costs no further reads.
//
// Up to 512 variables, a team is some lanes of a warp. They fetch a problem's m pairs into shared
// memory with every copy in flight at once, write them back one place lower, and run the two-loop
// recursion on chip. That moves (4m + 5) n values, and is bound by them or by the 2m reductions. A
// problem too large for that gets one or more blocks, which work on the buffers where they lie.
#include <bit>

#include "core/cuda/ptx.cuh"
#include "hotloop/detail/lbfgs/warp_pairs.hpp"
#include "lbfgs/shifted/shifted.hpp"
#include "lbfgs/teams/blocks.cuh"

namespace hotloop::lbfgs {
namespace {

template <class Team>
class FetchedBuffers : public detail::WarpPairs<Team> {
 public:
  using T = typename Team::Scalar;

  // The caller's rows may have any alignment, so they come an element at a time.
  __device__ FetchedBuffers(const Team& team, const detail::PairRows<T>& rows, int shift)
      : detail::WarpPairs<Team>(team, gpu::dynamic_shared<T>(), rows.history), rows_(rows) {
#pragma unroll 1
    for (int slot = shift; slot < rows.history; ++slot) {
      team.each_element([&](int k, int i) {
        const bool present = i < team.n;
        gpu::copy_async_cached(&this->s(slot - shift)[k], rows.s[slot] + i, present);
        gpu::copy_async_cached(&this->y(slot - shift)[k], rows.y[slot] + i, present);
      });
      gpu::copy_async_cached(&this->rho(slot - shift), rows.rho[slot]);
    }
    gpu::commit_copies();
  }

  template <class MakeDifference>
  __device__ void append(MakeDifference difference, T rho) const {
    const Team& team = this->team_;
    this->put(rows_.history - 1, difference, rho);
    gpu::await_copies<0>();
    team.sync();  // Every lane has read rho.
#pragma unroll 2
    for (int slot = 0; slot < rows_.history; ++slot) {
      typename Team::Vector s;
      typename Team::Vector y;
      team.each([&](auto at) {
        at.store(s.values, at.load(this->s(slot)));
        at.store(y.values, at.load(this->y(slot)));
      });
      team.close(s, rows_.s[slot]);
      team.close(y, rows_.y[slot]);
      if (team.leads()) *rows_.rho[slot] = this->rho(slot);
    }
  }

  template <class Gradient, class Finish>
  __device__ void multiply(const detail::HistoryState<T>& state, T* v, Gradient gradient,
                           Finish finish) const {
    gpu::await_copies<0>();
    detail::WarpPairs<Team>::multiply(state, v, gradient, finish);
  }

 private:
  const detail::PairRows<T> rows_;
};

// A whole warp's shuffles need no mask, so it pays to know when a team is one.
template <class T, int Count, bool WholeWarp>
__global__ void __launch_bounds__(gpu::warp_size)
    shift_by_lanes(const __grid_constant__ Shift job, int some_lanes) {
  using Team = detail::LaneTeam<T, Count>;
  const int lanes = WholeWarp ? gpu::warp_size : some_lanes;
  const int64_t problem = WholeWarp ? blockIdx.x : gpu::thread_number() >> (__ffs(lanes) - 1);
  if (problem >= job.count) return;
  const Team team{static_cast<int>(job.n), lanes, gpu::Block::rank()};
  FetchedBuffers<Team> buffers(team, job.rows<T>(problem), job.shifts() ? 1 : 0);
  job(team, buffers, problem);
}

// blocks_for counts on two blocks fitting on each multiprocessor.
template <class T>
__global__ void __launch_bounds__(most_block_threads, 2)
    shift_by_blocks(const __grid_constant__ Shift job, int64_t segment, BlockGroup<T> groups) {
  const int64_t problem = blockIdx.x / groups.blocks;
  const BlockGroup<T> group = groups.of_this_block();
  const int64_t begin = group.member * segment;
  shift_in_place(job, BlockTeam<T>(begin, min_of(begin + segment, job.n), group), problem);
}

template <class T>
void launch_blocks(const Cuda& gpu, const Shift& job, Arena& arena) {
  const int blocks = job.may_take_memory ? blocks_for(gpu, job.count, job.n) : 1;
  const int64_t shared_problems = blocks > 1 ? job.count : 0;
  const BlockGroup<T> groups{blocks, 0,
                             arena.take<T>(shared_problems * 2 * blocks * partials_per_block),
                             arena.take<unsigned long long>(shared_problems)};
  if (arena.sizing()) return;
  clear(gpu, groups.arrivals, shared_problems * sizeof(unsigned long long));
  // A block mostly waits for one pair after another, so a large batch is quicker in smaller blocks.
  const int threads = threads_for(job.count >= 8 * gpu.multiprocessors ? job.n / 4 : job.n);
  gpu::launch(gpu, shift_by_blocks<T>, {job.count * blocks, threads, 0, blocks > 1}, job,
              round_up(ceil_div(job.n, blocks), gpu::warp_size), groups);
}

template <class T>
void launch(const Cuda& gpu, const Shift& job, Arena& arena) {
  // The variables for each lane. Each choice is another kernel to compile, but too few choices
  // would leave lanes working on padding.
  const int count = job.n <= 128 ? 4 : job.n <= 192 ? 6 : job.n <= 256 ? 8 : 16;
  const std::size_t bytes = detail::warp_values(count, job.history) * sizeof(T);
  // One warp to a multiprocessor is too few, unless a block would have even less to do.
  const std::size_t most_bytes = gpu.shared_bytes / (job.n <= gpu::warp_size ? 1 : 2);
  if (job.task == Shift::Task::push_rho || job.n > count * gpu::warp_size || bytes > most_bytes)
    return launch_blocks<T>(gpu, job, arena);
  if (arena.sizing()) return;
  const auto lanes = static_cast<int>(std::bit_ceil<uint64_t>(ceil_div(job.n, count)));
  gpu::Grid grid = gpu::grid_for(job.count * lanes, gpu::warp_size);
  grid.shared_bytes = bytes;
  gpu::launch(gpu,
              lanes < gpu::warp_size ? shift_by_lanes<T, 4, false>
              : count == 4           ? shift_by_lanes<T, 4, true>
              : count == 6           ? shift_by_lanes<T, 6, true>
              : count == 8           ? shift_by_lanes<T, 8, true>
                                     : shift_by_lanes<T, 16, true>,
              grid, job, lanes);
}

}  // namespace

void run(const Cuda& gpu, const Shift& job, Arena& arena) {
  with_dtype<float, double>(job.dtype, [&]<class T>(T) { launch<T>(gpu, job, arena); });
}

}  // namespace hotloop::lbfgs
