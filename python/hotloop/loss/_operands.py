"""Arguments that may come as plain numbers and lists, or as arrays."""

import numbers

import numpy as np

from hotloop import _core
from hotloop._call import Call
from hotloop._frameworks import Array
from hotloop._transfer import upload


def real_of(dtype: str) -> str:
    """The type that sums over logits of this type are kept in."""
    return "float64" if dtype == "float64" else "float32"


def read_number(call: Call, name: str, value: float | Array) -> float | _core.Array:
    if isinstance(value, float | numbers.Real):
        return float(value)
    if isinstance(value, str | complex | None):
        raise TypeError(
            f"{call.operation}: {name} must be a number or a scalar array, got {value!r}"
        )
    return call.read(name, value)


def read_optional(
    call: Call, name: str, values: Array | None, dtype: str | None = None
) -> _core.Array | None:
    """A list goes to the call's device. With `dtype`, so does a NumPy array, if that is the CPU."""
    if values is None:
        return None
    view = call.read(name, values)
    if isinstance(values, list | tuple | range) or (
        dtype and isinstance(values, np.ndarray) and call.gpu < 0
    ):
        real = dtype is not None and not view.dtype.startswith("complex")
        return upload(call, np.asarray(values, dtype if real else view.dtype))
    return view
