"""The one way to make a PyTorch operator with its gradient.

Compilers, transforms, modes and tensor subclasses need to see an operator of the dispatcher's. But
going from Python through the dispatcher and back, twice, takes longer than a small operation does.
So when none of them is looking, a call goes straight to the same functions.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _dispatch_isTensorSubclassLike, _is_tracing
from torch._functorch.utils import enable_single_level_autograd_function
from torch._library.autograd import Info, make_autograd_impl
from torch._library.utils import fill_defaults
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.overrides import has_torch_function
from torch.utils._pytree import tree_leaves

from hotloop._arrays import Output, Shape
from hotloop._arrays.call import Description
from hotloop.torch._common import Maybe, eager, refuse_tangents
from hotloop.torch._transforms import Batch

_library = torch.library.Library("hotloop", "FRAGMENT")
_PLAIN = Tensor, torch.nn.Parameter


class Gradient(NamedTuple):
    """An operator's formula for reverse mode. Forward mode is refused."""

    save: Callable[[Any, tuple[Any, ...], Any], None]
    """Takes autograd's context, the arguments and the output."""
    backward: Callable[..., tuple[Maybe, ...]]
    """Takes the context and a gradient for each output, of which some but not all may be None.
    It gives those of the first few arguments."""


def define(
    schema: str,
    run: Callable[..., Any],
    outputs: Callable[..., Output | list[Output]],
    gradient: Gradient | None = None,
    *,
    vectorised: Callable[[Batch], Any] = Batch.in_turn,
) -> Callable[..., Any]:
    """Registers hotloop::`schema`, and returns the function to call it by, with no keywords.

    `outputs` takes the arguments of `run`, with each tensor described, and each dtype named, as in
    a plain call. The outputs are dense, and on the device of the first argument. `vectorised` gives
    them under `vmap`, each with the mapped axis first.

    Exported programs and the compiler's cache on disk outlive a release. So a schema may only gain
    arguments, at its end and with defaults.
    """
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    operator = getattr(torch.ops.hotloop, name).default
    save, backward = _completed(gradient) if gradient else (None, None)
    differentiate = make_autograd_impl(operator, Info(backward, save))
    on_one_level = _level_recorder(name, operator, save, backward)

    def with_autograd(keys: Any, *arguments: Any) -> Any:
        # PyTorch's kernel drops tangents, which gives a derivative of 0. Only a check here covers
        # exported programs, backward passes, and each level of nested transforms.
        refuse_tangents(f"hotloop::{name}", *arguments)
        if _are_functorch_transforms_active():
            return on_one_level(keys, *arguments)
        return differentiate(keys, *arguments)

    def fake(*arguments: Any) -> Any:
        return empty(outputs, *arguments)

    _library.impl(name, eager(run), "CompositeExplicitAutograd")
    _library.impl(name, with_autograd, "Autograd", with_keyset=True)
    torch.library.register_fake(operator, fake, lib=_library)
    if hasattr(torch.library, "register_vmap"):  # Before PyTorch 2.5, its own loop serves.

        def mapped(info: Any, axes: Any, *arguments: Any) -> Any:
            return Batch.of(operator, info.batch_size, arguments, axes).answer(vectorised)

        torch.library.register_vmap(operator, mapped, lib=_library)
    record = _recorder(name, run, gradient.save, backward) if gradient else operator

    def call(*arguments: Any) -> Any:
        if not is_plain_call(arguments):
            return operator(*arguments)
        if torch.is_grad_enabled():
            for each in arguments:
                if getattr(each, "requires_grad", False):
                    return record(*arguments)
        return run(*arguments)

    return call


def define_former(schema: str, run: Callable[..., Any]) -> None:
    """Keeps, in terms of others, an operator that an earlier release's exported programs call."""
    _library.impl(_library.define(schema), run, "CompositeImplicitAutograd")


def is_plain_call(arguments: tuple[Any, ...], *, under_function_modes: bool = False) -> bool:
    """Whether no compiler, transform, mode or subclass needs to see a call with these.

    A default device is a function mode. A call that is much better made plainly may pass those by.
    """
    if (
        is_compiling()
        or forward_ad._current_level >= 0
        or _are_functorch_transforms_active()
        or _is_tracing()
    ):
        return False
    if has_torch_function(arguments) and not (
        under_function_modes
        and all(type(each) in _PLAIN for each in arguments if isinstance(each, Tensor))
    ):
        return False
    for each in arguments:
        # Being like a subclass also holds under a dispatch mode, and with no plain memory.
        if (
            each is not None
            and isinstance(each, Tensor)
            and (_dispatch_isTensorSubclassLike(each) or each._is_zerotensor())
        ):
            return False
    return True


def empty(outputs: Callable[..., Output | list[Output]], *arguments: Any) -> Any:
    """New tensors for what `outputs`, as `define` takes it, gives for these arguments."""

    def make(shape: Shape, dtype: str) -> Tensor:
        return arguments[0].new_empty(shape, dtype=getattr(torch, dtype))

    wanted = outputs(*map(_describe, arguments))
    return tuple(make(*each) for each in wanted) if isinstance(wanted, list) else make(*wanted)


def _describe(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return Description(tuple(argument.shape), _describe(argument.dtype))
    return str(argument).removeprefix("torch.") if isinstance(argument, torch.dtype) else argument


def _completed(gradient: Gradient) -> Gradient:
    """The formula as autograd takes it, with a gradient or None for every argument."""
    formula = gradient.backward

    def save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.set_materialize_grads(False)
        gradient.save(ctx, inputs, output)

    def backward(ctx: Any, *upstream: Maybe) -> tuple[Maybe, ...]:
        wanted = upstream[0] is not None or any(each is not None for each in upstream)
        found = formula(ctx, *upstream) if wanted else ()
        return found + (None,) * (len(ctx.needs_input_grad) - len(found))

    return Gradient(save, backward)


def _level_recorder(name: str, operator: Any, save: Any, backward: Any) -> Any:
    """The operator's autograd kernel under `torch.func`, which PyTorch's own refuses to be.

    Like a built-in kernel, it records a node for the innermost transform, and hands the call on to
    those around it.
    """

    def forward(*given: Any) -> Any:
        *arguments, keys = given
        # A Function's forward turns both modes off, but an outer transform needs them.
        with (
            torch.enable_grad(),
            forward_ad._set_fwd_grad_enabled(True),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    def setup_context(ctx: Any, given: tuple[Any, ...], output: Any) -> None:
        if save is not None:
            save(ctx, fill_defaults(operator._schema, given[:-1], {})[0], output)

    def with_keys(ctx: Any, *upstream: Maybe) -> tuple[Maybe, ...]:
        if backward is None:
            raise NotImplementedError(f"hotloop::{name}: second derivatives are not supported")
        return tuple(backward(ctx, *upstream))

    methods = {"forward": forward, "setup_context": setup_context, "backward": with_keys}
    function: Any = type(
        f"hotloop_{name}",
        (torch.autograd.function._SingleLevelFunction,),
        {key: staticmethod(method) for key, method in methods.items()},
    )

    def kernel(keys: Any, *arguments: Any) -> Any:
        is_tracked = any(getattr(each, "requires_grad", False) for each in tree_leaves(arguments))
        if torch.is_grad_enabled() and is_tracked:
            with enable_single_level_autograd_function():
                return function.apply(*arguments, keys)
        with torch._C._AutoDispatchBelowAutograd():
            return operator.redispatch(keys & torch._C._after_autograd_keyset, *arguments)

    return kernel


def _recorder(name: str, run: Callable[..., Any], save: Any, backward: Any) -> Any:
    """`run`, as a node of autograd's graph."""

    def forward(ctx: Any, *arguments: Any) -> Any:
        output = run(*arguments)
        ctx.set_materialize_grads(False)
        save(ctx, arguments, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"hotloop_{name}", (torch.autograd.Function,), methods)
    function._backward_cls.apply = backward  # PyTorch's own would only look this up, and call it.
    # Function.apply only adds Python's share of the work for transforms, and none is active.
    return super(torch.autograd.Function, function).apply
