// Cross entropy, as its back ends see it, and the formulas that they share.
#pragma once

#include <cmath>

#include "core/arena.hpp"
#include "core/backend.hpp"
#include "core/fault.hpp"
#include "core/strided.hpp"
#include "hotloop/loss.hpp"

namespace hotloop::loss {

inline constexpr FaultSite cross_entropy_site{"loss.cross_entropy_with_grad", "targets", "classes"};

struct CrossEntropy {
  Source logits;
  Indices targets;
  Sink loss;
  Sink gradient;
  DType dtype;
  int64_t classes;
  bool in_place;
  CrossEntropyOptions options;

  HOTLOOP_INLINE int64_t rows() const { return targets.count; }
  HOTLOOP_INLINE bool is_ignored(int64_t target) const { return target == options.ignore_index; }
  HOTLOOP_INLINE bool is_bad(int64_t target) const {
    return !is_ignored(target) && (target < 0 || target >= classes);
  }

  /// What each row's loss is multiplied by, when `counted` rows are not ignored.
  HOTLOOP_INLINE double weight(int64_t counted) const {
    return options.reduction == Reduction::mean && counted > 0 ? 1 / static_cast<double>(counted)
                                                               : 1;
  }

  HOTLOOP_INLINE float gradient_scale(int64_t counted) const {
    return static_cast<float>(options.scale * weight(counted));
  }

  /// Room for the rows' losses, unless they go straight to the output.
  HOTLOOP_INLINE float* take_row_losses(Arena& arena) const {
    return arena.take<float>(options.reduction == Reduction::none ? 0 : rows());
  }

  HOTLOOP_INLINE float& row_loss(float* row_losses, int64_t row) const {
    return options.reduction == Reduction::none ? *loss.at<float>(row) : row_losses[row];
  }
};

template <Isa isa>
void run(Cpu<isa> cpu, const CrossEntropy& job, Arena& arena);
void run(const Cuda& gpu, const CrossEntropy& job, Arena& arena);

/// A row's softmax is exp(z - max) / sum.
struct Softmax {
  /// Starts at the lowest finite float, not at -inf, so that a masked class gives exp(-inf) = 0
  /// even before any other class has been seen.
  float max = -largest<float>;
  float sum = 0;

  /// The difference comes first: at logits of 1e4, max + log(sum) would round the logarithm away.
  HOTLOOP_INLINE float loss(float target_logit) const { return (max - target_logit) + logf(sum); }

  /// The one-hot is subtracted before any rounding to the logits' type.
  HOTLOOP_INLINE float target_gradient(float target_logit, float scale) const {
    return scale * (expf(target_logit - max) / sum - 1);
  }
};

}  // namespace hotloop::loss
