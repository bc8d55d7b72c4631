// The promises, for batches. That each item gets its own result is tested from Python.
#include "harness/promises.hpp"
#include "hotloop/match.hpp"

namespace hotloop::test {
namespace {

constexpr Strides any = Strides::any;

void hold_to_all(Device device, const Scenario& scenario) {
  const Outputs expected = run_once({device}, scenario);
  hold_to_promises(device, scenario, [&](const Outputs& out) { EXPECT_TRUE(out == expected); });
}

HOTLOOP_TEST_ON_EACH_DEVICE(MapBatches);

TEST_P(MapBatches, TheKBest) {
  for (const int64_t channels : {3, 20}) {
    hold_to_all(device(), [=](Trial& trial) {
      const View query = trial.input(normal(DType::float32, {5, channels, 9, 11}, 1), any);
      const View key = trial.input(normal(DType::float32, {channels, 12, 10}, 2), any);
      const match::Matches out{trial.output(DType::int32, {5, 2, 9, 11, 2}, any),
                               trial.output(DType::float32, {5, 2, 9, 11}, any)};
      const match::RankingOptions options{.exclude_radius = 2, .mutual = true};
      trial.run(match::k_nearest_workspace(query, key, out, options), [&](const Context& context) {
        match::k_nearest(query, key, out, options, {}, context);
      });
    });
  }
}

TEST_P(MapBatches, Scores) {
  hold_to_all(device(), [](Trial& trial) {
    const View query = trial.input(normal(DType::float32, {1, 5, 4, 7}, 1), any);
    const View key = trial.input(normal(DType::float16, {3, 5, 6, 9}, 2), any);
    const MutableView out = trial.output(DType::float32, {3, 28, 54}, any);
    const std::size_t bytes = match::scores_workspace(query, key);
    trial.run(bytes,
              [&](const Context& context) { match::scores(query, key, out, -1, {}, context); });
  });
}

TEST_P(MapBatches, WideHistograms) {
  hold_to_all(device(), [](Trial& trial) {
    const View source = trial.input(normal(DType::float64, {4, 2, 30, 20}, 1), any);
    const View reference = trial.input(integers(DType::int32, {2, 9, 9}, 2, -9, 9), any);
    const MutableView out = trial.output(DType::float64, {4, 2, 30, 20}, any);
    trial.run(match::match_histograms_workspace(source, reference, out),
              [&](const Context& context) {
                match::match_histograms(source, reference, out, {}, context);
              });
  });
}

TEST(MapArguments, FieldsMayBeInt64AndMasksUint8) {
  const std::int64_t field[] = {1, 0, 0, 0, (std::int64_t{1} << 32) + 1, 0};
  const std::uint8_t mask[] = {7, 0};
  bool covered[2] = {};
  match::coverage(View(field, {1, 2, 2}), MutableView(covered, {1, 2}),
                  {.mask = View(mask, {1, 2})});
  EXPECT_FALSE(covered[0]);
  EXPECT_TRUE(covered[1]);
  EXPECT_THROW(match::coverage(View(field, {1, 3, 2}), MutableView(covered, {1, 2})), IndexError);
}

TEST(MapArguments, ABadItemLeavesTheWholeOutputAlone) {
  const float source[] = {5};
  const std::int32_t fields[] = {0, 0, 0, 0, 3, 0};
  float out[3] = {};
  EXPECT_THROW(match::warp(View(source, {1, 1, 1}), View(fields, {3, 1, 1, 2}),
                           MutableView(out, {3, 1, 1, 1})),
               IndexError);
  EXPECT_EQ(out[0], 0);
  EXPECT_THROW(
      match::warp(View(source, {1, 1, 1}), View(fields, {2, 1, 1, 2}), MutableView(out, {1, 1, 1})),
      ValueError);
}

}  // namespace
}  // namespace hotloop::test
