"""The stand-ins that a traced function is given, and how Python's and NumPy's calls reach them.

A Symbol is one number. A Column has a number for each point of a fit, and stands for them all with
one node, so it takes only operations that treat every point alike. Symbols is an array of either.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn, Protocol

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import NDArray

from hotloop._compile.tracing.complexes import ON_COMPLEX, Complex
from hotloop._compile.tracing.errors import TraceError, refusal
from hotloop._compile.tracing.functions import ON_MASKS, ON_NUMBERS
from hotloop._compile.tracing.graph import Node
from hotloop._compile.tracing.routines import ROUTINES

_ARITIES = {"where": 3, "real": 1, "imag": 1, "angle": 1, "sinc": 1, "i0": 1}
_KNOWN = frozenset((*ON_NUMBERS, *ON_MASKS, *ON_COMPLEX))
_NUMPYS_NAMES = {
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    **{"abs": "absolute", "pow": "power", "sigmoid": "expit", "lgamma": "gammaln", "clamp": "clip"},
    **{"mul": "multiply", "div": "divide", "sub": "subtract", "conj": "conjugate"},
}
_OF_ALL_POINTS = ("sum", "mean", "std", "max", "min", "any", "all", "cumsum", "size", "shape")
# These take conditions as the numbers 0 and 1.
_COUNTING = ("sum", "mean", "cumsum", "average", "std", "var")
ACROSS_POINTS = (
    "A model must treat each point alone, with no sum, index or length over the points. Work out "
    "such a quantity beforehand, and pass it in the tuple x"
)


class Recorder(Protocol):
    """What symbols need of recording.py."""

    other_point: "Symbol"

    def apply(self, name: str, *operands: Any, method: str = "__call__", **options: Any) -> Any: ...


class _Dispatch:
    """NumPy's protocols, for a Symbol or an array of them."""

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        (out,) = options.pop("out", (None,))
        options.pop("dtype", None)
        recording = _recording_of(inputs)
        if recording is None or ufunc.signature is not None:
            result = wrapped(getattr(ufunc, method)(*map(plain, inputs), **options))
        elif method == "__call__":
            result = recording.apply(ufunc.__name__, *inputs)
            if "where" in options:
                result = np.where(options["where"], result, np.nan if out is None else out)
        else:
            result = recording.apply(ufunc.__name__, *inputs, method=method, **options)
        # Like a Python number, a Symbol or an array of floats is replaced by `+=`, not changed.
        if isinstance(out, Column) and isinstance(result, Symbol):
            out.node = result.node
        elif isinstance(out, np.ndarray) and out.dtype == object:
            plain(out)[...] = plain(result)
        else:
            return result
        return out

    def __array_function__(
        self, function: Callable[..., Any], _: Any, args: tuple[Any, ...], options: dict[str, Any]
    ) -> Any:
        name, recording = function.__name__, _recording_of([*args, *options.values()])
        if recording is not None and _ARITIES.get(name) == len(args) and not options:
            return recording.apply(name, *args)
        if name in ROUTINES and not (name.endswith("_like") and isinstance(self, np.ndarray)):
            return ROUTINES[name](*args, **options)
        if name in _COUNTING and args and isinstance(args[0], Symbols):
            args = (+args[0], *args[1:])
        if name in ("size", "shape") and isinstance(self, Column):
            raise refusal(ACROSS_POINTS, about_points=True)
        try:
            return wrapped(
                function(*map(_unwrapped, args), **{k: _unwrapped(v) for k, v in options.items()})
            )
        except (TypeError, ValueError) as error:
            if isinstance(error, TraceError) and ACROSS_POINTS in str(error):
                raise
            raise refusal(f"np.{name} cannot be compiled", about_points=True) from None

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], _: Any, args: tuple[Any, ...] = (), options: Any = None
    ) -> Any:
        name = function.__name__.removeprefix("special_")
        name, recording = _NUMPYS_NAMES.get(name, name), _recording_of(args)
        if name in ROUTINES:
            return ROUTINES[name](*args, **options or {})
        is_known = name in _KNOWN or name in _ARITIES
        return (
            recording.apply(name, *args)
            if recording and is_known and not options
            else NotImplemented
        )


class Symbol(_Dispatch, NDArrayOperatorsMixin):
    def __init__(self, recording: Recorder, node: Node | Complex) -> None:
        self.recording, self.node = recording, node

    def __getattr__(self, name: str) -> Any:
        """NumPy applies a ufunc to an array of objects by calling the method of that name."""
        known = _NUMPYS_NAMES.get(name, name)
        if name in ("real", "imag"):
            return self.recording.apply(name, self)
        if known in _KNOWN:
            return lambda *others: self.recording.apply(known, self, *others)
        if known in ROUTINES and name not in _OF_ALL_POINTS:
            return lambda *others, **options: ROUTINES[known](self, *others, **options)
        if isinstance(self, Column) and name in _OF_ALL_POINTS:
            raise refusal(ACROSS_POINTS, about_points=True)
        raise AttributeError(f"a traced number has no {name!r}")

    def _refuse(self, reason: str) -> NoReturn:
        is_active = isinstance(self.node, Complex) or self.node.active
        raise refusal(reason, about_points=not is_active)

    def __bool__(self) -> NoReturn:
        self._refuse(
            "`if`, `and`, `or`, `min` and `max` need a value that is not known yet. Write "
            "np.where(condition, a, b), &, |, np.minimum or np.maximum"
        )

    def __float__(self) -> NoReturn:
        self._refuse(
            "This needs a plain number, as float(), the math module and an array of floats do. "
            "Write np.exp for math.exp, and so on; leave out float(); and use np.where, or an "
            "array with dtype=object, in place of storing into floats"
        )

    def __index__(self) -> NoReturn:
        self._refuse("An index or a count must be a constant, and not depend on the arguments")

    __complex__, __int__ = __float__, __index__


class Column(Symbol):
    ndim = 1

    def ravel(self) -> "Column":
        return self

    flatten = ravel

    def __array__(self, dtype: Any = None, copy: Any = None) -> NDArray[Any]:
        # A predictor that left our sight could be asked for its length, and would say 3.
        if dtype not in (None, object) or (isinstance(self.node, Node) and not self.node.active):
            self._refuse("It makes a new array of its argument; use the argument as it is")
        return np.asarray(plain(self))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, Column) and isinstance(key.node, Node) and key.node.is_mask:
            return self.copy()  # The points that it drops are dropped when it is stored.
        parts = key if isinstance(key, tuple) else (key,)
        if all(p is None or p is ... or (isinstance(p, slice) and p == slice(None)) for p in parts):
            return wrapped(plain(self)[key])
        raise refusal(ACROSS_POINTS, about_points=True)

    def __setitem__(self, key: Any, value: Any) -> None:
        if not (isinstance(key, Column) and isinstance(key.node, Node) and key.node.is_mask):
            raise refusal("Only a condition can pick the points to store to; write np.where")
        self.node = self.recording.apply("where", key, value, self).node

    def __iter__(self) -> NoReturn:
        raise refusal(f"{ACROSS_POINTS}. Several predictors also go in a tuple", about_points=True)


class Symbols(_Dispatch, np.ndarray[Any, Any]):  # type: ignore[misc]
    pass


def objects(items: Sequence[Any]) -> NDArray[Any]:
    return np.fromiter(items, object, len(items))


def plain(value: Any) -> Any:
    """As an array of objects that NumPy's own code will take, or else as it is."""
    if isinstance(value, Column):
        other = value.recording.other_point
        return objects([other, Column(value.recording, value.node), other])
    if isinstance(value, Symbol):
        return objects([value]).reshape(())
    return value.view(np.ndarray) if isinstance(value, Symbols) else value


def _unwrapped(value: Any) -> Any:
    return type(value)(map(_unwrapped, value)) if type(value) in (list, tuple) else plain(value)


def wrapped(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(wrapped, value))
    if not (isinstance(value, np.ndarray) and value.dtype == object):
        return value
    return value.view(Symbols) if value.ndim else value.item()


def _recording_of(values: Iterable[Any]) -> Recorder | None:
    for value in values:
        if isinstance(value, Symbol):
            return value.recording
        holds_objects = isinstance(value, np.ndarray) and value.dtype == object
        if holds_objects or isinstance(value, list | tuple):
            found = _recording_of(value.flat if holds_objects else value)
            if found is not None:
                return found
    return None
