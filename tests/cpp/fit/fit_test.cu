// Curve fits with the model compiled in. Without CUDA, this is compiled as C++.
#include <cmath>

#include "core/text.hpp"
#include "harness/promises.hpp"
#include "hotloop/fit.hpp"

namespace hotloop::test {
namespace {

enum : std::uint8_t { params, errors, at_bound, covariance, cost, status, iterations };

// A sum of N cosines, whose amplitudes are the parameters' cubes.
template <int N>
struct Waves {
  template <class T, class Number>
  HOTLOOP_INLINE Number operator()(const T* x, const Number* p) const {
    Number sum = 0;
    for (int k = 0; k < N; ++k) sum += p[k] * p[k] * p[k] * cos(k * x[0]);
    return sum;
  }
};

double true_parameter(int64_t fit, int64_t k) {
  return 1 + 0.1 * static_cast<double>((fit + k) % 5);
}

// At these points the cosines are orthogonal, so the covariance is known in closed form.
template <class T, int N>
struct Series {
  int64_t count;
  int64_t points;
  double unit = 1;  // Of the parameters.
  std::optional<Array> upper = {};
  Array x =
      generate(dtype_of<T>(), {points}, [this](int64_t i) { return M_PI * (i + 0.5) / points; });
  Array y = generate(dtype_of<T>(), {count, points}, [this](int64_t i) {
    double p[N];
    for (int k = 0; k < N; ++k) p[k] = unit * true_parameter(i / points, k);
    const double place = x[i % points];
    return Waves<N>{}(&place, p);
  });

  void operator()(Trial& trial) const {
    constexpr DType dtype = dtype_of<T>();
    const std::array xs{trial.input(x, Strides::any)};
    const View ys = trial.input(y, Strides::any);
    const View p0 =
        trial.input(generate(dtype, {N}, [this](int64_t) { return unit; }), Strides::any);
    fit::Options options{.absolute_sigma = true};
    if (upper) options.upper = trial.input(*upper, Strides::any);
    const auto out = [&](DType own, const Dims& shape) {
      return trial.output(own, shape, Strides::any);
    };
    const fit::Result result{
        out(dtype, {count, N}),    out(dtype, {count, N}), out(DType::boolean, {count, N}),
        out(dtype, {count, N, N}), out(dtype, {count}),    out(DType::int32, {count}),
        out(DType::int32, {count})};
    trial.run(fit::curve_fit_workspace(xs, ys, p0, result, options), [&](const Context& context) {
      fit::curve_fit<T, N>(Waves<N>{}, xs, ys, p0, result, options, context);
    });
  }

  void expect_truth(Device device) const {
    SCOPED_TRACE(text(count, " fits of ", points, " points in units of ", unit));
    hold_to_promises(device, *this, [this](const Outputs& out) {
      for (int64_t i = 0; i < count * N; ++i) {
        ASSERT_EQ(out[status][i / N], static_cast<int>(fit::Status::converged)) << i;
        const double p = std::min(unit * true_parameter(i / N, i % N), upper ? (*upper)[0] : 1e99);
        const double error = std::sqrt((i % N == 0 ? 1.0 : 2.0) / points) / (3 * p * p);
        const double tolerance = upper ? 1e-3 : 1e3 * epsilon<T>;
        ASSERT_NEAR(out[params][i] / p, 1, tolerance) << i;
        ASSERT_NEAR(out[errors][i] / error, 1, 4 * tolerance) << i;
        ASSERT_EQ(out[at_bound].as<std::uint8_t>()[i], upper && p == (*upper)[0]) << i;
        if (unit == 1) {
          ASSERT_NEAR(out[covariance][i * N + i % N] / (error * error), 1, 8 * tolerance);
        }
      }
    });
  }
};

using Few = Series<float, 3>;
using Many = Series<double, 9>;

HOTLOOP_TEST_ON_EACH_DEVICE(CurveFit);

// On a GPU these are a lane, some lanes, a warp and a crew, and on the CPU short and long fits.
TEST_P(CurveFit, FindsParametersAndErrorsAtAnyLength) {
  for (const auto& [count, points] :
       {std::pair{0, 9}, {150, 11}, {19, 131}, {3, 1501}, {2, 17001}}) {
    Few{count, points}.expect_truth(device());
    Many{count, points}.expect_truth(device());
  }
}

TEST_P(CurveFit, FinishesInThePrecisePassWhatWouldUnderflow) {
  for (const auto& [count, points] : {std::pair{70, 11}, {2, 9001}}) {
    Few{count, points, 1e-10}.expect_truth(device());
    Many{count, points, 1e-80}.expect_truth(device());
  }
}

TEST_P(CurveFit, StopsAtABound) {
  Few{40, 12, 1, Array({}, std::vector<float>{1.25})}.expect_truth(device());
  Many{40, 12, 1, Array({}, std::vector<double>{1.25})}.expect_truth(device());
}

TEST_P(CurveFit, KeepsANaNToItsOwnFit) {
  const Few clean{50, 11};
  Few spoilt = clean;
  spoilt.y.set(4 * 11, not_a_number<double>);
  const Outputs out = hold_to_isolation(device(), clean, spoilt, 4);
  EXPECT_EQ(out[status][4], static_cast<int>(fit::Status::not_finite));
  EXPECT_TRUE(std::isnan(out[params][4 * 3]));
}

// The predictors and the data may have any real type, so only the later arguments have a wrong one.
TEST_P(CurveFit, RefusesBadArguments) {
  for (const Mistake mistake :
       {Mistake::device, Mistake::dtype, Mistake::shape, Mistake::overlap}) {
    for (std::size_t argument = mistake == Mistake::overlap ? 3 : 2; argument < 10; ++argument) {
      Trial trial({.device = device(), .mistake = mistake, .mistaken_argument = argument});
      EXPECT_THAT([&] { (Few{4, 11})(trial); }, throws<Error>("fit.curve_fit")) << argument;
      trial.require_untouched();
    }
  }
}

}  // namespace
}  // namespace hotloop::test
