"""Power flows, with every bus's voltage."""

import enum
import functools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from hotloop import _core
from hotloop._arrays import NUMPY, Array, Call, framework_of, is_zero, to_device, to_host, upload
from hotloop.grid._case import Case, Source, for_core, load
from hotloop.grid._scenarios import Outages, chosen_gpu, listed

_OPERATION = "grid.power_flow"


class Status(enum.IntEnum):
    converged = 0
    diverged = 1


@dataclass(frozen=True, eq=False)
class Flow:
    voltage: Array  # [B, buses], complex, per unit. 0 at a dead bus, and NaN where it diverged.
    status: Array  # [B], holding Status values.
    iterations: Array  # [B]: Newton's steps.
    lost_load: Array  # [B]: the dead buses' real demand, in MW.
    _case: Case = field(repr=False)
    _outages: list[list[int]] | None = field(repr=False)

    @property
    def ok(self) -> Array:
        return is_zero(self.status)

    @functools.cached_property
    def branch_power(self) -> Array:
        """[B, branches, 2]: the complex MVA that enters each branch at its from and to ends."""
        call = Call("grid.Flow.branch_power", "voltage", self.voltage)
        power, view = call.empty((call.first.shape[0], len(self._case.branch), 2), "complex128")
        scenarios = _core.Scenarios(None, None, self._outages, None)
        _core.branch_power(*for_core(self._case), scenarios, call.first, view, call)
        return power


def power_flow(
    case: Source,
    *,
    demand: Array | None = None,
    generation: Array | None = None,
    outages: Outages | None = None,
    generator_outages: Outages | None = None,
    reactive_limits: bool = False,
    tolerance: float = 1e-8,
    max_iter: int = 20,
    device: str | None = None,
) -> Flow:
    """Solves the AC power flow in B scenarios, or with none of the four batches in the case itself.

    `demand` is complex [B, buses] in MVA, and `generation` real [B, generators] in MW. `outages`
    has B lists of branch rows, and `generator_outages` the same for generators. A batch of 1 serves
    every scenario. One that diverges raises nothing: look at `flow.ok`.

    Arrays of PyTorch, CuPy or JAX decide the device, and the results are of their kind. Otherwise
    the results are NumPy's, and `device` is by default a GPU if there is one.
    """
    case = load(case)
    given = {"demand": demand, "generation": generation}
    call, is_framework = _begin(given, device)
    lines, units = listed(_OPERATION, case, outages, generator_outages)
    views = (
        _read(call, "demand", demand, "complex128"),
        _read(call, "generation", generation, "float64"),
    )
    scenarios = _core.Scenarios(*views, lines, units)
    count = scenarios.count()
    each = [((count,), dtype) for dtype in ("int32", "int32", "float64")]
    arrays, outputs = call.outputs([((count, len(case.bus)), "complex128"), *each])
    options = {"reactive_limits": reactive_limits, "tolerance": tolerance, "max_iter": max_iter}
    _core.power_flow(*for_core(case), scenarios, outputs, options, call)
    voltage, status, iterations, lost_load = (
        arrays if is_framework or call.gpu < 0 else map(to_host, arrays)
    )
    return Flow(voltage, status, iterations, lost_load, case, lines)


def _begin(given: dict[str, Any], device: str | None) -> tuple[Call, bool]:
    """The call, and whether that is in a framework of the caller's."""
    for name, array in given.items():
        if array is not None and framework_of(array) is not NUMPY:
            call = Call(_OPERATION, name, array)
            if device is not None and call.gpu_index(device) != call.gpu:
                raise ValueError(f"{_OPERATION}: device is {device!r}, but {name} is not there")
            return call, True
    gpu = chosen_gpu(_OPERATION, device)
    return Call(_OPERATION, "device", to_device([0], f"cuda:{gpu}" if gpu >= 0 else "cpu")), False


def _read(call: Call, name: str, array: Array | None, dtype: str) -> _core.Array | None:
    if array is None or framework_of(array) is not NUMPY:
        return None if array is None else call.read_as(name, array, dtype)
    if not np.can_cast(found := call.read(name, array).dtype, dtype, "same_kind"):
        raise TypeError(f"{_OPERATION}: {name} must be real, got {found}")
    on_host = np.asarray(array, dtype)
    return upload(call, on_host) if call.gpu >= 0 else NUMPY.read(on_host)
