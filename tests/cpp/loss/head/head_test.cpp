// The head's kernels, with one process making every tile, against the loss of the whole logits.
#include "hotloop/loss/head.hpp"

#include <cmath>

#include "core/text.hpp"
#include "harness/promises.hpp"
#include "hotloop/loss/divergence.hpp"

namespace hotloop::test {
namespace {

DType real_of(DType dtype) { return dtype == DType::float64 ? dtype : DType::float32; }

// From `first` to `end` along an axis.
template <class Void>
BasicView<Void> cut(BasicView<Void> view, int axis, int64_t first, int64_t end) {
  using Byte = std::conditional_t<std::is_const_v<Void>, const char, char>;
  view.data = static_cast<Byte*>(view.data) + first * view.strides[axis] * size_of(view.dtype);
  view.shape[axis] = end - first;
  return view;
}

// The arrays with a row for each token must be dense, so they are runs of one list.
class TokenArrays {
 public:
  TokenArrays(Trial& trial, DType real, int64_t tokens, int64_t widths)
      : list_(trial.in_place(Array(real, {tokens * widths}))), tokens_(tokens) {}

  MutableView next(int64_t width) {
    void* const data = cut(list_, 0, used_, list_.size()).data;
    used_ += tokens_ * width;
    return {data, list_.dtype, {tokens_, width}, {width, 1}, list_.device};
  }

 private:
  MutableView list_;
  int64_t tokens_;
  int64_t used_ = 0;
};

View as_one_part(const MutableView& sums) {
  const Dims shape{1, sums.shape[0], sums.shape[1]};
  return {sums.data, sums.dtype, shape, dense_strides(shape), sums.device};
}

void expect_near(const Array& got, const Array& expected, double relative, double floor) {
  for (int64_t i = 0, size = expected.size(); i < size; ++i)
    ASSERT_NEAR(got[i], expected[i], relative * std::abs(expected[i]) + floor) << i;
}

// The outputs of both are the gradient, and then the losses.
Outputs of_whole(Device device, const Array& logits, const Array& targets,
                 loss::CrossEntropyOptions options) {
  options.reduction = loss::Reduction::none;
  return run_once({device}, [&](Trial& trial) {
    const View in = trial.input(logits);
    const View wanted = trial.input(targets);
    const MutableView out = trial.output(logits.dtype, logits.shape);
    const MutableView value = trial.output(real_of(logits.dtype), {logits.shape[0]});
    trial.run(loss::cross_entropy_workspace(in), [&](const Context& context) {
      loss::cross_entropy_with_grad(in, wanted, value, out, options, context);
    });
  });
}

struct InTwoTiles {
  Array logits;
  Array targets;
  loss::HeadOptions options = {};
  int64_t overlap = 0;

  void operator()(Trial& trial) const {
    const int64_t tokens = targets.size();
    const int64_t classes = logits.shape[1];
    const int64_t split = classes / 3;
    const DType real = real_of(logits.dtype);
    const MutableView z = trial.in_place(logits);
    const View wanted = trial.input(targets, Strides::any);
    const View ones =
        trial.input(generate(real, {tokens}, [](int64_t) { return 1; }), Strides::any);
    const MutableView value = trial.output(real, {tokens}, Strides::any);
    TokenArrays arrays(trial, real, tokens, 2 * loss::sums_width + loss::slopes_width);
    const MutableView sums = arrays.next(loss::sums_width);
    const MutableView merged = arrays.next(loss::sums_width);
    const MutableView slopes = arrays.next(loss::slopes_width);
    const auto each_tile = [&](auto body) {
      body(cut(z, 1, split, classes), loss::Shard{split, classes});
      body(cut(z, 1, 0, split + overlap), loss::Shard{0, classes});
    };
    trial.run([&](const Context& context) {
      each_tile([&](const MutableView& tile, const loss::Shard& place) {
        loss::summarize_tile(tile, wanted, place, sums, options, context);
      });
      loss::conclude_tokens(as_one_part(sums), wanted, classes, {value}, merged, options, context);
      loss::token_slopes(merged, wanted, classes, {ones}, slopes, options, context);
      each_tile([&](const MutableView& tile, const loss::Shard& place) {
        loss::tile_gradient(tile, wanted, place, slopes, tile.dtype, options, context);
      });
    });
  }
};

std::vector<DType> types_on(Device device) {
  if (device.is_cuda()) return {DType::float32, DType::bfloat16, DType::float16};
  return {DType::float32, DType::bfloat16, DType::float16, DType::float64};
}

double rounding_of(DType dtype) {
  return dtype == DType::bfloat16 ? 0x1p-7 : dtype == DType::float16 ? 0x1p-10 : 1e-5;
}

HOTLOOP_TEST_ON_EACH_DEVICE(Head);

TEST_P(Head, TilesGiveWhatTheWholeLogitsDo) {
  const loss::CrossEntropyOptions every{
      .label_smoothing = 0.1, .softcap = 4, .z_loss = 0.01, .logit_scale = 0.7};
  for (const DType dtype : types_on(device())) {
    // Tiles for each of a GPU's teams.
    for (const int64_t classes : {1, 50, 301, 777, 9001, 12'288}) {
      SCOPED_TRACE(text(dtype, " ", classes));
      InTwoTiles step{normal(dtype, {5, classes}, 1, 3),
                      integers(DType::int32, {5}, 2, 0, classes)};
      step.targets.set(3, -100);
      if (classes % 2 == 1) step.options.loss = every;
      const Outputs expected = of_whole(device(), step.logits, step.targets, step.options.loss);
      hold_to_promises(device(), step, [&](const Outputs& out) {
        expect_near(out[0], expected[0], rounding_of(dtype), 2e-7);
        expect_near(out[1], expected[1], 1e-5, 1e-6);
      });
    }
  }
}

TEST_P(Head, AClassThatIsSummedTwiceIsAnError) {
  const InTwoTiles step{
      normal(DType::float32, {2, 9}, 1), integers(DType::int64, {2}, 2, 0, 9), {}, 1};
  EXPECT_THAT(
      [&] {
        run_once({device()}, step);
        synchronize();
      },
      throws<ValueError>("do not hold each class once"));
}

TEST_P(Head, ProbabilitiesThatAreOneHotGiveTheLossOfTheirClasses) {
  for (const int64_t classes : {7, 32, 33, 256, 257, 2048, 2056, 9001}) {
    const Array logits = normal(DType::float32, {5, classes}, 1, 3);
    const Array targets = integers(DType::int64, {5}, 2, 0, classes);
    const Array one_hot = generate(DType::bfloat16, logits.shape, [&](int64_t i) {
      return static_cast<double>(i % classes) == targets[i / classes];
    });
    const loss::CrossEntropyOptions options{
        .reduction = loss::Reduction::none, .label_smoothing = 0.1, .softcap = 4};
    const Outputs expected = of_whole(device(), logits, targets, options);
    const auto scenario = [&](Trial& trial) {
      const MutableView z = trial.in_place(logits);
      const View q = trial.input(one_hot);
      const MutableView value = trial.output(DType::float32, {5}, Strides::any);
      trial.run(loss::cross_entropy_workspace(z), [&](const Context& context) {
        loss::cross_entropy_with_grad(z, q, value, z, options, context);
      });
    };
    hold_to_promises(device(), scenario, [&](const Outputs& out) {
      expect_near(out[0], expected[0], 1e-5, 2e-7);
      expect_near(out[1], expected[1], 1e-5, 1e-6);
    });
  }
}

// Half the student's classes have three times the others' probability, and the teacher is uniform.
TEST_P(Head, TheDivergenceOfAWorkedExample) {
  const auto kl = [](double p, double q) {
    return p * std::log(p / q) + (1 - p) * std::log((1 - p) / (1 - q));
  };
  const auto divergence = [&](double beta, double s) {
    const double m = beta / 2 + (1 - beta) * s;
    return beta == 0   ? kl(0.5, s)
           : beta == 1 ? kl(s, 0.5)
                       : beta * kl(0.5, m) + (1 - beta) * kl(s, m);
  };
  for (const int64_t classes : {2, 120, 778, 4096, 9002}) {
    const Array student = generate(DType::float32, {3, classes},
                                   [](int64_t i) { return i % 2 == 0 ? std::log(3) : 0; });
    for (const double beta : {0.0, 0.25, 1.0}) {
      const auto scenario = [&](Trial& trial) {
        const MutableView s = trial.in_place(student);
        const View t = trial.input(Array(DType::bfloat16, student.shape));
        const MutableView sums = TokenArrays(trial, DType::float32, 3, loss::divergence_width)
                                     .next(loss::divergence_width);
        trial.run([&](const Context& context) {
          for (int round = 0; round < loss::divergence_rounds(beta); ++round) {
            loss::summarize_divergence(cut(s, 1, 0, 1), cut(t, 1, 0, 1), round, sums, {beta},
                                       context);
            loss::summarize_divergence(cut(s, 1, 1, classes), cut(t, 1, 1, classes), round, sums,
                                       {beta}, context);
          }
          loss::divergence_gradient(s, t, sums, static_cast<double>(classes) / 2, DType::float32,
                                    {beta}, context);
        });
      };
      const double slope = (divergence(beta, 0.750001) - divergence(beta, 0.749999)) / 2e-6;
      hold_to_promises(device(), scenario, [&](const Outputs& out) {
        EXPECT_NEAR(out[1][0], divergence(beta, 0.75), 2e-6);
        EXPECT_NEAR(out[0][0], slope * 0.75 * 0.25, 1e-5);
      });
    }
  }
}

// The operands are small whole numbers over 8, so their product is exact in any order.
TEST_P(Head, TheFusedProductGivesWhatItsLogitsDo) {
  constexpr int64_t tokens = 300;
  constexpr int64_t width = 328;
  constexpr int64_t classes = 523;
  constexpr int64_t pitch = 528;
  const auto operand = [](int64_t rows, unsigned seed) {
    const Array whole = integers(DType::int32, {rows, width}, seed, -3, 4);
    return generate(DType::bfloat16, whole.shape, [&](int64_t i) { return whole[i] / 8; });
  };
  const Array hidden = operand(tokens, 1);
  const Array weight = operand(classes, 2);
  const Array targets = integers(DType::int64, {tokens}, 3, 0, classes);
  const loss::HeadOptions options;
  bool is_fused = false;
  const auto scenario = [&](Trial& trial, double guess, bool is_kept) {
    const loss::Layer layer{trial.input(hidden), trial.input(weight), {}, false};
    const View wanted = trial.input(targets);
    const auto constant = [&](double value) {
      return trial.input(generate(DType::float32, {tokens}, [=](int64_t) { return value; }));
    };
    const loss::TokenUpstream upstream{constant(1), {}, constant(guess)};
    const MutableView out =
        cut(trial.in_place(Array(DType::bfloat16, {tokens, pitch})), 1, 0, classes);
    const MutableView value = trial.output(DType::float32, {tokens});
    TokenArrays arrays(trial, DType::float32, tokens, loss::slopes_width + 2 * loss::sums_width);
    const MutableView slopes = arrays.next(loss::slopes_width);
    const MutableView sums = arrays.next(loss::sums_width);
    const MutableView merged = arrays.next(loss::sums_width);
    is_fused = loss::has_fused_product(layer.hidden, layer.weight);
    trial.run(loss::product_workspace(layer), [&](const Context& context) {
      const auto keep =
          is_kept ? std::optional(loss::KeptTile{*upstream.reference, out}) : std::nullopt;
      loss::summarize_product(layer, wanted, {0, classes}, sums, keep, options, context);
      loss::conclude_tokens(as_one_part(sums), wanted, classes, {value}, merged, options, context);
      loss::token_slopes(merged, wanted, classes, upstream, slopes, options, context);
      loss::product_gradient(layer, wanted, {0, classes}, slopes, out, is_kept, options, context);
    });
  };
  const auto run = [&](double guess, bool is_kept, Mode mode) {
    return run_once({.device = device(), .fill = 0xFF, .mode = mode},
                    [&](Trial& trial) { scenario(trial, guess, is_kept); });
  };
  try {
    run(0, false, Mode::own_workspace);
  } catch (const ValueError& error) {
    EXPECT_FALSE(is_fused);
    EXPECT_THAT(error.what(), testing::HasSubstr("needs a Hopper GPU"));
    return;
  }

  const Array logits = generate(DType::float32, {tokens, classes}, [&](int64_t i) {
    double sum = 0;
    for (int64_t k = 0; k < width; ++k)
      sum += hidden[i / classes * width + k] * weight[i % classes * width + k];
    return sum;
  });
  const Outputs expected = of_whole(device(), logits, targets, {});
  for (const auto& [guess, is_kept] : {std::pair{0, false}, {0, true}, {-500, true}}) {
    const Outputs out = run(guess, is_kept, Mode::given_workspace);
    EXPECT_TRUE(out == run(guess, is_kept, Mode::captured));
    expect_near(out[1], expected[1], 1e-6, 1e-6);
    for (int64_t i = 0; i < tokens * pitch; ++i) {
      const int64_t token = i / pitch;
      const double wanted = i % pitch < classes ? expected[0][token * classes + i % pitch] : 0;
      ASSERT_NEAR(out[0][i] * out[2][token * loss::slopes_width], wanted, 0x1p-7 * std::abs(wanted))
          << i;
    }
  }
}

}  // namespace
}  // namespace hotloop::test
