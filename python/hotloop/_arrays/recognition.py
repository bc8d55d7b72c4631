"""Which framework an array belongs to."""

import sys

import numpy as np

from hotloop._arrays.device_array import DeviceArray
from hotloop._arrays.frameworks import NUMPY, OWN, Array, CuPy, Framework, Torch
from hotloop._arrays.jax import Jax
from hotloop._arrays.placeholder import Placeholder, Recorded

_by_type: dict[type, Framework] = {np.ndarray: NUMPY, DeviceArray: OWN, Placeholder: Recorded()}


def framework_of(array: Array) -> Framework:
    return _by_type.get(type(array)) or _by_type.setdefault(type(array), _recognise(array))


def _recognise(array: Array) -> Framework:
    if isinstance(array, np.ndarray | np.generic | list | tuple | range | int | float):
        return NUMPY
    if "torch" in sys.modules and isinstance(array, sys.modules["torch"].Tensor):
        return Torch()
    if "cupy" in sys.modules and isinstance(array, sys.modules["cupy"].ndarray):
        return CuPy()
    if "jax" in sys.modules and isinstance(array, sys.modules["jax"].Array):
        return Jax()
    raise TypeError(
        f"expected a NumPy, PyTorch, CuPy, JAX or hotloop array, got {type(array).__name__}"
    )
