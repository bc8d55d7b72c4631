"""Studies, against the power flows that they stand for."""

import numpy as np
import pytest
from grids import made_of
from pypower.idx_brch import BR_STATUS, RATE_A, RATE_B
from pypower.idx_bus import PQ, REF, VMAX, VMIN

import hotloop
from hotloop import grid


def measures(case, flow):
    """For each kind: its sign, its limits, and every scenario's values."""
    size = np.where(flow.voltage == 0, np.nan, abs(flow.voltage))
    ratings = np.where(case.branch[:, RATE_A] > 0, case.branch[:, RATE_A], np.inf)
    return {
        "overload": (1, ratings, abs(flow.branch_power).max(axis=2)),
        "undervoltage": (-1, case.bus[:, VMIN], size),
        "overvoltage": (1, case.bus[:, VMAX], size),
    }


@pytest.mark.parametrize("reactive_limits", [False, True])
@pytest.mark.parametrize("name", ["case30", "case300"])
def test_violations_are_those_of_the_flows(name, reactive_limits, device):
    case = grid.load(name)
    case.branch[2, BR_STATUS], case.branch[9, RATE_A] = (0, 0) if name == "case30" else (1, 0)
    case.branch[:, RATE_A] *= 0.8
    options = {"reactive_limits": reactive_limits, "device": device}
    study = grid.contingencies(case, **options)
    assert study.outages == [[row] for row in np.flatnonzero(case.branch[:, BR_STATUS])]
    flow = grid.power_flow(case, outages=[[], *study.outages], **options)
    np.testing.assert_equal(study.status, flow.status[1:])
    np.testing.assert_equal(study.lost_load, flow.lost_load[1:])
    np.testing.assert_equal(study.dead_buses[study.ok], (flow.voltage[1:][study.ok] == 0).sum(1))

    expected, found = {}, measures(case, flow)
    for kind, (sign, limits, values) in found.items():
        excess = sign * (values / limits - 1)
        is_new = (excess[0] <= 1e-9) | (excess - excess[0] > 0.01)
        is_new[0] = True
        for i, row in np.argwhere((excess > 1e-9) & is_new).tolist():
            expected[i - 1, kind, row] = values[i, row], limits[row], values[0, row]
    listed = {each[:3]: each[3:] for each in study.violations.tolist()}
    assert len(study.violations) == len(expected) > 20
    np.testing.assert_allclose(
        [listed[key] for key in expected], list(expected.values()), rtol=1e-6
    )
    violations = study.violations
    assert (np.diff(abs(violations.value - violations.limit) / violations.limit) <= 0).all()
    np.testing.assert_allclose(study.highest_flow, np.nanmax(found["overload"][2], 0), atol=1e-5)
    np.testing.assert_allclose(study.lowest_voltage, np.nanmin(found["undervoltage"][2], 0))
    np.testing.assert_allclose(study.highest_voltage, np.nanmax(found["overvoltage"][2], 0))


def test_case300_has_voltages_out_of_limits_and_outages_that_diverge(device):
    study = grid.contingencies("case300", device=device)
    assert len(set(study.violations.contingency[study.violations.kind == "undervoltage"])) > 24
    assert not study.ok[65]
    assert 65 not in study.violations.contingency


def test_more_violations_than_fit_at_once_all_arrive(device):
    loads = range(1, 601)
    case = made_of([REF, *[PQ] * 600], [(0, bus) for bus in (*loads, *loads)], [(0, 9)])
    case.branch[:, RATE_A] = 8
    study = grid.contingencies(case, [range(600), range(600, 1200)] * 400, device=device)
    violations = np.sort(study.violations, order=["contingency", "element"])
    np.testing.assert_equal(violations.contingency, np.arange(800).repeat(600))
    np.testing.assert_equal(violations.element, np.tile(np.roll(np.arange(1200), 600), 400))


def test_every_outage_of_a_feeder_cuts_off_what_is_beyond_it(device):
    case = made_of([REF, *[PQ] * 999], [(bus, bus + 1) for bus in range(999)], [(0, 9)])
    case.branch[:, 2:4] *= 1e-5
    study = grid.contingencies(case, device=device)
    assert study.ok.all()
    np.testing.assert_equal(study.dead_buses, np.arange(999, 0, -1))
    np.testing.assert_equal(study.lost_load, 10 * study.dead_buses)


def test_a_voltage_held_at_its_limit_is_within_it(device):
    case = grid.load("case118")
    held = case.gen[:, 0].astype(int) - 1
    case.bus[held, VMIN] = case.bus[held, VMAX] = case.gen[:, 5]
    assert not np.isin(grid.contingencies(case, device=device).violations.element, held).any()


def test_the_rating_is_chosen_and_must_be_known(device):
    case = grid.load("case9")
    case.branch[0, RATE_B] = 50
    worst = grid.contingencies(case, [], rating="B", device=device).violations
    assert worst[["contingency", "kind", "element", "limit"]].tolist() == [(-1, "overload", 0, 50)]
    case.branch[4, RATE_B] = np.nan
    assert not len(grid.contingencies(case, [], device=device).violations)
    with pytest.raises(ValueError, match=r"row 5 of mpc\.branch has NaN for a limit"):
        grid.contingencies(case, rating="B", device=device)
    with pytest.raises(ValueError, match="rating must be one of 'A', 'B', 'C'"):
        grid.contingencies(case, rating="D", device=device)


def test_generator_outages_replace_the_default(device):
    study = grid.contingencies("case9", generator_outages=[[1], [2]], device=device)
    assert (study.outages, study.generator_outages) == ([[], []], [[1], [2]])
    assert study.highest_flow[0] > 200


def test_a_case_that_diverges_has_no_study(device):
    case = grid.load("case9")
    case.bus[:, 2:4] *= 9
    with pytest.raises(ValueError, match="diverges even with no outage"):
        grid.contingencies(case, device=device)


def test_progress_counts_up_and_can_stop_the_study(device):
    counts = []
    grid.contingencies("case300", device=device, progress=counts.append)
    assert counts == sorted(set(counts))
    assert counts[-1] == 411
    with pytest.raises(ZeroDivisionError):
        grid.contingencies("case300", device=device, progress=lambda _: 1 / 0)


def test_the_bits_do_not_depend_on_the_threads():
    studies = []
    try:
        for threads in (1, 5):
            hotloop.set_threads(threads)
            studies.append(vars(grid.contingencies("case300", device="cpu")))
    finally:
        hotloop.set_threads(0)
    np.testing.assert_equal(*studies)
