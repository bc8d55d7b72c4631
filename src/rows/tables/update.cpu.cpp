// The update on the CPU, as an operation of sums/pieces.hpp. The compiler vectorises the formulas.
#include "rows/tables/update.hpp"

#include "rows/sums/runs_on_cpu.hpp"

namespace hotloop::rows {
namespace {

template <class Real>
class Worker {
 public:
  Worker(Cpu<simd::isa> cpu, const Update& job, Real* spare, Plan<Real>& plan)
      : job_(job),
        formulas_(job.pace->formulas<Real>()),
        spare_(spare),
        plan_(plan),
        add_(job.list.format.dtype, 1),
        widen_(converter(cpu, dtype_of<Real>(), job.format.dtype)),
        round_(converter(cpu, job.format.dtype, dtype_of<Real>())) {
    plan.start(job.list.runs.count, job.format.widest * job.list.format.bytes, true);
  }

  int64_t dim(const Cut&) const { return table_ != nullptr ? table_->dim : 0; }
  static Real* place_for(const Cut&) { return nullptr; }

  Targets targets_of(const Cut& cut) {
    if (cut.segment == job_.list.skipped) return {};
    if (!has(expected_, cut.segment)) expected_ = &job_.table_of(cut.segment);
    const int64_t row = cut.segment - expected_->first_key, dim = expected_->dim;
    return {expected_->rows.at<char>(row), dim * job_.format.bytes, expected_->state.at<char>(row),
            job_.rule.state_width(dim) * int64_t{sizeof(Real)}};
  }

  void pool(const Cut& cut, int64_t end, Pool<Real>& pool) {
    if (cut.segment == job_.list.skipped) return;
    if (!has(table_, cut.segment)) {
      table_ = &job_.table_of(cut.segment);
      add_ = {job_.list.format.dtype, table_->dim};
    }
    if (table_->dim == 0) return;
    pool.count = end - cut.position;
    add_(planned(plan_, job_.list, cut.position, end), pool.count, 0, pool.row);
  }

  void finish(const Cut& cut, const Pool<Real>& pool) const {
    if (pool.count == 0) return;
    const Formulas<Real> formulas = formulas_;
    const int64_t dim = table_->dim, row = cut.segment - table_->first_key;
    Real* __restrict const gradient = pool.row;
    simd::Vec<Real> sizes{};
    simd::for_each_vector<Real>(
        dim, [&](auto at) { sizes += formulas.size_of(at.load(gradient) * formulas.unscale); });
    const Real size = simd::sum(sizes);
    if (!is_finite(size)) return;

    void* const stored = table_->rows.at<char>(row);
    Real* __restrict const weights = const_cast<Real*>(Widener<Real>{widen_, dim}(stored, spare_));
    Real* __restrict const state = table_->state.at<Real>(row);
    const auto take_off = [&](auto change) {
      for (int64_t i = 0; i < dim; ++i) weights[i] -= change(gradient[i] * formulas.unscale, i);
    };
    if (job_.rule.optimizer == Optimizer::adagrad) {
      take_off([&](Real own, int64_t i) { return formulas.adagrad(own, state[i]); });
    } else if (job_.rule.optimizer == Optimizer::adam) {
      take_off([&](Real own, int64_t i) { return formulas.adam(own, state[i], state[dim + i]); });
    } else {
      const Real rate = job_.rule.optimizer == Optimizer::sgd
                            ? formulas.rate
                            : formulas.rowwise_rate(size, dim, *state);
      take_off([=](Real own, int64_t) { return rate * own; });
    }
    if (round_ == nullptr) return;
    const uint32_t seed = row_seed(job_.pace->seed, table_ - job_.tables, row);
    const bool to_float16 = job_.format.dtype == DType::float16;
    for (int64_t i = 0; i < dim; ++i)
      weights[i] = round_stochastically(weights[i], to_float16, noise_at(seed, i));
    round_(stored, weights, dim);
  }

 private:
  // Keys come in rising order.
  static bool has(const TableEntry* table, int64_t key) {
    return table != nullptr && key < table->first_key + table->length;
  }

  const Update& job_;
  Formulas<Real> formulas_;
  Real* spare_;
  Plan<Real>& plan_;
  RowAdder<Real> add_;
  ConvertRow widen_;
  ConvertRow round_;
  const TableEntry* table_ = nullptr;
  const TableEntry* expected_ = nullptr;
};

template <class Real>
void update(Cpu<simd::isa> cpu, const Update& job, Arena& arena) {
  const Runs& runs = job.list.runs;
  const Pieces<Real> pieces(cpu.threads, arena, runs.count, runs.count, job.format.widest, {}, 1);
  if (arena.sizing() || job.pace->is_stopped != 0) return;
  pieces.run(runs, [&](auto&&... own) { return Worker<Real>(cpu, job, own...); });
}

}  // namespace

template <>
void run(Cpu<simd::isa> cpu, const Update& job, Arena& arena) {
  job.format.dtype == DType::float64 ? update<double>(cpu, job, arena)
                                     : update<float>(cpu, job, arena);
}

}  // namespace hotloop::rows
