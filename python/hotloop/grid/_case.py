"""A grid, as MATPOWER's three tables."""

import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hotloop import _core
from hotloop._arrays import NUMPY
from hotloop._files import naming

TABLES = "bus", "gen", "branch"

# What a source may hold that the model has no place for. All but the first are pandapower's.
_LEFT_OUT = {
    "dcline": "DC lines",
    **dict.fromkeys(("branch_dc", "vsc"), "DC networks"),
    **dict.fromkeys(("svc", "ssc", "tcsc"), "FACTS devices"),
    "branch_g": "branches' shunt conductances",
    **{f"branch_{part}_asym": "branches' asymmetries" for part in "rxgb"},
}


@dataclass(eq=False)
class Case:
    """The tables have MATPOWER's columns, and may be edited. Each call checks them afresh."""

    base_mva: float
    bus: NDArray[np.float64]
    gen: NDArray[np.float64]
    branch: NDArray[np.float64]

    def __repr__(self) -> str:
        counts = f"{len(self.bus)} buses, {len(self.gen)} generators, {len(self.branch)} branches"
        return f"Case({counts})"


Source: TypeAlias = Case | str | os.PathLike[str] | Mapping[str, Any]


def load(source: Source) -> Case:
    """Reads a MATPOWER .m or .mat file, one of PYPOWER's cases by name, or a dict of tables.

    The dict is as PYPOWER's cases or pandapower's `to_ppc` give it. A Case is copied. What is wrong
    with a file or its tables is a ValueError. DC lines are left out, with a warning.
    """
    if isinstance(source, Case):
        return _from_fields({"basemva": source.base_mva, **vars(source)})
    if isinstance(source, Mapping):
        return _from_fields({str(name).lower(): value for name, value in source.items()})
    if not isinstance(source, str | os.PathLike):
        raise TypeError(
            f"grid.load: expected a path, a name or a dict, got {type(source).__name__}"
        )
    path = Path(source)
    if isinstance(source, str) and re.fullmatch(r"case\d\w*", source) and not path.is_file():
        # Unless its installer has compiled it, Python warns of its sources.
        with warnings.catch_warnings(action="ignore"):
            from pypower import api as pypower

        if hasattr(pypower, source):
            return load(getattr(pypower, source)())
    with naming(path):
        if not path.exists():
            raise ValueError("it is neither a file nor one of PYPOWER's cases, such as case118")
        from hotloop.grid._files import read_fields

        return _from_fields(read_fields(path))


def for_core(case: Case) -> tuple[float, list[_core.Array]]:
    return case.base_mva, [NUMPY.read(getattr(case, name)) for name in TABLES]


def _from_fields(fields: Mapping[str, Any]) -> Case:
    base = _numbers(fields, "baseMVA")
    if base.size != 1:
        raise ValueError(f"mpc.baseMVA must be one number, got {base.size}")
    case = Case(base.item(), *(_numbers(fields, name) for name in TABLES))
    try:
        _core.check_case(*for_core(case))
    except ValueError as error:
        raise ValueError(str(error).removeprefix("grid.check: ")) from None
    present = (words for name, words in _LEFT_OUT.items() if np.size(fields.get(name, ())))
    if left_out := " and ".join(dict.fromkeys(present)):
        warnings.warn(f"the case's {left_out} are left out", stacklevel=_core.callers_level())
    return case


def _numbers(fields: Mapping[str, Any], name: str) -> NDArray[np.float64]:
    if name.lower() not in fields:
        raise ValueError(f"it is not a whole MATPOWER case: mpc.{name} is not set")
    given = np.array(fields[name.lower()], ndmin=2)
    if given.dtype.kind not in "iufc" or given.imag.any():
        raise ValueError(f"mpc.{name} must hold real numbers")
    if not given.size and not (name == "branch" and given.shape[1]):
        raise ValueError(f"mpc.{name} is empty")
    return given.real.astype(float, order="C")
