#include "hotloop/rows.hpp"

#include <cmath>

#include "core/text.hpp"
#include "harness/promises.hpp"

namespace hotloop::test {
namespace {

Dims with_dim(Dims shape, int64_t dim) {
  shape.push_back(dim);
  return shape;
}

Array random_bits(DType dtype, const Dims& shape) {
  Array array(dtype, shape);
  std::mt19937 random(7);
  for (std::byte& byte : array.bytes) byte = static_cast<std::byte>(random());
  return array;
}

Scenario gathering(const Array& table, const Array& ids) {
  return [=](Trial& trial) {
    const View from = trial.input(table);
    const View at = trial.input(ids, Strides::any);
    const MutableView out = trial.output(table.dtype, with_dim(ids.shape, table.shape[1]));
    trial.run([&](const Context& context) { rows::gather(from, at, out, {}, context); });
  };
}

// Rows of ids that name none are `fill` bytes.
std::vector<std::byte> gathered(const Array& table, const Array& ids, int padding = 0,
                                int bad = 0) {
  std::vector<std::byte> bytes;
  for (int64_t i = 0; i < ids.size(); ++i) {
    const auto id = static_cast<int64_t>(ids[i]);
    const auto row = id >= 0 && id < table.shape[0]
                         ? table.item(id)
                         : std::vector(table.shape[1] * size_of(table.dtype),
                                       static_cast<std::byte>(id < 0 ? padding : bad));
    bytes.insert(bytes.end(), row.begin(), row.end());
  }
  return bytes;
}

void expect_gather(Device device, const Array& table, const Array& ids) {
  SCOPED_TRACE(text(table.dtype, table.shape, " at ", ids.shape));
  hold_to_promises(device, gathering(table, ids),
                   [&](const Outputs& out) { EXPECT_TRUE(out[0].bytes == gathered(table, ids)); });
}

HOTLOOP_TEST_ON_EACH_DEVICE(Gather);

TEST_P(Gather, CopiesRowsOfAnyWidthAndZeroesPadding) {
  for (const int64_t dim : {0, 1, 8, 36, 127, 128}) {
    expect_gather(device(), random_bits(DType::float32, {50, dim}),
                  integers(DType::int32, {333}, 1, -2, 50));
  }
  expect_gather(device(), random_bits(DType::float32, {3, 70000}),
                integers(DType::int64, {4}, 2, 0, 3));
}

TEST_P(Gather, CopiesAnyTypeAsBytes) {
  for (const DType dtype : {DType::boolean, DType::bfloat16, DType::int64, DType::complex128}) {
    expect_gather(device(), random_bits(dtype, {20, 5}), integers(DType::int64, {41}, 1, -1, 20));
  }
}

TEST_P(Gather, TakesIdsOfAnyShape) {
  for (const Dims& shape : {Dims{}, Dims{0}, Dims{1}, Dims{3, 0}, Dims{4, 3, 5}, Dims{98281}}) {
    expect_gather(device(), random_bits(DType::float32, {9, 4}),
                  integers(DType::int32, shape, 1, 0, 9));
  }
}

TEST_P(Gather, CopiesAnOutputLargerThanTheCache) {
  const Array table = random_bits(DType::float32, {100, 128});
  const Array ids = integers(DType::int32, {40000}, 1, -1, 100);
  EXPECT_TRUE(run_once({device(), 0xFF}, gathering(table, ids))[0].bytes == gathered(table, ids));
}

TEST_P(Gather, CanKeepTheRowsOfPadding) {
  const Array table = random_bits(DType::float32, {9, 12});
  const Array ids = integers(DType::int32, {40}, 1, -5, 9);
  const Outputs outputs = run_once({device(), 0x5A}, [&](Trial& trial) {
    const View from = trial.input(table);
    const View at = trial.input(ids);
    rows::gather(from, at, trial.output(table.dtype, {40, 12}), {rows::Padding::keep},
                 {trial.stream()});
  });
  EXPECT_EQ(outputs[0].bytes, gathered(table, ids, 0x5A));
}

TEST_P(Gather, RefusesBadArguments) {
  hold_to_refusals(
      device(), "rows.gather",
      gathering(normal(DType::float32, {9, 4}, 1), integers(DType::int32, {6}, 1, 0, 9)));
}

TEST_P(Gather, ReportsTheFirstIdPastTheTable) {
  Array ids = integers(DType::int64, {30000}, 1, 0, 9);
  ids.set(12345, 1e15);
  for (int64_t i = 12346; i < 30000; i += 3) ids.set(i, 9);
  for (const Array& table : {random_bits(DType::float32, {9, 6}), random_bits(DType::int32, {9, 6}),
                             random_bits(DType::float32, {9, 0})}) {
    hold_to_fault(
        device(), "rows.gather: ids[12345] is 1000000000000000, out of range for 9 rows",
        gathering(table, ids), [&](const Outputs& out) {
          EXPECT_TRUE(out[0].bytes == gathered(table, ids, 0, is_floating(table.dtype) ? 0xFF : 0));
        });
  }
}

Scenario adding(const Array& table, const Array& ids, const Array& source, float alpha = 1) {
  return [=](Trial& trial) {
    const MutableView to = trial.in_place(table);
    const View at = trial.input(ids, Strides::any);
    const View from = trial.input(source);
    trial.run(rows::scatter_add_workspace(to, at, from),
              [&](const Context& context) { rows::scatter_add(to, at, from, {alpha}, context); });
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
  for (int64_t i = 0; i < table.size(); ++i) {
    ASSERT_NEAR(result[i], table[i] + sums[i],
                sizes[i] == 0 ? 0 : 3e-7 * (sizes[i] + std::abs(table[i])))
        << i;
  }
}

void expect_scatter_add(Device device, const Dims& table_shape, const Array& ids) {
  SCOPED_TRACE(text(table_shape, " at ", ids.shape));
  const Array table = normal(DType::float32, table_shape, 1);
  const Array source = normal(DType::float32, with_dim(ids.shape, table_shape[1]), 2);
  hold_to_promises(device, adding(table, ids, source, -0.75F),
                   [&](const Outputs& out) { expect_sums(out[0], table, ids, source, -0.75); });
}

HOTLOOP_TEST_ON_EACH_DEVICE(ScatterAdd);

TEST_P(ScatterAdd, AddsRowsOfAnyWidthAndSkipsPadding) {
  for (const int64_t dim : {0, 1, 8, 36, 127, 1100}) {
    expect_scatter_add(device(), {90, dim}, integers(DType::int32, {300}, 1, -9, 90));
  }
  expect_scatter_add(device(), {0, 4}, integers(DType::int32, {5}, 1, -3, 0));
}

TEST_P(ScatterAdd, TakesIdsOfAnyShape) {
  for (const Dims& shape : {Dims{}, Dims{0}, Dims{64}, Dims{65}, Dims{4, 3, 5}, Dims{98281}}) {
    expect_scatter_add(device(), {70000, 2}, integers(DType::int64, shape, 1, 0, 70000));
  }
}

TEST_P(ScatterAdd, SumsRunsOfEveryLengthAcrossChunks) {
  std::vector<int32_t> ids;
  for (int32_t id = 0; const int length : {64, 64, 128, 1, 63, 65, 2048, 5000, 1, 1, 4097, 200}) {
    ids.insert(ids.end(), length, id++);
  }
  std::shuffle(ids.begin(), ids.end(), std::mt19937(1));
  expect_scatter_add(device(), {12, 4}, Array({std::ssize(ids)}, ids));
}

TEST_P(ScatterAdd, RoundsAHotRowOnce) {
  const Array table({2, 1}, std::vector<float>{1e8, 5});
  const Array ones = generate(DType::float32, {100000, 1}, [](int64_t) { return 1; });
  const Array sums = run_once({device()}, adding(table, Array(DType::int32, {100000}), ones))[0];
  EXPECT_EQ(sums[0], 1e8 + 100000);
  EXPECT_EQ(sums[1], 5);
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
  hold_to_fault(device(), "rows.scatter_add: ids[2] is 8, out of range for 8 rows",
                adding(table, ids, source),
                [&](const Outputs& out) { expect_sums(out[0], table, ids, source, 1); });
}

}  // namespace
}  // namespace hotloop::test
