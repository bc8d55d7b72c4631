"""Runs the cases, prints a table and writes JSON."""

import argparse
import dataclasses
import datetime
import json
import platform
import re
import sys
from pathlib import Path
from typing import Any

import torch

import hotloop
from bench import calls, lbfgs, loss, match, rows, sparse
from bench.harness import Bench, Timings


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    parser.add_argument("--device", help="cpu or cuda (default: a GPU if there is one)")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--matrices", type=Path, help="a folder of power-flow Jacobians")
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"))
    return parser.parse_args()


def describe(bench: Bench) -> dict[str, Any]:
    return {
        "date": datetime.date.today().isoformat(),
        "device": torch.cuda.get_device_name() if bench.on_gpu else processor_name(),
        "torch": torch.__version__,
        "hotloop": dataclasses.asdict(hotloop.info()),
    }


def processor_name() -> str:
    details = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", details.read_text()) if details.exists() else None
    return f"{found[1] if found else platform.machine()}, {hotloop.threads()} threads"


def duration(seconds: float) -> str:
    return f"{seconds * 1e6:.1f} us" if seconds < 1e-3 else f"{seconds * 1e3:.2f} ms"


def table_row(name: str, timings: Timings) -> str:
    peers = "; ".join(
        f"{peer} {duration(seconds)} ({timings.hotloop / seconds:.3g})"
        for peer, seconds in timings.peers.items()
    )
    return f"{name:<46} {duration(timings.hotloop):>10}   {peers}"


def main() -> int:
    arguments = parse_arguments()
    bench = Bench(
        arguments.device or ("cuda" if hotloop.info().gpus else "cpu"), arguments.matrices
    )
    torch.set_num_threads(hotloop.threads())
    families = (rows, loss, sparse, lbfgs, match, calls)
    cases = [
        c for family in families for c in family.cases(bench) if re.search(arguments.only, c.name)
    ]
    if not cases:
        print(f"no case matches {arguments.only!r}", file=sys.stderr)
        return 1

    report = describe(bench)
    print(f"{report['device']}; PyTorch {report['torch']}")
    print(f"{'case':<46} {'hotloop':>10}   peers (hotloop's time over theirs)")
    report["seconds"] = {}
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    for case in cases:
        torch.manual_seed(0)
        with bench.device:
            timings = case.measure()
        hotloop.synchronize()
        torch.cuda.empty_cache()
        print(table_row(case.name, timings), flush=True)
        report["seconds"][case.name] = dataclasses.asdict(timings)
        arguments.json.write_text(json.dumps(report, indent=2) + "\n")
    return 0


sys.exit(main())
