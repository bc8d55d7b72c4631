// Launches the row kernel of rows.cuh. Which team takes a row depends on the row's length:
//
//   tiny          four lanes
//   short         eight lanes or a warp, which need no block barrier
//   medium        a block that holds the row on chip, so memory sees one read and one write
//   long          on Hopper, a cluster of such blocks (cross_entropy_hopper.cu)
//   any other     a block that reads the row twice, the second time partly from L2
//
// A task with only one pass has no reason to hold the row, and takes a team that does not; on a
// dense array, nll_backward needs no teams at all (nll_backward.cu). Where needed, a kernel of one
// block runs before the rows to compute Totals, and another after them to reduce their losses
// (totals.cu).
#include "core/config.hpp"
#include "loss/cross_entropy/rows.cuh"
#include "loss/walk/gpu_team.cuh"

namespace hotloop::loss {
namespace {

using Task = CrossEntropy::Task;

// A block's static shared memory, and what the driver keeps for it.
constexpr int64_t block_overhead = 2048;

// On longer rows an octet would read in more than two rounds, and a small batch would wait for
// them.
constexpr int64_t most_octet_row_bytes = 1024;

// With more rows, counting the targets again for each would take longer than a launch does.
constexpr int64_t most_rows_counted_in_warps = 512;

template <class Team, class T, bool General>
__global__ void __launch_bounds__(most_threads)
    read_rows(const __grid_constant__ RowsLaunch launch) {
  if (Team::number() < launch.job.rows() && !launch.job.is_done())
    process_row<Team, T, false, General>(launch, Team::number());
}

// Computes TokenStats in one pass. `best` packs a logit and its column into one integer, so that an
// integer maximum finds the argmax.
template <class Team, class T>
__global__ void __launch_bounds__(most_threads)
    describe_rows(const __grid_constant__ RowsLaunch launch) {
  const CrossEntropy& job = launch.job;
  const int64_t row = Team::number();
  if (row >= job.rows()) return;
  const T* const logits = job.logits.at<T>(row);

  Tally<GpuTeam<Team>, float> mine;
  uint64_t best = 0;
  Slice<Team, T, false>(logits, job.classes, launch.part_vectors)
      .read([&]<int Count>(const Logits<Count>& some, int64_t column) {
        mine.add(some, Spread::of_entropy);
#pragma unroll
        for (int i = 0; i < Count; ++i)
          best = max_of(best, ranking(some[i], static_cast<uint32_t>(column + i)));
      });
  const auto all = mine.across_team(Spread::of_entropy);
  best = Team::reduce(best, gpu::Max{});
  if (Team::rank() != 0) return;
  const int64_t target = job.targets[row];
  const bool bad = job.is_bad(target);
  set_stats<float>(job, row, target, bad || job.is_ignored(target) ? 0 : widen(logits[target]),
                   {all.max, all.sum, all.spread}, best == 0 ? 0 : index_of(best));
  if (bad) launch.faults.report(row, target, job.classes);
}

template <class Team, class T>
auto reader_for(const CrossEntropy& job) {
  return job.task == Task::stats ? describe_rows<Team, T>
         : job.is_general()      ? read_rows<Team, T, true>
                                 : read_rows<Team, T, false>;
}

template <class T>
void launch_rows(const Cuda& gpu, RowsLaunch launch) {
  const CrossEntropy& job = launch.job;
  launch.part_vectors = vectors_per_part<T>(job.classes, 1);
  const int64_t bytes = launch.part_vectors * sizeof(uint4);
  if (!job.sums() && launch_on_vectors(gpu, launch)) return;
  if (job.classes <= most_quad_classes)
    return gpu::launch(gpu, reader_for<RowQuad, T>(job), gpu::grid_for(job.rows() * Quad::size()),
                       launch);
  if (bytes <= most_octet_row_bytes)
    return gpu::launch(gpu, reader_for<RowOctet, T>(job), gpu::grid_for(job.rows() * Octet::size()),
                       launch);
  if (bytes <= most_warp_row_bytes)
    return gpu::launch(gpu, reader_for<RowWarp, T>(job), gpu::grid_for(job.rows() * gpu::warp_size),
                       launch);

  const bool two_passes = job.sums() && job.writes();
  if constexpr (config::hopper) {
    if (two_passes && gpu.hopper && bytes > preferred_slice_bytes &&
        launch_on_clusters(gpu, launch))
      return;
  }
  if (two_passes && bytes <= static_cast<int64_t>(gpu.shared_bytes) / 2 - block_overhead) {
    launch.teams = holding_teams(gpu, job, 1);
    return gpu::launch(
        gpu, job.is_general() ? hold_rows<RowBlock, T, true> : hold_rows<RowBlock, T, false>,
        {launch.teams, holding_threads(launch.part_vectors), static_cast<std::size_t>(bytes)},
        launch);
  }
  // Large blocks mean few rows in progress, which is what keeps them in L2 between two passes.
  const int threads =
      reading_threads(launch.part_vectors, two_passes ? most_threads : gpu::usual_block);
  gpu::launch(gpu, reader_for<RowBlock, T>(job), {job.rows(), threads}, launch);
}

}  // namespace

void run(const Cuda& gpu, const CrossEntropy& job, Arena& arena) {
  // With no gradient to scale, the targets can be counted at the end, which saves a launch.
  const bool needs_count = job.counts_targets() && job.writes();
  const bool in_warps = needs_count && job.rows() <= most_rows_counted_in_warps &&
                        job.weights == nullptr && job.targets.source.layout.is_even();
  const bool first = job.sums_class_weights() || (needs_count && !in_warps);
  Totals* const totals = first ? arena.take<Totals>(1) : nullptr;
  float* const losses = arena.take<float>(job.kept_losses());
  if (arena.sizing()) return;

  const RowsLaunch launch{
      .job = job,
      .totals = totals,
      .losses = losses,
      .faults = job.site != nullptr ? gpu::fault_reporter(gpu, *job.site) : gpu::FaultReporter{},
      .counts_targets = in_warps};
  if (totals != nullptr || job.task == Task::divisor) launch_totals(gpu, job, totals);
  if (job.task == Task::divisor) return;
  with_gpu_type(job.dtype, [&]<class T>(T) { launch_rows<T>(gpu, launch); });
  if (!job.written_for_unit_scale) launch_reduction(gpu, job, totals, losses);
}

}  // namespace hotloop::loss
