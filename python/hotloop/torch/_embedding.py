"""torch.nn's two embedding modules, on hotloop's rows."""

from typing import Any

import torch
from torch import Tensor

from hotloop.torch._common import refuse_tangents, require_tensors
from hotloop.torch._lookup import bag_operator, gather_operator


class Embedding(torch.nn.Embedding):  # type: ignore[misc, unused-ignore]
    """`torch.nn.Embedding`, with gradients that repeat bit for bit.

    It lacks `max_norm` and `scale_grad_by_freq`.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        _refuse_what_is_lacking("torch.Embedding", self)

    def forward(self, input: Tensor) -> Tensor:
        table, padding = _checked_table("torch.Embedding", self, input)
        return _run(self, gather_operator, table, input, True, padding, self.sparse)


class EmbeddingBag(torch.nn.EmbeddingBag):  # type: ignore[misc, unused-ignore]
    """`torch.nn.EmbeddingBag`, with gradients that repeat bit for bit.

    It lacks `max_norm`, `scale_grad_by_freq` and nested tensors.
    """

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        _refuse_what_is_lacking("torch.EmbeddingBag", self)

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        table, padding = _checked_table("torch.EmbeddingBag", self, input, per_sample_weights)
        if per_sample_weights is not None:
            require_tensors("torch.EmbeddingBag", per_sample_weights=per_sample_weights)
            if per_sample_weights.shape != input.shape:
                raise ValueError(
                    f"torch.EmbeddingBag: per_sample_weights must have the input's shape "
                    f"{tuple(input.shape)}, got {tuple(per_sample_weights.shape)}"
                )
            per_sample_weights = per_sample_weights.reshape(-1)
        starts = offsets is None or not self.include_last_offset
        wants_winners = self.mode == "max" and table.requires_grad and torch.is_grad_enabled()
        arguments = *_listed(input, offsets), per_sample_weights, self.mode, wants_winners
        return _run(self, bag_operator, table, *arguments, padding, self.sparse, starts)[0]


_Module = Embedding | EmbeddingBag


def _listed(ids: Tensor, offsets: Tensor | None) -> tuple[Tensor, Tensor]:
    """The ids on one axis, and their offsets."""
    if ids.dim() == 1 and isinstance(offsets, Tensor) and offsets.dim() == 1:
        return ids, offsets
    if ids.dim() != 2 or offsets is not None:
        given = tuple(offsets.shape) if isinstance(offsets, Tensor) else offsets
        raise ValueError(
            "torch.EmbeddingBag: expected an input [bags, length] alone, or an input [ids] "
            f"with a tensor of offsets [bags], got {tuple(ids.shape)} and {given}"
        )
    bags, length = ids.shape
    if length == 0:
        return ids.flatten(), ids.new_zeros(bags)
    return ids.flatten(), torch.arange(0, bags * length, length, device=ids.device)


def _refuse_what_is_lacking(name: str, module: _Module) -> None:
    if module.max_norm is not None or module.scale_grad_by_freq:
        option = "scale_grad_by_freq" if module.scale_grad_by_freq else "max_norm"
        raise NotImplementedError(f"{name}: {option} is not supported")
    if module.sparse and isinstance(module, EmbeddingBag) and module.mode == "max":
        raise ValueError(f"{name}: mode 'max' has no sparse gradient")


def _checked_table(
    name: str, module: _Module, ids: Tensor, weights: Tensor | None = None
) -> tuple[Tensor, int]:
    """The module's table, and its row of padding or -1."""
    table = module.weight
    _refuse_what_is_lacking(name, module)
    require_tensors(name, input=ids)
    if ids.is_nested:
        raise NotImplementedError(f"{name}: nested tensors are not supported")
    if ids.device != table.device:
        raise ValueError(f"{name}: input is on {ids.device} but weight is on {table.device}")
    refuse_tangents(name, table, weights)
    return table, -1 if module.padding_idx is None else module.padding_idx % table.shape[0]


def _run(module: _Module, operator: Any, *arguments: Any) -> Any:
    if module.sparse and torch.compiler.is_compiling():
        # A compiled graph cannot return a sparse gradient, so this one call stays outside it.
        return torch.compiler.disable(lambda: operator(*arguments))()
    return operator(*arguments)
