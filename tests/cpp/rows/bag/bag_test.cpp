#include <cmath>

#include "core/text.hpp"
#include "harness/promises.hpp"
#include "hotloop/rows.hpp"
#include "rows/bag/backward.hpp"
#include "rows/reals.hpp"

namespace hotloop::test {
namespace {

struct Bags {
  Array table;
  Array ids;
  std::vector<int64_t> offsets;
  rows::Mode mode = rows::Mode::sum;
  std::optional<Array> weights = {};
  DType out_type = DType::float32;
  bool last_is_implied = false;  ///< The last of `offsets` is then not passed.

  View offsets_in(Trial& trial) const {
    const std::vector<int64_t> given(offsets.begin(), offsets.end() - (last_is_implied ? 1 : 0));
    return trial.input(Array({std::ssize(given)}, given), Strides::any);
  }

  void operator()(Trial& trial) const {
    const View from = trial.input(table);
    const View at = trial.input(ids, Strides::any);
    const View bounds = offsets_in(trial);
    const MutableView out = trial.output(out_type, {std::ssize(offsets) - 1, table.shape[1]});
    rows::BagOptions options{.mode = mode, .last_offset_implied = last_is_implied};
    if (weights) options.weights = trial.input(*weights, Strides::any);
    if (mode == rows::Mode::max)
      options.winners = trial.output(DType::int64, {std::ssize(offsets) - 1, table.shape[1]});
    trial.run(rows::bag_workspace(from, at, bounds, out, options),
              [&](const Context& context) { rows::bag(from, at, bounds, out, options, context); });
  }

  void expect_bag(const Outputs& out, int64_t bag) const {
    const int64_t dim = table.shape[1];
    for (int64_t column = 0; column < dim; ++column) {
      double sum = 0, size = 0, count = 0, best = 0, winner = -1;
      for (int64_t i = offsets[bag]; i < offsets[bag + 1]; ++i) {
        if (ids[i] < 0) continue;
        const double value =
            table[static_cast<int64_t>(ids[i]) * dim + column] * (weights ? (*weights)[i] : 1);
        if (count == 0 || value > best) best = value, winner = ids[i];
        sum += value;
        size += std::abs(value);
        ++count;
      }
      const double divisor = mode == rows::Mode::mean ? std::max(count, 1.0) : 1;
      const double exact = mode == rows::Mode::max ? best : sum / divisor;
      const double precision = (out_type == DType::float64 ? 2e-16 : 1e-7) * std::sqrt(count + 4);
      ASSERT_NEAR(out[0][bag * dim + column], exact,
                  precision * size / divisor + rounding_of(out_type) * (std::abs(exact) + 1e-4));
      ASSERT_TRUE(mode != rows::Mode::max || out[1][bag * dim + column] == winner);
    }
  }

  void expect_all(Device device) const {
    SCOPED_TRACE(
        text(table.dtype, table.shape, " to ", out_type, ", mode ", static_cast<int>(mode)));
    hold_to_promises(device, *this, [&](const Outputs& out) {
      for (int64_t bag = 0; bag + 1 < std::ssize(offsets); ++bag) expect_bag(out, bag);
    });
  }
};

constexpr rows::Mode modes[] = {rows::Mode::sum, rows::Mode::mean, rows::Mode::max};

HOTLOOP_TEST_ON_EACH_DEVICE(Bag);

TEST_P(Bag, PoolsShortAndLongBagsOfAnyWidth) {
  for (const int64_t dim : {0, 1, 4, 8, 16, 33, 36, 127, 129, 300}) {
    for (const rows::Mode mode : modes) {
      const Array table = normal(DType::float32, {50, dim}, 1);
      Array ids = integers(DType::int32, {1500}, 2, -5, 50);
      ids.set(3, -1);
      Bags{table, ids, {0, 0, 3, 4, 200, 1500, 1500}, mode}.expect_all(device());
      ids = integers(DType::int64, {70}, 2, -5, 50);
      ids.set(69, 50);  // It is in no bag.
      Bags{table, ids, {2, 3, 3, 10, 43, 68}, mode}.expect_all(device());
    }
  }
}

TEST_P(Bag, TakesNoBagsNoIdsAndManyBags) {
  const Array table = normal(DType::float32, {50, 4}, 1);
  Bags{table, Array(DType::int32, {3}), {1}}.expect_all(device());
  Bags{table, Array(DType::int32, {0}), {0, 0, 0}}.expect_all(device());
  std::vector<int64_t> offsets;
  for (int64_t offset = 0; offset <= 98281; offset += 29) offsets.push_back(offset);
  Bags{table, integers(DType::int32, {98281}, 2, 0, 50), offsets}.expect_all(device());
}

TEST_P(Bag, GivesABagTheSameBitsWhateverItsNeighbours) {
  // Around the length of a stretch, and long enough for a tree of three levels.
  std::vector<int64_t> offsets{0};
  for (const int length : {127, 128, 129, 0, 0, 257, 1, 4097, 3, 140000, 256, 0})
    offsets.push_back(offsets.back() + length);
  const Array ids = integers(DType::int32, {offsets.back()}, 2, -5, 50);
  for (const rows::Mode mode : modes) {
    Bags bags{normal(DType::float32, {50, 4}, 1), ids, offsets, mode};
    bags.expect_all(device());
    const Array all = run_once({device()}, bags)[0];
    for (const int64_t bag : {2, 7, 9}) {
      bags.ids = generate(DType::int32, {offsets[bag + 1] - offsets[bag]},
                          [&](int64_t i) { return ids[offsets[bag] + i]; });
      bags.offsets = {0, bags.ids.size()};
      EXPECT_EQ(run_once({device()}, bags)[0].item(0), all.item(bag));
    }
  }
}

// A GPU has a pass of its own for these. It must leave the long bags' neighbours to the usual one.
TEST_P(Bag, GivesVeryManyShortBagsTheBitsThatFewGet) {
  constexpr int64_t many = 33'001, few = 3000;
  std::vector<int64_t> offsets{0};
  for (int64_t bag = 0; bag < many; ++bag)
    offsets.push_back(offsets.back() + (bag == 2048      ? 900
                                        : bag % 701 == 0 ? 16 + bag % 2
                                                         : bag % 5));
  const Array ids = integers(DType::int32, {offsets.back()}, 2, -5, 50);
  for (const auto& [dim, dtype, mode] : {std::tuple{1, DType::float64, rows::Mode::sum},
                                         {3, DType::float32, rows::Mode::mean},
                                         {12, DType::bfloat16, rows::Mode::sum}}) {
    Bags bags{normal(dtype, {50, dim}, 1), ids, offsets, mode};
    const Outputs all = run_once({device()}, bags);
    for (int64_t bag = 0; bag < many; ++bag) bags.expect_bag(all, bag);
    bags.offsets.resize(few + 1);
    const Array some = run_once({device()}, bags)[0];
    for (int64_t bag = 0; bag < few; ++bag) ASSERT_EQ(some.item(bag), all[0].item(bag)) << bag;
  }
}

TEST_P(Bag, ReportsFaultsAmongVeryManyShortBags) {
  constexpr int64_t many = 33'001;
  Bags bags{normal(DType::float32, {9, 1}, 1), integers(DType::int32, {many}, 2, 0, 9), {}};
  for (int64_t offset = 0; offset <= many; ++offset) bags.offsets.push_back(offset);
  const auto expect_fault = [&](const std::string& message) {
    hold_to_fault(device(), message, bags, [&](const Outputs& out) {
      bags.expect_bag(out, 4998);
      EXPECT_TRUE(std::isnan(out[0][5000]));
    });
  };
  bags.offsets[5000] = -7;
  expect_fault(
      "rows.bag: offsets[5000] is -7, but offsets must lie between 0 and the number of ids, and "
      "never fall");
  bags.offsets[5000] = 5000;
  bags.ids.set(5000, 9);
  expect_fault("rows.bag: ids[5000] is 9, out of range for 9 rows");
}

TEST_P(Bag, WeighsAndConvertsAnyPairOfTypes) {
  for (const DType from : reals) {
    for (const DType to : reals) {
      Bags bags{normal(from, {50, 12}, 1), integers(DType::int32, {40}, 2, -5, 50), {0, 9, 40}};
      bags.out_type = to;
      bags.weights = normal(from, {40}, 3);
      bags.expect_all(device());
      bags.weights.reset();
      bags.mode = rows::Mode::max;
      bags.expect_all(device());
    }
  }
}

TEST_P(Bag, PropagatesNaNInAMaximum) {
  const Array table({3, 1}, std::vector<float>{5, not_a_number<float>, -infinity<float>});
  const Array ids({6}, std::vector<int32_t>{0, 1, 1, 0, 2, 2});
  const Array offsets({4}, std::vector<int32_t>{0, 2, 4, 6});
  const Outputs with_winners =
      run_once({device()}, Bags{table, ids, {0, 2, 4, 6}, rows::Mode::max});
  const Outputs without = run_once({device()}, [&](Trial& trial) {
    rows::bag(trial.input(table), trial.input(ids), trial.input(offsets),
              trial.output(DType::float32, {3, 1}), {rows::Mode::max}, {trial.stream()});
  });
  for (const Array& out : {with_winners[0], without[0]}) {
    EXPECT_TRUE(std::isnan(out[0]) && std::isnan(out[1]));
    EXPECT_EQ(out[2], -infinity<double>);
  }
}

TEST_P(Bag, RefusesBadArguments) {
  Bags bags{normal(DType::float32, {9, 4}, 1), integers(DType::int32, {6}, 2, 0, 9), {0, 2, 6}};
  bags.weights = normal(DType::float32, {6}, 3);
  hold_to_refusals(device(), "rows.bag", bags);
  bags.mode = rows::Mode::mean;
  EXPECT_THAT([&] { run_once({device()}, bags); },
              throws<ValueError>("weights go only with mode sum"));
}

TEST_P(Bag, ReportsBadOffsetsAndIds) {
  Bags bags{normal(DType::float32, {9, 4}, 1), integers(DType::int32, {600}, 2, 0, 9), {}};
  const auto expect_fault = [&](const std::string& message) {
    hold_to_fault(device(), message, bags, [&](const Outputs& out) {
      bags.expect_bag(out, 0);
      EXPECT_TRUE(std::isnan(out[0][4]));
    });
  };
  for (const int64_t offset : {int64_t{-1'000'000'000'000}, int64_t{1}, int64_t{601}}) {
    bags.offsets = {0, 2, offset, 600};
    expect_fault(text("rows.bag: offsets[2] is ", offset,
                      ", but offsets must lie between 0 and the number of ids, and never fall"));
  }
  bags.offsets = {0, 2, 600};
  bags.ids.set(401, 9);
  bags.ids.set(590, 10);
  expect_fault("rows.bag: ids[401] is 9, out of range for 9 rows");
}

Array gradient_of(Device device, const Bags& bags, const Array& upstream) {
  return run_once({device}, [&](Trial& trial) {
    rows::BagOptions options{.mode = bags.mode, .last_offset_implied = bags.last_is_implied};
    if (bags.weights) options.weights = trial.input(*bags.weights, Strides::any);
    rows::bag_backward(trial.in_place(bags.table), trial.input(bags.ids, Strides::any),
                       bags.offsets_in(trial), trial.input(upstream), options, {trial.stream()});
  })[0];
}

TEST_P(Bag, GivesEachIdItsBagsGradient) {
  constexpr int64_t length = 9, dim = 4;
  // A GPU takes short bags and long ones differently. Some ids are padding, and some in no bag.
  for (const int64_t count : {200, 5000}) {
    for (const rows::Mode mode : {rows::Mode::sum, rows::Mode::mean}) {
      Bags bags{normal(DType::float64, {length, dim}, 1),
                integers(DType::int32, {count}, 2, -2, length),
                {3, 4, 4, 90, count - 5},
                mode};
      if (mode == rows::Mode::sum) bags.weights = normal(DType::float32, {count}, 3);
      const Array upstream = normal(DType::float32, {4, dim}, 4);
      Array expected = bags.table;
      for (int64_t bag = 0; bag < 4; ++bag) {
        std::vector<int64_t> members;
        for (int64_t i = bags.offsets[bag]; i < bags.offsets[bag + 1]; ++i) {
          if (bags.ids[i] >= 0) members.push_back(i);
        }
        for (const int64_t i : members) {
          const double weight = bags.weights ? (*bags.weights)[i] : 1.0 / std::ssize(members);
          for (int64_t column = 0; column < dim; ++column) {
            const int64_t at = static_cast<int64_t>(bags.ids[i]) * dim + column;
            expected.set(at, expected[at] + weight * upstream[bag * dim + column]);
          }
        }
      }
      const Array found = gradient_of(device(), bags, upstream);
      for (int64_t i = 0; i < length * dim; ++i) EXPECT_NEAR(found[i], expected[i], 1e-10);
    }
  }
}

TEST_P(Bag, ListsASparseGradientWithEachSumInItsRowsFirstEntry) {
  const Array ids({6}, std::vector<int32_t>{4, 1, -1, 4, 2, 4}),
      offsets({3}, std::vector<int32_t>{0, 2, 6});
  for (const bool pools : {false, true}) {
    const Scenario scenario = [&](Trial& trial) {
      const MutableView keys = trial.output(DType::int64, {6}),
                        values = trial.output(DType::float32, {6, 1});
      const View upstream = trial.input(
          generate(DType::float32, {pools ? 2 : 6, 1}, [](int64_t i) { return 1 << i; }));
      rows::sparse_gradient(keys, values, 9, trial.input(ids),
                            pools ? std::optional(trial.input(offsets)) : std::nullopt, upstream,
                            {.ids = {.padding = 2}}, {trial.stream()});
    };
    const Outputs out = run_once({device(), 0xFF, Placement::awkward}, scenario);
    EXPECT_THAT(out[0].as<int64_t>(), testing::ElementsAre(1, 4, 4, 4, 4, 4));
    EXPECT_THAT(out[1].as<float>(),
                testing::ElementsAre(pools ? 1 : 2, pools ? 5 : 41, 0, 0, 0, 0));
  }
}

TEST_P(Bag, EndsTheLastBagWithTheIdsIfItsOffsetIsImplied) {
  const Array table = normal(DType::float32, {9, 4}, 1);
  const Array ids = integers(DType::int32, {70}, 2, -2, 9);
  for (const std::vector<int64_t>& offsets : {std::vector<int64_t>{0, 3, 70}, {5, 70, 70}, {70}}) {
    const Bags listed{table, ids, offsets, rows::Mode::mean};
    Bags implied = listed;
    implied.last_is_implied = true;
    implied.expect_all(device());
    const Array upstream = normal(DType::float32, {std::ssize(offsets) - 1, 4}, 3);
    const Array found = gradient_of(device(), implied, upstream);
    const Array expected = gradient_of(device(), listed, upstream);
    for (int64_t i = 0; i < table.size(); ++i) EXPECT_EQ(found[i], expected[i]);
  }
}

TEST_P(Bag, KeepsItsGradientWithinTheArraysWhateverTheOffsets) {
  const Bags bags{normal(DType::float32, {9, 4}, 1),
                  integers(DType::int64, {600}, 2, -3, 12),
                  {400, -1'000'000'000'000, 700, 5},
                  rows::Mode::mean};
  const Array found = gradient_of(device(), bags, normal(DType::float32, {3, 4}, 3));
  for (int64_t i = 0; i < found.size(); ++i) EXPECT_TRUE(std::isfinite(found[i]));
}

}  // namespace
}  // namespace hotloop::test
