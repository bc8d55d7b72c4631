"""`hotloop outages`: a contingency study of a power grid."""

import argparse
import re
import time
import warnings
from functools import partial
from pathlib import Path
from typing import get_args

import numpy as np

from hotloop import grid
from hotloop._files import naming, outputs
from hotloop.cli import common
from hotloop.cli.outages import records, summary
from hotloop.cli.outages.findings import Findings
from hotloop.grid._columns import BR_STATUS
from hotloop.grid._study import Rating

_PICTURES = ".png", ".svg", ".pdf"
# A first column's heading, if its numbers would not be those of branches.
_LABELS = re.compile(
    r'(?im)^"?(contingency|id|index|name|no\.?|number|f_?bus|from[ _]?(?:bus)?)"?[,;\t] *"?[a-z]'
)


def register(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Solves the AC power flow after each outage, and lists overloads, voltages out of limits, "
        "lost load, and the outages that diverge."
    )
    add, add_file = parser.add_argument, partial(parser.add_argument, type=Path, metavar="FILE")
    add("case", help="a MATPOWER .m or .mat file, or a PYPOWER case, such as case118")
    add_file(
        "--contingencies",
        help="a line of branch numbers, from 1, for each (default: each branch by itself)",
    )
    add("--reactive-limits", action="store_true", help="hold generators to their reactive limits")
    add(
        "--rating",
        type=str.upper,
        choices=get_args(Rating),
        default="A",
        help="which of the branches' ratings to use (default: A)",
    )
    add("--all", action="store_true", help="list all, not just the first ten")
    add_file("--out", help="where to write everything that was found: .csv or .json")
    add_file("--plot", help="where to draw the loadings and voltages: .png, .svg or .pdf")


def run(options: argparse.Namespace) -> int:
    from hotloop.cli.progress import Progress

    _check_outputs(options)
    if options.plot:
        from hotloop.cli.outages import plot  # A missing matplotlib is told before the work.
    device = common.open_device(options)
    with Progress() as progress:
        progress.show("Reading the case")
        with warnings.catch_warnings(record=True, action="always", category=UserWarning) as notes:
            case = grid.load(options.case)
        progress.notes += [f"{options.case}: {note.message}" for note in notes or ()]
        outages = _read_outages(options.contingencies, case)
        start = time.perf_counter()
        with naming(options.case):
            study = grid.contingencies(
                case,
                outages,
                reactive_limits=options.reactive_limits,
                rating=options.rating,
                device=device,
                progress=lambda done: progress.show("Solving", done / len(outages)),
            )
    elapsed = common.duration(time.perf_counter() - start)
    progress.tell()

    findings = Findings(options.case, case, study, options.rating, options.reactive_limits)
    sizes = f"{len(case.bus)} buses, {len(case.branch)} branches"
    print(f"{options.case}: {sizes}; {elapsed} on {device}")
    print(*summary.lines(findings, options.all), sep="\n")
    writers: dict[Path, outputs.Writer] = {}
    if options.out:
        writers[options.out] = partial(records.WRITERS[options.out.suffix.lower()], findings)
    if options.plot:
        writers[options.plot] = partial(plot.write, findings, options.plot.suffix.lower()[1:])
    outputs.write(writers)
    return 0


def _check_outputs(options: argparse.Namespace) -> None:
    for path, suffixes in ((options.out, records.WRITERS), (options.plot, _PICTURES)):
        if path is None:
            continue
        if path.suffix.lower() not in suffixes:
            raise ValueError(f"{path}: its name must end in {' or '.join(suffixes)}")
        outputs.check(path, (Path(options.case), options.contingencies))


def _read_outages(path: Path | None, case: grid.Case) -> list[list[int]]:
    from hotloop._files.packed import read_bytes
    from hotloop._files.tables import read_lists
    from hotloop._files.text import decode

    if path is None:
        return [[int(row)] for row in np.flatnonzero(case.branch[:, BR_STATUS])]
    with naming(path):
        text = decode(read_bytes(path))
        if label := _LABELS.search(text):
            raise ValueError(f"it has a column {label[1]!r}; keep only the branches' numbers")
        lists = read_lists(text)
        for line, numbers in lists:
            if bad := [each for each in numbers if not 1 <= each <= len(case.branch)]:
                limits = f"the case's branches are numbered from 1 to {len(case.branch)}"
                raise ValueError(f"line {line} has branch {bad[0]}, but {limits}")
    return [[number - 1 for number in numbers] for _, numbers in lists]
