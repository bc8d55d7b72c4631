// A team is eight lanes or a warp when a problem's pairs fit in shared memory: they are copied in
// once, all in flight together, and both loops of the recursion run on chip. Otherwise it is a
// block, which reads the pairs from memory twice. On chip, a step moves (2m + 9) n values a
// problem, and is bound by that or by the 2m reductions that follow one another.
#include "core/cuda/ptx.cuh"
#include "core/cuda/team.cuh"
#include "lbfgs/jobs.hpp"

namespace hotloop::lbfgs {
namespace {

constexpr int few_lanes = 8;
// Up to this many variables, a whole warp would stand mostly idle.
constexpr int64_t most_variables_for_few_lanes = 32;
// Past this, so few warps fit on a multiprocessor that a block without staging does better.
constexpr int64_t most_staged_bytes_per_warp = int64_t{48} * 1024;
constexpr int most_threads = 512;

template <class Index>
struct Element {
  Index index;

  template <class T>
  __device__ T load(const T* row) const {
    return row[index];
  }

  template <class T>
  __device__ void store(T* row, T value) const {
    row[index] = value;
  }
};

template <class T, class Members>
struct Team {
  using Scalar = T;
  using Pack = T;
  static constexpr bool on_chip = !std::is_same_v<Members, gpu::Block>;
  using Index = std::conditional_t<on_chip, int32_t, int64_t>;

  Index n;
  Index pitch;
  T* shared;  // One vector, then the pairs.

  template <class Body>
  __device__ void each_index(Body body) const {
    for (Index i = Members::rank(); i < n; i += Members::size()) body(i);
  }

  template <class Body>
  __device__ void each(Body body) const {
    each_index([&](Index i) { body(Element<Index>{i}); });
  }

  template <class Body>
  __device__ static void publish(Body body) {
    Members::sync();
    if (Members::rank() == 0) body();
    Members::sync();
  }

  __device__ static T sum(T value) { return Members::reduce(value, gpu::Sum{}); }
  __device__ static T max(T value) { return Members::reduce(value, gpu::Max{}); }

  __device__ static void raise(uint64_t* signal, uint64_t value) {
    gpu::atomic_raise(signal, value);
  }

  __device__ detail::Staged<T> stage(const T* pairs, int64_t size, T* vector) const {
    if constexpr (on_chip) {
      constexpr Index each = sizeof(uint4) / sizeof(T);
      for (Index i = Members::rank() * each; i < static_cast<Index>(size);
           i += Members::size() * each) {
        gpu::copy_async(shared + pitch + i, pairs + i);
      }
      gpu::commit_copies();
      gpu::await_copies<0>();
      Members::sync();
      return {shared + pitch, shared};
    } else {
      return {pairs, vector};
    }
  }
};

template <class T, class Members, class Job>
__global__ void __launch_bounds__(most_threads)
    for_each_problem(const __grid_constant__ Job job, int staged_values) {
  using Index = typename Team<T, Members>::Index;
  if (Members::number() >= job.problems.count) return;
  const Team<T, Members> team{
      static_cast<Index>(job.problems.n), static_cast<Index>(job.problems.pitch),
      gpu::dynamic_shared<T>() + threadIdx.x / Members::size() * staged_values};
  job(team, Members::number());
}

template <class T, int Lanes, class Job>
void launch_on_chip(const Cuda& gpu, const Job& job, int64_t staged_values) {
  // One warp to a block where shared memory is what limits them, so that none is left unused.
  const std::size_t team_bytes = staged_values * sizeof(T);
  const int threads =
      team_bytes * (gpu::warp_size / Lanes) > 4096 ? gpu::warp_size : 4 * gpu::warp_size;
  gpu::Grid grid = gpu::grid_for(job.problems.count * Lanes, threads);
  grid.shared_bytes = team_bytes * (threads / Lanes);
  gpu::launch(gpu, for_each_problem<T, gpu::Lanes<Lanes>, Job>, grid, job,
              static_cast<int>(staged_values));
}

}  // namespace

template <class Job>
void run(const Cuda& gpu, const Job& job, Arena& arena) {
  if (arena.sizing()) return;
  const Problems& problems = job.problems;
  with_dtype<float, double>(problems.dtype, [&]<class T>(T) {
    const int64_t values = (2 * problems.history + 1) * problems.pitch;
    const int64_t teams_that_fit =
        most_staged_bytes_per_warp / greater<int64_t>(values * sizeof(T), 1);
    const int64_t staged = Job::reads_pairs ? values : 0;
    if (problems.n <= most_variables_for_few_lanes &&
        teams_that_fit >= gpu::warp_size / few_lanes) {
      launch_on_chip<T, few_lanes>(gpu, job, staged);
    } else if (teams_that_fit >= 1) {
      launch_on_chip<T, gpu::warp_size>(gpu, job, staged);
    } else {
      const auto threads =
          static_cast<int>(lesser<int64_t>(round_up(problems.n, gpu::warp_size), most_threads));
      gpu::launch(gpu, for_each_problem<T, gpu::Block, Job>, {problems.count, threads}, job, 0);
    }
  });
}

template void run(const Cuda&, const Reset&, Arena&);
template void run(const Cuda&, const Step&, Arena&);
template void run(const Cuda&, const Start&, Arena&);
template void run(const Cuda&, const Tell&, Arena&);

}  // namespace hotloop::lbfgs
