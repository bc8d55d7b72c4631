// The block diagonal D of the frontal engine's factors.
#pragma once

#include "sparse/number.hpp"

namespace hotloop::sparse {

/// One column of D, and of its inverse: the entry on the diagonal, and the one in the row of its
/// partner if it is half of a 2 x 2 pivot.
template <class T>
struct Pivot {
  T own = {};
  T cross = {};
  T inverse_own = {};
  T inverse_cross = {};
  /// The inverse of a 1 x 1 pivot that stands for this one. A pair's two have the block's
  /// determinant, and if it is Hermitian the signs of its eigenvalues.
  T equivalent = {};
};

/// Of a Hermitian matrix, only the real part of an entry on the diagonal counts.
template <class T>
HOTLOOP_INLINE T on_diagonal(T value, bool is_hermitian) {
  return is_hermitian ? from_real<T>(real_part(value)) : value;
}

template <class T>
HOTLOOP_INLINE Pivot<T> single_pivot(T value, bool is_hermitian) {
  const T own = on_diagonal(value, is_hermitian);
  const T inverse = reciprocal(own);
  return {.own = own, .inverse_own = inverse, .equivalent = inverse};
}

/// For the block that has `a` and `c` on its diagonal, and `b` below it. It is first divided by its
/// largest entry, so that its determinant cannot overflow.
template <class T>
HOTLOOP_INLINE void invert_pair(T a, T b, T c, bool is_hermitian, Pivot<T>* pair) {
  a = on_diagonal(a, is_hermitian);
  c = on_diagonal(c, is_hermitian);
  const RealOf<T> scale = 1 / max_of(modulus(b), max_of(modulus(a), modulus(c)));
  const T above = conjugate_if(is_hermitian, b);
  T determinant = scaled(a, scale) * scaled(c, scale);
  subtract_product(determinant, scaled(b, scale), scaled(above, scale));
  const T factor = scaled(reciprocal(determinant), scale);
  const auto inverted = [&](T cofactor) { return scaled(cofactor, scale) * factor; };
  // If the eigenvalues have one sign, it is that of `a`. Otherwise either may come first.
  const RealOf<T> sign = real_part(a) < 0 ? -1 : 1;
  pair[0] = {a, b, inverted(c), inverted(-b), from_real<T>(sign * scale)};
  pair[1] = {c, above, inverted(a), inverted(-above), scaled(factor, sign)};
}

}  // namespace hotloop::sparse
