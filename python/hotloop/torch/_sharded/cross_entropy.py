"""Cross entropy with the classes spread over ranks."""

from typing import Any, Unpack

import numpy as np
import torch
from torch import Tensor

from hotloop import loss
from hotloop.loss._shards import gradient_of_shard, summary_output
from hotloop.torch._common import (
    Maybe,
    eager,
    refuse_higher_derivatives,
    refuse_tangents,
    require_tensors,
    with_contiguous_rows,
)
from hotloop.torch._cross_entropy import can_overwrite
from hotloop.torch._loss_options import as_operands, as_options, fold
from hotloop.torch._sharded.ranks import Group, Ranks


@eager
def cross_entropy(
    local_logits: Tensor,
    targets: Tensor,
    *,
    first_class: int,
    classes: int,
    group: Group = None,
    overwrite: bool = False,
    **options: Unpack[loss.Options],
) -> Tensor:
    """`hotloop.torch.cross_entropy`, where this rank has the classes from `first_class` on.

    Every rank has the same targets and options, with the whole of `weight`, and gets the same loss.
    Its backward pass gives the gradient of its own logits, and does not communicate. The forward
    pass all-gathers four numbers a token, and on a GPU does not wait.
    """
    ranks = Ranks("distributed.cross_entropy", group)
    try:
        require_tensors(ranks.operation, local_logits=local_logits, targets=targets)
        ranks.require_reachable("local_logits", local_logits.device)
        refuse_tangents(ranks.operation, local_logits)
        logits = with_contiguous_rows(local_logits)
        operands = as_operands(ranks.operation, logits, options)
        shard = {"first_class": first_class, "classes": classes}
        summary = loss.summarize_shard(logits.detach(), targets, **shard, **as_options(*operands))
    except Exception:
        # The others are waiting for a summary. Zeros tell them that this rank has failed.
        dtype = str(getattr(local_logits, "dtype", "")).removeprefix("torch.")
        shape, _ = summary_output(np.shape(targets), dtype)
        device = ranks.device_near(local_logits, targets)
        ranks.stack(torch.zeros(shape, dtype=torch.int64, device=device))
        raise
    plan = shard, overwrite and can_overwrite(local_logits)
    return _Merge.apply(logits, ranks.stack(summary), plan, targets, *operands)


class _Merge(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, summaries: Tensor, plan: Any, targets: Tensor, *operands: Any
    ) -> Tensor:
        (ctx.shard, ctx.overwrite), ctx.scalars = plan, operands[3:]
        classes, options = ctx.shard["classes"], as_options(*operands)
        value, merged = loss.merge_summaries(
            summaries, targets, classes=classes, dtype=logits.dtype, **options
        )
        ctx.save_for_backward(logits, targets, merged, *operands[:3])
        return value

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Maybe, ...]:
        refuse_higher_derivatives("distributed.cross_entropy", upstream)
        logits, targets, merged, *tensors = ctx.saved_tensors
        options = as_options(*tensors, *ctx.scalars)
        scale = fold(upstream, options)
        out, factor = logits.detach() if ctx.overwrite else None, 1.0 if scale is None else scale
        gradient = gradient_of_shard(
            logits, targets, merged, ctx.shard, out, factor, options, disposable=True
        )
        return gradient, *[None] * (len(ctx.needs_input_grad) - 1)
