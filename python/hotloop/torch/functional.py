"""Functions of `torch.nn.functional`, with its signatures, so that only the import changes.

They differ from PyTorch's in that they have no second derivatives, and in that a loss's mean over
no counted targets is 0 and not NaN.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn._reduction import legacy_get_string

from hotloop.torch import _losses
from hotloop.torch._common import Maybe, require_tensors
from hotloop.torch._embedding import embedding, embedding_bag

__all__ = ["cross_entropy", "embedding", "embedding_bag", "linear_cross_entropy"]


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Maybe = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`input` is [C], [N, C] or [N, C, ...]. The targets are classes, or probabilities like it."""
    require_tensors("torch.functional.cross_entropy", input=input, target=target)
    if size_average is not None or reduce is not None:
        reduction = legacy_get_string(size_average, reduce)
    if input.dim() > 2:
        target = target.movedim(1, -1) if target.shape == input.shape else target
        input = input.movedim(1, -1)
    elif input.dim() == 1 and target.shape == (1,) and not target.is_floating_point():
        target = target[0]
    options = _options(reduction, ignore_index, label_smoothing)
    if weight is not None:
        options["weight"] = weight
    return _like(input, _losses.cross_entropy(input, target, **options), target)


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Maybe = None,
    weight: Maybe = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: Any = None,
) -> Tensor:
    """`input` is [H] or [N, H], and `linear_weight` is [C, H] or [C, ..., H].

    `options` says how PyTorch cuts the logits, and is not needed here. They are held whole only
    with a weight of more axes, or with probabilities, which are as large.
    """
    operation = "torch.functional.linear_cross_entropy"
    require_tensors(operation, input=input, linear_weight=linear_weight, target=target)
    classes = linear_weight.shape[:-1]
    if input.dim() not in (1, 2) or not classes or linear_weight.shape[-1] != input.shape[-1]:
        raise ValueError(
            f"{operation}: input must be [H] or [N, H], and linear_weight [C, ..., H], got "
            f"{list(input.shape)} and {list(linear_weight.shape)}"
        )
    if len(classes) > 1 and input.dim() == 1:
        raise ValueError(f"{operation}: a linear_weight of more axes needs an input of [N, H]")
    if linear_bias is not None and linear_bias.shape != classes:
        raise ValueError(
            f"{operation}: linear_bias must have shape {list(classes)}, got "
            f"{list(linear_bias.shape)}"
        )
    if target.is_floating_point() and ignore_index is not None:
        raise ValueError(f"{operation}: ignore_index is not for targets that are probabilities")
    shared = _options(reduction, -100 if ignore_index is None else ignore_index, label_smoothing)
    if len(classes) > 1 or target.is_floating_point():
        bias = None if linear_bias is None else linear_bias.flatten()
        logits = torch.nn.functional.linear(input, linear_weight.flatten(0, -2), bias)
        return cross_entropy(logits.unflatten(-1, classes), target, weight, **shared)
    value = _losses.linear_cross_entropy(
        input, linear_weight, target, linear_bias, class_weight=weight, **shared
    )
    return _like(input, value, target)


def _options(reduction: str, ignore_index: int, label_smoothing: float) -> dict[str, Any]:
    """None are given if all have their defaults, which makes a small call quicker."""
    if (reduction, ignore_index, label_smoothing) == ("mean", -100, 0):
        return {}
    return {
        "reduction": reduction,
        "ignore_index": ignore_index,
        "label_smoothing": label_smoothing,
    }


def _like(input: Tensor, value: Tensor, target: Tensor) -> Tensor:
    """In the type that PyTorch's loss has. Under autocast that is float32, as hotloop's is."""
    dtype = torch.promote_types(input.dtype, target.dtype)
    if dtype == value.dtype or (
        dtype.itemsize < 4 and torch.is_autocast_enabled(input.device.type)
    ):
        return value
    return value.to(dtype)
