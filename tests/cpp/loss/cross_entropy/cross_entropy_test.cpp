#include "hotloop/loss.hpp"

#include <cmath>

#include "core/text.hpp"
#include "harness/promises.hpp"

namespace hotloop::test {
namespace {

using loss::Reduction;
using Options = loss::CrossEntropyOptions;
constexpr double masked = -infinity<double>;

// The outputs are the gradient, then the loss.
Scenario training(const Array& logits, const Array& targets, const Options& options = {},
                  bool in_place = false) {
  return [=](Trial& trial) {
    const MutableView out =
        in_place ? trial.in_place(logits) : trial.output(logits.dtype, logits.shape);
    const View in = in_place ? View(out) : trial.input(logits);
    const View classes = trial.input(targets, Strides::any);
    const MutableView value =
        trial.output(DType::float32, options.reduction == Reduction::none ? targets.shape : Dims{},
                     Strides::any);
    View like = in;  // A mistaken device is for the call to refuse.
    like.device = trial.device();
    trial.run(loss::cross_entropy_workspace(like), [&](const Context& context) {
      loss::cross_entropy_with_grad(in, classes, value, out, options, context);
    });
  };
}

struct Reference {
  std::vector<double> losses;
  std::vector<double> gradient;
  double row_scale;

  Reference(const Array& logits, const Array& targets, const Options& options)
      : losses(targets.size()), gradient(logits.size()) {
    const int64_t classes = logits.shape.back();
    const auto counts = [&](int64_t row) {
      return targets[row] != static_cast<double>(options.ignore_index);
    };
    double counted = 0;
    for (int64_t row = 0; row < targets.size(); ++row) counted += counts(row) ? 1 : 0;
    const double divisor = options.reduction == Reduction::mean ? std::max(counted, 1.0) : 1;
    row_scale = options.scale.value / divisor;

    const double cap = options.softcap.value_or(0);
    const auto z = [&](int64_t i) {
      const double scaled = options.logit_scale * logits[i];
      return cap != 0 && scaled != masked ? cap * std::tanh(scaled / cap) : scaled;
    };
    const auto slope = [&](int64_t i) {
      return options.logit_scale * (cap != 0 && z(i) != masked ? 1 - z(i) * z(i) / (cap * cap) : 1);
    };

    double total = 0;
    for (int64_t row = 0; row < targets.size(); ++row) {
      if (!counts(row)) continue;
      const int64_t start = row * classes;
      const int64_t target = start + static_cast<int64_t>(targets[row]);
      double max = masked;
      double sum = 0;
      for (int64_t i = start; i < start + classes; ++i) max = std::max(max, z(i));
      for (int64_t i = start; i < start + classes; ++i) sum += std::exp(z(i) - max);
      for (int64_t i = start; i < start + classes; ++i) {
        gradient[i] = row_scale * slope(i) * (std::exp(z(i) - max) / sum - (i == target ? 1 : 0));
      }
      total += losses[row] = max - z(target) + std::log(sum);
    }
    if (options.reduction != Reduction::none) losses = {total / divisor};
  }
};

void expect_right(Device device, const Array& logits, const Array& targets,
                  const Options& options = {}) {
  SCOPED_TRACE(text(logits.dtype, logits.shape));
  const Reference reference(logits, targets, options);
  const bool half = logits.dtype == DType::float16;
  const double rounding = logits.dtype == DType::bfloat16 ? 0x1p-8 : half ? 0x1p-11 : 0x1p-24;
  for (const bool in_place : {false, true}) {
    hold_to_promises(device, training(logits, targets, options, in_place), [&](const Outputs& out) {
      for (int64_t i = 0; i < out[1].size(); ++i) {
        ASSERT_NEAR(out[1][i], reference.losses[i], 2e-6 * std::max(1.0, reference.losses[i]));
      }
      for (int64_t i = 0, size = logits.size(); i < size; ++i) {
        // Relative even for tiny entries; only the target's has had 1 subtracted.
        const double expected = reference.gradient[i];
        const double floor =
            (expected * reference.row_scale < 0 ? 1e-6 : 1e-36) * std::abs(reference.row_scale);
        ASSERT_NEAR(out[0][i], expected,
                    (rounding + 1e-5) * std::abs(expected) + floor + (half ? 0x1p-25 : 0))
            << i;
      }
    });
  }
}

Array targets_of(const std::vector<int64_t>& values) { return {{std::ssize(values)}, values}; }

HOTLOOP_TEST_ON_EACH_DEVICE(CrossEntropy);

TEST_P(CrossEntropy, MatchesAWorkedExample) {
  const Array logits({1, 2}, std::vector<float>{0, std::log(3.0F)});
  const Outputs out = run_once({device()}, training(logits, targets_of({0})));
  EXPECT_NEAR(out[1][0], std::log(4.0), 1e-6);
  EXPECT_NEAR(out[0][0], -0.75, 1e-6);
  EXPECT_NEAR(out[0][1], 0.75, 1e-6);
}

TEST_P(CrossEntropy, IsRightAtEveryWidth) {
  for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16}) {
    for (const int64_t classes : {1, 3, 17, 96, 97, 255, 519, 1000, 2049, 50257}) {
      if (dtype == DType::float16 && classes != 17 && classes != 50257) continue;
      const int64_t rows = classes < 5000 ? 37 : 3;
      expect_right(device(), normal(dtype, {rows, classes}, 1, 3),
                   integers(DType::int32, {rows}, 2, 0, classes));
    }
  }
}

// The CPU takes these in batches, so an ignored row that holds NaN shares vectors with others. The
// longest row of a batch has 32, 64 or 128 classes, by the instruction set.
TEST_P(CrossEntropy, IsRightOnManyRowsOfFewClasses) {
  for (const int64_t classes : {2, 7, 8, 9, 32, 33, 64, 65, 128, 129}) {
    Array logits = normal(classes == 7 ? DType::bfloat16 : DType::float32, {9001, classes}, 1, 3);
    Array targets = integers(DType::int64, {9001}, 2, 0, classes);
    logits.set(5 * classes, not_a_number<double>);
    targets.set(5, -100);
    expect_right(device(), logits, targets, {.reduction = Reduction::none});
  }
}

// Clusters of four and of eight, with an ignored row; and a row that none can hold.
TEST_P(CrossEntropy, IsRightOnLongRows) {
  for (const int64_t classes : {128'256, 262'144, 1'000'003}) {
    const Array logits = normal(DType::bfloat16, {3, classes}, 1, 3);
    const Array targets = targets_of({classes - 1, -100, classes / 3});
    const Reference reference(logits, targets, {});
    const Outputs out =
        run_once({device(), 0xFF, Placement::awkward}, training(logits, targets, {}, true));
    EXPECT_NEAR(out[1][0], reference.losses[0], 2e-6 * reference.losses[0]);
    for (int64_t i = 0, size = logits.size(); i < size; ++i)
      ASSERT_NEAR(out[0][i], reference.gradient[i], 0.004 * std::abs(reference.gradient[i])) << i;
  }
}

TEST_P(CrossEntropy, ReducesScalesAndIgnores) {
  const Array targets = integers(DType::int64, {30, 70}, 2, 0, 5);
  Array logits = normal(DType::float32, {30, 70, 5}, 1);
  for (int64_t row = 0; row < targets.size(); ++row) {
    if (targets[row] == 2) logits.set(row * 5, not_a_number<double>);
  }
  for (const Reduction reduction : {Reduction::mean, Reduction::sum, Reduction::none}) {
    expect_right(device(), logits, targets,
                 {.reduction = reduction, .ignore_index = 2, .scale = -65536});
  }
}

TEST_P(CrossEntropy, CountsFewTargetsAndManyAlike) {
  for (const int64_t rows : {33, 512, 513}) {
    for (const int64_t classes : {5, 1100}) {
      expect_right(device(), normal(DType::float32, {rows, classes}, 1),
                   integers(DType::int32, {rows}, 2, 0, 5), {.ignore_index = 2});
    }
  }
}

TEST_P(CrossEntropy, GivesZeroWhenNothingCounts) {
  expect_right(device(), normal(DType::float32, {2, 9}, 1), targets_of({-100, -100}));
  expect_right(device(), Array(DType::float32, {0, 9}), targets_of({}));
  expect_right(device(), Array(DType::float32, {1, 0}), targets_of({-100}));
}

TEST_P(CrossEntropy, TakesOneRowWithNoBatchAxis) {
  expect_right(device(), normal(DType::float32, {9}, 1), integers(DType::int32, {}, 1, 0, 9));
}

TEST_P(CrossEntropy, MasksClassesWithNegativeInfinity) {
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    const Array logits =
        generate(dtype, {1, 100000}, [](int64_t i) { return i == 77777 ? -3 : masked; });
    expect_right(device(), logits, targets_of({77777}));
  }
}

TEST_P(CrossEntropy, KeepsItsAccuracyAtExtremes) {
  Array spike = normal(DType::float32, {2, 3001}, 1);
  spike.set(3000, 1e4);
  spike.set(6001, 1e4);
  expect_right(device(), spike, targets_of({5, 3000}));
  expect_right(device(), generate(DType::float32, {1, 50}, [](int64_t i) { return 10000 + i % 3; }),
               targets_of({1}));
  expect_right(device(), normal(DType::float32, {1, 300000}, 2, 6), targets_of({9}));
  // A confident target, whose probability bfloat16 cannot tell from 0.988.
  expect_right(device(),
               generate(DType::bfloat16, {1, 2}, [](int64_t i) { return i == 0 ? 4.6 : 0; }),
               targets_of({0}));
}

TEST_P(CrossEntropy, GivesNaNToASpoiltRowAlone) {
  const Options each{.reduction = Reduction::none};
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    for (const int64_t classes : {40, 5000}) {
      const Array clean = normal(dtype, {3, classes}, 1);
      for (const double value : {not_a_number<double>, infinity<double>, masked}) {
        Array logits = clean;
        for (int64_t i = value == masked ? 0 : classes - 9;
             i < (value == masked ? classes : classes - 8); ++i)
          logits.set(classes + i, value);
        const Array targets = targets_of({0, 1, 2});
        const Outputs out = hold_to_isolation(device(), training(clean, targets, each),
                                              training(logits, targets, each), 1);
        EXPECT_TRUE(std::isnan(out[1][1])) << value;
        for (int64_t i = classes; i < 2 * classes; ++i) ASSERT_TRUE(std::isnan(out[0][i])) << value;
      }
    }
  }
}

TEST_P(CrossEntropy, ScalesTheLogitsBeforeCappingThem) {
  // A GPU gives these to a warp, a block and a cluster.
  for (const int64_t classes : {17, 5000, 40'000}) {
    Array logits = normal(DType::float32, {3, classes}, 1, 2);
    logits.set(1, masked);
    const Array targets = targets_of({0, -100, classes - 1});
    expect_right(device(), logits, targets, {.logit_scale = 0.3});
    expect_right(device(), logits, targets, {.softcap = 12, .logit_scale = 1.25});
  }
}

TEST_P(CrossEntropy, ScalesHugeLogitsWithoutOverflow) {
  const Array logits({1, 3}, std::vector<float>{1e30F, 0, -1e30F});
  for (const double scale : {0.3, 0.7, 1.1}) {
    const Outputs out =
        run_once({device()}, training(logits, targets_of({0}), {.logit_scale = scale}));
    for (const double value : {out[1][0], out[0][0], out[0][1], out[0][2]}) EXPECT_EQ(value, 0);
  }
}

TEST_P(CrossEntropy, ASaturatedCapPassesNoGradient) {
  const Array logits({1, 3}, std::vector<float>{1000, -1000, 2000});
  for (const double cap : {3.0, 30.0, 41.0, 50.0}) {
    const Outputs out = run_once(
        {device()}, training(logits, targets_of({1}), {.softcap = cap, .logit_scale = 1e6}));
    for (const double value : {out[0][0], out[0][1], out[0][2]}) EXPECT_EQ(value, 0) << cap;
  }
}

TEST_P(CrossEntropy, RefusesAScaleAndCapWhoseRatioIsBeyondFloat32) {
  for (const double scale : {1e-20, 1e20}) {
    const Scenario scenario = training(normal(DType::float32, {1, 3}, 1), targets_of({0}),
                                       {.softcap = 1 / scale, .logit_scale = scale});
    EXPECT_THAT([&] { run_once({device()}, scenario); }, throws<ValueError>("/ softcap must be"));
  }
}

TEST_P(CrossEntropy, RefusesAScaleThatIsNotFiniteAndPositive) {
  for (const double scale : {0.0, -1.0, infinity<double>, not_a_number<double>}) {
    const Scenario scenario =
        training(normal(DType::float32, {1, 3}, 1), targets_of({0}), {.logit_scale = scale});
    EXPECT_THAT([&] { run_once({device()}, scenario); }, throws<ValueError>("logit_scale must be"));
  }
}

// The values are held to PyTorch by the Python tests; this is one case worked out by hand.
TEST_P(CrossEntropy, KeepsThePromisesWithEveryOption) {
  for (const int64_t classes : {4, 40'000}) {
    const Scenario scenario = [&](Trial& trial) {
      const View logits =
          trial.input(generate(DType::float32, {3, classes}, [](int64_t) { return 3; }));
      const View targets = trial.input(targets_of({1, -100, 2}), Strides::any);
      const Options options{
          .label_smoothing = 0.25,
          .weight = trial.input(generate(DType::float32, {classes}, [](int64_t) { return 2; })),
          .softcap = 2,
          .z_loss = 0.5,
          .token_weight = trial.input(Array({3}, std::vector<float>{1, 9, 3}), Strides::any),
          .denominator = trial.input(Array({}, std::vector<int64_t>{8})),
          .scale = trial.input(Array({}, std::vector<float>{16}))};
      const MutableView out = trial.output(DType::float32, {3, classes});
      const MutableView value = trial.output(DType::float32, {});
      trial.run(loss::cross_entropy_workspace(logits), [&](const Context& context) {
        loss::cross_entropy_with_grad(logits, targets, value, out, options, context);
      });
    };
    hold_to_promises(device(), scenario, [&](const Outputs& out) {
      const double count = static_cast<double>(classes), squashed = std::tanh(1.5);
      const double size = 2 * squashed + std::log(count);
      EXPECT_NEAR(out[1][0], (2 * std::log(count) + size * size / 2) / 2, 1e-4);
      const double other = 2 * (1 - squashed * squashed) * (1.5 + size) / count;
      EXPECT_NEAR(out[0][0], other, 1e-5 * other);
      EXPECT_NEAR(out[0][1], other - 3 * (1 - squashed * squashed), 1e-5);
    });
  }
}

// The target has no weight and lies far below the rest, so all of the loss is the smoothing's.
TEST_P(CrossEntropy, SmoothsRightBesideAnOutlier) {
  for (const int64_t classes : {50, 5001, 70'001}) {
    Array logits = normal(DType::float32, {1, classes}, 1);
    logits.set(7, -1e9);
    double sum = 0;
    double total = 0;
    for (int64_t i = 0; i < classes; ++i) {
      sum += std::exp(logits[i]);
      total += i == 7 ? 0 : logits[i];
    }
    const auto count = static_cast<double>(classes);
    const Array weight = generate(DType::float32, {classes}, [](int64_t i) { return i != 7; });
    const Outputs out = run_once({device()}, [&](Trial& trial) {
      const Options options{
          .reduction = Reduction::sum, .label_smoothing = 0.5, .weight = trial.input(weight)};
      training(logits, targets_of({7}), options)(trial);
    });
    EXPECT_NEAR(out[1][0], ((count - 1) * std::log(sum) - total) / count / 2, 2e-5);
  }
}

TEST_P(CrossEntropy, DescribesEachToken) {
  for (const int64_t classes : {5, 111, 3001}) {
    Array logits = normal(DType::bfloat16, {4, classes}, 1, 3);
    for (const int64_t row : {0, 1, 2}) logits.set(row * classes + 1, masked);
    logits.set(classes + 2, 20);
    logits.set(2 * classes - 1, 20);
    logits.set(3 * classes + 3, not_a_number<double>);
    const Scenario scenario = [&](Trial& trial) {
      const View in = trial.input(logits);
      const View targets = trial.input(targets_of({0, 3, -100, 0}), Strides::any);
      const auto each = [&](DType dtype) { return trial.output(dtype, {4}, Strides::any); };
      const loss::TokenStats stats{each(DType::float32), each(DType::float32), each(DType::float32),
                                   each(DType::int64)};
      trial.run(loss::cross_entropy_workspace(in), [&](const Context& context) {
        loss::token_stats(in, targets, stats, -100, context);
      });
    };
    hold_to_promises(device(), scenario, [&](const Outputs& out) {
      for (const int64_t row : {0, 1, 2}) {
        const auto z = [&](int64_t i) { return logits[row * classes + i]; };
        double sum = 0;
        double mean = 0;
        int64_t best = 0;
        for (int64_t i = 0; i < classes; ++i) {
          sum += std::exp(z(i));
          mean += i == 1 ? 0 : z(i) * std::exp(z(i));
          best = z(i) > z(best) ? i : best;
        }
        EXPECT_NEAR(out[0][row], row == 2 ? 0 : z(3 * row) - std::log(sum), 1e-5);
        EXPECT_NEAR(out[1][row], std::log(sum), 1e-5);
        EXPECT_NEAR(out[2][row], std::log(sum) - mean / sum, 1e-5);
        EXPECT_EQ(out[3][row], best);
      }
      EXPECT_TRUE(std::isnan(out[0][3]) && std::isnan(out[1][3]) && std::isnan(out[2][3]));
      EXPECT_EQ(out[3][3], 3);
    });
  }
}

TEST_P(CrossEntropy, GivesTheLossAloneAndItsDivisor) {
  for (const int64_t classes : {7, 2049}) {
    const Array logits = normal(DType::float32, {3, classes}, 1, 3);
    const Array targets = targets_of({0, -100, 3});
    const Scenario scenario = [&](Trial& trial) {
      const View in = trial.input(logits);
      const View at = trial.input(targets, Strides::any);
      const MutableView value = trial.output(DType::float32, {});
      const MutableView divisor = trial.output(DType::float64, {});
      trial.run(loss::cross_entropy_workspace(in), [&](const Context& context) {
        loss::cross_entropy(in, at, value, {}, context);
        loss::mean_divisor(at, classes, divisor, {}, context);
      });
    };
    hold_to_promises(device(), scenario, [&](const Outputs& out) {
      EXPECT_NEAR(out[0][0], Reference(logits, targets, {}).losses[0], 1e-5);
      EXPECT_EQ(out[1][0], 2);
    });
  }
}

TEST_P(CrossEntropy, SplitsIntoLogSoftmaxAndItsBackward) {
  for (const int64_t classes : {7, 20'001}) {
    const Array logits = normal(DType::float32, {3, classes}, 1, 3);
    const Array targets = targets_of({0, 6, 3});
    const Reference reference(logits, targets, {.scale = 6});
    const Scenario scenario = [&](Trial& trial) {
      const View in = trial.input(logits);
      const View at = trial.input(targets, Strides::any);
      const MutableView value = trial.output(DType::float32, {});
      const MutableView log_probs = trial.output(DType::float32, logits.shape);
      const MutableView gradient = trial.output(DType::float32, logits.shape);
      trial.run(loss::cross_entropy_workspace(in), [&](const Context& context) {
        loss::log_softmax_nll(in, at, value, log_probs, context);
        loss::nll_backward(log_probs, at, gradient, 2, context);
      });
    };
    hold_to_promises(device(), scenario, [&](const Outputs& out) {
      EXPECT_NEAR(out[0][0], reference.losses[0], 1e-5);
      EXPECT_NEAR(out[1][1], std::log(reference.gradient[1] / 2), 1e-5);
      for (int64_t i = 0; i < 3 * classes; ++i)
        ASSERT_NEAR(out[2][i], reference.gradient[i], 1e-5 * std::abs(reference.gradient[i]));
    });
  }
}

// In a dense array, a GPU's vectors run on from one row into the next.
TEST_P(CrossEntropy, TurnsLogProbabilitiesIntoGradientsAtEveryWidth) {
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    for (const int64_t classes : {1, 3, 8, 13, 370, 2501}) {
      const Array log_probs = normal(dtype, {37, classes}, 1);
      const Array targets = integers(DType::int64, {37}, 2, 0, classes);
      const Scenario scenario = [&](Trial& trial) {
        const View at = trial.input(targets, Strides::any);
        const MutableView both = trial.in_place(log_probs);
        trial.run(loss::cross_entropy_workspace(both),
                  [&](const Context& context) { loss::nll_backward(both, at, both, 2, context); });
      };
      hold_to_promises(device(), scenario, [&](const Outputs& out) {
        for (int64_t i = 0; i < log_probs.size(); ++i) {
          const double hot = targets[i / classes] == static_cast<double>(i % classes) ? 1 : 0;
          const double exact = 2 * (std::exp(log_probs[i]) - hot);
          ASSERT_NEAR(out[0][i], exact,
                      std::abs(exact) * (dtype == DType::float32 ? 1e-6 : 4e-3) + 1e-6);
        }
      });
    }
  }
}

TEST_P(CrossEntropy, ItsBackwardSpoilsOnlyABadTargetsRow) {
  const Array log_probs = normal(DType::bfloat16, {4, 5}, 1);
  for (const bool in_place : {false, true}) {
    const Scenario scenario = [&](Trial& trial) {
      const View at = trial.input(targets_of({0, 5, -1, 3}), Strides::any);
      const MutableView out =
          in_place ? trial.in_place(log_probs) : trial.output(log_probs.dtype, log_probs.shape);
      const View in = in_place ? View(out) : trial.input(log_probs);
      trial.run(loss::cross_entropy_workspace(in),
                [&](const Context& context) { loss::nll_backward(in, at, out, 1, context); });
    };
    const auto check = [&](const Outputs& out) {
      for (int64_t i = 5; i < 15; ++i)
        EXPECT_TRUE(in_place ? out[0][i] == log_probs[i] : std::isnan(out[0][i]));
      for (const int64_t i : {4, 15}) EXPECT_NEAR(out[0][i] / std::exp(log_probs[i]), 1, 4e-3);
    };
    hold_to_fault(device(), "loss.nll_backward: targets[1] is 5, out of range for 5 classes",
                  scenario, check);
  }
}

TEST(Float16, EveryValueSurvivesAndTiesGoToEven) {
  for (uint32_t bits = 0; bits < 0x7C00; ++bits) {
    const auto exact = [](uint32_t b) {
      return std::ldexp((b & 1023) + (b >> 10 != 0 ? 1024 : 0), max_of<int>(b >> 10, 1) - 25);
    };
    const auto rounded = [](double value) {
      return narrow<Float16>(static_cast<float>(value)).bits;
    };
    ASSERT_EQ(widen(Float16{static_cast<std::uint16_t>(bits | 0x8000)}), -exact(bits));
    ASSERT_EQ(rounded(exact(bits)), bits);
    ASSERT_EQ(rounded((exact(bits) + exact(bits + 1)) / 2), bits + bits % 2);
  }
  EXPECT_EQ(widen(narrow<Float16>(-1e30F)), masked);
  EXPECT_TRUE(std::isnan(widen(narrow<Float16>(not_a_number<float>))));
}

TEST_P(CrossEntropy, RefusesBadArguments) {
  // With fewer rows, a GPU would not miss the workspace's last byte.
  const Array logits = normal(DType::float32, {513, 9}, 1);
  hold_to_refusals(device(), "loss.cross_entropy",
                   training(logits, integers(DType::int64, {513}, 2, 0, 9)));
}

TEST_P(CrossEntropy, ReportsATargetOutOfRange) {
  const Array logits = normal(DType::float32, {4, 9}, 1);
  const Options each{.reduction = Reduction::none};
  const Outputs clean = run_once({device()}, training(logits, targets_of({0, 0, 0, 3}), each));
  for (const bool in_place : {false, true}) {
    hold_to_fault(
        device(), "loss.cross_entropy_with_grad: targets[1] is -1, out of range for 9 classes",
        training(logits, targets_of({0, -1, 9, 3}), each, in_place), [&](const Outputs& out) {
          for (const int64_t row : {0, 3}) EXPECT_EQ(out[0].item(row), clean[0].item(row));
          for (const int64_t row : {1, 2}) {
            EXPECT_TRUE(std::isnan(out[1][row]));
            EXPECT_TRUE(in_place ? out[0].item(row) == logits.item(row)
                                 : std::isnan(out[0][row * 9]));
          }
        });
  }
}

}  // namespace
}  // namespace hotloop::test
