"""Fast, checked inner loops for GPUs and CPUs.

Operations take NumPy, PyTorch, CuPy or JAX arrays, or those of `to_device`. They run where the
arrays are, on the framework's current stream, and return the kind of array that went in.
"""

from hotloop import fit, grid, lbfgs, loss, match, rows, sparse
from hotloop._arrays import DeviceArray, to_device, to_host
from hotloop._runtime import Gpu, Info, info, set_threads, synchronize, threads

__all__ = [
    "DeviceArray",
    "Gpu",
    "Info",
    "fit",
    "grid",
    "info",
    "lbfgs",
    "loss",
    "match",
    "rows",
    "set_threads",
    "sparse",
    "synchronize",
    "threads",
    "to_device",
    "to_host",
]
