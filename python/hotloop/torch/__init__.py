"""The forms that use PyTorch's autograd."""

from hotloop.torch import functional
from hotloop.torch._cross_entropy import cross_entropy
from hotloop.torch._embedding import Embedding, EmbeddingBag
from hotloop.torch._head import LogProbs, linear_cross_entropy, linear_divergence, linear_log_probs
from hotloop.torch._lbfgs import minimize
from hotloop.torch._router import Routing, load_balance_loss, router_loss
from hotloop.torch._sparse import sparse_solve

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "LogProbs",
    "Routing",
    "cross_entropy",
    "functional",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_log_probs",
    "load_balance_loss",
    "minimize",
    "router_loss",
    "sparse_solve",
]
