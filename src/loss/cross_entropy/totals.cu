// The kernels of one block that come before and after the rows. They are bound by latency.
#include "loss/cross_entropy/totals.cuh"

#include "core/cuda/fault.hpp"

namespace hotloop::loss {
namespace {

using Task = CrossEntropy::Task;

__device__ double count_targets(const CrossEntropy& job) {
  return sum_over_targets(job.targets,
                          [&](int64_t, int64_t target) { return job.share<float>(target); });
}

__global__ void __launch_bounds__(most_threads)
    take_totals(const __grid_constant__ CrossEntropy job, Totals* totals,
                gpu::FaultReporter faults) {
  if (job.is_done()) return;
  const double targets = count_targets(job);
  if (job.task == Task::divisor) {
    for (int64_t row = threadIdx.x; row < job.rows(); row += most_threads) {
      if (job.is_bad(job.targets[row])) faults.report(row, job.targets[row], job.classes);
    }
    if (threadIdx.x == 0) *job.loss.at<double>(0) = targets;
    return;
  }
  const double classes =
      job.sums_class_weights()
          ? block_sum(job.classes, [&](int64_t i) { return job.weight<float>(i); })
          : 0;
  if (threadIdx.x == 0) *totals = {targets, classes};
}

__global__ void __launch_bounds__(most_threads)
    reduce_rows(const __grid_constant__ CrossEntropy job, const Totals* totals,
                const float* losses) {
  if (job.is_done()) return;
  const auto from_output = [&](int64_t row, int64_t target) {
    return job.is_bad(target) ? not_a_number<float> : -job.out.at<float>(row)[target];
  };
  const double total = job.loss_from_output
                           ? sum_over_targets(job.targets, from_output)
                           : block_sum(job.rows(), [&](int64_t row) { return losses[row]; });
  const double targets = !job.counts_targets() ? 0
                         : totals != nullptr   ? totals->targets
                                               : count_targets(job);
  if (threadIdx.x == 0)
    *job.loss.at<float>(0) = static_cast<float>(total * job.reducer({targets, 0}));
}

}  // namespace

void launch_totals(const Cuda& gpu, const CrossEntropy& job, Totals* totals) {
  gpu::launch(
      gpu, take_totals, {1, most_threads}, job, totals,
      job.task == Task::divisor ? gpu::fault_reporter(gpu, *job.site) : gpu::FaultReporter{});
}

void launch_reduction(const Cuda& gpu, const CrossEntropy& job, const Totals* totals,
                      const float* losses) {
  if (job.reduction != Reduction::none)
    gpu::launch(gpu, reduce_rows, {1, most_threads}, job, totals, losses);
}

}  // namespace hotloop::loss
