// The CPU's short cuts (see planless.hpp). Each row waits for the last one's result, so an equation
// is checked as soon as its unknowns are known, which fills that wait.
#include "sparse/planless/planless.hpp"

#include "sparse/planless/wide_band.hpp"

namespace hotloop::sparse {
namespace {

// A narrower band has too few updates for vectors to repay keeping its rows in a ring.
constexpr int least_wide_half = 4;

/// Gaussian elimination a row at a time. A row is spread into a dense window, loses its entries
/// left of the diagonal to the rows of U above it, and is divided by its pivot. The right-hand
/// sides go along, so L is never stored.
///
/// `Half` is both widths if the compiler is to know them, and otherwise 0.
template <class T, int Half>
class BandSolver {
 public:
  /// `upper` is room for U without its unit diagonal: [n, above].
  BandSolver(const Planless& job, T* upper) : job_(job), upper_(upper) {}

  /// Comes after an elimination, this one or a WideBand's.
  void finish() const {
    for (int64_t side = 0; side < job_.sides; ++side) {
      Norms<RealOf<T>> norms;
      for (int64_t row = job_.n() - 1; row >= -below(); --row) {
        if (row >= 0) substitute(side, row);
        if (row + below() < job_.n()) norms.absorb(job_.norms_of<T>(side, row + below()));
      }
      *job_.error = max_of<double>(*job_.error, norms.error());
    }
  }

  void eliminate() const {
    T window[2 * (Half > 0 ? Half : most_half_band) + 1];
    InterruptPoller poller;
    for (int64_t row = 0; row < job_.n(); ++row) {
      const int64_t first = row - below();
      for (int k = 0; k <= below() + above(); ++k) window[k] = {};
      job_.for_each_entry<T>(row, [&](int64_t column, T value) { window[column - first] = value; });
      const auto inside = static_cast<int>(max_of<int64_t>(-first, 0));
      for (int k = inside; k < below(); ++k) {
        const T factor = window[k];
        const T* const earlier = upper_ + (first + k) * above();
        for (int j = 0; j < above(); ++j) subtract_product(window[k + 1 + j], factor, earlier[j]);
      }
      const T inverse = reciprocal(window[below()]);
      for (int j = 0; j < above(); ++j)
        upper_[row * above() + j] = inverse * window[below() + 1 + j];
      for (int64_t side = 0; side < job_.sides; ++side) {
        T sum = job_.rhs.at<T>(0, side, row);
        for (int k = inside; k < below(); ++k) subtract_product(sum, window[k], x(side, first + k));
        x(side, row) = inverse * sum;
      }
      poller.did((below() + 1) * (above() + 1));
    }
  }

 private:
  int below() const { return Half > 0 ? Half : job_.below; }
  int above() const { return Half > 0 ? Half : job_.above; }
  T& x(int64_t side, int64_t i) const { return job_.x<T>(side, i); }

  // The nearest unknown was found last, so it is used last.
  HOTLOOP_INLINE void substitute(int64_t side, int64_t row) const {
    T sum = x(side, row);
    for (int64_t j = min_of<int64_t>(above(), job_.n() - 1 - row); j > 0; --j)
      subtract_product(sum, upper_[row * above() + j - 1], x(side, row + j));
    x(side, row) = sum;
  }

  const Planless job_;
  T* const upper_;
};

template <class T>
void solve_triangle(const Planless job) {
  InterruptPoller poller;
  for (int64_t side = 0; side < job.sides; ++side) {
    Norms<RealOf<T>> norms;
    for (int64_t step = 0; step < job.n(); ++step) {
      const int64_t row = job.in_order(step);
      T sum = job.rhs.at<T>(0, side, row);
      T pivot{};
      job.for_each_entry<T>(row, [&](int64_t column, T value) {
        if (column == row) {
          pivot = value;
        } else {
          subtract_product(sum, value, job.x<T>(side, column));
        }
      });
      job.x<T>(side, row) = reciprocal(pivot) * sum;
      norms.absorb(job.norms_of<T>(side, row));
      poller.did(job.starts.listed(row + 1) - job.starts.listed(row));
    }
    *job.error = max_of<double>(*job.error, norms.error());
  }
}

}  // namespace

template <>
void run(Cpu<simd::isa>, const Planless& job, Arena& arena) {
  with_number(job.dtype, [&]<class T>(T) {
    T* const upper = arena.take<T>(job.n() * job.above);
    const WideBand<T> wide(job, arena);
    if (arena.sizing()) return;
    if (job.shape != Planless::Shape::band) return solve_triangle<T>(job);
    const auto solve = [&](const auto& solver) {
      min_of(job.below, job.above) >= least_wide_half ? wide.eliminate(upper) : solver.eliminate();
      solver.finish();
    };
    job.below == 1 && job.above == 1 ? solve(BandSolver<T, 1>(job, upper))
                                     : solve(BandSolver<T, 0>(job, upper));
  });
}

}  // namespace hotloop::sparse
