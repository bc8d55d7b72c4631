// The options that change the search, and Solver's own calls.
#include "core/text.hpp"
#include "lbfgs/test_problems.hpp"

namespace hotloop::test {
namespace {

using namespace minimising;

HOTLOOP_TEST_ON_EACH_DEVICE(Solver);

TEST_P(Solver, EveryLineSearchKeepsThePromisesAndTheBounds) {
  for (const LineSearch search : {LineSearch::parallel, LineSearch::none}) {
    for (const int64_t n : {3, 40}) {
      SCOPED_TRACE(text(static_cast<int>(search), " ", n));
      const Problem problem{
          bowl, normal(DType::float64, {5, n}, 1), {.line_search = search}, doubles({}, {-1})};
      hold_to_promises(device(), problem, [&](const Outputs& out) {
        expect_minimum(problem, out, 1e-5, [](int64_t i) { return max_of<int64_t>(i - 2, -1); });
      });
    }
  }
}

TEST_P(Solver, TheParallelSearchFollowsAValley) {
  for (const Vector& lengths : {Vector{}, Vector{1}, Vector{1, 0.01, 0.3}}) {
    for (const DType dtype : {DType::float32, DType::float64}) {
      const Problem problem{rosenbrock,
                            normal(dtype, {40, 4}, 1),
                            {.line_search = LineSearch::parallel, .step_lengths = lengths}};
      const Outputs out = run_once({device()}, problem);
      expect_minimum(problem, out, 1e-3, [](int64_t) { return 1; });
      EXPECT_EQ(std::fmod(out[evaluations][0], lengths.empty() ? 5 : lengths.size()), 0);
    }
  }
}

TEST_P(Solver, NoSearchTakesTheStepItIsGiven) {
  // The bowl is (x + 2)^2 / 2, so from 6 the gradient is 8, and then the step is Newton's.
  const auto after = [](int steps, double step, std::optional<double> cap = {}) {
    const lbfgs::Options options{
        .max_iter = steps, .line_search = LineSearch::none, .step = step, .max_step = cap};
    return run_once({device()}, Problem{bowl, doubles({1, 1}, {6}), options})[x][0];
  };
  EXPECT_EQ(after(1, 0.25), 4);
  EXPECT_EQ(after(2, 0.25), 2.5);
  EXPECT_EQ(after(3, 0.25, 0.5), 4.5);
  EXPECT_EQ(after(1, 3), -18);  // The last point, though the first was lower.
}

TEST_P(Solver, NoSearchBacksOffFromNaNAndIsNotFooledByATinyStep) {
  const Objective cliff = [](int64_t, const Vector& x, Vector& g) {
    return g[0] = 1, x[0] < 0 ? not_a_number<double> : x[0];
  };
  const Outputs out = run_once(
      {device()}, Problem{cliff, doubles({1, 1}, {2.5}), {.line_search = LineSearch::none}});
  EXPECT_EQ(status_of(out), Status::not_finite);
  EXPECT_EQ(out[x][0], 0);
  const lbfgs::Options tiny{
      .xtol = 1e-9, .max_iter = 30, .line_search = LineSearch::none, .step = 1e-20};
  EXPECT_EQ(status_of(run_once({device()}, Problem{bowl, doubles({1, 1}, {6}), tiny})),
            Status::max_iter);
}

TEST_P(Solver, AScaleUndoesAChangeOfUnits) {
  for (const int64_t n : {6, 40}) {
    // Powers of two, so that the two searches round alike.
    const Array units =
        generate(DType::float32, {n}, [](int64_t i) { return std::ldexp(1, 9 * (i % 5) - 18); });
    const Objective stretched = [&](int64_t problem, Vector x, Vector& g) {
      for (int64_t i = 0; i < n; ++i) x[i] /= units[i];
      const double f = rosenbrock(problem, x, g);
      for (int64_t i = 0; i < n; ++i) g[i] /= units[i];
      return f;
    };
    const Array starts = normal(DType::float32, {7, n}, 1);
    const lbfgs::Options options{.gtol = 0, .max_iter = 15};
    const Outputs plain = run_once({device()}, Problem{rosenbrock, starts, options});
    const Problem scaled{
        .objective = stretched,
        .x0 = generate(DType::float32, {7, n}, [&](int64_t i) { return starts[i] * units[i % n]; }),
        .options = options,
        .scale = units};
    hold_to_promises(device(), scaled, [&](const Outputs& out) {
      for (int64_t b = 0; b < 7; ++b) EXPECT_NEAR(out[fun][b], plain[fun][b], 0.02 * plain[fun][b]);
    });
  }
}

TEST_P(Solver, ALargeVariableDoesNotPassForConvergedOnItsSmallGradient) {
  const Objective wide = [](int64_t, const Vector& x, Vector& g) {
    const double offset = x[0] / 1e8 - 3;
    return g[0] = 2 * offset / 1e8, offset * offset;
  };
  const Problem problem{
      .objective = wide, .x0 = doubles({1, 1}, {1e8}), .scale = doubles({}, {1e8})};
  expect_minimum(problem, run_once({device()}, problem), 1e3, [](int64_t) { return 3e8; });
}

TEST_P(Solver, RaggedProblemsLeaveTheRestAlone) {
  for (const int64_t n : {7, 30, 45, 256, 4500}) {
    SCOPED_TRACE(n);
    const std::vector<int64_t> sizes{n, 0, 1, n / 2};
    const auto unused = [&](int64_t i) { return i % n >= sizes[i / n]; };
    const auto or_nan = [&](double value) {
      return generate(DType::float64, {4, n},
                      [&](int64_t i) { return unused(i) ? not_a_number<double> : value; });
    };
    const Problem problem{
        .objective = bowl,
        .x0 = generate(DType::float64, {4, n}, [&](int64_t i) { return unused(i) ? -9 : 1; }),
        .lower = or_nan(-5),
        .scale = or_nan(2),
        .sizes = Array({4}, sizes)};
    hold_to_promises(device(), problem, [&](const Outputs& out) {
      for (int64_t i = 0; i < 4 * n; ++i) {
        ASSERT_EQ(status_of(out, i / n), Status::converged);
        ASSERT_NEAR(out[x][i], unused(i) ? -9 : i % n - 2, unused(i) ? 0 : 1e-5) << i;
      }
    });
  }
}

TEST_P(Solver, RefusesBadOptions) {
  const Array starts = normal(DType::float64, {2, 3}, 1);
  hold_to_refusals(device(), "lbfgs.minimize",
                   Problem{.objective = bowl,
                           .x0 = starts,
                           .scale = doubles({2, 3}, Vector(6, 1)),
                           .sizes = Array({2}, std::vector<int32_t>{1, 2})});
  const auto refuses = [&](const Problem& problem, const char* words) {
    Trial trial({device()});
    EXPECT_THAT([&] { problem(trial); }, throws<ValueError>(words));
    trial.require_untouched();
  };
  refuses({.objective = bowl, .x0 = starts, .scale = doubles({2, 1}, {1, 0})},
          "scale of problem 1");
  refuses({.objective = bowl, .x0 = starts, .sizes = Array({2}, std::vector<int32_t>{4, -1})},
          "sizes[0]");
  refuses({bowl, starts, {.step = 1}}, "step needs the line search 'none'");
  refuses({bowl, starts, {.step_lengths = {1}}}, "needs the line search 'parallel'");
  refuses({bowl, starts, {.line_search = LineSearch::none, .max_step = 0}}, "must be positive");
  refuses({bowl, starts, {.line_search = LineSearch::parallel, .step_lengths = {1, 0}}},
          "must be positive");
  refuses({bowl, starts, {.line_search = LineSearch::parallel, .step_lengths = Vector(17, 1)}},
          "may hold 16");
}

TEST_P(Solver, RestartsFromItsOwnPointsOnlyInTheirOrder) {
  Trial trial({device()});
  lbfgs::Solver solver(trial.input(normal(DType::float64, {3, 3}, 1)), {}, {trial.stream()});
  View points = solver.ask();
  solver.reset(points, std::nullopt, {trial.stream()});
  points.strides = {1, 3};
  EXPECT_THAT([&] { solver.reset(points); }, throws<ValueError>("x0 overlaps"));
}

// Evaluations that were made beforehand, so that a whole solve can be one call that never waits.
TEST_P(Solver, ResetTellAndResultNeitherAllocateNorWait) {
  for (const int64_t n : {4, 36, 4100}) {
    std::vector<std::pair<Array, Array>> evaluations;
    const Problem problem{bowl, normal(DType::float64, {2, n}, 1), {.history = 3, .max_iter = 5}};
    Trial start({device()});
    lbfgs::Solver solver(start.input(problem.x0), problem.options, {start.stream()});
    for (bool done = false; !done;) {
      Array points(DType::float64, {2, n});
      copy(solver.ask(), points.view(), start.stream());
      const auto& [f, g] = evaluations.emplace_back(problem.evaluate(points));
      solver.tell(start.input(f), start.input(g), {start.stream()});
      copy(solver.done(), {&done, {}}, start.stream());
    }
    const Outputs expected = run_once({device()}, problem);
    hold_to_promises(
        device(),
        [&](Trial& trial) {
          const View x0 = trial.input(problem.x0, Strides::any);
          std::vector<lbfgs::Evaluation> told;
          told.reserve(evaluations.size());
          for (const auto& [f, g] : evaluations)
            told.push_back({trial.input(f, Strides::any), trial.input(g)});
          const lbfgs::Result result = problem.result_in(trial);
          trial.run([&](const Context& context) {
            solver.reset(x0, std::nullopt, context);
            for (const auto& [f, g] : told) solver.tell(f, g, context);
            solver.result(result, context);
          });
        },
        [&](const Outputs& out) { EXPECT_EQ(out, expected); });
  }
}

}  // namespace
}  // namespace hotloop::test
