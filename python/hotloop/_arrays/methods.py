"""Lets torch.compile step through the functions that call the extension's methods.

The compiler does not know nanobind's methods, and would call them without their `self`. It does
know Python's own wrapper for a method that is written in C. The stable ABI has no way to make
one, so that is done here and not in the extension.
"""

import ctypes
from types import ModuleType


def wrap_methods(extension: ModuleType) -> None:
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)
    as_method = signature(("PyInstanceMethod_New", ctypes.pythonapi))
    for kind in (each for each in vars(extension).values() if isinstance(each, type)):
        for name, member in list(vars(kind).items()):
            if type(member).__name__ == "nb_method" and not name.startswith("_"):
                setattr(kind, name, as_method(member))
