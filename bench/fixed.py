"""The fixed cases, which make the tables of docs/performance.md."""

import dataclasses
import re
import sys
from pathlib import Path

from bench import (
    calls,
    fit,
    grid,
    head,
    jax_forms,
    lbfgs,
    loss,
    match,
    row_jobs,
    rows,
    sparse,
    sparse_jobs,
)
from bench.harness import Bench, Case, Timings
from bench.report import Report, duration

_FAMILIES = (
    rows,
    row_jobs,
    loss,
    head,
    sparse,
    sparse_jobs,
    grid,
    lbfgs,
    fit,
    match,
    calls,
    jax_forms,
)


def cases(bench: Bench, only: str) -> list[Case]:
    return [c for family in _FAMILIES for c in family.cases(bench) if re.search(only, c.name)]


def table_row(name: str, timings: Timings) -> str:
    peers = "; ".join(
        f"{peer} {duration(seconds)} ({timings.hotloop / seconds:.3g})"
        for peer, seconds in timings.peers.items()
    )
    peaks = "; ".join(f"{who} {size / 2**20:.0f}" for who, size in timings.peak_bytes.items())
    return f"{name:<46} {duration(timings.hotloop):>10}   {peers}" + (peaks and f"   MiB: {peaks}")


def run(device: str, only: str, json: Path, matrices: Path | None) -> int:
    bench = Bench(device, matrices)
    chosen = cases(bench, only)
    if not chosen:
        sys.exit(f"no case matches {only!r}")

    report, seconds = Report(json, device), {}
    print(f"{'case':<46} {'hotloop':>10}   peers (hotloop's time over theirs)")
    for case in chosen:
        timings = bench.run(case)
        print(table_row(case.name, timings), flush=True)
        seconds[case.name] = dataclasses.asdict(timings)
        report.save(seconds=seconds)
    return 0
