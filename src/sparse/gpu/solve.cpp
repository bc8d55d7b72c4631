// Spreads a batch over a GPU, in one of two ways:
//
//   fused        Many light systems. One block takes each from its values to its checked answer.
//   in stages    The matrices are factored into memory. Crews of blocks then share the right-hand
//                sides, so that one large system, or one matrix with many, has the whole GPU.
//
// Where both ways could take a job, they give it the same bits.
#include "sparse/gpu/stages.hpp"

namespace hotloop::sparse {
namespace {

using Task = Solve::Task;

// On chip, a block solves for this many right-hand sides in about the time that stages take to
// start.
constexpr int64_t few_sides = 4;

// A system with this much fill is quicker to check with several blocks, if there are any to spare.
constexpr int64_t fill_to_share = 400'000;

bool is_fused(const Cuda& gpu, const Solve& job) {
  if (job.plan.engine != Engine::lockstep || job.plan.matrix.blocks > 1) return false;
  if (fits_on_chip(gpu, job)) return job.sides <= few_sides || job.systems >= gpu.multiprocessors;
  const bool repays_sharing =
      2 * job.systems <= gpu.multiprocessors && job.plan.fill >= fill_to_share;
  return job.is_fresh() && job.sides <= 1 && job.systems == job.matrices && !repays_sharing;
}

void factor(const Cuda& gpu, Solve job, Arena& arena) {
  job.task = Task::factor;
  if (job.systems != job.matrices) job.active = {};
  job.systems = job.matrices;
  job.plan.engine == Engine::frontal ? factor_tiles(gpu, job, arena) : run_fused(gpu, job, arena);
}

// The job for some of its matrices.
Solve part_of(Solve job, int64_t first, int64_t count) {
  if (count == job.matrices) return job;
  const auto skip = [&](Batched& array, DType dtype) {
    if (array.data != nullptr)
      array.data = static_cast<char*>(array.data) + first * array.system_stride * size_of(dtype);
  };
  for (Batched* array : {&job.values, &job.rhs, &job.x}) skip(*array, job.dtype);
  skip(job.active, DType::boolean);
  skip(job.status, DType::int32);
  skip(job.backward_error, real_type_of(job.dtype));
  job.systems = job.matrices = count;
  return job;
}

// The matrices take turns in the workspace, and so do the two stages.
void run_in_stages(const Cuda& gpu, const Solve& job, Arena& arena) {
  const int64_t factors = factors_bytes(job);
  const int64_t updates =
      job.task == Task::solve ? 0 : job.plan.tiles.updates_size * size_of(job.dtype);
  const int64_t each = max_of<int64_t>((job.is_fresh() ? factors : 0) + updates, 1);
  const int64_t turns = ceil_div(job.matrices, max_of<int64_t>(most_workspace_bytes / each, 1));
  const int64_t at_once = ceil_div(job.matrices, turns);
  char* const fresh = arena.take<char>(job.is_fresh() ? at_once * factors : 0);

  const auto for_each_stage = [&](auto run_stage) {
    for (int64_t first = 0; first < job.matrices; first += at_once) {
      Solve part = part_of(job, first, min_of(at_once, job.matrices - first));
      if (!arena.sizing())
        part.kept = job.is_fresh() ? fresh : static_cast<char*>(job.kept) + first * factors;
      if (job.task != Task::solve) run_stage(factor, part);
      if (job.task != Task::factor) run_stage(solve_with_crews, part);
    }
  };
  std::size_t bytes = 0;
  for_each_stage([&](auto stage, const Solve& part) {
    Arena sizer;
    stage(gpu, part, sizer);
    bytes = max_of(bytes, sizer.bytes());
  });
  char* const scratch = arena.take<char>(static_cast<int64_t>(bytes));
  if (arena.sizing()) return;
  for_each_stage([&](auto stage, const Solve& part) {
    Arena own(scratch);
    stage(gpu, part, own);
  });
}

}  // namespace

void run(const Cuda& gpu, const Solve& job, Arena& arena) {
  if (job.systems == 0) return;
  is_fused(gpu, job) ? run_fused(gpu, job, arena) : run_in_stages(gpu, job, arena);
}

void run(const Cuda&, const KeptSize& size, Arena& arena) {
  arena.take<char>(size.job.matrices * factors_bytes(size.job));
}

}  // namespace hotloop::sparse
