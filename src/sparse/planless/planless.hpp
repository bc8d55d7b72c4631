// A short cut for one solve with a narrow band or a triangular matrix. Analysing such a matrix
// takes many times as long as solving with it, and finds nothing: its own order has no fill outside
// the band, and a triangle has none at all. So it is solved straight from the caller's arrays, with
// its pivots on the diagonal.
//
// The short cut only ever says `solved`. Whatever it cannot vouch for is left to a plan.
#pragma once

#include "core/strided.hpp"
#include "sparse/number.hpp"
#include "sparse/solve.hpp"

namespace hotloop::sparse {

/// Diagonals on either side. On the CPU, a wider band is quicker in the frontal engine's dense
/// blocks. On a GPU, its block rows would not fit in every card's shared memory.
inline constexpr int most_half_band = 48;
inline constexpr int most_half_band_on_gpu = 32;

/// Infinity norms over some equations, each divided by its row's norm as in checking/team.hpp.
template <class R>
struct Norms {
  R x = 0;
  R rhs = 0;
  R residual = 0;
  R flaw = 0;  ///< Not 0 once anything is not finite.

  HOTLOOP_INLINE void absorb(const Norms& more) {
    *this = {max_of(x, more.x), max_of(rhs, more.rhs), max_of(residual, more.residual),
             flaw + more.flaw};
  }

  /// The backward error, or infinity if x would need the probes of solve.hpp.
  R error() const {
    const bool is_sound = flaw == 0 && is_plainly_sound<R>(residual, x, rhs);
    return is_sound ? backward_error_of(residual, x, rhs) : infinity<R>;
  }
};

/// One system. Its pattern is dense arrays on the host, and each row's columns ascend and include
/// its diagonal.
struct Planless {
  enum class Shape : std::uint8_t { band, lower, upper };

  Shape shape = Shape::band;
  int below = 0;  ///< A band's diagonals on each side of the main one.
  int above = 0;
  Indices starts;
  Indices columns;
  DType dtype;
  Batched values;
  int64_t sides;
  Batched rhs;
  Batched answers;
  double* error;  ///< On the host: the back end raises it to each side's Norms::error().

  HOTLOOP_INLINE int64_t n() const { return starts.count - 1; }

  template <class T>
  HOTLOOP_INLINE T& x(int64_t side, int64_t i) const {
    return answers.at<T>(0, side, i);
  }

  /// A triangle's unknown that is found at this step, and so also the step of this unknown.
  HOTLOOP_INLINE int64_t in_order(int64_t i) const {
    return shape == Shape::upper ? n() - 1 - i : i;
  }

  /// Calls `visit(column, value)` on every `step`-th entry of a row, from number `first`.
  template <class T, class Visit>
  HOTLOOP_INLINE void for_each_entry(int64_t row, Visit visit, int first = 0, int step = 1) const {
    for (int64_t i = starts.listed(row) + first, end = starts.listed(row + 1); i < end; i += step)
      visit(columns.listed(i), values.at<T>(0, 0, i));
  }

  /// Checks one equation, whose unknowns have all been found.
  template <class T, class R = RealOf<T>>
  HOTLOOP_INLINE Norms<R> norms_of(int64_t side, int64_t row) const {
    const T wanted = rhs.at<T>(0, side, row);
    T residual = wanted;
    R norm = 0;
    for_each_entry<T>(row, [&](int64_t column, T value) {
      subtract_product(residual, value, x<T>(side, column));
      norm += modulus(value);
    });
    const R scale = 1 / norm;
    Norms<R> own{modulus(x<T>(side, row)), modulus(wanted) * scale, modulus(residual) * scale};
    own.flaw = zero_if_finite(norm + own.x + own.rhs + own.residual);
    return own;
  }
};

template <Isa isa>
void run(Cpu<isa> cpu, const Planless& job, Arena& arena);
void run(const Cuda& gpu, const Planless& job, Arena& arena);

}  // namespace hotloop::sparse
