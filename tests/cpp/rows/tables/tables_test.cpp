#include "hotloop/rows/tables.hpp"

#include <cmath>
#include <map>
#include <numeric>

#include "core/text.hpp"
#include "harness/promises.hpp"

namespace hotloop::test {
namespace {

using rows::Optimizer;

constexpr Optimizer optimizers[] = {Optimizer::sgd, Optimizer::adagrad, Optimizer::rowwise_adagrad,
                                    Optimizer::adam};

// A batch in which the first bag is long, the last table's rows are all frequent, and some ids are
// padding.
struct Model {
  std::vector<Array> tables;
  std::vector<Array> states;
  std::vector<int64_t> features;
  int64_t samples;
  std::vector<int64_t> offsets{0};
  std::vector<int32_t> ids;
  std::optional<Array> weights;
  Array upstream{DType::float32, {}};
  rows::UpdateOptions options;

  Model(const std::vector<int64_t>& dims, Optimizer optimizer, DType dtype = DType::float32,
        int64_t samples = 40)
      : features(dims.size()), samples(samples), options{.optimizer = optimizer, .lr = 0.25} {
    std::iota(features.begin(), features.end(), 0);
    features.push_back(0);
    const DType real = dtype == DType::float64 ? dtype : DType::float32;
    for (const int64_t dim : dims) {
      const int64_t length = tables.size() + 1 == dims.size() ? 1 : 50;
      tables.push_back(normal(dtype, {length, dim}, 1 + tables.size()));
      const Dims shape = optimizer == Optimizer::rowwise_adagrad
                             ? Dims{length}
                             : Dims{length, dim * (optimizer == Optimizer::adam ? 2 : 1)};
      if (optimizer != Optimizer::sgd)
        states.push_back(generate(real, shape, [](int64_t i) { return 1 + i % 3; }));
    }
    std::mt19937 random(1);
    for (int64_t bag = 0; bag < std::ssize(features) * samples; ++bag) {
      for (int64_t left = bag == 0 ? 300 : random() % 12; left > 0; --left)
        ids.push_back(random() % 9 == 0 ? -1 : random() % table_of(bag).shape[0]);
      offsets.push_back(std::ssize(ids));
    }
    upstream = normal(dtype, {samples, column_of(std::ssize(features))}, 9);
  }

  const Array& table_of(int64_t bag) const { return tables[features[bag / samples]]; }

  int64_t column_of(int64_t feature) const {
    int64_t column = 0;
    for (int64_t f = 0; f < feature; ++f) column += tables[features[f]].shape[1];
    return column;
  }

  // Calls `visit(i, table, row's first element, output's first element, factor)` for each term.
  template <class Visit>
  void for_each_term(Visit visit) const {
    for (int64_t bag = 0; bag + 1 < std::ssize(offsets); ++bag) {
      const auto counts = [&](int32_t id) { return id >= 0 && id < table_of(bag).shape[0]; };
      const auto count = std::count_if(&ids[offsets[bag]], &ids[0] + offsets[bag + 1], counts);
      for (int64_t i = offsets[bag]; i < offsets[bag + 1]; ++i) {
        const bool is_mean = options.lookup.bags.mode == rows::Mode::mean;
        if (!counts(ids[i])) continue;
        visit(i, features[bag / samples], ids[i],
              bag % samples * upstream.shape[1] + column_of(bag / samples),
              weights   ? (*weights)[i]
              : is_mean ? 1.0 / count
                        : 1);
      }
    }
  }

  struct Batch {
    View ids;
    View offsets;
    rows::TablesOptions options;
  };

  Batch batch_in(Trial& trial) const {
    Batch batch{trial.input(Array({std::ssize(ids)}, ids), Strides::any),
                trial.input(Array({std::ssize(offsets)}, offsets), Strides::any), options.lookup};
    batch.options.features = features;
    if (weights) batch.options.bags.weights = trial.input(*weights, Strides::any);
    return batch;
  }

  std::vector<View> tables_in(Trial& trial) const {
    std::vector<View> views;
    views.reserve(tables.size());
    for (const Array& table : tables) views.push_back(trial.input(table));
    return views;
  }

  void look_up(Trial& trial) const {
    const Batch batch = batch_in(trial);
    const std::vector<View> from = tables_in(trial);
    const MutableView out = trial.output(upstream.dtype, upstream.shape);
    trial.run(rows::bag_tables_workspace(from, batch.ids, batch.offsets, out, batch.options),
              [&](const Context& context) {
                rows::bag_tables(from, batch.ids, batch.offsets, out, batch.options, context);
              });
  }

  void differentiate(Trial& trial) const {
    const Batch batch = batch_in(trial);
    const std::vector<View> from = tables_in(trial);
    const View above = trial.input(upstream);
    const MutableView out = trial.output(DType::float32, {std::ssize(ids)}, Strides::any);
    trial.run(
        rows::weights_gradient_workspace(from, batch.ids, batch.offsets, above, out, batch.options),
        [&](const Context& context) {
          rows::weights_gradient(from, batch.ids, batch.offsets, above, out, batch.options,
                                 context);
        });
  }

  // Its outputs are the tables, the states and the step.
  void operator()(Trial& trial) const {
    const Batch batch = batch_in(trial);
    std::vector<MutableView> to, kept;
    to.reserve(tables.size());
    kept.reserve(states.size());
    for (const Array& table : tables) to.push_back(trial.in_place(table));
    for (const Array& state : states) kept.push_back(trial.in_place(state));
    const MutableView step = trial.in_place(Array({}, std::vector<int64_t>{4}));
    const View above = trial.input(upstream);
    rows::UpdateOptions own = options;
    own.lookup = batch.options;
    own.grad_scale = trial.input(Array({}, std::vector<float>{2}));
    trial.run(rows::update_tables_workspace(to, kept, step, batch.ids, batch.offsets, above, own),
              [&](const Context& context) {
                rows::update_tables(to, kept, step, batch.ids, batch.offsets, above, own, context);
              });
  }

  double tolerance() const {
    const DType dtype = upstream.dtype;
    return dtype == DType::float64   ? 1e-12
           : dtype == DType::float32 ? 2e-5
           : dtype == DType::float16 ? 0x1.1p-10
                                     : 0x1.1p-7;
  }

  void expect_near(const Array& found, const std::vector<double>& expected) const {
    for (int64_t i = 0; i < found.size(); ++i)
      ASSERT_NEAR(found[i], expected[i], tolerance() * (1 + std::abs(expected[i]))) << i;
  }

  void expect_updated(const Outputs& out) const {
    std::map<std::pair<int64_t, int64_t>, std::vector<double>> gradients;
    for_each_term([&](int64_t, int64_t table, int64_t row, int64_t first, double factor) {
      std::vector<double>& sum = gradients[{table, row}];
      sum.resize(tables[table].shape[1]);
      for (int64_t j = 0; j < std::ssize(sum); ++j) sum[j] += factor * upstream[first + j] / 2;
    });
    std::vector<std::vector<double>> expected;
    for (const auto* arrays : {&tables, &states}) {
      for (const Array& array : *arrays) {
        expected.emplace_back(array.size());
        for (int64_t i = 0; i < array.size(); ++i) expected.back()[i] = array[i];
      }
    }
    for (const auto& [place, g] : gradients) {
      const auto [table, row] = place;
      const int64_t dim = std::ssize(g);
      const double squares = std::inner_product(g.begin(), g.end(), g.begin(), 0.0);
      if (!std::isfinite(squares) || dim == 0) continue;
      double* const state = states.empty() ? nullptr : expected[tables.size() + table].data();
      if (options.optimizer == Optimizer::rowwise_adagrad) state[row] += squares / dim;
      for (int64_t j = 0; j < dim; ++j) {
        double change = g[j];
        if (options.optimizer == Optimizer::rowwise_adagrad) change /= std::sqrt(state[row]) + 1e-8;
        if (options.optimizer == Optimizer::adagrad)
          change /= std::sqrt(state[row * dim + j] += g[j] * g[j]) + 1e-8;
        if (options.optimizer == Optimizer::adam) {
          double &m = state[2 * row * dim + j], &v = state[(2 * row + 1) * dim + j];
          m = 0.9 * m + 0.1 * g[j];
          v = 0.999 * v + 0.001 * g[j] * g[j];
          change = std::sqrt(1 - std::pow(0.999, 5)) / (1 - std::pow(0.9, 5)) * m /
                   (std::sqrt(v) + 1e-8);
        }
        expected[table][row * dim + j] -= 0.25 * change;
      }
    }
    for (std::size_t i = 0; i < expected.size(); ++i) expect_near(out[i], expected[i]);
    EXPECT_EQ(out.back()[0], 5);
  }

  void expect_all(Device device) const {
    SCOPED_TRACE(
        text(upstream.dtype, upstream.shape, ", optimizer ", static_cast<int>(options.optimizer)));
    hold_to_promises(device, *this, [&](const Outputs& out) { expect_updated(out); });
  }
};

std::vector<std::vector<int64_t>> layouts() {
  return {{8, 4, 16}, {5, 0, 1, 33}, {128, 128}, {4, 260, 132}};
}

HOTLOOP_TEST_ON_EACH_DEVICE(Tables);

TEST_P(Tables, PoolsEachFeatureIntoItsColumnsAndDifferentiatesItsWeights) {
  for (const std::vector<int64_t>& dims : layouts()) {
    for (const DType dtype : {DType::float32, DType::bfloat16}) {
      Model model(dims, Optimizer::sgd, dtype);
      if (dtype == DType::float32) model.weights = normal(dtype, {std::ssize(model.ids)}, 3);
      std::vector<double> pooled(model.upstream.size()), dots(model.ids.size());
      model.for_each_term([&](int64_t i, int64_t table, int64_t row, int64_t first, double factor) {
        const Array& from = model.tables[table];
        for (int64_t j = 0; j < from.shape[1]; ++j) {
          pooled[first + j] += factor * from[row * from.shape[1] + j];
          dots[i] += model.upstream[first + j] * from[row * from.shape[1] + j];
        }
      });
      hold_to_promises(
          device(), [&](Trial& trial) { model.look_up(trial); },
          [&](const Outputs& out) { model.expect_near(out[0], pooled); });
      hold_to_promises(
          device(), [&](Trial& trial) { model.differentiate(trial); },
          [&](const Outputs& out) { model.expect_near(out[0], dots); });
    }
  }
}

TEST_P(Tables, UpdatesEachNamedRowOnceByEachOptimizer) {
  for (const std::vector<int64_t>& dims : layouts()) {
    for (const Optimizer optimizer : optimizers) Model(dims, optimizer).expect_all(device());
  }
}

TEST_P(Tables, UpdatesEveryTypeWithWeightsOrMeans) {
  for (const DType dtype : {DType::float64, DType::float16, DType::bfloat16}) {
    Model weighted({36, 8}, Optimizer::rowwise_adagrad, dtype),
        means({36, 8}, Optimizer::adam, dtype);
    weighted.weights = normal(dtype, {std::ssize(weighted.ids)}, 3);
    weighted.expect_all(device());
    means.options.lookup.bags.mode = rows::Mode::mean;
    means.expect_all(device());
  }
}

TEST_P(Tables, TakesNoSamplesAndMoreTablesThanOneLaunchDescribes) {
  Model({4, 4}, Optimizer::adagrad, DType::float32, 0).expect_all(device());
  const Model many(std::vector<int64_t>(230, 4), Optimizer::rowwise_adagrad, DType::float32, 4);
  many.expect_updated(run_once({device()}, many));
}

TEST_P(Tables, LeavesARowWhoseGradientIsNotFinite) {
  for (const Optimizer optimizer : optimizers) {
    Model model({4, 260, 8}, optimizer);
    model.upstream.set(2, not_a_number<double>);
    model.upstream.set(3 * model.upstream.shape[1] + 263, infinity<double>);
    model.expect_updated(run_once({device()}, model));
  }
}

TEST_P(Tables, SkipsABadIdAndUpdatesNothingAfterABadOffset) {
  Model model({8, 4}, Optimizer::adam);
  const int64_t place = model.offsets[model.samples + 9];
  model.ids[place] = 1;
  const std::string words = text(": ids[", place, "] is 1, out of range for its feature's table");
  hold_to_fault(device(), "rows.update_tables" + words, model,
                [&](const Outputs& out) { model.expect_updated(out); });
  hold_to_fault(
      device(), "rows.bag_tables" + words, [&](Trial& trial) { model.look_up(trial); },
      [&](const Outputs& out) {
        EXPECT_TRUE(std::isnan(out[0][9 * 20 + 8]) && !std::isnan(out[0][9 * 20]));
      });

  model.ids[place] = 0;
  model.offsets[7] = 2;
  hold_to_fault(device(),
                "rows.update_tables: offsets[7] is 2, but offsets must lie between 0 and the "
                "number of ids, and never fall",
                model, [&](const Outputs& out) {
                  EXPECT_EQ(Outputs(out.begin(), out.begin() + 2), model.tables);
                  EXPECT_EQ(Outputs(out.begin() + 2, out.end() - 1), model.states);
                  EXPECT_EQ(out.back()[0], 4);
                });
}

TEST_P(Tables, RefusesBadArguments) {
  Model model({8, 4}, Optimizer::adagrad);
  hold_to_refusals(device(), "rows.update_tables", model);
  hold_to_refusals(device(), "rows.bag_tables", [&](Trial& trial) { model.look_up(trial); });
  hold_to_refusals(device(), "rows.weights_gradient",
                   [&](Trial& trial) { model.differentiate(trial); });
  model.offsets.pop_back();
  EXPECT_THAT([&] { run_once({device()}, model); },
              throws<ValueError>("a multiple of the 3 features"));

  Trial trial({device()});
  const MutableView table = trial.output(DType::float32, {2, 4}),
                    step = trial.output(DType::int64, {});
  const MutableView twice[] = {table, table};
  const View none = trial.input(Array(DType::int32, {0})),
             zero = trial.input(Array(DType::int32, {1}));
  const View upstream = trial.input(Array(DType::float32, {0, 8}));
  EXPECT_THAT(
      [&] {
        rows::update_tables(twice, {}, step, none, zero, upstream, {.optimizer = Optimizer::sgd});
      },
      throws<ValueError>("tables[1] overlaps tables[0]"));
}

TEST_P(Tables, StartsUniformWithTheSameBitsOnEveryDevice) {
  const Scenario scenario = [](Trial& trial) {
    const MutableView table = trial.output(DType::float32, {400, 25});
    trial.run([&](const Context& context) { rows::initialize_table(table, 7, 3, context); });
  };
  hold_to_promises(device(), scenario, [&](const Outputs& out) {
    EXPECT_EQ(out, run_once({}, scenario));
    double squares = 0;
    for (const float value : out[0].as<float>()) {
      ASSERT_LE(std::abs(value), 0.05F);
      squares += value * value;
    }
    EXPECT_NEAR(squares / 10000, 0.05 * 0.05 / 3, 3e-5);
  });
}

}  // namespace
}  // namespace hotloop::test
