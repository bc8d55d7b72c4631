"""The memory of the tables, or of the optimiser's states."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotloop import _core
from hotloop._arrays import Call, Shape

_CACHE_LINE, _HUGE_PAGE = 64, 2 << 20


def zeros(shape: Shape, dtype: torch.dtype, device: torch.device, pinned: bool) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if pinned or device.type != "cpu" or size < _HUGE_PAGE:
        return torch.zeros(
            shape, dtype=dtype, device="cpu" if pinned else device, pin_memory=pinned
        )
    # NumPy asks for huge pages, without which nearly every row misses the TLB.
    memory = np.empty(size + _CACHE_LINE, np.uint8)
    aligned = memory[-memory.ctypes.data % _CACHE_LINE :][:size]
    return torch.from_numpy(aligned).view(dtype).view(shape).detach().zero_()


class Store:
    """Tensors that a user may write to, or point at other memory, and the library's views."""

    def __init__(self, arrays: list[Tensor]) -> None:
        self._arrays = tuple(arrays)
        self.has_changed = False  # By an update, since the last lookup.
        self._views: list[_core.Array] = []
        self._addresses: list[int] = []

    @property
    def arrays(self) -> tuple[Tensor, ...]:
        for each in self._arrays:
            if each.requires_grad:  # A parameter has been copied into it.
                each.detach_()
        return self._arrays

    def views(self, call: Call) -> list[_core.Array]:
        """They are kept, since making hundreds would take longer than the step."""
        if (addresses := list(map(Tensor.data_ptr, self._arrays))) != self._addresses:
            self._views = [call.read("a table", each, True) for each in self.arrays]
            self._addresses = addresses
        return self._views

    def mark_changed(self, call: Call) -> None:
        self.has_changed = True
        for each in self._arrays:
            call.changed(each)

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (list(self.arrays),)
