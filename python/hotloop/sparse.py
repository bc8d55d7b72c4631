"""A direct solver for many sparse systems that share one square pattern."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Self

from hotloop import _core
from hotloop._call import Call, Options
from hotloop._frameworks import NUMPY, Array
from hotloop._transfer import is_zero, to_host

__all__ = ["Plan", "Result", "Stats", "Status", "analyze"]


class Status(IntEnum):
    solved = 0
    """The backward error is within the tolerance. This bounds the residual, not the error in x."""
    inaccurate = 1
    """Refinement did not get there. x is the best that was seen."""
    singular = 2
    """A pivot was zero, or x overflowed: A is singular, or needs other pivots. x is NaN."""
    not_finite = 3
    """The values or the right-hand side hold NaN or infinity. x is NaN."""


@dataclass(frozen=True, eq=False)
class Result:
    """One of each for every system; with several right-hand sides, the worst status and error."""

    x: Array
    status: Array  # int32, holding Status values.
    backward_error: Array

    @property
    def ok(self) -> Array:
        return is_zero(self.status)


@dataclass(frozen=True)
class Stats:
    n: int
    nnz: int
    fill: int  # Entries of L and U together.
    operations: int  # Multiply-adds to factor one system.
    levels: int  # Rounds of pivots that must follow one another.
    bytes_per_system: int


class Plan:
    """What `analyze` returns. It serves any batch size and device, and threads may share it."""

    def __init__(self, plan: _core.Plan) -> None:
        self._plan = plan
        self.stats = Stats(*plan.stats())

    def to(self, device: str) -> Self:
        """Uploads the plan now. Needed only if its first solve on that GPU is being captured."""
        gpu = Options("sparse.Plan.to").gpu_index(device)
        if gpu >= 0:
            self._plan.upload(gpu)
        return self

    def solve(
        self,
        values: Array,
        rhs: Array,
        *,
        tolerance: float = 1e-12,
        max_refinements: int = 5,
        out: Array | None = None,
    ) -> Result:
        """Factors and solves, then checks every answer and refines those that miss `tolerance`.

        `values` is float64 [B, nnz] and `rhs` is float64 [B, n] or [B, k, n]. Either may have a
        batch of 1, which is broadcast. A failed system raises nothing: look at `result.ok`.
        """
        call = Call("sparse.Plan.solve", "values", values)
        sides = call.read("rhs", rhs)
        batch = sides.shape[:1] if call.first.shape[:1] == (1,) else call.first.shape[:1]
        if len(call.first.shape) != 2:
            batch = (0,)  # It is about to be refused; allocate nothing for it.
        x, x_view = call.output(out, batch + sides.shape[1:], "float64")
        status, status_view = call.empty(batch, "int32")
        error, error_view = call.empty(batch, "float64")
        self._plan.solve(
            call.first,
            sides,
            x_view,
            status_view,
            error_view,
            call.number("tolerance", tolerance),
            call.integer("max_refinements", max_refinements),
            call,
        )
        call.changed(out)
        return Result(x, status, error)


def analyze(indptr: Array, indices: Array, values: Array) -> Plan:
    """Chooses pivots and an order of elimination for a square CSR pattern.

    `values` is float64 [nnz], or a few samples [S, nnz]. Unsorted columns, stored zeros and
    repeats (which are summed) are fine. A malformed or structurally singular pattern raises
    ValueError, naming a row. This is host work: arrays on a GPU are copied back, which waits.
    """

    def on_host(name: str, array: Array) -> _core.Array:
        view = Call("sparse.analyze", name, array).first
        return view if view.gpu < 0 else NUMPY.read(to_host(array))

    return Plan(
        _core.analyze(
            on_host("indptr", indptr), on_host("indices", indices), on_host("values", values)
        )
    )
