// How far a sum of products on tensor cores can be from the exact sum.
//
// A tensor core does not round as float32 does. It adds a group of exact products to the running
// sum in one step: it aligns them all to the largest, truncates each after a fixed number of
// fraction bits, adds them exactly, and truncates the result to float32. Truncation is toward zero,
// so the errors can all have one sign, and the bound must grow in proportion to the number of
// products.
//
// Fasi, Higham, Mikaitis and Pranesh, "Numerical Behavior of NVIDIA Tensor Cores" (2021), study
// this behaviour by experiment, on GPUs up to Ampere.
#pragma once

#include "core/scalar.hpp"

namespace hotloop::match {

struct TensorCores {
  int products;       ///< How many are added in one step.
  int fraction_bits;  ///< How many survive the alignment.

  /// Bounds the error of a sum of `depth` products, as a fraction of the sum of their magnitudes.
  /// In each step the products and the running sum lose up to one unit each to the alignment, and
  /// the result up to one unit in float32's last place.
  constexpr double relative_error(std::int64_t depth) const {
    const double unit = 1.0 / static_cast<double>(std::int64_t{1} << fraction_bits);
    const double of_group = (products + 1) * unit + 0x1p-23;
    return static_cast<double>(depth) / products * of_group;
  }
};

/// The portable kernels run on every GPU, so they assume the coarsest: that of Ampere and Ada.
constexpr TensorCores assumed_tensor_cores(bool hopper) {
  return hopper ? TensorCores{16, 25} : TensorCores{8, 24};
}

/// The same bound for all that the filter adds up for one pair of patches. The 2^-16 allows for the
/// float32 sums that are not on tensor cores, including those of the rescoring.
constexpr float rounding_bound(bool hopper, std::int64_t depth) {
  // NVIDIA does not document this arithmetic, so the bound leaves a margin. With it, the portable
  // bound would hold even if every product were added alone and truncated to float32.
  constexpr double room = 1.5;
  return static_cast<float>(room * assumed_tensor_cores(hopper).relative_error(depth) + 0x1p-16);
}

/// The usual ratio of what rounding to float16 takes from a vector to the vector itself.
inline constexpr float usual_residue = 2.1e-4F;

/// This is added to every error factor, to cover squares that underflow in it or in a term.
inline constexpr float least_error_factor = 0x1p-40F;

/// Let q and k be two vectors, dq and dk what rounding to float16 takes from them, and r the bound
/// above. The computed dot product is off by at most
///
///   |dq| |k| + |q| |dk| + |dq| |dk|  +  r |q| |k|
///   from rounding the values            from adding the products
///
/// By the Cauchy-Schwarz inequality, for any t > 0 that is at most f(q) f(k), where
///
///   f(x)^2 = (1 / t + 1) |dx|^2 + (t + r) |x|^2.
///
/// So one number for each vector, its error factor, bounds every pair, and for a patch its square
/// is a sum over the pixels. The code adds one more |dx|^2 as slack, since the products are of the
/// rounded values, which may be a little larger. The bound is tightest where t is |dx| / |x|.
HOTLOOP_INLINE float squared_error_factor(float energy, float residue, float rounding,
                                          float t = usual_residue) {
  return (1 / t + 2) * residue + (t + rounding) * energy;
}

}  // namespace hotloop::match
