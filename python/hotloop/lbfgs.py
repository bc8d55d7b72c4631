"""Limited-memory BFGS on many independent problems at once, in float32 or float64."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

import numpy as np

from hotloop import _core
from hotloop._call import Call
from hotloop._frameworks import Array, framework_of
from hotloop._transfer import is_zero, upload

__all__ = ["History", "Result", "Status", "minimize"]


class History:
    """The L-BFGS direction, for callers with a line search of their own.

    Points and gradients are [B, n]. It serves one call at a time.
    """

    def __init__(
        self, x0: Array, g0: Array, *, history: int = 10, min_curvature: float = 1e-30
    ) -> None:
        call = Call("lbfgs.History", "x0", x0)
        self._history = _core.History(
            call.first,
            call.read("g0", g0),
            call.integer("history", history),
            call.number("min_curvature", min_curvature),
            call,
        )

    def step(self, x: Array, g: Array, *, out: Array | None = None) -> Array:
        """Stores the change since the last point, if its curvature is positive, and returns -H g.

        For a finite, nonzero g, the direction always points downhill.
        """
        call = Call("lbfgs.History.step", "x", x)
        direction, view = call.output(out, call.first.shape, call.first.dtype)
        self._history.step(call.first, call.read("g", g), view, call)
        call.changed(out)
        return direction

    def reset(self, x: Array, g: Array, mask: Array | None = None) -> None:
        """Starts again from x and g: every problem, or those where the boolean `mask` is true."""
        call = Call("lbfgs.History.reset", "x", x)
        chosen = None if mask is None else call.read("mask", mask)
        self._history.reset(call.first, call.read("g", g), chosen, call)


class Status(IntEnum):
    converged = 0
    """A tolerance was met. That finds a local minimum at best; and `ftol` only says that progress
    has stopped, which variables of very different sizes can bring about early."""
    max_iter = 1
    """The iterations ran out."""
    stalled = 2
    """No lower point was found, even along the gradient. The gradient may be wrong."""
    not_finite = 3
    """The start, or the value or gradient there, is NaN or infinite."""


@dataclass(frozen=True, eq=False)
class Result:
    """One of each for every problem. x is the point that converged, or else the best finite one."""

    x: Array
    fun: Array
    grad_norm: Array  # The projected gradient's infinity norm.
    status: Array  # int32, holding Status values.
    iterations: Array
    evaluations: Array

    @property
    def ok(self) -> Array:
        return is_zero(self.status)


def minimize(
    fun: Callable[[Array], tuple[Array, Array]],
    x0: Array,
    *,
    history: int = 10,
    gtol: float = 1e-5,
    ftol: float | None = None,
    xtol: float = 0.0,
    max_iter: int = 1000,
    bounds: tuple[Array | None, Array | None] | None = None,
    line_search: Literal["wolfe"] = "wolfe",
) -> Result:
    """Minimises B problems, each with its own line search and status.

    `fun(x)` gets a fresh [B, n] array of all the rows, in order, and returns (f [B], g [B, n]) of
    the same kind, type and device. If `x0` is [n], `fun` gets [1, n], and the result has no batch
    axis. `bounds` is (lower, upper); each broadcasts to x0, and may be None. Lists and numbers are
    rounded inward to x0's type. `fun` is only evaluated inside the bounds.

    A problem has converged when its projected gradient is within `gtol`; or five searches together
    lower f by no more than `ftol` times its size (by default four machine epsilons); or a step
    moves no variable by more than `xtol`. A tolerance of 0 turns the last two off.

    This waits for the device after each evaluation, so it cannot be captured in a CUDA graph.
    """
    call = Call("lbfgs.minimize", "x0", x0)
    call.only("line_search", line_search, "wolfe")
    if not callable(fun):
        raise TypeError(f"lbfgs.minimize: fun must be callable, got {type(fun).__name__}")
    shape, dtype = call.first.shape, call.first.dtype
    single = len(shape) == 1
    outputs = [call.empty(shape, dtype)]
    outputs += [call.empty(shape[:-1], each) for each in (dtype, dtype, "int32", "int32", "int32")]
    lower, upper = _read_bounds(call, bounds)

    def evaluate(trials: _core.Array) -> tuple[_core.Array, _core.Array]:
        x, view = call.empty(trials.shape, dtype)
        _core.copy(trials, view, call)
        return _read_evaluation(call, fun(x))

    _core.minimize(
        evaluate,
        call.first.batched() if single else call.first,
        [view.batched() if single else view for _, view in outputs],
        call.integer("history", history),
        call.number("gtol", gtol),
        None if ftol is None else call.number("ftol", ftol),
        call.number("xtol", xtol),
        call.integer("max_iter", max_iter),
        lower,
        upper,
        call,
    )
    return Result(*(array for array, _ in outputs))


def _read_bounds(call: Call, bounds: object) -> tuple[_core.Array | None, _core.Array | None]:
    if bounds is None:
        return None, None
    # Stricter than it need be, so that SciPy's (min, max) pairs for two variables are not misread.
    if (
        not isinstance(bounds, tuple)
        or len(bounds) != 2
        or any(isinstance(b, tuple) for b in bounds)
    ):
        raise TypeError(
            "lbfgs.minimize: bounds must be one tuple (lower, upper) of numbers, lists or arrays, "
            "not a pair for each variable"
        )

    lower, upper = (
        _on_host(call, name, bound) for name, bound in zip(("lower", "upper"), bounds, strict=True)
    )
    lower, upper = _rounded_inward(lower, upper, call.first.dtype)

    def read(name: str, given: Array | None, rounded: Array | None) -> _core.Array | None:
        if rounded is not None:
            return upload(call, rounded)
        return None if given is None else call.read(name, given)

    return read("lower", bounds[0], lower), read("upper", bounds[1], upper)


def _on_host(call: Call, name: str, bound: Array | None) -> Array | None:
    """The bound in float64, if it is to be converted to x0's type and device."""
    plain = isinstance(bound, int | float | list | np.generic)
    if not (plain or (isinstance(bound, np.ndarray) and call.gpu < 0)):
        return None
    real = not call.read(name, bound).dtype.startswith("complex")
    return np.asarray(bound, float) if real and call.first.dtype in ("float32", "float64") else None


def _rounded_inward(lower: Array | None, upper: Array | None, dtype: str) -> list[Array | None]:
    """Rounding to nearest could put a bound, and so an evaluation, on the wrong side of a pole."""
    try:  # Equal ends fix a variable, at the nearest value.
        fixed = lower is not None and upper is not None and lower == upper
    except ValueError:  # They do not broadcast, which is reported later, by name.
        fixed = False

    def toward(bound: Array, sign: float) -> Array:
        with np.errstate(over="ignore"):
            nearest = bound.astype(dtype)
        outside = (sign * nearest < sign * bound) & np.logical_not(fixed)
        return np.where(outside, np.nextafter(nearest, np.array(sign * np.inf, dtype)), nearest)

    return [
        None if bound is None else toward(bound, sign) for bound, sign in ((lower, 1), (upper, -1))
    ]


def _read_evaluation(call: Call, returned: object) -> tuple[_core.Array, _core.Array]:
    if not isinstance(returned, tuple | list) or len(returned) != 2:
        raise TypeError(
            f"lbfgs.minimize: fun must return a pair (f, g), got {type(returned).__name__}"
        )
    f, g = returned
    call.read("the objective's g", g)  # Refuses what is not an array, by name.
    dense = framework_of(g).dense(g)
    return call.read("the objective's f", f), call.read("the objective's g", dense)
