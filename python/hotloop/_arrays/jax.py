"""JAX's arrays, which may not be written, and whose stream cannot be borrowed.

A result is memory of ours that JAX adopts before the work fills it. JAX cannot have read it by
then. On a GPU the call waits for its work, which also keeps the inputs alive long enough.
"""

import sys

from hotloop import _core
from hotloop._arrays.device_array import DeviceArray
from hotloop._arrays.frameworks import Array, Framework, Shape

_LEGACY_STREAM = 1  # In DLPack's numbering.


class Jax(Framework):
    name = "JAX"
    immutable = True

    def __init__(self) -> None:
        self._jax = sys.modules["jax"]

    def read(self, array: Array) -> _core.Array:
        if isinstance(array, self._jax.core.Tracer):
            raise TypeError(
                "it is being traced; call hotloop outside jit, vmap and grad, or use hotloop.jax"
            )
        try:
            on_gpu = array.device.platform == "gpu"
            capsule = array.__dlpack__(stream=_LEGACY_STREAM if on_gpu else None)
        except (AttributeError, BufferError, RuntimeError) as error:
            raise TypeError(f"it is not a plain array on one device ({error})") from None
        return _core.import_array(capsule, "")

    def write(self, array: Array) -> _core.Array:
        raise ValueError("it is written, but JAX's arrays are read-only")

    def empty(self, gpu: int, shape: Shape, dtype: str) -> Array:
        memory = _core.allocate(gpu, shape, dtype)
        # Otherwise JAX would hand back a 32-bit copy of 64-bit memory that is still to be filled.
        with self._jax.enable_x64(True):
            source = DeviceArray(memory) if gpu >= 0 else memory.export()
            return self._jax.dlpack.from_dlpack(source, copy=False)
