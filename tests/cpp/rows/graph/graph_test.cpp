#include "hotloop/rows/graph.hpp"

#include <cmath>

#include "core/text.hpp"
#include "harness/promises.hpp"

namespace hotloop::test {
namespace {

using rows::Reduce;

constexpr Reduce reductions[] = {Reduce::sum, Reduce::mean, Reduce::max, Reduce::min};
constexpr int64_t nodes = 30, edges = 700;

// Half of the edges lead to node 3, none to the last node, and a few are left out.
Array hub_index(unsigned seed) {
  Array index = integers(DType::int64, {edges}, seed, -2, nodes - 1);
  for (int64_t i = 0; i < edges; i += 2) index.set(i, 3);
  return index;
}

void expect_near(const Array& found, const std::vector<double>& expected) {
  const double tolerance = found.dtype == DType::float64   ? 1e-12
                           : found.dtype == DType::float32 ? 2e-5
                                                           : 0x1p-7;
  for (int64_t i = 0; i < found.size(); ++i)
    ASSERT_NEAR(found[i], expected[i], tolerance * (1 + std::abs(expected[i]))) << i;
}

// Its terms are small integers, so they are exact in every type, and often tie.
struct Graph {
  Reduce reduce;
  int64_t dim;
  int64_t heads;  ///< 0 for no weights.
  DType dtype = DType::float32;
  bool picks = true;
  Array index = hub_index(1);
  Array senders = integers(DType::int32, {edges}, 2, 0, 4);
  Array source = integers(dtype, {picks ? 5 : edges, dim}, 3, -4, 5);
  Array weights = integers(dtype, heads > 1 ? Dims{edges, heads} : Dims{edges}, 4, -3, 4);
  Array upstream = normal(dtype, {nodes, dim}, 5);

  DType real() const { return dtype == DType::float64 ? dtype : DType::float32; }
  Dims counted() const { return {nodes, reduce == Reduce::mean ? 1 : dim}; }

  rows::AggregateOptions options_in(Trial& trial) const {
    rows::AggregateOptions options{reduce};
    if (picks) options.source_ids = trial.input(senders, Strides::any);
    if (heads > 0) options.weights = trial.input(weights);
    return options;
  }

  Scenario forward(bool counts) const {
    return [this, counts](Trial& trial) {
      const View from = trial.input(source), to = trial.input(index, Strides::any);
      const MutableView out = trial.output(dtype, {nodes, dim});
      rows::AggregateOptions options = options_in(trial);
      if (counts && reduce != Reduce::sum) options.counts = trial.output(real(), counted());
      trial.run(rows::aggregate_workspace(from, to, out, options),
                [&](const Context& context) { rows::aggregate(from, to, out, options, context); });
    };
  }

  Scenario backward(const Outputs& earlier) const {
    return [this, earlier](Trial& trial) {
      const View from = trial.input(source), to = trial.input(index, Strides::any);
      const View out = trial.input(earlier[0]), above = trial.input(upstream);
      rows::AggregateOptions options = options_in(trial);
      if (reduce != Reduce::sum) {
        const View counts = trial.input(earlier[1]);
        options.counts = MutableView(const_cast<void*>(counts.data), counts.dtype, counts.shape,
                                     counts.strides, counts.device);
      }
      rows::AggregateGradients gradients{trial.output(dtype, source.shape)};
      if (heads > 0) gradients.weights = trial.output(dtype, weights.shape);
      trial.run(rows::aggregate_backward_workspace(from, to, out, above, gradients, options),
                [&](const Context& context) {
                  rows::aggregate_backward(from, to, out, above, gradients, options, context);
                });
    };
  }

  // Calls `visit(result's element, source's element, weight's element, weight)` for each term.
  template <class Visit>
  void for_each_term(Visit visit) const {
    for (int64_t i = 0; i < edges; ++i) {
      for (int64_t j = 0; j < dim && index[i] >= 0 && index[i] < nodes; ++j) {
        const int64_t head = heads > 1 ? i * heads + j / (dim / heads) : i;
        visit(static_cast<int64_t>(index[i]) * dim + j,
              (picks ? static_cast<int64_t>(senders[i]) : i) * dim + j, head,
              heads > 0 ? weights[head] : 1);
      }
    }
  }

  std::vector<double> results(std::vector<double>& counts) const {
    std::vector<double> out(nodes * dim);
    counts.assign(nodes * dim, 0);
    for_each_term([&](int64_t to, int64_t from, int64_t, double weight) {
      const double term = weight * source[from];
      if (reduce <= Reduce::mean) {
        out[to] += term;
      } else if (counts[to] == 0 || (reduce == Reduce::max ? term > out[to] : term < out[to])) {
        out[to] = term;
        counts[to] = 0;
      }
      counts[to] += reduce <= Reduce::mean || term == out[to] ? 1 : 0;
    });
    for (int64_t i = 0; i < nodes * dim && reduce == Reduce::mean; ++i)
      out[i] /= std::max(counts[i], 1.0);
    return out;
  }

  void expect_all(Device device) const {
    SCOPED_TRACE(
        text(dtype, source.shape, ", ", heads, " heads, reduce ", static_cast<int>(reduce)));
    std::vector<double> counts, for_source(source.size()), for_weights(weights.size());
    const std::vector<double> out = results(counts);
    for_each_term([&](int64_t to, int64_t from, int64_t head, double weight) {
      if (reduce >= Reduce::max && weight * source[from] != out[to]) return;
      const double share = upstream[to] / (reduce == Reduce::sum ? 1 : counts[to]);
      for_source[from] += share * weight;
      for_weights[head] += share * source[from];
    });
    hold_to_promises(device, forward(true),
                     [&](const Outputs& found) { expect_near(found[0], out); });
    expect_near(run_once({device, 0xFF}, forward(false))[0], out);
    hold_to_promises(device, backward(run_once({device}, forward(true))),
                     [&](const Outputs& found) {
                       expect_near(found[0], for_source);
                       if (heads > 0) expect_near(found[1], for_weights);
                     });
  }
};

HOTLOOP_TEST_ON_EACH_DEVICE(Aggregate);

TEST_P(Aggregate, ReducesAndDifferentiatesAnyWidthAndHeads) {
  for (const Reduce reduce : reductions) {
    for (const auto& [dim, heads] : {std::pair{1, 0}, {3, 1}, {24, 3}, {24, 4}, {140, 1}})
      Graph{reduce, dim, heads}.expect_all(device());
  }
}

TEST_P(Aggregate, TakesEveryTypeAndARowForEachEdge) {
  for (const Reduce reduce : reductions) {
    Graph{reduce, 8, 2, DType::bfloat16, false}.expect_all(device());
    Graph{reduce, 4, 2, DType::float64}.expect_all(device());
    Graph{reduce, 3, 1, DType::bfloat16}.expect_all(device());
    Graph{reduce, 5, 0, DType::float64, reduce != Reduce::sum}.expect_all(device());
  }
}

TEST_P(Aggregate, TakesAWeightForEachColumn) {
  for (const Reduce reduce : reductions) {
    Graph{reduce, 37, 37}.expect_all(device());
    Graph{reduce, 3, 3, DType::float64}.expect_all(device());
    Graph{reduce, 18, 18, DType::bfloat16, false}.expect_all(device());
  }
}

TEST_P(Aggregate, AveragesVeryManyEdgesIntoAFewNodes) {
  const Array index = integers(DType::int32, {50001}, 1, -1, 7);
  const Array source = integers(DType::float32, {index.size(), 2}, 2, 0, 5);
  std::vector<double> means(2 * nodes), counts(nodes);
  for (int64_t i = 0; i < source.size(); ++i) {
    const auto node = static_cast<int64_t>(index[i / 2]);
    if (node >= 0) means[2 * node + i % 2] += source[i], counts[node] += 0.5;
  }
  for (int64_t i = 0; i < 2 * nodes; ++i) means[i] /= std::max(counts[i / 2], 1.0);
  const Scenario averaging = [&](Trial& trial) {
    const View terms = trial.input(source), to = trial.input(index);
    const MutableView out = trial.output(source.dtype, {nodes, 2});
    const rows::AggregateOptions options{Reduce::mean};
    trial.run(rows::aggregate_workspace(terms, to, out, options),
              [&](const Context& context) { rows::aggregate(terms, to, out, options, context); });
  };
  hold_to_promises(device(), averaging, [&](const Outputs& out) { expect_near(out[0], means); });
}

TEST_P(Aggregate, ReportsABadIndexAndSpoilsOnlyTheRowOfABadSourceId) {
  for (const Reduce reduce : {Reduce::sum, Reduce::max}) {
    Graph graph{reduce, 8, 0};
    std::vector<double> counts;
    graph.index.set(5, nodes);
    hold_to_fault(device(), "rows.aggregate: index[5] is 30, out of range for 30 rows",
                  graph.forward(true),
                  [&](const Outputs& out) { expect_near(out[0], graph.results(counts)); });
    graph.index.set(5, 3);
    const Array sound = run_once({device()}, graph.forward(true))[0];
    graph.senders.set(5, -1);
    hold_to_fault(device(),
                  "rows.aggregate: source_ids[5] is -1, out of range for 5 rows of source",
                  graph.forward(true), [&](const Outputs& out) {
                    for (int64_t i = 0; i < sound.size(); ++i)
                      EXPECT_TRUE(i / 8 == 3 ? std::isnan(out[0][i]) : out[0][i] == sound[i]);
                  });
  }
}

TEST_P(Aggregate, RefusesBadArguments) {
  const Graph graph{Reduce::max, 8, 2};
  hold_to_refusals(device(), "rows.aggregate", graph.forward(true));
  hold_to_refusals(device(), "rows.aggregate_backward",
                   graph.backward(run_once({device()}, graph.forward(true))));
  EXPECT_THAT([&] { run_once({device()}, Graph{Reduce::sum, 8, 3}.forward(false)); },
              throws<ValueError>("3 heads, which must divide"));
}

Scenario softmax_of(const Array& scores, const Array& index) {
  return [=](Trial& trial) {
    const View from = trial.input(scores), to = trial.input(index, Strides::any);
    const MutableView out = trial.output(scores.dtype, scores.shape);
    trial.run(rows::segment_softmax_workspace(from, to, nodes), [&](const Context& context) {
      rows::segment_softmax(from, to, nodes, out, context);
    });
  };
}

HOTLOOP_TEST_ON_EACH_DEVICE(SegmentSoftmax);

TEST_P(SegmentSoftmax, NormalisesEachNodesEdgesAndDifferentiates) {
  const Array index = hub_index(1);
  for (const auto& [dtype, heads] : {std::pair{DType::float32, 1},
                                     {DType::float32, 8},
                                     {DType::float64, 5},
                                     {DType::bfloat16, 4}}) {
    Array scores = normal(dtype, {edges, heads}, 2, 3);
    scores.set(0, 500);
    scores.set(2 * heads, -infinity<double>);
    const Array upstream = normal(dtype, scores.shape, 3);
    const auto over_node = [&, heads = heads](auto term, auto result) {
      std::vector<double> sums(nodes * heads), found(scores.size());
      const auto node = [&](int64_t i) {
        return static_cast<int64_t>(index[i / heads]) * heads + i % heads;
      };
      for (int64_t i = 0; i < scores.size(); ++i) {
        if (node(i) >= 0) sums[node(i)] += term(i);
      }
      for (int64_t i = 0; i < scores.size(); ++i)
        found[i] = node(i) >= 0 ? result(i, sums[node(i)]) : 0;
      return found;
    };
    const auto power = [&](int64_t i) { return std::exp(scores[i]); };
    hold_to_promises(device(), softmax_of(scores, index), [&](const Outputs& out) {
      expect_near(out[0], over_node(power, [&](int64_t i, double sum) { return power(i) / sum; }));
    });

    const Array y = run_once({device()}, softmax_of(scores, index))[0];
    const Scenario backward = [&](Trial& trial) {
      const View out = trial.input(y), to = trial.input(index), above = trial.input(upstream);
      const MutableView gradient = trial.output(y.dtype, y.shape);
      trial.run(rows::segment_softmax_workspace(out, to, nodes), [&](const Context& context) {
        rows::segment_softmax_backward(out, to, nodes, above, gradient, context);
      });
    };
    hold_to_promises(device(), backward, [&](const Outputs& out) {
      expect_near(out[0],
                  over_node([&](int64_t i) { return y[i] * upstream[i]; },
                            [&](int64_t i, double sum) { return y[i] * (upstream[i] - sum); }));
    });
  }
}

TEST_P(SegmentSoftmax, RefusesBadArgumentsAndReportsABadIndex) {
  const Array scores = normal(DType::float32, {edges, 2}, 2);
  Array index = hub_index(1);
  hold_to_refusals(device(), "rows.segment_softmax", softmax_of(scores, index));
  index.set(5, nodes);
  hold_to_fault(device(), "rows.segment_softmax: index[5] is 30, out of range for 30 rows",
                softmax_of(scores, index), [](const Outputs& out) {
                  for (int64_t i = 0; i < out[0].size(); ++i)
                    EXPECT_EQ(std::isnan(out[0][i]), i / 2 == 5);
                });
}

}  // namespace
}  // namespace hotloop::test
