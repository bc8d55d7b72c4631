"""The forms for JAX, which work under `jit`, `vmap` and `shard_map`, and some under `grad`."""

from hotloop.jax._loss import cross_entropy
from hotloop.jax._match import nearest, search
from hotloop.jax._rows import bag, gather, scatter_add
from hotloop.jax._solvers import curve_fit, minimize
from hotloop.jax._sparse import sparse_solve

__all__ = [
    "bag",
    "cross_entropy",
    "curve_fit",
    "gather",
    "minimize",
    "nearest",
    "scatter_add",
    "search",
    "sparse_solve",
]
