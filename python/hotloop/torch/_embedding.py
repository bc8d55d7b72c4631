"""PyTorch's two embedding functions and their modules, on hotloop's rows."""

from typing import Any

import torch
from torch import Tensor

from hotloop.torch._common import Maybe, refuse_tangents, require_tensors
from hotloop.torch._lookup import bag_operator, gather_operator
from hotloop.torch._sharded import lookup
from hotloop.torch._sharded.mesh import is_spread


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """`weight[input]`, with gradients that repeat bit for bit."""
    padding = _check("torch.Embedding", input, weight, padding_idx)
    if is_spread(weight) or is_spread(input):
        if max_norm is not None or scale_grad_by_freq or sparse:
            raise NotImplementedError(
                "torch.Embedding: DTensors take no max_norm, scale_grad_by_freq or sparse"
            )
        return lookup.embedding(input, weight, padding)
    if max_norm is not None or scale_grad_by_freq:
        weight = _adjusted(input, weight, max_norm, norm_type, scale_grad_by_freq, sparse)
    return _run(sparse, gather_operator, weight, input, True, padding, sparse)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Maybe = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Maybe = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """Pools bags of `weight`'s rows, with gradients that repeat bit for bit."""
    name = "torch.EmbeddingBag"
    padding = _check(name, input, weight, padding_idx, per_sample_weights)
    _check_mode(mode, sparse)
    if per_sample_weights is not None:
        require_tensors(name, per_sample_weights=per_sample_weights)
        if per_sample_weights.shape != input.shape:
            raise ValueError(
                f"{name}: per_sample_weights must have the input's shape "
                f"{tuple(input.shape)}, got {tuple(per_sample_weights.shape)}"
            )
        per_sample_weights = per_sample_weights.reshape(-1)
    if max_norm is not None or scale_grad_by_freq:
        weight = _adjusted(input, weight, max_norm, norm_type, scale_grad_by_freq, sparse)
    starts = offsets is None or not include_last_offset
    wants_winners = mode == "max" and weight.requires_grad and torch.is_grad_enabled()
    arguments = *_listed(input, offsets), per_sample_weights, mode, wants_winners
    return _run(sparse, bag_operator, weight, *arguments, padding, sparse, starts)[0]


class Embedding(torch.nn.Embedding):  # type: ignore[misc, unused-ignore]
    """`torch.nn.Embedding`, with gradients that repeat bit for bit."""

    def forward(self, input: Tensor) -> Tensor:
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.sparse
        return embedding(input, self.weight, self.padding_idx, *options)


class EmbeddingBag(torch.nn.EmbeddingBag):  # type: ignore[misc, unused-ignore]
    """`torch.nn.EmbeddingBag`, with gradients that repeat bit for bit. It lacks nested tensors."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        _check_mode(self.mode, self.sparse)

    def forward(
        self, input: Tensor, offsets: Maybe = None, per_sample_weights: Maybe = None
    ) -> Tensor:
        options = self.max_norm, self.norm_type, self.scale_grad_by_freq, self.mode, self.sparse
        rest = per_sample_weights, self.include_last_offset, self.padding_idx
        return embedding_bag(input, self.weight, offsets, *options, *rest)


def _listed(ids: Tensor, offsets: Maybe) -> tuple[Tensor, Tensor]:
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


def _check_mode(mode: str, sparse: bool) -> None:
    if sparse and mode == "max":
        raise ValueError("torch.EmbeddingBag: mode 'max' has no sparse gradient")


def _check(
    name: str, ids: Tensor, table: Tensor, padding_idx: int | None, weights: Maybe = None
) -> int:
    """Returns the row of padding, or -1."""
    require_tensors(name, input=ids, weight=table)
    if ids.is_nested:
        raise NotImplementedError(f"{name}: nested tensors are not supported")
    if ids.device != table.device:
        raise ValueError(f"{name}: input is on {ids.device} but weight is on {table.device}")
    if table.dim() != 2:
        raise ValueError(f"{name}: weight must have shape [rows, dim], got {list(table.shape)}")
    refuse_tangents(name, table, weights)
    if padding_idx is None:
        return -1
    rows: int = table.shape[0]
    if not -rows <= padding_idx < rows:
        raise ValueError(f"{name}: padding_idx is {padding_idx}, with {rows} rows")
    return padding_idx % rows


def _adjusted(
    ids: Tensor,
    table: Tensor,
    max_norm: float | None,
    norm_type: float,
    by_frequency: bool,
    sparse: bool,
) -> Tensor:
    """Shortens the named rows in place, and has each row's gradient divided by its count."""
    if by_frequency and sparse:
        raise ValueError("torch.Embedding: scale_grad_by_freq has no sparse gradient")
    # The lookup reports a bad id, so PyTorch's kernels must not meet one.
    named = ids[(ids >= 0) & (ids < len(table))].long()
    if max_norm is not None:
        torch.embedding_renorm_(table.detach(), named, max_norm, norm_type)
    if by_frequency and table.requires_grad and torch.is_grad_enabled():
        counts = torch.bincount(named, minlength=len(table)).clamp(min=1)[:, None]
        table = table.view_as(table)
        table.register_hook(lambda gradient: None if gradient is None else gradient / counts)
    return table


def _run(sparse: bool, operator: Any, *arguments: Any) -> Any:
    if sparse and torch.compiler.is_compiling():
        # A compiled graph cannot return a sparse gradient, so this one call stays outside it.
        return torch.compiler.disable(lambda: operator(*arguments))()
    return operator(*arguments)
