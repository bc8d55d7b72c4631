"""Lets torch.compile step through the functions that call the extension's methods.

The compiler does not know nanobind's methods, and would call them without their `self`. It does
know Python's own wrapper for a method that is written in C. The stable ABI has no way to make
one, so that is done here and not in the extension.
"""

import ctypes
from collections.abc import Callable
from types import ModuleType
from typing import Any


def wrap_methods(extension: ModuleType) -> None:
    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object)
    as_method = signature(("PyInstanceMethod_New", ctypes.pythonapi))
    for kind in (each for each in vars(extension).values() if isinstance(each, type)):
        for name, member in list(vars(kind).items()):
            if _is_nanobinds(member) and not name.startswith("_"):
                setattr(kind, name, as_method(member))
            elif isinstance(member, property) and _is_nanobinds(member.fget):
                setattr(kind, name, member.getter(_as_function(member.fget)))


def _as_function(getter: Any) -> Callable[[Any], Any]:
    """PyTorch 2.4 insists on that for a property."""
    return lambda own: getter(own)


def _is_nanobinds(method: object) -> bool:
    return type(method).__name__ == "nb_method"
