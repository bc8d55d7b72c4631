// A fit's normal equations, and their solution by an LDL^T factorisation.
//
// With J for the weighted Jacobian and r for the residuals, they are the lower triangle of the
// products of the columns of [J r], stored by rows:
//
//   0                    the first N rows are J^T J
//   1  2
//   3  4  5
//   6  7  8              row N is J^T r, which points downhill
//
// Treating the right-hand side as one more row makes factorising do the forward substitution too.
//
// Each function takes a `Rows`, which says who works on which row. `each(begin, end, body)` calls
// body(i) for those rows, perhaps at once, and `loop` does the same in order, in every lane.
#pragma once

#include "hotloop/detail/core/compiled/twofold.hpp"

namespace hotloop::fit::detail {

using compiled::add_product;
using compiled::any;
using compiled::by_part;
using compiled::get_lane;
using compiled::mask_of;
using compiled::MaskOf;
using compiled::reciprocal;
using compiled::rounded;
using compiled::ScalarOf;
using compiled::select;
using compiled::set_lane;
using compiled::splat;
using compiled::warp_lanes;

/// Every lane works on all the rows, in its own copy. A GPU keeps that in registers.
struct OwnRows {
  template <class Body>
  HOTLOOP_INLINE static void loop(int begin, int end, const Body& body) {
#ifdef __CUDA_ARCH__
#pragma unroll
#endif
    for (int i = begin; i < end; ++i) body(i);
  }

  template <class Body>
  HOTLOOP_INLINE static void each(int begin, int end, const Body& body) {
    loop(begin, end, body);
  }
};

HOTLOOP_INLINE constexpr int triangle(int rows) { return rows * (rows + 1) / 2; }

/// The other sums over a fit's points. `size` is of the squares of the weighted data. In the
/// precise pass, the sums of magnitudes of each column of [J y] follow from `first_reach` on.
enum Total : int { cost, size, points, provisional, first_reach };

HOTLOOP_INLINE constexpr int totals_for(int n, bool precise) {
  return first_reach + (precise ? n + 1 : 0);
}

/// The size of Equations, in Reals.
HOTLOOP_INLINE constexpr int equations_size(int n, bool precise) {
  return (triangle(n) + n) * (precise ? 2 : 1) + totals_for(n, precise);
}

template <class Real, int N, bool Precise>
struct Equations {
  using Sum = compiled::Either<Precise, compiled::Twofold<Real>, Real>;
  static constexpr int entry_count = triangle(N) + N, total_count = totals_for(N, Precise);

  Sum entries[entry_count];
  Real totals[total_count];

  HOTLOOP_INLINE Sum& operator()(int i, int j) { return entries[triangle(i) + j]; }
  HOTLOOP_INLINE const Sum& operator()(int i, int j) const { return entries[triangle(i) + j]; }

  /// Replaces each sum by `function(sum, the same sum of the others...)`.
  template <class Rows, class Function, class... Others>
  HOTLOOP_INLINE void update(const Rows& rows, const Function& function, const Others&... others) {
    rows.each(0, entry_count,
              [&](int k) { entries[k] = function(entries[k], others.entries[k]...); });
    rows.each(0, total_count, [&](int k) { totals[k] = function(totals[k], others.totals[k]...); });
  }

  /// A pivot that is less than this part of its diagonal entry is only rounding. The precise sums
  /// are better than the Jacobian that went into them, whose own errors then set the limit.
  static constexpr ScalarOf<Real> least_pivot =
      Precise ? 1024 * epsilon<ScalarOf<Real>> * epsilon<ScalarOf<Real>>
              : 16 * epsilon<ScalarOf<Real>>;

  /// Becomes the factor of some equations, whose entry (i, j) is `entry(i, j)`. Below the diagonal
  /// it is L D, and on it 1 / D. That is 0 for a parameter that is left out: one that `is_held`, or
  /// that depends on the earlier ones.
  template <class Rows, class Entry, class IsHeld>
  HOTLOOP_INLINE void factor(const Rows& rows, const Entry& entry, const IsHeld& is_held) {
    auto& u = *this;
    rows.loop(0, N, [&](int k) {
      rows.each(k, N + 1, [&](int i) {
        const Sum given = entry(i, k);
        Sum left = given;
        rows.loop(0, k, [&](int j) { left = left - u(i, j) * (u(k, j) * u(j, j)); });
        if (i == k) {
          left = select(rounded(left) > least_pivot * rounded(given) && !is_held(k),
                        reciprocal(left), Sum(Real{}));
        }
        u(i, k) = left;
      });
    });
  }

  /// Of a factor: how much the solution would lower a linear model's cost.
  template <class Rows>
  HOTLOOP_INLINE Real decrement(const Rows& rows) const {
    const auto& u = *this;
    Real sum{};
    rows.loop(0, N, [&](int k) { sum += rounded(u(N, k)) * rounded(u(k, k)) * rounded(u(N, k)); });
    return sum;
  }

  /// Of a factor: calls `use(i, the solution's entry i)`, and spoils row N.
  template <class Rows, class Use>
  HOTLOOP_INLINE void solve(const Rows& rows, const Use& use) {
    auto& u = *this;
    rows.loop(1, N, [&](int back) {
      const int k = N - back;
      rows.each(0, k, [&](int i) { u(N, i) = u(N, i) - u(k, i) * (u(N, k) * u(k, k)); });
    });
    rows.each(0, N, [&](int i) { use(i, rounded(u(N, i) * u(i, i))); });
  }

  /// Of a factor: calls `use(i, j, the inverse's entry)` for i >= j.
  template <class Rows, class Use>
  HOTLOOP_INLINE void invert(const Rows& rows, const Use& use) const {
    const auto& u = *this;
    rows.each(0, N, [&](int j) {
      Sum column[N] = {};
      rows.loop(j, N, [&](int i) {
        Sum left = splat<Real>(i == j ? 1 : 0);
        rows.loop(j, i, [&](int k) { left = left - u(i, k) * column[k]; });
        column[i] = left * u(i, i);
      });
      rows.loop(j, N, [&](int back) {
        const int i = N - 1 - (back - j);
        Sum sum = Real{};
        rows.loop(i + 1, N, [&](int k) { sum = sum + u(k, i) * column[k]; });
        column[i] = column[i] - sum * u(i, i);
        use(i, j, rounded(column[i]));
      });
    });
  }
};

}  // namespace hotloop::fit::detail
