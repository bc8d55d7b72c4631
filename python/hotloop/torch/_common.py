"""What the operators share."""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import torch

# The release is checked first, since older ones lack what is imported next.
if torch.__version__ < "2.4.0a0":
    raise ImportError(f"hotloop needs PyTorch 2.4 or later, but found {torch.__version__}")

from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad

Maybe: TypeAlias = torch.Tensor | None
_Function = TypeVar("_Function", bound=Callable[..., Any])

# Before 2.5, custom operators take neither torch.func nor DTensors, and the compiler cannot follow
# the tests for them.
LACKS_TRANSFORMS = torch.__version__ < "2.5"


def eager(function: _Function) -> _Function:
    """Keeps a function out of compiled graphs, without the seconds of importing the compiler."""
    hidden = torch._disable_dynamo(function)  # This imports it when it is first called.

    @functools.wraps(function)
    def call(*arguments: Any, **options: Any) -> Any:
        # The compiler must not get as far as sys.modules, which can change as it walks through it.
        may_compile = torch.compiler.is_compiling() or "torch._dynamo" in sys.modules
        return (hidden if may_compile else function)(*arguments, **options)

    return cast(_Function, call)


def is_transformed() -> bool:
    """Whether this call is under `torch.func.grad`, `vmap` or the like."""
    if LACKS_TRANSFORMS and torch.compiler.is_compiling():
        return False
    return bool(_are_functorch_transforms_active())


def require_tensors(operation: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{operation}: {name} must be a tensor, got {type(value).__name__}")


def refuse_tangents(operation: str, *arguments: object) -> None:
    """Raises if any argument is a tensor with a forward-mode tangent, which would be dropped."""
    if forward_ad._current_level < 0:  # Tangents exist only inside a `dual_level`.
        return
    for each in arguments:
        if isinstance(each, torch.Tensor) and forward_ad.unpack_dual(each).tangent is not None:
            raise NotImplementedError(f"{operation}: forward-mode derivatives are not supported")


def refuse_higher_derivatives(operation: str, *upstream: Maybe) -> None:
    refuse_tangents(operation, *upstream)
    if torch.is_grad_enabled():
        raise NotImplementedError(f"{operation}: second derivatives are not supported")


def save_arguments(ctx: Any, arguments: Sequence[Any], *more: Maybe) -> None:
    """Keeps arguments of any types for the backward pass, and some more tensors."""
    ctx.others = [None if isinstance(each, torch.Tensor) else each for each in arguments]
    ctx.save_for_backward(
        *(each if isinstance(each, torch.Tensor) else None for each in arguments), *more
    )


def saved_arguments(ctx: Any) -> tuple[list[Any], list[Maybe]]:
    tensors = ctx.saved_tensors
    pairs = zip(tensors, ctx.others, strict=False)
    return [other if one is None else one for one, other in pairs], tensors[len(ctx.others) :]


def real_of(dtype: torch.dtype) -> torch.dtype:
    """The type that sums over logits of this type are kept in."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def with_contiguous_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Operators call this for themselves, since a traced graph need not keep the traced strides."""
    return tensor if tensor.is_contiguous() or tensor.stride(-1) == 1 else tensor.contiguous()
