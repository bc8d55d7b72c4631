"""Goes from DTensors to the parts that a rank works on, and back.

Each axis of a device mesh has one role in a call. It splits the tokens, or the classes or rows of
a table, or nothing. A tensor that is laid out in any other way is redistributed first.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hotloop.torch._common import LACKS_TRANSFORMS


def is_spread(value: object) -> bool:
    """Whether it is a DTensor. Importing that class takes a second."""
    if LACKS_TRANSFORMS and torch.compiler.is_compiling():
        return False
    return type(value).__name__ == "DTensor"


class Mesh:
    """A plain tensor counts as one that every rank has whole."""

    def __init__(self, operation: str, *arguments: object) -> None:
        if LACKS_TRANSFORMS:
            raise NotImplementedError(f"{operation}: DTensors need PyTorch 2.5 or later")
        from torch.distributed import tensor

        self._api: Any = tensor
        self._mesh, *others = (each.device_mesh for each in arguments if is_spread(each))  # type: ignore[attr-defined]
        if any(other != self._mesh for other in others):
            raise ValueError(f"{operation}: the DTensors must be on one device mesh")

    def splits(self, tensor: Any, axes: range) -> dict[int, int]:
        """For each mesh axis that splits one of these axes of a tensor, that axis."""
        placements = tensor.placements if is_spread(tensor) else ()
        return {
            place: each.dim % tensor.dim()
            for place, each in enumerate(placements)
            if type(each) is self._api.Shard and each.dim % tensor.dim() in axes
        }

    def last_split(self, tensor: Any, axis: int) -> dict[int, int]:
        """The same for one axis, which only one mesh axis is left to split."""
        return dict(list(self.splits(tensor, range(axis, axis + 1)).items())[-1:])

    def own_range(self, split: dict[int, int], length: int) -> tuple[int, Any]:
        """Where this rank's part of such an axis starts, and the group that shares it."""
        (place,) = split
        step = -(-length // self._mesh.size(place))
        return min(self._mesh.get_local_rank(place) * step, length), self._mesh.get_group(place)

    def local(self, tensor: Any, splits: dict[int, int], shared_by: Sequence[int] = ()) -> Any:
        """This rank's part. Its gradient is summed over the mesh axes that it is `shared_by`."""
        if not isinstance(tensor, Tensor):
            return tensor
        if not is_spread(tensor):
            tensor = self.spread(tensor, {})
        placements = self._placements(splits)
        of_gradient = [
            self._api.Partial() if i in shared_by else p for i, p in enumerate(placements)
        ]
        part = tensor.redistribute(placements=placements).to_local(grad_placements=of_gradient)
        return _waited(part)

    def spread(self, part: Any, splits: dict[int, int], shape: Sequence[int] | None = None) -> Any:
        """The DTensor of which this is the rank's part."""
        if part is None:
            return None
        whole = {}
        if shape is not None:
            whole = {
                "shape": torch.Size(shape),
                "stride": torch.empty(shape, device="meta").stride(),
            }
            part = part.contiguous()
        placements = self._placements(splits)
        return self._api.DTensor.from_local(part, self._mesh, placements, run_check=False, **whole)

    def respread(self, tensor: Any, splits: dict[int, int]) -> Any:
        return tensor.redistribute(placements=self._placements(splits))

    def summed(self, part: Tensor, places: Sequence[int]) -> Tensor:
        for place in places:
            part = _Sum.apply(part, self._mesh.get_group(place))
        return part

    def _placements(self, splits: dict[int, int]) -> list[Any]:
        places, api = range(self._mesh.ndim), self._api
        return [api.Shard(splits[i]) if i in splits else api.Replicate() for i in places]


def _waited(part: Tensor) -> Tensor:
    """A collective's result may be a stand-in, which has no memory of its own."""
    return _Wait.apply(part) if hasattr(part, "trigger_wait") else part


class _Wait(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(_: Any, part: Any) -> Any:
        return part.wait().detach()

    @staticmethod
    def backward(_: Any, upstream: Tensor) -> Tensor:
        return upstream


class _Sum(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """Every rank has the sum's whole gradient, so that needs no communication."""

    @staticmethod
    def forward(_: Any, part: Tensor, group: Any) -> Tensor:
        total = part.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(_: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None
