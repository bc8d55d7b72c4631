"""Message passing: reducing rows along a graph's edges, and the softmax over each node's edges."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from hotloop import _arrays, _core
from hotloop._arrays import Call, Described, Output
from hotloop.torch._common import Maybe, real_of, require_tensors, with_contiguous_rows
from hotloop.torch._operator import Gradient, define

_NOTHING: Output = (0,), "float32"


def aggregate(
    source: Tensor,
    index: Tensor,
    size: int,
    *,
    reduce: Literal["sum", "mean", "max", "min"] = "sum",
    source_ids: Maybe = None,
    weights: Maybe = None,
) -> Tensor:
    """`out[r]` reduces `weights[i] * source[source_ids[i]]` over the edges i whose index is r.

    `source` is [N, ...], and the output is [size, ...], with zeros for a row that has no edges. By
    default edge i takes row i. `weights` is [E], or [E, heads] for a source of [N, heads, ...]. An
    edge whose index is negative is left out, and terms that tie share their gradient.
    """
    operation = "torch.aggregate"
    optional = {"source_ids": source_ids, "weights": weights}
    given = {name: each for name, each in optional.items() if each is not None}
    require_tensors(operation, source=source, index=index, **given)
    rows, size = _as_rows(operation, "source", source), _checked_size(operation, size)
    if weights is not None:
        if weights.dim() == 2 and source.dim() > 2 and weights.shape[1] not in (1, source.shape[1]):
            raise ValueError(
                f"{operation}: weights have {weights.shape[1]} heads, but source has shape "
                f"{list(source.shape)}"
            )
        if weights.dtype != source.dtype and not weights.is_complex():
            weights = weights.to(real_of(source.dtype))
    trains = any(each is not None and each.requires_grad for each in (source, weights))
    counts = trains and torch.is_grad_enabled()
    out = _aggregate_operator(rows, index, source_ids, weights, size, reduce, counts)[0]
    return out if source.dim() == 2 else out.view(size, *source.shape[1:])


def segment_softmax(scores: Tensor, index: Tensor, size: int) -> Tensor:
    """The softmax of `scores` [E, ...] over the edges that share an index, which is below `size`.

    An edge whose index is negative gets 0.
    """
    operation = "torch.segment_softmax"
    require_tensors(operation, scores=scores, index=index)
    rows = _as_rows(operation, "scores", scores)
    out = _softmax_operator(rows, index, _checked_size(operation, size))
    return out if scores.dim() == 2 else out.view(scores.shape)


def _as_rows(operation: str, name: str, tensor: Tensor) -> Tensor:
    if tensor.dim() == 0:
        raise ValueError(f"{operation}: {name} must have at least one axis")
    return (
        tensor
        if tensor.dim() == 2
        else tensor.reshape(tensor.shape[0], math.prod(tensor.shape[1:]))
    )


def _checked_size(operation: str, size: int) -> int:
    if not isinstance(size, (int, torch.SymInt)):
        size = Call(operation).integer(
            "size", size.item() if isinstance(size, Tensor) else size, 64
        )
    if size < 0:
        raise ValueError(f"{operation}: size must be 0 or more, got {size}")
    return size


def _begin(
    source: Tensor, index: Tensor, source_ids: Maybe, weights: Maybe, reduce: str
) -> tuple[Call, _core.Array, dict[str, Any]]:
    call = Call("torch.aggregate", "source", with_contiguous_rows(source))
    if weights is not None and weights.dim() == 2:
        weights = with_contiguous_rows(weights)
    options = {
        "reduce": reduce,
        "source_ids": source_ids,
        "weights": call.read_optional("weights", weights),
    }
    return call, call.read_as("index", index, "index"), options


def _aggregate_outputs(source: Described, size: int, reduce: str, counts: bool) -> list[Output]:
    shape = size, source.shape[1]
    shared = (size, 1) if reduce == "mean" else shape
    wanted = counts and reduce != "sum"
    return [(shape, source.dtype), (shared, _arrays.real_of(source.dtype)) if wanted else _NOTHING]


def _aggregate(
    source: Tensor,
    index: Tensor,
    source_ids: Maybe,
    weights: Maybe,
    size: int,
    reduce: str,
    counts: bool,
) -> tuple[Tensor, Tensor]:
    call, targets, options = _begin(source, index, source_ids, weights, reduce)
    (out, shared), views = call.outputs(_aggregate_outputs(call.first, size, reduce, counts))
    if shared.dim() == 2:
        options["counts"] = views[1]
    _core.aggregate(call.first, targets, views[0], options, call)
    return out, shared


def _gradient_outputs(source: Described, weights: Described | None, *wanted: bool) -> list[Output]:
    return [
        (each.shape, each.dtype) if each is not None and is_wanted else _NOTHING
        for each, is_wanted in zip((source, weights), wanted, strict=True)
    ]


def _aggregate_gradients(
    source: Tensor,
    index: Tensor,
    source_ids: Maybe,
    weights: Maybe,
    upstream: Tensor,
    out: Maybe,
    counts: Maybe,
    reduce: str,
    *wanted: bool,
) -> tuple[Tensor, Tensor]:
    call, targets, options = _begin(source, index, source_ids, weights, reduce)
    above = call.read("upstream", with_contiguous_rows(upstream))
    options["counts"] = call.read_optional("counts", counts)
    gradients, views = call.outputs(_gradient_outputs(call.first, options["weights"], *wanted))
    for_source, for_weights = (
        each if is_wanted else None for each, is_wanted in zip(views, wanted, strict=True)
    )
    result = above if out is None else call.read("out", with_contiguous_rows(out))
    _core.aggregate_backward(
        call.first, targets, result, above, for_source, for_weights, options, call
    )
    return gradients[0], gradients[1]


def _save_aggregate(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *edges, ctx.size, ctx.reduce, _ = inputs
    out, counts = output
    ctx.mark_non_differentiable(counts)
    is_extreme = ctx.reduce in ("max", "min")
    ctx.save_for_backward(
        *edges, out if is_extreme else None, counts if counts.dim() == 2 else None
    )


def _aggregate_backward(ctx: Any, upstream: Tensor, _: Maybe) -> tuple[Maybe, ...]:
    *edges, out, counts = ctx.saved_tensors
    if counts is None and ctx.reduce != "sum":
        # Under vmap, or in an exported program, the caller may not have foreseen a gradient.
        with torch.no_grad():
            counts = _aggregate_operator(*edges, ctx.size, ctx.reduce, True)[1]
    wanted = ctx.needs_input_grad[0], edges[3] is not None and ctx.needs_input_grad[3]
    for_source, for_weights = _gradients_operator(
        *edges, upstream, out, counts, ctx.reduce, *wanted
    )
    return for_source if wanted[0] else None, None, None, for_weights if wanted[1] else None


def _save_gradients(ctx: Any, inputs: tuple[Any, ...], _: Any) -> None:
    *tensors, ctx.reduce, _, _ = inputs
    ctx.save_for_backward(*tensors)


def _gradients_backward(ctx: Any, of_source: Maybe, of_weights: Maybe) -> tuple[Maybe, ...]:
    """A sum is linear in the source and in the weights. So each of its gradients has the gradients
    of the same sum, with the one replaced by what has come down to that gradient."""
    if ctx.reduce not in ("sum", "mean"):
        raise NotImplementedError(f"torch.aggregate: {ctx.reduce} has no second derivative")
    source, index, ids, weights, upstream, _, counts = ctx.saved_tensors
    for_source = for_weights = for_upstream = None
    forward, backward = (upstream.shape[0], ctx.reduce, True), (upstream, None, counts, ctx.reduce)
    if of_source is not None and of_source.shape == source.shape:
        for_upstream = _aggregate_operator(of_source, index, ids, weights, *forward)[0]
        if weights is not None:
            for_weights = _gradients_operator(
                of_source, index, ids, weights, *backward, False, True
            )[1]
    if of_weights is not None and weights is not None and of_weights.shape == weights.shape:
        more = _aggregate_operator(source, index, ids, of_weights, *forward)[0]
        for_upstream = more if for_upstream is None else for_upstream + more
        for_source = _gradients_operator(source, index, ids, of_weights, *backward, True, False)[0]
    return for_source, None, None, for_weights, for_upstream


def _softmax(scores: Tensor, index: Tensor, size: int) -> Tensor:
    call = Call("torch.segment_softmax", "scores", with_contiguous_rows(scores))
    out, view = call.like_first()
    _core.segment_softmax(call.first, call.read_as("index", index, "index"), size, view, call)
    return out


def _softmax_gradient(out: Tensor, index: Tensor, size: int, upstream: Tensor) -> Tensor:
    call = Call("torch.segment_softmax", "out", with_contiguous_rows(out))
    above = call.read("upstream", with_contiguous_rows(upstream))
    gradient, view = call.like_first()
    _core.segment_softmax_backward(
        call.first, call.read_as("index", index, "index"), size, above, view, call
    )
    return gradient


def _save_softmax(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, index, ctx.size = inputs
    ctx.save_for_backward(output, index)


def _softmax_backward(ctx: Any, upstream: Tensor) -> tuple[Maybe, ...]:
    out, index = ctx.saved_tensors
    if not torch.is_grad_enabled():
        return (_softmax_gradient_operator(out, index, ctx.size, upstream),)
    # The same in steps that have gradients of their own.
    sums = aggregate(out * upstream, index, ctx.size)
    edges = torch.arange(index.shape[0], device=index.device)
    spread = aggregate(sums, edges.where(index >= 0, -1), len(edges), source_ids=index.clamp(min=0))
    return (out * (upstream - spread),)


_EDGES = "Tensor source, Tensor index, Tensor? source_ids, Tensor? weights"
_aggregate_operator = define(
    f"aggregate({_EDGES}, SymInt size, str reduce, bool counts) -> (Tensor, Tensor)",
    _aggregate,
    lambda source, *rest: _aggregate_outputs(source, *rest[3:]),
    Gradient(_save_aggregate, _aggregate_backward),
)
_gradients_operator = define(
    f"aggregate_gradients({_EDGES}, Tensor upstream, Tensor? out, Tensor? counts, str reduce, "
    "bool for_source, bool for_weights) -> (Tensor, Tensor)",
    _aggregate_gradients,
    lambda source, *rest: _gradient_outputs(source, rest[2], *rest[-2:]),
    Gradient(_save_gradients, _gradients_backward),
)
_softmax_operator = define(
    "segment_softmax(Tensor scores, Tensor index, SymInt size) -> Tensor",
    _softmax,
    lambda scores, *_: (scores.shape, scores.dtype),
    Gradient(_save_softmax, _softmax_backward),
)
_softmax_gradient_operator = define(
    "segment_softmax_gradient(Tensor out, Tensor index, SymInt size, Tensor upstream) -> Tensor",
    _softmax_gradient,
    lambda out, *_: (out.shape, out.dtype),
)
