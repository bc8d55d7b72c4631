"""The options that Solver and minimize share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, TypedDict

import numpy as np

from hotloop import _core
from hotloop._arrays import Array, Call, upload
from hotloop._arrays.bounds import on_host, read_bounds


class Options(TypedDict, total=False):
    """Lists and numbers are converted to x0's type and device; bounds are rounded inward."""

    history: int
    """Pairs kept, from 1 to 128. By default 10."""
    gtol: float
    """Converged when the projected gradient's infinity norm is within this. By default 1e-5."""
    ftol: float | None
    """Converged when five searches together lower f by no more than this times its size. By
    default four machine epsilons; 0 turns it off."""
    xtol: float
    """Converged when a step moves no variable by more than this. By default 0, which is off."""
    max_iter: int
    """By default 1,000."""
    bounds: tuple[Array | None, Array | None] | None
    """(lower, upper). Each broadcasts to x0, and the objective is only evaluated between them."""
    scale: Array | None
    """The typical size of each variable. The tolerances must then hold in these units too."""
    sizes: Array | None
    """[B] integers: how many variables each problem uses. The rest keep x0's values."""
    line_search: Literal["wolfe", "parallel", "none"]
    step_lengths: Sequence[float] | None
    """With "parallel": up to 16 multiples of the step. By default 0.03, 0.1, 0.3, 1 and 3."""
    step: float | None
    """With "none": the multiple of the step to take. By default 1."""
    max_step: float | None
    """With "none": the most that a step may move any variable, in units of its scale."""
    verify: bool
    """Whether an answer must also pass a test that does not depend on units. By default True."""


@dataclass(frozen=True)
class Request:
    """A start and its options, as the library takes them."""

    x0: _core.Array  # With a batch axis.
    options: _core.SolverOptions
    # These change what a compiled objective's solver contains.
    bounded: bool
    scaled: bool
    ragged: bool
    verified: bool
    line_search: str


def read_request(call: Call, given: Options) -> Request:
    call.keywords(given, Options.__annotations__)
    single = len(call.first.shape) == 1
    lower, upper = read_bounds(call, given.get("bounds"), call.first.dtype)
    scale, sizes = _read_scale(call, given.get("scale")), _read_sizes(call, given.get("sizes"))
    if single and sizes and not sizes.shape:
        sizes = sizes.batched()
    named = {**given, "lower": lower, "upper": upper, "scale": scale, "sizes": sizes}
    named["step_lengths"] = _read_lengths(call, given.get("step_lengths"))
    named.pop("bounds", None)
    x0 = call.first.batched() if single else call.first
    options, search = _core.SolverOptions(named, call), given.get("line_search", "wolfe")
    flags = bool(lower or upper), bool(scale), bool(sizes), bool(given.get("verify", True))
    return Request(x0, options, *flags, search)


def _read_lengths(call: Call, lengths: object) -> list[float]:
    if lengths is None:
        return []
    if not isinstance(lengths, Iterable):
        raise TypeError(
            f"{call.operation}: step_lengths must be a sequence, got {type(lengths).__name__}"
        )
    numbers = [call.number("each of step_lengths", each) for each in lengths]
    if not numbers:
        raise ValueError(f"{call.operation}: step_lengths must not be empty")
    return numbers


def _read_scale(call: Call, scale: Array | None) -> _core.Array | None:
    if scale is None:
        return None
    values = on_host(call, "scale", scale, call.first.dtype)
    if values is None:
        return call.read_as("scale", scale, call.first.dtype)
    with np.errstate(over="ignore"):
        return upload(call, values.astype(call.first.dtype))


def _read_sizes(call: Call, sizes: Array | None) -> _core.Array | None:
    if isinstance(sizes, int | np.generic):
        return upload(call, np.asarray(sizes, "int64" if isinstance(sizes, np.integer) else None))
    return call.read_option("sizes", sizes, "index")
