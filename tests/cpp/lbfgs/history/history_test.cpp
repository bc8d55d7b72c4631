#include <cmath>
#include <deque>
#include <numeric>

#include "core/text.hpp"
#include "harness/promises.hpp"
#include "hotloop/lbfgs.hpp"

namespace hotloop::test {
namespace {

using Vector = std::vector<double>;

struct Point {
  Array x;
  Array g;
};

using Path = std::vector<Point>;

double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

Vector plus(Vector a, double factor, const Vector& b) {
  for (std::size_t i = 0; i < a.size(); ++i) a[i] += factor * b[i];
  return a;
}

Vector row(const Array& array, int64_t problem) {
  Vector values(array.shape[1]);
  for (int64_t i = 0; i < array.shape[1]; ++i) values[i] = array[problem * array.shape[1] + i];
  return values;
}

// The textbook recursion, in float64: one problem's direction after each step of a path.
std::vector<Vector> reference(const Path& path, int64_t problem, std::size_t history) {
  std::deque<std::pair<Vector, Vector>> pairs;  // Newest first.
  std::vector<Vector> directions;
  for (std::size_t k = 1; k < path.size(); ++k) {
    Vector v = row(path[k].g, problem);
    const Vector new_s = plus(row(path[k].x, problem), -1, row(path[k - 1].x, problem));
    const Vector new_y = plus(v, -1, row(path[k - 1].g, problem));
    if (dot(new_s, new_y) > 1e-30) pairs.emplace_front(new_s, new_y);
    if (pairs.size() > history) pairs.pop_back();

    Vector alpha;
    for (const auto& [s, y] : pairs) v = plus(v, -alpha.emplace_back(dot(s, v) / dot(s, y)), y);
    if (!pairs.empty())
      v = plus(Vector(v.size()),
               dot(pairs[0].first, pairs[0].second) / dot(pairs[0].second, pairs[0].second), v);
    for (std::size_t i = pairs.size(); i-- > 0;) {
      const auto& [s, y] = pairs[i];
      v = plus(v, alpha[i] - dot(y, v) / dot(s, y), s);
    }
    directions.push_back(plus(Vector(v.size()), -1, v));
  }
  return directions;
}

// Random points on a convex quadratic.
Path convex_path(DType dtype, const Dims& shape, int steps) {
  Path path;
  for (int k = 0; k <= steps; ++k) {
    const Array x = normal(dtype, shape, k);
    path.push_back({x, generate(dtype, shape,
                                [&](int64_t i) { return x[i] * static_cast<double>(1 + i % 5); })});
  }
  return path;
}

// A path of one problem along its first variable.
Path scalar_path(DType dtype, const std::vector<std::pair<double, double>>& points, int64_t n = 1) {
  Path path;
  for (const auto& point : points) {
    path.push_back({generate(dtype, {1, n}, [&](int64_t i) { return i == 0 ? point.first : 0; }),
                    generate(dtype, {1, n}, [&](int64_t i) { return i == 0 ? point.second : 0; })});
  }
  return path;
}

// The outputs are the directions, one for each step.
Scenario stepping(const Path& path, int history = 10) {
  return [=](Trial& trial) {
    std::vector<View> inputs;
    std::vector<MutableView> directions;
    for (const Point& point : path) {
      inputs.push_back(trial.input(point.x));
      inputs.push_back(trial.input(point.g));
      if (inputs.size() > 2) directions.push_back(trial.output(point.x.dtype, point.x.shape));
    }
    lbfgs::History memory(inputs[0], inputs[1], {history}, {trial.stream()});
    trial.run([&](const Context& context) {
      for (std::size_t k = 1; k < path.size(); ++k)
        memory.step(inputs[2 * k], inputs[2 * k + 1], directions[k - 1], context);
    });
  };
}

void expect_directions(const Outputs& out, const Path& path, int history) {
  const double tolerance = path[0].x.dtype == DType::float32 ? 2e-5 : 1e-13;
  for (int64_t problem = 0; problem < path[0].x.shape[0]; ++problem) {
    for (std::size_t k = 0; const Vector& expected : reference(path, problem, history)) {
      const Vector error = plus(row(out[k++], problem), -1, expected);
      ASSERT_LE(std::sqrt(dot(error, error)), tolerance * std::sqrt(dot(expected, expected)))
          << "problem " << problem << ", step " << k;
    }
  }
}

HOTLOOP_TEST_ON_EACH_DEVICE(History);

TEST_P(History, GivesNewtonsStepInOneVariable) {
  // f = 2 x^2, so from x = 3 the step is -3.
  EXPECT_EQ(run_once({device()}, stepping(scalar_path(DType::float64, {{5, 20}, {3, 12}})))[0][0],
            -3);
}

TEST_P(History, FollowsTheTwoLoopRecursionAtEverySize) {
  struct Size {
    int64_t problems;
    int64_t n;
    int history;
    int steps;
  };
  for (const DType dtype : {DType::float32, DType::float64}) {
    for (const Size size : {Size{0, 5, 2, 1},
                            {2, 0, 2, 1},
                            {3, 1, 1, 3},
                            {5, 3, 15, 6},
                            {301, 7, 3, 5},
                            {9, 13, 3, 5},
                            {9, 32, 3, 5},
                            {70, 9, 55, 58},
                            {5, 3, 128, 4},
                            {3, 101, 33, 36},
                            {5, 175, 4, 7},
                            {3, 1025, 10, 3},
                            {2, 3001, 12, 3},
                            {2, 9001, 2, 4}}) {
      SCOPED_TRACE(text(dtype, " ", size.problems, " x ", size.n));
      const Path path = convex_path(dtype, {size.problems, size.n}, size.steps);
      hold_to_promises(device(), stepping(path, size.history),
                       [&](const Outputs& out) { expect_directions(out, path, size.history); });
    }
  }
}

// Each of these takes a different route through a GPU, with its ring full and wrapped.
TEST_P(History, WrapsItsRingOnEveryRoute) {
  for (const auto& [shape, history] : {std::pair{Dims{3, 33}, 32},
                                       {{2, 112}, 27},
                                       {{1101, 35}, 11},
                                       {{2, 175}, 15},
                                       {{2, 3999}, 17},
                                       {{1, 5000}, 33},
                                       {{1, 900'001}, 4}}) {
    for (const DType dtype : {DType::float32, DType::float64}) {
      if (shape[1] > 5000 && dtype == DType::float32) continue;
      SCOPED_TRACE(text(dtype, " ", shape));
      const Path path = convex_path(dtype, shape, history + 2);
      expect_directions(run_once({device()}, stepping(path, history)), path, history);
    }
  }
}

// On a GPU, a batch of so many has smaller blocks.
TEST_P(History, GivesAProblemTheSameBitsInALargeBatchAsAlone) {
  const Path many = convex_path(DType::float32, {1101, 70}, 22);
  Path one;
  for (const Point& point : many) {
    const auto first = [](const Array& all) {
      return generate(all.dtype, {1, all.shape[1]}, [&](int64_t i) { return all[i]; });
    };
    one.push_back({first(point.x), first(point.g)});
  }
  const Outputs together = run_once({device()}, stepping(many, 20));
  const Outputs alone = run_once({device()}, stepping(one, 20));
  for (std::size_t k = 0; k < alone.size(); ++k)
    EXPECT_EQ(together[k].item(0), alone[k].item(0)) << k;
}

TEST_P(History, KeepsTheLongestHistory) {
  for (const int64_t n : {20, 300}) {
    const Path path = convex_path(DType::float64, {2, n}, 131);
    expect_directions(run_once({device()}, stepping(path, 128)), path, 128);
  }
}

TEST_P(History, SkipsPairsWithoutCurvature) {
  // The same with one variable and with many, of which the rest stay at zero.
  const auto last_direction = [](const std::vector<std::pair<double, double>>& points) {
    const auto among = [&](int64_t n) {
      return run_once({device()}, stepping(scalar_path(DType::float32, points, n))).back()[0];
    };
    EXPECT_EQ(among(1), among(40));
    EXPECT_EQ(among(1), among(5000));
    return among(1);
  };
  EXPECT_EQ(last_direction({{1, 2}, {1, 2}}), -2);
  EXPECT_EQ(last_direction({{1, 2}, {2, 1}}), -1);
  EXPECT_EQ(last_direction({{0, 0}, {1e-20, 0x1p-66}}), -0x1p-66);
  EXPECT_EQ(last_direction({{0, 0}, {1, 0x1p100}}), -0x1p100);
  // An earlier pair survives the repeat and the NaN.
  EXPECT_EQ(last_direction({{5, 20}, {3, 12}, {3, 12}, {not_a_number<double>, 1}, {2, 8}}), -2);
}

TEST_P(History, AlwaysPointsDownhill) {
  for (const int64_t n : {3, 35}) {
    Path path;
    for (unsigned k = 0; k < 30; ++k) {
      path.push_back({normal(DType::float32, {200, n}, k, std::pow(30, k % 7)),
                      normal(DType::float32, {200, n}, 100 + k, std::pow(0.01, k % 5))});
    }
    const Outputs out = run_once({device()}, stepping(path));
    for (std::size_t k = 1; k < path.size(); ++k) {
      for (int64_t problem = 0; problem < 200; ++problem)
        ASSERT_LT(dot(row(out[k - 1], problem), row(path[k].g, problem)), 0);
    }
  }
}

TEST_P(History, KeepsANaNToItsOwnProblem) {
  const Path clean = convex_path(DType::float32, {9, 6}, 4);
  Path spoilt = clean;
  spoilt[2].g.set(4 * 6 + 1, not_a_number<double>);
  const Outputs out = hold_to_isolation(device(), stepping(clean), stepping(spoilt), 4);
  EXPECT_LT(dot(row(out[3], 4), row(clean[4].g, 4)), 0);
}

TEST_P(History, ResetsProblemsOneByOne) {
  const Path path = convex_path(DType::float64, {3, 5}, 3);
  Array mask(DType::boolean, {3});
  mask.as<bool>()[1] = true;
  const Array direction = run_once({device()}, [&](Trial& trial) {
    const Context context{trial.stream()};
    const MutableView d = trial.output(DType::float64, {3, 5});
    lbfgs::History history(trial.input(path[0].x), trial.input(path[0].g), {}, context);
    history.step(trial.input(path[1].x), trial.input(path[1].g), d, context);
    history.reset(trial.input(path[2].x), trial.input(path[2].g), trial.input(mask), context);
    history.step(trial.input(path[3].x), trial.input(path[3].g), d, context);
  })[0];
  const Array kept = run_once({device()}, stepping({path[0], path[1], path[3]})).back();
  const Array fresh = run_once({device()}, stepping({path[2], path[3]})).back();
  EXPECT_EQ(direction.item(0), kept.item(0));
  EXPECT_EQ(direction.item(1), fresh.item(1));
  EXPECT_NE(direction.item(1), kept.item(1));
}

TEST_P(History, RefusesBadArguments) {
  const Path path = convex_path(DType::float32, {4, 6}, 1);
  Trial start({device()});
  lbfgs::History history(start.input(path[0].x), start.input(path[0].g), {}, {start.stream()});
  hold_to_refusals(device(), "lbfgs.History.step", [&](Trial& trial) {
    const View x = trial.input(path[1].x);
    const View g = trial.input(path[1].g);
    const MutableView d = trial.output(DType::float32, {4, 6});
    trial.run([&](const Context& context) { history.step(x, g, d, context); });
  });
  for (const int length : {0, 129}) {
    EXPECT_THAT([&] { run_once({device()}, stepping(path, length)); },
                throws<ValueError>("history must be from 1 to 128"));
  }
}

}  // namespace
}  // namespace hotloop::test
