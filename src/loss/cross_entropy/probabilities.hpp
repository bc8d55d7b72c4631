// Cross entropy whose targets are probabilities q, for both devices. With class weights w and
// smoothing e, class i has the weight w (q (1 - e) + e / V), and the loss is the weighted sum of
// -log p. That is label smoothing's own term with other weights, so the same Sums give it.
#pragma once

#include "loss/walk/walk.hpp"

namespace hotloop::loss {

struct SoftCrossEntropy {
  /// Its targets are only a count of the rows, and its mean always has a denominator.
  CrossEntropy whole;
  Source probabilities;
  DType probability_type;

  template <class Team, class Real>
  HOTLOOP_INLINE void operator()(Team, int64_t row, Real* losses) const {
    if (whole.is_done()) return;
    const auto kept = static_cast<Real>(1 - whole.smoothing);
    const Real even = static_cast<Real>(whole.smoothing) / static_cast<Real>(whole.classes);
    const auto weights = [&](auto at) __attribute__((always_inline)) {
      auto q = at.load({probabilities.at<char>(row), probability_type}, Real{0});
      if (whole.smoothing == 0 && whole.weights == nullptr) return q;
      const auto of_class = class_weights<Real>(whole, 0, at);
      for (int i = 0; i < q.count; ++i) q[i] = of_class[i] * (q[i] * kept + even);
      return q;
    };
    const ShapedRow<Team> logits({whole.logits.at<char>(row), whole.dtype}, Shaping::of(whole));
    const auto tally = tally_row(logits, whole.classes, Spread::of_weights, weights);

    const Real log_sum = std::log(tally.sum);
    const Real pull =
        whole.z_loss != 0 ? static_cast<Real>(whole.z_loss) * (tally.max + log_sum) : 0;
    const Real token = whole.token_weights.data != nullptr ? *whole.token_weights.at<Real>(row) : 1;
    const Real loss = tally.spread + tally.weight * log_sum + pull * (tally.max + log_sum);
    if (Team::leads()) whole.set_loss(losses, row, token * loss);
    if (!whole.writes()) return;

    const Real scale =
        token * static_cast<Real>(whole.scale.get() * whole.reducer({}) * whole.logit_scale);
    const Real mass = (tally.weight + 2 * pull) / tally.sum;
    write_row<Team>({whole.out.at<char>(row), whole.dtype}, whole.classes, false,
                    [&](auto at) __attribute__((always_inline)) {
                      const auto z = logits(at);
                      auto gradient = weights(at);
                      for (int i = 0; i < z.count; ++i)
                        gradient[i] = scale * (mass * Team::exp(z[i] - tally.max) - gradient[i]);
                      logits.uncap(gradient, z);
                      return gradient;
                    });
  }
};

template <Isa isa>
void run(Cpu<isa> cpu, const SoftCrossEntropy& job, Arena& arena);
void run(const Cuda& gpu, const SoftCrossEntropy& job, Arena& arena);

}  // namespace hotloop::loss
