"""The tables and the optimiser's states, each kind in one allocation."""

import itertools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hotloop import _core
from hotloop._arrays import Call, Shape

# Each array starts on a multiple of this many elements, so that its rows can be read as vectors.
_ALIGNMENT = 64


class Store:
    """Arrays that lie in order in one tensor. That makes a call's check for overlap quick."""

    def __init__(self, shapes: list[Shape], flat: Tensor) -> None:
        self.shapes, self.flat = shapes, flat
        starts = itertools.accumulate(map(_room, shapes), initial=0)
        self.arrays = [
            flat[start : start + math.prod(shape)].view(shape)
            for start, shape in zip(starts, shapes, strict=False)
        ]
        self._views: list[_core.Array] = []
        self._address = 0

    @classmethod
    def of_zeros(
        cls, shapes: list[Shape], dtype: torch.dtype, device: torch.device, pinned: bool
    ) -> "Store":
        count = sum(map(_room, shapes))
        if pinned or device.type != "cpu":
            place = "cpu" if pinned else device
            return cls(shapes, torch.zeros(count, dtype=dtype, device=place, pin_memory=pinned))
        # NumPy asks for huge pages, without which nearly every row misses the TLB.
        memory = torch.from_numpy(np.empty(count * dtype.itemsize + _ALIGNMENT, np.uint8)).zero_()
        return cls(
            shapes, memory.view(dtype)[-memory.data_ptr() % _ALIGNMENT // dtype.itemsize :][:count]
        )

    def views(self, call: Call) -> list[_core.Array]:
        """They are kept, since making hundreds would take longer than the step."""
        if self._address != self.flat.data_ptr() or not self._views:
            self._views = [call.read("a table", each, True) for each in self.arrays]
            self._address = self.flat.data_ptr()
        return self._views

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.shapes, self.flat)


def _room(shape: Shape) -> int:
    return -(-math.prod(shape) // _ALIGNMENT) * _ALIGNMENT
