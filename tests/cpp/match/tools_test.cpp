// The promises, for the uses of a field and for histograms. Their formulas are tested from Python.
#include <cmath>

#include "harness/promises.hpp"
#include "hotloop/match.hpp"

namespace hotloop::test {
namespace {

constexpr Strides any = Strides::any;

Array some_map() { return normal(DType::float32, {11, 40, 40}, 1); }
Array some_field() { return integers(DType::int32, {30, 50, 2}, 2, 0, 40); }

// Wherever the arrays are placed, the bits are the same.
void hold_to_all(Device device, const std::string& operation, const Scenario& scenario) {
  const Outputs expected = run_once({device}, scenario);
  hold_to_promises(device, scenario, [&](const Outputs& out) { EXPECT_TRUE(out == expected); });
  hold_to_refusals(device, operation, scenario);
}

Scenario voting(const Array& field) {
  return [=](Trial& trial) {
    const View source = trial.input(some_map(), any);
    const View matches = trial.input(field, any);
    const MutableView out = trial.output(DType::float32, {11, 30, 50}, any);
    trial.run(match::vote_workspace(source, matches, out),
              [&](const Context& context) { match::vote(source, matches, out, 3, context); });
  };
}

HOTLOOP_TEST_ON_EACH_DEVICE(Fields);

TEST_P(Fields, Vote) { hold_to_all(device(), "match.vote", voting(some_field())); }

TEST_P(Fields, ABadEntrySpoilsOnlyWhatItVotesFor) {
  Array field = some_field();
  field.set(0, 40);
  field.set(1, 7);
  const Array clean = run_once({device()}, voting(some_field()))[0];
  hold_to_fault(
      device(),
      "match.vote: entry 0 of field is (40, 7), which is outside the key and is not (-1, -1)",
      voting(field), [&](const Outputs& out) {
        for (int64_t i = 0; i < 1500; ++i)
          ASSERT_TRUE(i < 100 && i % 50 < 2 ? std::isnan(out[0][i]) : out[0][i] == clean[i]) << i;
      });
}

TEST_P(Fields, WarpAndNeighbours) {
  for (const int radius : {0, 1}) {
    hold_to_all(device(), radius == 0 ? "match.warp" : "match.neighbours", [&](Trial& trial) {
      const View source = trial.input(some_map(), any);
      const View field = trial.input(some_field(), any);
      const MutableView out =
          trial.output(DType::float32, radius == 0 ? Dims{11, 30, 50} : Dims{11, 30, 9, 50}, any);
      trial.run([&](const Context& context) {
        radius == 0 ? match::warp(source, field, out, context)
                    : match::neighbours(source, field, out, radius, context);
      });
    });
  }
}

TEST_P(Fields, Coverage) {
  hold_to_all(device(), "match.coverage", [&](Trial& trial) {
    const View field = trial.input(some_field(), any);
    const View mask = trial.input(normal(DType::float16, {30, 50}, 3, 0.04), any);
    const MutableView out = trial.output(DType::boolean, {40, 40}, any);
    trial.run([&](const Context& context) { match::coverage(field, out, {2, mask}, context); });
  });
}

TEST_P(Fields, Upsample) {
  hold_to_all(device(), "match.upsample", [&](Trial& trial) {
    const View field = trial.input(some_field(), any);
    const MutableView out = trial.output(DType::int32, {61, 77, 2}, any);
    trial.run([&](const Context& context) {
      match::upsample(field, out, {match::Size{40, 40}}, context);
    });
  });
}

TEST_P(Fields, Smooth) {
  hold_to_all(device(), "match.smooth", [&](Trial& trial) {
    const View field = trial.input(some_field(), any);
    const View guide = trial.input(some_map(), any);
    const MutableView out = trial.output(DType::int32, {30, 50, 2}, any);
    const match::SmoothOptions options{.iterations = 3};
    trial.run(match::smooth_workspace(field, guide, out, options),
              [&](const Context& context) { match::smooth(field, guide, out, options, context); });
  });
}

TEST_P(Fields, Blend) {
  hold_to_all(device(), "match.blend", [&](Trial& trial) {
    const View a = trial.input(some_map(), any);
    const View b = trial.input(normal(DType::float32, {11, 40, 40}, 2), any);
    const View mask = trial.input(normal(DType::float32, {40, 40}, 3), any);
    const MutableView out = trial.output(DType::float32, {11, 40, 40}, any);
    trial.run([&](const Context& context) { match::blend(a, b, mask, 0.3F, out, context); });
  });
}

TEST_P(Fields, Searches) {
  for (const std::string name : {"match.search_window", "match.search_random"}) {
    for (const int64_t channels : {3, 35}) {
      hold_to_all(device(), "match.s", [&](Trial& trial) {
        const View query = trial.input(normal(DType::float32, {channels, 9, 12}, 1), any);
        const View key = trial.input(normal(DType::float16, {channels, 8, 8}, 2), any);
        const std::size_t bytes = match::search_workspace(query, key);
        const View start = trial.input(integers(DType::int32, {9, 12, 2}, 2, 0, 8), any);
        const match::Matches out{trial.output(DType::int32, {9, 12, 2}, any),
                                 trial.output(DType::float32, {9, 12}, any)};
        trial.run(bytes, [&](const Context& context) {
          if (name == "match.search_window")
            return match::search_window(query, key, start, out, 2, 1, {}, context);
          match::search_random(query, key, out, {.field = start, .iterations = 2}, {}, context);
        });
      });
    }
  }
}

TEST_P(Fields, ScoresInEitherWorkspace) {
  for (const int64_t channels : {3, 35}) {
    const auto scoring = [=](bool roomy) -> Scenario {
      return [=](Trial& trial) {
        const View query = trial.input(normal(DType::float32, {channels, 9, 12}, 1), any);
        const View key = trial.input(normal(DType::float16, {channels, 8, 8}, 2), any);
        const MutableView out = trial.output(DType::float32, {108, 64}, any);
        trial.run(roomy ? match::scores_workspace(query, key) : match::search_workspace(query, key),
                  [&](const Context& context) { match::scores(query, key, out, 0, {}, context); });
      };
    };
    const Array by_pairs =
        run_once({.device = device(), .mode = Mode::given_workspace}, scoring(false))[0];
    hold_to_promises(device(), scoring(true), [&](const Outputs& out) {
      for (int64_t i = 0; i < by_pairs.size(); ++i) ASSERT_NEAR(out[0][i], by_pairs[i], 1e-6);
    });
    hold_to_refusals(device(), "match.s", scoring(false));
  }
}

TEST_P(Fields, ARandomSearchDrawsFromTheOpenKeys) {
  hold_to_all(device(), "match.search_", [&](Trial& trial) {
    const View query = trial.input(normal(DType::float32, {3, 9, 12}, 1), any);
    const View key = trial.input(normal(DType::float32, {3, 70, 71}, 2), any);
    const match::Comparison comparison{
        .border = match::Border::same_side,
        .key_mask = trial.input(normal(DType::float32, {70, 71}, 3, 0.04), any)};
    const match::Matches out{trial.output(DType::int32, {9, 12, 2}, any),
                             trial.output(DType::float32, {9, 12}, any)};
    trial.run(match::search_workspace(query, key), [&](const Context& context) {
      match::search_random(query, key, out, {.iterations = 1}, comparison, context);
    });
  });
}

HOTLOOP_TEST_ON_EACH_DEVICE(Histograms);

TEST_P(Histograms, Histogram) {
  hold_to_all(device(), "match.histogram", [&](Trial& trial) {
    const View x = trial.input(normal(DType::bfloat16, {9, 70, 101}, 1), any);
    const match::HistogramOptions options{
        .mask = trial.input(normal(DType::float32, {70, 101}, 3), any)};
    const MutableView counts = trial.output(DType::int64, {9, 50});
    trial.run(match::histogram_workspace(x, counts, options),
              [&](const Context& context) { match::histogram(x, counts, options, context); });
  });
}

TEST_P(Histograms, Remap) {
  hold_to_all(device(), "match.remap", [&](Trial& trial) {
    const View x = trial.input(normal(DType::float16, {2, 150, 151}, 1), any);
    const View counts = trial.input(integers(DType::int64, {2, 300}, 2, 0, 5), any);
    const View lo = trial.input(normal(DType::float32, {2}, 4), any);
    const match::RemapOptions options{trial.input(normal(DType::float32, {150, 151}, 3), any)};
    const MutableView out = trial.output(DType::float16, {2, 150, 151}, any);
    trial.run(match::remap_workspace(x, counts, out, options), [&](const Context& context) {
      match::remap(x, counts, lo, 9.0F, out, options, context);
    });
  });
}

TEST_P(Histograms, MatchHistograms) {
  hold_to_all(device(), "match.match_histograms", [&](Trial& trial) {
    const View source = trial.input(some_map(), any);
    const View reference = trial.input(normal(DType::bfloat16, {11, 70, 90}, 2), any);
    const MutableView out = trial.output(DType::float32, {11, 40, 40}, any);
    trial.run(match::match_histograms_workspace(source, reference, out),
              [&](const Context& context) {
                match::match_histograms(source, reference, out, {}, context);
              });
  });
}

}  // namespace
}  // namespace hotloop::test
