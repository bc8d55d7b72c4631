"""A linear layer and cross entropy whose logits are small enough to be held whole.

Such a call is bound by the host and by launches, so it does without a plan, and uses the kernels
that take whole rows. The gradient overwrites the logits in the backward pass.
"""

from typing import Any

import torch
from torch import Tensor

from hotloop import loss
from hotloop.loss._cross_entropy import with_grad
from hotloop.torch._common import Maybe
from hotloop.torch._head.autograd import refuse_higher_derivatives
from hotloop.torch._head.engine import Layer
from hotloop.torch._head.targets import is_ignored
from hotloop.torch._loss_options import as_options, fold

_MOST_BYTES = 64 << 20


def suits(layer: Layer, budget: int) -> bool:
    row = layer.weight.shape[0] * layer.weight.element_size()
    return max(layer.hidden.shape[0], 1) * row <= min(budget, _MOST_BYTES)


class _Whole(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, bias: Maybe, targets: Tensor, operands: Any
    ) -> Tensor:
        logits = torch.nn.functional.linear(hidden, weight, bias)
        ctx.scalars, ctx.is_spent = operands[3:], False
        ctx.save_for_backward(hidden, weight, bias, targets, logits, *operands[:3])
        return loss.cross_entropy(logits, targets, **as_options(*operands))

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Maybe, ...]:
        refuse_higher_derivatives("torch.linear_cross_entropy", upstream)
        hidden, weight, bias, targets, logits, *tensors = ctx.saved_tensors
        # Unlike detach(), .data leaves them unpackable for another pass through a retained graph.
        logits = torch.nn.functional.linear(hidden, weight, bias) if ctx.is_spent else logits.data
        ctx.is_spent = True
        options = as_options(*tensors, *ctx.scalars)
        scale = fold(upstream, options)
        with_grad(
            logits, targets, logits, 1.0 if scale is None else scale, options, disposable=True
        )
        for_hidden, for_weight, for_bias = ctx.needs_input_grad[:3]
        if for_weight:  # An ignored token may hold NaN, which its zeros would not remove.
            ignored = is_ignored(targets, options.get("ignore_index", -100))
            hidden = hidden.masked_fill(ignored.unsqueeze(1), 0)
        return (
            logits.mm(weight) if for_hidden else None,
            logits.t().mm(hidden) if for_weight else None,
            logits.sum(0) if for_bias else None,
            None,
            None,
        )


# Function.apply only adds Python's share of the work for transforms, and none is active.
cross_entropy = super(torch.autograd.Function, _Whole).apply
