"""How the arrays of any framework, and the arguments beside them, reach the library."""

from hotloop import _core
from hotloop._arrays.call import REALS, Call, Described, Output, fields_of, real_of, upload
from hotloop._arrays.device_array import DeviceArray
from hotloop._arrays.frameworks import NUMPY, Array, Shape
from hotloop._arrays.methods import wrap_methods
from hotloop._arrays.placeholder import placeholder
from hotloop._arrays.recognition import framework_of
from hotloop._arrays.transfer import is_zero, to_device, to_host

wrap_methods(_core)

__all__ = [
    "NUMPY",
    "REALS",
    "Array",
    "Call",
    "Described",
    "DeviceArray",
    "Output",
    "Shape",
    "fields_of",
    "framework_of",
    "is_zero",
    "placeholder",
    "real_of",
    "to_device",
    "to_host",
    "upload",
]
