"""MATPOWER's two kinds of file. Each gives a case's fields, by their names in lower case."""

import io
from pathlib import Path
from typing import Any

from hotloop._files import matlab
from hotloop._files.packed import read_bytes
from hotloop._files.text import decode

# Every width that MATPOWER saves, with and without results.
_USUAL_WIDTHS = {"bus": (13, 17), "gen": (10, 21, 25), "branch": (11, 13, 17, 21)}


def _numbered(names: str, first: int = 1) -> dict[str, int]:
    return {name: number for number, name in enumerate(names.split(), first)}


# The functions return some of the columns' numbers out of order.
_CONSTANTS = {
    "idx_bus": _numbered("PQ PV REF NONE")
    | _numbered("BUS_I BUS_TYPE PD QD GS BS BUS_AREA VM VA BASE_KV ZONE VMAX VMIN")
    | _numbered("LAM_P LAM_Q MU_VMAX MU_VMIN", 14),
    "idx_gen": _numbered("GEN_BUS PG QG QMAX QMIN VG MBASE GEN_STATUS PMAX PMIN")
    | _numbered("MU_PMAX MU_PMIN MU_QMAX MU_QMIN", 22)
    | _numbered("PC1 PC2 QC1MIN QC1MAX QC2MIN QC2MAX RAMP_AGC RAMP_10 RAMP_30 RAMP_Q APF", 11),
    "idx_brch": _numbered("F_BUS T_BUS BR_R BR_X BR_B RATE_A RATE_B RATE_C TAP SHIFT BR_STATUS")
    | _numbered("PF QF PT QT MU_SF MU_ST", 14)
    | _numbered("ANGMIN ANGMAX", 12)
    | _numbered("MU_ANGMIN MU_ANGMAX", 20),
    "idx_cost": _numbered("PW_LINEAR POLYNOMIAL") | _numbered("MODEL STARTUP SHUTDOWN NCOST COST"),
}
_CONSTANTS["define_constants"] = {k: v for each in _CONSTANTS.values() for k, v in each.items()}


def read_fields(path: Path) -> dict[str, Any]:
    content = read_bytes(path)
    if content.startswith(b"# Created by Octave"):
        remedy = "save it as a .m file, or after save_default_options('-v7')"
        raise ValueError(f"it is in Octave's own format for saved variables; {remedy}")
    return _saved(content) if content.startswith(b"MATLAB ") else _written(decode(content))


def _written(text: str) -> dict[str, Any]:
    """The case is the structure that the file returns. MATPOWER's first format has no structure."""
    result, variables = matlab.read_variables(text, _CONSTANTS, _USUAL_WIDTHS)
    prefix = f"{result or 'mpc'}." if any("." in name for name in variables) else ""
    return {
        name.lower().removeprefix(prefix): value
        for name, value in variables.items()
        if name.startswith(prefix) and not (isinstance(value, matlab.Literal) and value.is_empty)
    }


def _saved(content: bytes) -> dict[str, Any]:
    import scipy.io

    try:
        variables = scipy.io.loadmat(io.BytesIO(content), simplify_cells=True)
    except NotImplementedError:
        raise ValueError("it is in MATLAB's format 7.3; save it again with -v7") from None
    except Exception as error:  # SciPy raises whatever the damage happens to cause.
        raise ValueError(f"it is truncated or damaged ({error})") from None
    cases = {
        name: each for name, each in variables.items() if isinstance(each, dict) and "bus" in each
    }
    if len(cases) > 1 and "mpc" not in cases:
        raise ValueError(f"it holds several cases, and none is named mpc: {', '.join(cases)}")
    fields = cases.get("mpc", next(iter(cases.values()), variables))
    return {name.lower(): value for name, value in fields.items()}
