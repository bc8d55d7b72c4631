// Real and complex arithmetic in one vocabulary. The real part may be a scalar or a vector, which
// std::complex does not allow; the layout of a scalar one is the same.
#pragma once

#include <cmath>

#include "core/scalar.hpp"

#ifdef HOTLOOP_ISA
#include "core/simd/vec.hpp"
#endif

namespace hotloop::sparse {

/// a * b + c, where `a` may be a scalar among vectors. A compiler that is left to fuse products
/// with their sums does not choose alike for scalars and for vectors, and a system's bits must not
/// depend on which of those it is solved in, nor on which of a GPU's kernels solves it. So the
/// kernels write every such pair with this.
template <class A, class Real>
HOTLOOP_INLINE Real fused(A a, Real b, Real c) {
#ifdef HOTLOOP_ISA
  return simd::fused(a - Real{}, b, c);
#elif defined(__CUDA_ARCH__)
  return fma(a, b, c);
#else
  return a * b + c;
#endif
}

template <class Real>
struct Complex {
  Real re;
  Real im;

  HOTLOOP_INLINE Complex operator*(const Complex& b) const {
    return {fused(re, b.re, -(im * b.im)), fused(re, b.im, im * b.re)};
  }
  HOTLOOP_INLINE Complex operator-() const { return {-re, -im}; }
  HOTLOOP_INLINE void operator+=(const Complex& b) { *this = {re + b.re, im + b.im}; }
  HOTLOOP_INLINE void operator-=(const Complex& b) { *this = {re - b.re, im - b.im}; }
};

template <class T>
struct Parts {
  using Real = T;
};

template <class T>
struct Parts<Complex<T>> {
  using Real = T;
};

template <class T>
using RealOf = typename Parts<T>::Real;

template <class T>
inline constexpr bool is_complex = !std::is_same_v<T, RealOf<T>>;

template <class T>
HOTLOOP_INLINE RealOf<T>& real_part(T& value) {
  if constexpr (is_complex<T>) {
    return value.re;
  } else {
    return value;
  }
}

template <class T>
HOTLOOP_INLINE T from_real(RealOf<T> real) {
  T value{};
  real_part(value) = real;
  return value;
}

template <class T>
HOTLOOP_INLINE T scaled(T value, RealOf<T> factor) {
  if constexpr (is_complex<T>) {
    return {value.re * factor, value.im * factor};
  } else {
    return value * factor;
  }
}

/// sum += a * b. Here `a` may be a scalar where the others are vectors.
template <class A, class B>
HOTLOOP_INLINE void add_product(B& sum, A a, B b) {
  if constexpr (is_complex<B>) {
    sum = {fused(-a.im, b.im, fused(a.re, b.re, sum.re)),
           fused(a.im, b.re, fused(a.re, b.im, sum.im))};
  } else {
    sum = fused(a, b, sum);
  }
}

template <class A, class B>
HOTLOOP_INLINE void subtract_product(B& sum, A a, B b) {
  add_product(sum, -a, b);
}

/// a * b, as a sum that starts from zero. Unlike a bare product, it cannot be fused with a later
/// sum.
template <class A, class B>
HOTLOOP_INLINE B product_of(A a, B b) {
  B product{};
  add_product(product, a, b);
  return product;
}

/// `condition ? a : b`, lane by lane.
template <class Condition, class T>
HOTLOOP_INLINE T choose(Condition condition, T a, T b) {
  if constexpr (is_complex<T>) {
    return {condition ? a.re : b.re, condition ? a.im : b.im};
  } else {
    return condition ? a : b;
  }
}

template <class T>
HOTLOOP_INLINE T conjugate_if(bool wanted, T value) {
  if constexpr (is_complex<T>) value.im = wanted ? -value.im : value.im;
  return value;
}

template <class Real>
HOTLOOP_INLINE auto first_lane(Real value) {
  if constexpr (std::is_arithmetic_v<Real>) {
    return value;
  } else {
    return value[0];
  }
}

/// A real value's magnitude, with no comparison. That would become a branch, on signs that are
/// random.
template <class Real>
HOTLOOP_INLINE Real unsigned_part(Real value) {
  if constexpr (std::is_floating_point_v<Real>) {
    return std::abs(value);
  } else {
    return magnitude(value);
  }
}

#ifdef HOTLOOP_ISA
template <class Condition>
HOTLOOP_INLINE bool any_lane(Condition condition) {
  if constexpr (std::is_same_v<Condition, bool>) {
    return condition;
  } else {
    return simd::any(condition);
  }
}
#endif

/// A complex number times a power of two that keeps its square within the range of its type. That
/// is 1 unless the number is near an end of the range.
template <class Real>
struct Rescaled {
  HOTLOOP_INLINE explicit Rescaled(Complex<Real> given) {
    using Scalar = decltype(first_lane(Real{}));
    constexpr bool is_single = sizeof(Scalar) == sizeof(float);
    constexpr Scalar far = is_single ? 0x1p50 : 0x1p480;
    constexpr Scalar step = is_single ? 0x1p90 : 0x1p600;
    const Real size = unsigned_part(given.re) + unsigned_part(given.im);
#ifdef HOTLOOP_ISA
    // Nearly every number is in range, and on a CPU one branch is much cheaper than the choices.
    if (!any_lane(size > far || (size < 1 / far && size > 0))) [[likely]] {
      factor = inverse_factor = 1 - Real{};
      value = given;
      square = fused(value.re, value.re, value.im * value.im);
      return;
    }
#endif
    factor = size > far ? 1 / step - Real{} : size < 1 / far ? step - Real{} : 1 - Real{};
    inverse_factor = size > far ? step - Real{} : size < 1 / far ? 1 / step - Real{} : 1 - Real{};
    value = scaled(given, factor);
    square = fused(value.re, value.re, value.im * value.im);
  }

  Real factor;
  Real inverse_factor;
  Complex<Real> value;
  Real square;  ///< Of that value's modulus.
};

template <class T>
HOTLOOP_INLINE T reciprocal(T value) {
  if constexpr (is_complex<T>) {
    const Rescaled near(value);
    const T inverse = scaled(conjugate_if(true, near.value), 1 / near.square);
    return {product_of(inverse.re, near.factor), product_of(inverse.im, near.factor)};
  } else {
    return 1 / value;
  }
}

/// |value|; NaN or infinity if either part is.
template <class T>
HOTLOOP_INLINE RealOf<T> modulus(T value) {
  if constexpr (is_complex<T>) {
    const Rescaled near(value);
    RealOf<T> root = near.square;
    if constexpr (std::is_arithmetic_v<RealOf<T>>) {
      root = square_root(root);
    } else {
      for (unsigned lane = 0; lane < sizeof root / sizeof root[0]; ++lane)
        root[lane] = square_root(root[lane]);
    }
    return product_of(root, near.inverse_factor);
  } else {
    return unsigned_part(value);
  }
}

/// Calls `body(T{})` with the scalar type that `dtype` names.
template <class Body>
void with_number(DType dtype, Body body) {
  if (dtype == DType::complex128) return body(Complex<double>{});
  if (dtype == DType::complex64) return body(Complex<float>{});
  with_dtype<double, float>(dtype, body);
}

}  // namespace hotloop::sparse
