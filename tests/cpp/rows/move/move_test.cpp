#include "hotloop/rows.hpp"

#include <cmath>

#include "core/text.hpp"
#include "harness/promises.hpp"

namespace hotloop::test {
namespace {

Array random_bits(DType dtype, const Dims& shape) {
  Array array(dtype, shape);
  std::mt19937 random(7);
  for (std::byte& byte : array.bytes) byte = static_cast<std::byte>(random());
  return array;
}

constexpr rows::Path paths[] = {rows::Path::vector, rows::Path::bulk};

Scenario gathering(const Array& table, const Array& ids, rows::Path path = {}) {
  return [=](Trial& trial) {
    const View from = trial.input(table);
    const View at = trial.input(ids, Strides::any);
    const MutableView out = trial.output(table.dtype, with_dim(ids.shape, table.shape[1]));
    trial.run(
        [&](const Context& context) { rows::gather(from, at, out, {.path = path}, context); });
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
  for (const rows::Path path : paths)
    hold_to_promises(device, gathering(table, ids, path), [&](const Outputs& out) {
      EXPECT_TRUE(out[0].bytes == gathered(table, ids));
    });
}

HOTLOOP_TEST_ON_EACH_DEVICE(Gather);

TEST_P(Gather, CopiesRowsOfAnyWidthAndZeroesPadding) {
  for (const int64_t dim : {0, 1, 8, 36, 127, 128, 1157, 2100}) {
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
  for (const Array& table : {random_bits(DType::float32, {9, 8}), random_bits(DType::int32, {9, 6}),
                             random_bits(DType::float32, {9, 0})}) {
    for (const rows::Path path : paths)
      hold_to_fault(device(),
                    "rows.gather: ids[12345] is 1000000000000000, out of range for 9 rows",
                    gathering(table, ids, path), [&](const Outputs& out) {
                      EXPECT_TRUE(out[0].bytes ==
                                  gathered(table, ids, 0, is_floating(table.dtype) ? 0xFF : 0));
                    });
  }
}

TEST_P(Gather, ConvertsOnTheWay) {
  for (const int64_t dim : {8, 127, 5000}) {
    const Array table = normal(DType::float32, {9, dim}, 1);
    const Array ids = integers(DType::int32, {20}, 1, -1, 9);
    const Array expected = generate(DType::bfloat16, {20, dim}, [&](int64_t i) {
      return ids[i / dim] < 0 ? 0 : table[static_cast<int64_t>(ids[i / dim]) * dim + i % dim];
    });
    const Scenario scenario = [&](Trial& trial) {
      const View from = trial.input(table);
      const View at = trial.input(ids);
      const MutableView out = trial.output(DType::bfloat16, {20, dim});
      trial.run([&](const Context& context) { rows::gather(from, at, out, {}, context); });
    };
    hold_to_promises(device(), scenario,
                     [&](const Outputs& out) { EXPECT_TRUE(out[0] == expected); });
  }
}

Scenario scattering(const Array& table, const Array& ids, const Array& source,
                    const rows::ScatterOptions& options = {}) {
  return [=](Trial& trial) {
    const MutableView to = trial.in_place(table);
    const View at = trial.input(ids, Strides::any);
    const View from = trial.input(source);
    trial.run(rows::scatter_workspace(to, at, from, options),
              [&](const Context& context) { rows::scatter(to, at, from, options, context); });
  };
}

Array scattered(Array table, const Array& ids, const Array& source) {
  const int64_t bytes = table.shape[1] * size_of(table.dtype);
  for (int64_t i = 0; i < ids.size(); ++i) {
    if (const auto id = static_cast<int64_t>(ids[i]); id >= 0 && id < table.shape[0])
      std::copy_n(source.bytes.begin() + i * bytes, bytes, table.bytes.begin() + id * bytes);
  }
  return table;
}

void expect_scatter(Device device, const Dims& shape, const Array& ids, bool unique = false) {
  SCOPED_TRACE(text(shape, " at ", ids.shape));
  const Array table = normal(DType::float32, shape, 1);
  const Array source = random_bits(DType::float32, with_dim(ids.shape, shape[1]));
  const Array expected = scattered(table, ids, source);
  for (const rows::Path path : paths) {
    hold_to_promises(device, scattering(table, ids, source, {unique, path}),
                     [&](const Outputs& out) { EXPECT_TRUE(out[0] == expected); });
  }
}

HOTLOOP_TEST_ON_EACH_DEVICE(Scatter);

TEST_P(Scatter, LetsTheLastOfEachIdWinAtAnyWidth) {
  for (const int64_t dim : {0, 1, 8, 36, 127, 128, 1157, 2100})
    expect_scatter(device(), {150, dim}, integers(DType::int32, {333}, 1, -9, 150));
  expect_scatter(device(), {3, 70000}, integers(DType::int64, {4}, 2, 0, 3));
}

TEST_P(Scatter, TakesIdsOfAnyShape) {
  for (const Dims& shape : {Dims{}, Dims{0}, Dims{1}, Dims{4, 3, 5}, Dims{98281}})
    expect_scatter(device(), {50000, 4}, integers(DType::int64, shape, 1, 0, 50000));
  expect_scatter(device(), {2, 4}, Array(DType::int32, {100000}));
}

TEST_P(Scatter, NeedsNoWorkspaceForUniqueIds) {
  const Array ids = generate(DType::int32, {500}, [](int64_t i) { return i * 7 % 600 - 1; });
  expect_scatter(device(), {600, 36}, ids, true);
  Trial trial({device()});
  EXPECT_EQ(rows::scatter_workspace(trial.output(DType::float32, {600, 2}), trial.input(ids),
                                    trial.output(DType::float32, {500, 2}), {.unique = true}),
            0);
}

TEST_P(Scatter, KeepsAFalsePromiseToTheRepeatedRow) {
  const Array table = normal(DType::float32, {4, 64}, 1);
  const Array source = normal(DType::float32, {4, 64}, 2);
  const Array ids({4}, std::vector<int32_t>{1, 0, 1, 3});
  hold_to_isolation(device(), scattering(table, ids, source),
                    scattering(table, ids, source, {.unique = true}), 1);
}

TEST_P(Scatter, WritesMoreThanTheCacheHolds) {
  const Array table = normal(DType::float32, {3000, 128}, 1);
  const Array ids = integers(DType::int32, {40000}, 1, -1, 3000);
  const Array source = random_bits(DType::float32, {40000, 128});
  EXPECT_TRUE(run_once({.device = device(), .mode = Mode::own_workspace},
                       scattering(table, ids, source))[0] == scattered(table, ids, source));
}

TEST_P(Scatter, RefusesBadArguments) {
  hold_to_refusals(
      device(), "rows.scatter",
      scattering(normal(DType::float32, {9, 4}, 1), integers(DType::int32, {6}, 1, 0, 9),
                 normal(DType::float32, {6, 4}, 2)));
}

TEST_P(Scatter, ReportsAnIdPastTheTable) {
  const Array table = normal(DType::float32, {8, 4}, 1);
  const Array ids({5}, std::vector<int32_t>{1, -1, 8, 3, 8});
  const Array source = normal(DType::float32, {5, 4}, 2);
  for (const rows::Path path : paths) {
    hold_to_fault(device(), "rows.scatter: ids[2] is 8, out of range for 8 rows",
                  scattering(table, ids, source, {.path = path}), [&](const Outputs& out) {
                    EXPECT_TRUE(out[0] == scattered(table, ids, source));
                  });
  }
}

}  // namespace
}  // namespace hotloop::test
