// Converting elements from one type to another.
#pragma once

#include "core/backend.hpp"
#include "rows/table.hpp"

namespace hotloop::rows {

HOTLOOP_INLINE bool is_signed(DType integer) { return integer <= DType::int64; }

/// The type that elements of two floating types meet in.
inline DType working_type(DType a, DType b) {
  return a == DType::float64 || b == DType::float64 ? DType::float64 : DType::float32;
}

template <class Body>
void with_real_type(DType dtype, Body body) {
  with_dtype<Float16, BFloat16, float, double>(dtype, body);
}

/// One floating element as another, with one rounding.
template <class To, class From>
HOTLOOP_INLINE To rounded(From value) {
  if constexpr (sizeof(From) == 8 && sizeof(To) == 2) {
    return narrow<To>(round_to_odd(value));
  } else {
    return narrow<To>(static_cast<decltype(widen(To{}))>(widen(value)));
  }
}

/// What a sum or a product becomes when it is stored in a type.
template <class Real>
HOTLOOP_INLINE Real as_stored(Real value, DType dtype) {
  if (dtype == DType::float16) return widen(rounded<Float16>(value));
  return dtype == DType::bfloat16 ? widen(rounded<BFloat16>(value)) : value;
}

template <class Real>
HOTLOOP_INLINE void store_number(void* at, DType dtype, Real value) {
  switch (dtype) {
    case DType::float32: *static_cast<float*>(at) = static_cast<float>(value); break;
    case DType::float64: *static_cast<double*>(at) = value; break;
    case DType::float16: *static_cast<Float16*>(at) = rounded<Float16>(value); break;
    default: *static_cast<BFloat16*>(at) = rounded<BFloat16>(value);
  }
}

/// A number whose type is a run-time flag.
template <class Real>
HOTLOOP_INLINE Real number_at(const void* at, DType dtype) {
  switch (dtype) {
    case DType::float32: return *static_cast<const float*>(at);
    case DType::float64: return static_cast<Real>(*static_cast<const double*>(at));
    case DType::float16: return widen(*static_cast<const Float16*>(at));
    default: return widen(*static_cast<const BFloat16*>(at));
  }
}

/// Calls `body(A{}, B{})` with the two types, each of which must widen to Real.
template <class Real, class Body>
HOTLOOP_INLINE void with_types_of(DType a, DType b, Body body) {
  with_real_type(a, [&]<class A>(A) {
    with_real_type(b, [&]<class B>(B) {
      if constexpr (std::is_same_v<decltype(widen(A{})), Real> &&
                    std::is_same_v<decltype(widen(B{})), Real>)
        body(A{}, B{});
    });
  });
}

using ConvertRow = void (*)(void* to, const void* from, int64_t dim);

/// The CPU's routine for a pair of types that convert, or null if they are the same.
template <Isa isa>
ConvertRow converter(Cpu<isa> cpu, DType to, DType from);

/// Lets a CPU loop that is written for rows of `Real` read rows of any floating type.
template <class Real>
struct Widener {
  ConvertRow convert;
  int64_t dim;

  /// The row itself, or its values in `scratch`.
  HOTLOOP_INLINE const Real* operator()(const void* row, Real* scratch) const {
    if (convert == nullptr) return static_cast<const Real*>(row);
    convert(scratch, row, dim);
    return scratch;
  }
};

}  // namespace hotloop::rows
