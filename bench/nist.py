"""Counts the runs in which a minimiser finds NIST's certified parameters.

Each nonlinear regression problem in the folder is minimised from both of its starts, in float64.
The files are at https://www.itl.nist.gov/div898/strd/nls/nls_main.shtml, and `make test` fetches
them into build/nist.
"""

import argparse
import json
import re
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import scipy.optimize

import hotloop
from bench.strd import Floats, Problem, UnreadableError, read
from hotloop import fit, lbfgs

# A run is certified if every parameter is this near. It is still right, in a looser sense, if every
# parameter is within the second bound or if the sum of squares is within the third.
_CERTIFIED, _NEAR, _SAME_SQUARES = 1e-4, 1e-3, 1e-4


class Answer(NamedTuple):
    x: Floats
    ok: bool  # Whether the method claims convergence.
    deviations: Floats | None = None


def curve_fit(problem: Problem, start: Floats, device: str) -> Answer:
    y = hotloop.to_device(problem.response, device)
    result = fit.curve_fit(problem.curve, problem.predictors, y, start)
    x, ok, deviations = map(hotloop.to_host, (result.params, result.ok, result.stderr))
    return Answer(x, bool(ok), deviations)


def least_squares(problem: Problem, start: Floats) -> Answer:
    with np.errstate(all="ignore"):
        result = scipy.optimize.least_squares(problem.residuals, start)
    variance = 2 * result.cost / (len(problem.response) - len(start))
    deviations = np.sqrt(variance * np.square(np.linalg.pinv(result.jac, rtol=1e-15)).sum(1))
    return Answer(result.x, bool(result.success), deviations)


def minimize(problem: Problem, start: Floats, device: str, **options: Any) -> Answer:
    def squares(b: Any) -> tuple[Any, Any]:
        value, gradient = problem.squares(hotloop.to_host(b))
        return hotloop.to_device(value, device), hotloop.to_device(gradient, device)

    result = lbfgs.minimize(squares, hotloop.to_device(start, device), **options)
    return Answer(hotloop.to_host(result.x), bool(hotloop.to_host(result.ok)))


def l_bfgs_b(problem: Problem, start: Floats) -> Answer:
    result = scipy.optimize.minimize(problem.squares, start, jac=True, method="L-BFGS-B")
    return Answer(result.x, bool(result.success))


def methods(device: str) -> dict[str, Callable[[Problem, Floats], Answer]]:
    """All are at their defaults, but for the one with a scale and no tolerances."""
    ours = partial(minimize, device=device)
    return {
        "fit.curve_fit": partial(curve_fit, device=device),
        "least_squares": least_squares,
        "lbfgs.minimize": ours,
        "no tolerances": lambda problem, start: ours(
            problem, start, scale=abs(start).tolist(), gtol=0, ftol=0, max_iter=3000
        ),
        "verify=False": partial(ours, verify=False),
        "L-BFGS-B": l_bfgs_b,
    }


@dataclass(frozen=True)
class Run:
    """The errors are relative to the certified values, and are the worst parameter's."""

    parameter_error: float
    deviation_error: float
    squares_error: float
    ok: bool

    @property
    def right(self) -> bool:
        return self.parameter_error <= _NEAR or self.squares_error <= _SAME_SQUARES


def judge(problem: Problem, answer: Answer) -> Run:
    def error(found: Any, certified: Any) -> float:
        return np.inf if found is None else float(np.abs(found / certified - 1).max())

    return Run(
        error(answer.x, problem.certified),
        error(answer.deviations, problem.deviations),
        error(problem.squares(answer.x)[0], problem.certified_squares),
        answer.ok,
    )


def count(runs: list[Run]) -> dict[str, int]:
    certified = [run for run in runs if run.parameter_error <= _CERTIFIED]
    return {
        f"parameters to {_CERTIFIED:.0e}": len(certified),
        "and their deviations": sum(run.deviation_error <= _CERTIFIED for run in certified),
        "right": sum(run.right for run in runs),
        "right and ok": sum(run.right and run.ok for run in runs),
        "ok but wrong": sum(run.ok and not run.right for run in runs),
    }


def read_folder(folder: Path) -> list[Problem]:
    paths = sorted(folder.glob("*.dat"))
    if not paths:
        sys.exit(f"{folder} is not a folder with .dat files")
    try:
        return [read(path) for path in paths]
    except UnreadableError as error:
        sys.exit(str(error))


def print_row(label: str, cells: list[str]) -> None:
    print(f"{label:<22}" + "".join(f"{cell:>16}" for cell in cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.nist", description=__doc__)
    parser.add_argument("folder", type=Path, help="of NIST's .dat files")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--only", default="", help="a regular expression for the methods' names")
    parser.add_argument("--json", type=Path, default=Path("build/nist.json"))
    arguments = parser.parse_args()
    problems, known = read_folder(arguments.folder), methods(arguments.device)
    named = {name: each for name, each in known.items() if re.search(arguments.only, name)}

    print("The worst parameter's relative error, with `ok` if the method claims convergence:")
    print_row("", list(named))
    runs: dict[str, dict[str, Run]] = {}
    for problem in problems:
        for number, start in enumerate(problem.starts, 1):
            label = f"{problem.name}, start {number}"
            runs[label] = {
                name: judge(problem, each(problem, start)) for name, each in named.items()
            }
            cells = (
                f"{r.parameter_error:.1e} {'ok' if r.ok else '--'}" for r in runs[label].values()
            )
            print_row(label, list(cells))

    counts = {name: count([row[name] for row in runs.values()]) for name in named}
    print(
        f"\nOf {len(runs)} runs, where right is the parameters to {_NEAR:.0e} or the sum of "
        f"squares to {_SAME_SQUARES:.0e}:"
    )
    for what in count([]):
        print_row(what, [str(counts[name][what]) for name in named])
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    report = json.dumps({"counts": counts, "runs": runs}, indent=2, default=asdict)
    arguments.json.write_text(report + "\n")


if __name__ == "__main__":
    main()
