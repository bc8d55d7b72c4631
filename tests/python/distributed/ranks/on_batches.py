import dataclasses

import numpy as np
import pytest
import torch

from hotloop import distributed, fit, grid, lbfgs, sparse

N = 12


def assert_same_bits(got, expected):
    for field in dataclasses.fields(expected):
        ours, theirs = getattr(got, field.name), getattr(expected, field.name)
        assert type(ours) is type(theirs)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def systems(batch, dtype):
    pattern = np.abs(np.subtract.outer(range(N), range(N))) <= 1
    rows, columns = pattern.nonzero()
    typical = np.where(rows == columns, 4.0, -1.0)
    plan = sparse.analyze(np.r_[0, pattern.sum(1).cumsum()], columns, typical)
    values = torch.tensor(typical).to(dtype) * (
        1 + torch.rand(batch, len(typical), dtype=dtype) / 9
    )
    return plan, values, torch.randn(batch, 2, N, dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64])
@pytest.mark.parametrize("batch", [0, 2, 50])
def test_solves_equal_one_process(world, batch, dtype):
    plan, values, rhs = systems(batch, dtype)
    values[1:2] = 0
    for part in (world.part(batch), distributed.my_part(batch)):
        got = distributed.solve(plan, values[part], rhs[part], transpose=True)
        assert_same_bits(got, plan.solve(values, rhs, transpose=True))
        assert got.ok.tolist() == [i != 1 for i in range(batch)]


def test_numpy_comes_back_as_numpy(world):
    if world.on_gpu:
        pytest.skip("NumPy is on the CPU")
    plan, values, rhs = systems(9, torch.float32)
    values, rhs, part = values.numpy(), rhs[:1].numpy(), world.part(9)
    assert_same_bits(distributed.solve(plan, values[part], rhs), plan.solve(values, rhs))


def valley(x):
    a, b = x.unbind(-1)
    bend = b - a * a
    return 100 * bend * bend + (1 - a) * (1 - a), torch.stack(
        [2 * (a - 1) - 400 * a * bend, 200 * bend], -1
    )


def test_minimisations_equal_one_process(world):
    x0, part = 4 * torch.rand(30, 2) - 2, world.part(30)
    x0[7] = torch.nan
    got = distributed.minimize(valley, x0[part], gtol=1e-3, bounds=(-2, 2))
    assert_same_bits(got, lbfgs.minimize(valley, x0, gtol=1e-3, bounds=(-2, 2)))
    assert got.ok.tolist() == [i != 7 for i in range(30)]


def test_a_compiled_objective_gets_its_ranks_data(world):
    bowl = lbfgs.Objective("""
        template <class Number>
        Number objective(const Number* x, Problem problem) {
          return pow(x[0] - problem.data[0], 2) + 3 * pow(x[1] - problem.data[1], 2);
        }
    """)
    x0, centres, part = torch.zeros(11, 2), torch.randn(11, 2), world.part(11)
    got = distributed.minimize(bowl, x0[part], data=centres[part])
    assert_same_bits(got, lbfgs.minimize(bowl, x0, data=centres))
    torch.testing.assert_close(got.x, centres, rtol=0, atol=1e-4)


@pytest.mark.parametrize("count", [2, 41])
def test_curve_fits_equal_one_process(world, count):
    def decay(t, amplitude, time):
        return amplitude * np.exp(-t / time)

    t, part = torch.arange(12.0), world.part(count)
    y = 5 * torch.exp(-t / 4) + torch.randn(count, 3, 12) / 10
    y[1, 0] = torch.nan
    got = distributed.curve_fit(decay, t, y[part], [1, 1])
    assert_same_bits(got, fit.curve_fit(decay, t, y, [1, 1]))
    assert got.ok.sum() == 3 * count - 1
    with pytest.raises(ValueError, match=r"y must be \[fits"):
        distributed.curve_fit(decay, t, y[0, 0] if world.last else y, [1, 1])


def test_a_failure_on_one_rank_raises_on_all(world):
    def failing(x):
        if world.last:
            raise KeyError("missing")
        return valley(x)

    with pytest.raises(KeyError if world.last else RuntimeError, match="missing"):
        distributed.minimize(failing, torch.zeros(3, 2))
    plan, values, rhs = systems(3, torch.float64)
    with pytest.raises(ValueError, match="values must have"):
        distributed.solve(plan, values[:, 1:] if world.last else values, rhs)
    if world.size > 1:
        with pytest.raises(ValueError, match="called something else"):
            distributed.solve(plan, values, rhs[:, :1] if world.last else rhs)


@pytest.mark.parametrize(
    "scenarios",
    [
        {},
        {"outages": []},
        {"outages": [[9]]},
        {"outages": [[9]], "generator_outages": [[1], [], [0]]},
    ],
)
def test_a_study_equals_one_process(world, scenarios):
    case = grid.load("case30")
    case.bus[:, 2:4] *= 1.2
    options = {"reactive_limits": True, "device": world.device, **scenarios}
    got, expected = distributed.contingencies(case, **options), grid.contingencies(case, **options)
    assert len(expected.violations)
    np.testing.assert_equal(vars(got), vars(expected))
    assert got.violations.kind[0] == "overload"


def test_ranks_must_agree_on_the_study(world):
    with pytest.raises(IndexError, match=r"outages\[2\] has row 9"):
        distributed.contingencies("case9", [[0], [1], [9 if world.last else 2]])
    if world.size > 1:
        with pytest.raises(ValueError, match="called something else"):
            distributed.contingencies("case9", [[world.rank]])
