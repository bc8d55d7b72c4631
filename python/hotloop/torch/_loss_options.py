"""Cross entropy's options, on their way through an operator, where they are its last arguments."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch

from hotloop import loss
from hotloop.torch._common import Maybe, real_of, refuse_tangents, require_tensors

# Each of `loss.Options`, with its type in a schema and its default. The three tensors come first.
# A new one goes last, as `define` asks.
_OPTIONS = {
    "weight": ("Tensor?", None),
    "token_weight": ("Tensor?", None),
    "denominator": ("Tensor?", None),
    "reduction": ("str", "mean"),
    "ignore_index": ("SymInt", -100),
    "label_smoothing": ("float", 0.0),
    "softcap": ("float?", None),
    "z_loss": ("float", 0.0),
    "logit_scale": ("float", 1.0),
}
DEFAULTS = {name: default for name, (_, default) in _OPTIONS.items()}
_TENSORS = "the class weights", "token_weight", "denominator"  # As errors name them.

SCHEMA = ", ".join(f"{kind} {name}={default!r}" for name, (kind, default) in _OPTIONS.items())


def as_operands(operation: str, like: torch.Tensor, given: Mapping[str, Any]) -> tuple[Any, ...]:
    """Any options in order, with the tensors in the types that the kernels take."""
    if not given:
        return ()
    for name in given:
        if name not in _OPTIONS:
            raise TypeError(f"{operation}: there is no option {name!r}")
    weight, token_weight, denominator, *scalars = {**DEFAULTS, **given}.values()
    # As a product, so that a compiler does not take the number for a constant.
    plain = denominator is not None and not isinstance(denominator, torch.Tensor)
    divisor: Any = like.new_ones((), dtype=torch.float64) * denominator if plain else denominator
    for name, tensor in zip(_TENSORS, (weight, token_weight, divisor), strict=True):
        if tensor is None:
            continue
        require_tensors(operation, **{name: tensor})
        refuse_tangents(operation, tensor)
        if tensor.requires_grad and torch.is_grad_enabled():
            raise _no_gradient(operation, name)
    real = real_of(like.dtype)
    if divisor is not None and divisor.dtype in (torch.bfloat16, torch.float16):
        divisor = divisor.to(real)
    return (
        None if weight is None else weight.to(real).contiguous(),
        None if token_weight is None else token_weight.to(real),
        divisor,
        *scalars,
    )


def refuse_gradients(operation: str, needed: Sequence[bool]) -> None:
    """The backward pass's check of those three: vmap and export hide them from `as_operands`."""
    if True in needed:
        raise _no_gradient(operation, _TENSORS[needed.index(True)])


def _no_gradient(operation: str, name: str) -> ValueError:
    return ValueError(
        f"{operation}: {name} would get no gradient; detach it, or multiply the result of "
        "reduction='none' yourself"
    )


def as_options(*operands: Any) -> loss.Options:
    """The reverse. The dispatcher leaves out any last operands that have their defaults."""
    return cast(loss.Options, dict(zip(_OPTIONS, operands, strict=False))) if operands else {}


def fold(upstream: torch.Tensor, options: loss.Options) -> Maybe:
    """Returns an upstream gradient as the scale, or makes one for each token a token weight."""
    if options.get("reduction") != "none":
        return upstream
    given = options["token_weight"]
    options["token_weight"] = upstream if given is None else upstream * given
    return None


def inverse_or_zero(divisor: torch.Tensor) -> torch.Tensor:
    """A float64 scalar, from a tensor of one element."""
    divisor = divisor.reshape(()).double()
    return divisor.reciprocal().masked_fill_(divisor == 0, 0)
