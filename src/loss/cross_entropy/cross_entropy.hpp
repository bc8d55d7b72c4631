// One job describes every operation that takes a softmax of rows of logits. This file holds it, and
// the formulas that its back ends share.
//
// A row takes two passes. The first reduces it to a maximum and a sum of exponentials (Sums). Those
// give the loss and a few coefficients (Row), with which the second pass writes the gradient.
// rows.cuh does this on a GPU, and row_worker.hpp on a CPU.
#pragma once

#include <cmath>

#include "core/arena.hpp"
#include "core/backend.hpp"
#include "core/fault.hpp"
#include "loss/operands.hpp"

namespace hotloop::loss {

/// What a call needs to know of all its rows before it starts on one.
struct Totals {
  double targets;  ///< The counted targets' class weights.
  double classes;  ///< All the class weights.
};

struct CrossEntropy {
  enum class Task : std::uint8_t { loss, gradient, stats, log_softmax, nll_backward, divisor };

  Task task;
  const FaultSite* site;  ///< Null if a bad target is only to give NaN.
  Indices targets;
  int64_t classes;
  DType dtype = {};
  Source logits = {};
  Sink loss = {};  ///< With Task::stats, the log-probabilities.
  Sink out = {};
  bool in_place = false;  ///< A bad target's row is then left as it is.
  Sink logsumexp = {};
  Sink entropy = {};
  Sink argmax = {};

  Reduction reduction = Reduction::none;
  bool ignores = false;
  int64_t ignore_index = 0;
  double smoothing = 0;
  double logit_scale = 1;
  double softcap = 0;    ///< 0 for none.
  float float_gain = 1;  ///< gain<float>(), ready for a GPU, which then needs no register for it.
  double z_loss = 0;
  const void* weights = nullptr;
  Source token_weights = {};
  bool has_denominator = false;
  Operand denominator = {};
  Operand scale = {1};
  bool written_for_unit_scale = false;
  bool loss_from_output = false;  ///< The mean is taken from `out`, so as to need no workspace.

  HOTLOOP_INLINE int64_t rows() const { return targets.count; }
  HOTLOOP_INLINE bool sums() const { return task != Task::nll_backward; }
  HOTLOOP_INLINE bool writes() const { return task != Task::loss && task != Task::stats; }
  HOTLOOP_INLINE bool is_done() const { return written_for_unit_scale && scale.get() == 1; }

  /// Whether a logit needs more work than an exponential. The plain case has code of its own
  /// (General = false on a GPU), so that it does not pay for options that it does not use.
  HOTLOOP_INLINE bool is_general() const {
    return smoothing != 0 || logit_scale != 1 || softcap != 0 || task == Task::log_softmax;
  }

  /// The factor that a logit is first multiplied by: logit_scale, divided by softcap if there is
  /// one, so that scaling a capped logit costs nothing more.
  template <class Real>
  HOTLOOP_INLINE Real gain() const {
    const auto factor = static_cast<Real>(logit_scale);
    return softcap == 0 ? factor : factor * (1 / static_cast<Real>(softcap));
  }

  HOTLOOP_INLINE bool is_ignored(int64_t target) const { return ignores && target == ignore_index; }
  HOTLOOP_INLINE bool is_bad(int64_t target) const {
    return !is_ignored(target) && (target < 0 || target >= classes);
  }

  template <class Real>
  HOTLOOP_INLINE Real weight(int64_t column) const {
    return weights != nullptr ? static_cast<const Real*>(weights)[column] : 1;
  }

  /// A row's part of Totals::targets.
  template <class Real>
  HOTLOOP_INLINE Real share(int64_t target) const {
    return is_ignored(target) ? 0 : is_bad(target) ? 1 : weight<Real>(target);
  }

  HOTLOOP_INLINE bool counts_targets() const {
    return reduction == Reduction::mean && !has_denominator;
  }
  HOTLOOP_INLINE bool sums_class_weights() const { return smoothing != 0 && weights != nullptr; }
  HOTLOOP_INLINE bool needs_totals() const { return counts_targets() || sums_class_weights(); }

  /// What the sum of the rows' losses is multiplied by.
  HOTLOOP_INLINE double reducer(const Totals& totals) const {
    if (reduction != Reduction::mean) return 1;
    const double divisor = has_denominator ? denominator.get() : totals.targets;
    return divisor == 0 ? 0 : 1 / divisor;
  }

  /// The scale leaves the loss alone, so one that is already written is still right.
  HOTLOOP_INLINE bool sets_losses() const {
    return task != Task::nll_backward && !loss_from_output && !written_for_unit_scale;
  }

  /// How many rows' losses must wait in the workspace to be reduced.
  HOTLOOP_INLINE int64_t kept_losses() const {
    return reduction != Reduction::none && sets_losses() ? rows() : 0;
  }

  template <class Real>
  HOTLOOP_INLINE void set_loss(Real* kept, int64_t row, Real value) const {
    if (sets_losses()) (reduction == Reduction::none ? *loss.at<Real>(row) : kept[row]) = value;
  }
};

template <Isa isa>
void run(Cpu<isa> cpu, const CrossEntropy& job, Arena& arena);
void run(const Cuda& gpu, const CrossEntropy& job, Arena& arena);

/// The steps of checking a job. The first makes it, and the others fill it in.
CrossEntropy check_rows(Call& call, CrossEntropy::Task task, const View& logits,
                        const View& targets);
void check_options(Call& call, CrossEntropy& job, const View& targets,
                   const CrossEntropyOptions& options);
void check_loss(Call& call, CrossEntropy& job, const View& targets, const MutableView& loss);
void check_out(Call& call, CrossEntropy& job, const char* name, const MutableView& out,
               const View& logits);

/// The checked jobs of the two calls that have C forms.
CrossEntropy check_log_softmax_nll(Call& call, const View& logits, const View& targets,
                                   const MutableView& loss, const MutableView& log_probs);
CrossEntropy check_nll_backward(Call& call, const View& log_probs, const View& targets,
                                const MutableView& out, const Number& scale);

/// A row's softmax is exp(z - max) / sum.
template <class Real>
struct Sums {
  /// Starts at the lowest finite number, not at -inf, so that a masked class gives exp(-inf) = 0
  /// even before any other class has been seen.
  Real max = -largest<Real>;
  Real sum = 0;
  /// How far the logits lie below the maximum: sum(w (max - z)) for label smoothing, and sum(exp(z
  /// - max) (max - z)) for the entropy. Measuring from the maximum gives all terms one sign, so
  /// nothing cancels, even if the whole row has a large offset.
  Real spread = 0;
};

/// The scale and then the soft cap, for scalars or vectors. Infinities and NaN pass through.
template <class Value, class Real, class Tanh>
HOTLOOP_INLINE Value capped(Value z, Real gain, Real cap, Tanh tanh) {
  // As a sum, since a GPU's compiler would branch round the tanh of each value.
  return cap * tanh(z * gain) + (zero_if_finite(z) == 0 ? Value{} : z);
}

/// The soft cap's derivative, 1 - tanh^2, computed from the capped logit. It leaves out
/// logit_scale, which Row's coefficients already include. Subtracting before dividing makes it
/// exactly 0 where the cap saturates, and never negative.
template <class Value, class Real>
HOTLOOP_INLINE Value cap_slope(Value result, Real cap) {
  const Value below = (cap - result) * (1 / cap);
  const Value above = (cap + result) * (1 / cap);
  return result == -infinity<Real> ? Value{} : below * above;
}

/// weight * difference, except that a weight of 0 gives 0 even for a masked class, whose difference
/// is infinite.
template <class Value>
HOTLOOP_INLINE Value weighted(Value weight, Value difference) {
  return weight == 0 ? Value{} : weight * difference;
}

/// The loss of a row that is not ignored, and the coefficients of its gradient. For a class with
/// logit z and weight w, the gradient before the soft cap's derivative is
///
///   factor * exp(z - max) - even * w - (hot if the class is the target, else 0)
///
/// `even` comes from label smoothing, which spreads part of the target evenly over the classes.
template <class Real>
struct Row {
  Real loss = 0;
  Real max = 0;
  Real log_sum = 0;
  Real factor;
  Real even = 0;
  Real hot;

  /// For nll_backward, whose input is a softmax already.
  HOTLOOP_INLINE explicit Row(const CrossEntropy& job)
      : factor(static_cast<Real>(job.scale.get())), hot(factor) {}

  HOTLOOP_INLINE Row(const CrossEntropy& job, const Totals& totals, int64_t row, int64_t target,
                     Real target_logit, const Sums<Real>& sums)
      : max(sums.max), log_sum(std::log(sums.sum)) {
    // The difference comes first: at logits of 1e4, max + log(sum) would round the logarithm away.
    const Real nll = (max - target_logit) + log_sum;
    Real mass = hot = static_cast<Real>(1 - job.smoothing) * job.weight<Real>(target);
    loss = hot * nll;
    if (job.smoothing != 0) {
      even = static_cast<Real>(job.smoothing) / static_cast<Real>(job.classes);
      const auto all = static_cast<Real>(job.weights != nullptr ? totals.classes : job.classes);
      loss += even * (sums.spread + all * log_sum);
      mass += even * all;
    }
    if (job.z_loss != 0) {
      const Real pull = static_cast<Real>(job.z_loss) * (max + log_sum);
      loss += pull * (max + log_sum);
      mass += 2 * pull;
    }
    const Real token = job.token_weights.data != nullptr ? *job.token_weights.at<Real>(row) : 1;
    const Real scale =
        token * static_cast<Real>(job.scale.get() * job.reducer(totals) * job.logit_scale);
    loss *= token;
    factor = scale * mass / sums.sum;
    even *= scale;
    hot *= scale;
  }

  /// The gradient at the target, from its capped logit. The two main terms nearly cancel when the
  /// prediction is good, so they are subtracted before the result is rounded to the output's type.
  HOTLOOP_INLINE Real target_gradient(const CrossEntropy& job, int64_t target, Real logit) const {
    const Real value = factor * std::exp(logit - max) - hot - even * job.weight<Real>(target);
    return job.softcap != 0 ? value * cap_slope(logit, static_cast<Real>(job.softcap)) : value;
  }
};

/// Writes a row's TokenStats. A bad target's are all NaN, or 0.
template <class Real>
HOTLOOP_INLINE void set_stats(const CrossEntropy& job, int64_t row, int64_t target,
                              Real target_logit, const Sums<Real>& sums, int64_t argmax) {
  const bool bad = job.is_bad(target);
  const Real log_sum = bad || sums.sum == 0 ? not_a_number<Real> : std::log(sums.sum);
  *job.loss.at<Real>(row) = job.is_ignored(target) ? 0 : (target_logit - sums.max) - log_sum;
  *job.logsumexp.at<Real>(row) = sums.max + log_sum;
  *job.entropy.at<Real>(row) = log_sum + sums.spread / sums.sum;
  *job.argmax.at<int64_t>(row) = bad ? 0 : argmax;
}

}  // namespace hotloop::loss
