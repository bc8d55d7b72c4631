"""An objective as PyTorch operators, for compilers and transforms.

Those need operators that change nothing, so no tiles are kept from one pass to the other. A reduced
loss takes its gradients in the forward pass and the backward pass scales them, and any other makes
its tiles again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from hotloop._arrays import Described, Output, Shape
from hotloop.torch._common import (
    Maybe,
    is_transformed,
    refuse_higher_derivatives,
    refuse_tangents,
    save_arguments,
    saved_arguments,
)
from hotloop.torch._head import whole
from hotloop.torch._head.autograd import (
    backward_afresh,
    both_passes,
    foreseen,
    is_eager,
    plan_for,
    run_eagerly,
    summarize,
    with_axes,
)
from hotloop.torch._head.plan import Wanted
from hotloop.torch._head.products import Layer
from hotloop.torch._loss_options import refuse_gradients
from hotloop.torch._operator import Gradient, define


def define_objective(name: str, kind: Any) -> Callable[..., tuple[Tensor, ...]]:
    """Registers two operators for a class of objective, and returns a function for its results.

    The class has the `SCHEMA` of its own arguments, the slice of those that are `CONSTANTS`, its
    number of `LAYERS`, and the `outputs` of its results and its sums.
    """

    def forward(
        hidden: Tensor, weight: Tensor, bias: Maybe, budget: int, early: list[bool], *own: Any
    ) -> tuple[Tensor, ...]:
        objective = kind(Layer(hidden, weight, bias), *own)
        sweeps, gradients = plan_for(objective, budget, Wanted(*early)).sweeps, [None] * 3
        if any(early):
            gradients = both_passes(objective, sweeps)
        else:
            summarize(objective, sweeps[0])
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
        gradients = backward_afresh(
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
        save_arguments(
            ctx, () if ctx.is_early else inputs, *(output[4:] if ctx.is_early else output[3:4])
        )

    def formula(ctx: Any, for_loss: Maybe, for_entropy: Maybe, *_: Maybe) -> tuple[Maybe, ...]:
        refuse_gradients(f"hotloop::{name}", ctx.needs_input_grad[5:][kind.CONSTANTS])
        refuse = refuse_tangents if ctx.may_record else refuse_higher_derivatives
        refuse(f"hotloop::{name}", for_loss, for_entropy)
        wanted = [bool(each) for each in ctx.needs_input_grad[:3]]
        inputs, kept = saved_arguments(ctx)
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
            logit_bytes = sum(dtype.itemsize for dtype in objective.logit_types())
            if whole.suits(layer, logit_bytes, budget, may_fuse=objective.is_fused):
                tensors = (each for each in own if isinstance(each, Tensor))
                return tuple(whole.any_objective(objective, *layer, *tensors))
            return run_eagerly(kind, layer, budget, *own)[:3]
        is_early = is_reduced and layer.hidden.dtype != torch.float16 and not is_transformed()
        return tuple(
            operator(*layer, budget, [is_early and each for each in foreseen(layer)], *own)[:3]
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


def _scaled(gradient: Tensor, upstream: Tensor) -> Tensor:
    """With no float32 copy. A compiler fuses that away for itself, and can then work in place."""
    factor = with_axes(upstream, gradient)
    if is_eager(gradient, upstream):
        return torch.mul(gradient, factor, out=torch.empty_like(gradient))
    return (gradient * factor).to(gradient.dtype)
