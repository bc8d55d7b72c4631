"""Loads a power grid: a case that ships with PYPOWER, or a MATPOWER .m file."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pypower import api as pypower
from pypower.idx_brch import BR_R, BR_STATUS, BR_X
from pypower.idx_bus import BUS_I, BUS_TYPE, NONE, PQ, PV, REF, VM
from pypower.idx_gen import GEN_BUS, GEN_STATUS

from hotloop._files import decode, naming, read_bytes

# The columns that a power flow reads, and all that PYPOWER expects.
_TABLES = {"bus": (13, 13), "gen": (10, 21), "branch": (11, 13)}


def load(name: str) -> dict[str, Any]:
    if re.fullmatch(r"case\d\w*", name) and hasattr(pypower, name):
        case: dict[str, Any] = getattr(pypower, name)()
        # Some of its tables are integers, which would truncate what is written into them.
        return {"version": "2", "baseMVA": float(case["baseMVA"])} | {
            t: case[t].astype(float) for t in _TABLES
        }
    with naming(Path(name)):
        if not Path(name).exists():
            raise ValueError("it is neither a file nor one of PYPOWER's cases, such as case118")
        return _parse(decode(read_bytes(Path(name))))


def _parse(text: str) -> dict[str, Any]:
    """The file is a MATLAB program. Plain tables are understood, and anything else is refused."""
    text = re.sub(r"(?ms)^\s*%\{\s*$.*?^\s*%\}\s*$", "", text)
    text = re.sub(r"\.\.\..*\n", " ", re.sub(r"[%#].*", "", text))
    text = re.sub(r"(?m)^\s*function\b.*", "", text)
    assigned = re.findall(r"\bmpc(\.(?:bus|gen|branch|baseMVA)\b)?\s*(\([^=\n]*\))?\s*=(?!=)", text)
    fields = [field for field, _ in assigned]
    for field, indexed in assigned:
        if indexed or not field or fields.count(field) > 1:
            raise ValueError(f"it changes mpc{field} with MATLAB code; save it again with savecase")
    if re.search(r"mpc\.dcline\s*=\s*\[\s*[^\s\]]", text):
        raise ValueError("it has DC lines, which this study does not model")
    base = re.findall(r"mpc\.baseMVA\s*=\s*([\d.eE+]+)\s*[;\n]", text)
    if len(base) != 1 or float(base[0]) <= 0:
        raise ValueError(
            "it is not a MATPOWER case: mpc.baseMVA must be set once, to a positive number"
        )

    case = {name: _table(text, name) for name in _TABLES}
    buses = case["bus"][:, 0]
    if (
        len(np.unique(buses)) != len(buses)
        or buses.min() < 0
        or buses.max() > 1e8
        or (buses % 1).any()
    ):
        raise ValueError("the bus numbers in mpc.bus must be distinct whole numbers, up to 10^8")
    for name, named in (("gen", case["gen"][:, 0]), ("branch", case["branch"][:, :2])):
        if len(unknown := np.setdiff1d(named, buses)):
            raise ValueError(f"mpc.{name} names bus {unknown[0]:g}, which is not in mpc.bus")
    _check_solvable(case["bus"], case["gen"], case["branch"])
    return {"version": "2", "baseMVA": float(base[0])} | case


def _check_solvable(
    buses: NDArray[np.float64], generators: NDArray[np.float64], lines: NDArray[np.float64]
) -> None:
    in_service = lines[:, BR_STATUS] != 0
    for table, cause, faulty in (
        ("bus", "a type other than 1 to 4", ~np.isin(buses[:, BUS_TYPE], (PQ, PV, REF, NONE))),
        (
            "bus",
            "no positive voltage to start from",
            ~(buses[:, VM] > 0) & (buses[:, BUS_TYPE] != NONE),
        ),
        ("branch", "no impedance", in_service & ~lines[:, [BR_R, BR_X]].any(axis=1)),
    ):
        if faulty.any():
            raise ValueError(f"row {faulty.argmax() + 1} of mpc.{table} has {cause}")
    if not in_service.any():
        raise ValueError("no branch is in service")
    regulated = buses[np.isin(buses[:, BUS_TYPE], (PV, REF)), BUS_I]
    if not np.isin(generators[generators[:, GEN_STATUS] > 0, GEN_BUS], regulated).any():
        raise ValueError("no generator is in service at a reference or PV bus")


def _table(text: str, name: str) -> NDArray[np.float64]:
    needed, width = _TABLES[name]
    found = re.findall(rf"mpc\.{name}\s*=\s*\[([^\[\]=]*)\]\s*(?:;|\n|$)", text)
    if len(found) != 1:
        raise ValueError(f"mpc.{name} is missing, truncated, or not one plain table")
    rows = [row for line in re.split(r"[;\n]", found[0]) if (row := line.replace(",", " ").split())]
    if not rows:
        raise ValueError(f"mpc.{name} is empty")
    expected = max(needed, len(rows[0]))
    table = np.zeros((len(rows), width))
    for number, row in enumerate(rows, 1):
        if len(row) != expected:
            raise ValueError(f"row {number} of mpc.{name} has {len(row)} columns, not {expected}")
        try:
            table[number - 1, : len(row)] = [
                float(word.lower().replace("d", "e")) for word in row[:width]
            ]
        except ValueError as error:
            raise ValueError(f"row {number} of mpc.{name}: {error}") from None
    return table
