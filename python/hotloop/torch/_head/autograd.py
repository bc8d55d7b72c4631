"""Shares an objective's work between autograd's two passes.

An eager call keeps tiles from one pass to the other, and overwrites them in the second. A reduced
loss may instead take its gradients early, in the forward pass.

Early gradients are for an upstream gradient of 1. float16 never has them, since it must meet its
loss scaler before it is rounded.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hotloop.torch._common import (
    Maybe,
    refuse_higher_derivatives,
    save_arguments,
    saved_arguments,
)
from hotloop.torch._head.engine import Engine, Objective
from hotloop.torch._head.plan import Plan, Sweep, Wanted, plan
from hotloop.torch._head.products import ALL, Layer
from hotloop.torch._operator import is_plain_call

Make = Callable[..., Objective]
"""Takes the layer, and then the objective's own arguments."""


def is_eager(*arguments: Any) -> bool:
    return is_plain_call(arguments, under_function_modes=True)


def plan_for(objective: Objective, budget: int, wanted: Wanted, *, may_keep: bool = True) -> Plan:
    sizes = objective.sizes()
    if (row := sizes.classes * sizes.logit) > budget:
        raise ValueError(
            f"{objective.operation}: memory_budget must hold a row of {row} bytes, got {budget}"
        )
    is_half = objective.layers[0].hidden.dtype == torch.float16
    early = may_keep and objective.may_be_early and not is_half
    return plan(sizes, budget, wanted, may_keep=may_keep, may_be_early=early)


def summarize(objective: Objective, sweep: Sweep) -> Engine:
    engine = Engine(objective, sweep)
    objective.begin()
    for rows in engine.blocks:
        engine.summarize(rows)
    objective.conclude(ALL)
    return engine


def _differentiate(
    objective: Objective,
    sweeps: list[Sweep],
    upstream: tuple[Maybe, Maybe],
    memory: tuple[Maybe, ...] = (),
) -> list[Maybe]:
    gradients: list[Maybe] = [None] * 3
    for sweep in sweeps:
        engine = Engine(objective, sweep, memory)
        for rows in engine.blocks:
            engine.differentiate(rows, upstream)
        gradients, memory = _joined(gradients, engine.gradients()), ()
    return gradients


def both_passes(objective: Objective, sweeps: list[Sweep]) -> list[Maybe]:
    """Both passes, for an upstream gradient of 1."""
    engine = Engine(objective, sweeps[0])
    objective.begin()
    upstream = objective.sums.new_ones(()), None
    for rows in engine.blocks:
        engine.summarize(rows)
        objective.conclude(rows)
        engine.differentiate(rows, upstream)
    return _joined(engine.gradients(), _differentiate(objective, sweeps[1:], upstream))


def backward_afresh(
    objective: Objective, sums: Tensor, budget: int, wanted: Wanted, upstream: tuple[Maybe, Maybe]
) -> list[Maybe]:
    """The backward pass, with nothing but the sums."""
    objective.sums = sums
    return _differentiate(
        objective, plan_for(objective, budget, wanted, may_keep=False).sweeps, upstream
    )


def _joined(some: list[Maybe], others: list[Maybe]) -> list[Maybe]:
    return [other if one is None else one for one, other in zip(some, others, strict=True)]


class _Eager(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(ctx: Any, make: Make, budget: int, *arguments: Any) -> tuple[Tensor, ...]:
        objective = make(Layer(*arguments[:3]), *arguments[3:])
        ctx.make, ctx.budget, ctx.operation = make, budget, objective.operation
        ctx.plan = plan_for(objective, budget, Wanted(*ctx.needs_input_grad[2:5]))
        if ctx.plan.is_early:
            kept = both_passes(objective, ctx.plan.sweeps)
        else:
            kept = [*summarize(objective, ctx.plan.sweeps[0]).memory, objective.reference]
        results = objective.results()
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(results[2], objective.sums)
        save_arguments(ctx, arguments, objective.sums, *kept)
        return *results, objective.sums

    @staticmethod
    def backward(ctx: Any, for_loss: Maybe, for_entropy: Maybe, *_: Maybe) -> tuple[Maybe, ...]:
        upstream = for_loss, for_entropy
        refuse_higher_derivatives(ctx.operation, *upstream)
        arguments, (sums, *saved) = saved_arguments(ctx)
        objective = ctx.make(Layer(*arguments[:3]), *arguments[3:])
        # What was kept is handed on, so a second pass through a retained graph starts afresh.
        # Unlike detach(), .data has a version counter of its own, which leaves them unpackable.
        first, ctx.plan = ctx.plan, None
        kept = [None if each is None else each.data for each in saved]
        if first is None or (first.is_early and for_loss is None):
            gradients = backward_afresh(
                objective, sums, ctx.budget, Wanted(*ctx.needs_input_grad[2:5]), upstream
            )
        elif first.is_early:
            gradients = [
                None if each is None else each.mul_(with_axes(for_loss, each)) for each in kept
            ]
        else:
            objective.sums, objective.reference = sums, kept[2]
            gradients = _differentiate(objective, first.sweeps, upstream, tuple(kept[:2]))
        return None, None, *gradients, *[None] * (len(arguments) - 3)


def with_axes(scalar: Tensor, like: Tensor) -> Tensor:
    """With none, it would be rounded to the other's type before a product."""
    return scalar.view([1] * like.dim())


def foreseen(layer: Layer) -> list[bool]:
    return [torch.is_grad_enabled() and each is not None and each.requires_grad for each in layer]


def run_eagerly(make: Make, layer: Layer, budget: int, *arguments: Any) -> tuple[Tensor, ...]:
    """The objective's results, and then its sums."""
    if any(foreseen(layer)):
        return tuple(_Eager.apply(make, budget, *layer, *arguments))
    with torch.no_grad():
        objective = make(layer, *arguments)
        summarize(objective, plan_for(objective, budget, Wanted()).sweeps[0])
        return *objective.results(), objective.sums


class _Deferred(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """Zeros to add to a loss that was made with its weight detached. They supply its gradient."""

    @staticmethod
    def forward(
        ctx: Any, make: Make, budget: int, value: Tensor, sums: Tensor, *arguments: Any
    ) -> Tensor:
        ctx.make, ctx.budget = make, budget
        save_arguments(ctx, arguments, sums)
        return torch.zeros_like(value)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Maybe, ...]:
        arguments, (sums,) = saved_arguments(ctx)
        objective = ctx.make(Layer(*arguments[:3]), *arguments[3:])
        refuse_higher_derivatives(objective.operation, upstream)
        gradients = backward_afresh(
            objective, sums, ctx.budget, Wanted(weight=True), (upstream, None)
        )
        return *[None] * 4, *gradients, *[None] * (len(arguments) - 3)


def run_with_weight_last(make: Make, layer: Layer, budget: int, *arguments: Any) -> Tensor:
    """The loss, whose gradient for the weight is taken last of all in the backward pass."""
    hidden, weight, bias = layer
    value, *_, sums = run_eagerly(make, layer._replace(weight=weight.detach()), budget, *arguments)
    alone = hidden.detach(), weight, None if bias is None else bias.detach()
    zeros = _Deferred.apply(make, budget, value.detach(), sums, *alone, *arguments)
    # Of the nodes that are ready, autograd runs the newest first.
    zeros.grad_fn._set_sequence_nr(0)
    return value + zeros
