"""Independent problems, of which each rank works on its own and gets the results of all."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar, Unpack

import numpy as np
import torch

from hotloop import fit, lbfgs, sparse
from hotloop._arrays import Array
from hotloop._runtime import synchronize
from hotloop.torch._common import refuse_tangents
from hotloop.torch._sharded.ranks import Group, Ranks, as_tensor

_Result = TypeVar("_Result", sparse.Result, lbfgs.Result, fit.Result)


def solve(
    plan: sparse.Plan,
    values: Array,
    rhs: Array,
    *,
    group: Group = None,
    **options: Unpack[sparse.SolveOptions],
) -> sparse.Result:
    """`plan.solve` on this rank's systems. The result is of every rank's, rank 0's first.

    Arrays are PyTorch's or NumPy's, and `active` and `out` are for this rank's systems alone.
    """
    ranks = Ranks("distributed.solve", group)

    def work() -> sparse.Result:
        if not isinstance(plan, sparse.Plan):
            raise TypeError(f"{ranks.operation}: plan must be a Plan, got {type(plan).__name__}")
        return plan.solve(values, rhs, **options)

    return _gathered(ranks, work, values, rhs)


def minimize(
    fun: Callable[[Array], tuple[Array, Array]] | lbfgs.Objective,
    x0: Array,
    *,
    data: Array | None = None,
    group: Group = None,
    **options: Unpack[lbfgs.Options],
) -> lbfgs.Result:
    """`lbfgs.minimize` on this rank's problems. The result is of every rank's, rank 0's first.

    `x0` is [this rank's problems, n], and PyTorch's or NumPy's. `fun` must not communicate, since
    ranks call it different numbers of times.
    """
    ranks = Ranks("distributed.minimize", group)

    def work() -> lbfgs.Result:
        if np.ndim(x0) != 2:
            raise ValueError(
                f"{ranks.operation}: x0 must be [problems, n], got shape {list(np.shape(x0))}"
            )
        return lbfgs.minimize(fun, x0, data=data, **options)

    return _gathered(ranks, work, x0, data)


def curve_fit(
    model: Callable[..., Any],
    x: Array,
    y: Array,
    p0: Array,
    *,
    group: Group = None,
    **options: Unpack[fit.Options],
) -> fit.Result:
    """`fit.curve_fit` on this rank's series. The result is of every rank's, rank 0's first.

    `y` is PyTorch's or NumPy's, and the ranks split its first axis.
    """
    ranks = Ranks("distributed.curve_fit", group)

    def work() -> fit.Result:
        if np.ndim(y) < 2:
            raise ValueError(
                f"{ranks.operation}: y must be [fits, ..., points], got shape {list(np.shape(y))}"
            )
        return fit.curve_fit(model, x, y, p0, **options)

    return _gathered(ranks, work, y)


def _gathered(ranks: Ranks, work: Callable[[], _Result], *arrays: Array) -> _Result:
    with ranks.meeting(*arrays) as meeting:
        refuse_tangents(ranks.operation, *arrays)
        own = work()
        if not isinstance(own.status, torch.Tensor | np.ndarray):
            given = type(arrays[0]).__name__
            raise TypeError(f"{ranks.operation}: arrays must be PyTorch's or NumPy's, got {given}")
        names = [each.name for each in dataclasses.fields(own)]
        parts = [as_tensor(getattr(own, name)) for name in names]
        x = parts[0]
        ranks.require_reachable("the batch", x.device)
        if x.is_cuda:
            synchronize()  # Raises if the GPU met bad data.
        meeting.terms = f"results of {list(x.shape[1:])} {x.dtype} on {x.device.type}"
        meeting.outgoing = [len(own.status)] * ranks.size
    wholes = (ranks.concatenate(part, meeting.incoming) for part in parts)
    on_numpy = isinstance(own.status, np.ndarray)
    return type(own)(*(whole.numpy() if on_numpy else whole for whole in wholes))
