"""What the operators share."""

from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar, cast

import torch

Maybe: TypeAlias = torch.Tensor | None
_Function = TypeVar("_Function", bound=Callable[..., Any])


def define(name: str, run: Callable[..., Any], shapes: Callable[..., Any]) -> Any:
    """An operator with the signature of `run`. It refuses autograd until it is given a formula."""
    operator = torch.library.custom_op(f"hotloop::{name}", run, mutates_args=())
    operator.register_fake(shapes)
    return operator


def eager(function: _Function) -> _Function:
    """Keeps a function out of compiled graphs."""
    return cast(_Function, torch.compiler.disable(function))


def require_tensors(operation: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{operation}: {name} must be a tensor, got {type(value).__name__}")


def refuse_tangents(operation: str, *tensors: torch.Tensor | None) -> None:
    """PyTorch would drop them without a word."""
    if not torch.compiler.is_compiling() and any(
        each is not None and torch.autograd.forward_ad.unpack_dual(each).tangent is not None
        for each in tensors
    ):
        raise NotImplementedError(f"{operation}: forward-mode derivatives are not supported")


def real_of(dtype: torch.dtype) -> torch.dtype:
    """The type that sums over logits of this type are kept in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def with_contiguous_rows(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor.dim() == 0 or tensor.stride(-1) == 1 else tensor.contiguous()
