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
    trial.run(loss::cross_entropy_with_grad_workspace(in, classes, value, out, options),
              [&](const Context& context) {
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
    row_scale = options.scale / divisor;

    double total = 0;
    for (int64_t row = 0; row < targets.size(); ++row) {
      if (!counts(row)) continue;
      const int64_t start = row * classes;
      const int64_t target = start + static_cast<int64_t>(targets[row]);
      double max = masked;
      double sum = 0;
      for (int64_t i = start; i < start + classes; ++i) max = std::max(max, logits[i]);
      for (int64_t i = start; i < start + classes; ++i) sum += std::exp(logits[i] - max);
      for (int64_t i = start; i < start + classes; ++i) {
        gradient[i] = row_scale * (std::exp(logits[i] - max) / sum - (i == target ? 1 : 0));
      }
      total += losses[row] = max - logits[target] + std::log(sum);
    }
    if (options.reduction != Reduction::none) losses = {total / divisor};
  }
};

void expect_right(Device device, const Array& logits, const Array& targets,
                  const Options& options = {}) {
  SCOPED_TRACE(text(logits.dtype, logits.shape));
  const Reference reference(logits, targets, options);
  const double rounding = logits.dtype == DType::bfloat16 ? 0x1p-8 : 0x1p-24;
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
        ASSERT_NEAR(out[0][i], expected, (rounding + 1e-5) * std::abs(expected) + floor) << i;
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
  for (const DType dtype : {DType::float32, DType::bfloat16}) {
    for (const int64_t classes : {1, 3, 17, 1000, 2049, 50257}) {
      const int64_t rows = classes < 5000 ? 37 : 3;
      expect_right(device(), normal(dtype, {rows, classes}, 1, 3),
                   integers(DType::int32, {rows}, 2, 0, classes));
    }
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

TEST_P(CrossEntropy, RefusesBadArguments) {
  const Array logits = normal(DType::float32, {3, 9}, 1);
  hold_to_refusals(device(), "loss.cross_entropy_with_grad",
                   training(logits, targets_of({0, 1, 2})));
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
