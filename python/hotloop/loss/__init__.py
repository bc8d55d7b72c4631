"""Training losses, fused with their gradients. Autograd does not see these: see `hotloop.torch`.

Logits are [..., V] in float32, bfloat16 or float16, or on the CPU float64; targets are [...], of
any integer type. `cross_entropy` and `cross_entropy_with_grad` also take probabilities [..., V].
Losses are float32, or float64 with float64 logits, and weights become the same.

A logit of -inf is a masked class, and a row with NaN, +inf or only -inf gives NaN. A target out of
range that is not ignored raises IndexError: at once on the CPU, with nothing written, and from
`hotloop.synchronize()` on a GPU.
"""

from hotloop.loss._balance import Balance, load_balance
from hotloop.loss._cross_entropy import (
    Options,
    TokenStats,
    cross_entropy,
    cross_entropy_with_grad,
    log_softmax_nll,
    mean_divisor,
    nll_backward,
    token_stats,
)
from hotloop.loss._shards import (
    balance_of_tallies,
    merge_summaries,
    shard_gradient,
    summarize_shard,
    tally_experts,
)

__all__ = [
    "Balance",
    "Options",
    "TokenStats",
    "balance_of_tallies",
    "cross_entropy",
    "cross_entropy_with_grad",
    "load_balance",
    "log_softmax_nll",
    "mean_divisor",
    "merge_summaries",
    "nll_backward",
    "shard_gradient",
    "summarize_shard",
    "tally_experts",
    "token_stats",
]
