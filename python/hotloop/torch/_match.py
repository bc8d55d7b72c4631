"""Copying through a field of matches, with a gradient for the source."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from hotloop import match
from hotloop.match._fields import warp_output
from hotloop.torch._common import eager, real_of, refuse_tangents, require_tensors
from hotloop.torch._graph import aggregate
from hotloop.torch._operator import Gradient, define


@eager
def warp(source: Tensor, field: Tensor) -> Tensor:
    """`match.warp`, with a gradient for `source` that has the same bits on every run."""
    return _through_field("torch.warp", source, field, None)


@eager
def vote(source: Tensor, field: Tensor, *, patch: int) -> Tensor:
    """`match.vote`, with a gradient for `source` that has the same bits on every run."""
    if patch is None:  # The operator would take that for a warp.
        raise TypeError("torch.vote: patch must be an integer, got None")
    return _through_field("torch.vote", source, field, patch)


def _through_field(operation: str, source: Tensor, field: Tensor, patch: int | None) -> Tensor:
    require_tensors(operation, source=source, field=field)
    refuse_tangents(operation, source)
    if source.is_complex() and source.requires_grad:
        raise TypeError(f"{operation}: there is no gradient for a source of {source.dtype}")
    out: Tensor = _operator(source, field, patch)
    return out


def _copy(source: Tensor, field: Tensor, patch: int | None) -> Tensor:
    return match.warp(source, field) if patch is None else match.vote(source, field, patch=patch)


def _save(ctx: Any, inputs: tuple[Any, ...], _: Tensor) -> None:
    source, field, patch = inputs
    ctx.save_for_backward(field)
    ctx.shape, ctx.patch = source.shape, patch or 1


def _backward(ctx: Any, upstream: Tensor) -> tuple[Tensor]:
    """Each output is a mean of source pixels, so the gradient is a sum over the same edges turned
    around. Warping is voting with a patch of 1."""
    (field,), (channels, height, width) = ctx.saved_tensors, ctx.shape[-3:]
    if 0 in ctx.shape or upstream.numel() == 0:
        return (upstream.new_zeros(ctx.shape),)
    items = ctx.shape[:-3].numel()
    # [items or 1, 1, 1, 1]: where each item's pixels start among the source's.
    starts = height * width * torch.arange(items, device=field.device).view(-1, 1, 1, 1)
    voters = _voters(field.reshape(-1, *field.shape[-3:]), height, width, ctx.patch)
    voters = torch.where(voters < 0, -1, voters + starts).flatten(0, 2)
    rows = upstream.movedim(-3, -1).reshape(-1, channels).to(real_of(upstream.dtype))
    shares = rows / (voters >= 0).sum(1, keepdim=True).clamp(min=1)
    pixels = torch.arange(len(rows), device=field.device).repeat_interleave(voters.shape[1])
    sums = aggregate(shares, voters.flatten(), items * height * width, source_ids=pixels)
    gradient = sums.view(*ctx.shape[:-3], height, width, channels).movedim(-1, -3)
    return (gradient.to(upstream.dtype),)


def _voters(field: Tensor, height: int, width: int, patch: int) -> Tensor:
    """[B, H, W, offsets]: the source's pixel f(p + o) - o, or -1 where there is none."""
    radius = min(patch // 2, max(field.shape[1:3]))
    offsets = torch.arange(-radius, radius + 1, device=field.device)
    padded = pad(field.long(), (0, 0, radius, radius, radius, radius), value=-1)
    x, y = padded.unfold(1, len(offsets), 1).unfold(2, len(offsets), 1).unbind(3)
    is_matched, x, y = x >= 0, x - offsets, y - offsets[:, None]
    is_inside = is_matched & (x >= 0) & (x < width) & (y >= 0) & (y < height)
    return torch.where(is_inside, y * width + x, -1).flatten(3)


_operator = define(
    "through_field(Tensor source, Tensor field, int? patch) -> Tensor",
    _copy,
    lambda source, field, _: warp_output(source, field),
    Gradient(_save, _backward),
)
