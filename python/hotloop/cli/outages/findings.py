"""A study in the terms of its files, where branches are numbered from 1 and buses have numbers."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from hotloop import grid
from hotloop.grid._columns import BUS_I, F_BUS, T_BUS


class Violation(NamedTuple):
    kind: str
    element: int  # The number of a branch for an overload, and otherwise of a bus.
    value: float
    limit: float
    before: float


@dataclass(frozen=True)
class Findings:
    name: str
    case: grid.Case
    study: grid.Study
    rating: str
    reactive_limits: bool

    @cached_property
    def violations(self) -> dict[int, list[Violation]]:
        """By contingency, or -1 for none. The worst contingency is first, as is its own worst."""
        found: dict[int, list[Violation]] = {}
        for contingency, kind, row, *measures in self.study.violations.tolist():
            element = row + 1 if kind == "overload" else int(self.case.bus[row, BUS_I])
            found.setdefault(contingency, []).append(Violation(kind, element, *measures))
        return found

    def branches_of(self, contingency: int) -> list[int]:
        return [row + 1 for row in self.study.outages[contingency]]

    def branch_name(self, number: int) -> str:
        first, second = self.case.branch[number - 1, [F_BUS, T_BUS]]
        return f"branch {number} ({first:.0f}-{second:.0f})"
