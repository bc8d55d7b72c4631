"""Contingency studies, which keep only what is out of limits."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hotloop import _core
from hotloop._arrays import Call
from hotloop.grid._case import Case, Source, for_core, load
from hotloop.grid._columns import BR_STATUS
from hotloop.grid._scenarios import Outages, chosen_gpu, listed

Rating: TypeAlias = Literal["A", "B", "C"]

_KINDS = "overload", "undervoltage", "overvoltage"
_MEASURES = [("value", "f8"), ("limit", "f8"), ("before", "f8")]
# As grid::Violation is laid out, and as users get it.
_PACKED = np.dtype([("contingency", "i8"), ("kind", "i4"), ("element", "i4"), *_MEASURES])
_RECORD = np.dtype([("contingency", "i8"), ("kind", "U12"), ("element", "i8"), *_MEASURES])


@dataclass(frozen=True, eq=False)
class Study:
    # For each contingency:
    outages: list[list[int]] = field(repr=False)
    generator_outages: list[list[int]] = field(repr=False)
    status: NDArray[
        np.int32
    ]  # Status values. One that diverged has no violations, yet is not safe.
    lost_load: NDArray[np.float64]  # The dead buses' real demand, in MW.
    dead_buses: NDArray[np.int32]

    violations: np.recarray[Any, Any]
    """Records of contingency, kind, element, value, limit and before, with the worst first."""

    # Over the case itself and every contingency that converged:
    highest_flow: NDArray[np.float64]  # For each branch, in MVA.
    lowest_voltage: NDArray[np.float64]  # For each bus. NaN for one that is never live.
    highest_voltage: NDArray[np.float64]

    @property
    def ok(self) -> NDArray[np.bool_]:
        """Whether each contingency converged, which says nothing of its violations."""
        converged: NDArray[np.bool_] = self.status == 0
        return converged


def contingencies(
    case: Source,
    outages: Outages | None = None,
    *,
    generator_outages: Outages | None = None,
    reactive_limits: bool = False,
    rating: Rating = "A",
    device: str | None = None,
    progress: Callable[[int], object] | None = None,
) -> Study:
    """Solves the power flow after each contingency, and lists overloads and bad voltages.

    `outages` has a list of branch rows for each contingency, and `generator_outages` one of
    generator rows. With neither, each branch in service is taken out by itself. `rating` chooses
    the column of MVA limits, and `device` is by default a GPU if there is one. `progress` is called
    now and then with the number that are done. If the case itself diverges, this raises ValueError.
    """
    call, case = Call("grid.contingencies"), load(case)
    lines, units = paired(call.operation, case, outages, generator_outages)
    options = {"reactive_limits": reactive_limits, "rating": rating, "progress": progress}
    gpu = chosen_gpu(call.operation, device)
    scenarios = _core.Scenarios(None, None, lines, None if generator_outages is None else units)
    found = _core.contingencies(*for_core(case), scenarios, {**options, "gpu": gpu}, call)
    packed = np.frombuffer(found.pop("violations"), _PACKED)
    kinds = np.array(_KINDS)[packed["kind"]]
    columns = [kinds if name == "kind" else packed[name] for name in _PACKED.fields or ()]
    arrays: dict[str, Any] = {
        name: np.frombuffer(content, "i4" if name in ("status", "dead_buses") else "f8").copy()
        for name, content in found.items()
    }
    return Study(lines, units, violations=np.rec.fromarrays(columns, _RECORD), **arrays)


def paired(
    operation: str, case: Case, outages: Outages | None, generator_outages: Outages | None
) -> tuple[list[list[int]], list[list[int]]]:
    """Each contingency's branches, and its generators."""
    lines, units = listed(operation, case, outages, generator_outages)
    if lines is None and units is None:
        lines = np.argwhere(case.branch[:, BR_STATUS]).tolist()
    count = _core.Scenarios(None, None, lines, units).count()

    def spread(lists: list[list[int]] | None) -> list[list[int]]:
        if lists is not None and len(lists) == count:
            return lists
        return [list(lists[0]) if lists else [] for _ in range(count)]

    return spread(lines), spread(units)
