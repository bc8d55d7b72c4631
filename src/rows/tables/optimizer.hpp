// The optimisers' formulas and stochastic rounding, for one element, on either device.
#pragma once

#include "hotloop/rows/tables.hpp"
#include "rows/table.hpp"

namespace hotloop::rows {

struct Rule {
  Optimizer optimizer;
  double eps;
  double beta1;
  double beta2;

  /// The numbers in a row's state.
  HOTLOOP_INLINE int64_t state_width(int64_t dim) const {
    if (optimizer == Optimizer::adagrad || optimizer == Optimizer::adam)
      return optimizer == Optimizer::adam ? 2 * dim : dim;
    return optimizer == Optimizer::sgd ? 0 : 1;
  }
};

template <class Real>
struct alignas(16) Formulas {
  Real rate;  ///< The learning rate, with Adam's corrections of its bias.
  Real unscale;
  Real eps;
  Real forget1;
  Real forget2;
  Real squared;  ///< 0 for SGD, which can use a gradient whose square overflows.

  HOTLOOP_INLINE Formulas(const Rule& rule, double rate, double grad_scale)
      : rate(rate),
        unscale(1 / grad_scale),
        eps(rule.eps),
        forget1(1 - rule.beta1),
        forget2(1 - rule.beta2),
        squared(rule.optimizer != Optimizer::sgd) {}

  /// A row is updated only if the sum of these is finite. Scalars or vectors.
  template <class Values>
  HOTLOOP_INLINE Values size_of(Values gradient) const {
    return gradient * squared * gradient;
  }

  // Each returns what to take from the weight.
  HOTLOOP_INLINE Real adagrad(Real gradient, Real& squares) const {
    squares += gradient * gradient;
    return rate * gradient / (square_root(squares) + eps);
  }

  HOTLOOP_INLINE Real adam(Real gradient, Real& mean, Real& squares) const {
    mean += (gradient - mean) * forget1;
    squares += (gradient * gradient - squares) * forget2;
    return rate * mean / (square_root(squares) + eps);
  }

  /// Row-wise Adagrad is then SGD at the rate that this returns.
  HOTLOOP_INLINE Real rowwise_rate(Real size, int64_t dim, Real& squares) const {
    squares += size / static_cast<Real>(dim);
    return rate / (square_root(squares) + eps);
  }
};

/// What a step's options come to. Some are read on the device, so a pass there works it out.
struct Pace {
  Formulas<float> in_float;
  Formulas<double> in_double;
  uint64_t seed;  ///< For this step's rounding.
  uint32_t is_stopped;

  template <class Real>
  HOTLOOP_INLINE const Formulas<Real>& formulas() const {
    if constexpr (sizeof(Real) == 4) {
      return in_float;
    } else {
      return in_double;
    }
  }
};

HOTLOOP_INLINE uint32_t row_seed(uint64_t seed, int64_t table, int64_t row) {
  return static_cast<uint32_t>(scramble(scramble(seed + table) + row));
}

/// 32 random bits for an element, by the finaliser of MurmurHash3.
HOTLOOP_INLINE uint32_t noise_at(uint32_t row_seed, uint32_t column) {
  uint32_t bits = row_seed + column * 0x9E3779B9U;
  bits = (bits ^ bits >> 16) * 0x85EBCA6BU;
  bits = (bits ^ bits >> 13) * 0xC2B2AE35U;
  return bits ^ bits >> 16;
}

/// One of the two values of a 16-bit type that lie around a float, the nearer the likelier, so that
/// on average it is that float. It adds noise to the bits that the type lacks, and then clears
/// them. A finite value stays finite.
HOTLOOP_INLINE float round_stochastically(float value, bool to_float16, uint32_t noise) {
  const uint32_t lacking = to_float16 ? 0x1FFF : 0xFFFF;
  const uint32_t most = to_float16 ? 0x477FFFFF : 0x7F7FFFFF;
  const uint32_t sign = bits_as<uint32_t>(value) & 0x80000000U;
  const auto size = bits_as<float>(bits_as<uint32_t>(value) ^ sign);
  // float16's subnormals are spaced as its least normal numbers are, so they go among those.
  const float lift = (to_float16 & (size < 0x1p-14F)) ? 0x1p-14F : 0;
  const uint32_t bits = min_of(bits_as<uint32_t>(size + lift) + (noise & lacking), most) & ~lacking;
  const auto rounded = bits_as<float>(bits_as<uint32_t>(bits_as<float>(bits) - lift) | sign);
  return size <= largest<float> ? rounded : value;
}

}  // namespace hotloop::rows
