"""Analysis, and the plan that it gives."""

import functools
import itertools
import weakref
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, TypeAlias, TypedDict, Unpack

import numpy as np
from numpy.typing import NDArray

from hotloop import _core
from hotloop._arrays import NUMPY, Array, Call, to_host
from hotloop.sparse._factors import Factors
from hotloop.sparse._results import Result, SolveOptions, run_solve

Kind: TypeAlias = Literal["general", "definite", "symmetric", "hermitian"]
Triangle: TypeAlias = Literal["lower", "upper"] | None

_PICKLE_FORMAT = 1

# Factors are kept for a backward pass if they took this many multiply-adds an entry. With fewer,
# making them again is as quick as storing them and reading them back.
_LEAST_INTENSITY = 2
# A batch whose factors pass this takes turns in a workspace of that size instead.
_MOST_KEPT_BYTES = 4 << 30


@dataclass(frozen=True)
class Stats:
    n: int
    nnz: int
    fill: int  # Entries of L and U together.
    operations: int  # Multiply-adds to factor one system.
    levels: int  # The height of the elimination tree.
    bytes_per_system: int  # Of its factors, in float64.
    engine: str = "lockstep"  # Or "frontal".


class Given(TypedDict):
    """The arguments of `analyze`, on the host."""

    indptr: NDArray[Any]
    indices: NDArray[Any]
    values: NDArray[Any]
    kind: Kind
    triangle: Triangle
    permutation: NDArray[Any] | None


def core_plan(given: Given, once_on: int | None = None) -> _core.Plan:
    """`once_on` is the GPU, or -1 for the CPU, where the plan is to solve with one matrix once."""
    call = Call("sparse.analyze")
    call.choice("triangle", given["triangle"], (None, "lower", "upper"))
    order = given["permutation"]
    options = {
        "kind": given["kind"],
        "triangle": given["triangle"] or "both",
        "permutation": None if order is None else NUMPY.read(order),
        "once_on": once_on,
    }
    indptr, indices = NUMPY.read(given["indptr"]), NUMPY.read(given["indices"])
    return _core.analyze(indptr, indices, NUMPY.read(given["values"]), options, call)


def kept_bytes(plan: _core.Plan, values: _core.Array, gpu: int) -> int:
    """The size on a device of the factors of such values, or 0 if they are not worth keeping."""
    stats = Stats(*plan.stats(-1))
    if stats.operations < _LEAST_INTENSITY * stats.fill:
        return 0
    size = plan.factors_bytes(values, gpu)
    return 0 if size > _MOST_KEPT_BYTES and values.shape[0] > 1 else size


class Plan:
    """What `analyze` returns. It serves any batch size, type and device; threads may share it.

    A pickle holds what `analyze` was given, and loading it analyses again.
    """

    __module__ = "hotloop.sparse"  # The name that pickles hold.

    # A compiled PyTorch graph can hold a number but not an object.
    _by_number: ClassVar["weakref.WeakValueDictionary[int, Plan]"] = weakref.WeakValueDictionary()
    _numbers = itertools.count()

    def __init__(self, given: Given) -> None:
        self._plan = core_plan(given)
        self._given = given
        self.stats = Stats(*self._plan.stats(-1))
        self._number = next(self._numbers)
        self._by_number[self._number] = self

    def __getstate__(self) -> dict[str, Any]:
        return {"format": _PICKLE_FORMAT, "given": self._given}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] != _PICKLE_FORMAT:
            raise ValueError(
                f"sparse.Plan: this pickle has format {state['format']}, and this release of "
                f"hotloop reads format {_PICKLE_FORMAT}; upgrade hotloop"
            )
        Plan.__init__(self, state["given"])

    def stats_on(self, device: str) -> Stats:
        """`stats` are those on the CPU. A GPU has an analysis of its own, which this may start."""
        return Stats(*self._plan.stats(Call("sparse.Plan.stats_on").gpu_index(device)))

    def to(self, device: str) -> Self:
        """Readies the plan for a GPU now, as its first use there otherwise would."""
        gpu = Call("sparse.Plan.to").gpu_index(device)
        if gpu >= 0:
            self._plan.upload(gpu)
        return self

    def solve(self, values: Array, rhs: Array, **options: Unpack[SolveOptions]) -> Result:
        """Factors and solves, checks every answer, and refines those that miss."""
        call = Call("sparse.Plan.solve", "values", values)
        # Values of the wrong rank are about to be refused; nothing is allocated for them.
        batch = call.first.shape[:1] if len(call.first.shape) == 2 else (0,)
        work = functools.partial(self._plan.solve, call.first)
        return run_solve(call, work, batch, call.read("rhs", rhs), options)

    def factor(self, values: Array) -> Factors:
        """Factors, for right-hand sides to come. A failure shows in the statuses of a solve."""
        call = Call("sparse.Plan.factor", "values", values)
        return Factors(self._plan.factor(call.first, call), call)


def analyze(
    indptr: Array,
    indices: Array,
    values: Array,
    *,
    kind: Kind = "general",
    triangle: Triangle = None,
    permutation: Array | None = None,
) -> Plan:
    """Chooses pivots and an order of elimination for a square CSR pattern.

    `values` is [nnz], or a few samples [S, nnz]. Unsorted columns, stored zeros and repeats (which
    are summed) are fine. A malformed or structurally singular pattern raises ValueError, naming a
    row. This is host work: arrays on a GPU are copied back, which waits.

    `kind` says what holds of every matrix: "definite" for a Hermitian positive definite one,
    "symmetric", or "hermitian". With one of those, `triangle` may say that only the "lower" or the
    "upper" half is stored. `permutation` lists the columns in the order to eliminate them, in place
    of the order that would be chosen.
    """

    def on_host(name: str, array: Array) -> NDArray[Any]:
        Call("sparse.analyze", name, array)  # Refuses what is not an array, by name.
        return to_host(array)

    def integers(name: str, array: Array) -> NDArray[Any]:
        found = on_host(name, array)
        other = found.dtype.kind in "iu" and found.dtype not in (np.int32, np.int64)
        return found.astype(np.int64) if other else found

    return Plan(
        {
            "indptr": integers("indptr", indptr),
            "indices": integers("indices", indices),
            "values": on_host("values", values),
            "kind": kind,
            "triangle": triangle,
            "permutation": None if permutation is None else integers("permutation", permutation),
        }
    )
