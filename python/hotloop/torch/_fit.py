"""Curve fits whose answers have gradients, by implicit differentiation.

At a minimum the cost's gradient g by the free parameters is 0, whatever the data. So with H for the
cost's exact Hessian, an upstream gradient u reaches the data as -(H^-1 u) . dg/d(data). The trace
of the model gives all those derivatives as formulas, which are then worked out in float64.
"""

import dataclasses
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from hotloop import fit
from hotloop._arrays import Call, fields_of
from hotloop._compile.tracing import Node, ancestors, gradient
from hotloop.fit._curve_fit import solve
from hotloop.fit._model import Model, are_several
from hotloop.fit._result import result_outputs
from hotloop.torch._common import (
    eager,
    is_transformed,
    refuse_higher_derivatives,
    refuse_tangents,
    require_tensors,
)
from hotloop.torch._operator import empty
from hotloop.torch._transforms import beneath_transforms

_OPERATION = "torch.curve_fit"
# The points that the backward pass takes at a time. More take fewer launches, and more memory.
_POINTS = 1 << 20

# The primitives that torch does not have under the same name.
_PRIMITIVES: dict[str, Callable[..., Tensor]] = {
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "equal": torch.eq,
    "select": torch.where,
    "ratio": lambda a, b, reciprocal: a * reciprocal,
    "guarded": lambda a, b: torch.where((a == 0) | (b == 0), 0, a * b),
    "rint": torch.round,
    "cbrt": lambda x: x.abs().pow(1 / 3).copysign(x),
    "tgamma": lambda x: x.lgamma().exp() * torch.where(x > 0, 1, torch.sin(math.pi * x).sign()),
    "trigamma": lambda x: x.polygamma(1),
    "erfcx": torch.special.erfcx,
    "j0": torch.special.bessel_j0,
    "j1": torch.special.bessel_j1,
    "i0e": torch.special.i0e,
    "i1e": torch.special.i1e,
}


@eager
def curve_fit(
    model: Callable[..., Any], x: Any, y: Tensor, p0: Any, **options: Unpack[fit.Options]
) -> fit.Result:
    """`fit.curve_fit`, whose `params` and `cost` have gradients for `y`, `sigma` and `x`.

    A parameter that is fixed, or ends on a bound, stays there. A fit that is not `ok` has no
    gradient: it gives NaN, or 0 if its own upstream gradient is 0.
    """
    require_tensors(_OPERATION, y=y)
    sigma, predictors = options.get("sigma"), list(x) if are_several(x) else [x]
    refuse_tangents(_OPERATION, y, sigma, p0, *predictors)
    if y.is_meta:
        return _on_meta(y, p0, sigma, *predictors)
    if is_transformed():
        found = beneath_transforms(
            _OPERATION,
            lambda y, x, p0, options: fields_of(curve_fit(model, x, y, p0, **options)),
            (y, x, p0, options),
            broadcasts=not isinstance(options.get("fixed"), Tensor),
        )
        return fit.Result(*found)
    with torch.no_grad():
        result, traced = solve(Call(_OPERATION, "y", y), model, x, p0, options)
    if not torch.is_grad_enabled():
        return result

    left_out = {
        "bounds": options.get("bounds") if isinstance(options.get("bounds"), tuple | list) else (),
        "a fixed parameter's p0": [p0] if options.get("fixed") is not None else [],
        "an x that the model indexes or sums": [
            each for each in predictors if all(each is not column for column in traced.columns)
        ],
    }
    for name, values in left_out.items():
        if any(getattr(each, "requires_grad", False) for each in values or ()):
            raise NotImplementedError(f"{_OPERATION}: there is no gradient for {name}; detach it")
    data = [y, 1 if sigma is None else sigma, *traced.columns]
    if not any(getattr(each, "requires_grad", False) for each in data):
        return result
    tensors = (
        torch.as_tensor(
            each, device=y.device, dtype=None if isinstance(each, Tensor) else torch.float64
        )
        for each in data
    )
    params, cost = _Implicit.apply(result, traced, options, *tensors)
    return dataclasses.replace(result, params=params, cost=cost)


def _on_meta(y: Tensor, p0: Any, *others: Any) -> fit.Result:
    dtype = "float32" if str(getattr(p0, "dtype", "")).endswith("float32") else "float64"
    outputs = result_outputs(y.shape[:-1], (np.shape(p0) or (1,))[-1], dtype)
    result = fit.Result(*empty(lambda _: outputs, y))
    link = sum(each.sum().to(result.cost) for each in (y, *others) if isinstance(each, Tensor))
    return dataclasses.replace(result, params=result.params + link, cost=result.cost + link)


class _Implicit(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(
        ctx: Any, result: fit.Result, model: Model, options: fit.Options, *data: Tensor
    ) -> tuple[Tensor, Tensor]:
        def flags(given: Any, otherwise: bool) -> Tensor:
            return torch.as_tensor(
                otherwise if given is None else given, device=data[0].device
            ).bool()

        held = result.at_bound | flags(options.get("fixed"), False)
        ctx.model, ctx.loss = (
            model,
            (options.get("loss", "squares"), options.get("loss_scale", 1.0)),
        )
        ctx.save_for_backward(
            result.params, held, result.ok, flags(options.get("mask"), True), *data
        )
        return result.params.clone(), result.cost.clone()

    @staticmethod
    def backward(ctx: Any, of_params: Tensor, of_cost: Tensor) -> tuple[Tensor | None, ...]:
        refuse_higher_derivatives(_OPERATION, of_params, of_cost)
        params, held, ok, mask, *data = ctx.saved_tensors
        shape, n = data[0].shape, params.shape[-1]
        fits, points = math.prod(shape[:-1]), shape[-1]
        shapes = [
            (points,)
            if each.numel() == points and each.shape[-1:] not in ((), (1,), (points,))
            else each.shape
            for each in data
        ]
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad[3:]) if needed]
        formulas = _Formulas(ctx.model, wanted, *ctx.loss)

        rows = [
            each.expand(shape).reshape(fits, points)
            for each in (mask, *map(Tensor.reshape, data, shapes))
        ]
        each_fit = [each.reshape(fits, n) for each in (params, held, of_params)]
        each_fit += [ok.reshape(fits, 1), of_cost.reshape(fits, 1)]
        found = [data[i].new_empty((fits, points)) for i in wanted]
        step = max(_POINTS // max(points, n * n), 1)
        for part in (slice(first, first + step) for first in range(0, fits, step)):
            own = formulas.gradients(
                [each[part] for each in rows], *(each[part] for each in each_fit)
            )
            for whole, values in zip(found, own, strict=True):
                whole[part] = values

        gradients: list[Tensor | None] = [None] * len(data)
        for i, whole in zip(wanted, found, strict=True):
            gradients[i] = whole.view(shape).sum_to_size(shapes[i]).reshape(data[i].shape)
        return None, None, None, *gradients


class _Formulas:
    """One point's terms of the Hessian, and of the gradients for the wanted data."""

    def __init__(self, model: Model, wanted: list[int], loss: str, scale: float) -> None:
        graph, p = model.value.graph, model.parameters
        y, sigma = (graph.input("data", i, varies=True) for i in range(2))
        data = [y, sigma, *(graph.input("x", i, varies=True) for i in range(len(model.columns)))]
        cost = _cost(loss, scale, model.value, y, sigma)
        slopes = gradient(cost, p)
        self._constants = model.constants
        self._places = [(i, j) for i in range(len(p)) for j in range(i + 1)]
        self._hessian = [
            each for i, slope in enumerate(slopes) for each in gradient(slope, p[: i + 1])
        ]

        pull = sum(
            (graph.input("shift", i) * slope for i, slope in enumerate(slopes)), graph.lift(0)
        )
        inputs = [data[i] for i in wanted]
        self._gradients = [
            graph.input("of_cost", 0).guarded(direct) - through_params
            for direct, through_params in zip(
                gradient(cost, inputs), gradient(pull, inputs), strict=True
            )
        ]

    def gradients(
        self, rows: list[Tensor], p: Tensor, held: Tensor, of_p: Tensor, ok: Tensor, of_cost: Tensor
    ) -> Iterator[Tensor]:
        (mask, *data), p = rows, p.double()
        data = [each.double() for each in data]
        inputs = {"p": p.split(1, 1), "data": data, "x": data[2:], "of_cost": [of_cost.double()]}
        inputs["constants"] = [p.new_full((), each) for each in self._constants]

        hessian = p.new_empty(len(p), p.shape[1], p.shape[1])
        for (i, j), terms in zip(self._places, _evaluate(self._hessian, inputs), strict=True):
            hessian[:, i, j] = hessian[:, j, i] = terms.where(mask, 0).sum(1)
        free = ~held & ok
        unit = hessian.diagonal(0, 1, 2).abs().rsqrt().where(free, 0)
        scaled = (hessian * unit[:, None] * unit[:, :, None]).where(
            free[:, None] & free[:, :, None], 0
        )
        shift = unit * torch.linalg.solve_ex(scaled + torch.diag_embed(~free), unit * of_p)[0]
        inputs["shift"] = shift.split(1, 1)

        is_asked = (of_p != 0).any(1, keepdim=True) | (of_cost != 0)
        for terms in _evaluate(self._gradients, inputs):
            yield terms.where(mask, 0).where(ok, torch.nan).where(is_asked, 0)


def _cost(loss: str, scale: float, value: Node, y: Node, sigma: Node) -> Node:
    if loss == "poisson":
        return 2 * (value - y + y.guarded(y.call("log")) - y.guarded(value.call("log")))
    residual = (y - value) / sigma
    square, size = residual * residual, residual.call("abs")
    if loss == "huber":
        return (size <= scale).select(square, 2 * scale * size - scale**2)
    return square if loss == "squares" else scale**2 * (square / scale**2).call("log1p")


def _evaluate(outputs: list[Node], inputs: dict[str, Sequence[Tensor]]) -> Iterator[Tensor]:
    """Each value is dropped after its last use."""
    like, values = inputs["p"][0], dict[Node, Tensor]()
    uses = Counter([*outputs, *(arg for node in ancestors(outputs) for arg in node.args)])

    def take(node: Node) -> Tensor:
        uses[node] -= 1
        return values[node] if uses[node] else values.pop(node)

    for output in outputs:
        for node in ancestors([output]):
            if node in values or not uses[node]:
                continue
            if node.op == "literal":
                values[node] = like.new_full((), node.value)
            elif node.op.startswith("["):
                values[node] = inputs[node.op[1:-1]][int(node.value)]
            else:
                primitive = _PRIMITIVES.get(node.op) or getattr(torch, node.op)
                values[node] = primitive(*map(take, node.args))
        yield take(output)
