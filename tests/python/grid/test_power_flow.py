"""Power flows, against PYPOWER's."""

import numpy as np
import pytest
from grids import after, by_pypower, made_of
from pypower.idx_brch import BR_R, BR_STATUS, BR_X, SHIFT, T_BUS, TAP
from pypower.idx_bus import BS, BUS_TYPE, GS, NONE, PD, PQ, PV, QD, REF, VA, VM
from pypower.idx_gen import GEN_STATUS, PG, QG, QMAX, QMIN, VG

import hotloop
from hotloop import grid


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=1e-6, rtol=0, equal_nan=False)


@pytest.fixture
def case():
    """With each thing that the model has."""
    case = grid.load("case30")
    case.branch[2, BR_STATUS], case.branch[10, SHIFT], case.branch[11, TAP] = 0, 3, 0.97
    case.branch = np.vstack([case.branch, case.branch[[5, 5]], case.branch[0]])
    case.branch[-1, T_BUS] = 1  # It joins a bus to itself.
    case.bus[6, [GS, BS]], case.bus[25, BUS_TYPE] = (2, 5), NONE
    case.bus[21, [BUS_TYPE, VA]] = REF, -3
    case.gen[4, GEN_STATUS] = 0
    case.gen = np.vstack([case.gen, case.gen[1]])
    return case


def test_voltages_and_powers_equal_pypowers(case, device):
    flow = grid.power_flow(case, device=device)
    voltage, power = by_pypower(case)
    assert flow.ok.tolist() == [True]
    assert flow.lost_load.tolist() == [3.5]
    assert_close(flow.voltage[0], voltage)
    np.testing.assert_allclose(flow.branch_power[0], power, atol=1e-5)


@pytest.mark.parametrize("name", ["case39", "case57", "case118", "case300"])
def test_random_double_outages_equal_pypowers(name, device, random):
    case = grid.load(name)
    outages = random.integers(len(case.branch), size=(100, 2))
    flow = grid.power_flow(case, outages=outages, device=device)
    intact, _ = by_pypower(case)
    compared = 0
    for i, rows in enumerate(outages):
        changed = after(case, rows, intact)
        assert flow.lost_load[i] == pytest.approx(changed.bus[changed.bus[:, 1] == NONE, PD].sum())
        if expected := by_pypower(changed):
            compared += 1
            assert_close(flow.voltage[i], expected[0])
            np.testing.assert_allclose(flow.branch_power[i], expected[1], atol=1e-4)
    assert compared > 80
    assert (flow.voltage == 0).any()


def test_any_number_of_outages_leave_the_right_buses_dead(device, random):
    """Generators make up their own buses' loads, so every part that is led converges."""
    for _ in range(20):
        lines = [(random.integers(bus), bus) for bus in range(1, 25)]
        lines += random.integers(25, size=(random.integers(12), 2)).tolist()
        case = made_of([PV, PV, REF, *[PV] * 22], lines, enumerate(random.permutation(25)))
        case.gen[:, PG] = 10
        outages = [random.choice(len(lines), count) for count in random.integers(15, size=40)]
        flow = grid.power_flow(case, outages=outages, device=device)
        for rows, voltage in zip(outages, flow.voltage, strict=True):
            assert_close(voltage, after(case, rows, np.ones(25)).bus[:, BUS_TYPE] != NONE)


def test_the_largest_part_is_led_by_its_greatest_generator_at_the_angle_it_had(device):
    chain = [(0, 1), (1, 2), (2, 3), (3, 4)]
    case = made_of([REF, PV, PV, PQ, PV], chain, [(0, 99), (1, 10), (4, 50), (2, 50)])
    flow = grid.power_flow(case, outages=[[], [0], [3], [0, 2]], device=device)
    intact, split, shortened, in_three = flow.voltage
    assert_close(split[[0, 4]], intact[[0, 4]])
    assert abs(split[2] - intact[2]) > 1e-3
    assert shortened[4] == 0
    assert (in_three != 0).sum() == 3
    assert flow.lost_load.tolist() == [0, 0, 10, 20]


def test_islands_at_the_start_each_have_their_own_rules(device):
    kinds = [REF, PQ, PQ, PQ, PQ, PV, PV, PQ, PQ]
    case = made_of(
        kinds, [(0, 1), (1, 2), (2, 3), (4, 5), (5, 6), (7, 8)], [(0, 9), (6, 9), (5, 1)]
    )
    flow = grid.power_flow(case, outages=[[], [0], [1], [3]], device=device)
    dead = [np.flatnonzero(each == 0).tolist() for each in flow.voltage]
    assert dead == [[7, 8], [1, 2, 3, 7, 8], [2, 3, 7, 8], [4, 7, 8]]
    assert_close(flow.voltage[:, [0, 5]], 1)


def test_an_island_is_led_at_a_setpoint_that_exists(device):
    case = made_of([REF, PQ, PQ], [(0, 1), (1, 2)], [(0, 9), (1, 9), (1, 1)])
    case.gen[1:, VG] = 1.02, 0
    flow = grid.power_flow(case, outages=[[0]], device=device)
    assert flow.ok.all()
    assert_close(abs(flow.voltage[0, 1]), 1.02)


def test_generator_outages_equal_units_out_of_service(device):
    case = grid.load("case24_ieee_rts")
    case.bus[:, [PD, QD]] *= 0.9
    outages = [[row] for row in range(len(case.gen))] + [[11, 12, 13], [8, 9, 10], [0, 0]]
    flow = grid.power_flow(case, generator_outages=outages, device=device)
    for rows, voltage in zip(outages, flow.voltage, strict=True):
        changed = grid.load(case)
        changed.gen[rows, GEN_STATUS] = 0
        assert_close(voltage, by_pypower(changed)[0])
    blackout = grid.power_flow(case, generator_outages=[range(len(case.gen))], device=device)
    assert not blackout.voltage.any()
    assert blackout.lost_load.tolist() == [pytest.approx(2565)]


def test_demand_and_generation_come_in_any_framework(case, kind, random):
    demand = (case.bus[:, PD] + 1j * case.bus[:, QD]) * random.uniform(0.5, 1.2, (5, 30))
    generation = case.gen[:, PG] * random.uniform(0.5, 1.2, (1, len(case.gen)))
    flow = grid.power_flow(case, demand=kind(demand), generation=generation, outages=[[7]])
    assert all(map(kind.owns, (flow.voltage, flow.ok, flow.lost_load, flow.branch_power)))
    np.testing.assert_equal(hotloop.to_host(flow.lost_load), demand[:, 25].real)
    case.gen[:, PG], case.branch[7, BR_STATUS] = generation, 0
    for i, load in enumerate(demand):
        case.bus[:, PD], case.bus[:, QD] = load.real, load.imag
        voltage, power = by_pypower(case)
        assert_close(hotloop.to_host(flow.voltage)[i], voltage)
        np.testing.assert_allclose(hotloop.to_host(flow.branch_power)[i], power, atol=1e-5)


def test_a_scenario_that_diverges_says_so_and_spoils_no_other(device, random):
    case = grid.load("case9")
    usual = case.bus[:, PD] + 1j * case.bus[:, QD]
    demand = usual * random.uniform(0.5, 1.2, (3000, 1))
    clean = grid.power_flow(case, demand=demand, device=device)
    demand[::7], demand[3, 0] = 9 * usual, np.nan
    flow = grid.power_flow(case, demand=demand, device=device)
    assert np.flatnonzero(~flow.ok).tolist() == sorted([3, *range(0, 3000, 7)])
    assert (flow.status[~flow.ok] == grid.Status.diverged).all()
    assert np.isnan(flow.voltage[~flow.ok]).all()
    assert np.isnan(flow.branch_power[~flow.ok]).all()
    np.testing.assert_equal(flow.voltage[flow.ok], clean.voltage[flow.ok])
    alone = grid.power_flow(case, demand=demand[[2999]], device=device)
    np.testing.assert_equal(alone.voltage[0], flow.voltage[2999])


def test_light_loads_on_a_case_near_collapse_get_the_high_voltages(device):
    case, shares = grid.load("case39"), np.linspace(0.41, 0.51, 11)
    case.bus[:, [PD, QD]] *= 1.22
    demand = np.outer(shares, case.bus[:, PD] + 1j * case.bus[:, QD])
    flow = grid.power_flow(case, demand=demand, device=device)
    for load, voltage in zip(demand, flow.voltage, strict=True):
        case.bus[:, PD], case.bus[:, QD] = load.real, load.imag
        assert_close(voltage, by_pypower(case)[0])


def test_no_voltage_at_a_bus_with_no_load_is_not_a_solution(device):
    case = made_of([REF, PQ], [(0, 1)], [(0, 9)])
    case.bus[1, [PD, QD, VM]] = 0, 0, 0.1
    assert abs(by_pypower(case)[0][1]) < 1e-6
    assert_close(grid.power_flow(case, device=device).voltage, 1)


def test_max_iter_and_tolerance_end_the_iteration(device):
    steps = grid.power_flow("case9", device=device).iterations[0]
    assert grid.power_flow("case9", max_iter=steps, device=device).ok
    assert not grid.power_flow("case9", max_iter=steps - 1, device=device).ok
    assert grid.power_flow("case9", tolerance=1e-2, device=device).iterations < steps


@pytest.mark.parametrize(("r", "x", "shift"), [(0.05, 0, 0), (1e-11, 1e-10, 0), (0.01, 0.05, 150)])
def test_lines_may_be_resistive_or_switches_or_turn_far(device, r, x, shift):
    case = made_of([REF, PQ, PQ, PQ], [(0, 1), (1, 2), (2, 3)], [(0, 9)])
    case.branch[1:, [BR_R, BR_X]] = r, x
    case.branch[0, SHIFT] = shift
    flow = grid.power_flow(case, device=device)
    assert abs(flow.voltage).min() > 0.95
    assert flow.branch_power[0, 2, 1] == pytest.approx(-10 - 2j, abs=1e-3)


def reactive_output(case, flow):
    sent = case.bus[:, QD].copy()
    np.add.at(sent, case.branch[:, :2].astype(int), flow.branch_power[0].imag)
    return sent


def test_a_generator_at_its_limit_gives_up_its_voltage(device):
    case = made_of([REF, PQ, PV], [(0, 1), (1, 2)], [(0, 9), (2, 9), (2, 9)])
    assert reactive_output(case, grid.power_flow(case, device=device))[2] > 3
    case.gen[1:, QMAX] = 1, 2
    flow = grid.power_flow(case, reactive_limits=True, device=device)
    assert reactive_output(case, flow)[2] == pytest.approx(3)
    case.bus[2, BUS_TYPE], case.gen[1:, QG] = PQ, (1, 2)
    assert_close(flow.voltage[0], by_pypower(case)[0])


def test_a_reference_at_its_limit_keeps_its_angle_and_cannot_be_the_last(device):
    case = made_of([REF, PQ, PV], [(0, 1), (1, 2)], [(0, 9), (2, 9)])
    case.bus[:, VA], case.gen[0, QMIN] = 20, 5
    flow = grid.power_flow(case, reactive_limits=True, device=device)
    assert reactive_output(case, flow)[0] == pytest.approx(5)
    assert np.degrees(np.angle(flow.voltage[0, 0])) == pytest.approx(20)
    case.gen[1, QMIN] = 5
    assert not grid.power_flow(case, reactive_limits=True, device=device).ok


def test_an_empty_batch_and_a_lone_bus(device):
    assert grid.power_flow("case9", outages=[], device=device).branch_power.shape == (0, 9, 2)
    lone = made_of([REF], [(0, 0)], [(0, 9)])
    lone.branch = lone.branch[:0]
    assert grid.power_flow(lone, device=device).voltage.tolist() == [[1]]


def test_a_flow_keeps_the_case_that_it_solved():
    case = grid.load("case9")
    flow, (_, power) = grid.power_flow(case), by_pypower(case)
    case.branch[:, BR_X] *= 2
    np.testing.assert_allclose(flow.branch_power[0], power, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"outages": [[0], [9]]}, IndexError, r"outages\[1\] has row 9, out of range for 9"),
        ({"outages": [[-1]]}, IndexError, "has row -1"),
        ({"generator_outages": [[3]]}, IndexError, "out of range for 3 generators"),
        ({"outages": [0, 1]}, TypeError, "a list of integer rows for each scenario"),
        ({"outages": [[1.0]]}, TypeError, "integer rows"),
        ({"outages": np.eye(9, dtype=bool)}, TypeError, "integer rows"),
        ({"outages": [[0]] * 2, "demand": np.ones((3, 9))}, ValueError, "outages has 2 scenarios"),
        ({"demand": np.ones(9)}, ValueError, r"demand must have shape \[batch, buses\]"),
        ({"demand": np.ones((2, 8))}, ValueError, r"demand must have shape \[2, 9\]"),
        ({"generation": np.ones((1, 3), complex)}, TypeError, "generation must be real"),
        ({"tolerance": np.nan}, ValueError, "tolerance must be finite"),
        ({"max_iter": -1}, ValueError, "max_iter must be 0 or more"),
        ({"device": "tpu"}, ValueError, "device must be"),
    ],
)
def test_a_bad_argument_is_named(options, error, words):
    with pytest.raises(error, match=words):
        grid.power_flow("case9", **options)


def test_an_edited_case_is_checked_again():
    case = grid.load("case9")
    case.branch[3, [BR_R, BR_X]] = 0
    with pytest.raises(ValueError, match=r"row 4 of mpc\.branch has no impedance"):
        grid.power_flow(case)
