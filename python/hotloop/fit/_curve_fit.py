"""The call's arguments, on their way to the library."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict, Unpack

import numpy as np

from hotloop import _core
from hotloop._arrays import Array, Call, DeviceArray, to_host, upload
from hotloop._arrays.bounds import read_bounds
from hotloop.fit._model import Model, trace
from hotloop.fit._result import Result, result_outputs


class Options(TypedDict, total=False):
    sigma: Array | None
    """The standard deviation of each point. It broadcasts to y."""
    absolute_sigma: bool
    """Whether sigma is in y's units. By default the covariance is scaled to suit the residuals."""
    bounds: tuple[Array | None, Array | None] | None
    """(lower, upper). Each broadcasts to the parameters. The model is only evaluated inside."""
    fixed: Sequence[bool] | Array | None
    """A boolean for each parameter, true for those that keep their starts."""
    mask: Array | None
    """Booleans that broadcast to y, true for the points that count."""
    loss: Literal["squares", "poisson", "huber", "cauchy"]
    loss_scale: float
    """For "huber" and "cauchy": the largest usual residual, over sigma. By default 1."""
    max_iter: int
    """The most steps that a fit may try. By default 1,000."""


def curve_fit(
    model: Callable[..., Any], x: Array, y: Array, p0: Array, **options: Unpack[Options]
) -> Result:
    """Fits `model(x, *parameters)` to each series of `y` [..., m], from `p0`. See `Options`.

    `x` broadcasts to y, or is a tuple of such arrays. `p0` is [n] or [..., n], for up to 32
    parameters. The work is in float32 if `p0` is a float32 array, and otherwise in float64. It runs
    where `y` is, and on a GPU does not wait.

    The model may use arithmetic, the common ufuncs of NumPy and scipy.special, `np.where`, and
    loops of fixed length. It is compiled on first use, which takes seconds, and cached on disk.
    """
    return solve(Call("fit.curve_fit", "y", y), model, x, p0, options)[0]


def solve(
    call: Call, function: Callable[..., Any], x: Array, p0: Array, options: Options
) -> tuple[Result, Model]:
    call.keywords(options, Options.__annotations__)
    if not callable(function):
        raise TypeError(f"{call.operation}: model must be callable, got {type(function).__name__}")
    shape = call.first.shape
    if not shape:
        raise ValueError(f"{call.operation}: y must be [..., points], got a scalar")
    dtype = (
        "float32"
        if call.read("p0", p0).dtype == "float32" and not isinstance(p0, list | tuple)
        else "float64"
    )
    start = _read(call, "p0", p0, dtype)
    start = start if start.shape else start.batched()
    n = start.shape[-1]
    if not 1 <= n <= 32:
        raise ValueError(f"{call.operation}: p0 must have from 1 to 32 parameters, got {n}")

    model = trace(call, function, x, n, dtype)
    lower, upper = _read_bounds(call, options.get("bounds"), dtype)
    named = {
        **options,
        "lower": lower,
        "upper": upper,
        "fixed": _read_fixed(call, options.get("fixed"), n),
    }
    named.pop("bounds", None)
    sigma, mask = options.get("sigma"), options.get("mask")
    named["sigma"] = None if sigma is None else _read_stream(call, "sigma", sigma, dtype)
    named["mask"] = None if mask is None else _read(call, "mask", mask, "bool")
    predictors = [_read_stream(call, "x", each, dtype) for each in model.columns]
    arrays, views = call.outputs(result_outputs(shape[:-1], n, dtype))
    fits = _core.Fits(predictors, call.first, start, views, named, call)

    flags = (
        sigma is not None or mask is not None,
        mask is not None,
        bool(lower or upper),
        named["fixed"] != 0,
    )
    features = ", ".join(
        [f"Loss::{options.get('loss', 'squares')}", *(str(f).lower() for f in flags)]
    )
    fits.run(model.passes(call.operation, call.gpu, features), model.packed_constants(), call)
    return Result(*arrays), model


def _read(call: Call, name: str, values: Array, dtype: str) -> _core.Array:
    """Lists, numbers, and NumPy's arrays of one axis go to whichever device y is on."""
    view = call.read(name, values)
    is_small = isinstance(values, np.ndarray) and values.ndim <= 1
    if call.gpu < 0 or not (
        is_small or isinstance(values, list | tuple | range | float | int | np.generic)
    ):
        return call.read_as(name, values, dtype)
    with np.errstate(over="ignore"):
        return upload(call, np.asarray(values, view.dtype if "complex" in view.dtype else dtype))


def _read_stream(call: Call, name: str, values: Array, dtype: str) -> _core.Array:
    """The kernels convert what each fit has of its own, which spares a copy as large as y."""
    view, points = call.read(name, values), call.first.shape[-1]
    if math.prod(view.shape) > points and not isinstance(values, list | tuple):
        return view
    if (
        name == "x"
        and math.prod(view.shape) == points
        and view.shape[-1:] not in ((), (1,), (points,))
    ):
        # A mesh grid, for a model that ravels its result.
        can_reshape = not isinstance(values, DeviceArray | list | tuple)
        values = (values if can_reshape else to_host(values)).reshape(-1)
    return _read(call, name, values, dtype)


def _read_bounds(
    call: Call, bounds: Any, dtype: str
) -> tuple[_core.Array | None, _core.Array | None]:
    """In any of the forms that SciPy takes."""
    if hasattr(bounds, "lb"):
        bounds = bounds.lb, bounds.ub
    if isinstance(bounds, list | tuple | np.ndarray) and len(bounds) == 2:
        is_shared = [
            isinstance(b, tuple) or (isinstance(b, np.ndarray) and b.ndim <= 1) for b in bounds
        ]
        bounds = tuple(
            np.asarray(b).tolist() if shared else b
            for b, shared in zip(bounds, is_shared, strict=True)
        )
    return read_bounds(call, bounds, dtype, refuse_crossed=True)


def _read_fixed(call: Call, fixed: Any, n: int) -> int:
    if fixed is None:
        return 0
    flags = np.asarray(fixed.tolist() if hasattr(fixed, "tolist") else fixed)
    if flags.dtype != bool or flags.shape != (n,):
        raise (ValueError if flags.dtype == bool else TypeError)(
            f"{call.operation}: fixed must be {n} booleans, one for each parameter, got {fixed!r}"
        )
    return sum(1 << i for i in range(n) if flags[i])
