#include <cmath>

#include "core/text.hpp"
#include "harness/promises.hpp"
#include "hotloop/rows.hpp"
#include "rows/reals.hpp"

namespace hotloop::test {
namespace {

Scenario adding(const Array& table, const Array& ids, const Array& source,
                const rows::ScatterAddOptions& options = {}) {
  return [=](Trial& trial) {
    const MutableView to = trial.in_place(table);
    const View at = trial.input(ids, Strides::any);
    const View from = trial.input(source);
    trial.run(rows::scatter_add_workspace(to, at, from, options),
              [&](const Context& context) { rows::scatter_add(to, at, from, options, context); });
  };
}

void expect_sums(const Array& result, const Array& table, const Array& ids, const Array& source,
                 double alpha) {
  const int64_t dim = table.shape[1];
  std::vector<double> sums(table.size());
  std::vector<double> sizes(table.size());
  for (int64_t i = 0; i < ids.size(); ++i) {
    const auto id = static_cast<int64_t>(ids[i]);
    for (int64_t j = 0; id >= 0 && id < table.shape[0] && j < dim; ++j) {
      sums[id * dim + j] += alpha * source[i * dim + j];
      sizes[id * dim + j] += std::abs(alpha * source[i * dim + j]);
    }
  }
  const double precision = table.dtype == DType::float64 ? 1e-15 : 3e-7;
  for (int64_t i = 0; i < table.size(); ++i) {
    const double exact = table[i] + sums[i];
    const double error = precision * (sizes[i] + std::abs(table[i])) +
                         rounding_of(table.dtype) * (std::abs(exact) + 1e-4);
    ASSERT_NEAR(result[i], exact, sizes[i] == 0 ? 0 : error) << i;
  }
}

void expect_scatter_add(Device device, const Dims& table_shape, const Array& ids) {
  SCOPED_TRACE(text(table_shape, " at ", ids.shape));
  const Array table = normal(DType::float32, table_shape, 1);
  const Array source = normal(DType::float32, with_dim(ids.shape, table_shape[1]), 2);
  hold_to_promises(device, adding(table, ids, source, {-0.75}),
                   [&](const Outputs& out) { expect_sums(out[0], table, ids, source, -0.75); });
}

HOTLOOP_TEST_ON_EACH_DEVICE(ScatterAdd);

TEST_P(ScatterAdd, AddsRowsOfAnyWidthAndSkipsPadding) {
  for (const int64_t dim : {0, 1, 8, 16, 33, 36, 127, 129, 1100}) {
    expect_scatter_add(device(), {90, dim}, integers(DType::int32, {300}, 1, -9, 90));
  }
  expect_scatter_add(device(), {0, 4}, integers(DType::int32, {5}, 1, -3, 0));
}

TEST_P(ScatterAdd, AddsTo16BitRowsOfAnyWidth) {
  const Array ids = integers(DType::int32, {300}, 1, -9, 90);
  for (const DType dtype : {DType::float16, DType::bfloat16}) {
    for (const int64_t dim : {5, 8, 16, 31}) {
      SCOPED_TRACE(dim);
      const Array table = normal(dtype, {90, dim}, 1), source = normal(dtype, {300, dim}, 2);
      const Array sums = run_once({device()}, adding(table, ids, source, {-0.75}))[0];
      expect_sums(sums, table, ids, source, -0.75);
    }
  }
}

TEST_P(ScatterAdd, TakesIdsOfAnyShape) {
  for (const Dims& shape : {Dims{}, Dims{0}, Dims{64}, Dims{65}, Dims{4, 3, 5}, Dims{98281}}) {
    expect_scatter_add(device(), {70000, 2}, integers(DType::int64, shape, 1, 0, 70000));
  }
}

TEST_P(ScatterAdd, SharesNarrowRowsAmongThreadsWhateverTheTablesLength) {
  for (const int64_t rows : {1, 3, 200000})
    expect_scatter_add(device(), {rows, 1}, integers(DType::int32, {40000}, 1, -1, rows));
  expect_scatter_add(device(), {200000, 3}, integers(DType::int64, {40000}, 1, 150000, 151000));
}

TEST_P(ScatterAdd, SumsAHistogramInAnOrderThatTheIdsAloneFix) {
  const Array ids = integers(DType::int32, {70001}, 1, -1, 50);
  const Array source = normal(DType::float64, {70001, 2}, 2);
  const auto sums_in = [&](int64_t rows) {
    const Array table(DType::float64, {rows, 2});
    const Array sums = run_once({device()}, adding(table, ids, source))[0];
    expect_sums(sums, table, ids, source, 1);
    return sums;
  };
  const Array in_few = sums_in(50), in_many = sums_in(200000);
  for (int64_t i = 0; i < in_few.size(); ++i) ASSERT_EQ(in_few[i], in_many[i]) << i;
}

TEST_P(ScatterAdd, AddsLoneRowsBesideRepeatedOnes) {
  for (const int64_t dim : {5, 1100})
    expect_scatter_add(device(), {400, dim}, integers(DType::int32, {200}, 1, -9, 400));
}

TEST_P(ScatterAdd, SortsFewIdsAndManyAlike) {
  for (const int64_t count : {31, 33, 1025, 4096, 4097})
    expect_scatter_add(device(), {40, 8}, integers(DType::int64, {count}, 1, -3, 40));
}

TEST_P(ScatterAdd, SumsRunsOfEveryLengthAcrossStretches) {
  std::vector<int32_t> ids;
  for (int32_t id = 0; const int length : {64, 64, 128, 1, 63, 65, 2048, 5000, 1, 1, 4097, 200}) {
    ids.insert(ids.end(), length, id++);
  }
  std::shuffle(ids.begin(), ids.end(), std::mt19937(1));
  for (const int64_t dim : {4, 8, 67})
    expect_scatter_add(device(), {12, dim}, Array({std::ssize(ids)}, ids));
}

TEST_P(ScatterAdd, RoundsAHotRowOnce) {
  const Array table({2, 1}, std::vector<float>{1e8, 5});
  const Array ones = generate(DType::float32, {100000, 1}, [](int64_t) { return 1; });
  const Array sums = run_once({device()}, adding(table, Array(DType::int32, {100000}), ones))[0];
  EXPECT_EQ(sums[0], 1e8 + 100000);
  EXPECT_EQ(sums[1], 5);
}

TEST_P(ScatterAdd, CountsBFloat16OnesPast256) {
  const Array ones = generate(DType::bfloat16, {1000, 4}, [](int64_t) { return 1; });
  for (const bool ordered : {true, false}) {
    const Scenario scenario =
        adding(Array(DType::bfloat16, {1, 4}), Array(DType::int32, {1000}), ones, {1, ordered});
    EXPECT_EQ(run_once({device()}, scenario)[0][3], 1000);
  }
}

TEST_P(ScatterAdd, TakesAnyPairOfTypesInOrderOrNot) {
  const Array ids = integers(DType::int32, {200}, 1, -2, 40);
  for (const DType to : reals) {
    for (const DType from : reals) {
      for (const int64_t dim : {3, 12, 19, 131}) {
        SCOPED_TRACE(text(from, " to ", to, ", dim ", dim));
        const Array table = normal(to, {40, dim}, 1);
        const Array source = normal(from, {200, dim}, 2);
        const auto check = [&](const Outputs& out) {
          expect_sums(out[0], table, ids, source, 0.3);
        };
        hold_to_promises(device(), adding(table, ids, source, {0.3}), check);
        check(run_once({device(), 0xFF}, adding(table, ids, source, {0.3, false})));
      }
    }
  }
}

Scenario adding_picks(const Array& table, const Array& ids, const Array& source, const Array& picks,
                      const Array& weights) {
  return [=](Trial& trial) {
    const MutableView to = trial.in_place(table);
    const View at = trial.input(ids);
    const View from = trial.input(source);
    const rows::ScatterAddOptions options{.weights = trial.input(weights, Strides::any),
                                          .source_ids = trial.input(picks, Strides::any)};
    trial.run(rows::scatter_add_workspace(to, at, from, options),
              [&](const Context& context) { rows::scatter_add(to, at, from, options, context); });
  };
}

TEST_P(ScatterAdd, WeighsAndPicksItsSourceRows) {
  const Array table = normal(DType::float32, {5, 8}, 1);
  const Array source = normal(DType::float32, {7, 8}, 2);
  const Array ids = integers(DType::int32, {300}, 3, -1, 5);
  const Array weights = normal(DType::float16, {300}, 4);
  Array picks = integers(DType::int64, {300}, 5, 0, 7);
  const auto check = [&](const Outputs& out) {
    const Array terms = generate(DType::float64, {300, 8}, [&](int64_t i) {
      const auto pick = static_cast<int64_t>(picks[i / 8]);
      return pick < 0 ? 0 : weights[i / 8] * source[pick * 8 + i % 8];
    });
    expect_sums(out[0], table, ids, terms, 1);
  };
  hold_to_promises(device(), adding_picks(table, ids, source, picks, weights), check);
  hold_to_refusals(device(), "rows.scatter_add", adding_picks(table, ids, source, picks, weights));
  picks.set(17, -1);
  hold_to_fault(device(),
                "rows.scatter_add: source_ids[17] is -1, out of range for 7 rows of source",
                adding_picks(table, ids, source, picks, weights), check);
}

TEST_P(ScatterAdd, NeedsNoMoreWorkspaceForALargerTable) {
  Trial trial({device()});
  const MutableView small = trial.output(DType::float32, {9, 4});
  const View ids = trial.input(Array(DType::int32, {50000}));
  const View source = trial.input(Array(DType::float32, {50000, 4}));
  // Never touched, and far from any array.
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  auto* const nowhere = reinterpret_cast<float*>(uintptr_t{1} << 56);
  const MutableView large(nowhere, {int64_t{1} << 36, 4}, device());
  EXPECT_EQ(rows::scatter_add_workspace(large, ids, source),
            rows::scatter_add_workspace(small, ids, source));
  EXPECT_EQ(rows::scatter_workspace(large, ids, source),
            rows::scatter_workspace(small, ids, source));
}

TEST_P(ScatterAdd, KeepsANaNToItsOwnRow) {
  const Array table = normal(DType::float32, {7, 4}, 1);
  const Array ids = integers(DType::int32, {900}, 1, 0, 7);
  const Array source = normal(DType::float32, {900, 4}, 2);
  Array spoilt = source;
  spoilt.set(0, not_a_number<double>);
  const auto row = static_cast<int64_t>(ids[0]);
  const Outputs outputs =
      hold_to_isolation(device(), adding(table, ids, source), adding(table, ids, spoilt), row);
  EXPECT_TRUE(std::isnan(outputs[0][row * 4]));
}

TEST_P(ScatterAdd, RefusesBadArguments) {
  hold_to_refusals(device(), "rows.scatter_add",
                   adding(normal(DType::float32, {9, 4}, 1), integers(DType::int32, {6}, 1, 0, 9),
                          normal(DType::float32, {6, 4}, 2)));
}

TEST_P(ScatterAdd, ReportsAnIdPastTheTable) {
  const Array table = normal(DType::float32, {8, 4}, 1);
  const Array ids({5}, std::vector<int32_t>{1, -1, 8, 3, 16});
  const Array source = normal(DType::float32, {5, 4}, 2);
  for (const bool ordered : {true, false})
    hold_to_fault(device(), "rows.scatter_add: ids[2] is 8, out of range for 8 rows",
                  adding(table, ids, source, {1, ordered}),
                  [&](const Outputs& out) { expect_sums(out[0], table, ids, source, 1); });
}

}  // namespace
}  // namespace hotloop::test
