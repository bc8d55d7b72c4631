"""The sparse solve as a PyTorch operator.

With x = A^-1 r and upstream gradient g, the adjoint is w = A^-H g. It is the gradient for r, and
the gradient for the entry at (i, j) is -w[i] conj(x[j]). Where only a triangle is stored, a value
also gets the gradient of its mirror image.
"""

import weakref
from functools import partial
from typing import Any

import numpy as np
import torch

from hotloop._arrays import Call
from hotloop.sparse import Plan, SolveOptions
from hotloop.sparse._plan import kept_bytes
from hotloop.sparse._results import run_solve, solve_outputs
from hotloop.torch._common import Maybe, refuse_tangents, require_tensors
from hotloop.torch._operator import Gradient, define, is_plain_call
from hotloop.torch._transforms import Batch

_positions: weakref.WeakKeyDictionary[Plan, dict[Any, torch.Tensor]] = weakref.WeakKeyDictionary()


def sparse_solve(
    plan: Plan, values: torch.Tensor, rhs: torch.Tensor, *, recover: bool = False
) -> torch.Tensor:
    """`plan.solve(values, rhs).x`, with gradients for `values` and `rhs`.

    A system that is not solved gives NaN, and NaN gradients unless its upstream gradient is zero.
    `recover` also applies to the backward pass, and waits for the device in both.
    """
    if not isinstance(plan, Plan):
        raise TypeError(
            f"torch.sparse_solve: plan must be a sparse.Plan, got {type(plan).__name__}"
        )
    require_tensors("torch.sparse_solve", values=values, rhs=rhs)
    refuse_tangents("torch.sparse_solve", values, rhs)
    tracked = torch.is_grad_enabled() and (values.requires_grad or rhs.requires_grad)
    factors = _kept_factors(plan, values) if tracked and is_plain_call((values, rhs)) else None
    return _operator(values, rhs, plan._number, False, recover, factors)


def _kept_factors(plan: Plan, values: torch.Tensor) -> Maybe:
    """Their layout depends on the machine, so a compiled or exported program never holds any."""
    call = Call("torch.sparse_solve", "values", values.detach())
    if not (size := kept_bytes(plan._plan, call.first, call.gpu)):
        return None
    factors, view = call.empty((size,), "uint8")
    plan._plan.factor_into(call.first, view, call)
    return factors


def _find(number: int) -> Plan:
    try:
        return Plan._by_number[int(number)]
    except KeyError:
        raise RuntimeError("torch.sparse_solve: the plan has been deleted") from None


def _by_system(flags: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return flags.reshape(-1, *[1] * (like.dim() - 1))


def _solve(
    values: torch.Tensor,
    rhs: torch.Tensor,
    plan: int,
    adjoint: bool,
    recover: bool,
    factors: Maybe = None,
) -> torch.Tensor:
    options = SolveOptions(transpose="conjugate" if adjoint else False, recover=recover)
    if factors is None:
        result = _find(plan).solve(values, rhs, **options)
    else:
        call = Call("torch.sparse_solve", "values", values)
        work = partial(_find(plan)._plan.solve_from, call.first, call.read("factors", factors))
        result = run_solve(call, work, call.first.shape[:1], call.read("rhs", rhs), options)
    return result.x.masked_fill_(_by_system(~result.ok, rhs), torch.nan)


def _entry_positions(values: torch.Tensor, number: int) -> torch.Tensor:
    """[2, nnz]: each value's row and column, on the values' device."""
    plan = _find(number)
    known = _positions.setdefault(plan, {})
    if values.device not in known:
        rows = np.repeat(np.arange(plan.stats.n), np.diff(plan._given["indptr"]))
        both = np.stack([rows, plan._given["indices"]])
        known[values.device] = torch.tensor(both, device=values.device)
    Call("torch.sparse_solve", "values", values).keep_for_graph(known[values.device])
    return known[values.device].clone()  # A compiler may reuse the memory of an operator's result.


def _save(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    values, rhs, number, ctx.adjoint, ctx.recover, factors = inputs
    ctx.plan, ctx.rhs_shape = _find(number), rhs.shape
    ctx.save_for_backward(values, output, factors)


def _backward(ctx: Any, upstream: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    values, x, factors = ctx.saved_tensors
    number = ctx.plan._number
    w = _operator(values, upstream, number, not ctx.adjoint, ctx.recover, factors)

    # Either solve may have failed. That must show, but not in a system that the loss left out.
    failed = _by_system((x.isnan() | w.isnan()).flatten(1).any(1), x)
    unused = _by_system((upstream == 0).flatten(1).all(1), x)
    w = w.masked_fill(failed, torch.nan).masked_fill(failed & unused, 0)
    x = x.masked_fill(failed & unused, 0)

    for_values = None
    if ctx.needs_input_grad[0]:
        rows, columns = _positions_operator(values.detach(), number)
        left, right = (x, w) if ctx.adjoint else (w, x)
        products = left.index_select(-1, rows) * right.index_select(-1, columns).conj()
        if ctx.plan._given["triangle"]:
            mirrored = left.index_select(-1, columns) * right.index_select(-1, rows).conj()
            mirrored = mirrored if ctx.plan._given["kind"] == "symmetric" else mirrored.conj()
            products = products + mirrored.masked_fill(rows == columns, 0)
        for_values = -(products.sum(1) if x.dim() == 3 else products).sum_to_size(values.shape)
    return for_values, w.sum_to_size(ctx.rhs_shape)


def _many_solves(batch: Batch) -> Any:
    """The items' systems are one batch. A matrix that all of them share is factored once."""
    values, rhs = batch.full(0), batch.full(1)
    if values.dim() != 3 or rhs.dim() < 3:
        return batch.in_turn()
    both = torch.broadcast_shapes(values.shape[:2], rhs.shape[:2])
    is_shared = not batch.maps(0) and values.shape[1] == 1
    values = batch.arguments[0] if is_shared else values.expand(*both, -1).flatten(0, 1)
    rhs = rhs.expand(both + rhs.shape[2:]).flatten(0, 1)
    return batch.function(values, rhs, *batch.arguments[2:5]).unflatten(0, both)


def _many_positions(batch: Batch) -> Any:
    values, number = batch.arguments
    return batch.function(values.flatten(0, 1), number).expand(batch.size, -1, -1)


_operator = define(
    "sparse_solve(Tensor values, Tensor rhs, int plan, bool adjoint, bool recover,"
    " Tensor? factors=None) -> Tensor",
    _solve,
    lambda values, rhs, *_: solve_outputs(values.shape[:1], rhs)[0],
    Gradient(_save, _backward),
    vectorised=_many_solves,
)
_positions_operator = define(
    "sparse_positions(Tensor values, int plan) -> Tensor",
    _entry_positions,
    lambda values, _: ((2, values.shape[1]), "int64"),
    vectorised=_many_positions,
)
