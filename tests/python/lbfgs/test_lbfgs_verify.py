"""`ok` means a minimum, in any units; and objectives that are traced from Python."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hotloop import lbfgs, to_device, to_host
from hotloop.lbfgs import Objective, Status

TIMES = np.arange(1, 17) * 10.0
B_VALUES = np.array([0, 10, 20, 30, 50, 80, 100, 150, 200, 400, 600, 800, 1000.0])


def decay_error(x, signal):
    return np.sum((x[0] * np.exp(-TIMES / x[1]) - signal) ** 2)


def diffusion(signal, share, fast, slow):
    return signal * (share * np.exp(-B_VALUES * fast) + (1 - share) * np.exp(-B_VALUES * slow))


DECAY = Objective.trace(decay_error)
DIFFUSION = Objective.trace(lambda x, y: np.sum((diffusion(*x) - y) ** 2))


@pytest.fixture
def minimize(device):
    def run(objective, x0, data, **options):
        there = (to_device(each, device) for each in (x0, data.astype(x0.dtype)))
        result = lbfgs.minimize(objective, next(there), data=next(there), **options)
        return lbfgs.Result(*map(to_host, vars(result).values()))

    return run


@pytest.mark.parametrize("amplitude", [1, 1e-4, 1e-6, 1e-20, 1e8])
def test_a_decay_of_any_amplitude_gives_the_same_answer(minimize, amplitude):
    start, signal = np.array([amplitude, 80.0]), amplitude * np.exp(-TIMES / 150)
    result = minimize(DECAY, start, signal)
    assert result.ok
    assert_allclose(result.x, [amplitude, 150], rtol=1e-5)
    unverified = minimize(DECAY, start, signal, verify=False)
    assert (unverified.x[1] < 81) == (amplitude <= 1e-4)


@pytest.mark.parametrize("noise", [0, 0.01])
@pytest.mark.parametrize(
    ("dtype", "amplitude"), [("f8", 1e-4), ("f8", 1e-6), ("f8", 1e-9), ("f4", 1e-3), ("f4", 1e-4)]
)
def test_a_faint_decay_is_found_from_a_start_of_one(minimize, random, dtype, amplitude, noise):
    decay = Objective.trace(lambda x, y: np.sum((x[0] * np.exp(-x[1] * TIMES / 40) - y) ** 2))
    rates = random.uniform(0.5, 2, (200, 1))
    signal, ones = random.normal(np.exp(-rates * TIMES / 40), noise), np.ones((200, 2), dtype)
    wanted = minimize(decay, ones.astype(float), signal).x * [amplitude, 1]
    result = minimize(decay, ones, amplitude * signal, bounds=(0, None))
    assert result.ok.all()
    assert_allclose(result.x, wanted, rtol=0.02)


@pytest.mark.parametrize("n", [2, 3, 6])
def test_a_minimum_of_zero_at_zero_is_verified_soon(minimize, random, n):
    bowl = Objective.trace(lambda x, stiffness: np.sum(x * x * (stiffness / 2 + x * x / 4)))
    start, stiffness = random.uniform(1, 3, (100, n)), np.linspace(1, 30, n)
    ours, before = (minimize(bowl, start, stiffness, gtol=1e-3, verify=v) for v in (True, False))
    assert ours.ok.all()
    assert (ours.fun <= before.fun).all()
    # A batch with a callback takes as many rounds as its slowest problem.
    assert ours.evaluations.max() <= 2 * before.evaluations.max()


@pytest.mark.parametrize("search", ["wolfe", "parallel", "none"])
@pytest.mark.parametrize("n", [3, 40, 3000])
def test_a_callbacks_variables_may_have_any_units(device, random, n, search):
    units = 10.0 ** random.uniform(4, 5, n)

    def bowl(x):
        away = to_host(x) / units - 1
        values = (away**2).sum(-1) / 1e9, 2 * away / units / 1e9
        return tuple(to_device(each, device) for each in values)

    start = to_device(np.zeros((2, n)), device)
    result = lbfgs.minimize(bowl, start, line_search=search)
    assert to_host(result.ok).all()
    assert_allclose(to_host(result.x) / units, 1, rtol=1e-3)


def test_two_exponentials_in_float32_reach_the_floor_of_their_basin(minimize, random):
    truth = random.uniform([500, 0.05, 0.01, 0.0005], [1500, 0.35, 0.08, 0.002], (2000, 4))
    y = random.normal(diffusion(*truth.T[..., None]), 10)
    start = np.c_[y[:, 0], np.tile([0.1, 0.02, 0.001], (len(y), 1))].astype("f4")
    bounds = [0, 0, 0.005, 0], [np.inf, 1, 0.3, 0.004]

    def share_too_high(result):
        options = {"bounds": bounds, "scale": [1e3, 0.1, 0.02, 0.001], "gtol": 0}
        floor = minimize(DIFFUSION, result.x.astype(float), y, **options).fun
        return (result.ok & (result.fun > 1.01 * floor)).mean()

    result = minimize(DIFFUSION, start, y, bounds=bounds)
    assert result.ok.mean() > 0.995
    assert share_too_high(result) < 0.02
    assert share_too_high(minimize(DIFFUSION, start, y, bounds=bounds, verify=False)) > 0.3


def test_zero_tolerances_converge_at_the_limit_of_rounding(minimize, random):
    signal, start = random.normal(np.exp(-TIMES / 150), 0.01, (50, 16)), np.tile([1, 80.0], (50, 1))
    options = {"scale": [1, 80], "gtol": 0, "ftol": 0}
    result, unverified = (
        minimize(DECAY, start, signal, verify=v, **options) for v in (True, False)
    )
    assert result.ok.all()
    assert (unverified.status == Status.stalled).mean() > 0.5
    assert_allclose(result.x, unverified.x, rtol=1e-7)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_a_gpu_goes_back_to_the_callers_units_as_a_cpu_does(gpu, random, dtype):
    stiffness = random.uniform(1, 30, 559).astype(dtype)
    start = random.uniform(1, 3, (8, 559)).astype(dtype)

    def evaluations_on(device):
        def bowl(x):
            x = to_host(x)
            values = (x * x * (stiffness / 2 + x * x / 4)).sum(-1), x * (stiffness + x * x)
            return tuple(to_device(each, device) for each in values)

        result = lbfgs.minimize(bowl, to_device(start, device), history=6, gtol=1e-3, ftol=0)
        return to_host(result.evaluations).sum()

    assert evaluations_on("cuda") == pytest.approx(evaluations_on("cpu"), rel=0.04)


def test_conditions_are_counted_as_numpy_counts_them(minimize):
    def counts(data):
        good = data > 0
        return np.sum(good), good.sum(), np.mean(good), good.mean(), np.cumsum(good)[2]

    objective = Objective.trace(lambda x, data: np.sum((x - counts(data)) ** 2))
    data = np.array([1.0, 2, 3, -1])
    assert_allclose(minimize(objective, np.zeros(5), data).x, counts(data), atol=1e-5)


def test_a_right_answer_stands_as_it_was(minimize, random):
    valley = Objective.trace(lambda x, c: 1 + 10 * (x[1] - x[0] ** 2) ** 2 + (c[0] - x[0]) ** 2)
    start, centres = random.normal(size=(200, 2)), random.uniform(1, 2, (200, 1))
    for most in (1000, 15):
        ours, before = (
            minimize(valley, start, centres, verify=v, max_iter=most) for v in (True, False)
        )
        assert before.ok.any()
        assert ours.ok[before.ok].all()
        assert_allclose(ours.x[before.ok], before.x[before.ok], atol=1e-4)
        assert ours.iterations.max() <= most
        assert_array_equal(ours.grad_norm[ours.ok] <= 1e-5, True)


def test_many_variables_at_a_minimum_of_zero_stay_converged(minimize, random):
    valleys = Objective.trace(
        lambda x, _: np.sum(100 * (x[1::2] - x[::2] ** 2) ** 2 + (1 - x[::2]) ** 2)
    )
    start = random.normal(size=(1000, 64))
    ours, before = (minimize(valleys, start, np.zeros(1), verify=v) for v in (True, False))
    assert ours.ok.all()
    assert ours.evaluations.sum() <= 1.25 * before.evaluations.sum()


def test_a_traced_objective_takes_vectors_and_matrices(minimize, random):
    def error(x, data):
        turn = np.array([[np.cos(x[0]), -np.sin(x[0])], [np.sin(x[0]), np.cos(x[0])]])
        before, after = data.reshape(2, 2, -1)
        misses = np.linalg.norm(turn @ before + x[1:3, None] - after, axis=0)
        rest = np.where(x[3:] > 0, x[3:] - 2, np.tanh(x[3:]) - 2)
        return np.mean(misses**2) + rest.dot(rest) + np.maximum(np.max(abs(x)) - 9, 0)

    objective, points = Objective.trace(error), random.normal(size=(2, 5))
    moved = np.array([[0.6, -0.8], [0.8, 0.6]]) @ points + [[1], [-2]]
    for n in (4, 40):
        result = minimize(objective, np.zeros(n), np.stack([points, moved]).ravel())
        assert result.ok
        assert_allclose(result.x, [math.atan2(0.8, 0.6), 1, -2, *[2] * (n - 3)], atol=1e-4)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x, _: math.sin(x[0]), r"(?s)test_lbfgs_verify.py.*np.exp for math.exp"),
        (lambda x, _: x * x, "must return one number"),
        (lambda x, data: x[0] - data[0], "out of bounds"),
    ],
)
def test_an_objective_that_cannot_be_traced_is_refused(function, words):
    with pytest.raises(lbfgs.TraceError, match=words):
        lbfgs.minimize(Objective.trace(function), np.zeros(2))


def test_dual_numbers_have_the_newer_functions(minimize):
    objective = Objective("""
        template <class Number> Number objective(const Number* x, Problem) {
          const Number misses[] = {exp2(x[1]) - 8, fmod(x[2], 2) - 0.5, fmod(7, x[3]) - 1,
                                   copysign(x[4], -1) + 2};
          Number sum = lgamma(x[0]) + (isnan(x[0]) ? 1 : 0);
          for (const Number& miss : misses) sum += miss * miss;
          return sum;
        }""")
    result = minimize(objective, np.array([2, 2.9, 4.6, 2.95, 1.9]), np.zeros(1), scale=0.1)
    assert_allclose(result.x, [1.4616321449683623, 3, 4.5, 3, 2], atol=1e-5)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(("n", "floor", "size"), [(559, 0, 1), (2028, 0, 1), (559, 1e-3, 1e-10)])
def test_verifying_does_not_spoil_many_well_scaled_variables(device, random, dtype, n, floor, size):
    stiffness = random.uniform(1, 30, n).astype(dtype)

    def bowl(x):
        x = to_host(x)
        values = (x * x * (stiffness / 2 + x * x / 4)).sum(-1) + floor, x * (stiffness + x * x)
        return tuple(to_device(size * each, device) for each in values)

    start = to_device(random.uniform(1, 3, (8, n)).astype(dtype), device)
    result = lbfgs.minimize(bowl, start, history=6, gtol=1e-3, ftol=0)
    assert to_host(result.ok).all()
    assert to_host(result.evaluations).max() < 300
    assert np.abs(to_host(result.x)).max() < 2e-3
