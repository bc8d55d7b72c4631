"""Shares an objective's work between autograd's two passes.

An eager call keeps tiles from one pass to the other, and overwrites them in the second. Compilers
and transforms need operators that change nothing. So under those, a reduced loss takes its
gradients in the forward pass and the backward pass scales them, and any other keeps no tiles.

Early gradients are for an upstream gradient of 1. float16 never has them, since it must meet its
loss scaler before it is rounded.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from hotloop._arrays import Described, Output, Shape
from hotloop.torch._common import Maybe, is_transformed, refuse_higher_derivatives, refuse_tangents
from hotloop.torch._head import whole
from hotloop.torch._head.engine import ALL, Engine, Layer, Objective
from hotloop.torch._head.plan import Plan, Sweep, Wanted, plan
from hotloop.torch._loss_options import refuse_gradients
from hotloop.torch._operator import Gradient, define, is_plain_call

Make = Callable[..., Objective]
"""Takes the layer, and then the objective's own arguments."""


def is_eager(*arguments: Any) -> bool:
    return is_plain_call(arguments, under_function_modes=True)


def _plan(objective: Objective, budget: int, wanted: Wanted, *, may_keep: bool = True) -> Plan:
    sizes = objective.sizes()
    if (row := sizes.classes * sizes.logit) > budget:
        raise ValueError(
            f"{objective.operation}: memory_budget must hold a row of {row} bytes, got {budget}"
        )
    is_half = objective.layers[0].hidden.dtype == torch.float16
    early = may_keep and objective.may_be_early and not is_half
    return plan(sizes, budget, wanted, may_keep=may_keep, may_be_early=early)


def _summarize(objective: Objective, sweep: Sweep) -> Engine:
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


def _at_once(objective: Objective, sweeps: list[Sweep]) -> list[Maybe]:
    """Both passes, for an upstream gradient of 1."""
    engine = Engine(objective, sweeps[0])
    objective.begin()
    upstream = objective.sums.new_ones(()), None
    for rows in engine.blocks:
        engine.summarize(rows)
        objective.conclude(rows)
        engine.differentiate(rows, upstream)
    return _joined(engine.gradients(), _differentiate(objective, sweeps[1:], upstream))


def _afresh(
    objective: Objective, sums: Tensor, budget: int, wanted: Wanted, upstream: tuple[Maybe, Maybe]
) -> list[Maybe]:
    """The backward pass, with nothing but the sums."""
    objective.sums = sums
    return _differentiate(
        objective, _plan(objective, budget, wanted, may_keep=False).sweeps, upstream
    )


def _joined(some: list[Maybe], others: list[Maybe]) -> list[Maybe]:
    return [other if one is None else one for one, other in zip(some, others, strict=True)]


def _save(ctx: Any, arguments: Sequence[Any], *more: Maybe) -> None:
    ctx.others = [None if isinstance(each, Tensor) else each for each in arguments]
    ctx.save_for_backward(
        *(each if isinstance(each, Tensor) else None for each in arguments), *more
    )


def _saved(ctx: Any) -> tuple[list[Any], list[Maybe]]:
    """The reverse."""
    tensors = ctx.saved_tensors
    pairs = zip(tensors, ctx.others, strict=False)
    return [other if one is None else one for one, other in pairs], tensors[len(ctx.others) :]


class _Eager(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(ctx: Any, make: Make, budget: int, *arguments: Any) -> tuple[Tensor, ...]:
        objective = make(Layer(*arguments[:3]), *arguments[3:])
        ctx.make, ctx.budget, ctx.operation = make, budget, objective.operation
        ctx.plan = _plan(objective, budget, Wanted(*ctx.needs_input_grad[2:5]))
        if ctx.plan.is_early:
            kept = _at_once(objective, ctx.plan.sweeps)
        else:
            kept = [*_summarize(objective, ctx.plan.sweeps[0]).memory, objective.reference]
        results = objective.results()
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(results[2], objective.sums)
        _save(ctx, arguments, objective.sums, *kept)
        return *results, objective.sums

    @staticmethod
    def backward(ctx: Any, for_loss: Maybe, for_entropy: Maybe, *_: Maybe) -> tuple[Maybe, ...]:
        upstream = for_loss, for_entropy
        refuse_higher_derivatives(ctx.operation, *upstream)
        arguments, (sums, *saved) = _saved(ctx)
        objective = ctx.make(Layer(*arguments[:3]), *arguments[3:])
        # What was kept is handed on, so a second pass through a retained graph starts afresh.
        # Unlike detach(), .data has a version counter of its own, which leaves them unpackable.
        first, ctx.plan = ctx.plan, None
        kept = [None if each is None else each.data for each in saved]
        if first is None or (first.is_early and for_loss is None):
            gradients = _afresh(
                objective, sums, ctx.budget, Wanted(*ctx.needs_input_grad[2:5]), upstream
            )
        elif first.is_early:
            gradients = [
                None if each is None else each.mul_(_with_axes(for_loss, each)) for each in kept
            ]
        else:
            objective.sums, objective.reference = sums, kept[2]
            gradients = _differentiate(objective, first.sweeps, upstream, tuple(kept[:2]))
        return None, None, *gradients, *[None] * (len(arguments) - 3)


def _with_axes(scalar: Tensor, like: Tensor) -> Tensor:
    """With none, it would be rounded to the other's type before a product."""
    return scalar.view([1] * like.dim())


def _scaled(gradient: Tensor, upstream: Tensor) -> Tensor:
    """With no float32 copy. A compiler fuses that away for itself, and can then work in place."""
    factor = _with_axes(upstream, gradient)
    if is_eager(gradient, upstream):
        return torch.mul(gradient, factor, out=torch.empty_like(gradient))
    return (gradient * factor).to(gradient.dtype)


def _foreseen(layer: Layer) -> list[bool]:
    return [torch.is_grad_enabled() and each is not None and each.requires_grad for each in layer]


def run_eagerly(make: Make, layer: Layer, budget: int, *arguments: Any) -> tuple[Tensor, ...]:
    """The objective's results, and then its sums."""
    if any(_foreseen(layer)):
        return tuple(_Eager.apply(make, budget, *layer, *arguments))
    with torch.no_grad():
        objective = make(layer, *arguments)
        _summarize(objective, _plan(objective, budget, Wanted()).sweeps[0])
        return *objective.results(), objective.sums


class _Deferred(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """Zeros to add to a loss that was made with its weight detached. They supply its gradient."""

    @staticmethod
    def forward(
        ctx: Any, make: Make, budget: int, value: Tensor, sums: Tensor, *arguments: Any
    ) -> Tensor:
        ctx.make, ctx.budget = make, budget
        _save(ctx, arguments, sums)
        return torch.zeros_like(value)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Maybe, ...]:
        arguments, (sums,) = _saved(ctx)
        objective = ctx.make(Layer(*arguments[:3]), *arguments[3:])
        refuse_higher_derivatives(objective.operation, upstream)
        gradients = _afresh(objective, sums, ctx.budget, Wanted(weight=True), (upstream, None))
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


def define_objective(name: str, kind: Any) -> Callable[..., tuple[Tensor, ...]]:
    """Registers two operators for a class of objective, and returns a function for its results.

    The class has the `SCHEMA` of its own arguments, the slice of those that are `CONSTANTS`, its
    number of `LAYERS`, and the `outputs` of its results and its sums.
    """

    def forward(
        hidden: Tensor, weight: Tensor, bias: Maybe, budget: int, early: list[bool], *own: Any
    ) -> tuple[Tensor, ...]:
        objective = kind(Layer(hidden, weight, bias), *own)
        sweeps, gradients = _plan(objective, budget, Wanted(*early)).sweeps, [None] * 3
        if any(early):
            gradients = _at_once(objective, sweeps)
        else:
            _summarize(objective, sweeps[0])
        return *objective.results(), objective.sums, *_or_empty(gradients, hidden)

    def backward(
        hidden: Tensor,
        weight: Tensor,
        bias: Maybe,
        budget: int,
        wanted: list[bool],
        sums: Tensor,
        *rest: Any,
    ) -> tuple[Tensor, ...]:
        objective = kind(Layer(hidden, weight, bias), *rest[2:])
        gradients = _afresh(
            objective, sums.contiguous(), budget, Wanted(*wanted), (rest[0], rest[1])
        )
        return _or_empty(gradients, hidden)

    def outputs(*arguments: Any) -> list[Output]:
        return [*kind.outputs(arguments[0], *arguments[5:]), *_gradient_outputs(*arguments)]

    def save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        # Under vmap, or in an exported program, the caller may not have foreseen a gradient.
        pairs = zip(inputs[4], ctx.needs_input_grad[:3], strict=True)
        ctx.is_early = any(inputs[4]) and all(made or not needed for made, needed in pairs)
        ctx.mark_non_differentiable(*output[2:])
        # torch.func asks for a graph of every backward pass. The second operator refuses it later.
        ctx.may_record = is_transformed() and not ctx.is_early
        _save(ctx, () if ctx.is_early else inputs, *(output[4:] if ctx.is_early else output[3:4]))

    def formula(ctx: Any, for_loss: Maybe, for_entropy: Maybe, *_: Maybe) -> tuple[Maybe, ...]:
        refuse_gradients(f"hotloop::{name}", ctx.needs_input_grad[5:][kind.CONSTANTS])
        refuse = refuse_tangents if ctx.may_record else refuse_higher_derivatives
        refuse(f"hotloop::{name}", for_loss, for_entropy)
        wanted = [bool(each) for each in ctx.needs_input_grad[:3]]
        inputs, kept = _saved(ctx)
        if ctx.is_early:
            gradients = [_scaled(each, for_loss) for each in kept]
        else:
            gradients = gradient(*inputs[:4], wanted, *kept, for_loss, for_entropy, *inputs[5:])
        return tuple(each if want else None for each, want in zip(gradients, wanted, strict=True))

    head = "Tensor hidden, Tensor weight, Tensor? bias, SymInt budget, bool[] wanted"
    operator = define(
        f"{name}({head}, {kind.SCHEMA}) -> ({', '.join(['Tensor'] * 7)})",
        forward,
        outputs,
        Gradient(save, formula),
    )
    gradient = define(
        f"{name}_gradient({head}, Tensor sums, Tensor? for_loss, Tensor? for_entropy, "
        f"{kind.SCHEMA}) -> (Tensor, Tensor, Tensor)",
        backward,
        _gradient_outputs,
    )

    # The products of the plain layers that this stands for, without logits that are made again.
    def product(hidden: Shape, weight: Shape) -> int:
        return 2 * hidden[0] * weight[0] * weight[1]

    def flops(*given: Any, **_: Any) -> int:
        wanted: list[bool] = given[4]
        return product(*given[:2]) * sum(wanted[:2])

    def forward_flops(*given: Any, **_: Any) -> int:
        layers = [given[:2], given[5:7]][: kind.LAYERS]
        return flops(*given) + sum(product(*each) for each in layers)

    register_flop_formula(getattr(torch.ops.hotloop, name))(forward_flops)
    register_flop_formula(getattr(torch.ops.hotloop, f"{name}_gradient"))(flops)

    def call(layer: Layer, budget: int, is_reduced: bool, *own: Any) -> tuple[Tensor, ...]:
        if is_eager(*layer, *own):
            objective = kind(layer, *own)
            logit_bytes = sum(dtype.itemsize for dtype in objective.tile_types())
            if not objective.is_fused and whole.suits(layer, logit_bytes, budget):
                tensors = (each for each in own if isinstance(each, Tensor))
                return tuple(whole.any_objective(objective, *layer, *tensors))
            return run_eagerly(kind, layer, budget, *own)[:3]
        is_early = is_reduced and layer.hidden.dtype != torch.float16 and not is_transformed()
        return tuple(
            operator(*layer, budget, [is_early and each for each in _foreseen(layer)], *own)[:3]
        )

    return call


def _gradient_outputs(
    hidden: Described, weight: Described, _: Any, __: int, wanted: list[bool], *___: Any
) -> list[Output]:
    shapes = hidden.shape, weight.shape, weight.shape[:1]
    return [
        (shape if want else (0,), hidden.dtype) for shape, want in zip(shapes, wanted, strict=True)
    ]


def _or_empty(gradients: Sequence[Maybe], like: Tensor) -> tuple[Tensor, ...]:
    return tuple(like.new_empty(0) if each is None else each for each in gradients)
