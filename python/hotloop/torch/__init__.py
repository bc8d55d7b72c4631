"""The forms that use PyTorch's autograd."""

from hotloop.torch._lbfgs import minimize
from hotloop.torch._sparse import sparse_solve

__all__ = ["minimize", "sparse_solve"]
