// Distillation: how far a student's softmax is from a teacher's, from tiles of their logits. The
// tiles and types are as in head.hpp, and the two sides' types must have the same "real".
//
//   forward     for each round, and then each tile: summarize_divergence
//   backward    for each tile: divergence_gradient
#pragma once

#include "hotloop/loss.hpp"

namespace hotloop::loss {

/// The reals that a token has in `sums`. They start as zeros, and the first ends as its divergence.
inline constexpr std::int64_t divergence_width = 8;

/// As in CrossEntropyOptions.
struct LogitShaping {
  double logit_scale = 1;
  std::optional<double> softcap = {};
};

/// Each side's logits are scaled, capped, and then divided by the temperature. With s and t their
/// softmaxes, a `beta` of 0 gives KL(t || s), and 1 gives KL(s || t). Between them it is
///
///   beta KL(t || m) + (1 - beta) KL(s || m),   where m = beta t + (1 - beta) s
struct DivergenceOptions {
  double beta = 0;
  double temperature = 1;
  LogitShaping student = {};
  LogitShaping teacher = {};
  /// Boolean [T]. A token outside it has divergence 0 and gradient 0, whatever it holds.
  std::optional<View> mask = {};
};

/// 1 for a beta of 0 or 1. Otherwise it is 2, since m needs both sides' sums first.
int divergence_rounds(double beta);

/// Both sides are [T, n]. A round, counted from 0, must see each class once before the next begins.
void summarize_divergence(const View& student, const View& teacher, int round,
                          const MutableView& sums, const DivergenceOptions& options = {},
                          const Context& context = {});

/// Overwrites the student's logits with `scale` times the gradient of each token's divergence.
/// `dtype` is as for tile_gradient. Neither call needs a workspace.
void divergence_gradient(const MutableView& student, const View& teacher, const View& sums,
                         const Number& scale, DType dtype, const DivergenceOptions& options = {},
                         const Context& context = {});

}  // namespace hotloop::loss
