"""What the command prints: ranked lists, each with the worst first."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from hotloop.cli.outages.findings import Findings, Violation

_Item = TypeVar("_Item")
_MOST_LISTED = 10


def lines(findings: Findings, whole: bool) -> Iterator[str]:
    study = findings.study

    def section(title: str, items: Sequence[_Item], word: Callable[[_Item], str]) -> Iterator[str]:
        shown = items if whole else items[:_MOST_LISTED]
        yield f"{title}: {len(items)}"
        yield from (f"  {word(item)}" for item in shown)
        if len(shown) < len(items):
            yield f"  and {len(items) - len(shown)} more; --all lists them"

    def loss(contingency: int) -> str:
        names = map(findings.branch_name, findings.branches_of(contingency))
        return f"losing {' and '.join(names)}"

    def effects(contingency: int) -> str:
        worst, *others = findings.violations[contingency]
        first = f"{loss(contingency)}: {_change(findings, worst)}"
        if whole:
            return "\n    ".join([first, *(_change(findings, each) for each in others)])
        return f"{first}; and {len(others)} more" if others else first

    def cut_off(contingency: int) -> str:
        count, load = study.dead_buses[contingency], study.lost_load[contingency]
        return f"{loss(contingency)}: {count} {'bus' if count == 1 else 'buses'}, {load:g} MW"

    yield f"Outages solved: {study.ok.sum()} of {len(study.ok)}"
    yield from section("Outages that diverge", np.flatnonzero(~study.ok).tolist(), loss)
    standing = findings.violations.get(-1, [])
    yield from section("Violations with no outage", standing, lambda it: _state(findings, it))
    violating = [contingency for contingency in findings.violations if contingency >= 0]
    yield from section("Outages that cause or worsen a violation", violating, effects)
    ranked = np.lexsort((-study.dead_buses, -study.lost_load))
    dark = ranked[study.dead_buses[ranked] > 0].tolist()
    yield from section("Outages that leave buses dead", dark, cut_off)


def _state(findings: Findings, violation: Violation) -> str:
    kind, element, value, limit, _ = violation
    if kind == "overload":
        return f"{findings.branch_name(element)} at {value / limit:.1%} of {limit:g} MVA"
    return f"bus {element} at {value:.4f} pu, {kind.removesuffix('voltage')} {limit:g}"


def _change(findings: Findings, violation: Violation) -> str:
    kind, _, _, limit, before = violation
    was = f"{before / limit:.1%}" if kind == "overload" else f"{before:.4f}"
    return f"{_state(findings, violation)} (was {was})"
