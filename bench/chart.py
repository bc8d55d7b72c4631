"""Draws hotloop's speed-up over its fastest peer, from the benchmark's JSON."""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

# What `Timings.peers` holds besides other ways to do the job: floors, and hotloop's own forms.
_NOT_A_PEER = re.compile(r"copy|three products|\w+ path|PyTorch form|hotloop.*")
# The README's cases, and what it calls them.
_JOBS = {
    "rows.recommender step, batch 16384": "A recommender's training step, 26 tables",
    "rows.bag dim 128, skewed sizes": "Pooling a graph's neighbours, with hubs",
    "rows.combine, top 8 of 256": "Combining experts' outputs",
    "loss.cross_entropy 8192 x 128256 bfloat16": "Cross entropy and its gradient",
    "loss.linear 8192 x 4096 x 128256": "A model's head, in a quarter of the memory",
    "jax.cross_entropy and its gradient": "Cross entropy and its gradient, in JAX",
    "lbfgs.step 16384 x 175, history 15": "An L-BFGS step for 16,384 problems",
    "match.Index 10000 in 1000000 x 128": "The 10 best for 10,000 queries",
    "match.Index 16 in 1000000 x 768": "The 10 best for 16 queries",
    "match.nearest 256 x 176 x 176": "Every patch's best match",
    "match.scores 256 x 64 x 64, patch 1": "All distances between two maps' pixels",
    "calls.gather": "One tiny gather",
}
_FASTER, _SLOWER = "#2a6f97", "#c1543c"


def speedups(report: dict[str, Any], only: str | None) -> dict[str, float]:
    """By label, which names the fastest peer."""
    cases = report["seconds"]
    labels = _JOBS if only is None else {name: name for name in cases if re.search(only, name)}
    found = {}
    for name in filter(cases.__contains__, labels):
        peers = {
            k: time for k, time in cases[name]["peers"].items() if not _NOT_A_PEER.fullmatch(k)
        }
        if peers:
            best = min(peers, key=peers.__getitem__)
            found[f"{labels[name]} ({best})"] = peers[best] / cases[name]["hotloop"]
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
    axes.margins(x=0.18, y=0.02)  # Room for the labels.
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("The fastest peer's time over hotloop's")
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(title)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.chart", description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"))
    parser.add_argument("--only", help="a regular expression for the cases (default: the README's)")
    parser.add_argument("--out", type=Path, default=Path("build/bench.svg"))
    arguments = parser.parse_args()
    try:
        report = json.loads(arguments.json.read_bytes())
        ratios = speedups(report, arguments.only)
        title = f"{report['device']}; PyTorch {report['torch']}"
    except (OSError, ValueError, KeyError, TypeError) as error:
        sys.exit(f"cannot read {arguments.json} as the benchmark's JSON: {error}")
    if not ratios:
        sys.exit(f"{arguments.json} has none of those cases with a peer")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "hotloop"}):
        draw(ratios, title).savefig(arguments.out, metadata={"Date": None})


if __name__ == "__main__":
    main()
