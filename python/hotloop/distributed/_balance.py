"""The load-balance loss with the tokens spread over ranks."""

import math
from typing import Any, get_args

import numpy as np
import torch
from torch import Tensor

from hotloop import loss
from hotloop._arrays import Call
from hotloop.loss._balance import Convention
from hotloop.torch._common import (
    Maybe,
    eager,
    refuse_tangents,
    require_tensors,
    with_contiguous_rows,
)
from hotloop.torch._router import balance_gradient_operator
from hotloop.torch._sharded.ranks import Group, Ranks


@eager
def load_balance_loss(
    probs: Tensor,
    experts: Tensor,
    *,
    group: Group = None,
    alpha: float = 1.0,
    convention: Convention = "switch",
    mask: Maybe = None,
) -> Tensor:
    """`hotloop.torch.load_balance_loss` of all the ranks' tokens together.

    Every rank gets the same loss, and its backward pass the gradient of its own `probs`. The
    forward pass all-reduces three numbers an expert, and on a GPU does not wait.
    """
    ranks = Ranks("distributed.load_balance_loss", group)
    try:
        require_tensors(ranks.operation, probs=probs, experts=experts)
        ranks.require_reachable("probs", probs.device)
        refuse_tangents(ranks.operation, probs)
        untracked = probs.detach()
        call = Call(ranks.operation, "probs", untracked)
        call.choice("convention", convention, get_args(Convention))
        if not math.isfinite(call.number("alpha", alpha)):
            raise ValueError(f"{ranks.operation}: alpha must be finite, got {alpha}")
        tallies = loss.tally_experts(with_contiguous_rows(untracked), experts, mask=mask)
    except Exception:
        # The others are waiting for tallies. NaN tells them that this rank has failed.
        shape, device = (3, *np.shape(probs)[-1:]), ranks.device_near(probs, experts)
        ranks.add_up(torch.full(shape, math.nan, dtype=torch.float64, device=device))
        raise
    ranks.add_up(tallies)
    balance = loss.balance_of_tallies(
        tallies, experts.shape[1], alpha=alpha, convention=convention, dtype=probs.dtype
    )
    return _Attach.apply(probs, balance, mask)


class _Attach(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(ctx: Any, probs: Tensor, balance: loss.Balance, mask: Maybe) -> Tensor:
        ctx.tokens, ctx.dtype = len(probs), probs.dtype
        ctx.save_for_backward(balance.slope, mask)
        return balance.loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Maybe, ...]:
        slope, mask = ctx.saved_tensors
        gradient = balance_gradient_operator(slope, upstream, mask, None, ctx.tokens, ctx.dtype)
        return gradient, None, None
