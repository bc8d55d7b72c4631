// The halves of the sharded losses, with one process playing every rank, against the whole losses.
#include "hotloop/loss/shards.hpp"

#include <cmath>

#include "core/text.hpp"
#include "harness/promises.hpp"

namespace hotloop::test {
namespace {

using loss::Reduction;
constexpr double masked = -infinity<double>;

struct Range {
  int64_t begin;
  int64_t end;
};

template <class Void>
BasicView<Void> part_of(BasicView<Void> view, int axis, Range range) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
  if (range.begin < range.end)
    view.data =
        static_cast<Byte*>(view.data) + range.begin * view.strides[axis] * size_of(view.dtype);
  view.shape[axis] = range.end - range.begin;
  return view;
}

MutableView row_of(const MutableView& view, int64_t row) {
  return {part_of(view, 0, {row, row + 1}).data, view.dtype, {view.shape[1]}, {1}, view.device};
}

// The outputs are the gradient and the loss, and with shards, the summaries and what they merge to.
struct Step {
  Array logits;
  Array targets;
  std::vector<Range> shards;
  loss::CrossEntropyOptions options = {};
  std::optional<Array> weight = {};
  bool in_place = false;

  void operator()(Trial& trial) const {
    const int axis = logits.shape.size() - 1;
    const int64_t classes = logits.shape.back();
    const DType real = logits.dtype == DType::float64 ? DType::float64 : DType::float32;
    const MutableView out =
        in_place ? trial.in_place(logits) : trial.output(logits.dtype, logits.shape);
    const View in = in_place ? View(out) : trial.input(logits);
    const View wanted = trial.input(targets, Strides::any);
    loss::CrossEntropyOptions given = options;
    if (weight) given.weight = trial.input(*weight);
    const MutableView value = trial.output(
        real, options.reduction == Reduction::none ? targets.shape : Dims{}, Strides::any);
    if (shards.empty()) {
      return trial.run(loss::cross_entropy_workspace(in), [&](const Context& context) {
        loss::cross_entropy_with_grad(in, wanted, value, out, given, context);
      });
    }

    const MutableView summaries = trial.output(
        DType::int64, {std::ssize(shards), loss::summary_length(targets.size(), logits.dtype)});
    const MutableView merged = trial.output(real, with_dim(targets.shape, 4));
    std::size_t workspace = 0;
    for (const Range& shard : shards)
      workspace = std::max(workspace, loss::cross_entropy_workspace(part_of(in, axis, shard)));
    // After a failed allocation it goes on from the shard that failed: earlier ones are
    // overwritten.
    std::size_t written = 0;
    trial.run(workspace, [&](const Context& context) {
      for (int64_t rank = 0; written == 0 && rank < std::ssize(shards); ++rank) {
        loss::summarize_shard(part_of(in, axis, shards[rank]), wanted,
                              {shards[rank].begin, classes}, row_of(summaries, rank), given,
                              context);
      }
      loss::merge_summaries(summaries, wanted, classes, value, merged, given, context);
      for (; written < shards.size(); ++written) {
        const Range shard = shards[written];
        loss::shard_gradient(part_of(in, axis, shard), wanted, {shard.begin, classes}, merged,
                             part_of(out, axis, shard), given, context);
      }
    });
  }
};

void expect_close(const Array& got, const Array& expected, double relative, double floor) {
  for (int64_t i = 0, size = expected.size(); i < size; ++i) {
    if (std::isfinite(expected[i])) {
      ASSERT_NEAR(got[i], expected[i], relative * std::abs(expected[i]) + floor) << i;
    } else {
      ASSERT_THAT(got[i], testing::NanSensitiveDoubleEq(expected[i])) << i;
    }
  }
}

void expect_as_whole(Device device, const Step& step) {
  SCOPED_TRACE(text(step.logits.dtype, step.logits.shape));
  Step whole = step;
  whole.shards = {};
  const Outputs expected = run_once({device}, whole);
  const DType dtype = step.logits.dtype;
  const double sums = dtype == DType::float64 ? 1e-13 : 4e-6;
  const double rounding = dtype == DType::bfloat16 ? 0x1p-7 : dtype == DType::float16 ? 0x1p-10 : 0;
  hold_to_promises(device, step, [&](const Outputs& out) {
    expect_close(out[0], expected[0], 3 * sums + rounding, sums / 40);
    expect_close(out[1], expected[1], sums, sums);
  });
}

// Out of order, uneven, and with an empty one.
std::vector<Range> cuts_of(int64_t classes) {
  return {{classes / 7, classes / 2 + 1},
          {classes / 7, classes / 7},
          {classes / 2 + 1, classes},
          {0, classes / 7}};
}

Array targets_of(const std::vector<int64_t>& values) { return {{std::ssize(values)}, values}; }

HOTLOOP_TEST_ON_EACH_DEVICE(ShardedCrossEntropy);

TEST_P(ShardedCrossEntropy, MatchesAWorkedExample) {
  const Step step{
      Array({1, 2}, std::vector<float>{0, std::log(3.0F)}), targets_of({0}), {{0, 1}, {1, 2}}};
  const Outputs out = run_once({device()}, step);
  EXPECT_NEAR(out[1][0], std::log(4.0), 1e-6);
  EXPECT_NEAR(out[0][0], -0.75, 1e-6);
  EXPECT_NEAR(out[0][1], 0.75, 1e-6);
}

TEST_P(ShardedCrossEntropy, ScalesTheLogitsAsTheWholeLossDoes) {
  Step step{normal(DType::float32, {3, 5000}, 1, 3),
            targets_of({0, -100, 4999}),
            cuts_of(5000),
            {.logit_scale = 0.3}};
  expect_as_whole(device(), step);
  step.options.softcap = 5;
  expect_as_whole(device(), step);
}

TEST_P(ShardedCrossEntropy, EqualsTheWholeLossAtEveryWidth) {
  for (const DType dtype : {DType::float32, DType::bfloat16, DType::float16, DType::float64}) {
    if (dtype == DType::float64 && device().is_cuda()) continue;
    for (const int64_t classes : {1, 17, 20'011}) {
      const int64_t rows = classes < 5000 ? 300 : 3;
      expect_as_whole(device(), {normal(dtype, {rows, classes}, 1, 3),
                                 integers(DType::int32, {rows}, 2, 0, classes),
                                 cuts_of(classes),
                                 {},
                                 {},
                                 dtype == DType::bfloat16});
    }
  }
  expect_as_whole(device(), {Array(DType::float32, {0, 5}), targets_of({}), cuts_of(5)});
}

TEST_P(ShardedCrossEntropy, EqualsTheWholeLossOnManyRows) {
  expect_as_whole(device(), {normal(DType::float32, {20'001, 6}, 1, 3),
                             integers(DType::int64, {20'001}, 2, 0, 6), cuts_of(6)});
}

// The offset would swamp a smoothing term that was not taken from differences.
TEST_P(ShardedCrossEntropy, EqualsTheWholeLossWithEveryOption) {
  for (const int64_t classes : {40, 9001}) {
    const Array noise = normal(DType::float32, {2, 3, classes}, 1, 3);
    Step step{generate(noise.dtype, noise.shape, [&](int64_t i) { return noise[i] + 1e4; }),
              Array({2, 3}, std::vector<int64_t>{0, 7, classes - 1, classes / 7, classes / 2, 3}),
              cuts_of(classes),
              {.ignore_index = 7, .label_smoothing = 0.2, .scale = -2}};
    expect_as_whole(device(), step);
    step.logits = noise;
    step.weight = generate(DType::float32, {classes}, [](int64_t i) { return i % 3; });
    for (const Reduction reduction : {Reduction::mean, Reduction::sum, Reduction::none}) {
      step.options = {reduction, 7, 0.1, {}, 4, 0.01};
      expect_as_whole(device(), step);
    }
  }
}

TEST_P(ShardedCrossEntropy, TreatsMasksAndNaNAsTheWholeLossDoes) {
  constexpr double nan = not_a_number<double>;
  const std::vector<double> values{masked, masked, 1,      2,       // A shard is masked.
                                   1,      2,      masked, 0,       // The target is.
                                   masked, masked, masked, masked,  // All are.
                                   nan,    0,      1,      2,      0, -masked,
                                   1,      2,      -3e38,  -3e38,  1, 0};
  Step step{generate(DType::float32, {6, 4}, [&](int64_t i) { return values[i]; }),
            targets_of({2, 2, 2, 2, 2, 2}),
            {{0, 2}, {2, 4}},
            {Reduction::none}};
  expect_as_whole(device(), step);
  step.options.label_smoothing = 0.1;
  step.weight = Array({4}, std::vector<float>{0, 0, 1, 2});
  expect_as_whole(device(), step);
}

TEST_P(ShardedCrossEntropy, ReportsABadTarget) {
  const Step step{normal(DType::float32, {3, 4}, 1),
                  targets_of({1, 4, 3}),
                  {{0, 3}, {3, 4}},
                  {Reduction::none},
                  {},
                  true};
  hold_to_fault(device(),
                text(device().is_cuda() ? "loss.merge_summaries" : "loss.summarize_shard",
                     ": targets[1] is 4, out of range for 4 classes"),
                step, [&](const Outputs& out) {
                  EXPECT_EQ(out[0].item(1), step.logits.item(1));
                  EXPECT_TRUE(std::isnan(out[1][1]));
                  EXPECT_TRUE(std::isfinite(out[1][0] + out[1][2]));
                });
}

TEST_P(ShardedCrossEntropy, ReportsShardsThatOverlapOrLeaveAGap) {
  const auto run_with = [&](const std::vector<Range>& shards) {
    return [=] {
      run_once({device()}, Step{normal(DType::float32, {2, 6}, 1), targets_of({0, 5}), shards});
    };
  };
  EXPECT_THAT(run_with({{0, 3}, {0, 3}}), throws<ValueError>("rank 1 has classes that an earlier"));
  EXPECT_THAT(run_with({{0, 3}, {4, 6}}),
              throws<ValueError>("some classes are in no rank's shard"));
}

TEST_P(ShardedCrossEntropy, ReportsASummaryOfOtherTargetsAmongMany) {
  constexpr int64_t rows = 20'001;
  const Scenario scenario = [](Trial& trial) {
    Array targets(DType::int64, {rows});
    const View logits = trial.input(normal(DType::float32, {rows, 3}, 1));
    const View theirs = trial.input(targets);
    targets.set(rows - 1, 1);
    const View mine = trial.input(targets);
    const MutableView value = trial.output(DType::float32, {});
    const MutableView summaries =
        trial.output(DType::int64, {1, loss::summary_length(rows, DType::float32)});
    const MutableView merged = trial.output(DType::float32, {rows, 4});
    trial.run(loss::cross_entropy_workspace(logits), [&](const Context& context) {
      loss::summarize_shard(logits, theirs, {0, 3}, row_of(summaries, 0), {}, context);
      loss::merge_summaries(summaries, mine, 3, value, merged, {}, context);
    });
  };
  EXPECT_THAT([&] { run_once({device()}, scenario); }, throws<ValueError>("other targets"));
}

TEST_P(ShardedCrossEntropy, RefusesBadArguments) {
  const Array logits = normal(DType::float32, {3, 4}, 1);
  const auto summarizing = [&](const loss::Shard& shard) {
    return [=](Trial& trial) {
      const View in = trial.input(logits);
      const View targets = trial.input(targets_of({0, 5, 2}));
      const MutableView summary =
          trial.output(DType::int64, {loss::summary_length(3, logits.dtype)});
      trial.run_waiting(0, [&](const Context& context) {
        loss::summarize_shard(in, targets, shard, summary, {}, {context.stream});
      });
    };
  };
  hold_to_refusals(device(), "loss.summarize_shard", summarizing({2, 9}));
  for (const loss::Shard shard : {loss::Shard{-1, 9}, {6, 9}, {0, 3}, {largest<int64_t>, 9}}) {
    EXPECT_THAT([&] { run_once({device()}, summarizing(shard)); },
                throws<ValueError>("do not lie within"));
  }
}

// The outputs are the loss, fraction, mean_prob and slope. The host adds up the tallies.
Outputs balance_over(Device device, const Array& probs, const Array& experts, const Array& mask,
                     const std::vector<Range>& shards) {
  const int64_t count = probs.shape[1];
  const loss::BalanceOptions plain{.alpha = 2, .convention = loss::Convention::megatron};
  const auto tallies_in = [&](auto flat) {
    return decltype(flat)(flat.data, flat.dtype, {3, count}, {count, 1}, flat.device);
  };
  const auto result_in = [&](Trial& trial) {
    const auto each = [&] { return trial.output(DType::float32, {count}); };
    return loss::Balance{trial.output(DType::float32, {}), each(), each(), each()};
  };
  if (shards.empty()) {
    return run_once({device}, [&](Trial& trial) {
      loss::BalanceOptions options = plain;
      options.mask = trial.input(mask);
      loss::load_balance(trial.input(probs), trial.input(experts), result_in(trial), options,
                         {trial.stream()});
    });
  }

  Array sums(DType::float64, {3 * count});
  for (const Range& shard : shards) {
    const Scenario tallying = [&](Trial& trial) {
      const View own = part_of(trial.input(probs), 0, shard);
      const View listed = part_of(trial.input(experts, Strides::any), 0, shard);
      const loss::BalanceOptions options{.mask =
                                             part_of(trial.input(mask, Strides::any), 0, shard)};
      const MutableView tallies = tallies_in(trial.output(DType::float64, {3 * count}));
      trial.run(loss::load_balance_workspace(own), [&](const Context& context) {
        loss::tally_experts(own, listed, tallies, options, context);
      });
    };
    Outputs tallies;
    hold_to_promises(device, tallying, [&](const Outputs& out) { tallies = out; });
    for (int64_t i = 0; i < sums.size(); ++i) sums.set(i, sums[i] + tallies[0][i]);
  }
  Outputs result;
  const Scenario finishing = [&](Trial& trial) {
    const View tallies = tallies_in(trial.input(sums));
    const loss::Balance balance = result_in(trial);
    trial.run([&](const Context& context) {
      loss::balance_of_tallies(tallies, experts.shape[1], balance, plain, context);
    });
  };
  hold_to_promises(device, finishing, [&](const Outputs& out) { result = out; });
  return result;
}

HOTLOOP_TEST_ON_EACH_DEVICE(ShardedBalance);

TEST_P(ShardedBalance, EqualsTheWholeLoss) {
  for (const int64_t count : {1, 8, 300}) {
    constexpr int64_t tokens = 900;
    const Array probs = generate(DType::bfloat16, {tokens, count},
                                 [](int64_t i) { return static_cast<double>(i * i % 101) / 101; });
    const Array experts = integers(DType::int32, {tokens, 3}, 1, -1, count);
    Array mask(DType::boolean, {tokens});
    for (int64_t i = 0; i < tokens; ++i) mask.as<bool>()[i] = i % 5 != 0;
    const Outputs expected = balance_over(device(), probs, experts, mask, {});
    const Outputs out = balance_over(device(), probs, experts, mask, cuts_of(tokens));
    EXPECT_GT(expected[0][0], 0);
    for (std::size_t i = 0; i < out.size(); ++i) expect_close(out[i], expected[i], 1e-6, 0);
  }
}

}  // namespace
}  // namespace hotloop::test
