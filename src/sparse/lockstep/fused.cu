// The lockstep engine's fused kernels: one block takes a system from its values to its checked
// answer, in one launch. block_team.cuh has the steps.
//
//   solve_on_chip     The slots fit in shared memory, and each system has a block. Memory sees only
//                     the values, the right-hand side and x; the programs come from the caches.
//   solve_off_chip    The slots are in global memory. No more blocks are launched than can run
//                     at once, and each takes system after system through its own workspace.
#include "sparse/checking/checked_solve.hpp"
#include "sparse/gpu/stages.hpp"
#include "sparse/lockstep/block_team.cuh"
#include "sparse/lockstep/kept_slots.cuh"

namespace hotloop::sparse {
namespace {

// A barrier comes before the zeros are read.
template <class T>
__device__ Slot<T>* after_zeros(Slot<T>* storage) {
  if (gpu::Block::rank() == 0) *storage = {};
  return storage + zero_slots;
}

template <class T>
__device__ void copy_slots(Slot<T>* to, const Slot<T>* from, int32_t count) {
  BlockTeam<T, int32_t>::each(
      count, [&](int32_t i) { return from[i]; }, [&](int32_t i, Slot<T> slot) { to[i] = slot; });
}

template <class Team>
__device__ void do_task(const Team& team, const Solve& job) {
  if (job.task != Solve::Task::solve && team.is_active()) team.assemble();
  if (job.task != Solve::Task::factor) {
    CheckedSolve<Team>(team, job).run();
  } else if (team.is_active()) {
    team.factor();
  }
}

// Either way a multiprocessor runs 1,024 threads of 64 registers. Off chip they are split between
// two systems, so that one can run its busy steps while the other waits out its nearly empty ones.
constexpr int most_threads_on_chip = 1024;
constexpr int most_threads_off_chip = 512;

template <class T>
__global__ void __launch_bounds__(most_threads_on_chip)
    solve_on_chip(const __grid_constant__ Solve job) {
  using Team = BlockTeam<T, std::int16_t>;
  Slot<T>* const slots = after_zeros(gpu::dynamic_shared<Slot<T>>());
  const int32_t count = job.plan.structure.slots();
  const Team team(job, job.plan.schedule.narrow, blockIdx.x, slots);
  const auto kept = [&] { return KeptSlots<T>::storage(job, job.matrices == 1 ? 0 : blockIdx.x); };
  if (job.task == Solve::Task::solve && team.is_active())
    copy_slots(slots, kept() + zero_slots, count);
  do_task(team, job);
  if (job.task == Solve::Task::factor && team.is_active())
    copy_slots(after_zeros(kept()), slots, count);
}

// Kept factors are made in place.
HOTLOOP_INLINE int64_t scratch_slots(const Solve& job) {
  return job.is_fresh() ? zero_slots + job.plan.structure.slots() : 0;
}

template <class T>
__global__ void __launch_bounds__(most_threads_off_chip, 2)
    solve_off_chip(const __grid_constant__ Solve job, Slot<T>* scratch) {
  for (int64_t system = blockIdx.x; system < job.systems; system += gridDim.x) {
    Slot<T>* const slots = after_zeros(job.is_fresh() ? scratch + blockIdx.x * scratch_slots(job)
                                                      : KeptSlots<T>::storage(job, system));
    do_task(BlockTeam<T, int32_t>(job, job.plan.schedule.wide, system, slots), job);
  }
}

std::size_t slots_bytes(const Solve& job) {
  return (zero_slots + std::size_t{1} * job.plan.structure.slots()) * 2 * size_of(job.dtype);
}

// Enough warps to fill a multiprocessor, given how many systems it will hold; but no more than the
// program's steps can use. Results do not depend on it.
int threads_on_chip(const Cuda& gpu, const Solve& job, std::size_t bytes) {
  constexpr int64_t block_overhead = 2048;  // Static shared memory, and the driver's.
  constexpr int64_t full = most_threads_on_chip / gpu::warp_size;
  const int64_t resident = min_of<int64_t>(gpu.shared_bytes / (bytes + block_overhead),
                                           ceil_div(job.systems, gpu.multiprocessors));
  const int64_t useful = ceil_div(job.plan.structure.slots(), 2 * gpu::warp_size);
  return gpu::warp_size *
         static_cast<int>(max_of<int64_t>(min_of(full / max_of<int64_t>(resident, 1), useful), 1));
}

template <class T>
void solve_batch(const Cuda& gpu, const Solve& job, Arena& arena) {
  if (fits_on_chip(gpu, job)) {
    const std::size_t bytes = slots_bytes(job);
    if (!arena.sizing())
      gpu::launch(gpu, solve_on_chip<T>, {job.systems, threads_on_chip(gpu, job, bytes), bytes},
                  job);
    return;
  }
  constexpr int threads = most_threads_off_chip;
  const int64_t affordable =
      ceil_div(most_workspace_bytes, max_of<int64_t>(scratch_slots(job) * sizeof(Slot<T>), 1));
  const int64_t blocks = min_of(min_of(job.systems, affordable),
                                gpu::resident_blocks(gpu, solve_off_chip<T>, threads, 0));
  auto* const scratch = arena.take<Slot<T>>(blocks * scratch_slots(job));
  if (!arena.sizing()) gpu::launch(gpu, solve_off_chip<T>, {blocks, threads}, job, scratch);
}

}  // namespace

bool fits_on_chip(const Cuda& gpu, const Solve& job) {
  return is_narrow(job.plan.structure.slots()) &&
         slots_bytes(job) + gpu::warp_size * sizeof(Sizes<double>) <= gpu.shared_bytes;
}

void run_fused(const Cuda& gpu, const Solve& job, Arena& arena) {
  with_number(job.dtype, [&]<class T>(T) { solve_batch<T>(gpu, job, arena); });
}

}  // namespace hotloop::sparse
