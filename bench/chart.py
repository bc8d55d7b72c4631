"""Draws hotloop's speed-up over its fastest PyTorch peer, from the benchmark's JSON."""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

# What `Timings.peers` holds besides PyTorch's ways to do the job: floors, our paths, and others.
_NOT_PYTORCH = re.compile(
    r"copy|three products|\w+ path|NumPy|KLU|CHOLMOD|SciPy.*|Liger|lightsim2grid"
)
# The README's cases.
_HEADLINE = (
    r"gather dim (32|128)$|scatter dim 128, unique|scatter_add dim 128, (distinct|skewed)|rows.bag"
    r"|cross_entropy 8192 x 128256|router_loss|lbfgs.step (16384|1 )|nearest 256 x 176"
    r"|match.(histogram|remap|vote)|calls.gather$"
)
_FASTER, _SLOWER = "#2a6f97", "#c1543c"


def speedups(report: dict[str, Any], only: str) -> dict[str, float]:
    found = {}
    for name, timings in report["seconds"].items():
        peers = [
            time for peer, time in timings["peers"].items() if not _NOT_PYTORCH.fullmatch(peer)
        ]
        if peers and re.search(only, name):
            found[name] = min(peers) / timings["hotloop"]
    return found


def draw(ratios: dict[str, float], title: str) -> Figure:
    """Bars start at 1 on a logarithmic axis, so that a loss is as long as the same gain."""
    figure = Figure(figsize=(9, 1.2 + 0.3 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    colours = [_FASTER if ratio >= 1 else _SLOWER for ratio in ratios.values()]
    bars = axes.barh(list(ratios), [r - 1 for r in ratios.values()], left=1, color=colours)
    axes.bar_label(bars, [f"{ratio:.3g}" for ratio in ratios.values()], padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.use_sticky_edges = False
    axes.margins(x=0.12, y=0.02)  # Room for the labels.
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("PyTorch's best time over hotloop's")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"))
    parser.add_argument("--only", default=_HEADLINE, help="a regular expression for the cases")
    parser.add_argument("--out", type=Path, default=Path("build/bench.svg"))
    arguments = parser.parse_args()
    try:
        report = json.loads(arguments.json.read_bytes())
        ratios = speedups(report, arguments.only)
        title = f"{report['device']}; PyTorch {report['torch']}"
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"cannot read {arguments.json} as the benchmark's JSON: {error}")
    if not ratios:
        sys.exit(f"no case with a PyTorch peer matches {arguments.only!r}")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "hotloop"}):
        draw(ratios, title).savefig(arguments.out, metadata={"Date": None})


if __name__ == "__main__":
    main()
