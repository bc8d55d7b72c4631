#include "hotloop/match.hpp"

#include <cmath>

#include "core/text.hpp"
#include "harness/promises.hpp"

namespace hotloop::test {
namespace {

using match::Border;
using match::Metric;
constexpr Metric metrics[] = {Metric::cosine, Metric::dot, Metric::mean_dot, Metric::l2};
constexpr Border borders[] = {Border::zero, Border::overlap, Border::same_side};

// Each side of where a GPU turns to its tensor cores.
constexpr int64_t depths[] = {3, 20};

struct Options {
  int patch = 3;
  Metric metric = Metric::cosine;
  Border border = Border::zero;
  int step = 1;
  std::optional<Array> query_mask = {};
  std::optional<Array> key_mask = {};
};

// The outputs are the field and the scores.
Scenario searching(const Array& query, const Array& key, const Options& options = {}) {
  return [=](Trial& trial) {
    const View q = trial.input(query, Strides::any);
    const View k = trial.input(key, Strides::any);
    match::Comparison comparison{options.patch, options.metric, options.border, options.step};
    if (options.query_mask) comparison.query_mask = trial.input(*options.query_mask, Strides::any);
    if (options.key_mask) comparison.key_mask = trial.input(*options.key_mask, Strides::any);
    const match::Matches out{
        trial.output(DType::int32, {query.shape[1], query.shape[2], 2}, Strides::any),
        trial.output(DType::float32, {query.shape[1], query.shape[2]}, Strides::any)};
    trial.run(match::nearest_workspace(q, k, comparison),
              [&](const Context& context) { match::nearest(q, k, out, comparison, context); });
  };
}

struct Patch {
  std::vector<double> values;  // [taps, channels], with zeros outside the map.
  std::vector<char> counts;    // For each tap.
  int sides = 0;               // A bit for each border that is near, if that matters.
  bool open = true;

  bool operator==(const Patch&) const = default;
};

std::vector<Patch> patches_of(const Array& map, const std::optional<Array>& mask,
                              const Options& options) {
  const int64_t height = map.shape[1];
  const int64_t width = map.shape[2];
  const int r = options.patch / 2;
  std::vector<Patch> patches(height * width);
  for (int64_t p = 0; p < height * width; ++p) {
    const int64_t row = p / width;
    const int64_t column = p % width;
    Patch& patch = patches[p];
    for (int64_t y = row - r; y <= row + r; y += options.step) {
      for (int64_t x = column - r; x <= column + r; x += options.step) {
        const bool inside = y >= 0 && y < height && x >= 0 && x < width;
        patch.counts.push_back(inside || options.border == Border::zero ? 1 : 0);
        for (int64_t c = 0; c < map.shape[0]; ++c)
          patch.values.push_back(inside ? map[(c * height + y) * width + x] : 0);
      }
    }
    for (const bool near : {row < r, row >= height - r, column < r, column >= width - r})
      patch.sides = 2 * patch.sides + (near && options.border == Border::same_side ? 1 : 0);
    patch.open = !mask || (*mask)[p] >= 0.1;
  }
  return patches;
}

struct Score {
  double value;  // NaN for a closed pair.
  double unit;   // What the promised tolerance is relative to.
};

Score score_of(const Patch& a, const Patch& b, Metric metric) {
  if (!a.open || !b.open || (b.sides & ~a.sides) != 0) return {not_a_number<double>, 0};
  double ab = 0;
  double aa = 0;
  double bb = 0;
  double distance = 0;
  double taps = 0;
  const std::size_t channels = a.values.size() / a.counts.size();
  for (std::size_t tap = 0; tap < a.counts.size(); ++tap) {
    if (a.counts[tap] == 0 || b.counts[tap] == 0) continue;
    ++taps;
    for (std::size_t i = tap * channels; i < (tap + 1) * channels; ++i) {
      ab += a.values[i] * b.values[i];
      aa += a.values[i] * a.values[i];
      bb += b.values[i] * b.values[i];
      distance += (a.values[i] - b.values[i]) * (a.values[i] - b.values[i]);
    }
  }
  const double norms = std::sqrt(aa) * std::sqrt(bb);
  if (metric == Metric::cosine) return {ab / (norms + 1e-9), 1};
  if (metric == Metric::l2) return {distance, distance};
  return metric == Metric::dot ? Score{ab, norms} : Score{ab / taps, norms / taps};
}

// Tries every key in float64, once, and then judges results against that.
class Judge {
 public:
  Judge(const Array& query, const Array& key, const Options& options)
      : queries_(patches_of(query, options.query_mask, options)),
        keys_(patches_of(key, options.key_mask, options)),
        key_width_(key.shape[2]),
        metric_(options.metric) {
    const double sign = metric_ == Metric::l2 ? -1 : 1;
    for (const Patch& patch : queries_) {
      Score& best = best_.emplace_back(Score{-sign * infinity<double>, 0});
      for (const Patch& other : keys_) {
        const Score score = score_of(patch, other, metric_);
        const bool finite = metric_ == Metric::l2 ? score.value < 1e57 : std::isfinite(score.value);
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
      const Score score = score_of(queries_[p], keys_[chosen], metric_);
      ASSERT_NEAR(score.value, best_[p].value, 5e-6 * best_[p].unit) << p;
      if (std::abs(score.value) < 1e38) {
        ASSERT_NEAR(out[1][p], score.value, 5e-6 * score.unit + 1e-44) << p;
      }
      ASSERT_EQ(std::count(keys_.begin(), keys_.begin() + chosen, keys_[chosen]), 0)
          << "not the first of its kind";
    }
  }

 private:
  std::vector<Patch> queries_;
  std::vector<Patch> keys_;
  int64_t key_width_;
  Metric metric_;
  std::vector<Score> best_;
};

// With each metric.
void expect_exact(Device device, const Array& query, const Array& key, Options options = {}) {
  for (const Metric metric : metrics) {
    SCOPED_TRACE(text(query.shape, " in ", key.shape, ", patch ", options.patch, ", metric ",
                      static_cast<int>(metric), ", border ", static_cast<int>(options.border),
                      ", step ", options.step));
    options.metric = metric;
    Judge(query, key, options)(run_once({device, 0xFF}, searching(query, key, options)));
  }
}

void expect_exact_at_borders(Device device, const Array& query, const Array& key,
                             Options options = {}) {
  for (const Border border : borders) {
    options.border = border;
    expect_exact(device, query, key, options);
  }
}

Array noise(const Dims& shape, unsigned seed, double deviation = 1) {
  return normal(DType::float32, shape, seed, deviation);
}

Array noise_around(double mean, const Dims& shape, unsigned seed, double deviation = 1) {
  const Array offsets = noise(shape, seed, deviation);
  return generate(DType::float32, shape, [&](int64_t i) { return mean + offsets[i]; });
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
  for (const int64_t channels : depths) {
    const Array query = noise({channels, 6, 67}, 1);
    const Array key = noise({channels, 19, 14}, 2);
    for (const Options& options :
         {Options{3, Metric::cosine},
          {3, Metric::l2, Border::same_side, 1, noise({6, 67}, 3), noise({19, 14}, 4)},
          {1, Metric::dot},
          {5, Metric::l2}}) {
      hold_to_promises(device(), searching(query, key, options), Judge(query, key, options));
    }
  }
}

TEST_P(Nearest, IsExactAtEveryDepthAndPatch) {
  for (const int64_t channels : {1, 15, 16, 17, 64, 65, 200, 700})
    expect_exact(device(), noise({channels, 5, 7}, 1), noise({channels, 9, 15}, 2));
  for (const int patch : {1, 5, 7, 9, 11})
    expect_exact(device(), noise({3, 9, 62}, 1), noise({3, 12, 13}, 2), {patch});
  for (const int patch : {1, 7})
    expect_exact(device(), noise({70, 4, 9}, 1), noise({70, 5, 6}, 2), {patch});
  for (const int64_t channels : {1, 16}) {
    expect_exact(device(), noise({channels, 3, 9}, 1), noise({channels, 4, 6}, 2),
                 {match::largest_patch});
  }
}

TEST_P(Nearest, IsExactAtEveryBorderAndStep) {
  for (const int64_t channels : {3, 70}) {
    for (const auto& [patch, step] : {std::pair{1, 1}, {3, 1}, {3, 2}, {3, 9}, {5, 1}, {7, 4}}) {
      expect_exact_at_borders(device(), noise({channels, 7, 9}, 1), noise({channels, 8, 10}, 2),
                              {.patch = patch, .step = step});
    }
  }
}

TEST_P(Nearest, IsExactOnMapsOfManyTiles) {
  for (const int64_t channels : {2, 16}) {
    const Array large = noise({channels, 131, 140}, 1);
    const Array small = noise({channels, 3, 4}, 2);
    expect_exact(device(), large, small, {.border = Border::overlap});
    expect_exact(device(), small, large);
  }
}

TEST_P(Nearest, IsExactOnSinglePixelsOfFewChannels) {
  const auto mask = [](int64_t height, int64_t width, int64_t run) {
    return generate(DType::float32, {height, width},
                    [=](int64_t i) { return i / run % 3 != 1 && i % 7 != 0 ? 1 : 0; });
  };
  for (const int64_t channels : {1, 3, 9}) {
    const Array query = noise({channels, 9, 11}, 1);
    const Array key = noise({channels, 23, 37}, 2);
    expect_exact(device(), query, key, {1});
    expect_exact(device(), query, key,
                 {.patch = 1, .query_mask = mask(9, 11, 32), .key_mask = mask(23, 37, 256)});
    expect_exact(device(), query, noise_around(0.3, key.shape, 1, 0), {1});
  }
}

TEST_P(Nearest, IsExactOnManyPixelsInATinyKey) {
  for (const int64_t channels : {20, 69})
    expect_exact(device(), noise({channels, 33, 35}, 1), noise({channels, 5, 9}, 2), {.patch = 1});
}

TEST_P(Nearest, TakesSixteenBitMaps) {
  for (const int64_t channels : depths) {
    expect_exact(device(), normal(DType::float16, {channels, 6, 9}, 1),
                 normal(DType::bfloat16, {channels, 9, 7}, 2));
  }
}

TEST_P(Nearest, SearchesOnlyWithinTheMasks) {
  // Whole rows and columns are left out, and single positions.
  const auto ragged = [](int64_t height, int64_t width) {
    return generate(DType::float32, {height, width}, [=](int64_t i) {
      return i / width % 9 < 5 && i / width != 1 && i % width / 8 % 3 != 1 && i % 7 != 0 ? 1 : 0;
    });
  };
  const Array none(DType::float32, {13, 20});
  for (const int64_t channels : depths) {
    const Array query = noise({channels, 13, 20}, 1);
    const Array key = noise({channels, 20, 27}, 2);
    expect_exact_at_borders(device(), query, key,
                            {.query_mask = ragged(13, 20), .key_mask = ragged(20, 27)});
    expect_exact(device(), query, key,
                 {.patch = 5, .step = 2, .query_mask = ragged(13, 20), .key_mask = ragged(20, 27)});
    expect_exact(device(), query, key, {.query_mask = none});
    expect_exact(device(), key, query, {.key_mask = none});
  }
}

TEST_P(Nearest, IsExactOnThinAndEmptyMaps) {
  for (const int64_t c : depths) {
    const std::vector<Dims> shapes{{c, 1, 1}, {c, 1, 130}, {c, 70, 1},
                                   {c, 2, 2}, {c, 0, 3},   {c, 3, 0}};
    for (const Dims& query : shapes) {
      for (const Dims& key : shapes)
        expect_exact_at_borders(device(), noise(query, 1), noise(key, 2));
    }
  }
  expect_exact(device(), noise({0, 2, 3}, 1), noise({0, 3, 2}, 2));
}

TEST_P(Nearest, TakesTheFirstOfIdenticalPatches) {
  for (const int64_t channels : depths) {
    const Array tile = noise({channels, 3, 4}, 1);
    const Array tiled = generate(DType::float32, {channels, 9, 24}, [&](int64_t i) {
      return tile[i / 216 * 12 + i / 24 % 3 * 4 + i % 4];
    });
    const Array flat = noise_around(0.3, {channels, 14, 20}, 1, 0);
    const Array black(DType::float32, {channels, 2, 2});
    expect_exact_at_borders(device(), tile, tiled);
    expect_exact_at_borders(device(), flat, flat);
    expect_exact(device(), flat, flat, {5});
    expect_exact(device(), black, flat);
    expect_exact(device(), black, noise(flat.shape, 2));
  }
}

TEST_P(Nearest, GivesAPatchOfZerosTheFirstKeyThatCanWin) {
  const Array rough = noise({20, 12, 14}, 1);
  // Zeros above, and in one corner values too small to show beside the rest.
  const Array query = generate(DType::float32, rough.shape, [&](int64_t i) {
    return i / 14 % 12 < 5 ? 0 : i / 14 % 12 < 9 && i % 14 < 4 ? 1e-30 * rough[i] : rough[i];
  });
  Array key = noise({20, 11, 13}, 2);
  expect_exact_at_borders(device(), query, key);
  hold_to_promises(device(), searching(query, key), Judge(query, key, {}));
  EXPECT_EQ(run_once({device()}, searching(query, key))[0].item(1),
            std::vector<std::byte>(sizeof(int32_t) * 2 * 14));
  key.set(0, not_a_number<double>);
  expect_exact_at_borders(device(), query, key);
}

// Every key is within float16's rounding of the best, for some of the queries.
TEST_P(Nearest, IsExactAndSteadyAmongNearTies) {
  const Array rough = noise({20, 15, 18}, 3);
  const Array smooth = noise_around(1, rough.shape, 1, 3e-3);
  const Array query = generate(DType::float32, rough.shape,
                               [&](int64_t i) { return i / 18 % 15 < 6 ? rough[i] : smooth[i]; });
  const Array key = noise_around(1, {20, 16, 17}, 2, 3e-3);
  expect_exact_at_borders(device(), query, key);
  expect_exact(device(), query, key, {.patch = 5, .step = 2});
  hold_to_promises(device(), searching(query, key), Judge(query, key, {}));
}

// A query's cluster is more than a usual list holds, but a small part of the key.
TEST_P(Nearest, IsExactAmongManyTightClusters) {
  const auto clustered = [](DType dtype, const Dims& shape, unsigned seed) {
    const Array centres = noise({shape[0], 64}, 1), blur = noise(shape, seed);
    const int64_t pixels = shape[1] * shape[2];
    return generate(dtype, shape, [&](int64_t i) {
      return centres[i / pixels * 64 + i % pixels % 64] + 2e-3 * blur[i];
    });
  };
  for (const DType dtype : {DType::float32, DType::float16}) {
    const Array query = clustered(dtype, {120, 3, 5}, 2), key = clustered(dtype, {120, 80, 90}, 3);
    expect_exact(device(), query, key, {.patch = 1});
    const Options by_distance{.patch = 1, .metric = Metric::l2};
    hold_to_promises(device(), searching(query, key, by_distance), Judge(query, key, by_distance));
  }
}

// The one key that is right loses in float16: its values round down, and its rival's up.
TEST_P(Nearest, IsNotMisledByRounding) {
  constexpr double ulp = 0x1p-10;
  const Array ones = noise_around(1, {64, 1, 1}, 1, 0);
  const Array key = generate(DType::float32, {64, 1, 2}, [](int64_t i) {
    return 1 + ulp * (i % 2 == 1 ? 0.49 : i < 100 ? 0.51 : 0);
  });
  expect_exact(device(), ones, key, {1});
}

TEST_P(Nearest, FindsTheBestWhenAllScoresAreBelowMinusOne) {
  for (const int64_t c : depths)
    expect_exact(device(), noise_around(9, {c, 6, 6}, 1), noise_around(-9, {c, 6, 6}, 2));
}

TEST_P(Nearest, TellsApartLargeValuesThatDifferALittle) {
  for (const int64_t c : depths) {
    expect_exact(device(), noise_around(1e4, {c, 9, 9}, 1, 1e-2),
                 noise_around(1e4, {c, 12, 12}, 2, 1e-2));
  }
}

TEST_P(Nearest, IsExactAtAnyScale) {
  for (const int64_t c : depths) {
    for (const double query_scale : {1e-36, 1e-5, 1e25, 1e32}) {
      for (const double key_scale : {1e-25, 1e-5, 1e36})
        expect_exact(device(), noise({c, 4, 5}, 1, query_scale), noise({c, 6, 5}, 2, key_scale));
    }
  }
}

TEST_P(Nearest, IsNotBlindedByANoDataValue) {
  for (const int64_t channels : depths) {
    for (const double value : {-1e9F, -largest<float>}) {
      Array key = noise({channels, 12, 12}, 1);
      key.set(143, value);
      expect_exact(device(), noise({channels, 6, 6}, 2), key);
    }
  }
}

TEST_P(Nearest, PassesOverWhatIsNotFinite) {
  for (const int64_t channels : depths) {
    Array query = noise({channels, 8, 9}, 1);
    Array key = noise({channels, 9, 8}, 2);
    query.set(8, not_a_number<double>);
    query.set(72 + 40, infinity<double>);
    key.set(0, not_a_number<double>);
    key.set(47, infinity<double>);
    for (const int patch : {1, 3, 5}) expect_exact_at_borders(device(), query, key, {patch});
  }
}

TEST_P(Nearest, NeedsAtMostFourTimesItsInputs) {
  for (const Dims& shape : {Dims{64, 350, 350}, Dims{256, 176, 176}, Dims{512, 88, 88}}) {
    const Buffer memory(device(), sizeof(float) * shape.product());
    const View map = memory.view(DType::float32, shape);
    EXPECT_LE(match::nearest_workspace(map, map), 4 * (2 * sizeof(float) * map.size()));
  }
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
