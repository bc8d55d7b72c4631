"""A mixture of experts' losses, as PyTorch operators."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from hotloop import _core, loss
from hotloop._arrays import Call, Described, Output
from hotloop.loss._balance import Convention, balance_outputs
from hotloop.torch._common import (
    Maybe,
    real_of,
    refuse_tangents,
    require_tensors,
    with_contiguous_rows,
)
from hotloop.torch._operator import Gradient, define

# The options that end each operator's arguments.
_BALANCE = "Tensor? mask, Tensor? sequences, float alpha, str convention"
_ROUTER = (
    f"{_BALANCE}, str scores, bool normalize, float z_loss, Tensor? expert_bias=None, "
    "SymInt groups=1, SymInt? top_groups=None, float scaling_factor=1.0"
)
_NAMES = [each.split()[1].partition("=")[0] for each in _ROUTER.split(", ")]


def load_balance_loss(
    probs: Tensor,
    experts: Tensor,
    *,
    alpha: float = 1.0,
    convention: Convention = "switch",
    mask: Maybe = None,
    sequences: Maybe = None,
) -> Tensor:
    """`loss.load_balance(...).loss`, with a gradient for `probs`. The counts carry none."""
    require_tensors("torch.load_balance_loss", probs=probs, experts=experts)
    refuse_tangents("torch.load_balance_loss", probs)
    return _balance_operator(probs, experts, mask, _offsets(sequences, probs), alpha, convention)[0]


class Routing(NamedTuple):
    loss: Tensor
    experts: Tensor  # int64 [T, k]: the best first, with ties to the lower index.
    gates: Tensor  # [T, k]: their probabilities, in the type of the logits.


def router_loss(
    router_logits: Tensor,
    k: int,
    *,
    mask: Maybe = None,
    normalize: bool = True,
    scores: Literal["softmax", "sigmoid", "raw_sigmoid"] = "softmax",
    alpha: float = 1.0,
    z_loss: float = 0.0,
    convention: Convention = "switch",
    sequences: Maybe = None,
    expert_bias: Maybe = None,
    groups: int = 1,
    top_groups: int | None = None,
    scaling_factor: float = 1.0,
) -> Routing:
    """Routes each row of `router_logits` [T, E] to its k best experts, with gradients.

    The probabilities are a softmax, or sigmoids divided by their sum. `normalize` makes a token's
    gates sum to 1. The loss is `load_balance_loss`, plus `z_loss` times the mean of logsumexp^2.
    Tokens outside `mask` are routed, but count for neither.

    As in DeepSeek-V3, experts may be chosen by their score plus `expert_bias` [E], and only within
    the `top_groups` best of `groups`. With "raw_sigmoid" the gates start as plain sigmoids.
    `scaling_factor` multiplies them last.
    """
    require_tensors("torch.router_loss", router_logits=router_logits)
    refuse_tangents("torch.router_loss", router_logits)
    logits = with_contiguous_rows(router_logits)
    options = mask, _offsets(sequences, logits), alpha, convention, scores, normalize, z_loss
    if expert_bias is not None:
        require_tensors("torch.router_loss", expert_bias=expert_bias)
        expert_bias = expert_bias.detach().to(real_of(logits.dtype))
    steering = expert_bias, groups, top_groups, scaling_factor
    return Routing(*_router_operator(logits, k, *options, *steering)[:3])


def _offsets(sequences: Any, like: Tensor) -> Maybe:
    if sequences is None or isinstance(sequences, Tensor):
        return sequences
    return torch.as_tensor(sequences, device=like.device)


def _named(call: Call, *operands: Any) -> dict[str, Any]:
    options = dict(zip(_NAMES, operands, strict=False))
    if options.get("expert_bias") is not None:
        options["expert_bias"] = call.read("expert_bias", options["expert_bias"].contiguous())
    return options | {"sequences": call.read_option("sequences", options["sequences"], "index")}


def _balance(probs: Tensor, experts: Tensor, *operands: Any) -> tuple[Tensor, Tensor]:
    options = dict(zip(_NAMES, operands, strict=False))
    result = loss.load_balance(with_contiguous_rows(probs), experts, **options)
    return result.loss, result.slope


def _balance_outputs(
    probs: Described, _: Described, _mask: Any, sequences: Any, *__: Any
) -> list[Output]:
    value, *_others, slope = balance_outputs(probs, sequences, probs.dtype)
    return [value, slope]


def _balance_gradient(
    slope: Tensor, upstream: Tensor, mask: Maybe, sequences: Maybe, tokens: int, dtype: torch.dtype
) -> Tensor:
    call = Call("torch.load_balance_loss", "slope", slope)
    out = slope.new_empty((tokens, slope.shape[-1]), dtype=dtype)
    scale, options = call.read("upstream", upstream), _named(call, mask, sequences)
    _core.load_balance_backward(call.first, call.read("out", out), scale, options, call)
    return out


def _save_balance(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.tokens, ctx.dtype = inputs[0].shape[0], inputs[0].dtype
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(output[1], *inputs[2:4])


def _balance_backward(ctx: Any, upstream: Tensor, _: Maybe) -> tuple[Tensor]:
    slope, mask, sequences = ctx.saved_tensors
    return (balance_gradient_operator(slope, upstream, mask, sequences, ctx.tokens, ctx.dtype),)


def _routing_outputs(logits: Described, k: int, sequences: Described | None) -> list[Output]:
    """Those of a Balance, then the experts, the gates and the number of tokens that counted."""
    chosen = (*logits.shape[:1], max(k, 0))
    balance = balance_outputs(logits, sequences, logits.dtype)
    return [*balance, (chosen, "int64"), (chosen, logits.dtype), ((), "int64")]


def _returned(outputs: list[Any]) -> list[Any]:
    """Those that the operator gives: a Routing, and what else its gradient needs."""
    value, _, _, slope, experts, gates, counted = outputs
    return [value, experts, gates, slope, counted]


def _route(logits: Tensor, k: int, *operands: Any) -> tuple[Tensor, ...]:
    call = Call("loss.router_loss", "router_logits", with_contiguous_rows(logits))
    k = call.integer("k", k, 64)
    if logits.dim() == 2 and not 1 <= k <= logits.shape[1]:
        raise ValueError(
            f"{call.operation}: k must be from 1 to the {logits.shape[1]} experts, got {k}"
        )
    options = _named(call, *operands)
    arrays, views = call.outputs(_routing_outputs(call.first, k, options["sequences"]))
    _core.router_loss(call.first, views, options, call)
    return tuple(_returned(arrays))


def _route_gradient(
    logits: Tensor, kept: list[Tensor], for_loss: Maybe, for_gates: Maybe, *operands: Any
) -> Tensor:
    call = Call("torch.router_loss", "router_logits", with_contiguous_rows(logits))
    out, view = call.like_first()
    _core.router_loss_backward(
        call.first,
        [call.read("what it kept", each) for each in kept],
        call.read_optional("upstream", for_loss),
        call.read_optional("upstream", None if for_gates is None else for_gates.contiguous()),
        view,
        _named(call, *operands),
        call,
    )
    return out


def _save_routing(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.scalars, ctx.later = inputs[4:9], inputs[10:]
    ctx.mark_non_differentiable(output[1], *output[3:])
    ctx.save_for_backward(inputs[0], output[1], *output[3:], *inputs[2:4], *inputs[9:10])


def _route_backward(
    ctx: Any, for_loss: Maybe, _: Maybe, for_gates: Maybe, *__: Maybe
) -> tuple[Tensor]:
    logits, experts, slope, counted, mask, sequences, *bias = ctx.saved_tensors
    kept, operands = [experts, slope, counted], (mask, sequences, *ctx.scalars, *bias, *ctx.later)
    return (_route_gradient_operator(logits, kept, for_loss, for_gates, *operands),)


_balance_operator = define(
    f"load_balance(Tensor probs, Tensor experts, {_BALANCE}) -> (Tensor, Tensor)",
    _balance,
    _balance_outputs,
    Gradient(_save_balance, _balance_backward),
)
balance_gradient_operator = define(
    "load_balance_gradient(Tensor slope, Tensor upstream, Tensor? mask, Tensor? sequences, "
    "SymInt tokens, ScalarType dtype) -> Tensor",
    _balance_gradient,
    lambda slope, *rest: ((rest[-2], slope.shape[-1]), rest[-1]),
)
_router_operator = define(
    f"router_loss(Tensor logits, SymInt k, {_ROUTER}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _route,
    lambda logits, k, _, sequences, *__: _returned(_routing_outputs(logits, k, sequences)),
    Gradient(_save_routing, _route_backward),
)
_route_gradient_operator = define(
    "router_loss_gradient(Tensor logits, Tensor[] kept, Tensor? for_loss, Tensor? for_gates, "
    f"{_ROUTER}) -> Tensor",
    _route_gradient,
    lambda logits, *_: (logits.shape, logits.dtype),
)
