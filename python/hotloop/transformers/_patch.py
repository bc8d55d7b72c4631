"""Runs a model's own `forward` with its head put off until the loss is called.

For the length of a call with labels, the head is replaced by a module that gives PendingLogits, and
`loss_function` by one that takes them. If the real head has hooks, it is then called with the fused
loss as its `forward`, so that FSDP gathers the weight around it as usual.
"""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from hotloop.torch import cross_entropy, linear_cross_entropy
from hotloop.transformers._heads import as_layer, parts_of
from hotloop.transformers._logits import PendingLogits, RefusalError, refuse

_Model = TypeVar("_Model", bound=nn.Module)


def patch(model: _Model, *, memory_budget: int = 512 << 20) -> _Model:
    """With labels, the model gives the same loss and gradients, and its `logits` are None.

    Without labels it is unchanged. It may be wrapped by PEFT or FSDP2, before or after. One whose
    head cannot be vouched for raises NotImplementedError. `memory_budget` is as for
    `hotloop.torch.linear_cross_entropy`.
    """
    inner = _inner(model)
    if (earlier := inner.__dict__.get("_hotloop_forward")) is not None:
        earlier.is_on, earlier.memory_budget = True, memory_budget
        return model
    forward = _Forward(inner, memory_budget)
    forward.try_out()
    inner.forward = inner.__dict__["_hotloop_forward"] = forward
    return model


def unpatch(model: _Model) -> _Model:
    """Undoes `patch`, and leaves any other model as it is."""
    inner = _inner(model)
    if (forward := inner.__dict__.get("_hotloop_forward")) is None:
        return model
    forward.is_on = False  # This is all that can be done if something has wrapped it since.
    if inner.__dict__.get("forward") is forward:
        del inner.__dict__["_hotloop_forward"]
        _restore(inner, "forward", forward.replaced)
    return model


def _inner(model: nn.Module) -> Any:
    """The model of transformers' own, from within any of PEFT, DDP and torch.compile."""
    from transformers import PreTrainedModel

    if not isinstance(model, nn.Module):
        raise TypeError(f"hotloop.transformers: expected a model, got {type(model).__name__}")
    while not isinstance(model, PreTrainedModel):
        children = list(model.children())
        if hasattr(type(model), "get_base_model"):
            model = model.get_base_model()
        elif len(children) == 1 and type(model).__module__.startswith("torch."):
            model = children[0]
        else:
            refuse(type(model).__name__, "it is not a model of transformers")
    return model


def _restore(module: nn.Module, name: str, value: Any) -> None:
    if value is None:
        del module.__dict__[name]
    else:
        module.__dict__[name] = value


class _Forward:
    """A patched model's `forward`. It is an object so that copies and pickles of the model work."""

    def __init__(self, model: Any, memory_budget: int) -> None:
        self.model, self.name, self.memory_budget = model, type(model).__name__, memory_budget
        self.is_on, self.replaced = True, model.__dict__.get("forward")
        head = model.get_output_embeddings()
        path = next((name for name, each in model.named_modules() if each is head), None)
        names = list(inspect.signature(model.forward).parameters)
        if path is None or "labels" not in names or model.config.is_encoder_decoder:
            refuse(self.name, "it is not a causal language model with a head")
        self.parent, _, self.child = path.rpartition(".")
        self.labels_at = names.index("labels")
        self._check(head)

    @property
    def __wrapped__(self) -> Any:
        """Trainer reads a model's arguments from this one's signature."""
        return self.replaced or type(self.model).forward.__get__(self.model)

    def _stock(self, *args: Any, **kwargs: Any) -> Any:
        """Calls `__wrapped__`, in a way that the compiler can follow."""
        if self.replaced is not None:
            return self.replaced(*args, **kwargs)
        return type(self.model).forward(self.model, *args, **kwargs)

    def try_out(self) -> None:
        """Runs two tokens through the model, so that a refusal comes now and not in training. If
        that cannot be done, as before its weights are loaded, the first real call decides."""
        weights = list(self.model.parameters())
        if any(type(each) is not nn.Parameter or each.is_meta for each in weights):
            return
        modes = [(each, each.training) for each in self.model.modules()]
        ids = torch.ones((1, 2), dtype=torch.int64, device=weights[0].device)

        def failure(forward: Callable[..., Any]) -> Exception | None:
            try:
                with torch.no_grad():
                    forward(input_ids=ids, labels=ids)
            except Exception as error:
                return error
            return None

        self.model.eval()
        try:
            error = failure(self)
            if error and (isinstance(error, RefusalError) or "memory_budget" in str(error)):
                raise error
            if error is not None and failure(self._stock) is None:
                refuse(self.name, f"without its logits it fails with {error!r}")
        finally:
            for module, training in modes:
                module.training = training

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model, stock = self.model, self._stock
        labels = args[self.labels_at] if len(args) > self.labels_at else kwargs.get("labels")
        if labels is None or not self.is_on:
            return stock(*args, **kwargs)
        parent = model.get_submodule(self.parent)
        head, loss_function = parent._modules[self.child], model.__dict__.get("_loss_function")
        self._check(head)
        if torch.compiler.is_compiling():  # It cannot delete an attribute, so this one stays.
            loss_function = model.loss_function
        loss = _Loss(
            self.name, head, memory_budget=self.memory_budget, defer_weight=self._defers(head)
        )
        parent._modules[self.child], model.__dict__["_loss_function"] = _PutOff(loss), loss
        try:
            output = stock(*args, **kwargs)
        finally:
            parent._modules[self.child] = head
            _restore(model, "_loss_function", loss_function)
        if not loss.was_called:
            refuse(self.name, "it does not compute its loss by transformers' loss_function")
        if isinstance(output, tuple):
            return tuple(None if isinstance(each, PendingLogits) else each for each in output)
        return type(output)(**{k: v for k, v in output.items() if not isinstance(v, PendingLogits)})

    def _defers(self, head: Any) -> bool:
        """A tied weight's gradient is not used until the embeddings' joins it, at the very end. But
        FSDP and its like may have taken the weight away by then."""
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            return False
        embeddings = self.model.get_input_embeddings()
        return parts_of(self.name, head)[0].weight is getattr(embeddings, "weight", None)

    def _check(self, head: nn.Module) -> None:
        from transformers.loss.loss_utils import ForCausalLMLoss

        if self.model.loss_function is not ForCausalLMLoss:
            refuse(self.name, "its loss_function is not the usual one of a causal language model")
        parts_of(self.name, head)
        # accelerate wraps the head of a model that is spread over devices, only to move its input.
        if "forward" in head.__dict__ and not hasattr(head, "_hf_hook"):
            refuse(self.name, "something has replaced its head's forward")


class _PutOff(nn.Module):  # type: ignore[misc, unused-ignore]
    """Stands where the head was."""

    def __init__(self, loss: "_Loss") -> None:
        super().__init__()
        self.loss = loss

    def __getattr__(self, name: str) -> Any:
        """Some models read the head's size, or the type of its weight."""
        return getattr(self.__dict__["loss"].head, name)

    def forward(self, hidden: Tensor) -> PendingLogits:
        base = parts_of(self.loss.model, self.loss.head)[0]
        return PendingLogits(self.loss.model, hidden, base.out_features)


class _Loss:
    """transformers' loss of a causal language model, for PendingLogits."""

    def __init__(self, model: str, head: nn.Module, **options: Any) -> None:
        self.model, self.head, self.options = model, head, options
        self.was_called = False

    def __call__(
        self,
        logits: Any,
        labels: Tensor,
        vocab_size: int | None = None,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        if not isinstance(logits, PendingLogits):
            refuse(self.model, "its logits do not come from its output embeddings alone")
        self.was_called = True
        if shift_labels is None:
            shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)

        head, replaced = self.head, self.head.__dict__.get("forward")

        def shared(device: torch.device) -> dict[str, Any]:
            items = num_items_in_batch
            return {
                "targets": shift_labels.reshape(-1).to(device),
                "ignore_index": ignore_index,
                "denominator": items.to(device) if isinstance(items, Tensor) else items,
                **logits.options(),
            }

        def fused(hidden: Tensor, **more: Any) -> Tensor:
            if more:  # A hook has added them, as PEFT's does to give each sample its own adapter.
                whole = type(head).forward(head, hidden, **more).flatten(0, -2)
                return cross_entropy(whole, **shared(whole.device))
            hidden, weight, bias = as_layer(self.model, head, hidden)
            options = shared(weight.device) | self.options
            return linear_cross_entropy(
                hidden.flatten(0, -2), weight, bias=bias, skip_ignored=True, **options
            )

        if replaced is None and not (head._forward_pre_hooks or head._forward_hooks):
            return fused(logits.hidden).to(logits.device)
        head.__dict__["forward"] = fused
        try:
            return head(logits.hidden).to(logits.device)
        finally:
            _restore(head, "forward", replaced)
