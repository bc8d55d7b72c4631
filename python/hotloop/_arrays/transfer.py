"""Moving arrays between the host and a GPU."""

from typing import Any

from numpy.typing import NDArray

from hotloop import _core
from hotloop._arrays.call import Call
from hotloop._arrays.device_array import DeviceArray
from hotloop._arrays.frameworks import NUMPY, OWN, Array, Framework


def to_device(array: Array, device: str = "cuda") -> Array:
    """Copies an array to "cuda:N", or to the current GPU for "cuda", as a DeviceArray.

    To "cpu", it gives a NumPy array.
    """
    gpu = Call("to_device").gpu_index(device)
    if gpu < 0:
        return to_host(array)
    # By way of the host, so that the source's stream and ours need no ordering.
    on_host = array if Call("to_device", "array", array).gpu < 0 else to_host(array)
    return _copy("to_device", on_host, OWN, gpu)


def to_host(array: Array) -> NDArray[Any]:
    """Copies an array into a new NumPy array, waiting for the work that makes it."""
    copied: NDArray[Any] = _copy("to_host", array, NUMPY, -1)
    return copied


def _copy(operation: str, array: Array, framework: Framework, gpu: int) -> Array:
    call = Call(operation, "array", array)
    source = call.first
    target = framework.empty(gpu, source.shape, source.dtype)
    _core.copy(source, framework.read(target), call)
    return target


def is_zero(array: Array) -> Array:
    """array == 0, also for a DeviceArray, which has no arithmetic of its own."""
    if isinstance(array, DeviceArray):
        return to_device(to_host(array) == 0, array.device)
    return array == 0
