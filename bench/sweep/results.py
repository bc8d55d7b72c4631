"""The sweep's table, its summary for each family, and its JSON."""

import statistics
import threading
import time
from dataclasses import asdict, dataclass
from typing import Any

from bench.report import Report, duration
from bench.sweep.contest import Outcome, SweepCase

# A cliff is a case that takes more than this times its peer, where the peer takes long enough.
_CLIFF = 1.25
_SHORTEST_JUDGED_SECONDS = 50e-6
_WORST = 5


def figure(ratio: float) -> str:
    return f"{ratio:.3g}" if ratio < 100 else f"{ratio:,.0f}"


@dataclass(frozen=True)
class Result:
    case: SweepCase
    outcome: Outcome
    device_seconds: float  # How long the case kept the device from the others.

    @property
    def peer(self) -> tuple[str, float]:
        """The fastest, and its seconds."""
        return min(self.outcome.peers.items(), key=lambda peer: peer[1])

    @property
    def ratio(self) -> float:
        assert self.outcome.hotloop is not None, "a failed case has no ratio"
        return self.outcome.hotloop / self.peer[1]

    @property
    def failed(self) -> bool:
        return self.outcome.status == "failed"

    @property
    def is_judged(self) -> bool:
        return not self.failed and self.peer[1] >= _SHORTEST_JUDGED_SECONDS

    @property
    def is_cliff(self) -> bool:
        return self.is_judged and self.ratio > _CLIFF

    def row(self) -> str:
        outcome = self.outcome
        if outcome.hotloop is None:
            return f"{'FAILED':>9}  {self.case.name}: {outcome.note}"
        ratio, ours = figure(self.ratio), duration(outcome.hotloop)
        if outcome.status == "over":
            ratio, ours = f">{ratio}", f"over {outcome.hotloop:.3g} s {outcome.note}".rstrip()
        peer, seconds = self.peer
        return f"{ratio:>9}  {self.case.name}: {ours}; {peer} {duration(seconds)}"

    def as_json(self) -> dict[str, Any]:
        ratio = None if self.failed else self.ratio
        return asdict(self.outcome) | {"ratio": ratio, "device_seconds": self.device_seconds}


def typical(runs: list[Result]) -> Result:
    """Of one case's runs, any that failed, or else the one with the median ratio."""
    failures = [run for run in runs if run.failed]
    return failures[0] if failures else sorted(runs, key=lambda run: run.ratio)[len(runs) // 2]


class Summary:
    """One family's results. A case that was stopped counts with the lower bound of its ratio."""

    def __init__(self, results: list[Result]) -> None:
        measured = [result for result in results if not result.failed]
        judged = [result for result in results if result.is_judged]
        self.worst = sorted(judged, key=lambda result: -result.ratio)[:_WORST]
        self.failed = [result for result in results if result.failed]
        self.figures = {
            "cases": len(results),
            "median": statistics.median(r.ratio for r in measured) if measured else None,
            "judged": len(judged),
            "cliffs": sum(result.is_cliff for result in results),
            "stopped": sum(result.outcome.status == "over" for result in measured),
            "failed": len(self.failed),
        }

    def lines(self, family: str) -> list[str]:
        median = self.figures["median"]
        heading = (
            "{family}: {cases} cases, median ratio {middle}. Of the {judged} whose peer takes "
            "{shortest} or more, {cliffs} are over {cliff}. {stopped} stopped, {failed} failed."
        ).format(
            family=family,
            middle="unknown" if median is None else figure(median),
            shortest=duration(_SHORTEST_JUDGED_SECONDS),
            cliff=_CLIFF,
            **self.figures,
        )
        return [heading, *(result.row() for result in self.worst + self.failed)]

    def as_json(self) -> dict[str, Any]:
        return self.figures | {"worst": [result.case.name for result in self.worst]}


class Results:
    """Prints and saves each result as it comes, from any thread."""

    def __init__(self, report: Report, seed: int, families: list[str]) -> None:
        self._report, self._seed, self._families = report, seed, families
        self._runs: dict[str, list[Result]] = {}
        self._lock = threading.Lock()
        self._start = time.perf_counter()
        self.failed = False
        print(f"{'ratio':>9}  case, of seed {seed}: hotloop's time; its best peer's", flush=True)

    def add(self, result: Result) -> None:
        with self._lock:
            self._runs.setdefault(result.case.name, []).append(result)
            self.failed |= result.failed
            print(result.row(), flush=True)
            self._report.save(
                seed=self._seed,
                families={name: summary.as_json() for name, summary in self._summaries().items()},
                cases={name: typical(runs).as_json() for name, runs in self._runs.items()},
            )

    def cliffs(self) -> list[SweepCase]:
        return [result.case for result in map(typical, self._runs.values()) if result.is_cliff]

    def print_summary(self) -> None:
        for family, summary in self._summaries().items():
            print("", *summary.lines(family), sep="\n")
        print(f"\nThe sweep took {time.perf_counter() - self._start:.0f} s.")

    def _summaries(self) -> dict[str, Summary]:
        results = list(map(typical, self._runs.values()))
        of_each = {name: [r for r in results if r.case.family == name] for name in self._families}
        return {name: Summary(own) for name, own in of_each.items() if own}
