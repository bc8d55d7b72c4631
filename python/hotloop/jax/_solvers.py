"""Curve fits and whole minimisations. They have no derivatives."""

from collections.abc import Callable
from typing import Any, Unpack

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from hotloop import fit, lbfgs
from hotloop._arrays import Call, Output, fields_of
from hotloop.fit import _result as fit_result
from hotloop.fit._model import are_several
from hotloop.jax._formulas import traceable
from hotloop.jax._operation import Arguments, Batch, Operation, as_array, staged
from hotloop.lbfgs import _result as lbfgs_result

jax.tree_util.register_dataclass(fit.Result)
jax.tree_util.register_dataclass(lbfgs.Result)


def curve_fit(
    model: Callable[..., Any], x: Any, y: Array, p0: Array, **options: Unpack[fit.Options]
) -> fit.Result:
    """`fit.curve_fit`. The model may also be written with `jax.numpy`.

    The work is in float32 if `p0` is, or if JAX is not in its 64-bit mode.
    """
    call = Call("jax.curve_fit")
    call.keywords(options, fit.Options.__annotations__)
    if not callable(model):
        raise TypeError(f"{call.operation}: model must be callable, got {type(model).__name__}")
    predictors = {f"x{i}": each for i, each in enumerate(x)} if are_several(x) else {"x": x}
    given = _flattened(call, {**options, **predictors})
    start = jnp.atleast_1d(as_array(call.operation, "p0", p0))
    is_kept = start.dtype == jnp.float32 or jnp.iscomplexobj(start)
    given |= {
        "y": as_array(call.operation, "y", y),
        "p0": start if is_kept else start.astype(float),
    }
    return fit.Result(*staged(_fitting, given | {"model": model, "predictors": tuple(predictors)}))


def minimize(
    objective: lbfgs.Objective | Callable[[Any, Any], Any],
    x0: Array,
    *,
    data: Array | None = None,
    **options: Unpack[lbfgs.Options],
) -> lbfgs.Result:
    """`lbfgs.minimize` with an `Objective`.

    A function `objective(x, data)` of one problem, in `jax.numpy` or NumPy, is traced into one.
    """
    call = Call("jax.minimize")
    call.keywords(options, lbfgs.Options.__annotations__)
    if not (callable(objective) or isinstance(objective, lbfgs.Objective)):
        raise TypeError(
            f"{call.operation}: objective must be an Objective or a function, got "
            f"{type(objective).__name__}"
        )
    given = _flattened(call, {**options, "data": data})
    given |= {"x0": as_array(call.operation, "x0", x0), "objective": objective}
    return lbfgs.Result(*staged(_minimizing, given))


def _flattened(call: Call, given: Arguments) -> Arguments:
    """With a name for each bound. What all the problems share may stay on the host, as it is."""
    bounds = given.get("bounds")
    if isinstance(bounds, tuple | list) and len(bounds) == 2:
        given = given | {"bounds": type(bounds), "lower": bounds[0], "upper": bounds[1]}
    elif hasattr(bounds, "lb"):
        given = given | {"bounds": tuple, "lower": bounds.lb, "upper": bounds.ub}  # type: ignore[union-attr]

    def taken(name: str, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.ndim <= 1:
            return value.copy() if name[0] == "x" else value.tolist() or value.copy()
        if name == "fixed" and isinstance(value, Array) and not isinstance(value, jax.core.Tracer):
            return value.tolist()
        holds_arrays = isinstance(value, np.ndarray) or any(
            isinstance(leaf, Array) for leaf in jax.tree.leaves(value)
        )
        return as_array(call.operation, name, value) if holds_arrays else value

    return {name: taken(name, value) for name, value in given.items()}


def _with_bounds(given: Arguments) -> Arguments:
    if "lower" in given:
        given["bounds"] = given["bounds"]((given.pop("lower"), given.pop("upper")))
    return given


def _fit(model: Callable[..., Any], predictors: tuple[str, ...], **given: Any) -> list[Any]:
    x = given.pop("x") if predictors == ("x",) else tuple(map(given.pop, predictors))
    return fields_of(fit.curve_fit(traceable(model), x, **_with_bounds(given)))


def _fit_outputs(y: Any, p0: Any, **_: Any) -> list[Output]:
    return fit_result.result_outputs(y.shape[:-1], p0.shape[-1], p0.dtype)


def _fit_many(batch: Batch) -> list[Array]:
    """Every array broadcasts against y's leading axes, so the new one only has to come first."""
    y = batch.full("y")
    if y.ndim < 2:
        return batch.in_turn()
    mapped = {name: batch.arguments[name] for name in batch.mapped}
    aligned = {
        name: jnp.expand_dims(a, range(1, 1 + y.ndim - a.ndim)) for name, a in mapped.items()
    }
    return batch.call(**aligned | {"y": y})


def _minimize(objective: Any, x0: Any, **given: Any) -> list[Any]:
    if not isinstance(objective, lbfgs.Objective):
        objective = lbfgs.Objective.trace(traceable(objective))
    return fields_of(lbfgs.minimize(objective, x0, **_with_bounds(given)))


def _minimize_many(batch: Batch) -> list[Array]:
    objective = batch.arguments["objective"]
    # In one batch, a problem would have another number.
    if isinstance(objective, lbfgs.Objective) and "index" in objective.source:
        return batch.in_turn()
    return batch.folded({"x0": 1, "data": 1, "lower": 1, "upper": 1, "scale": 1, "sizes": 0}, "x0")


_fitting = Operation("jax.curve_fit", _fit, _fit_outputs, _fit_many)
_minimizing = Operation(
    "jax.minimize",
    _minimize,
    lambda x0, **_: lbfgs_result.result_outputs(x0.shape, x0.dtype),
    _minimize_many,
)
