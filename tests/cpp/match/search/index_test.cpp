// The promises, for an Index. Its results are tested from Python.
#include "harness/promises.hpp"
#include "hotloop/match.hpp"

namespace hotloop::test {
namespace {

// Two thirds of the vectors are one vector, so a GPU both refines and sweeps.
match::Index some_index(Device device, match::Metric metric) {
  Array vectors = normal(DType::float32, {9000, 70}, 1);
  for (std::int64_t i = std::int64_t{3000} * 70; i < vectors.size(); ++i) vectors.set(i, 0.1);
  const Buffer there(device, vectors.size() * sizeof(float));
  copy(vectors.view(), there.view(DType::float32, {9000, 70}));
  return match::Index(there.view(DType::float32, {9000, 70}), metric);
}

HOTLOOP_TEST_ON_EACH_DEVICE(Index);

TEST_P(Index, Search) {
  for (const match::Metric metric : {match::Metric::l2, match::Metric::cosine}) {
    const match::Index index = some_index(device(), metric);
    Array allowed(DType::boolean, {9000});
    for (std::int64_t id = 0; id < 9000; ++id) allowed.as<bool>()[id] = id % 7 != 0;
    const Scenario scenario = [&](Trial& trial) {
      const View queries = trial.input(normal(DType::float16, {3, 11, 70}, 2), Strides::any);
      const match::SearchOptions options{trial.input(allowed, Strides::any)};
      const match::Neighbours out{trial.output(DType::float32, {3, 11, 5}, Strides::any),
                                  trial.output(DType::int64, {3, 11, 5}, Strides::any)};
      trial.run(index.search_workspace(queries, out, options),
                [&](const Context& context) { index.search(queries, out, options, context); });
    };
    const Outputs expected = run_once({device()}, scenario);
    hold_to_promises(device(), scenario, [&](const Outputs& out) { EXPECT_TRUE(out == expected); });
    hold_to_refusals(device(), "match.Index.search", scenario);
  }
}

TEST_P(Index, FindsTheFirstOfManyCopies) {
  constexpr std::int64_t count = 100, width = 400, asked = 40;
  const Array ones({count, width}, std::vector<float>(count * width, 1));
  const Buffer there(device(), ones.size() * sizeof(float));
  copy(ones.view(), there.view(DType::float32, {count, width}));
  const match::Index index(there.view(DType::float32, {count, width}), match::Metric::l2);
  const Outputs out = run_once({device()}, [&](Trial& trial) {
    const View queries = trial.input(normal(DType::float32, {asked, width}, 2));
    const match::Neighbours found{trial.output(DType::float32, {asked, 2}),
                                  trial.output(DType::int64, {asked, 2})};
    trial.run(index.search_workspace(queries, found, {}),
              [&](const Context& context) { index.search(queries, found, {}, context); });
  });
  for (std::int64_t i = 0; i < 2 * asked; ++i) ASSERT_EQ(out[1][i], i % 2);
}

TEST(IndexArguments, RefusesTheMetricOfPatches) {
  const float one = 1;
  EXPECT_THROW(match::Index(View(&one, {1, 1}), match::Metric::mean_dot), ValueError);
}

}  // namespace
}  // namespace hotloop::test
