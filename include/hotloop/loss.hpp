// Training losses, fused with their gradients.
#pragma once

#include <cstddef>
#include <cstdint>

#include "hotloop/core.hpp"

namespace hotloop::loss {

enum class Reduction : std::uint8_t {
  mean,  ///< Over the rows that are not ignored. 0 if all are, where PyTorch gives NaN.
  sum,
  none,
};

struct CrossEntropyOptions {
  Reduction reduction = Reduction::mean;
  std::int64_t ignore_index = -100;
  float scale = 1;  ///< Multiplies the gradient, before it is rounded. The loss is not scaled.
};

/// loss = logsumexp(z) - z[target] for each row z of `logits`, reduced, and out = scale * dloss/dz.
///
///   logits   [..., V], float32 or bfloat16, contiguous along V
///   targets  [...], int32 or int64
///   loss     float32: a scalar, or [...] with Reduction::none
///   out      like `logits`. It may be `logits` itself, but may not overlap it otherwise.
///
/// Sums are float32 or better, and each gradient entry is rounded once. A row whose target is
/// `ignore_index` has loss 0 and gradient 0, whatever it holds. A logit of -inf is a masked class.
/// A row with NaN, +inf or only -inf gives NaN. Any other target outside [0, V) is an error
/// (promise 5 in core.hpp).
void cross_entropy_with_grad(const View& logits, const View& targets, const MutableView& loss,
                             const MutableView& out, const CrossEntropyOptions& options = {},
                             const Context& context = {});

/// One float a row; on the CPU, also one row of floats for each thread.
std::size_t cross_entropy_with_grad_workspace(const View& logits, const View& targets,
                                              const MutableView& loss, const MutableView& out,
                                              const CrossEntropyOptions& options = {});

}  // namespace hotloop::loss
