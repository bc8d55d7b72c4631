"""The forms that use PyTorch's autograd."""

from hotloop.torch import functional
from hotloop.torch._embedding import Embedding, EmbeddingBag
from hotloop.torch._experts import Dispatched, combine, dispatch
from hotloop.torch._fit import curve_fit
from hotloop.torch._graph import aggregate, segment_softmax
from hotloop.torch._head import LogProbs
from hotloop.torch._lbfgs import minimize
from hotloop.torch._losses import (
    cross_entropy,
    linear_cross_entropy,
    linear_divergence,
    linear_log_probs,
    load_balance_loss,
    router_loss,
)
from hotloop.torch._match import vote, warp
from hotloop.torch._router import Routing
from hotloop.torch._sparse import sparse_solve
from hotloop.torch._tables import EmbeddingTables

__all__ = [
    "Dispatched",
    "Embedding",
    "EmbeddingBag",
    "EmbeddingTables",
    "LogProbs",
    "Routing",
    "aggregate",
    "combine",
    "cross_entropy",
    "curve_fit",
    "dispatch",
    "functional",
    "linear_cross_entropy",
    "linear_divergence",
    "linear_log_probs",
    "load_balance_loss",
    "minimize",
    "router_loss",
    "segment_softmax",
    "sparse_solve",
    "vote",
    "warp",
]
