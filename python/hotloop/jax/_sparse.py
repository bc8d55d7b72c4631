"""The sparse solve, with derivatives of any order.

With x = A^-1 r, the tangent is A^-1 (dr - dA x). That is a linear solve, which JAX transposes for
reverse mode. Inside this file, values are [B or 1, nnz] and right-hand sides [B or 1, k, n].
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from hotloop import _core
from hotloop._arrays import NUMPY, Call
from hotloop.jax._custom_call import first_gpu
from hotloop.jax._operation import Batch, Operation, as_array, staged
from hotloop.sparse import Plan, SolveOptions
from hotloop.sparse._plan import Given, kept_bytes
from hotloop.sparse._results import run_solve, solve_outputs

_OPERATION = "jax.sparse_solve"


def sparse_solve(plan: Plan, values: Array, rhs: Array) -> Array:
    """`plan.solve(values, rhs).x`. For one system, `values` may be [nnz] and `rhs` [n] or [k, n].

    A system that is not solved gives NaN, and NaN gradients unless its upstream gradient is zero.
    """
    if not isinstance(plan, Plan):
        raise TypeError(f"{_OPERATION}: plan must be a sparse.Plan, got {type(plan).__name__}")
    values, rhs = as_array(_OPERATION, "values", values), as_array(_OPERATION, "rhs", rhs)
    n, nnz, own = plan.stats.n, plan.stats.nnz, rhs.ndim - values.ndim
    if (
        values.ndim not in (1, 2)
        or own not in (0, 1)
        or (values.shape[-1], rhs.shape[-1]) != (nnz, n)
    ):
        raise ValueError(
            f"{_OPERATION}: values and rhs must be [B, {nnz}] and [B, {n}] or [B, k, {n}], or the "
            f"same with no B, got {list(values.shape)} and {list(rhs.shape)}"
        )
    if rhs.dtype != values.dtype:
        raise TypeError(f"{_OPERATION}: rhs must be {values.dtype}, got {rhs.dtype}")
    pattern = _Pattern(plan._plan, plan._given)
    return staged(_in_any_shape, {"pattern": pattern, "values": values, "rhs": rhs})


@dataclass(frozen=True)
class _Pattern:
    """What a compiled function needs of a plan."""

    plan: _core.Plan
    given: Given

    def __hash__(self) -> int:
        return id(self.plan)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Pattern) and self.plan is other.plan

    def times(self, values: Array, x: Array) -> Array:
        """A x, where x has the whole batch."""
        indptr, columns = self.given["indptr"], self.given["indices"]
        rows = np.repeat(np.arange(len(indptr) - 1, dtype=np.int32), np.diff(indptr))

        def product(entries: Array, to: Any, taken: Any) -> Array:
            terms = entries[:, None] * x.at[..., taken].get(mode="promise_in_bounds")
            return (
                jnp.zeros_like(terms, shape=x.shape)
                .at[..., to]
                .add(terms, mode="promise_in_bounds")
            )

        if not self.given["triangle"]:
            return product(values, rows, columns)
        mirrored = values if self.given["kind"] == "symmetric" else values.conj()
        return product(values, rows, columns) + product(mirrored * (rows != columns), columns, rows)

    def factors_for(self, values: Array) -> Array | None:
        """Their size depends on the platform, which is not known yet, so they suit either."""
        like = NUMPY.read(np.broadcast_to(np.zeros((), values.dtype), values.shape))
        size = max(kept_bytes(self.plan, like, gpu) for gpu in {-1, first_gpu()})
        return _factoring(plan=self.plan, values=values, size=size)[0] if size else None


def _in_any_shape(pattern: _Pattern, values: Array, rhs: Array) -> Array:
    is_alone, is_vector = values.ndim == 1, rhs.ndim == values.ndim
    values, rhs = (values[None], rhs[None]) if is_alone else (values, rhs)
    x = _solve(pattern, values, rhs[:, None] if is_vector else rhs, None)
    x = x[:, 0] if is_vector else x
    return x[0] if is_alone else x


def _factor(plan: _core.Plan, values: Any, size: int) -> list[Any]:
    call = Call(_OPERATION, "values", values)
    factors, view = call.empty((size,), "uint8")
    plan.factor_into(call.first, view, call)
    return [factors]


def _substitute(
    plan: _core.Plan, values: Any, rhs: Any, factors: Any, transpose: bool
) -> list[Any]:
    call = Call(_OPERATION, "values", values)
    work = functools.partial(plan.solve, call.first)
    if factors is not None:
        work = functools.partial(plan.solve_from, call.first, factors.view)
    result = run_solve(call, work, values.shape[:1], rhs.view, SolveOptions(transpose=transpose))
    return [result.x, result.status]


def _solve_many(batch: Batch) -> list[Array]:
    if batch.mapped == {"rhs"} and len(batch.arguments["values"]) == 1:
        rhs = batch.arguments["rhs"]
        results = batch.call(rhs=jax.lax.collapse(rhs, 0, 2))
        return [each.reshape(rhs.shape[:2] + each.shape[1:]) for each in results]
    afresh = Batch(batch.operation, batch.size, batch.mapped, batch.arguments | {"factors": None})
    return afresh.folded({"values": 1, "rhs": 2}, "values")


_solving = Operation(
    _OPERATION,
    _substitute,
    lambda values, rhs, **_: solve_outputs(values.shape[:1], rhs)[:2],
    _solve_many,
)
# A batch's factors cannot be told apart by system. Under `vmap` each solve makes its own, and XLA
# drops these zeros.
_factoring = Operation(
    _OPERATION,
    _factor,
    lambda size, **_: [((size,), "uint8")],
    lambda batch: [
        jnp.zeros_like(batch.arguments["values"], "uint8", (batch.size, batch.arguments["size"]))
    ],
)


def _checked(
    pattern: _Pattern, values: Array, rhs: Array, factors: Array | None, transpose: bool
) -> Array:
    x, status = _solving(
        plan=pattern.plan, values=values, rhs=rhs, factors=factors, transpose=transpose
    )
    return jnp.where(status[:, None, None] == 0, x, jnp.nan)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _solve(pattern: _Pattern, values: Array, rhs: Array, factors: Array | None) -> Array:
    # As a linear solve, it can be transposed, as JAX's iterative solvers do with their operator.
    def solve(transpose: bool, _: Any, b: Array) -> Array:
        return _checked(pattern, values, b, factors, transpose)

    rhs = jnp.broadcast_to(rhs, np.broadcast_shapes((len(values), 1, 1), rhs.shape))
    return _linear_solve(pattern, values, rhs, solve)


def _linear_solve(
    pattern: _Pattern, values: Array, rhs: Array, solve: Callable[[bool, Any, Array], Array]
) -> Array:
    solvers = functools.partial(solve, False), functools.partial(solve, True)
    x: Array = jax.lax.custom_linear_solve(functools.partial(pattern.times, values), rhs, *solvers)
    return x


def _tangent(pattern: _Pattern, primals: Any, tangents: Any) -> tuple[Array, Array]:
    (values, rhs, factors), (d_values, d_rhs, _) = primals, tangents
    fixed = jax.lax.stop_gradient(values)
    factors = pattern.factors_for(fixed) if factors is None else factors
    x = _solve(pattern, values, rhs, factors)
    failed = jnp.isnan(x).any((1, 2), keepdims=True)

    def solve(transpose: bool, _: Any, b: Array) -> Array:
        # A failure must show, but not in a system that the loss left out.
        found = jnp.where(failed, jnp.nan, _checked(pattern, fixed, b, factors, transpose))
        return jnp.where((b == 0).all((1, 2), keepdims=True), 0, found)

    change = jnp.zeros_like(x)
    if not isinstance(d_rhs, SymbolicZero):
        change += d_rhs
    if not isinstance(d_values, SymbolicZero):
        change -= pattern.times(d_values, jnp.where(failed, 1, x))
    return x, _linear_solve(pattern, values, change, solve)


_solve.defjvp(_tangent, symbolic_zeros=True)
