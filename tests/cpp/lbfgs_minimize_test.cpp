#include <cmath>

#include "core/text.hpp"
#include "harness/promises.hpp"
#include "hotloop/lbfgs.hpp"

namespace hotloop::test {
namespace {

using lbfgs::Status;
using Vector = std::vector<double>;

// One problem's value, with its gradient written to g.
using Objective = std::function<double(int64_t problem, const Vector& x, Vector& g)>;

double rosenbrock(int64_t, const Vector& x, Vector& g) {
  double f = 0;
  for (std::size_t i = 0; i < x.size(); i += 2) {
    const double valley = x[i + 1] - x[i] * x[i];
    f += 100 * valley * valley + (1 - x[i]) * (1 - x[i]);
    g[i] = -400 * valley * x[i] - 2 * (1 - x[i]);
    g[i + 1] = 200 * valley;
  }
  return f;
}

// Lowest at x[i] = i - 2.
double bowl(int64_t, const Vector& x, Vector& g) {
  double f = 0;
  for (std::size_t i = 0; i < x.size(); ++i) {
    const double offset = x[i] + 2 - static_cast<double>(i);
    g[i] = static_cast<double>(1 + i % 7) * offset;
    f += g[i] * offset / 2;
  }
  return f;
}

struct Problem {
  Objective objective;
  Array x0;
  lbfgs::Options options = {};
  std::optional<Array> lower = {};
  std::optional<Array> upper = {};

  // Evaluates on the host, and holds the solver to its bounds.
  std::pair<Array, Array> evaluate(const Array& points) const {
    const int64_t n = x0.shape[1];
    Array f(x0.dtype, {x0.shape[0]});
    Array g(x0.dtype, x0.shape);
    for (int64_t b = 0; b < x0.shape[0]; ++b) {
      Vector x(n);
      Vector gradient(n);
      for (int64_t i = 0; i < n; ++i) {
        x[i] = points[b * n + i];
        EXPECT_FALSE(lower && x[i] < (*lower)[(b * n + i) % lower->size()]);
        EXPECT_FALSE(upper && x[i] > (*upper)[(b * n + i) % upper->size()]);
      }
      f.set(b, objective(b, x, gradient));
      for (int64_t i = 0; i < n; ++i) g.set(b * n + i, gradient[i]);
    }
    return {f, g};
  }

  void operator()(Trial& trial) const {
    const Dims batch{x0.shape[0]};
    const View start = trial.input(x0, Strides::any);
    lbfgs::Options bounded = options;
    if (lower) bounded.lower = trial.input(*lower, Strides::any);
    if (upper) bounded.upper = trial.input(*upper, Strides::any);
    const auto each = [&](DType dtype) { return trial.output(dtype, batch, Strides::any); };
    const lbfgs::Result result{trial.output(x0.dtype, x0.shape),
                               each(x0.dtype),
                               each(x0.dtype),
                               each(DType::int32),
                               each(DType::int32),
                               each(DType::int32)};
    const Buffer f_memory(trial.device(), batch[0] * sizeof(double));
    const Buffer g_memory(trial.device(), x0.size() * sizeof(double));
    const auto function = [&](const View& x) {
      Array points(x0.dtype, x0.shape);
      copy(x, points.view(), trial.stream());
      const auto [f, g] = evaluate(points);
      copy(f.view(), f_memory.view(x0.dtype, batch), trial.stream());
      copy(g.view(), g_memory.view(x0.dtype, x0.shape), trial.stream());
      return lbfgs::Evaluation{f_memory.view(x0.dtype, batch), g_memory.view(x0.dtype, x0.shape)};
    };
    trial.run_waiting(lbfgs::minimize_workspace(start, result, bounded),
                      [&](const Context& context) {
                        lbfgs::minimize(function, start, result, bounded, context);
                      });
  }
};

enum Output : std::uint8_t { x, fun, grad_norm, status, iterations, evaluations };

Status status_of(const Outputs& out, int64_t problem = 0) {
  return out[status].as<Status>()[problem];
}

Array doubles(const Dims& shape, const Vector& values) { return {shape, values}; }

template <class Expected>
void expect_minimum(const Problem& problem, const Outputs& out, double tolerance,
                    Expected expected) {
  const int64_t n = problem.x0.shape[1];
  for (int64_t b = 0; b < problem.x0.shape[0]; ++b) {
    ASSERT_EQ(status_of(out, b), Status::converged) << b;
    for (int64_t i = 0; i < n; ++i) ASSERT_NEAR(out[x][b * n + i], expected(i), tolerance) << b;
  }
  EXPECT_EQ(out[fun], problem.evaluate(out[x]).first);
}

HOTLOOP_TEST_ON_EACH_DEVICE(Minimize);

TEST_P(Minimize, FindsTheMinimumAtEverySize) {
  for (const Dims& shape :
       {Dims{0, 3}, Dims{2, 0}, Dims{3, 1}, Dims{70, 3}, Dims{3, 40}, Dims{2, 1025}}) {
    SCOPED_TRACE(text(shape));
    const Problem problem{bowl, normal(DType::float64, shape, 1), {.history = 15}};
    hold_to_promises(device(), problem, [&](const Outputs& out) {
      expect_minimum(problem, out, 1e-5, [](int64_t i) { return i - 2; });
    });
  }
}

TEST_P(Minimize, FollowsRosenbrocksValleyInBothPrecisions) {
  for (const DType dtype : {DType::float32, DType::float64}) {
    for (const int64_t n : {2, 8, 64}) {
      const Problem problem{rosenbrock, normal(dtype, {60, n}, 1)};
      expect_minimum(problem, run_once({device()}, problem), 1e-3, [](int64_t) { return 1; });
    }
  }
  // SciPy's L-BFGS-B takes about 45 evaluations from the classic start.
  EXPECT_LE(run_once({device()}, Problem{rosenbrock, doubles({1, 2}, {-1.2, 1})})[evaluations][0],
            58);
}

TEST_P(Minimize, StopsAtOnceAtAMinimum) {
  const Outputs out = run_once({device()}, Problem{rosenbrock, doubles({1, 2}, {1, 1})});
  EXPECT_EQ(status_of(out), Status::converged);
  EXPECT_EQ(out[iterations][0], 0);
  EXPECT_EQ(out[evaluations][0], 1);
}

TEST_P(Minimize, KeepsToItsBounds) {
  constexpr double open = infinity<double>;
  const Problem boxed{bowl,
                      normal(DType::float64, {9, 5}, 1, 10),
                      {},
                      doubles({5}, {-1, -open, 0.5, -3, -open}),
                      doubles({1, 5}, {open, open, 0.5, 0.25, 7})};
  hold_to_promises(device(), boxed, [&](const Outputs& out) {
    expect_minimum(boxed, out, 1e-5, [](int64_t i) { return Vector{-1, -1, 0.5, 0.25, 2}[i]; });
    EXPECT_LE(out[grad_norm][0], 1e-5);
  });
  const Problem capped{rosenbrock, normal(DType::float64, {100, 8}, 2), {}, {}, doubles({}, {0.5})};
  expect_minimum(capped, run_once({device()}, capped), 1e-4,
                 [](int64_t i) { return i % 2 == 0 ? 0.5 : 0.25; });
}

TEST_P(Minimize, BacksOffFromAPoleAtABound) {
  const Objective barrier = [](int64_t, const Vector& x, Vector& g) {
    g[0] = 1 - 1 / x[0];
    return x[0] - std::log(x[0]);
  };
  const Array starts = doubles({3, 1}, {5, 10, 1e-3});
  for (const Problem& problem : {Problem{barrier, starts, {}, doubles({}, {0}), doubles({}, {10})},
                                 Problem{barrier, starts}}) {
    expect_minimum(problem, run_once({device()}, problem), 1e-4, [](int64_t) { return 1; });
  }
}

TEST_P(Minimize, KeepsANaNToItsOwnProblem) {
  const Array starts = normal(DType::float32, {9, 4}, 1);
  const Objective spoilt = [](int64_t problem, const Vector& x, Vector& g) {
    return rosenbrock(problem, x, g) + (problem == 4 ? not_a_number<double> : 0);
  };
  const Outputs out =
      hold_to_isolation(device(), Problem{rosenbrock, starts}, Problem{spoilt, starts}, 4);
  EXPECT_EQ(status_of(out, 4), Status::not_finite);
  EXPECT_EQ(out[x].item(4), starts.item(4));
}

TEST_P(Minimize, NeverCallsAFailureConverged) {
  const auto status_for = [](const Objective& objective) {
    return status_of(
        run_once({device()}, Problem{objective, doubles({1, 1}, {3}), {.max_iter = 20}}));
  };
  EXPECT_EQ(
      status_for([](int64_t, const Vector& x, Vector& g) { return g[0] = -2 * x[0], x[0] * x[0]; }),
      Status::stalled);
  EXPECT_EQ(status_for([](int64_t, const Vector& x, Vector& g) { return g[0] = 1, x[0]; }),
            Status::max_iter);
  EXPECT_EQ(status_for(
                [](int64_t, const Vector&, Vector& g) { return g[0] = not_a_number<double>, 0.0; }),
            Status::not_finite);
  // Downhill all the way to a cliff.
  EXPECT_EQ(status_for([](int64_t, const Vector& x, Vector& g) {
              return g[0] = 1, x[0] < 0.3 ? not_a_number<double> : x[0];
            }),
            Status::stalled);
}

TEST_P(Minimize, ReturnsTheBestPointWhenIterationsRunOut) {
  for (const int max_iter : {0, 5}) {
    double lowest = infinity<double>;
    const Objective watched = [&](int64_t problem, const Vector& x, Vector& g) {
      const double f = rosenbrock(problem, x, g);
      lowest = std::min(lowest, f);
      return f;
    };
    const Problem problem{watched, doubles({1, 2}, {-1.2, 1}), {.max_iter = max_iter}};
    const Outputs out = run_once({device()}, problem);
    EXPECT_EQ(status_of(out), Status::max_iter);
    EXPECT_EQ(out[iterations][0], max_iter);
    EXPECT_EQ(out[fun][0], lowest);
    const auto [f, g] = problem.evaluate(out[x]);
    EXPECT_EQ(out[fun], f);
    EXPECT_EQ(out[grad_norm][0], std::max(std::abs(g[0]), std::abs(g[1])));
  }
}

TEST_P(Minimize, StopsSoonerOnEachLooserTolerance) {
  const Objective raised = [](int64_t problem, const Vector& x, Vector& g) {
    return 1 + rosenbrock(problem, x, g);
  };
  const auto iterations_for = [&](const lbfgs::Options& options) {
    const Outputs out = run_once({device()}, Problem{raised, doubles({1, 2}, {-1.2, 1}), options});
    EXPECT_EQ(status_of(out), Status::converged);
    return out[iterations][0];
  };
  const double tight = iterations_for({.gtol = 1e-12, .ftol = 0});
  EXPECT_LT(iterations_for({.gtol = 1e-2, .ftol = 0}), tight);
  EXPECT_LT(iterations_for({.gtol = 0, .ftol = 1e-4}), tight);
  EXPECT_LT(iterations_for({.gtol = 0, .ftol = 0, .xtol = 1e-3}), tight);
}

TEST_P(Minimize, RefusesBadArguments) {
  const Array starts = normal(DType::float64, {4, 3}, 1);
  hold_to_refusals(device(), "lbfgs.minimize",
                   Problem{bowl, starts, {}, doubles({4, 3}, Vector(12, -9))});
  for (const double lower : {2.0, not_a_number<double>}) {
    Trial trial({device()});
    const Problem crossed{
        bowl, starts, {}, doubles({4, 1}, {0, 0, lower, lower}), doubles({}, {1})};
    EXPECT_THAT([&] { crossed(trial); }, throws<ValueError>("the bounds of problem 2"));
    trial.require_untouched();
  }
  EXPECT_THAT([&] { run_once({device()}, Problem{bowl, starts, {.gtol = -1}}); },
              throws<ValueError>("gtol must be 0 or more"));
}

}  // namespace
}  // namespace hotloop::test
