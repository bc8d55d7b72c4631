// Runs the tasks of fronts.hpp. Small fronts are bound by clearing and adding their updates, and
// large ones by the products of dense.hpp.
#include "sparse/frontal/cpu/dense.hpp"

namespace hotloop::sparse {
inline namespace HOTLOOP_ISA {
namespace {

// The columns of strips that a thread clears, or adds to a parent, at a time.
constexpr int64_t piece_columns = 4096;

// One worker's view of the factors and the updates.
template <class T>
class Worker {
 public:
  Worker(const FrontalFactors<T>& factors, T* updates, int number)
      : factors_(factors),
        plan_(factors.plan),
        handed_over_{reinterpret_cast<RealOf<T>*>(updates)},
        own_(handed_over_.from(plan_.handed_over_size + number * plan_.worker_size)) {}

  void run(const Task& task, int threads) const {
    InterruptPoller poller;
    for (int64_t i = task.first_step; i < task.first_step + task.steps; ++i) {
      const Front& front = plan_.fronts[plan_.steps[i].front];
      switch (plan_.steps[i].action) {
        case Step::Action::open: open(front, threads); break;
        case Step::Action::eliminate:
          dense(front).eliminate(front.work() >= least_divisible_work ? threads : 1);
          poller.did(front.panel_size());
          break;
        case Step::Action::pass_up: pass_up(front, threads);
      }
    }
  }

 private:
  Strip<T> update_of(const Front& front) const {
    return (front.is_handed_over ? handed_over_ : own_).from(front.update);
  }

  DenseFront<T> dense(const Front& front) const { return {factors_, front, update_of(front)}; }

  static void clear(Strip<T> strip, int64_t columns, int threads) {
    share_out(threads, ceil_div(columns, piece_columns), 1, [&](int64_t piece, int) {
      const int64_t first = piece * piece_columns;
      __builtin_memset(strip.from(first).data, 0,
                       min_of(piece_columns, columns - first) * strip_rows * sizeof(T));
    });
  }

  void open(const Front& front, int threads) const {
    const Strip<T> panel = factors_.panel(front, 0, 0);
    clear(panel, plan_.halves * front.panel_size(), threads);
    clear(update_of(front), plan_.halves * front.update_size(), threads);
    for (int32_t i = 0; i < front.placements; ++i) {
      const auto [column, row, source] = plan_.placements[front.first_placement + i];
      panel.from_row(row).store(column, factors_.matrix.value_of(source, factors_.value));
    }
  }

  // A child's strips go to different rows of the parent, so threads may share them.
  void pass_up(const Front& child, int threads) const {
    const Front& parent = plan_.fronts[child.parent];
    const DenseFront<T> from = dense(child);
    const DenseFront<T> to = dense(parent);
    const int32_t* const parent_rows = plan_.parent_rows + child.first_border;
    const int32_t border_begins = parent.pivot_strips() * strip_rows;
    const auto in_panel = static_cast<int32_t>(
        first_where(child.border, [&](int64_t i) { return parent_rows[i] >= border_begins; }));
    const int32_t strips = child.border_strips();

    share_out(threads, strips, ceil_div(piece_columns, child.border), [&](int64_t taken, int) {
      const auto strip = static_cast<int32_t>(strips - 1 - taken);
      const int32_t first = strip * strip_rows;
      const int32_t end = min_of(first + strip_rows, child.border);
      for (int half = 0; half < plan_.halves; ++half) {
        const Strip<T> source = from.update(half, child.pivot_strips() + strip);
        add_rows(source, parent_rows, {first, end}, {0, min_of(in_panel, end)}, 0,
                 [&](int32_t number) { return to.panel(half, number); });
        add_rows(source, parent_rows, {first, end}, {in_panel, end}, border_begins,
                 [&](int32_t number) { return to.update(half, number); });
      }
    });
  }

  // Adds some columns of a strip of an update into the parent's strips, `strip_of(number)`, whose
  // first column is `shift`. Both ranges count the child's border.
  template <class StripOf>
  HOTLOOP_INLINE static void add_rows(Strip<T> source, const int32_t* parent_rows, Range rows,
                                      Range columns, int32_t shift, StripOf strip_of) {
    if (columns.begin >= columns.end) return;
    const int count = rows.end - rows.begin;
    Strip<T> targets[strip_rows] = {};
    for (int i = max_of(columns.begin - rows.begin, 0); i < count; ++i) {
      const auto row = static_cast<uint32_t>(parent_rows[rows.begin + i]);
      targets[i] = strip_of(row / strip_rows).from_row(row % strip_rows);
    }
    const auto add = [&](int i, int32_t j, int64_t column) {
      T sum = targets[i](0, column);
      sum += source(i, j);
      targets[i].store(column, sum);
    };
    int32_t j = columns.begin;
    for (; count == strip_rows && j < min_of(columns.end, rows.begin); ++j) {
      const int64_t column = parent_rows[j] - shift;
#pragma GCC unroll 8
      for (int i = 0; i < strip_rows; ++i) add(i, j, column);
    }
    for (; j < columns.end; ++j) {
      for (int i = max_of(j - rows.begin, 0); i < count; ++i) add(i, j, parent_rows[j] - shift);
    }
  }

  const FrontalFactors<T>& factors_;
  const Fronts& plan_;
  const Strip<T> handed_over_;
  const Strip<T> own_;
};

}  // namespace

// A task that would keep one thread busy after the others had finished is run by them all together,
// if it can be. The rest get a thread each.
template <class T>
void FrontalFactors<T>::factor(int threads, T* updates) const {
  for (int32_t stage = 0; stage < plan.stages; ++stage) {
    const Task* task = plan.tasks + plan.stage_start[stage];
    const Task* const end = plan.tasks + plan.stage_start[stage + 1];
    double work_left = 0;
    for (const Task* each = task; each < end; ++each) work_left += each->work;
    for (; task < end && task->is_divisible && task->work * threads > 1.2 * work_left; ++task) {
      Worker<T>(*this, updates, 0).run(*task, threads);
      work_left -= task->work;
    }
    share_out(threads, end - task, 1,
              [&](int64_t i, int worker) { Worker<T>(*this, updates, worker).run(task[i], 1); });
  }
}

template void FrontalFactors<double>::factor(int, double*) const;
template void FrontalFactors<float>::factor(int, float*) const;
template void FrontalFactors<Complex<double>>::factor(int, Complex<double>*) const;
template void FrontalFactors<Complex<float>>::factor(int, Complex<float>*) const;

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::sparse
