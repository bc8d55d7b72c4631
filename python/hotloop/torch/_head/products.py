"""A linear layer, and its three matrix products by PyTorch: the logits and the two gradients.

cuBLAS's quick 16-bit kernels need a multiple of 8 classes, even if the logits' rows are padded to
one. With GPT-2's 50,257 it takes several times as long. So in a large product, the last few classes
are multiplied apart from the rest.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from hotloop.torch._common import Maybe

# From PyTorch 2.8 on, a GPU can add a product of 16-bit matrices to a float32 one.
_HAS_MIXED_PRODUCT = hasattr(torch.ops.aten.addmm, "dtype_out")
# Elsewhere the factors are copied to float32, in squares of this side.
_WIDENED_SIDE = 1024
# With fewer multiply-adds, one slow product is quicker than two calls.
_LEAST_SPLIT_WORK = 1 << 32

ROW_ALIGNMENT = 64
"""Rows of logits that are padded, as on a GPU, have a multiple of this many classes."""

ALL = slice(None)


class Layer(NamedTuple):
    hidden: Tensor  # [T, H]
    weight: Tensor  # [V, H]
    bias: Maybe

    def part(self, rows: slice, classes: range) -> "Layer":
        columns = slice(classes.start, classes.stop)
        bias = None if self.bias is None else self.bias[columns]
        return Layer(self.hidden[rows], self.weight[columns], bias)

    def has_long_sums(self) -> bool:
        """Whether the hidden states' gradient needs a float32 accumulator even for one product.

        cuBLAS splits a very long sum, and PyTorch lets it add the parts in the output's type. The
        accumulator is then small enough for the budget to let it off.
        """
        weight = self.weight
        is_long = weight.is_cuda and weight.shape[0] >= 64 * weight.shape[1]
        return is_long and weight.itemsize < 4 and _HAS_MIXED_PRODUCT


def runs(count: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, count)) for first in range(0, max(count, 1), step)]


def multiply(out: Maybe, left: Tensor, right: Tensor, *, add: bool = False) -> Tensor:
    """Writes or adds left @ right, whose type may be narrower than that of `out`."""
    if out is None:
        return left.mm(right)
    if out.dtype == left.dtype:
        return out.addmm_(left, right, beta=int(add))
    if _HAS_MIXED_PRODUCT and out.is_cuda:
        return torch.addmm(out, left, right, out.dtype, beta=int(add), out=out)
    if not add:
        out.zero_()
    rows, inner, columns = (runs(n, _WIDENED_SIDE) for n in (*left.shape, right.shape[1]))
    for k, j in itertools.product(inner, columns):
        factor = right[k, j].to(out.dtype)
        for i in rows:
            out[i, j].addmm_(left[i, k].to(out.dtype), factor)
    return out


def _split(logits: Tensor, factor: Tensor) -> int:
    """The first of the classes to multiply apart, or 0. `factor` is either matrix of the layer."""
    tokens, classes = logits.shape
    width = factor.shape[1]
    if classes % 8 == 0 or tokens * classes * width < _LEAST_SPLIT_WORK:
        return 0
    is_rest_quick = factor.itemsize == 2 and width % 8 == 0 and logits.stride(0) % 8 == 0
    return int(classes - classes % 8) if is_rest_quick else 0


def logits_of(layer: Layer, dtype: torch.dtype, out: Maybe = None) -> Tensor:
    hidden, weight, bias = layer
    if out is None:
        if dtype == hidden.dtype and not torch.is_autocast_enabled(hidden.device.type):
            return torch.nn.functional.linear(hidden, weight, bias)
        out = hidden.new_empty((hidden.shape[0], weight.shape[0]), dtype=dtype)
    if split := _split(out, hidden):
        logits_of(layer.part(ALL, range(split)), dtype, out[:, :split])
        logits_of(layer.part(ALL, range(split, len(weight))), dtype, out[:, split:])
        return out
    if bias is not None and dtype == bias.dtype:
        return torch.addmm(bias, hidden, weight.T, out=out)
    multiply(out, hidden, weight.T)
    return out if bias is None else out.add_(bias)


def hidden_gradient(out: Maybe, gradient: Tensor, weight: Tensor, *, add: bool = False) -> Tensor:
    """Writes or adds gradient @ weight, where `gradient` is that of the logits."""
    if split := _split(gradient, weight):
        # The last few classes go first, so that only their short sum is rounded twice.
        out = multiply(out, gradient[:, split:], weight[split:], add=add)
        return multiply(out, gradient[:, :split], weight[:split], add=True)
    return multiply(out, gradient, weight, add=add)


def weight_gradient(out: Maybe, gradient: Tensor, hidden: Tensor, *, add: bool = False) -> Tensor:
    """Writes or adds gradient.T @ hidden."""
    if split := _split(gradient, hidden):
        out = hidden.new_empty((gradient.shape[1], hidden.shape[1])) if out is None else out
        for classes in slice(split), slice(split, None):
            multiply(out[classes], gradient[:, classes].T, hidden, add=add)
        return out
    return multiply(out, gradient.T, hidden, add=add)


def as_gradient(logits: Tensor, dtype: torch.dtype) -> Tensor:
    """Where the kernels leave a tile's gradient: at each row's start, if its type is narrower."""
    return logits if logits.dtype == dtype else logits.view(dtype)[:, : logits.shape[1]]
