"""Takes the first Newton step after every line outage of the IEEE 300-bus grid, as one batch.

Removing a line changes a few values of the power-flow Jacobian but not its pattern, so the pattern
is analysed once and all the outages are solved together.
"""

import time
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray
from pypower import api as pypower
from pypower.idx_brch import F_BUS, T_BUS
from pypower.idx_bus import VA, VM
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import spsolve

import hotloop
from hotloop import sparse
from hotloop.examples import Report


class Grid:
    """A PYPOWER case at its solved operating point."""

    def __init__(self, case: dict[str, Any]) -> None:
        solved, _ = pypower.runpf(case, pypower.ppoption(VERBOSE=0, OUT_ALL=0))
        case = pypower.ext2int(solved)
        self.base, self.buses, self.lines = case["baseMVA"], case["bus"], case["branch"]
        self.voltage = self.buses[:, VM] * np.exp(1j * np.radians(self.buses[:, VA]))
        self.injection = pypower.makeSbus(self.base, self.buses, case["gen"])
        _, generators, loads = pypower.bustypes(self.buses, case["gen"])
        # The unknowns: every angle but the reference's, then the loads' magnitudes.
        self.unknowns = np.concatenate([generators, loads, len(self.buses) + loads])

    def is_connected(self, lines: NDArray[np.float64]) -> bool:
        ends = lines[:, F_BUS].astype(int), lines[:, T_BUS].astype(int)
        graph = scipy.sparse.coo_array((np.ones(len(lines)), ends), shape=(len(self.buses),) * 2)
        return bool(connected_components(graph, directed=False)[0] == 1)

    def newton_system(self, lines: NDArray[np.float64]) -> tuple[Any, NDArray[np.float64]]:
        """The Jacobian and the power mismatch, with only these lines in service."""
        admittance = pypower.makeYbus(self.base, self.buses, lines)[0]
        by_magnitude, by_angle = pypower.dSbus_dV(admittance, self.voltage)
        both = scipy.sparse.hstack([by_angle, by_magnitude])
        jacobian = scipy.sparse.csr_array(scipy.sparse.vstack([both.real, both.imag]))
        mismatch = self.injection - self.voltage * np.conj(admittance @ self.voltage)
        rhs = np.concatenate([mismatch.real, mismatch.imag])
        return jacobian[self.unknowns][:, self.unknowns], rhs[self.unknowns]


def outage_systems(case: dict[str, Any]) -> tuple[Any, NDArray[np.float64], NDArray[np.float64]]:
    """A CSR pattern, and the values [B, nnz] and right-hand sides [B, n] of each outage."""
    grid = Grid(case)
    remaining = (np.delete(grid.lines, line, axis=0) for line in range(len(grid.lines)))
    # An outage that splits the grid has a singular Jacobian, and needs a different study.
    systems = [grid.newton_system(lines) for lines in remaining if grid.is_connected(lines)]
    pattern = scipy.sparse.csr_array(sum(abs(jacobian) for jacobian, _ in systems))
    entries = pattern.tocoo()
    values = np.stack([jacobian[entries.row, entries.col] for jacobian, _ in systems])
    return pattern, values, np.stack([rhs for _, rhs in systems])


def run(device: str) -> Report:
    pattern, values, rhs = outage_systems(pypower.case300())

    start = time.perf_counter()
    plan = sparse.analyze(pattern.indptr, pattern.indices, values[:4])
    result = plan.solve(hotloop.to_device(values, device), hotloop.to_device(rhs, device))
    steps, solved = hotloop.to_host(result.x), hotloop.to_host(result.ok)
    seconds = time.perf_counter() - start

    matrices = (scipy.sparse.csr_array((row, pattern.indices, pattern.indptr)) for row in values)
    expected = np.stack([spsolve(a, r) for a, r in zip(matrices, rhs, strict=True)])
    difference = float((abs(steps - expected).max(axis=1) / abs(expected).max(axis=1)).max())
    return Report(
        job="line outages (sparse)",
        device=device,
        size=f"{len(values)} systems of {plan.stats.n}",
        seconds=seconds,
        check=f"{solved.sum()} solved, within {difference:.0e} of SciPy",
        passed=bool(solved.all()) and difference < 1e-8,
    )
