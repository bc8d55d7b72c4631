"""Solves the IEEE 118-bus grid after each line outage, and checks the voltages against PYPOWER."""

import time
import warnings

import numpy as np
from numpy.typing import NDArray
from pypower.idx_brch import BR_STATUS
from pypower.idx_bus import BUS_TYPE, NONE, VA, VM

from hotloop import grid
from hotloop.cli.demo.report import Report

# Unless its installer has compiled it, Python warns of its sources.
with warnings.catch_warnings(action="ignore"):
    from pypower import api as pypower


def by_pypower(row: int, dead: NDArray[np.bool_]) -> NDArray[np.complex128]:
    """PYPOWER's own answer with one branch out of service. It must be told what that cuts off."""
    case = pypower.case118()
    case["branch"][row, BR_STATUS] = 0
    case["bus"][dead, BUS_TYPE] = NONE
    solved, converged = pypower.runpf(case, pypower.ppoption(VERBOSE=0, OUT_ALL=0))
    voltages = solved["bus"][:, VM] * np.exp(1j * np.radians(solved["bus"][:, VA]))
    return np.where(dead, 0, voltages if converged else np.nan)


def run(device: str) -> Report:
    case = grid.load("case118")
    rows = range(len(case.branch))
    start = time.perf_counter()
    flow = grid.power_flow(case, outages=[[row] for row in rows], device=device)
    seconds = time.perf_counter() - start

    expected = np.array([by_pypower(row, flow.voltage[row] == 0) for row in rows])
    difference = float(abs(flow.voltage - expected).max())
    return Report(
        job="IEEE 118-bus line outages (sparse)",
        device=device,
        size=f"{len(rows)} AC power flows",
        seconds=seconds,
        check=f"voltages within {difference:.0e} of PYPOWER's",
        passed=difference < 1e-6,
    )
