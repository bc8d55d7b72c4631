#include "hotloop/match.hpp"

#include <cmath>

#include "core/text.hpp"
#include "harness/promises.hpp"

namespace hotloop::test {
namespace {

using match::Metric;
using Options = match::NearestOptions;
constexpr Metric metrics[] = {Metric::cosine, Metric::dot, Metric::mean_dot, Metric::l2};

// The outputs are the field and the scores.
Scenario searching(const Array& query, const Array& key, const Options& options = {}) {
  return [=](Trial& trial) {
    const View q = trial.input(query, Strides::any);
    const View k = trial.input(key, Strides::any);
    const MutableView field =
        trial.output(DType::int32, {query.shape[1], query.shape[2], 2}, Strides::any);
    const MutableView score =
        trial.output(DType::float32, {query.shape[1], query.shape[2]}, Strides::any);
    trial.run(match::nearest_workspace(q, k, field, score, options), [&](const Context& context) {
      match::nearest(q, k, field, score, options, context);
    });
  };
}

using Patch = std::vector<double>;

std::vector<Patch> patches_of(const Array& map, int radius) {
  const int64_t height = map.shape[1];
  const int64_t width = map.shape[2];
  std::vector<Patch> patches(height * width);
  for (int64_t p = 0; p < height * width; ++p) {
    for (int64_t y = p / width - radius; y <= p / width + radius; ++y) {
      for (int64_t x = p % width - radius; x <= p % width + radius; ++x) {
        const bool inside = y >= 0 && y < height && x >= 0 && x < width;
        for (int64_t c = 0; c < map.shape[0]; ++c)
          patches[p].push_back(inside ? map[(c * height + y) * width + x] : 0);
      }
    }
  }
  return patches;
}

struct Score {
  double value;
  double unit;  // What the promised tolerance is relative to.
};

Score score_of(const Patch& a, const Patch& b, const Options& options) {
  double ab = 0;
  double aa = 0;
  double bb = 0;
  double distance = 0;
  for (std::size_t i = 0; i < a.size(); ++i) {
    ab += a[i] * b[i];
    aa += a[i] * a[i];
    bb += b[i] * b[i];
    distance += (a[i] - b[i]) * (a[i] - b[i]);
  }
  const double norms = std::sqrt(aa) * std::sqrt(bb);
  const double taps = options.metric == Metric::mean_dot ? options.patch * options.patch : 1;
  if (options.metric == Metric::cosine) return {ab / (norms + 1e-9), 1};
  return options.metric == Metric::l2 ? Score{distance, distance} : Score{ab / taps, norms / taps};
}

// Tries every key in float64, once, and then judges results against that.
class Judge {
 public:
  Judge(const Array& query, const Array& key, const Options& options)
      : queries_(patches_of(query, options.patch / 2)),
        keys_(patches_of(key, options.patch / 2)),
        key_width_(key.shape[2]),
        options_(options) {
    const double sign = options.metric == Metric::l2 ? -1 : 1;
    for (const Patch& patch : queries_) {
      Score& best = best_.emplace_back(Score{-sign * infinity<double>, 0});
      for (const Patch& other : keys_) {
        const Score score = score_of(patch, other, options);
        const bool finite =
            options.metric == Metric::l2 ? score.value < 1e57 : std::isfinite(score.value);
        if (finite && sign * score.value > sign * best.value) best = score;
      }
    }
  }

  void operator()(const Outputs& out) const {
    for (int64_t p = 0; p < std::ssize(queries_); ++p) {
      const auto x = static_cast<int64_t>(out[0][2 * p]);
      const int64_t chosen = static_cast<int64_t>(out[0][2 * p + 1]) * key_width_ + x;
      if (!std::isfinite(best_[p].value)) {
        ASSERT_TRUE(x == -1 && out[0][2 * p + 1] == -1 && std::isnan(out[1][p])) << p;
        continue;
      }
      ASSERT_TRUE(x >= 0 && x < key_width_ && chosen >= 0 && chosen < std::ssize(keys_)) << p;
      const Score score = score_of(queries_[p], keys_[chosen], options_);
      ASSERT_NEAR(score.value, best_[p].value, 5e-6 * best_[p].unit) << p;
      if (std::abs(score.value) < 1e38) {
        ASSERT_NEAR(out[1][p], score.value, 5e-6 * score.unit + 1e-44) << p;
      }
      ASSERT_EQ(std::ranges::find(keys_, keys_[chosen]) - keys_.begin(), chosen)
          << "not the first of its kind";
    }
  }

 private:
  std::vector<Patch> queries_;
  std::vector<Patch> keys_;
  int64_t key_width_;
  Options options_;
  std::vector<Score> best_;
};

void expect_exact(Device device, const Array& query, const Array& key, int patch = 3) {
  for (const Metric metric : metrics) {
    SCOPED_TRACE(text(query.shape, " in ", key.shape, ", patch ", patch, ", metric ",
                      static_cast<int>(metric)));
    const Options options{patch, metric};
    Judge(query, key, options)(run_once({device, 0xFF}, searching(query, key, options)));
  }
}

Array noise(const Dims& shape, unsigned seed, double deviation = 1) {
  return normal(DType::float32, shape, seed, deviation);
}

HOTLOOP_TEST_ON_EACH_DEVICE(Nearest);

TEST_P(Nearest, MatchesAWorkedExample) {
  const Array query({1, 1, 2}, std::vector<float>{7, 1});
  const Array key({1, 2, 2}, std::vector<float>{0, 3, 9, 2});
  const Outputs out = run_once({device()}, searching(query, key, {1, Metric::l2}));
  EXPECT_THAT(out[0].as<int32_t>(), testing::ElementsAre(0, 1, 0, 0));
  EXPECT_THAT(out[1].as<float>(), testing::ElementsAre(4, 1));
}

TEST_P(Nearest, KeepsThePromises) {
  const Array query = noise({5, 6, 67}, 1);
  const Array key = noise({5, 19, 14}, 2);
  for (const Options options :
       {Options{3, Metric::cosine}, {3, Metric::l2}, {1, Metric::dot}, {5, Metric::l2}}) {
    hold_to_promises(device(), searching(query, key, options), Judge(query, key, options));
  }
}

TEST_P(Nearest, IsExactAtEveryDepthAndPatch) {
  for (const int64_t channels : {1, 16, 17, 64, 65, 200})
    expect_exact(device(), noise({channels, 5, 7}, 1), noise({channels, 9, 15}, 2));
  for (const int patch : {1, 5, 7, 9})
    expect_exact(device(), noise({3, 9, 62}, 1), noise({3, 12, 13}, 2), patch);
  expect_exact(device(), noise({30, 4, 5}, 1), noise({30, 5, 6}, 2), 7);
  expect_exact(device(), noise({1, 3, 9}, 1), noise({1, 4, 6}, 2), match::largest_patch);
}

TEST_P(Nearest, IsExactOnThinAndEmptyMaps) {
  const std::vector<Dims> shapes{{2, 1, 1}, {2, 1, 130}, {2, 70, 1}, {2, 0, 3}, {2, 3, 0}};
  for (const Dims& query : shapes) {
    for (const Dims& key : shapes) expect_exact(device(), noise(query, 1), noise(key, 2));
  }
  expect_exact(device(), noise({0, 2, 3}, 1), noise({0, 3, 2}, 2));
}

TEST_P(Nearest, TakesTheFirstOfIdenticalPatches) {
  const Array tile = noise({70, 3, 4}, 1);
  const Array tiled = generate(DType::float32, {70, 9, 24}, [&](int64_t i) {
    return tile[i / 216 * 12 + i / 24 % 3 * 4 + i % 4];
  });
  const Array flat = generate(DType::float32, {3, 14, 20}, [](int64_t) { return 0.3; });
  expect_exact(device(), tile, tiled);
  expect_exact(device(), flat, flat);
  expect_exact(device(), flat, flat, 5);
  expect_exact(device(), Array(DType::float32, {3, 2, 2}), flat);
}

TEST_P(Nearest, FindsTheBestWhenAllScoresAreBelowMinusOne) {
  const Array offsets = noise({4, 6, 6}, 1);
  expect_exact(
      device(), generate(DType::float32, {4, 6, 6}, [&](int64_t i) { return 9 + offsets[i]; }),
      generate(DType::float32, {4, 6, 6}, [&](int64_t i) { return -9 + offsets[143 - i]; }));
}

TEST_P(Nearest, TellsApartLargeValuesThatDifferALittle) {
  const auto near_1e4 = [](unsigned seed) {
    const Array offsets = noise({8, 9, 9}, seed, 1e-2);
    return generate(DType::float32, offsets.shape, [&](int64_t i) { return 1e4 + offsets[i]; });
  };
  expect_exact(device(), near_1e4(1), near_1e4(2));
}

TEST_P(Nearest, IsExactAtAnyScale) {
  for (const double query_scale : {1e-36, 1e-5, 1e25, 1e32}) {
    for (const double key_scale : {1e-25, 1e-5, 1e36}) {
      expect_exact(device(), noise({4, 4, 5}, 1, query_scale), noise({4, 6, 5}, 2, key_scale));
    }
  }
}

TEST_P(Nearest, IsNotBlindedByANoDataValue) {
  Array key = noise({3, 12, 12}, 1);
  key.set(143, -largest<float>);
  expect_exact(device(), noise({3, 6, 6}, 2), key);
}

TEST_P(Nearest, PassesOverWhatIsNotFinite) {
  Array query = noise({2, 8, 9}, 1);
  Array key = noise({2, 9, 8}, 2);
  query.set(8, not_a_number<double>);
  query.set(72 + 40, infinity<double>);
  key.set(0, not_a_number<double>);
  key.set(47, infinity<double>);
  for (const int patch : {1, 3, 5}) expect_exact(device(), query, key, patch);
}

TEST_P(Nearest, RefusesBadArguments) {
  const Array map = noise({2, 4, 5}, 1);
  hold_to_refusals(device(), "match.nearest", searching(map, map));
  for (const int patch : {0, 4, 63}) {
    EXPECT_THAT([&] { run_once({device()}, searching(map, map, {patch})); },
                throws<ValueError>("patch must be odd"));
  }
  EXPECT_THAT([&] { run_once({device()}, searching(map, noise({3, 4, 5}, 1))); },
              throws<ValueError>("key must have shape [2, 4, 5]"));
}

}  // namespace
}  // namespace hotloop::test
