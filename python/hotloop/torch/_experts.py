"""Sending tokens to the experts of a mixture, and combining what they return."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotloop import _core
from hotloop._arrays import Call, Described, Output
from hotloop.torch._common import Maybe, require_tensors, with_contiguous_rows
from hotloop.torch._operator import Gradient, define


class Dispatched(NamedTuple):
    rows: Tensor
    """[T * k, H], by expert and then by token. Those past the last offset are 0."""
    offsets: Tensor
    """int32 [count + 1]: where each expert's rows start. A grouped product takes `offsets[1:]`."""
    places: Tensor
    """int64 [T, k]: each slot's row. It is negative for a dropped slot."""


def dispatch(x: Tensor, experts: Tensor, count: int) -> Dispatched:
    """Copies each token of `x` [T, H] to the `experts` [T, k] that it chose, out of `count`.

    A negative expert marks a dropped slot. The call never waits for the device.
    """
    operation = "torch.dispatch"
    require_tensors(operation, x=x, experts=experts)
    if not isinstance(count, (int, torch.SymInt)):
        count = Call(operation).integer("count", count, 64)
    if x.dim() != 2 or experts.dim() != 2 or x.shape[0] != experts.shape[0] or count < 0:
        raise ValueError(
            f"{operation}: expected x [T, H], experts [T, k] and a count of 0 or more, got "
            f"{list(x.shape)}, {list(experts.shape)} and {count}"
        )
    return Dispatched(*_dispatch_operator(x, experts, count))


def combine(expert_outputs: Tensor, sent: Dispatched, gates: Maybe = None) -> Tensor:
    """Each token's sum of its experts' outputs, weighted by `gates` [T, k].

    `expert_outputs` has a row for each of `sent.rows`, of any width. Those past the last offset are
    not read.
    """
    operation = "torch.combine"
    require_tensors(operation, expert_outputs=expert_outputs)
    if not isinstance(sent, Dispatched):
        raise TypeError(f"{operation}: sent must come from dispatch, got {type(sent).__name__}")
    if expert_outputs.dim() != 2 or expert_outputs.shape[0] != sent.places.numel():
        raise ValueError(
            f"{operation}: expert_outputs must have shape [{sent.places.numel()}, H], got "
            f"{list(expert_outputs.shape)}"
        )
    if gates is not None:
        require_tensors(operation, gates=gates)
    return _combine_operator(expert_outputs, sent.places, gates)


def _dispatch_outputs(tokens: Described, experts: Described, count: int) -> list[Output]:
    rows = math.prod(experts.shape), tokens.shape[1]
    return [(rows, tokens.dtype), ((count + 1,), "int32"), (experts.shape, "int64")]


def _dispatch(tokens: Tensor, experts: Tensor, count: int) -> tuple[Tensor, ...]:
    call = Call("torch.dispatch", "x", with_contiguous_rows(tokens))
    chosen = call.read_as("experts", experts, "index")
    sent, views = call.outputs(_dispatch_outputs(call.first, chosen, count))
    _core.dispatch(call.first, chosen, views, call)
    return tuple(sent)


def _combined(outputs: Described, places: Described, *_: Any) -> Output:
    return (places.shape[0], outputs.shape[1]), outputs.dtype


def _spread_out(tokens: Described, places: Described, *_: Any) -> Output:
    return (math.prod(places.shape), tokens.shape[1]), tokens.dtype


def _by_places(kernel: Any, output: Any, name: str) -> Any:
    """`combine` and its transpose take the same arguments."""

    def run(rows: Tensor, places: Tensor, gates: Maybe) -> Tensor:
        call = Call("torch.combine", name, with_contiguous_rows(rows))
        slots = call.read("places", places.contiguous())
        factors = None if gates is None else call.read("gates", gates.contiguous())
        out, view = call.empty(*output(call.first, slots))
        kernel(call.first, slots, factors, view, call)
        return out

    return run


def _gates_gradient(
    outputs: Tensor, places: Tensor, upstream: Tensor, dtype: torch.dtype
) -> Tensor:
    call = Call("torch.combine", "expert_outputs", with_contiguous_rows(outputs))
    slots = call.read("places", places.contiguous())
    out, view = call.empty(slots.shape, call.dtype(dtype))
    _core.gates_gradient(
        call.first, slots, call.read("upstream", with_contiguous_rows(upstream)), view, call
    )
    return out


def _save_dispatch(ctx: Any, _: Any, output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(output[2])


def _dispatch_backward(ctx: Any, upstream: Tensor, *_: Maybe) -> tuple[Maybe, ...]:
    return (_combine_operator(upstream, *ctx.saved_tensors, None),)


def _save_combine(ctx: Any, inputs: tuple[Any, ...], _: Tensor) -> None:
    outputs, places, gates = inputs
    ctx.save_for_backward(
        outputs if gates is not None and gates.requires_grad else None, places, gates
    )


def _combine_backward(ctx: Any, upstream: Tensor) -> tuple[Maybe, ...]:
    outputs, places, gates = ctx.saved_tensors
    for_outputs = _spread_operator(upstream, places, gates) if ctx.needs_input_grad[0] else None
    if outputs is None:
        return (for_outputs,)
    return for_outputs, None, _gates_operator(outputs, places, upstream, gates.dtype)


_dispatch_operator = define(
    "dispatch(Tensor tokens, Tensor experts, SymInt count) -> (Tensor, Tensor, Tensor)",
    _dispatch,
    _dispatch_outputs,
    Gradient(_save_dispatch, _dispatch_backward),
)
_combine_operator = define(
    "combine(Tensor outputs, Tensor places, Tensor? gates) -> Tensor",
    _by_places(_core.combine, _combined, "expert_outputs"),
    _combined,
    Gradient(_save_combine, _combine_backward),
)
_spread_operator = define(
    "spread(Tensor tokens, Tensor places, Tensor? gates) -> Tensor",
    _by_places(_core.spread, _spread_out, "upstream"),
    _spread_out,
)
_gates_operator = define(
    "gates_gradient(Tensor outputs, Tensor places, Tensor upstream, ScalarType dtype) -> Tensor",
    _gates_gradient,
    lambda _, places, __, dtype: (places.shape, dtype),
)
