"""Cross entropy as a PyTorch operator.

The cheapest plan writes the gradient in the forward pass, for an upstream gradient of 1, and redoes
it only if the device finds that it was something else. Where that guess is poor, or a compiler
would copy the buffer, the forward pass only reads and the backward pass does the rest.
"""

from typing import Any, Unpack, cast

import torch
from torch import Tensor
from torch.compiler import is_compiling

from hotloop import loss
from hotloop._arrays import Described, Output
from hotloop.loss._cross_entropy import loss_output, with_grad
from hotloop.torch._common import (
    Maybe,
    is_transformed,
    real_of,
    refuse_tangents,
    require_tensors,
    with_contiguous_rows,
)
from hotloop.torch._loss_options import (
    DEFAULTS,
    SCHEMA,
    as_operands,
    as_options,
    fold,
    inverse_or_zero,
    refuse_gradients,
)
from hotloop.torch._operator import Gradient, define
from hotloop.torch._transforms import Batch

_OPERATION = "torch.cross_entropy"


def cross_entropy(
    logits: Tensor, targets: Tensor, *, overwrite: bool = False, **options: Unpack[loss.Options]
) -> Tensor:
    """`loss.cross_entropy`, with a gradient for the logits. Their class axis is the last.

    Targets that are probabilities have a gradient too.

    With `overwrite`, the backward pass may write the gradient over the logits, and so needs no
    memory. Anything else that saved them then raises PyTorch's error about in-place changes.
    """
    require_tensors(_OPERATION, logits=logits, targets=targets)
    refuse_tangents(_OPERATION, logits, targets)
    plan = "late"
    if (
        not (is_compiling() or is_transformed())
        and logits.requires_grad
        and torch.is_grad_enabled()
    ):
        if overwrite:
            plan = "overwrite" if can_overwrite(logits) else "late"
        # float16 comes with a loss scaler, so its upstream gradient is seldom 1.
        elif options.get("reduction") != "none" and logits.dtype != torch.float16:
            plan = "early"
    operands = as_operands(_OPERATION, logits, options)
    return _operator(with_contiguous_rows(logits), targets, plan, *operands)[0]


def can_overwrite(logits: Tensor) -> bool:
    # PyTorch checks no versions of what is saved through hooks, as in activation checkpointing.
    hooks = getattr(torch._C._autograd, "_top_saved_tensors_default_hooks", None)
    if hooks is None or hooks(True) is not None:
        return False
    owner = logits if logits._base is None else logits._base
    return not owner.is_leaf and 0 not in logits.stride()


def _forward(logits: Tensor, targets: Tensor, plan: str, *operands: Any) -> tuple[Tensor, Tensor]:
    logits, options = with_contiguous_rows(logits), as_options(*operands)
    if targets.is_floating_point():
        targets = targets.contiguous()
    if plan == "early":
        return with_grad(logits, targets, None, 1.0, options)
    return loss.cross_entropy(logits, targets, **options), logits.new_empty(0)


def _outputs(logits: Described, _: Described, plan: str, *operands: Any) -> list[Output]:
    value = loss_output(logits.shape[:-1], logits.dtype, as_options(*operands))
    return [value, (logits.shape if plan == "early" else (0,), logits.dtype)]


def _gradient(logits: Tensor, targets: Tensor, scale: Maybe, *operands: Any) -> Tensor:
    factor = 1.0 if scale is None else scale
    targets = targets.contiguous() if targets.is_floating_point() else targets
    return with_grad(with_contiguous_rows(logits), targets, None, factor, as_options(*operands))[1]


def _for_probabilities(logits: Tensor, scale: Maybe, options: loss.Options) -> Tensor:
    """The loss is linear in them, so their gradient is -log p times what multiplies that."""
    z = logits.to(real_of(logits.dtype)) * options.get("logit_scale", 1.0)
    if cap := options.get("softcap"):
        z = torch.where(z.isfinite(), cap * torch.tanh(z / cap), z)
    gradient = z.log_softmax(-1) * (options.get("label_smoothing", 0.0) - 1)
    if (weight := options.get("weight")) is not None:
        gradient = gradient * weight
    if (token_weight := options.get("token_weight")) is not None:
        gradient = gradient * token_weight[..., None]
    if options.get("reduction", "mean") == "mean":
        divisor = options.get("denominator")
        rows = z.new_ones(()) * z.shape[:-1].numel()
        gradient = gradient * inverse_or_zero(rows if divisor is None else divisor)
    return gradient if scale is None else gradient * scale


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    value, early = output
    ctx.plan, ctx.scalars = inputs[2], inputs[6:]
    # Unlike detach(), .data has a version counter of its own, so the caller may change the loss.
    ctx.written = value.data if ctx.plan == "early" else None
    ctx.mark_non_differentiable(early)
    ctx.save_for_backward(inputs[0], inputs[1], early, *inputs[3:6])


def _backward(ctx: Any, upstream: Tensor, _: Maybe) -> tuple[Maybe, ...]:
    refuse_tangents(_OPERATION, upstream)
    logits, targets, early, *tensors = ctx.saved_tensors
    options: loss.Options = {}
    scale: Maybe = upstream
    if tensors:
        refuse_gradients(_OPERATION, ctx.needs_input_grad[3:6])
        options = as_options(*tensors, *ctx.scalars)
        scale = fold(upstream, options)
    for_targets = None
    if targets.is_floating_point():
        targets = targets.contiguous()
        if ctx.needs_input_grad[1]:
            for_targets = _for_probabilities(logits, scale, options).to(targets.dtype)
        if not ctx.needs_input_grad[0]:
            return None, for_targets
    # The buffer is handed on, so a second pass through a retained graph makes its own.
    plan, ctx.plan = ctx.plan, "late"
    has_memory = type(upstream) is Tensor and not upstream.is_meta
    if plan == "late" or torch.is_grad_enabled() or is_compiling() or not has_memory:
        return _gradient_operator(logits, targets, scale, *options.values()), for_targets
    out = early.data if plan == "early" else logits.detach()  # This leaves `early` unpackable.
    factor = 1.0 if scale is None else scale
    both = with_grad(logits, targets, out, factor, options, written=ctx.written, disposable=True)
    return both[1], for_targets


def _by_token(batch: Batch, scale: Maybe) -> tuple[Any, ...]:
    """The options of one call with no reduction, whose token weights do each item's own."""
    options = DEFAULTS | as_options(*batch.arguments[3:])
    logits, targets, weights, divisors = map(batch.full, (0, 1, 4, 5))
    tokens, real = logits.shape[:-1], real_of(logits.dtype)
    factors = logits.new_ones(batch.size, dtype=real) * (1 if scale is None else scale)
    if options["reduction"] == "mean":
        if divisors is None:
            counts = logits.new_ones(tokens, dtype=torch.float64)
            if not targets.is_floating_point():
                if (by_class := cast(Maybe, options["weight"])) is not None:
                    counts = by_class[targets.long().clamp(0, len(by_class) - 1)].double()
                counts = counts.masked_fill(targets.long() == options["ignore_index"], 0)
            divisors = counts.reshape(batch.size, tokens[1:].numel()).sum(1)
        divisors = divisors.reshape(batch.size)
        factors = torch.where(divisors == 0, 0, factors / divisors).to(real)
    factors = factors.view(-1, *[1] * (len(tokens) - 1)).expand(tokens)
    changed = {"token_weight": factors if weights is None else factors * weights.view_as(factors)}
    return tuple((options | changed | {"denominator": None, "reduction": "none"}).values())


def _many_losses(batch: Batch) -> Any:
    if batch.maps(3) or batch.arguments[2] != "late":  # The class weights, or the plan.
        return batch.in_turn()
    losses, nothing = batch.function(batch.full(0), batch.full(1), "late", *_by_token(batch, None))
    if as_options(*batch.arguments[3:]).get("reduction") != "none":
        losses = losses.reshape(batch.size, losses.shape[1:].numel()).sum(1)
    return losses, nothing.expand(batch.size, 0)


def _many_gradients(batch: Batch) -> Any:
    if batch.maps(3):
        return batch.in_turn()
    return batch.function(batch.full(0), batch.full(1), None, *_by_token(batch, batch.full(2)))


_operator = define(
    f"cross_entropy(Tensor logits, Tensor targets, str plan, {SCHEMA}) -> (Tensor, Tensor)",
    _forward,
    _outputs,
    Gradient(_save, _backward),
    vectorised=_many_losses,
)
_gradient_operator = define(
    f"cross_entropy_gradient(Tensor logits, Tensor targets, Tensor? scale, {SCHEMA}) -> Tensor",
    _gradient,
    lambda logits, *_: (logits.shape, logits.dtype),
    vectorised=_many_gradients,
)
