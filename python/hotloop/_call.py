"""Argument handling for one call. Shapes, types and overlap are checked in C++."""

import contextlib
import numbers
from collections.abc import Callable, Mapping
from enum import Enum
from typing import Any, TypeVar

import numpy as np

from hotloop import _core
from hotloop._frameworks import Array, Shape, framework_of

_Choice = TypeVar("_Choice", bound=Enum)
# The usual type comes first, because asking an abstract class is slow.
REALS = (float, numbers.Real)
_INTEGERS = (int, numbers.Integral)
_DTYPES = frozenset(_core.dtype_names())


class Checks:
    """Checks the arguments that are not arrays, naming the operation in its errors."""

    __slots__ = ("operation",)

    def __init__(self, operation: str) -> None:
        self.operation = operation

    def keywords(self, given: Mapping[str, object], options: type) -> None:
        """Refuses a name that the TypedDict `options` lacks."""
        for name in given:
            if name not in options.__annotations__:
                known = ", ".join(options.__annotations__)
                raise TypeError(f"{self.operation}: there is no option {name!r}; there are {known}")

    def choice(self, name: str, value: str, choices: type[_Choice]) -> _Choice:
        try:
            return choices[value]
        except (KeyError, TypeError):
            allowed = ", ".join(map(repr, choices.__members__))
            raise ValueError(
                f"{self.operation}: {name} must be one of {allowed}, got {value!r}"
            ) from None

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
        """The index in "cuda" or "cuda:1", or -1 for "cpu". A torch.device will do."""
        kind, colon, index = str(device).partition(":")
        if kind == "cpu" and not colon:
            return -1
        if kind == "cuda" and (not colon or (index.isascii() and index.isdigit())):
            return self.integer("device", int(index or 0))
        raise ValueError(
            f"{self.operation}: device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}"
        )


class Call(Checks):
    """The first array decides the framework, device and stream of the outputs and the workspace."""

    __slots__ = ("_scratch", "first", "framework", "gpu", "stream")

    def __init__(self, operation: str, name: str, array: Array, *, written: bool = False) -> None:
        self.operation = operation
        try:
            self.framework = framework = framework_of(array)
            self.first = framework.write(array) if written else framework.read(array)
        except (TypeError, ValueError) as error:
            raise self._about(name, array, error) from None
        self.gpu = self.first.gpu
        self.stream = framework.stream(self.gpu) if self.gpu >= 0 else 0

    def read(self, name: str, array: Array, *, written: bool = False) -> _core.Array:
        try:
            framework = framework_of(array)
            view = framework.write(array) if written else framework.read(array)
        except (TypeError, ValueError) as error:
            raise self._about(name, array, error) from None
        if self.gpu >= 0 and framework.name != self.framework.name and view.gpu >= 0:
            # Each framework has its own current stream, and nothing would order the two.
            raise TypeError(
                f"{self.operation}: {name} is a {framework.name} array among {self.framework.name} "
                "arrays; on a GPU, convert it with from_dlpack"
            )
        return view

    def read_optional(self, name: str, array: Array | None) -> _core.Array | None:
        return None if array is None else self.read(name, array)

    def empty(self, shape: Shape, dtype: str) -> tuple[Array, _core.Array]:
        """A new output, and its view."""
        try:
            return self.framework.output(self.gpu, shape, dtype)
        except ValueError as error:
            raise ValueError(
                f"{self.operation}: cannot make a result of shape {list(shape)}: {error}"
            ) from None

    def output(self, out: Array | None, shape: Shape, dtype: str) -> tuple[Array, _core.Array]:
        """The caller's `out` if there is one, or else a new output; and its view."""
        if out is None:
            return self.empty(shape, dtype)
        return out, self.read("out", out, written=True)

    def typed_output(
        self, out: Array | None, shape: Shape, dtype: object, default: str
    ) -> tuple[Array, _core.Array]:
        """The same, where the caller may choose the type by `dtype`, by `out`, or by both."""
        name = default if dtype is None else self.dtype(dtype)
        array, view = self.output(out, shape, name)
        if dtype is not None and view.dtype != name:
            raise TypeError(f"{self.operation}: dtype is {name}, but out is {view.dtype}")
        return array, view

    def changed(self, array: Array | None) -> None:
        """To be called once an array of the caller's has been written."""
        if array is not None:
            framework_of(array).mark_changed(array)

    def scratch(self, size: int) -> _core.Array:
        """Called from C++ for a workspace, which lives as long as this call."""
        self._scratch = self.empty((size,), "uint8")[1]
        return self._scratch

    def _about(self, name: str, array: Array, error: Exception) -> Exception:
        kind: Callable[[str], Exception] = TypeError if isinstance(error, TypeError) else ValueError
        dtype = f" ({array.dtype})" if hasattr(array, "dtype") else ""
        return kind(f"{self.operation}: cannot use {name}{dtype}: {error}")
