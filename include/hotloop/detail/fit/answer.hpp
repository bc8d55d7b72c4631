// The two ends of a fit: reading its start, and working out and writing its results.
#pragma once

#include "hotloop/detail/fit/marquardt.hpp"

namespace hotloop::fit::detail {

/// The fit that a pass's ticket stands for, or -1 if there are none left.
template <bool Precise>
HOTLOOP_INLINE long long fit_for(const Job& job, long long ticket) {
  if (Precise)
    return ticket < static_cast<long long>(job.counters->handed_over) ? job.handed_over[ticket]
                                                                      : -1;
  return ticket < job.batch.count ? ticket : -1;
}

/// Returns the count before.
HOTLOOP_INLINE long long count_up(unsigned long long* counter, unsigned long long more) {
#ifdef __CUDA_ARCH__
  return static_cast<long long>(atomicAdd(counter, more));
#else
  return static_cast<long long>(__atomic_fetch_add(counter, more, __ATOMIC_RELAXED));
#endif
}

/// Sets a lane up for Marquardt::start, unless `fit` is -1. The precise pass goes on from the quick
/// one's results.
template <class Real, class Model, bool Precise, class Rows>
HOTLOOP_INLINE void read_start(Marquardt<Real, Model, Precise, Rows>& solver, long long fit,
                               int lane) {
  using T = ScalarOf<Real>;
  const Job& job = solver.job;
  const auto read = [&](const Operand& from, Real* to, T otherwise) {
    const char* const row = fit >= 0 && from.data != nullptr ? from.row(job.batch, fit) : nullptr;
    solver.rows.each(0, Model::parameters, [&](int i) {
      if (fit < 0) return;
      set_lane(to[i], lane,
               row != nullptr ? *reinterpret_cast<const T*>(row + i * from.stride) : otherwise);
    });
  };
  read(Precise ? job.params : job.p0, solver.w.p, 0);
  if (solver.is.bounded) {
    read(job.lower, solver.w.lower, -positive_infinity());
    read(job.upper, solver.w.upper, positive_infinity());
  }
  if (fit >= 0)
    set_lane(solver.iterations, lane, Precise ? job.iterations.at<int>(job.batch, fit) : 0);
}

/// The results that are not in the solver already. Lanes that share out the rows also share this.
template <class Real, int N>
struct Spread {
  Real covariance[triangle(N)];
  Real errors[N];
};

template <class Real, class Model, bool Precise, class Rows>
class Answer {
 public:
  static constexpr int N = Model::parameters;
  using T = ScalarOf<Real>;
  using Mask = MaskOf<Real>;
  using Solver = Marquardt<Real, Model, Precise, Rows>;

  /// It holds for the lanes that have ended, and disturbs no other.
  HOTLOOP_INLINE Answer(Marquardt<Real, Model, Precise, Rows>& solver, Spread<Real, N>& spread)
      : solver_(solver), spread_(spread) {
    const Rows& rows = solver.rows;
    auto& w = solver.w;
    w.next.factor(rows, w.here, [&](int i) { return solver.is_fixed(i); });
    w.next.invert(rows,
                  [&](int i, int j, Real entry) { spread.covariance[triangle(i) + j] = entry; });

    const Real cost = w.here.totals[Total::cost];
    Mask is_sound = mask_of<Real>(true), in_range = is_in_range(cost + w.here.totals[size]);
    rows.loop(0, N, [&](int i) {
      // The variance inflation factor: the square of how much the other columns hide this one.
      const Real diagonal = rounded(w.here(i, i));
      const Real inflation = spread.covariance[triangle(i) + i] * diagonal;
      is_sound = is_sound && (solver.is_fixed(i) || (inflation > 0 && inflation < most_inflation));
      in_range = in_range && (solver.is_fixed(i) || is_in_range(diagonal));
    });
    const Real status = solver.status;
    failed_ = status == Solver::code(Status::not_finite);
    hands_over_ = mask_of<Real>(!Precise) &&
                  (failed_ || !is_sound || !in_range || status == Solver::code(Status::stalled));
    status_ = failed_ || is_sound ? status : Solver::code(Status::singular);
    cost_ = failed_ ? Solver::unknown() : cost / solver.gain() / solver.gain();

    // An exact fit does not show that its data are better than their rounding.
    const Real freedom = solver.degrees_of_freedom(), infinite = splat<Real>(positive_infinity());
    const Real scatter = max_of(compiled::sqrt(compiled::divide(cost, freedom)), solver.rounding());
    const bool is_absolute = solver.job.absolute_sigma || solver.is.loss == Loss::poisson;
    const Real deviation = is_absolute ? solver.gain() : scatter;
    const Mask is_known = is_sound && (mask_of<Real>(is_absolute) || freedom > 0);
    rows.each(0, N, [&](int i) {
      const auto final = [&](int j, Real value) {
        return failed_                                    ? Solver::unknown()
               : solver.is_fixed(i) || solver.is_fixed(j) ? Real{}
               : is_known                                 ? value
                                                          : infinite;
      };
      Real* const row = spread.covariance + triangle(i);
      const Real scale = deviation * solver.unit(i);
      spread.errors[i] = final(i, compiled::sqrt(row[i]) * scale);
      rows.loop(0, i + 1,
                [&](int j) { row[j] = final(j, row[j] * scale * (deviation * solver.unit(j))); });
    });
  }

  /// Writes one lane's results, unless `fit` is -1. Of lanes that share a fit, one `leads`.
  HOTLOOP_INLINE void write(long long fit, int lane, bool leads) const {
    const Job& job = solver_.job;
    const auto& w = solver_.w;
    const bool hands_over = get_lane(hands_over_, lane), failed = get_lane(failed_, lane);
    const auto row_of = [&](const Operand& to) { return to.row(job.batch, max_of(fit, 0)); };
    char* const params = row_of(job.params);
    char* const errors = row_of(job.errors);
    char* const at_bound = row_of(job.at_bound);
    char* const covariance = row_of(job.covariance);
    const auto put = [](char* at, T value) { *reinterpret_cast<T*>(at) = value; };
    solver_.rows.each(0, N, [&](int i) {
      if (fit < 0) return;
      const T p = failed && !hands_over ? get_lane(cost_, lane) : get_lane(w.p[i], lane);
      put(params + i * job.params.stride, p);
      if (hands_over) return;
      put(errors + i * job.errors.stride, get_lane(spread_.errors[i], lane));
      at_bound[i * job.at_bound.stride] = solver_.is.bounded && (p <= get_lane(w.lower[i], lane) ||
                                                                 p >= get_lane(w.upper[i], lane));
      solver_.rows.loop(0, N, [&](int j) {
        put(covariance + i * job.covariance.stride + j * job.covariance_stride,
            get_lane(spread_.covariance[triangle(max_of(i, j)) + min_of(i, j)], lane));
      });
    });
    if (fit < 0 || !leads) return;
    job.cost.at<T>(job.batch, fit) = get_lane(cost_, lane);
    job.status.at<int>(job.batch, fit) = static_cast<int>(get_lane(status_, lane));
    job.iterations.at<int>(job.batch, fit) = static_cast<int>(get_lane(solver_.iterations, lane));
    if (hands_over) job.handed_over[count_up(&job.counters->handed_over, 1)] = fit;
  }

 private:
  // The covariance has a relative error of about the inflation times the sums' own.
  static constexpr T most_inflation = Precise          ? 1 / Solver::Sums::least_pivot
                                      : sizeof(T) == 4 ? 1e4
                                                       : 1e9;

  // Whether a sum of squares leaves room for those of its rounding errors, and for their products.
  HOTLOOP_INLINE static Mask is_in_range(Real sum) {
    return sum > T(sizeof(T) == 4 ? 1e-18 : 1e-200) && sum < T(sizeof(T) == 4 ? 1e24 : 1e200);
  }

  const Solver& solver_;
  const Spread<Real, N>& spread_;
  Mask failed_, hands_over_;
  Real status_, cost_;
};

}  // namespace hotloop::fit::detail
