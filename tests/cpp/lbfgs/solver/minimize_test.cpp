#include "core/text.hpp"
#include "lbfgs/test_problems.hpp"

namespace hotloop::test {
namespace {

using namespace minimising;

HOTLOOP_TEST_ON_EACH_DEVICE(Minimize);

TEST_P(Minimize, FindsTheMinimumAtEverySize) {
  for (const Dims& shape : {Dims{0, 3}, Dims{2, 0}, Dims{3, 1}, Dims{70, 3}, Dims{5, 29},
                            Dims{3, 40}, Dims{2, 1025}, Dims{2, 5003}}) {
    SCOPED_TRACE(text(shape));
    const Problem problem{bowl, normal(DType::float64, shape, 1), {.history = 15}};
    hold_to_promises(device(), problem, [&](const Outputs& out) {
      expect_minimum(problem, out, 1e-5, [](int64_t i) { return i - 2; });
    });
  }
}

TEST_P(Minimize, KeepsALongHistoryOfFewVariables) {
  for (const Dims& shape : {Dims{70, 3}, Dims{5, 29}, Dims{3, 101}}) {
    SCOPED_TRACE(text(shape));
    const Problem problem{bowl, normal(DType::float64, shape, 1), {.history = 100}};
    hold_to_promises(device(), problem, [&](const Outputs& out) {
      expect_minimum(problem, out, 1e-5, [](int64_t i) { return i - 2; });
    });
  }
}

TEST_P(Minimize, SharesOutOneLargeProblem) {
  for (const int history : {5, 33}) {
    const Problem problem{bowl, normal(DType::float64, {1, 100'003}, 1), {.history = history}};
    expect_minimum(problem, run_once({device()}, problem), 1e-5, [](int64_t i) { return i - 2; });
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
  const double tight = iterations_for({.gtol = 1e-12, .ftol = 0, .verify = false});
  EXPECT_LT(iterations_for({.gtol = 1e-2, .ftol = 0, .verify = false}), tight);
  EXPECT_LT(iterations_for({.gtol = 0, .ftol = 1e-4, .verify = false}), tight);
  EXPECT_LT(iterations_for({.gtol = 0, .ftol = 0, .xtol = 1e-3, .verify = false}), tight);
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
