// Complex arithmetic over the whole range of each type.
#include "sparse/number.hpp"

#include <gtest/gtest.h>

namespace hotloop::sparse {
namespace {

template <class Real>
void expect_accurate_at_every_size() {
  using Limits = std::numeric_limits<Real>;
  for (int exponent = Limits::min_exponent; exponent < Limits::max_exponent - 5; ++exponent) {
    const Real unit = std::ldexp(Real{1}, exponent);
    const Complex<Real> value{3 * unit, -4 * unit};
    ASSERT_EQ(modulus(value), 5 * unit) << exponent;
    ASSERT_NEAR(reciprocal(value).re * unit, 0.12, epsilon<Real>) << exponent;
    ASSERT_NEAR(reciprocal(value).im * unit, 0.16, epsilon<Real>) << exponent;
  }
  const Real least = Limits::denorm_min();
  EXPECT_EQ(modulus(Complex<Real>{3 * least, 4 * least}), 5 * least);
  EXPECT_EQ(modulus(Complex<Real>{least, Limits::max()}), Limits::max());
  EXPECT_EQ(modulus(Complex<Real>{}), 0);
  EXPECT_FALSE(is_finite(modulus(reciprocal(Complex<Real>{}))));
  for (const Real bad : {infinity<Real>, not_a_number<Real>}) {
    EXPECT_FALSE(is_finite(modulus(Complex<Real>{1, bad})));
    EXPECT_FALSE(is_finite(modulus(Complex<Real>{bad, 1})));
  }
}

TEST(SparseNumbers, ModulusAndReciprocalNeitherOverflowNorUnderflow) {
  expect_accurate_at_every_size<float>();
  expect_accurate_at_every_size<double>();
}

}  // namespace
}  // namespace hotloop::sparse
