"""Compiles C++ while the program runs, for the CPU or a GPU, and caches the result on disk."""

import ctypes
import os
import threading
from collections.abc import Callable, Hashable

from hotloop import _core
from hotloop._compile.cache import cached
from hotloop._compile.compiler import CompileError, Program
from hotloop._compile.host import HostCompiler
from hotloop._compile.nvrtc import Nvrtc, check_driver
from hotloop._compile.tracing import TraceError

__all__ = ["CompileError", "Program", "TraceError", "entry_point"]

# Loaded code stays for the life of the process, since a captured graph may hold it.
_entries: dict[Hashable, int] = {}
# Threads that want one program compile it once. In a forked child, nobody would release these.
_compiling: dict[Hashable, threading.Lock] = {}
os.register_at_fork(after_in_child=_compiling.clear)


def entry_point(name: Hashable, gpu: int, write: Callable[[], Program]) -> int:
    """The address of a program's entry on a GPU, or for -1 on the CPU.

    `name` must tell the program from every other, since `write` is called only on its first use.
    """
    key = name, gpu
    if key not in _entries:
        with _compiling.setdefault(key, threading.Lock()):
            if key not in _entries:
                _entries[key] = _load(write(), gpu)
    return _entries[key]


def _load(program: Program, gpu: int) -> int:
    if gpu < 0:
        with cached(HostCompiler(), program) as path:
            return ctypes.cast(ctypes.CDLL(str(path))[program.entry], ctypes.c_void_p).value or 0
    compiler = Nvrtc(_core.compute_capability(gpu))
    check_driver(compiler)
    with cached(compiler, program) as path:
        return _core.load_kernel(gpu, path.read_bytes(), program.entry)
