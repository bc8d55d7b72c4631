"""Minimisation with gradients from autograd, and an answer that has gradients of its own."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, Unpack

import torch
from torch import Tensor

from hotloop import _core, lbfgs
from hotloop._arrays import Call, fields_of
from hotloop._arrays.bounds import read_bounds
from hotloop.lbfgs._result import result_outputs
from hotloop.torch._common import (
    is_transformed,
    refuse_higher_derivatives,
    refuse_tangents,
    require_tensors,
    save_arguments,
    saved_arguments,
)
from hotloop.torch._operator import empty
from hotloop.torch._transforms import beneath_transforms

_OPERATION = "torch.minimize"
# Up to here the Hessian is formed, a row for each backward pass, and solved whatever its condition.
_MOST_DENSE_VARIABLES = 128
_MOST_CONJUGATE_STEPS = 2000


def minimize(
    fun: Callable[..., Tensor],
    x0: Tensor,
    args: Sequence[Any] = (),
    **options: Unpack[lbfgs.Options],
) -> lbfgs.Result:
    """`lbfgs.minimize` for a `fun(x, *args)` that returns only f [B], each from its own row of x.

    The result's `x` and `fun` have gradients for tensors in `args`, by implicit differentiation.
    Tensors that `fun` closes over are constants. A problem that is not `ok` has no gradient: it
    gives NaN, or 0 if its own upstream gradient is 0. This waits for the device.
    """
    require_tensors(_OPERATION, x0=x0)
    if not callable(fun):
        raise TypeError(f"{_OPERATION}: fun must be callable, got {type(fun).__name__}")
    if not isinstance(args, tuple | list):
        raise TypeError(f"{_OPERATION}: args must be a tuple, got {type(args).__name__}")
    refuse_tangents(_OPERATION, x0, *args)
    if x0.is_meta:
        result = lbfgs.Result(*empty(lambda start: result_outputs(start.shape, start.dtype), x0))
        link = sum(each.sum().to(x0.dtype) for each in args if isinstance(each, Tensor))
        return dataclasses.replace(result, x=result.x + link, fun=result.fun + link)
    if is_transformed():
        found = beneath_transforms(
            _OPERATION,
            lambda x0, args, options: fields_of(minimize(fun, x0, args, **options)),
            (x0.detach(), args, options),
            broadcasts=False,
        )
        return lbfgs.Result(*found)
    tracked = [isinstance(each, Tensor) and each.requires_grad for each in args]
    constants = [each.detach() if yes else each for each, yes in zip(args, tracked, strict=True)]

    def evaluate(x: Tensor) -> tuple[Tensor, Tensor]:
        f, g = _evaluate(fun, x.requires_grad_(), constants, create_graph=False)
        return f.detach().to(x.dtype), g

    with torch.inference_mode(False), torch.enable_grad():
        result = lbfgs.minimize(evaluate, x0.detach(), **options)
    if not (any(tracked) and torch.is_grad_enabled()):
        return result
    parallel = options.get("line_search") == "parallel"
    scale = options.get("scale")
    unit = torch.as_tensor(1 if scale is None else scale, device=x0.device).detach().to(x0.dtype)
    problems = _Problems(fun, result, _free_variables(result.x, options), unit, parallel)
    x, value = _Implicit.apply(problems, *args)
    return dataclasses.replace(result, x=x, fun=value)


def _evaluate(
    fun: Callable[..., Tensor], x: Tensor, args: Sequence[Any], *, create_graph: bool
) -> tuple[Tensor, Tensor]:
    f = fun(x, *args)
    if not isinstance(f, Tensor):
        raise TypeError(f"{_OPERATION}: fun must return a tensor, got {type(f).__name__}")
    if f.shape != x.shape[:-1]:
        raise ValueError(
            f"{_OPERATION}: fun must return one value for each problem, of shape "
            f"{list(x.shape[:-1])}, got {list(f.shape)}"
        )
    refuse_tangents(_OPERATION, f)
    # A gradient of zero would pass for convergence. The graph is retained, since part of it may
    # have been built before the call, and be needed again.
    g = None
    if f.requires_grad:
        (g,) = torch.autograd.grad(f.sum(), x, None, True, create_graph, allow_unused=True)
    if g is None:
        raise ValueError(f"{_OPERATION}: autograd finds no path from x to what fun returned")
    return f, g


def _free_variables(x: Tensor, options: lbfgs.Options) -> Tensor:
    """Those that are in use and off their bounds, as the solver rounded them."""
    with torch.no_grad():
        call = Call(_OPERATION, "x", x)
        lower, upper = read_bounds(call, options.get("bounds"), call.first.dtype)
    free = torch.ones_like(x, dtype=torch.bool)
    for bound, is_inside in ((lower, torch.gt), (upper, torch.lt)):
        if bound is not None:
            end, view = call.empty(bound.shape, bound.dtype)
            _core.copy(bound, view, call)
            free &= is_inside(x, end).view(x.shape)
    if (sizes := options.get("sizes")) is not None:
        used = torch.as_tensor(sizes, device=x.device).reshape(*x.shape[:-1], 1)
        free &= torch.arange(x.shape[-1], device=x.device) < used
    return free


@dataclasses.dataclass(frozen=True)
class _Problems:
    fun: Callable[..., Tensor]
    result: lbfgs.Result
    free: Tensor
    scale: Tensor
    parallel: bool  # Then `fun` expects a first axis for the step lengths.


class _Implicit(torch.autograd.Function):  # type: ignore[misc]
    """At a minimum the gradient g by the free variables is 0, whatever the arguments. So with H for
    the Hessian, an upstream gradient u reaches them as -(H^-1 u) . dg/d(args)."""

    @staticmethod
    def forward(ctx: Any, problems: _Problems, *args: Any) -> tuple[Tensor, Tensor]:
        ctx.problems = problems
        save_arguments(ctx, args)
        return problems.result.x.clone(), problems.result.fun.clone()

    @staticmethod
    def backward(ctx: Any, of_x: Tensor, of_fun: Tensor) -> tuple[Tensor | None, ...]:
        refuse_higher_derivatives(_OPERATION, of_x, of_fun)
        problems, needed = ctx.problems, ctx.needs_input_grad[1:]
        args = [
            each.detach().requires_grad_(needed[i]) if isinstance(each, Tensor) else each
            for i, each in enumerate(saved_arguments(ctx)[0])
        ]
        x, free, of_x = map(torch.atleast_2d, (problems.result.x, problems.free, of_x))
        ok, of_fun = problems.result.ok.view(-1, 1), of_fun.reshape(-1, 1)
        is_asked = (of_x != 0).any(1, keepdim=True) | (of_fun != 0)
        spoilt = torch.where(is_asked & ~ok, torch.nan, 0)
        with torch.enable_grad():
            x = x.detach().requires_grad_()
            f, g = _evaluate(
                problems.fun, x[None] if problems.parallel else x, args, create_graph=True
            )
            shift = _solve(g.view_as(x), x, of_x, free & ok & is_asked, problems.scale)
            total = (f.view(-1, 1) * (of_fun + spoilt)).sum() - (
                g.view_as(x) * (shift + spoilt)
            ).sum()
        inputs = [each for each, yes in zip(args, needed, strict=True) if yes]
        found = iter(torch.autograd.grad(total, inputs, retain_graph=True, allow_unused=True))
        return None, *(next(found) if yes else None for yes in needed)


@torch.no_grad()  # type: ignore[untyped-decorator]
def _solve(g: Tensor, x: Tensor, upstream: Tensor, free: Tensor, scale: Tensor) -> Tensor:
    """H^-1 upstream over the free variables, and 0 for the others."""
    wanted, n = upstream.where(free, 0), x.shape[1]
    if not wanted.any():
        return wanted

    def times_hessian(v: Tensor) -> Tensor:
        product = None
        if g.requires_grad:
            (product,) = torch.autograd.grad(g, x, v, retain_graph=True, allow_unused=True)
        return torch.zeros_like(v) if product is None else product.where(free, 0)

    if n > _MOST_DENSE_VARIABLES:
        return scale * _conjugate_gradients(
            lambda v: scale * times_hessian(scale * v), scale * wanted
        )
    axes = torch.eye(n, dtype=x.dtype, device=x.device)
    hessian = torch.stack([times_hessian(axis * free) for axis in axes], 1).double()
    unit = hessian.diagonal(0, 1, 2).abs().rsqrt().where(free, 0)
    scaled = hessian * unit[:, None] * unit[:, :, None] + torch.diag_embed(~free)
    return (unit * torch.linalg.solve_ex(scaled, unit * wanted)[0]).to(x.dtype)


def _conjugate_gradients(times: Callable[[Tensor], Tensor], wanted: Tensor) -> Tensor:
    """A problem that does not converge gets NaN."""

    def dot(a: Tensor, b: Tensor) -> Tensor:
        return (a * b).sum(1, keepdim=True)

    found, residual, direction = torch.zeros_like(wanted), wanted, wanted
    norm = dot(wanted, wanted)
    enough = norm * torch.finfo(wanted.dtype).eps ** 1.5
    for _ in range(_MOST_CONJUGATE_STEPS):
        if not (going := norm > enough).any():
            break
        bent = times(direction)
        length = (norm / dot(direction, bent)).where(going, 0)
        found, residual = found + length * direction, residual - length * bent
        norm, before = dot(residual, residual), norm
        direction = residual + (norm / before).where(going, 0) * direction
    return found.where(norm <= enough, torch.nan)
