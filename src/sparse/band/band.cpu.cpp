// Gaussian elimination a row at a time (see band.hpp). A row is spread into a dense window, loses
// its entries left of the diagonal to the rows of U above it, and is divided by its pivot. The
// right-hand sides go along, so L is never stored. Each row waits for the last one's division.
#include "sparse/band/band.hpp"

#include "sparse/cpu/lanes.hpp"

namespace hotloop::sparse {
namespace {

/// `Half` is both widths if the compiler is to know them, and otherwise 0.
template <class T, int Half>
class BandSolver {
 public:
  /// `upper` is room for U without its unit diagonal: [n, above].
  BandSolver(const Band& band, T* upper) : band_(band), upper_(upper) {}

  bool solves() const {
    if (!eliminates()) return false;
    R worst = 0;
    for (int64_t side = 0; side < job_.sides; ++side)
      worst = max_of(worst, substitute_and_check(side));
    job_.status.at<Status>(0) = Status::solved;
    job_.backward_error.at<R>(0) = worst;
    return worst < infinity<R> && worst <= R(job_.tolerance);
  }

 private:
  using R = RealOf<T>;

  int below() const { return Half > 0 ? Half : band_.below; }
  int above() const { return Half > 0 ? Half : band_.above; }
  T& x(int64_t side, int64_t i) const { return job_.x.at<T>(0, side, i); }

  template <class Visit>
  HOTLOOP_INLINE void for_each_entry(int64_t row, Visit visit) const {
    for (int64_t i = band_.starts.listed(row), end = band_.starts.listed(row + 1); i < end; ++i)
      visit(band_.columns.listed(i), job_.values.at<T>(0, 0, i));
  }

  /// False unless each row's columns ascend.
  bool eliminates() const {
    T window[2 * (Half > 0 ? Half : most_half_band) + 1];
    InterruptPoller poller;
    for (int64_t row = 0; row < band_.n(); ++row) {
      const int64_t first = row - below();
      for (int k = 0; k <= below() + above(); ++k) window[k] = {};
      int64_t previous = first - 1;
      bool ascends = true;
      for_each_entry(row, [&](int64_t column, T value) {
        ascends &= column > previous && column <= row + above();
        if (ascends) window[column - first] = value;
        previous = column;
      });
      if (!ascends) return false;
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
    return true;
  }

  /// Infinity norms, as in checking/team.hpp. `flaw` is NaN once anything is not finite.
  struct Sizes {
    R x = 0;
    R rhs = 0;
    R residual = 0;
    R flaw = 0;
  };

  /// Returns the backward error, or infinity if x would need the probes of solve.hpp. An equation
  /// is checked as soon as its unknowns are known, which fills the wait for the next unknown.
  R substitute_and_check(int64_t side) const {
    Sizes sizes;
    for (int64_t row = band_.n() - 1; row >= -below(); --row) {
      if (row >= 0) substitute(side, row);
      if (row + below() < band_.n()) check(side, row + below(), sizes);
    }
    const bool is_sound =
        sizes.flaw == 0 && is_plainly_sound<R>(sizes.residual, sizes.x, sizes.rhs);
    return is_sound ? backward_error_of(sizes.residual, sizes.x, sizes.rhs) : infinity<R>;
  }

  // The nearest unknown was found last, so it is used last.
  HOTLOOP_INLINE void substitute(int64_t side, int64_t row) const {
    T sum = x(side, row);
    for (int64_t j = min_of<int64_t>(above(), band_.n() - 1 - row); j > 0; --j)
      subtract_product(sum, upper_[row * above() + j - 1], x(side, row + j));
    x(side, row) = sum;
  }

  HOTLOOP_INLINE void check(int64_t side, int64_t row, Sizes& sizes) const {
    const T rhs = job_.rhs.at<T>(0, side, row);
    T residual = rhs;
    R norm = 0;
    for_each_entry(row, [&](int64_t column, T value) {
      subtract_product(residual, value, x(side, column));
      norm += modulus(value);
    });
    const R scale = 1 / norm;
    const Sizes own{modulus(x(side, row)), modulus(rhs) * scale, modulus(residual) * scale};
    sizes = {max_of(sizes.x, own.x), max_of(sizes.rhs, own.rhs),
             max_of(sizes.residual, own.residual),
             sizes.flaw + zero_if_finite(norm + own.x + own.rhs + own.residual)};
  }

  const Band band_;
  const Solve& job_ = band_.solve;
  T* const upper_;
};

}  // namespace

template <>
void run(Cpu<simd::isa>, const Band& band, Arena& arena) {
  with_number(band.solve.dtype, [&]<class T>(T) {
    T* const upper = arena.take<T>(band.n() * band.above);
    if (arena.sizing()) return;
    const bool is_tridiagonal = band.below == 1 && band.above == 1;
    *band.is_solved = is_tridiagonal ? BandSolver<T, 1>(band, upper).solves()
                                     : BandSolver<T, 0>(band, upper).solves();
  });
}

}  // namespace hotloop::sparse
