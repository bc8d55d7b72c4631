"""The losses of a linear layer whose logits are small enough to be held whole.

Such a call is bound by the host and by launches, so it does without a plan or an engine. Plain
cross entropy also does without an objective, and uses the kernels that take whole rows. In both,
the gradient overwrites the logits in the backward pass.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from hotloop import loss
from hotloop.loss._cross_entropy import with_grad
from hotloop.torch._common import Maybe, refuse_higher_derivatives
from hotloop.torch._head.engine import ALL, Layer, Objective, as_gradient, logits_of
from hotloop.torch._head.targets import is_ignored
from hotloop.torch._loss_options import as_options, fold

# With more, the passes over the logits take long enough for the fused product to pay.
_MOST_BYTES = 32 << 20


def suits(layer: Layer, logit_bytes: int, budget: int) -> bool:
    count: int = max(layer.hidden.shape[0], 1) * layer.weight.shape[0]
    return count * logit_bytes <= min(budget, _MOST_BYTES)


def _layer_gradients(
    wanted: tuple[bool, ...], layer: Layer, gradient: Tensor, uncounted: Maybe
) -> tuple[Maybe, ...]:
    """An uncounted token may hold NaN, which its gradient's zeros would not remove."""
    hidden = layer.hidden
    if wanted[1] and uncounted is not None:
        hidden = hidden.masked_fill(uncounted.unsqueeze(1), 0)
    return (
        gradient.mm(layer.weight) if wanted[0] else None,
        gradient.t().mm(hidden) if wanted[1] else None,
        gradient.sum(0) if wanted[2] else None,
    )


class _CrossEntropy(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Maybe, targets: Tensor, operands: Any
    ) -> Tensor:
        logits = linear(hidden, weight, bias)
        ctx.scalars, ctx.is_spent = operands[3:], False
        ctx.save_for_backward(hidden, weight, bias, targets, logits, *operands[:3])
        return loss.cross_entropy(logits, targets, **as_options(*operands))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Maybe, ...]:
        refuse_higher_derivatives("torch.linear_cross_entropy", upstream)
        hidden, weight, bias, targets, logits, *tensors = ctx.saved_tensors
        layer = Layer(hidden, weight, bias)
        # Unlike detach(), .data leaves them unpackable for another pass through a retained graph.
        logits = logits_of(layer, logits.dtype) if ctx.is_spent else logits.data
        ctx.is_spent = True
        options = as_options(*tensors, *ctx.scalars)
        scale = fold(upstream, options)
        with_grad(
            logits, targets, logits, 1.0 if scale is None else scale, options, disposable=True
        )
        ignored = is_ignored(targets, options.get("ignore_index", -100))
        return *_layer_gradients(ctx.needs_input_grad, layer, logits, ignored), None, None


class _AnyObjective(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(ctx: Any, objective: Objective, *tensors: Maybe) -> tuple[Tensor, ...]:
        logits = list(map(logits_of, objective.layers, objective.tile_types()))
        objective.begin()
        for turn in range(objective.rounds):
            objective.summarize(ALL, range(logits[0].shape[1]), logits, turn)
        objective.conclude(ALL)
        ctx.objective, ctx.is_spent = objective, False
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*logits, *tensors)  # The latter, so that a change to one is noticed.
        return objective.results()

    @staticmethod
    def backward(ctx: Any, for_loss: Maybe, for_entropy: Maybe, _: Maybe) -> tuple[Maybe, ...]:
        objective, saved = ctx.objective, ctx.saved_tensors
        refuse_higher_derivatives(objective.operation, for_loss, for_entropy)
        layer, logits = objective.layers[0], [each.data for each in saved[: len(objective.layers)]]
        if ctx.is_spent:
            logits[0] = logits_of(layer, logits[0].dtype)
        ctx.is_spent, classes = True, range(logits[0].shape[1])
        objective.prepare(ALL, (for_loss, for_entropy))
        objective.differentiate(ALL, classes, logits)
        gradient = as_gradient(logits[0], layer.hidden.dtype)
        wanted = ctx.needs_input_grad[1:]
        gradients = _layer_gradients(wanted, layer, gradient, objective.uncounted(ALL))
        return None, *gradients, *[None] * (len(wanted) - 3)


# Function.apply only adds Python's share of the work for transforms, and none is active.
cross_entropy = super(torch.autograd.Function, _CrossEntropy).apply
any_objective = super(torch.autograd.Function, _AnyObjective).apply
