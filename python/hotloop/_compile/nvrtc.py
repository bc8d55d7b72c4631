"""NVIDIA's run-time compiler. Its bindings are imported on first use, and find it by pathfinder."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from hotloop._compile.compiler import CompileError, Program, refusal, starting

# NVRTC has no standard library. A program's own headers supply what it needs from these.
_STANDARD_HEADERS = dict.fromkeys(("cmath", "math.h", "algorithm", "cstdint"), "")


class Nvrtc:
    """Makes machine code for one compute capability, which needs neither a GPU nor a driver.

    For a GPU that it does not know, it makes PTX for an earlier one, which the driver finishes.
    """

    def __init__(self, capability: int) -> None:
        with starting, _naming_the_toolkit():
            from cuda.bindings import nvrtc
            from cuda.pathfinder import DynamicLibNotFoundError

            try:
                self.major, minor = _checked(nvrtc.nvrtcVersion())
            except DynamicLibNotFoundError as error:
                raise CompileError(
                    "a GPU needs NVRTC, which was not found; set CUDA_HOME to a CUDA toolkit, or "
                    "install hotloop[cuda12] or hotloop[cuda13], whichever the driver supports"
                ) from error
        (known,) = _checked(nvrtc.nvrtcGetSupportedArchs())
        nearest = max(each for each in known if each <= capability)
        self._makes_ptx = nearest != capability
        target = f"compute_{nearest}" if self._makes_ptx else f"sm_{capability}"
        self._options = ["--std=c++20", "--device-as-default-execution-space"]
        self._options += [f"--gpu-architecture={target}", "--diag-error=940"]  # No return.
        self.identity = [f"NVRTC {self.major}.{minor}", *self._options]

    def compile(self, program: Program) -> bytes:
        from cuda.bindings import nvrtc

        headers = program.headers | _STANDARD_HEADERS
        texts, names, options = (
            [item.encode() for item in each] for each in (headers.values(), headers, self._options)
        )
        (handle,) = _checked(
            nvrtc.nvrtcCreateProgram(program.text.encode(), b"main.cu", len(names), texts, names)
        )

        def fetch(measure: Any, fill: Any) -> bytearray:
            content = bytearray(*_checked(measure(handle)))
            _checked(fill(handle, content))
            return content

        try:
            (status,) = nvrtc.nvrtcCompileProgram(handle, len(options), options)
            if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
                log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
                raise refusal(program, log.rstrip(b"\0").decode(errors="replace"))
            if self._makes_ptx:
                return bytes(fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX))
            return bytes(fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN))
        finally:
            nvrtc.nvrtcDestroyProgram(handle)


def check_driver(compiler: Nvrtc) -> None:
    """Pathfinder prefers the newest NVRTC, but a driver loads no code from a later major CUDA."""
    from cuda.bindings import driver

    major = _checked(driver.cuDriverGetVersion())[0] // 1000
    if compiler.major > major:
        raise CompileError(
            f"NVRTC {compiler.major} was found, but the NVIDIA driver supports only CUDA {major}; "
            f"update the driver, or replace that NVRTC with version {major}"
        )


@contextlib.contextmanager
def _naming_the_toolkit() -> Iterator[None]:
    """Pathfinder looks last in $CUDA_HOME, which a user with nvcc on the PATH need not have set."""
    with contextlib.ExitStack() as stack:
        if not {"CUDA_HOME", "CUDA_PATH"} & os.environ.keys():
            nvcc = Path(shutil.which("nvcc") or "/usr/local/cuda/bin/nvcc")
            os.environ["CUDA_HOME"] = str(nvcc.resolve().parents[1])
            stack.callback(os.environ.pop, "CUDA_HOME")
        yield


def _checked(returned: tuple[Any, ...]) -> list[Any]:
    """The bindings return a status, and then the results."""
    status, *results = returned
    if int(status) != 0:
        raise CompileError(f"CUDA failed with {status.name}")
    return results
