// Elimination of a band on the CPU, where its rows are long enough for vectors.
//
// Each pivot updates all the rows below it, which are independent of one another. Those rows are
// kept in a ring, and each of them is a ring of columns. A column thus keeps its lane, and every
// load meets a whole earlier store, which a window that slid along by one would not allow:
//
//                 | vector  | vector  |
//   pivot's row     0 0 0 u   u u 0 0      its zeros leave the other lanes as they are
//   rows below      . . f x   x x . .      x -= f u
#pragma once

#include <bit>

#include "sparse/cpu/lanes.hpp"
#include "sparse/planless/planless.hpp"

namespace hotloop::sparse {
inline namespace HOTLOOP_ISA {

template <class T>
class WideBand {
 public:
  WideBand(const Planless& job, Arena& arena)
      : job_(job),
        rows_(std::bit_ceil<uint32_t>(job.below + 1)),
        columns_(std::bit_ceil<uint32_t>(max_of(job.below + job.above + 1, per_vector))),
        pitch_(columns_ + per_vector),  // Or else a column would lie in a few of the cache's sets.
        ring_(arena.take<T>(rows_ * pitch_)) {}

  /// Writes U, divided by its diagonal, as [n, above], and leaves L^-1 b in x.
  void eliminate(T* upper) const {
    const int below = job_.below, above = job_.above;
    T padded[most_half_band + 2 * per_vector] = {};
    T* const divided = padded + per_vector;
    InterruptPoller poller;
    for (int64_t row = 0; row < below; ++row) enter(row);
    for (int64_t row = 0; row < job_.n(); ++row) {
      enter(row + below);
      const T inverse = reciprocal(at(row, row));
      for (int j = 0; j < above; ++j)
        upper[row * above + j] = divided[j] = inverse * at(row, row + 1 + j);
      for (int64_t side = 0; side < job_.sides; ++side) {
        T sum = job_.rhs.at<T>(0, side, row);
        for (int64_t k = max_of<int64_t>(row - below, 0); k < row; ++k)
          subtract_product(sum, at(row, k), job_.x<T>(side, k));
        job_.x<T>(side, row) = inverse * sum;
      }
      for (int j = -static_cast<int>((row + 1) % per_vector); j < above; j += per_vector)
        update(row, row + 1 + j, simd::load(reinterpret_cast<const R*>(divided + j)));
      poller.did((below + 1) * (above + 1));
    }
  }

 private:
  using R = RealOf<T>;
  using Vector = simd::Vec<R>;
  static constexpr int per_vector = sizeof(Vector) / sizeof(T);

  T& at(int64_t row, int64_t column) const {
    return ring_[(row & (rows_ - 1)) * pitch_ + (column & (columns_ - 1))];
  }

  void enter(int64_t row) const {
    __builtin_memset(&at(row, 0), 0, columns_ * sizeof(T));
    if (row < job_.n())
      job_.for_each_entry<T>(row, [&](int64_t column, T value) { at(row, column) = value; });
  }

  // For one vector of columns. A complex product is re u + im (i u).
  HOTLOOP_INLINE void update(int64_t pivot, int64_t column, Vector u) const {
    const Vector turned = [&]<int... Lane>(std::integer_sequence<int, Lane...>) {
      return __builtin_shufflevector(u, u, (Lane ^ 1)...) * Vector{R(Lane % 2 == 0 ? -1 : 1)...};
    }(std::make_integer_sequence<int, simd::lanes<R>>{});
    const WideBand own = *this;  // The stores could be to this one, for all the compiler knows.
    for (int64_t row = pivot + 1, end = row + job_.below; row < end; ++row) {
      T factor = own.at(row, pivot);
      R* const target = reinterpret_cast<R*>(&own.at(row, column));
      Vector sum = fused(-real_part(factor), u, simd::load(target));
      if constexpr (is_complex<T>) sum = fused(-factor.im, turned, sum);
      simd::store(target, sum);
    }
  }

  const Planless& job_;
  const int64_t rows_;
  const int64_t columns_;
  const int64_t pitch_;
  T* const ring_;
};

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::sparse
