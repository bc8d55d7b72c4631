// The determinant, inertia and condition number, on matrices where they are known in closed form.
#include <numbers>

#include "sparse/symmetric_matrices.hpp"

namespace hotloop::test {
namespace {

using testing::ElementsAre;

enum class Question : std::uint8_t { slogdet, inertia, condition };

Scenario asking(Question question, const sparse::Plan& plan, const Array& values) {
  return [=](Trial& trial) {
    const int64_t systems = values.shape[0];
    const sparse::Factors factors = plan.factor(trial.input(values), {trial.stream()});
    const auto output = [&](DType dtype, const Dims& shape) {
      return trial.output(dtype, shape, Strides::any);
    };
    Trial::Call call;
    if (question == Question::slogdet) {
      const MutableView sign = output(values.dtype, {systems});
      const MutableView log_abs = output(part_of(values.dtype), {systems});
      call = [=, &factors](const Context& context) { factors.slogdet(sign, log_abs, context); };
    } else if (question == Question::inertia) {
      const MutableView counts = output(DType::int32, {systems, 3});
      call = [=, &factors](const Context& context) { factors.inertia(counts, context); };
    } else {
      const MutableView estimate = output(part_of(values.dtype), {systems});
      call = [=, &factors](const Context& context) { factors.condition(estimate, context); };
    }
    trial.run(factors.inspection_workspace(), call);
  };
}

// Those of cube(side) with this diagonal.
std::vector<double> eigenvalues(int side, double diagonal) {
  std::vector<double> all;
  for (int i = 0; i < side * side * side; ++i) {
    all.push_back(diagonal);
    for (const int step : {1, side, side * side})
      all.back() += 2 * std::cos(std::numbers::pi * (i / step % side + 1) / (side + 1));
  }
  return all;
}

HOTLOOP_TEST_ON_EACH_DEVICE(SparseInspection);

TEST_P(SparseInspection, TheDeterminantAndInertiaAreThoseOfTheEigenvalues) {
  constexpr double diagonal = 4.3;
  const Matrix matrix = cube(4, [](int) { return diagonal; });
  double log_abs = 0;
  int negative = 0;
  for (const double eigenvalue : eigenvalues(4, diagonal)) {
    log_abs += std::log(std::abs(eigenvalue));
    negative += eigenvalue < 0 ? 1 : 0;
  }
  ASSERT_EQ(negative, 1);
  for (const Engine engine : engines) {
    for (const int64_t systems : {1, 9}) {
      const sparse::Plan plan = matrix.analyze({.kind = Kind::symmetric}, engine);
      const Array values = matrix.batch(systems, 0);
      hold_to_promises(device(), asking(Question::slogdet, plan, values), [&](const Outputs& out) {
        EXPECT_EQ(out[0][systems - 1], -1);
        EXPECT_NEAR(out[1][systems - 1], log_abs, 1e-11);
      });
      hold_to_promises(device(), asking(Question::inertia, plan, values), [&](const Outputs& out) {
        EXPECT_THAT(out[0].as<int32_t>().last(3), ElementsAre(63, 1, 0));
      });
    }
  }
}

TEST_P(SparseInspection, AKktMatrixHasANegativeEigenvalueForEachConstraint) {
  const Matrix matrix = kkt(21);
  for (const Engine engine : engines) {
    const sparse::Plan plan = matrix.analyze({.kind = Kind::hermitian}, engine);
    for (const DType dtype : dtypes) {
      const Array values = batch_of(matrix, Kind::hermitian, dtype, 1);
      EXPECT_THAT(run_once({device()}, asking(Question::inertia, plan, values))[0].as<int32_t>(),
                  ElementsAre(42, 21, 0));
    }
  }
}

// The determinant is -8, and the inverse is [[-1, 2], [4, 0]] / 8.
TEST_P(SparseInspection, AWorkedExampleWithItsRowsSwapped) {
  const Matrix matrix = dense({{0, 2}, {4, 1}});
  for (const Engine engine : engines) {
    const sparse::Plan plan = matrix.analyze({}, engine);
    const Outputs out = run_once({device()}, asking(Question::slogdet, plan, matrix.batch(1, 0)));
    EXPECT_EQ(out[0][0], -1);
    EXPECT_NEAR(out[1][0], std::log(8), 1e-15);
    hold_to_promises(device(), asking(Question::condition, plan, matrix.batch(1, 0)),
                     [](const Outputs& found) { EXPECT_NEAR(found[0][0], 4 * 5.0 / 8, 1e-15); });
  }
}

// The second needs other pivots, so that its factors are those of a far different matrix.
TEST_P(SparseInspection, FactorsThatAreNotTheMatricesTellNothing) {
  const Matrix matrix = dense({{4, 1, 1}, {1, 4, 1}, {1, 1, 4}});
  Array values = matrix.batch(4, 0);
  for (int i = 0; i < 9; ++i) {
    const int row = i / 3;
    const int column = i % 3;
    values.set(9 + i, row == column ? 1e-18 : 1 + 0.1 * (row + column));
    values.set(18 + i, 1);
  }
  values.set(27 + 1, 2);
  for (const Engine engine : engines) {
    const sparse::Plan plan = matrix.analyze({.kind = Kind::symmetric}, engine);
    const auto answer = [&](Question question) {
      return run_once({device()}, asking(question, plan, values)).back();
    };
    EXPECT_THAT(answer(Question::inertia).as<int32_t>(),
                ElementsAre(3, 0, 0, -1, -1, -1, -1, -1, -1, -1, -1, -1));
    const auto nan = testing::IsNan();
    EXPECT_THAT(answer(Question::slogdet).as<double>(),
                ElementsAre(testing::DoubleEq(std::log(54)), nan, nan, nan));
    EXPECT_THAT(answer(Question::condition).as<double>(),
                ElementsAre(testing::DoubleNear(7.0 / 3, 1e-14), nan, nan, nan));
  }
}

TEST_P(SparseInspection, AnInertiaNeedsRealEigenvalues) {
  const Matrix matrix = grid(1, 3);
  const auto asking_of = [&](Kind kind, DType dtype) {
    return [=] {
      run_once({device()}, asking(Question::inertia, matrix.analyze({.kind = kind}),
                                  batch_of(matrix, kind, dtype, 1)));
    };
  };
  EXPECT_THAT(asking_of(Kind::general, DType::float64), throws<ValueError>("got general"));
  EXPECT_THAT(asking_of(Kind::symmetric, DType::complex64), throws<ValueError>("no inertia"));
}

}  // namespace
}  // namespace hotloop::test
