"""Argument handling for one call. Shapes, types and overlap are checked in C++."""

import contextlib
import dataclasses
import math
import numbers
import sys
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hotloop import _core
from hotloop._arrays.frameworks import NUMPY, Array, Shape

# The usual type comes first, because asking an abstract class is slow.
REALS = (float, numbers.Real)
_INTEGERS = (int, numbers.Integral)
_DTYPES = frozenset(_core.dtype_names())

Output: TypeAlias = tuple[Shape, str]
"""The shape of an output, and NumPy's name for its type."""


class Described(Protocol):
    """All that an operation's outputs may depend on. An array that is being traced has it too."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> str: ...


class Description(NamedTuple):
    """The least that is Described."""

    shape: Shape
    dtype: str


def real_of(dtype: str) -> str:
    """The type that sums over this type are kept in."""
    return "float64" if dtype == "float64" else "float32"


class Call(_core.Call):
    """Adds the checks of what is not an array. `Call(operation)` serves for those alone.

    The bindings call these methods too, for any option that is not of its usual type.
    """

    __slots__ = ()

    def keywords(self, given: Iterable[str], known: Collection[str]) -> None:
        for name in given:
            if name not in known:
                listed = ", ".join(known)
                raise TypeError(
                    f"{self.operation}: there is no option {name!r}; there are {listed}"
                )

    def choice(self, name: str, value: object, choices: Sequence[object]) -> int:
        """The value's place among the choices."""
        with contextlib.suppress(ValueError):
            return choices.index(value)
        allowed = ", ".join(map(repr, choices))
        raise ValueError(f"{self.operation}: {name} must be one of {allowed}, got {value!r}")

    def number(self, name: str, value: float) -> float:
        if not isinstance(value, REALS):
            raise TypeError(
                f"{self.operation}: {name} must be a number, got {type(value).__name__}"
            )
        return float(value)

    def flag(self, name: str, value: bool) -> bool:
        if value not in (False, True):
            raise TypeError(f"{self.operation}: {name} must be True or False, got {value!r}")
        return bool(value)

    def integer(self, name: str, value: int, bits: int = 32) -> int:
        if not isinstance(value, _INTEGERS):
            raise TypeError(
                f"{self.operation}: {name} must be an integer, got {type(value).__name__}"
            )
        value = int(value)
        if value >> bits - 1 not in (0, -1):
            raise ValueError(f"{self.operation}: {name} must fit in {bits} bits, got {value}")
        return value

    def dtype(self, value: Any) -> str:
        """NumPy's name for an element type, from that name or a type of any framework."""
        name = str(value).removeprefix("torch.")
        if name not in _DTYPES:
            with contextlib.suppress(TypeError, ValueError):
                name = str(np.dtype(value))
        if name not in _DTYPES:
            raise TypeError(f"{self.operation}: dtype must be an element type, got {value!r}")
        return name

    def gpu_index(self, device: object) -> int:
        """N for "cuda:N", the current GPU for "cuda", or -1 for "cpu". A torch.device will do."""
        kind, colon, index = str(device).partition(":")
        if kind == "cpu" and not colon:
            return -1
        if kind == "cuda" and not colon:
            return _current_gpu()
        if kind == "cuda" and index.isascii() and index.isdigit():
            return self.integer("device", int(index))
        raise ValueError(
            f"{self.operation}: device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}"
        )

    def read_optional(self, name: str, array: Array | None) -> _core.Array | None:
        return None if array is None else self.read(name, array)

    def read_option(self, name: str, values: Array | None, kind: str) -> _core.Array | None:
        """`read_as` for an option, which may also be None, or a list on any device."""
        if values is None:
            return None
        listed = isinstance(values, list | tuple | range)
        if kind.startswith("float") and (
            listed or (self.gpu < 0 and isinstance(values, np.ndarray))
        ):
            dtype = self.read(name, values).dtype
            return upload(self, np.asarray(values, dtype if dtype.startswith("complex") else kind))
        if listed and self.gpu >= 0:
            return _uploaded(self, Call(self.operation, name, values).read_as(name, values, kind))
        return self.read_as(name, values, kind)

    def read_scalar(self, name: str, value: Array) -> float | _core.Array:
        """A number, or an array of one real element with any number of axes."""
        if isinstance(value, REALS):
            return float(value)
        if isinstance(value, str | complex | None):
            raise TypeError(
                f"{self.operation}: {name} must be a number or a scalar array, got {value!r}"
            )
        view = self.read(name, value)
        if math.prod(view.shape) != 1 or view.dtype.startswith("complex"):
            return view  # To be refused.
        if view.gpu < 0 <= self.gpu:  # As in PyTorch, a scalar on the host goes with any device.
            return float((value if hasattr(value, "item") else np.asarray(value)).item())
        if view.dtype not in ("float32", "float64", "int32", "int64"):
            view = self.read_as(name, value, "float64")
        return view.leading(0) if view.shape else view

    def typed_output(
        self, out: Array | None, usual: Output, dtype: object
    ) -> tuple[Array, _core.Array]:
        """`output`, where the caller may choose the type by `dtype`, by `out`, or by both."""
        if dtype is None:
            return self.output(out, usual)
        name = self.dtype(dtype)
        array, view = self.output(out, (usual[0], name))
        if view.dtype != name:
            raise TypeError(f"{self.operation}: dtype is {name}, but out is {view.dtype}")
        return array, view


def fields_of(result: Any) -> list[Array]:
    """The arrays of a result, in its order."""
    return [getattr(result, field.name) for field in dataclasses.fields(result)]


def upload(call: Call, array: NDArray[Any]) -> _core.Array:
    """Host values, as an array of the call's framework and device."""
    return _uploaded(call, NUMPY.read(array))


def _uploaded(call: Call, source: _core.Array) -> _core.Array:
    view = call.empty(source.shape, source.dtype)[1]
    _core.copy(source, view, call)
    return view


def _current_gpu() -> int:
    # PyTorch puts off telling CUDA of a change to a GPU that it has not used yet.
    torch = sys.modules.get("torch")
    if torch is not None and torch.cuda.is_initialized():
        return int(torch.cuda.current_device())
    return _core.current_gpu()
