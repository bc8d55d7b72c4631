"""Lets a model or an objective use `jax.numpy`, which does not take the tracer's symbols.

JAX traces such a function first, and its jaxpr is then evaluated on the symbols. Every value here
is a NumPy array: of objects if it depends on a symbol, and otherwise of numbers.
"""

import functools
import traceback
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from numpy.typing import NDArray

from hotloop._compile.tracing.errors import refusal
from hotloop._compile.tracing.symbols import ACROSS_POINTS, Column, Symbol, objects, wrapped

# The tracer's names for JAX's primitives, where they differ.
_NAMES = {
    **{"sub": "subtract", "mul": "multiply", "div": "divide", "neg": "negative", "rem": "fmod"},
    **{
        "abs": "absolute",
        "pow": "power",
        "integer_pow": "power",
        "max": "maximum",
        "min": "minimum",
    },
    **{"lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal"},
    **{"ne": "not_equal", "and": "logical_and", "or": "logical_or", "not": "logical_not"},
    **{f"a{name}": f"arc{name}" for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "tan2")},
    **{"logistic": "expit", "lgamma": "gammaln", "is_finite": "isfinite"},
}
_REDUCTIONS = {
    **{"reduce_sum": "add", "reduce_prod": "multiply"},
    **{"reduce_max": "maximum", "reduce_min": "minimum"},
}
_RUNNING = {"cumsum": "add", "cumprod": "multiply"}
# Those that only move elements, with how many of their first operands are moved, or None for all.
_MOVES = {
    **dict.fromkeys(
        ("broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "copy", "tile"), 1
    ),
    **dict.fromkeys(("slice", "dynamic_slice", "gather", "split", "unstack"), 1),
    **{"concatenate": None, "stack": None, "pad": None, "dynamic_update_slice": 2},
}
# Those whose results depend on where a point is in its axis, though they may keep that axis.
_BY_POSITION = (*_RUNNING, "rev", "iota", "gather", "pad", "dynamic_update_slice")
(_POINTS,) = jax.export.symbolic_shape("points")
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "closed_call": "call_jaxpr"}


def traceable(function: Callable[..., Any]) -> Callable[..., Any]:
    def on_symbols(*arguments: Any) -> Any:
        try:
            return function(*arguments)
        except (TypeError, ValueError) as error:
            frames = traceback.walk_tb(error.__traceback__)
            if not any(
                frame.f_globals.get("__name__", "").startswith("jax.") for frame, _ in frames
            ):
                raise
        leaves = jax.tree.leaves(arguments)
        has_points = any(isinstance(leaf, Column) for leaf in leaves)
        values = [
            objects([leaf]) if isinstance(leaf, Column) else _as_value(leaf) for leaf in leaves
        ]
        with jax.enable_x64(True):
            if has_points:
                _require_pointwise(_traced(function, arguments, _POINTS).jaxpr)
            closed = _traced(function, arguments, 1)
            with jax.ensure_compile_time_eval():
                results = _evaluate(closed, values)
        if len(results) != 1:
            raise refusal(f"It must return one value, but gave {len(results)}")
        return wrapped(results[0][0] if has_points and results[0].shape == (1,) else results[0])

    return on_symbols


def _traced(function: Callable[..., Any], arguments: Any, points: Any) -> Any:
    def described(leaf: Any) -> jax.ShapeDtypeStruct:
        shape = (points,) if isinstance(leaf, Column) else _as_value(leaf).shape
        return jax.ShapeDtypeStruct(shape, np.float64)

    # JAX would remember the trace of the function itself, with what it closed over then.
    return jax.make_jaxpr(functools.partial(function))(*jax.tree.map(described, arguments))


def _require_pointwise(jaxpr: Any) -> None:
    """A model is compiled for one point, so nothing in it may mix the points or count them."""

    def open_sizes(atom: Any) -> list[Any]:
        return [size for size in atom.aval.shape if jax.export.is_symbolic_dim(size)]

    for equation in jaxpr.eqns:
        name = equation.primitive.name
        if name in _CALLS:
            _require_pointwise(equation.params[_CALLS[name]].jaxpr)
        elif name == "dim_as_value" or any(map(open_sizes, equation.invars + equation.outvars)):
            keeps_points = all(open_sizes(atom) == [_POINTS] for atom in equation.outvars)
            if not keeps_points or name in _BY_POSITION:
                raise refusal(ACROSS_POINTS, about_points=True)


def _as_value(value: Any) -> NDArray[Any]:
    return objects([value]).reshape(()) if isinstance(value, Symbol) else np.asarray(value)


def _evaluate(closed: Any, arguments: Sequence[NDArray[Any]]) -> list[NDArray[Any]]:
    jaxpr = closed.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))

    def read(atom: Any) -> NDArray[Any]:
        return _as_value(atom.val if isinstance(atom, Literal) else known[atom])

    for equation in jaxpr.eqns:
        results = _apply(equation, [read(atom) for atom in equation.invars])
        known.update(zip(equation.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _bind(equation: JaxprEqn, operands: Sequence[Any]) -> list[NDArray[Any]]:
    found = equation.primitive.bind(*operands, **equation.params)
    return [
        np.asarray(each) for each in (found if equation.primitive.multiple_results else [found])
    ]


def _apply(equation: JaxprEqn, operands: list[NDArray[Any]]) -> list[Any]:
    name, options = equation.primitive.name, equation.params
    if name in _CALLS:
        return _evaluate(options[_CALLS[name]], operands)
    if all(each.dtype != object for each in operands):
        types = [atom.aval.dtype for atom in equation.invars]  # type: ignore[attr-defined]
        return _bind(equation, [each.astype(to) for each, to in zip(operands, types, strict=True)])
    if name in ("div", "rem") and np.issubdtype(equation.outvars[0].aval.dtype, np.integer):  # type: ignore[attr-defined]
        raise refusal("A division of integers cannot be compiled")
    if name in _MOVES:
        return _move(equation, operands, _MOVES[name] or len(operands))
    first = operands[0]
    if name in _REDUCTIONS:
        for axis in sorted(options["axes"], reverse=True):
            first = _as_value(_ufunc(_REDUCTIONS[name], 2).reduce(first, axis))
        return [first]
    if name in _RUNNING and not options["reverse"]:
        return [_ufunc(_RUNNING[name], 2).accumulate(first, options["axis"])]
    if name == "stop_gradient":  # A solver needs the function's true gradient.
        return [first]
    if name == "round" and options["rounding_method"] == jax.lax.RoundingMethod.TO_NEAREST_EVEN:
        return [_ufunc("rint", 1)(first)]
    if name == "round":
        return [_ufunc("sign", 1)(first) * _ufunc("floor", 1)(abs(first) + 0.5)]
    if name == "dot_general" and not options["dimension_numbers"][1][0]:
        return [np.tensordot(first, operands[1], options["dimension_numbers"][0])]
    if name == "convert_element_type":
        return [_converted(first, equation.invars[0].aval.dtype, options["new_dtype"])]  # type: ignore[attr-defined]
    if name == "select_n" and len(operands) == 3:
        return [_ufunc("where", 3)(*(operands[i] for i in (0, 2, 1)))]
    if name == "rsqrt":
        return [_ufunc("power", 2)(first, -0.5)]
    if name == "integer_pow":
        operands.append(np.array(options["y"]))
    elif any(isinstance(each, tuple) or hasattr(each, "eqns") for each in options.values()):
        raise refusal(f"JAX's {name} cannot be compiled")
    return [_ufunc(_NAMES.get(name, name), len(operands))(*operands)]


def _converted(values: NDArray[Any], old: np.dtype[Any], new: np.dtype[Any]) -> Any:
    if new == np.bool_:
        return _ufunc("not_equal", 2)(values, 0)
    if old == np.bool_:
        return _ufunc("where", 3)(values, 1.0, 0.0)
    if jax.numpy.issubdtype(new, np.floating):
        return values
    if jax.numpy.issubdtype(new, np.integer) and jax.numpy.issubdtype(old, np.integer):
        return values
    raise refusal(f"A conversion from {old} to {new} cannot be compiled")


def _ufunc(name: str, arity: int) -> Any:
    return np.frompyfunc(functools.partial(_on_scalars, name), arity, 1)


def _on_scalars(name: str, *operands: Any) -> Any:
    symbol = next((each for each in operands if isinstance(each, Symbol)), None)
    if symbol is not None:
        return symbol.recording.apply(name, *operands)
    library = next(each for each in (np, jax.scipy.special) if hasattr(each, name))
    return np.asarray(getattr(library, name)(*operands)).item()


def _move(equation: JaxprEqn, operands: list[NDArray[Any]], count: int) -> list[NDArray[Any]]:
    """JAX moves the elements' numbers, which are then looked up."""
    moved, indices = operands[:count], operands[count:]
    if any(each.dtype == object for each in indices):
        raise refusal("An index must be a constant, and not depend on the arguments")
    pool = np.concatenate([each.astype(object).ravel() for each in moved])
    ends = np.cumsum([each.size for each in moved])
    places = [
        np.arange(end - each.size, end, dtype=float).reshape(each.shape)
        for each, end in zip(moved, ends, strict=True)
    ]
    found = _bind(equation, [*places, *indices])
    if any(np.isnan(each).any() for each in found):
        raise refusal("An index is out of range")
    return [pool[each.astype(int).ravel()].reshape(each.shape) for each in found]
