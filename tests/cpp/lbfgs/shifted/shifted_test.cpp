#include <cmath>

#include "core/text.hpp"
#include "harness/promises.hpp"
#include "hotloop/lbfgs/shifted.hpp"

namespace hotloop::test {
namespace {

namespace shifted = lbfgs::shifted;

enum class Route : std::uint8_t { step, update_then_direction };
enum Output : std::uint8_t { d_out, rho_out, y_out, s_out, x_prev_out, g_prev_out };

// Buffers that are full of pairs from a convex quadratic, and one more point on it.
struct Buffers {
  Array S, Y, rho, x_prev, g_prev, x, g;

  Buffers(DType dtype, int64_t m, int64_t count, int64_t n)
      : S(normal(dtype, {m, count, n}, 1)),
        Y(curved(S)),
        rho(generate(dtype, {m, count}, [&](int64_t row) { return 1 / dot(S, Y, row); })),
        x_prev(normal(dtype, {count, n}, 2)),
        g_prev(curved(x_prev)),
        x(normal(dtype, {count, n}, 3)),
        g(curved(x)) {}

  static Array curved(const Array& a) {
    return generate(a.dtype, a.shape,
                    [&](int64_t i) { return a[i] * (1 + i % a.shape.back() % 5); });
  }

  static double dot(const Array& a, const Array& b, int64_t row) {
    double sum = 0;
    for (int64_t i = row * a.shape.back(); i < (row + 1) * a.shape.back(); ++i) sum += a[i] * b[i];
    return sum;
  }

  Scenario scenario(Route route, double epsilon, bool stable = false,
                    std::size_t workspace = 0) const {
    return [=, *this](Trial& trial) {
      const MutableView d = trial.output(x.dtype, x.shape);
      const MutableView r = trial.in_place(rho, Strides::any);
      const MutableView y = trial.in_place(Y);
      const MutableView s = trial.in_place(S);
      const MutableView old_x = trial.in_place(x_prev);
      const MutableView old_g = trial.in_place(g_prev);
      const View new_x = trial.input(x);
      const View new_g = trial.input(g);
      trial.run(workspace, [&](const Context& context) {
        if (route == Route::step)
          return shifted::step(d, r, y, s, new_x, new_g, old_x, old_g, epsilon, stable, context);
        shifted::update(r, y, s, new_x, new_g, old_x, old_g, context);
        shifted::direction(d, r, y, s, new_g, epsilon, context);
      });
    };
  }

  // The buffers exactly, and the direction by the textbook recursion over them.
  void expect(const Outputs& out, double added_to_gamma) const {
    const int64_t m = S.shape[0], count = x.shape[0], n = x.shape[1];
    const auto moved = [&](const Array& old, const Array& now, const Array& before) {
      return generate(x.dtype, old.shape, [&](int64_t i) {
        const int64_t past = i + x.size() - old.size();
        return past < 0 ? old[i + x.size()] : now[past] - before[past];
      });
    };
    const Array s = moved(S, x, x_prev);
    const Array y = moved(Y, g, g_prev);
    ASSERT_TRUE(out[s_out] == s && out[y_out] == y && out[x_prev_out] == x && out[g_prev_out] == g);
    const double tolerance = x.dtype == DType::float32 ? 3e-5 : 1e-12;
    for (int64_t b = 0; b < count; ++b) {
      const int64_t newest = (m - 1) * count + b;
      for (int64_t row = b; row < newest; row += count)
        ASSERT_EQ(out[rho_out][row], rho[row + count]);
      ASSERT_NEAR(out[rho_out][newest] * dot(s, y, newest), 1, tolerance);
      std::vector<double> v(n);
      std::vector<double> alpha(m * count);
      const auto along = [&](const Array& rows, int64_t row) {
        double sum = 0;
        for (int64_t i = 0; i < n; ++i) sum += rows[row * n + i] * v[i];
        return sum * out[rho_out][row];
      };
      const auto add = [&](double factor, const Array& rows, int64_t row) {
        for (int64_t i = 0; i < n; ++i) v[i] += factor * rows[row * n + i];
      };
      add(1, g, b);
      for (int64_t row = newest; row >= 0; row -= count) add(-(alpha[row] = along(s, row)), y, row);
      const double gamma = dot(s, y, newest) / dot(y, y, newest) + added_to_gamma;
      for (double& each : v) each *= gamma;
      for (int64_t row = b; row <= newest; row += count) add(alpha[row] - along(y, row), s, row);
      for (int64_t i = 0; i < n; ++i) ASSERT_NEAR(out[d_out][b * n + i], -v[i], tolerance) << b;
    }
  }
};

HOTLOOP_TEST_ON_EACH_DEVICE(Shifted);

TEST_P(Shifted, FollowsTheRecursionAtEverySize) {
  for (const DType dtype : {DType::float32, DType::float64}) {
    for (const Dims& size :
         {Dims{2, 0, 3}, Dims{1, 3, 1}, Dims{6, 37, 7}, Dims{27, 2, 112}, Dims{15, 3, 175},
          Dims{3, 2, 256}, Dims{7, 3, 511}, Dims{60, 9, 64}, Dims{4, 2, 1025}}) {
      SCOPED_TRACE(text(dtype, " ", size));
      const Buffers buffers(dtype, size[0], size[1], size[2]);
      hold_to_promises(device(), buffers.scenario(Route::step, 0.1),
                       [&](const Outputs& out) { buffers.expect(out, 0); });
      buffers.expect(run_once({device()}, buffers.scenario(Route::update_then_direction, 0.1)),
                     0.1);
    }
  }
}

TEST_P(Shifted, ALargeProblemTakesAnyWorkspace) {
  const Buffers buffers(DType::float32, 3, 2, 70'001);
  for (const std::size_t bytes : {0, 16, 1 << 20}) {
    for (const Route route : {Route::step, Route::update_then_direction})
      buffers.expect(run_once({device()}, buffers.scenario(route, 0, false, bytes)), 0);
  }
}

TEST_P(Shifted, AStableStepSurvivesARepeatedPoint) {
  Buffers buffers(DType::float32, 3, 2, 5);
  for (Array* array : {&buffers.S, &buffers.Y, &buffers.rho})
    *array = Array(array->dtype, array->shape);
  buffers.x_prev = buffers.x;
  buffers.g_prev = buffers.g;
  const Outputs out = run_once({device()}, buffers.scenario(Route::step, 0.5, true));
  EXPECT_EQ(out[rho_out], buffers.rho);
  for (int64_t i = 0; i < 10; ++i) EXPECT_EQ(out[d_out][i], -0.5 * buffers.g[i]);
  EXPECT_TRUE(std::isinf(run_once({device()}, buffers.scenario(Route::step, 0.5))[rho_out][5]));
}

TEST_P(Shifted, PushesRho) {
  const Scenario scenario = [](Trial& trial) {
    const MutableView out = trial.output(DType::float64, {2, 1}, Strides::any);
    const MutableView rho =
        trial.in_place(Array({3, 2, 1}, std::vector<double>{1, 2, 3, 4, 5, 6}), Strides::any);
    const View a = trial.input(Array({2, 2}, std::vector<double>{1, 2, 3, 4}));
    const View b = trial.input(Array({2, 2}, std::vector<double>{2, 1, 0, -2}));
    trial.run([&](const Context& context) { shifted::push_rho(out, rho, a, b, context); });
  };
  hold_to_promises(device(), scenario, [](const Outputs& out) {
    EXPECT_EQ(out[0], Array({2, 1}, std::vector<double>{0.25, -0.125}));
    EXPECT_EQ(out[1], Array({3, 2, 1}, std::vector<double>{3, 4, 5, 6, 0.25, -0.125}));
  });
}

TEST_P(Shifted, RefusesBadArguments) {
  Buffers buffers(DType::float32, 3, 4, 5);
  buffers.rho.shape = {3, 4, 1};
  hold_to_refusals(device(), "lbfgs.shifted.step", buffers.scenario(Route::step, 0));
}

}  // namespace
}  // namespace hotloop::test
