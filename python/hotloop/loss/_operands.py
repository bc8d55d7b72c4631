"""Arguments that may come as plain numbers and lists, or as arrays."""

from hotloop import _core
from hotloop._call import REALS, Call
from hotloop._frameworks import Array


def real_of(dtype: str) -> str:
    """The type that sums over logits of this type are kept in."""
    return "float64" if dtype == "float64" else "float32"


def read_number(call: Call, name: str, value: float | Array) -> float | _core.Array:
    if isinstance(value, REALS):
        return float(value)
    if isinstance(value, str | complex | None):
        raise TypeError(
            f"{call.operation}: {name} must be a number or a scalar array, got {value!r}"
        )
    return call.read(name, value)
