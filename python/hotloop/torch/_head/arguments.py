"""What the linear losses do to their arguments: checks, autocast, and dropping ignored tokens."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hotloop.torch._common import Maybe, refuse_tangents, require_tensors
from hotloop.torch._head.products import Layer

_TYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64


def as_layer(operation: str, hidden: Tensor, weight: Tensor, bias: Maybe, side: str = "") -> Layer:
    """With a row for each token, and in autocast's type. `side` begins the arguments' names."""
    if not (isinstance(hidden, Tensor) and isinstance(weight, Tensor)):
        require_tensors(operation, **{f"{side}hidden": hidden, f"{side}weight": weight})
    refuse_tangents(operation, hidden, weight, bias)
    if hidden.dim() < 1 or weight.dim() != 2 or weight.shape[1] != hidden.shape[-1]:
        raise ValueError(
            f"{operation}: {side}hidden must be [..., H] and {side}weight [V, H], got "
            f"{list(hidden.shape)} and {list(weight.shape)}"
        )
    require_like(operation, f"{side}weight", weight, weight.shape, hidden)
    require_like(operation, f"{side}bias", bias, weight.shape[:1], hidden)
    kind = hidden.device.type
    if hidden.dtype not in _TYPES or (hidden.dtype == torch.float64 and kind == "cuda"):
        raise TypeError(
            f"{operation}: {side}hidden must be float32, bfloat16 or float16, or on the CPU "
            f"float64, got {hidden.dtype}"
        )
    if kind != "meta" and torch.is_autocast_enabled(kind) and hidden.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(kind)
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
    for name, tensor in (("weight", weight), ("bias", bias)):
        if tensor is not None and tensor.dtype != hidden.dtype:
            raise TypeError(
                f"{operation}: {side}{name} must be {hidden.dtype}, like {side}hidden, got "
                f"{tensor.dtype}"
            )
    if hidden.dim() != 2:
        hidden = hidden[None] if hidden.dim() == 1 else hidden.flatten(0, -2)
    return Layer(hidden, weight, bias)


def require_like(
    operation: str, name: str, tensor: Maybe, shape: Sequence[int], hidden: Tensor
) -> None:
    if tensor is None:
        return
    if not isinstance(tensor, Tensor):
        require_tensors(operation, **{name: tensor})
    if tensor.shape != shape:
        raise ValueError(
            f"{operation}: {name} must have shape {list(shape)}, got {list(tensor.shape)}"
        )
    if tensor.device != hidden.device:
        raise ValueError(
            f"{operation}: {name} is on {tensor.device} but hidden is on {hidden.device}"
        )


def per_token(operation: str, name: str, tensor: Any, hidden: Tensor) -> Any:
    """A tensor with an element for each token, as one list of them; or None."""
    require_like(operation, name, tensor, hidden.shape[:-1], hidden)
    return tensor if tensor is None or tensor.dim() == 1 else tensor.reshape(-1)


def as_targets(operation: str, targets: Tensor, hidden: Tensor) -> Tensor:
    require_tensors(operation, targets=targets)
    if targets.is_floating_point() or targets.is_complex() or targets.dtype == torch.bool:
        raise TypeError(f"{operation}: targets must be integers, got {targets.dtype}")
    return per_token(operation, "targets", targets, hidden)


def is_wide(operation: str, logits_dtype: torch.dtype | None, layer: Layer) -> bool:
    """Whether the logits are wider than the layer."""
    dtype = layer.hidden.dtype
    if logits_dtype is not None and logits_dtype not in (dtype, torch.float32):
        raise TypeError(
            f"{operation}: logits_dtype must be torch.float32, or the layer's {dtype}, got "
            f"{logits_dtype!r}"
        )
    return bool(logits_dtype == torch.float32 and dtype.itemsize < 4)


def as_budget(operation: str, given: Any) -> int:
    try:
        return int(given)
    except (TypeError, ValueError, OverflowError):
        raise TypeError(
            f"{operation}: memory_budget must be a number of bytes, got {given!r}"
        ) from None


def may_skip(asked: bool, layer: Layer) -> bool:
    """Whether to look for tokens that do not count. Only a GPU would have to wait for that."""
    # With fewer multiply-adds to a product, looking takes longer than it can save.
    worth_it = 1 << 24
    if layer.hidden.is_cuda:
        return asked and not torch.cuda.is_current_stream_capturing()
    return layer.hidden.shape[0] * layer.weight.numel() >= worth_it or asked


def counted_places(counts: Tensor) -> Maybe:
    """Where a mask is true, or None if that is everywhere."""
    places = counts.nonzero()[:, 0]
    return None if len(places) == len(counts) else places


def spread_out(values: Tensor, places: Maybe, shape: Sequence[int]) -> Tensor:
    """The counted tokens' values in the shape of all the tokens, with zeros for the rest."""
    if places is not None:
        values = values.new_zeros(torch.Size(shape).numel()).index_copy(0, places, values)
    return values if len(shape) == 1 else values.view(shape)
