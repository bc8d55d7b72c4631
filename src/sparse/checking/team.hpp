// What the checks are written in terms of, so that they are written once for both back ends.
//
// A team works on a few systems together. A GPU's is a block with one system, or a crew of blocks
// with a few right-hand sides (see gpu/crew.cuh). The CPU's is a thread with one in each vector
// lane, which is why conditions are masks and statuses are held as Reals. Those systems all take
// the same steps, but one that is finished writes no more, so its bits never depend on its
// neighbours. A Team supplies:
//
//   Scalar, Value                an element of the caller's arrays; one of those for each system
//   lanes(), system(lane)        how many systems it has, and their numbers
//   in_lane(value, lane)         one system's part of a Value
//   is_active()                  which of its systems are to be solved
//   value(position)              the caller's value of A there; a Scalar if the lanes share it
//   begin_side(side)             comes before any work on that right-hand side
//   rhs(side, i), x(side, i)     an element of the caller's arrays, for a right-hand side
//   set_x(side, where, value)    makes x(side, i) value(i), for the systems where `where` holds
//   vector(pivot)                an element of the team's vector
//   solve(is_first)              multiplies that by A^-1; a team may factor in its first solve
//   inverse_pivot(pivot)         1 / D there
//   each(count, body)            body(i) for each i, shared among the members; then a barrier
//   each(count, fetch, use)      the same for use(i, fetch(i)), with several fetches in flight
//   walk(begin, end, fetch, use) the same on one member alone, and with no barrier
//   each_slice(body)             each() over the slices of the equations
//   total(slice, value, real)    in a line's first slice, makes both the sums over the line
//   max(sizes), sum(number)      over the members; an each() must come between two of max()
//   any(condition)               whether it holds for any of the team's systems
//   writes_anywhere              whether the vector costs the same to write in any order
#pragma once

#include "sparse/solve.hpp"

namespace hotloop::sparse {

/// Infinity norms. The last two have each row divided by its 1-norm in A.
template <class Real>
struct Sizes {
  Real input;  ///< Of A's row norms and r together: only whether it is finite matters.
  Real x;
  Real rhs;
  Real residual;
};

/// A team with the equations of its job, and what every check does with them.
template <class Team>
class Equations {
 public:
  using T = typename Team::Scalar;
  using R = RealOf<T>;
  using Value = typename Team::Value;
  using Real = RealOf<Value>;
  using Condition = decltype(Real{} < Real{});

  HOTLOOP_INLINE Equations(const Team& team, const Solve& job) : team_(team), job_(job) {}

  HOTLOOP_INLINE static Real every(R value) { return Real{} + value; }
  HOTLOOP_INLINE static Real code(Status status) { return every(static_cast<int>(status)); }

  /// NaN counts as infinite, so that a maximum cannot lose it.
  HOTLOOP_INLINE static void raise(Real& size, Real value) {
    size = max_of(size, min_of(every(infinity<R>), value));
  }

  struct Equation {
    Value rhs;
    Value residual;
    Real norm;  ///< The 1-norm of its coefficients; or of its terms, if `OfTerms`.
  };

  /// Computes each equation's residual, with its right-hand side at `rhs(i)` and the unknowns at
  /// `x(pivot)`, and calls use(i, equation).
  template <bool OfTerms = false, class Rhs, class X, class Use>
  HOTLOOP_INLINE void for_each(Rhs rhs, X x, Use use) const {
    struct Fetched {
      int32_t source;
      Coefficient a;
      Value x;
    };
    team_.each_slice([&](Slice slice) {
      const Value right = slice.line == none ? Value{} : rhs(slice.line);
      Value product{};
      std::conditional_t<OfTerms, Real, RealOf<Coefficient>> norm{};
      team_.walk(
          slice.begin, slice.end,
          [&](int32_t e) {
            const Entry entry = job_.equations().entries[e];
            return Fetched{entry.source, team_.value(position_of(entry.source)), x(entry.other)};
          },
          [&](int32_t, const Fetched& each) {
            const Coefficient a = job_.plan.matrix.completed(each.source, each.a, reader());
            add_product(product, a, each.x);
            if constexpr (OfTerms) {
              norm += modulus(product_of(a, each.x));
            } else {
              norm += modulus(a);
            }
          });
      team_.total(slice, product, norm);
      Equation equation{right, right, norm - Real{}};
      equation.residual -= product;
      if (slice.line != none) use(slice.line, equation);
    });
  }

  /// The status of a matrix that is not of its kind, and otherwise `solved`. It must be factored.
  HOTLOOP_INLINE Real flaw() const {
    const Matrix& matrix = job_.plan.matrix;
    if (matrix.kind == Kind::general) return code(Status::solved);
    Real is_indefinite{};
    if (matrix.kind == Kind::definite) {
      team_.each(matrix.n, [&](int32_t pivot) {
        auto inverse = team_.inverse_pivot(pivot);
        const Real real = real_part(inverse) - Real{};
        is_indefinite = real > 0 && real < infinity<R> ? is_indefinite : every(1);
      });
    }
    Sizes<Real> sizes = asymmetry();
    sizes.x = is_indefinite;
    sizes = team_.max(sizes);
    Real status = sizes.x > 0 ? code(Status::not_definite) : code(Status::solved);
    status = sizes.residual > 0 ? code(Status::not_symmetric) : status;
    return sizes.input < infinity<R> ? status : code(Status::not_finite);
  }

 protected:
  const Team& team_;
  const Solve& job_;

 private:
  using Coefficient = decltype(std::declval<Team>().value(0));

  // Mirror images that differ by rounding pass, in either precision. The answer is still checked
  // against both.
  static constexpr double most_asymmetry = 1e-5;

  HOTLOOP_INLINE auto reader() const {
    return [&team = team_](int32_t position) { return team.value(position); };
  }

  // Sets `input`, and `residual` to how far any equation is past the asymmetry that it may have.
  HOTLOOP_INLINE Sizes<Real> asymmetry() const {
    const Matrix& matrix = job_.plan.matrix;
    const Lines& lines = job_.equations();
    Sizes<Real> sizes{};
    team_.each_slice([&](Slice slice) {
      Coefficient difference{};  // Only its real part is used.
      RealOf<Coefficient> norm{};
      HOTLOOP_ROLLED
      for (int32_t e = slice.begin; e < slice.end; ++e) {
        Coefficient a = matrix.value_of(lines.entries[e].source, reader());
        norm += modulus(a);
        if (const int32_t mirror = lines.mirrors[e]; mirror != none)
          a -= conjugate_if(matrix.conjugates(), matrix.value_of(mirror, reader()));
        real_part(difference) += modulus(a);
      }
      team_.total(slice, difference, norm);
      if (slice.line == none) return;
      raise(sizes.input, norm - Real{});
      raise(sizes.residual, real_part(difference) - R(most_asymmetry) * norm - Real{});
    });
    return sizes;
  }
};

}  // namespace hotloop::sparse
