"""A model's head: its last linear layer together with a loss, a tile of logits at a time.

losses      the three functions; arguments has what they share
whole       the way round the rest, for logits that fit the budget
operators   the two passes for compilers and transforms
autograd    what is done in which pass
targets, divergence     the two objectives: what a tile's logits are turned into
engine      makes each tile, and multiplies its gradient out
plan        chooses the tiles, and where they are kept
products    the layer, and its three matrix products
"""

from hotloop.torch._head.losses import (
    LogProbs,
    linear_cross_entropy,
    linear_divergence,
    linear_log_probs,
)

__all__ = ["LogProbs", "linear_cross_entropy", "linear_divergence", "linear_log_probs"]
