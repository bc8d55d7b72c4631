"""The bounds of a minimisation, as arrays of its type on its device."""

import contextlib

import numpy as np

from hotloop import _core
from hotloop._arrays.call import Call, upload
from hotloop._arrays.frameworks import Array

_PLAIN = (int, float, list, tuple, range, np.generic)


def read_bounds(
    call: Call, bounds: object, dtype: str, *, refuse_crossed: bool = False
) -> tuple[_core.Array | None, _core.Array | None]:
    if bounds is None:
        return None, None
    # Stricter than it need be, so that SciPy's (min, max) pairs for two variables are not misread.
    if (
        not isinstance(bounds, tuple)
        or len(bounds) != 2
        or any(isinstance(b, tuple) for b in bounds)
    ):
        raise TypeError(
            f"{call.operation}: bounds must be one tuple (lower, upper) of numbers, lists or "
            "arrays, not a pair for each variable"
        )

    lower = on_host(call, "lower", _filled(bounds[0], -np.inf), dtype)
    upper = on_host(call, "upper", _filled(bounds[1], np.inf), dtype)
    lower, upper = _rounded_inward(lower, upper, dtype)
    if refuse_crossed and _cross(lower, upper):
        raise ValueError(
            f"{call.operation}: each lower bound must be at most its upper, and neither NaN"
        )

    def read(name: str, given: Array | None, rounded: Array | None) -> _core.Array | None:
        if rounded is not None:
            return upload(call, rounded)
        view = call.read_optional(name, given)
        # Any that float32 would round are left to be refused, since that could round them outward.
        exact = dtype == "float64" or (view and view.dtype.endswith(("16", "int8")))
        return call.read_as(name, given, dtype) if view and exact else view

    return read("lower", bounds[0], lower), read("upper", bounds[1], upper)


def _cross(lower: Array | None, upper: Array | None) -> bool:
    with contextlib.suppress(ValueError):  # If they do not broadcast, that is reported by name.
        return not np.all(
            (-np.inf if lower is None else lower) <= (np.inf if upper is None else upper)
        )
    return False


def _filled(bound: Array | None, end: float) -> Array | None:
    """In a list, None leaves one variable free."""
    return (
        [end if b is None else _filled(b, end) for b in bound] if isinstance(bound, list) else bound
    )


def on_host(call: Call, name: str, bound: Array | None, dtype: str) -> Array | None:
    """The values in float64, if it is to be converted to the call's type and device."""
    plain = isinstance(bound, _PLAIN)
    if not (plain or (isinstance(bound, np.ndarray) and call.gpu < 0)):
        return None
    real = not call.read(name, bound).dtype.startswith("complex")
    return np.asarray(bound, float) if real and dtype in ("float32", "float64") else None


def _rounded_inward(lower: Array | None, upper: Array | None, dtype: str) -> list[Array | None]:
    """Rounding to nearest could put a bound, and so an evaluation, on the wrong side of a pole."""
    fixed = False  # Equal ends fix a variable, at the nearest value; one may be rounded already.
    if lower is not None and upper is not None:
        # If they do not broadcast, that is reported later, by name.
        with contextlib.suppress(ValueError), np.errstate(over="ignore"):
            fixed = (
                (lower == upper) | (lower == upper.astype(dtype)) | (lower.astype(dtype) == upper)
            )
    if not np.any(fixed):
        fixed = False  # So that each bound keeps its own shape.

    def toward(bound: Array, sign: float) -> Array:
        with np.errstate(over="ignore"):
            nearest = bound.astype(dtype)
        outside = (sign * nearest < sign * bound) & np.logical_not(fixed)
        return np.where(outside, np.nextafter(nearest, np.array(sign * np.inf, dtype)), nearest)

    return [
        None if bound is None else toward(bound, sign) for bound, sign in ((lower, 1), (upper, -1))
    ]
