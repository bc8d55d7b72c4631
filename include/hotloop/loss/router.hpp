// The losses that keep a mixture of experts balanced. Types are as in loss.hpp.
//
// Over the counted tokens of a sequence, f[i] is the share that list expert i, and P[i] the mean of
// their probabilities for it. A repeat within a token counts once, and an index outside [0, E)
// marks a dropped slot. The balance loss is alpha E sum(f P), averaged over the sequences; one with
// no counted tokens gives 0. The shares carry no gradient.
#pragma once

#include "hotloop/loss.hpp"

namespace hotloop::loss {

enum class Convention : std::uint8_t {
  switch_transformer,  ///< As above, and in Mixtral. Balanced routing gives alpha k.
  megatron,            ///< Divided by k.
};

struct BalanceOptions {
  double alpha = 1;
  Convention convention = Convention::switch_transformer;
  std::optional<View> mask =
      {};  ///< Boolean [T]: the tokens that count. The rest may hold anything.
  /// int32 or int64 [S + 1]: where each sequence starts, rising from 0 to T. Anything else is a
  /// ValueError, reported as promise 5 in core.hpp says. By default there is one sequence.
  std::optional<View> sequences = {};
};

/// All are real, and the arrays are dense [E], or [S, E] with `sequences`.
struct Balance {
  MutableView loss;       ///< A scalar.
  MutableView fraction;   ///< f
  MutableView mean_prob;  ///< P
  MutableView slope;  ///< dloss/dprobs, which is the same for all of a sequence's counted tokens.
};

/// probs is [T, E], contiguous along E, and experts is int32 or int64 [T, k].
void load_balance(const View& probs, const View& experts, const Balance& result,
                  const BalanceOptions& options = {}, const Context& context = {});

std::size_t load_balance_workspace(const View& probs, const BalanceOptions& options = {});

/// out = scale * dloss/dprobs, like probs. Needs no workspace.
void load_balance_backward(const View& slope, const MutableView& out, const Number& scale,
                           const BalanceOptions& options = {}, const Context& context = {});

enum class Scores : std::uint8_t {
  softmax,
  sigmoid,      ///< Divided by their sum.
  raw_sigmoid,  ///< The same for the balance loss, but the gates are the sigmoids themselves.
};

struct RouterOptions {
  BalanceOptions balance = {};
  Scores scores = Scores::softmax;
  bool normalize = true;  ///< Divides each token's gates by their sum.
  double z_loss = 0;      ///< Adds this times the counted tokens' mean of logsumexp(logits)^2.

  /// Real [E], contiguous. Experts are chosen by their softmax or their plain sigmoid plus this,
  /// which leaves the gates and the probabilities alone.
  std::optional<View> expert_bias = {};
  /// The experts lie in this many equal runs. A token chooses only within its `top_groups` best,
  /// ranked by the sum of the two best biased scores in each. By default that is all of them.
  std::int64_t groups = 1;
  std::optional<std::int64_t> top_groups = {};
  double scaling_factor = 1;  ///< Multiplies the gates, after `normalize`.
};

/// Every token is routed, whether or not it counts.
struct Routing {
  MutableView experts;  ///< int64 [T, k], dense: the best first, with ties to the lower index.
  MutableView gates;    ///< [T, k], dense, of the logits' type: those experts' probabilities.
  Balance balance;      ///< Its loss includes the z-loss.
  MutableView counted;  ///< An int64 scalar: how many tokens counted.
};

/// Scores, top-k and both losses, from router logits [T, E].
void router_loss(const View& logits, const Routing& result, const RouterOptions& options = {},
                 const Context& context = {});

/// About one real for each logit, or two with `expert_bias` or `top_groups`.
std::size_t router_loss_workspace(const View& logits, const RouterOptions& options = {});

/// What router_loss gave, and the gradients of something with respect to its loss and its gates.
struct RouterUpstream {
  View experts;
  View slope;
  View counted;
  Number loss = 1;
  std::optional<View> gates = {};  ///< Like the gates. By default 0.
};

/// out is that thing's gradient, like the logits. Needs no workspace.
void router_loss_backward(const View& logits, const RouterUpstream& upstream,
                          const MutableView& out, const RouterOptions& options = {},
                          const Context& context = {});

}  // namespace hotloop::loss
