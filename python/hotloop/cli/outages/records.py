"""Everything that a study found, as CSV or JSON. docs/grid.md describes both."""

import codecs
import csv
import json
from collections.abc import Callable, Iterator
from typing import BinaryIO

from hotloop import grid
from hotloop.cli.outages.findings import Findings, Violation

_JSON_FORMAT = 1


def _write_csv(findings: Findings, file: BinaryIO) -> None:
    writer = csv.writer(codecs.getwriter("ascii")(file), lineterminator="\n")
    writer.writerow(["contingency", "branches", *Violation._fields])
    for contingency, found in _in_order(findings):
        branches = findings.branches_of(contingency) if contingency >= 0 else []
        # A spreadsheet would take "3 7" or "3,7" for one number in some countries.
        writer.writerow([contingency + 1, "+".join(map(str, branches)), *found])


def _in_order(findings: Findings) -> Iterator[tuple[int, tuple[object, ...]]]:
    study = findings.study
    for contingency in (~study.ok).nonzero()[0].tolist():
        yield contingency, ("diverged", "", "", "", "")
    for contingency, violations in findings.violations.items():
        yield from ((contingency, violation) for violation in violations)
    for contingency in study.dead_buses.nonzero()[0].tolist():
        yield contingency, ("lost_load", "", study.lost_load[contingency].item(), "", "")


def _write_json(findings: Findings, file: BinaryIO) -> None:
    study = findings.study

    def violations(contingency: int) -> list[dict[str, object]]:
        return [each._asdict() for each in findings.violations.get(contingency, ())]

    contingencies = [
        {
            "contingency": i + 1,
            "branches": findings.branches_of(i),
            "status": grid.Status(status).name,
            "dead_buses": study.dead_buses[i].item(),
            "lost_load": study.lost_load[i].item(),
            "violations": None if status else violations(i),
        }
        for i, status in enumerate(study.status.tolist())
    ]
    whole = {
        "format": _JSON_FORMAT,
        "case": findings.name,
        "rating": findings.rating,
        "reactive_limits": findings.reactive_limits,
        "violations_with_no_outage": violations(-1),
        "contingencies": contingencies,
    }
    file.write(f"{json.dumps(whole, indent=1)}\n".encode())


WRITERS: dict[str, Callable[[Findings, BinaryIO], None]] = {
    ".csv": _write_csv,
    ".json": _write_json,
}
