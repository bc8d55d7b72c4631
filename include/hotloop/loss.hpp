// Training losses, fused with their gradients. loss/router.hpp has those of a mixture of experts.
//
//   logits   [..., V], contiguous along V: float32, bfloat16 or float16, and on the CPU float64 too
//   targets  [...], int32 or int64
//
// "Real" below means float32, or float64 if the logits are. Sums are at least that, and each entry
// of a gradient is scaled and then rounded once. A logit of -inf is a masked class. A row with NaN,
// +inf or only -inf gives NaN. A target outside [0, V) that is not ignored is an error (promise 5
// in core.hpp). An output like the logits may be the logits, but may not overlap them otherwise.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "hotloop/core.hpp"

namespace hotloop::loss {

enum class Reduction : std::uint8_t {
  mean,  ///< Divided by the counted rows' class weights. 0 if those sum to 0, where PyTorch gives
         ///< NaN.
  sum,
  none,
};

using hotloop::Number;

/// With p = softmax(z), class weights w and smoothing e, a counted row's loss is
///
///   token_weight * (-(1 - e) w[target] log p[target] - e / V sum(w log p) + z_loss logsumexp(z)^2)
///
/// so with smoothing, a masked class whose weight is not 0 makes it infinite, as in PyTorch.
struct CrossEntropyOptions {
  Reduction reduction = Reduction::mean;
  /// A row with this target has loss 0 and gradient 0, whatever it holds.
  std::int64_t ignore_index = -100;
  double label_smoothing = 0;
  std::optional<View> weight = {};     ///< Real [V], contiguous.
  std::optional<double> softcap = {};  ///< c: finite logits z first become c tanh(z / c).
  double z_loss = 0;
  std::optional<View> token_weight = {};  ///< Real [...]. It leaves the mean's divisor alone.
  /// Replaces the mean's divisor, as for gradient accumulation. 0 gives 0.
  std::optional<Number> denominator = {};

  /// Only for the gradient, which it multiplies. The loss is not scaled.
  Number scale = 1;
  /// Says that `loss` and `out` already hold the results for a scale of 1. The call then does
  /// nothing unless the scale is something else, which a GPU finds out without the host waiting.
  /// Even then it leaves a reduced loss alone.
  bool written_for_unit_scale = false;
  /// Says that logits which are being overwritten are of no further use. On a GPU, a bad target's
  /// row then becomes NaN, and cannot be mistaken for a gradient.
  bool disposable = false;

  /// Multiplies the logits before anything else, the softcap included: one over a temperature. It
  /// must be from 1e-30 to 1e30, and within a factor of 1e36 of any softcap. The gradient is still
  /// that of the logits as they were given.
  double logit_scale = 1;
};

/// `loss` is real: a scalar, or [...] with Reduction::none.
///
/// In this call and the next, `targets` may instead be probabilities q, of the logits' shape and of
/// any type with the same real. Then w[target] log p[target] above becomes sum(q w log p), the mean
/// divides by the number of rows, and `ignore_index` must be negative.
void cross_entropy(const View& logits, const View& targets, const MutableView& loss,
                   const CrossEntropyOptions& options = {}, const Context& context = {});

/// The same, and out = scale * dloss/dlogits, like the logits.
void cross_entropy_with_grad(const View& logits, const View& targets, const MutableView& loss,
                             const MutableView& out, const CrossEntropyOptions& options = {},
                             const Context& context = {});

/// Writes the mean's divisor, a float64 scalar, from `ignore_index` and `weight` alone. The sum of
/// these over the parts of a batch is each part's `denominator`. Needs no workspace.
void mean_divisor(const View& targets, std::int64_t classes, const MutableView& out,
                  const CrossEntropyOptions& options = {}, const Context& context = {});

/// Each is [...]. An ignored row gets a log_prob of 0, and the rest as usual.
struct TokenStats {
  MutableView log_prob;   ///< Real. Of the target.
  MutableView logsumexp;  ///< Real.
  MutableView entropy;    ///< Real.
  MutableView argmax;     ///< int64: the first greatest logit, or the first NaN.
};

/// From one read of the logits. V may be up to 2^32.
void token_stats(const View& logits, const View& targets, const TokenStats& stats,
                 std::int64_t ignore_index = -100, const Context& context = {});

/// The mean loss, a real scalar, and log p, like the logits. No target is ignored.
void log_softmax_nll(const View& logits, const View& targets, const MutableView& loss,
                     const MutableView& log_probs, const Context& context = {});

/// out = scale * (exp(log_probs) - onehot(targets)), with no division by the number of rows.
void nll_backward(const View& log_probs, const View& targets, const MutableView& out,
                  const Number& scale, const Context& context = {});

/// Enough for any call above on these logits: one real a row, and on the CPU one row of them for
/// each thread.
std::size_t cross_entropy_workspace(const View& logits);

}  // namespace hotloop::loss
