// From one point to its row of [J r], and from rows to the normal equations.
//
// A Model supplies:
//
//   parameters, predictors   how many of each it has
//   Features                 job.hpp's, or a KnownFeatures
//   at(p, wanted, use)       does the work that depends only on the parameters, and then calls
//                            `use(evaluate)`, where `evaluate(x, slopes)` returns the value at one
//                            point and writes its derivatives. Lanes that are not `wanted` may give
//                            anything.
#pragma once

#include "hotloop/detail/fit/equations.hpp"
#include "hotloop/detail/fit/job.hpp"
#include "hotloop/detail/fit/losses.hpp"

namespace hotloop::fit::detail {

template <class Real, int N, bool Precise>
struct Row {
  Real entries[N + 1] = {};
  Real totals[first_reach] = {};
  Real reach = {};  ///< The magnitude of its y and its residual.

  Row() = default;

  /// `weight` is as Stager::weigh gives it.
  template <class Solver, class Evaluate>
  HOTLOOP_INLINE Row(const Solver& solver, const Evaluate& evaluate, const Real* x, Real y,
                     Real weight) {
    const Real model = evaluate(x, entries);
    weight *= solver.gain();
    const Term<Real> term = term_of(solver.is.loss, y, model, weight, solver.caution);
    each([&](int i) {
      entries[i] = i < N ? entries[i] * solver.unit(i) * term.factor : term.residual;
    });
    const Real weighted = y * term.factor;
    totals[cost] = term.cost;
    totals[size] = weighted * weighted;
    totals[points] = splat<Real>(1);
    totals[provisional] = term.provisional;
    reach = magnitude(weighted) + magnitude(term.residual);
  }

  template <class Body>
  HOTLOOP_INLINE static void each(const Body& body) {
    compiled::unrolled<N + 1, 1, most_parameters + 1>(body);
  }

  /// Empties the other lanes, whose points may have given NaN.
  HOTLOOP_INLINE void keep(MaskOf<Real> lanes) {
    each([&](int i) { entries[i] = lanes ? entries[i] : Real{}; });
    compiled::unrolled<first_reach>([&](int k) { totals[k] = lanes ? totals[k] : Real{}; });
    reach = lanes ? reach : Real{};
  }

  HOTLOOP_INLINE void add_totals(const auto& is, Real* sums) const {
    sums[cost] += totals[cost];
    sums[size] += totals[size];
    if (is.masked) sums[points] += totals[points];
    if (is.loss != Loss::squares) sums[provisional] += totals[provisional];
  }

  HOTLOOP_INLINE void add_to(const auto& is, Equations<Real, N, Precise>& sums) const {
    add_totals(is, sums.totals);
    // Sums that no registers could hold gain nothing from longer code.
    constexpr int longest = Precise ? 7 : 16;
    compiled::unrolled<N + 1, 1, longest>([&](int i) {
      if constexpr (N < longest) {
        compiled::unrolled<N>([&](int j) {
          if (j <= i) add_product(sums(i, j), entries[i], entries[j]);
        });
      } else {
        for (int j = 0; j < min_of(i + 1, N); ++j) add_product(sums(i, j), entries[i], entries[j]);
      }
      if constexpr (Precise) sums.totals[first_reach + i] += i < N ? magnitude(entries[i]) : reach;
    });
  }
};

}  // namespace hotloop::fit::detail
