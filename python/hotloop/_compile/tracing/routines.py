"""Those of NumPy's routines whose own code would ask a symbol for its value, in terms of ufuncs."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from hotloop._compile.tracing.errors import refusal


def _filled(like: Any, value: Any, *_: Any, **__: Any) -> Any:
    return type(like)(like.recording, like.recording.apply("positive", value).node)


def _clip(x: Any, a_min: Any = None, a_max: Any = None, **ends: Any) -> Any:
    lower, upper = ends.get("min", a_min), ends.get("max", a_max)
    x = x if lower is None else np.maximum(x, lower)
    return x if upper is None else np.minimum(x, upper)


def _select(condlist: Sequence[Any], choicelist: Sequence[Any], default: Any = 0) -> Any:
    for condition, choice in zip(condlist[::-1], choicelist[::-1], strict=True):
        default = np.where(condition, choice, default)
    return default


def _piecewise(x: Any, condlist: Any, funclist: Sequence[Any], *args: Any, **options: Any) -> Any:
    conditions = list(condlist) if isinstance(condlist, list | tuple) else [condlist]
    pieces = [each(x, *args, **options) if callable(each) else each for each in funclist]
    default = pieces.pop() if len(pieces) > len(conditions) else 0
    return _select(conditions[::-1], pieces[::-1], default)


def _polyval(p: Iterable[Any], x: Any) -> Any:
    first, *rest = p
    for coefficient in rest:
        first = first * x + coefficient
    return first


def _nan_to_num(
    x: Any, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Any:
    most = float(np.finfo(x.recording.graph.dtype).max)
    ends = [most if posinf is None else posinf, -most if neginf is None else neginf]
    return _select([np.isnan(x), x == np.inf, x == -np.inf], [nan, *ends], x)


def _as_floats(x: Any, dtype: Any = float, **_: Any) -> Any:
    if np.dtype(dtype).kind not in "fc":
        raise refusal(
            f"It converts to {np.dtype(dtype)}; write np.floor or a comparison", about_points=True
        )
    return +x


def _extreme(ufunc: np.ufunc, x: Any, axis: Any = None, **options: Any) -> Any:
    return ufunc.reduce(x, axis=axis, **options)


def _same(x: Any, *_: Any, **__: Any) -> Any:
    return +x


ROUTINES: dict[str, Callable[..., Any]] = {
    "clip": _clip,
    "select": _select,
    "piecewise": _piecewise,
    "polyval": _polyval,
    "nan_to_num": _nan_to_num,
    "full_like": lambda like, fill_value, **_: _filled(like, fill_value),
    "ones_like": lambda like, *_, **__: _filled(like, 1),
    **dict.fromkeys(("zeros_like", "empty_like"), lambda like, *_, **__: _filled(like, 0)),
    **dict.fromkeys(("max", "amax"), partial(_extreme, np.maximum)),
    **dict.fromkeys(("min", "amin"), partial(_extreme, np.minimum)),
    "astype": _as_floats,
    "copy": _same,
}
