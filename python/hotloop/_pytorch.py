"""PyTorch's tensors.

Several of its public calls cost more than a small operation of ours does. Each has a quicker form,
which its own compiler uses, and which is taken here if this version has it.
"""

import sys
from typing import Any

from hotloop import _core
from hotloop._frameworks import Array, Framework, Shape


class Torch(Framework):
    name = "PyTorch"

    def __init__(self, kind: type) -> None:
        self._torch = torch = sys.modules["torch"]
        self._dtypes = vars(torch)
        exchange = _core.Exchange.of(kind)
        self._view = exchange.read if exchange else self._view_by_capsule
        self._raw_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)
        self._current_gpu = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
        allocators = getattr(getattr(torch._C, "_dynamo", None), "guards", None)
        self._empty_on_cpu = getattr(allocators, "_empty_strided_cpu", None)
        self._empty_on_current_gpu = getattr(allocators, "_empty_strided_cuda", None)

    def read(self, array: Array) -> _core.Array:
        if array.is_neg() or array.is_conj():
            array = array.resolve_neg().resolve_conj()
        try:
            return self._view(array)
        except (RuntimeError, BufferError) as error:
            raise TypeError(f"it is not a plain strided tensor ({error})") from None

    def write(self, array: Array) -> _core.Array:
        if array.is_neg() or array.is_conj():
            raise ValueError("it is written, but is a lazily negated or conjugated view")
        return self.read(array)

    def empty(self, gpu: int, shape: Shape, dtype: str) -> Array:
        quick: Any = self._empty_on_cpu
        if gpu >= 0:
            quick = self._empty_on_current_gpu if gpu == self._current_gpu() else None
        if quick is not None:
            return quick(shape, _core.dense_strides(shape), self._dtypes[dtype])
        return self._torch.empty(shape, dtype=self._dtypes[dtype], device="cpu" if gpu < 0 else gpu)

    def output(self, gpu: int, shape: Shape, dtype: str) -> tuple[Array, _core.Array]:
        array = self.empty(gpu, shape, dtype)
        return array, self._view(array)

    def stream(self, gpu: int) -> int:
        if self._raw_stream is not None:
            return int(self._raw_stream(gpu))
        return int(self._torch.cuda.current_stream(gpu).cuda_stream)

    def dense(self, array: Array) -> Array:
        return array.contiguous()

    def mark_changed(self, array: Array) -> None:
        # So that autograd refuses to use a tensor that it saved before the change.
        self._torch.autograd.graph.increment_version(array)

    def _view_by_capsule(self, array: Array) -> _core.Array:
        return _core.import_array(self._torch.utils.dlpack.to_dlpack(array), "")
