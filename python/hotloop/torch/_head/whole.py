"""The losses of a linear layer whose logits are held whole.

A plan and an engine would double the host's work, which for a short call takes longer than the
device's, so these do without. Plain cross entropy also does without an objective, and uses the
kernels that take whole rows. In both, the gradient overwrites the logits in the backward pass.
"""

from typing import Any

import torch
from torch import Tensor

from hotloop import loss
from hotloop.loss._cross_entropy import with_grad
from hotloop.torch._common import Maybe, refuse_higher_derivatives
from hotloop.torch._head.engine import Objective
from hotloop.torch._head.products import (
    ALL,
    ROW_ALIGNMENT,
    Layer,
    as_gradient,
    hidden_gradient,
    logits_of,
    weight_gradient,
)
from hotloop.torch._head.targets import PASS_AS_WIDTH, is_ignored
from hotloop.torch._loss_options import as_options, fold

# With more logits on a CPU, the arithmetic dwarfs the Python that this module saves.
_MOST_CPU_BYTES = 32 << 20
# The multiply-adds in one product of a call that takes a GPU about a millisecond. A shorter call
# would wait for the engine's Python, and so gain nothing from the fused product.
_LEAST_FUSED_WORK = 1 << 37
# Padded rows let cuBLAS use aligned loads. That gains nothing for fewer logits, and in shorter rows
# the padding costs more memory traffic than it saves.
_LEAST_PADDED_LOGITS, _LEAST_PADDED_CLASSES = 1 << 18, 512


def suits(layer: Layer, logit_bytes: int, budget: int, *, may_fuse: bool) -> bool:
    """Whether to hold the logits whole. Only the engine has the fused product, so it takes a long
    call that `may_fuse`. `logit_bytes` is for one token and one class."""
    tokens, width = layer.hidden.shape
    count: int = max(tokens, 1) * _pitch(layer)
    if may_fuse and count * (width + PASS_AS_WIDTH * logit_bytes // 2) >= _LEAST_FUSED_WORK:
        return False
    return count * logit_bytes <= (budget if layer.hidden.is_cuda else min(budget, _MOST_CPU_BYTES))


def _pitch(layer: Layer) -> int:
    classes: int = layer.weight.shape[0]
    is_padded = (
        layer.weight.is_cuda
        and classes >= _LEAST_PADDED_CLASSES
        and classes * layer.hidden.shape[0] >= _LEAST_PADDED_LOGITS
    )
    return classes + -classes % ROW_ALIGNMENT if is_padded else classes


def _logits(layer: Layer, dtype: torch.dtype) -> Tensor:
    if (pitch := _pitch(layer)) == layer.weight.shape[0]:
        return logits_of(layer, dtype)
    shape = layer.hidden.shape[0], layer.weight.shape[0]
    return logits_of(layer, dtype, layer.hidden.new_empty_strided(shape, (pitch, 1), dtype=dtype))


def _for_hidden(layer: Layer, gradient: Tensor) -> Tensor:
    if not layer.has_long_sums():
        return hidden_gradient(None, gradient, layer.weight)
    total = gradient.new_empty(layer.hidden.shape, dtype=torch.float32)
    return hidden_gradient(total, gradient, layer.weight).to(gradient.dtype)


def _layer_gradients(
    wanted: tuple[bool, ...], layer: Layer, gradient: Tensor, uncounted: Maybe
) -> tuple[Maybe, ...]:
    """An uncounted token may hold NaN, which its gradient's zeros would not remove."""
    hidden = layer.hidden
    if wanted[1] and uncounted is not None:
        hidden = hidden.masked_fill(uncounted.unsqueeze(1), 0)
    return (
        _for_hidden(layer, gradient) if wanted[0] else None,
        weight_gradient(None, gradient, hidden) if wanted[1] else None,
        gradient.sum(0) if wanted[2] else None,
    )


class _CrossEntropy(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Maybe, targets: Tensor, operands: Any
    ) -> Tensor:
        logits = _logits(Layer(hidden, weight, bias), hidden.dtype)
        ctx.scalars, ctx.is_spent = operands[3:], False
        ctx.save_for_backward(hidden, weight, bias, targets, logits, *operands[:3])
        return loss.cross_entropy(logits, targets, **as_options(*operands))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Maybe, ...]:
        refuse_higher_derivatives("torch.linear_cross_entropy", upstream)
        hidden, weight, bias, targets, logits, *tensors = ctx.saved_tensors
        layer = Layer(hidden, weight, bias)
        # Unlike detach(), .data leaves them unpackable for another pass through a retained graph.
        logits = _logits(layer, logits.dtype) if ctx.is_spent else logits.data
        ctx.is_spent = True
        options = as_options(*tensors, *ctx.scalars)
        scale = fold(upstream, options)
        with_grad(
            logits, targets, logits, 1.0 if scale is None else scale, options, disposable=True
        )
        ignored = is_ignored(targets, options.get("ignore_index", -100))
        return *_layer_gradients(ctx.needs_input_grad, layer, logits, ignored), None, None


class _AnyObjective(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """Takes the objective, its first layer, and the rest of its tensors."""

    @staticmethod
    def forward(ctx: Any, objective: Objective, *tensors: Maybe) -> tuple[Tensor, ...]:
        logits = list(map(_logits, objective.layers, objective.logit_types()))
        objective.begin()
        for turn in range(objective.rounds):
            objective.summarize(ALL, range(logits[0].shape[1]), logits, turn)
        objective.conclude(ALL)
        # A layer may be a large copy, and the backward pass frees only what autograd saved.
        objective.layers.clear()
        ctx.objective, ctx.sides, ctx.is_spent = objective, len(logits), False
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors, *logits)  # All, so that a change to any is noticed.
        return objective.results()

    @staticmethod
    def backward(ctx: Any, for_loss: Maybe, for_entropy: Maybe, _: Maybe) -> tuple[Maybe, ...]:
        objective, saved = ctx.objective, ctx.saved_tensors
        refuse_higher_derivatives(objective.operation, for_loss, for_entropy)
        layer, logits = Layer(*saved[:3]), [each.data for each in saved[-ctx.sides :]]
        if ctx.is_spent:
            logits[0] = _logits(layer, logits[0].dtype)
        ctx.is_spent, classes = True, range(logits[0].shape[1])
        objective.prepare(ALL, (for_loss, for_entropy))
        objective.differentiate(ALL, classes, logits, layer.hidden.dtype)
        gradient = as_gradient(logits[0], layer.hidden.dtype)
        wanted = ctx.needs_input_grad[1:]
        gradients = _layer_gradients(wanted, layer, gradient, objective.uncounted(ALL))
        return None, *gradients, *[None] * (len(wanted) - 3)


# Function.apply only adds Python's share of the work for transforms, and none is active.
cross_entropy = super(torch.autograd.Function, _CrossEntropy).apply
any_objective = super(torch.autograd.Function, _AnyObjective).apply
