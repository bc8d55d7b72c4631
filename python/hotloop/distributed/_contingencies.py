"""A contingency study, of which each rank solves a share."""

import hashlib
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hotloop import grid
from hotloop.grid._case import Source
from hotloop.grid._scenarios import Outages
from hotloop.grid._study import Rating, paired
from hotloop.torch._sharded.ranks import Group, Ranks


def contingencies(
    case: Source,
    outages: Outages | None = None,
    *,
    generator_outages: Outages | None = None,
    reactive_limits: bool = False,
    rating: Rating = "A",
    device: str | None = None,
    group: Group = None,
) -> grid.Study:
    """`grid.contingencies`, shared among the ranks. Each passes the whole study, and gets it all.

    By default a rank works on its current GPU, if there is one.
    """
    ranks = Ranks("distributed.contingencies", group)
    # Neighbouring rows tend to be alike in cost, so the ranks take them in turn.
    mine = slice(ranks.me, None, ranks.size)
    with ranks.meeting() as meeting:
        case = grid.load(case)
        lines, units = paired(ranks.operation, case, outages, generator_outages)
        own = grid.contingencies(
            case,
            lines[mine],
            generator_outages=None if generator_outages is None else units[mine],
            reactive_limits=reactive_limits,
            rating=rating,
            device=device,
        )
        tables = (table.tobytes() for table in (case.bus, case.gen, case.branch))
        given = repr((case.base_mva, lines, units, bool(reactive_limits), rating)).encode()
        digest = hashlib.blake2b(b"".join([given, *tables]), digest_size=6).hexdigest()
        meeting.terms = f"{len(lines)} contingencies, in a study whose digest is {digest}"
        # Every rank has found those with no outage.
        violations = own.violations[(own.violations.contingency >= 0) | (ranks.me == 0)]
        numbers = violations.contingency
        numbers[numbers >= 0] = numbers[numbers >= 0] * ranks.size + ranks.me
        meeting.outgoing = [len(violations)] * ranks.size

    def in_order(part: NDArray[Any]) -> NDArray[Any]:
        turns = np.zeros(-(-len(lines) // ranks.size), part.dtype)
        turns[: len(part)] = part
        return _stacked(ranks, turns).T.ravel()[: len(lines)]

    padded = np.zeros(max(meeting.incoming), violations.dtype)
    padded[: len(violations)] = violations
    parts = zip(_stacked(ranks, padded), meeting.incoming, strict=True)
    return grid.Study(
        outages=lines,
        generator_outages=units,
        status=in_order(own.status),
        lost_load=in_order(own.lost_load),
        dead_buses=in_order(own.dead_buses),
        violations=_worst_first(np.concatenate([part[:count] for part, count in parts])),
        highest_flow=np.fmax.reduce(_stacked(ranks, own.highest_flow)),
        lowest_voltage=np.fmin.reduce(_stacked(ranks, own.lowest_voltage)),
        highest_voltage=np.fmax.reduce(_stacked(ranks, own.highest_voltage)),
    )


def _stacked(ranks: Ranks, own: NDArray[Any]) -> NDArray[Any]:
    """Every rank's vector of this length, as [ranks, length]."""
    sent = torch.tensor(own.view(np.uint8), device=ranks.device_near())
    return np.frombuffer(ranks.stack(sent).cpu().numpy(), own.dtype).reshape(ranks.size, len(own))


def _worst_first(violations: NDArray[Any]) -> np.recarray[Any, Any]:
    """A contingency's own are in order already, and the sort is stable."""
    excess = abs(violations["value"] - violations["limit"]) / violations["limit"]
    return violations[np.lexsort((violations["contingency"], -excess))].view(np.recarray)
