"""Draws each branch's worst loading and each bus's range of voltages, against their limits."""

from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from hotloop.cli.outages.findings import Findings
from hotloop.grid._columns import BUS_I, RATINGS, VMAX, VMIN

_WITHIN, _BEYOND, _LIMIT = "#2a6f97", "#c1543c", "#222222"


def write(findings: Findings, form: str, file: BinaryIO) -> None:
    figure = Figure(figsize=(11, 7), layout="constrained")
    loadings, voltages = figure.subplots(2)
    _draw_loadings(loadings, findings)
    _draw_voltages(voltages, findings)
    for axes in (loadings, voltages):
        axes.spines[["top", "right"]].set_visible(False)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.margins(x=0.01)
        axes.legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3, frameon=False)
    ok = findings.study.ok
    name = Path(findings.name).name.encode(errors="replace").decode()
    missing = "" if ok.all() else f"; {(~ok).sum()} more diverge, and are not shown"
    figure.suptitle(f"{name}: the worst of {ok.sum()} outages{missing}", parse_math=False)
    figure.savefig(file, format=form, dpi=150)


def _draw_loadings(axes: Any, findings: Findings) -> None:
    flow, ratings = findings.study.highest_flow, findings.case.branch[:, RATINGS[findings.rating]]
    rated = (ratings > 0) & np.isfinite(ratings)
    axes.set_xlabel("Branch")
    if not rated.any():
        axes.set_title(f"No branch has a rating {findings.rating}", loc="left")
        axes.set_ylabel("Highest flow (MVA)")
        _draw_ranges(axes, 0 * flow, flow, rated)
        return
    unrated = "" if rated.all() else f"; {(~rated).sum()} branches have no rating"
    axes.set_title(f"Highest loading{unrated}", loc="left")
    axes.set_ylabel(f"% of rating {findings.rating}")
    loading = 100 * flow / np.where(rated, ratings, np.nan)
    _draw_ranges(axes, 0 * loading, loading, _violated(findings, len(flow), overloads=True))
    axes.axhline(100, color=_LIMIT, linewidth=1, label="limit")
    axes.set_ylim(bottom=0)


def _draw_voltages(axes: Any, findings: Findings) -> None:
    study, bus = findings.study, findings.case.bus
    beyond = _violated(findings, len(bus), overloads=False)
    _draw_ranges(axes, study.lowest_voltage, study.highest_voltage, beyond)
    places = np.arange(1, len(bus) + 1)
    for column, label in ((VMIN, "limits"), (VMAX, None)):
        has = (bus[:, column] > 0) & np.isfinite(bus[:, column])
        ends = places[has] - 0.5, places[has] + 0.5
        axes.hlines(bus[has, column], *ends, color=_LIMIT, linewidth=1, label=label, snap=False)
    axes.use_sticky_edges = False
    axes.set_title("Lowest and highest voltage", loc="left")
    axes.set(xlabel="Bus, in the case's order", ylabel="Per unit")
    axes.xaxis.set_major_formatter(
        lambda place, _: f"{bus[int(place) - 1, BUS_I]:.0f}" if 1 <= place <= len(bus) else ""
    )


def _violated(findings: Findings, count: int, *, overloads: bool) -> Any:
    violations = findings.study.violations
    return np.isin(
        np.arange(count), violations.element[(violations.kind == "overload") == overloads]
    )


def _draw_ranges(axes: Any, low: Any, high: Any, beyond: Any) -> None:
    """Those beyond a limit are drawn last and wide enough to see, however many there are."""
    places = np.arange(1, len(low) + 1)
    width = np.clip(450 / max(len(low), 1), 0.3, 5)
    for chosen, colour, label, least in (
        (~beyond, _WITHIN, "within limits", 0),
        (beyond, _BEYOND, "beyond a limit", 1.2),
    ):
        thickness, at = max(width, least), places[chosen]
        axes.vlines(at, low[chosen], high[chosen], color=colour, linewidth=thickness)
        # A bus whose voltage is held has no range, and would not show.
        axes.plot(at, high[chosen], "_", color=colour, markersize=thickness)
        axes.plot([], [], color=colour, linewidth=4, label=label)
