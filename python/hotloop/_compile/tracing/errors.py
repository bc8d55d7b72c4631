"""Telling the user which line could not be traced, and what to write there."""

import linecache
import sys
import traceback
from collections.abc import Callable
from typing import Any

_LIBRARIES = ("hotloop._compile", "hotloop.jax", "numpy", "scipy", "torch", "jax", "cupy")
_REMEDIES = {
    "scipy.stats.": "scipy.stats cannot be compiled; write the formula, with scipy.special",
    ".poly1d.": "np.poly1d cannot be compiled; write np.polyval(coefficients, x)",
    ".vectorize.": "np.vectorize cannot be compiled; pass the function itself, using np.where",
}

# Given sys.modules by name, torch.compile would walk through it, and fail if it changed meanwhile.
_loaded_module = sys.modules.get


class TraceError(TypeError):
    """A Python function does something that cannot be compiled. The message names the line."""

    about_points = False  # It might be traced if its predictors were plain arrays.


def refusal(reason: str, *, about_points: bool = False) -> TraceError:
    error = TraceError(reason)
    error.about_points = about_points
    return error


def run(operation: str, function: Callable[..., Any], *arguments: Any) -> Any:
    """Calls the function. An error that its symbols may have caused becomes a TraceError."""
    try:
        return _uncompiled(function)(*arguments)
    except (TypeError, ValueError, AttributeError, IndexError) as error:
        places = [
            (frame.f_code.co_filename, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if not _is_library(frame.f_globals.get("__name__", ""))
        ]
        # NumPy may have raised an error of its own on top of ours.
        found: BaseException | None = error
        while found is not None and not isinstance(found, TraceError):
            found = found.__cause__ or found.__context__
        if found is None and not places:
            raise TypeError(f"{operation}: cannot call the function: {error}") from None
        reason = found or (
            f"{type(error).__name__}: {error}. Its numbers are symbols here, which take arithmetic "
            "and the functions of NumPy and scipy.special"
        )
        if (remedy := _remedy(error)) is not None:
            reason = remedy
        where = ""
        if places:
            file, line = places[-1]
            where = f' at "{file}", line {line}:\n    {linecache.getline(file, line).strip()}'
        raise refusal(
            f"{operation}: cannot trace the function{where.rstrip() or ':'}\n{reason}.",
            about_points=found is None or found.about_points,
        ) from (error if found is None else None)


def _remedy(error: BaseException) -> str | None:
    """For a library's routine that cannot be traced, advice about its insides would mislead."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
        for part, remedy in _REMEDIES.items():
            if part in name:
                return remedy
    return None


def _is_library(module: str) -> bool:
    return any(module == name or module.startswith(f"{name}.") for name in _LIBRARIES)


def _uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under torch.compile, NumPy's calls would be rewritten, and no longer reach the symbols."""
    compiler = _loaded_module("torch._dynamo")
    return function if compiler is None else compiler.disable(lambda *given: function(*given))
