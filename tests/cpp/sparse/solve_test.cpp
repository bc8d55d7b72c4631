#include <thread>

#include "core/text.hpp"
#include "sparse/test_matrices.hpp"

namespace hotloop::test {
namespace {

void expect_solution(const Outputs& out, const Array& x, double tolerance) {
  ASSERT_EQ(out[0].shape, x.shape);
  for (int64_t system = 0; system < x.shape[0]; ++system) {
    ASSERT_EQ(status_of(out, system), Status::solved) << system;
    ASSERT_LE(out[2][system], 1e-12);
  }
  for (int64_t i = 0, size = x.size(); i < size; ++i) ASSERT_NEAR(out[0][i], x[i], tolerance) << i;
}

void expect_solves(Device device, const Matrix& matrix, const Dims& shape) {
  SCOPED_TRACE(text(shape));
  const Array values = matrix.batch(shape[0], 0.1);
  const Array x = normal(DType::float64, shape, 3);
  hold_to_promises(device, solving(matrix.analyze(), values, matrix.times(values, x)),
                   [&](const Outputs& out) { expect_solution(out, x, 1e-12); });
}

HOTLOOP_TEST_ON_EACH_DEVICE(Sparse);

TEST_P(Sparse, FoundingCase) {
  const Matrix matrix = grid(1, 100);
  const sparse::Plan plan = matrix.analyze();
  std::vector<std::byte> first_solution;
  for (const int64_t systems : {1, 127, 128, 129, 512, 65537}) {
    const Array values = matrix.batch(systems, 0);
    const Array x = generate(DType::float64, {systems, 100},
                             [](int64_t i) { return 1 + static_cast<double>(i % 100) / 99; });
    const Scenario scenario = solving(plan, values, matrix.times(values, x));

    const Outputs alone = run_once({.device = device(), .mode = Mode::own_workspace}, scenario);
    expect_solution(alone, x, 1e-14);
    if (systems == 1) first_solution = alone[0].item(0);
    for (int64_t b = 0; b < systems; ++b) ASSERT_TRUE(alone[0].item(b) == first_solution);

    for (const std::uint8_t fill : {0x00, 0xFF}) {
      Trial bystander({device(), fill});
      bystander.output(DType::uint8, {int64_t{64} << 20});
      EXPECT_TRUE(run_once({device(), fill}, scenario) == alone) << systems;
      bystander.require_untouched();
    }
  }
}

TEST_P(Sparse, SolvesAWorkedExample) {
  const Matrix matrix = dense({{0, 2}, {4, 1}});
  const Outputs out = run_once({device()}, solving(matrix.analyze(), matrix.batch(1, 0),
                                                   Array({1, 2}, std::vector<double>{6, 11})));
  expect_solution(out, Array({1, 2}, std::vector<double>{2, 3}), 0);
}

TEST_P(Sparse, SolvesAwkwardPatterns) {
  expect_solves(device(), scrambled(1, 1), {3, 1});
  expect_solves(device(), scrambled(60, 3), {13, 60});
  expect_solves(device(), scrambled(500, 3), {9, 500});
  expect_solves(device(), grid(20, 25), {35, 500});
}

TEST_P(Sparse, TakesEmptyBatchesAndSystems) {
  expect_solves(device(), grid(1, 4), {0, 4});
  expect_solves(device(), grid(1, 4), {2, 0, 4});
  expect_solves(device(), Matrix{}, {2, 0});
}

TEST_P(Sparse, SolvesSeveralRightHandSides) {
  expect_solves(device(), scrambled(40, 4), {16, 5, 40});
}

TEST_P(Sparse, SolvesHeavyFillPastTheListsOfTerms) {
  const Matrix matrix = scrambled(700, 8);
  const sparse::Plan plan = matrix.analyze({}, sparse::Engine::lockstep);
  ASSERT_GT(plan.stats().operations / 2, 2 * ((1 << 21) + 3 * plan.stats().fill));
  const Array values = matrix.batch(5, 0.1);
  const Array x = normal(DType::float64, {5, 700}, 3);
  // With no refinement to hide a wrong factor.
  expect_solution(run_once({device(), 0xFF},
                           solving(plan, values, matrix.times(values, x), {.max_refinements = 0})),
                  x, 1e-12);
}

TEST_P(Sparse, SolvesALargeGridInBoundedMemory) {
  const Matrix matrix = grid(200, 200);
  const sparse::Plan plan = matrix.analyze();
  const Array values = matrix.batch(2, 0.1);
  const Array x = normal(DType::float64, {2, 40000}, 3);
  EXPECT_LT(plan.stats(device()).fill, 3 << 20);  // The given order would fill 16 million.
  expect_solution(run_once({device()}, solving(plan, values, matrix.times(values, x))), x, 1e-12);
}

TEST_P(Sparse, SolvesAMatrixWithADenseRowAndColumn) {
  Matrix arrow;
  for (int i = 0; i < 600; ++i) arrow.add(i, i == 0 ? 900 : 1);
  arrow.end_row();
  for (int i = 1; i < 600; ++i) {
    arrow.add(0, 1);
    arrow.add(i, 4);
    arrow.end_row();
  }
  EXPECT_EQ(arrow.analyze().stats().fill, arrow.nnz());
  expect_solves(device(), arrow, {3, 600});
}

TEST_P(Sparse, TakesMoreLargeSystemsThanFitAtOnce) {
  const Matrix matrix = grid(40, 50);
  const sparse::Plan plan = matrix.analyze({}, sparse::Engine::lockstep);
  ASSERT_GT(plan.stats().bytes_per_system, 228 << 10);  // More than any GPU's shared memory.
  const Array values = matrix.batch(300, 0.1);
  const Array x = normal(DType::float64, {300, 2000}, 3);
  expect_solution(run_once({device()}, solving(plan, values, matrix.times(values, x))), x, 1e-12);
}

TEST_P(Sparse, BroadcastsABatchOfOne) {
  const Matrix matrix = grid(3, 4);
  const Array one = matrix.batch(1, 0.1);
  const Array x = normal(DType::float64, {7, 12}, 3);
  expect_solution(run_once({device()}, solving(matrix.analyze(), one, matrix.times(one, x))), x,
                  1e-13);

  const Array many = matrix.batch(7, 0.1);
  const Array rhs = normal(DType::float64, {1, 12}, 4);
  const Array reached =
      matrix.times(many, run_once({device()}, solving(matrix.analyze(), many, rhs))[0]);
  for (int64_t i = 0; i < reached.size(); ++i) EXPECT_NEAR(reached[i], rhs[i % 12], 1e-13);
}

TEST_P(Sparse, NeverCallsABadPivotsAnswerSolved) {
  const sparse::Plan plan = dense({{1, 1, 0}, {1, 2, 0}, {0, 0, 1}}).analyze();
  const Array values = dense({{1e-16, 1, 0}, {1, 2, 0}, {0, 0, 1e13}}).batch(1, 0);
  const Array rhs({1, 3}, std::vector<double>{1, 3, 1e13});
  const Outputs unrefined =
      run_once({device()}, solving(plan, values, rhs, {.max_refinements = 0}));
  EXPECT_EQ(status_of(unrefined), Status::inaccurate);
  EXPECT_GT(unrefined[2][0], 1e-3);
  expect_solution(run_once({device()}, solving(plan, values, rhs)),
                  Array({1, 3}, std::vector<double>{1, 1, 1}), 1e-12);
}

TEST_P(Sparse, DoesNotCallAHugeAnswerToASingularSystemSolved) {
  const Matrix matrix = dense({{0.1, 0.2, 0.3}, {0.4, 0.5, 0.6}, {0.7, 0.8, 0.9}});
  const Array rhs({1, 3}, std::vector<double>{1, 0, 0});
  EXPECT_NE(status_of(run_once({device()}, solving(matrix.analyze(), matrix.batch(1, 0), rhs))),
            Status::solved);
}

TEST_P(Sparse, GivesEachBadSystemItsOwnStatus) {
  const Matrix matrix = grid(4, 5);
  const sparse::Plan plan = matrix.analyze();
  const Array values = matrix.batch(11, 0.1);
  const Array rhs = normal(DType::float64, {11, 2, 20}, 3);
  const auto expect_status = [&](const Array& bad_values, const Array& bad_rhs, Status expected) {
    const Outputs out = hold_to_isolation(device(), solving(plan, values, rhs),
                                          solving(plan, bad_values, bad_rhs), 5);
    EXPECT_EQ(status_of(out, 5), expected);
    EXPECT_TRUE(std::isnan(out[2][5]));
    for (int64_t i = 200; i < 240; ++i) ASSERT_TRUE(std::isnan(out[0][i]));
  };
  const auto changed = [](Array array, int64_t begin, int64_t count, double value) {
    for (int64_t i = begin; i < begin + count; ++i) array.set(i, value);
    return array;
  };
  expect_status(changed(values, 5 * matrix.nnz(), matrix.nnz(), 0), rhs, Status::singular);
  expect_status(changed(values, 5 * matrix.nnz() + 7, 1, not_a_number<double>), rhs,
                Status::not_finite);
  expect_status(values, changed(rhs, 239, 1, infinity<double>), Status::not_finite);
}

TEST_P(Sparse, SolvesAZeroRightHandSide) {
  const Matrix matrix = grid(2, 3);
  const Array zeros(DType::float64, {1, 6});
  expect_solution(run_once({device()}, solving(matrix.analyze(), matrix.batch(1, 0), zeros)), zeros,
                  0);
}

TEST_P(Sparse, PlansAreIndependentAndCanBeShared) {
  const std::vector matrices{grid(3, 10), scrambled(30, 3)};
  const std::vector plans{matrices[0].analyze(), matrices[1].analyze()};
  const Array x = normal(DType::float64, {6, 30}, 3);
  Trial({device()}).stream();  // Made once, before there are threads.
  std::vector<std::jthread> threads(3);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (const int which : {0, 1, 0, 1}) {
        const Array values = matrices[which].batch(6, 0.1);
        const Scenario scenario = solving(plans[which], values, matrices[which].times(values, x));
        expect_solution(run_once({.device = device(), .mode = Mode::own_workspace}, scenario), x,
                        1e-12);
      }
    });
  }
}

TEST_P(Sparse, RefusesBadArguments) {
  const Matrix matrix = grid(2, 3);
  const Array rhs = normal(DType::float64, {4, 6}, 1);
  hold_to_refusals(device(), "sparse.Plan.solve",
                   solving(matrix.analyze(), matrix.batch(4, 0), rhs));
  EXPECT_THAT([&] { run_once({device()}, solving(matrix.analyze(), matrix.batch(3, 0), rhs)); },
              throws<ValueError>("rhs must have shape [3, 6], got [4, 6]"));
}

TEST_P(Sparse, IsCapturedOnlyOnceUploaded) {
  if (!device().is_cuda()) GTEST_SKIP() << "only a GPU captures";
  const Matrix matrix = grid(2, 3);
  const sparse::Plan plan = matrix.analyze();
  const Scenario scenario = solving(plan, matrix.batch(4, 0), normal(DType::float64, {4, 6}, 1));
  const Conditions captured{.device = device(), .mode = Mode::captured};
  EXPECT_THAT([&] { run_once(captured, scenario); }, throws<DeviceError>("plan.to(device)"));
  plan.to(device());
  EXPECT_EQ(status_of(run_once(captured, scenario)), Status::solved);
}

TEST(Analysis, CountsFillAndOperations) {
  const sparse::Stats stats = dense({{4, 1, 1}, {1, 4, 1}, {1, 1, 4}}).analyze().stats();
  EXPECT_EQ(stats.fill, 9);
  EXPECT_EQ(stats.operations, 5);
  EXPECT_EQ(stats.levels, 3);
  // End to end, it would be 50 or more.
  EXPECT_LE(grid(1, 100).analyze().stats(Device::cuda(0)).levels, 8);
  EXPECT_LT(grid(50, 50).analyze().stats().fill, 100000);  // The given order would fill 250,000.
}

TEST(Analysis, FollowsAGivenPermutation) {
  const Matrix matrix = grid(1, 100);
  Array order = generate(DType::int64, {100}, [](int64_t i) { return 99 - i; });
  const auto analyze = [&] {
    return sparse::analyze({matrix.indptr.data(), {101}}, {matrix.indices.data(), {298}},
                           {matrix.values.data(), {298}}, {order.view()});
  };
  EXPECT_EQ(analyze().stats().levels, 100);
  EXPECT_EQ(analyze().stats().fill, 298);
  order.set(7, 0);
  EXPECT_THAT(analyze, throws<ValueError>("permutation[99] is 0"));
}

TEST(Analysis, RefusesAMalformedPatternNamingTheRow) {
  const auto analysing = [](const std::vector<int32_t>& indptr,
                            const std::vector<int32_t>& indices) {
    return [=] { Matrix{indptr, indices, std::vector<double>(indices.size(), 1)}.analyze(); };
  };
  EXPECT_THAT(analysing({1, 1, 2}, {0, 1}), throws<ValueError>("row 0 must start at 0"));
  EXPECT_THAT(analysing({0, 2, 1}, {0, 1}), throws<ValueError>("row 1 runs from 2 to 1"));
  EXPECT_THAT(analysing({0, 1, 9}, {0, 1}), throws<ValueError>("row 1 runs from 1 to 9"));
  EXPECT_THAT(analysing({0, 1, 1}, {0, 1}), throws<ValueError>("the last row ends at 1"));
  EXPECT_THAT(analysing({0, 1, 2}, {0, 2}), throws<ValueError>("row 1 has column 2"));
  EXPECT_THAT(analysing({0, 1, 2}, {-1, 1}), throws<ValueError>("row 0 has column -1"));
  EXPECT_THAT(analysing({0, 2, 2}, {0, 1}),
              throws<ValueError>("singular: no column is left to pivot row 1"));
  EXPECT_THAT(analysing({0, 1, 2, 5}, {0, 0, 0, 1, 2}),
              throws<ValueError>("structurally singular"));
}

}  // namespace
}  // namespace hotloop::test
