"""Reads a model's head, with any adapters that PEFT has put on it, as one linear layer."""

from typing import Any

import torch
from torch import Tensor, nn

from hotloop.transformers._logits import refuse


def parts_of(model: str, head: Any) -> tuple[nn.Linear, list[str]]:
    """The head's linear layer, and the names of the LoRA adapters that are added to it."""
    _check_hooks(model, head)
    if _is(head, "torch.nn.modules.linear", "Linear"):
        return head, []
    if _is(head, "peft.utils.other", "ModulesToSaveWrapper"):
        active = [name for name in head.active_adapters if name in head.modules_to_save]
        is_off = head.disable_adapters or not active
        return parts_of(model, head.original_module if is_off else head.modules_to_save[active[0]])
    if not _is(head, "peft.tuners.lora.layer", "Linear"):
        refuse(model, f"its head is a {type(head).__name__}, and not a plain linear layer")
    base, inner = parts_of(model, head.base_layer)
    if inner:
        refuse(model, "its head has adapters within adapters")
    if head.merged and head.disable_adapters:
        refuse(model, "its head's adapters are merged and switched off; call unmerge_adapter first")
    is_off = head.merged or head.disable_adapters
    names = [] if is_off else [name for name in head.active_adapters if name in head.lora_A]
    if any(name in head.lora_variant for name in names):
        refuse(model, "its head has a variant of LoRA, such as DoRA")
    return base, names


def as_layer(model: str, head: Any, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
    """The hidden states, the weight and the bias whose logits are `head(hidden)`.

    An adapter adds B (A hidden). So A hidden joins the hidden states as more columns, and B joins
    the weight.
    """
    base, names = parts_of(model, head)
    weight, bias = _plain(model, base.weight), base.bias
    hidden = hidden.to(weight.device)
    if not names:
        return hidden, weight, bias
    states, weights = [hidden.to(weight.dtype)], [weight]
    for name in names:
        down, up, scaling = head.lora_A[name], head.lora_B[name], head.scaling[name]
        reduced = down(head.lora_dropout[name](hidden.to(down.weight.dtype))) * scaling
        padding = 0, -reduced.shape[-1] % 8  # Products are quickest on rows of whole vectors.
        states.append(nn.functional.pad(reduced.to(weight.dtype), padding))
        weights.append(nn.functional.pad(_plain(model, up.weight).to(weight.dtype), padding))
        if up.bias is not None:
            bias = (up.bias * scaling).to(weight.dtype) + (0 if bias is None else bias)
    return torch.cat(states, -1), torch.cat(weights, -1), bias


def _is(module: nn.Module, package: str, name: str) -> bool:
    """Whether it has that class's own `forward`. FSDP's classes only add to a module's."""
    # This imports nothing, and keeps sys.modules from the compiler, which would walk through it.
    kind: Any
    for kind in type(module).__mro__:
        if kind.__module__ == package and kind.__name__ == name:
            return type(module).forward is kind.forward
    return False


def _check_hooks(model: str, head: nn.Module) -> None:
    """A hook on the head would be given the loss where it expects the logits."""
    for hook in (*head._forward_hooks.values(), *head._backward_hooks.values()):
        function = getattr(hook, "func", hook)
        if not getattr(function, "__module__", "").startswith("torch.distributed"):
            refuse(model, "its head has a hook, which may want to see or change the logits")


def _plain(model: str, weight: Tensor) -> Tensor:
    if not torch.compiler.is_compiling() and (
        type(weight) not in (Tensor, nn.Parameter) or weight.is_meta
    ):
        refuse(model, "its head's weight is sharded, quantised or offloaded while the head runs")
    return weight
