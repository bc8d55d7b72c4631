// The totals, then each row by one thread (see row_worker.hpp), then the rows' losses in order.
#include "loss/cross_entropy/probabilities.hpp"
#include "loss/cross_entropy/row_worker.hpp"
#include "loss/walk/cpu_team.hpp"

namespace hotloop::loss {
namespace {

using Task = CrossEntropy::Task;

// nll_backward needs nothing of a whole row, so a batch of rows with no gaps is taken as one.
template <class T>
void exponentiate(const CrossEntropy& job, Piece piece) {
  using Real = RealOf<T>;
  constexpr int64_t batch = 64;
  const auto scale = static_cast<Real>(job.scale.get());
  const auto is_dense = [&](const auto& rows) {
    return rows.layout.is_even() && rows.layout.even_stride() == job.classes * int64_t{sizeof(T)};
  };
  const bool has_gaps = !is_dense(job.logits) || !is_dense(job.out);
  for (int64_t first = piece.begin; first < piece.end; first += batch) {
    const int64_t count = min_of(piece.end - first, batch), together = has_gaps ? 1 : count;
    // In place, the targets' entries are about to be overwritten, and rounded too soon.
    T at_targets[batch];
    T* places[batch];
    const T* const logits = job.logits.at<T>(first);
    T* const out = job.out.at<T>(first);
    job.targets.with_reader([&, classes = job.classes](auto target_of) {
      for (int64_t i = 0; i < count; ++i) {
        const int64_t row = first + i, target = target_of(row);
        at_targets[i] = (has_gaps ? job.logits.at<T>(row) : logits + i * classes)[target];
        places[i] = (has_gaps ? job.out.at<T>(row) : out + i * classes) + target;
      }
    });
    T rounded[batch];
    simd::for_each_vector<Real>(
        count, [&](auto at) { at.store(rounded, scale * simd::exp(at.load(at_targets)) - scale); });
    for (int64_t row = first; row < first + count; row += together) {
      const T* const from = job.logits.at<T>(row);
      T* const to = job.out.at<T>(row);
      simd::for_each_vector<Real>(together * job.classes,
                                  [=](auto at) { at.store(to, scale * simd::exp(at.load(from))); });
    }
    for (int64_t i = 0; i < count; ++i) *places[i] = rounded[i];
  }
}

template <class T>
void run_rows(int threads, const CrossEntropy& job, Arena& arena) {
  using Real = RealOf<T>;
  const RowWorkers<T> workers(threads, job, arena);
  Real* const losses = arena.take<Real>(job.kept_losses());
  if (arena.sizing() || job.is_done()) return;

  check_targets(threads, job);
  if (!job.sums()) {
    return parallel_by_shares(threads, job.rows(), grain_for(job.classes * int64_t{sizeof(Real)}),
                              [&](Piece piece) { exponentiate<T>(job, piece); });
  }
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
