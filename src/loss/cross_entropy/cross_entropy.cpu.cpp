// The totals, then each row by one thread (see row_worker.hpp), then the rows' losses in order.
#include "loss/cross_entropy/probabilities.hpp"
#include "loss/cross_entropy/row_worker.hpp"
#include "loss/walk/cpu_team.hpp"

namespace hotloop::loss {
namespace {

using Task = CrossEntropy::Task;

template <class T>
void run_rows(int threads, const CrossEntropy& job, Arena& arena) {
  using Real = RealOf<T>;
  const RowWorkers<T> workers(threads, job, arena);
  Real* const losses = arena.take<Real>(job.kept_losses());
  if (arena.sizing() || job.is_done()) return;

  check_targets(threads, job);
  const Totals totals = totals_of<Real>(job);
  if (job.task == Task::divisor) {
    *job.loss.at<double>(0) = totals.targets;
    return;
  }
  workers.for_each_row([&](const RowWorker<T>& worker, int64_t row) {
    job.task == Task::stats ? worker.describe(row)
                            : job.set_loss(losses, row, worker.process(totals, row));
  });
  if (!job.written_for_unit_scale) reduce_losses(job, totals, losses);
}

}  // namespace

template <>
void run(Cpu<simd::isa> cpu, const CrossEntropy& job, Arena& arena) {
  with_cpu_type(job.dtype, [&]<class T>(T) { run_rows<T>(cpu.threads, job, arena); });
}

template <>
void run(Cpu<simd::isa> cpu, const SoftCrossEntropy& job, Arena& arena) {
  const CrossEntropy& whole = job.whole;
  void* const losses = arena.take<char>(whole.kept_losses() * size_of(real_of(whole.dtype)));
  if (arena.sizing() || whole.is_done()) return;
  walk_rows(cpu.threads, whole.dtype, whole.rows(), whole.classes,
            [&]<class Team>(Team team, int64_t row) {
              job(team, row, static_cast<typename Team::Real*>(losses));
            });
  if (whole.written_for_unit_scale) return;
  with_dtype<float, double>(real_of(whole.dtype), [&]<class Real>(Real) {
    reduce_losses(whole, {}, static_cast<const Real*>(losses));
  });
}

}  // namespace hotloop::loss
