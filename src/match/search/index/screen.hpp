// How a CPU rules out keys for l2 by dot products. Only index.cpu.cpp includes it.
//
// A squared difference takes two operations for each channel, and a product one. But the usual
// |q|^2 + |k|^2 - 2 q.k cancels, and so cannot name the winners. It can still show that a key is
// too far to matter, and the few other keys are then scored in the ordinary way, so no result
// changes.
//
// Lengths are measured from the bank's centre c, which keeps the error small for data that is far
// from the origin. With u = q - c and v = k - c,
//
//   |q - k|^2 = |u|^2 + |v|^2 + 2 u.c - 2 u.k
//
// If e is the relative error of a float32 sum, the computed 2 u.k is off by at most 2 e |u| |k|,
// and so by e (|u|^2 + |v|^2 + 2 |u| |c|). The computed distance, and the rounding of u, take at
// most 3 e (|u|^2 + |v|^2) more. The margins below have one further e for the test's own rounding.
#pragma once

#include "core/simd/vec.hpp"
#include "match/search/index/index.hpp"

namespace hotloop::match {
inline namespace HOTLOOP_ISA {

/// One query's side of the test. A NaN on either side lets a pair through.
class Screen {
 public:
  /// With fewer channels, the products are not most of the work.
  static bool suits(const Bank& bank) { return bank.metric == Metric::l2 && bank.width >= 32; }

  /// A key's side, given its |v|^2.
  static float term(const Bank& bank, double energy) {
    return energy < huge ? static_cast<float>(share(bank, energy)) : not_a_number<float>;
  }

  /// Writes u, for a query that Bank::prepare has copied.
  Screen(const Bank& bank, const float* query, float* centred)
      : weight_((1.0 + bank.float32_error()) / 2) {
    double energy = 0, along_centre = 0, centre_energy = 0;
    for (int32_t c = 0; c < bank.width; ++c) {
      const double u = centred[c] = query[c] - bank.centre[c], centre = bank.centre[c];
      energy += u * u;
      along_centre += u * centre;
      centre_energy += centre * centre;
    }
    const double lengths = square_root(energy * centre_energy), underflow = bank.width * 0x1p-120;
    base_ = share(bank, energy) + along_centre - 1.5 * bank.float32_error() * lengths - underflow;
    if (!(energy + lengths < huge)) base_ = not_a_number<double>;
  }

  /// A bit for each key of a vector whose similarity may reach `least`, given their u.k and terms.
  uint32_t passes(simd::Vec<float> products, simd::Vec<float> terms, float least) const {
    return simd::lane_bits(~(products - terms < static_cast<float>(base_ + weight_ * least)));
  }

 private:
  // From here up, a sum in float32 might overflow.
  static constexpr double huge = 0x1p120;

  static double share(const Bank& bank, double energy) {
    return (1 - 5.0 * bank.float32_error()) * energy / 2;
  }

  double weight_;
  double base_;
};

}  // namespace HOTLOOP_ISA
}  // namespace hotloop::match
