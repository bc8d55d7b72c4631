"""Judges whether any fixed case is slower than in another build, on one machine.

Each build lives in a worker process, and they take turns case by case, so that both meet the same
clocks and neighbours. A case that looks slower is measured again, with the order swapped each time,
and is judged by the median of its pairs' ratios.
"""

import os
import statistics
import sys
import time
from contextlib import closing
from dataclasses import asdict, dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

import torch

import hotloop
from bench import fixed
from bench.harness import SPIN_SECONDS, Bench
from bench.report import Report, duration
from bench.worker import Worker, WorkerDiedError, explain

_GPU_TOLERANCE, _CPU_TOLERANCE = 0.03, 0.10
_MOST_PAIRS = 7


class CaseFailedError(Exception):
    pass


class NewCaseError(Exception):
    """The other build cannot do the case, as an older one cannot do a newer operation."""


@dataclass(frozen=True)
class Pairs:
    """One case's seconds in each build, turn by turn."""

    this: list[float] = field(default_factory=list)
    other: list[float] = field(default_factory=list)

    @property
    def ratio(self) -> float:
        return statistics.median(a / b for a, b in zip(self.this, self.other, strict=True))


def serve(connection: Connection, device: str, only: str, matrices: Path | None) -> None:
    """Says which package and cases it has, then answers each name with seconds or an error."""
    bench = Bench(device, matrices, with_peers=False)
    cases = {case.name: case for case in fixed.cases(bench, only) if case.steady}
    connection.send((Path(hotloop.__file__).resolve().parent, list(cases)))
    while True:
        case = cases[connection.recv()]
        try:
            connection.send(bench.run(case).hotloop)
        except Exception as error:
            connection.send(explain(error))


def measure(name: str, this: Worker, other: Worker, tolerance: float) -> Pairs:
    pairs, pause = Pairs(), SPIN_SECONDS if tolerance == _CPU_TOLERANCE else 0
    turns = [(this, pairs.this, CaseFailedError), (other, pairs.other, NewCaseError)]
    for count in range(1, _MOST_PAIRS + 1):
        for worker, times, failure in turns:
            time.sleep(pause)
            worker.send(name)
            answer = worker.receive()
            if isinstance(answer, str):
                raise failure(answer)
            times.append(answer)
        turns.reverse()
        # With an odd count, a case passes only if most of its pairs do.
        if count % 2 and pairs.ratio <= 1 + tolerance:
            break
    return pairs


def table_row(name: str, pairs: Pairs) -> str:
    this, other = (duration(statistics.median(times)) for times in (pairs.this, pairs.other))
    return f"{name:<46} {this:>11} {other:>11} {pairs.ratio:>7.3f} {len(pairs.this):>6}"


def judge(names: list[str], this: Worker, other: Worker, tolerance: float, report: Report) -> int:
    print(f"{'case':<46} {'this':>11} {'other':>11} {'ratio':>7} {'pairs':>6}")
    results, slower, failed = {}, [], {}
    for name in names:
        try:
            pairs = measure(name, this, other, tolerance)
        except CaseFailedError as error:
            failed[name] = str(error)
            print(f"{name:<46} FAILED {error}", flush=True)
        except NewCaseError as error:
            print(f"{name:<46} not in the other build: {error}", flush=True)
        else:
            results[name] = asdict(pairs) | {"ratio": pairs.ratio}
            if pairs.ratio > 1 + tolerance:
                slower.append(name)
            print(table_row(name, pairs) + ("  SLOWER" if name in slower else ""), flush=True)
        report.save(tolerance=tolerance, slower=slower, failed=failed, seconds=results)

    print(f"\n{len(slower)} of {len(results)} over {tolerance:.0%} slower, {len(failed)} failed")
    for name in (*slower, *failed):
        print(f"  {name}")
    return 1 if slower or failed else 0


def run(device: str, only: str, json: Path, matrices: Path | None, folder: Path) -> int:
    package = (folder / "hotloop").resolve()
    if not (package / "__init__.py").is_file():
        sys.exit(f"{folder} holds no hotloop package; `pip install --target` makes one")
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    tolerance = _GPU_TOLERANCE if torch.device(device).type == "cuda" else _CPU_TOLERANCE

    start = partial(Worker, partial(serve, device=device, only=only, matrices=matrices))
    with closing(start({})) as this, closing(start({"PYTHONPATH": path})) as other:
        try:
            (ours, names), (theirs, known) = this.receive(), other.receive()
            names = [name for name in names if name in known]
            if theirs != package:
                sys.exit(f"Python imports hotloop from {theirs}, even with {folder} on its path")
            if not names:
                sys.exit(f"no case matches {only!r}")
            report = Report(json, device)
            print(f"this build: {ours}\nthe other:  {theirs}")
            return judge(names, this, other, tolerance, report)
        except WorkerDiedError as error:
            sys.exit(str(error))
