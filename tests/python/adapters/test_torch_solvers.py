"""Gradients through curve fits and minimisations, against differences of whole solves."""

import numpy as np
import pytest
from scipy import special

pytestmark = pytest.mark.torch


def peak(x, height, centre, width, offset):
    return height * np.exp(-(((x - centre) / width) ** 2)) + offset


def check(torch, function, *inputs):
    leaves = [each.clone().requires_grad_() for each in inputs]
    assert torch.autograd.gradcheck(
        function, leaves, eps=1e-3, atol=2e-3, rtol=2e-3, fast_mode=True
    )


@pytest.fixture
def series(torch, device):
    x = torch.linspace(-2, 2, 14, dtype=torch.float64, device=device)
    return x, 9 * torch.exp(-(x**2)) + 3 + torch.randn(2, 3, 14, dtype=x.dtype, device=device) / 2


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"loss": "huber", "loss_scale": 0.6},
        {"loss": "cauchy", "loss_scale": 2},
        {
            "bounds": (-5, [99, 9, 0.8, 9]),
            "fixed": [False, True, False, False],
            "mask": [False, *[True] * 13],
        },
    ],
)
def test_a_fit_has_gradients_for_its_data(torch, series, options):
    from hotloop.torch import curve_fit

    def solve(x, y, sigma):
        result = curve_fit(peak, x, y, [8, 0.1, 0.7, 2], sigma=sigma, **options)
        assert result.ok.all()
        assert not result.stderr.requires_grad
        return result.params, result.cost

    check(torch, solve, *series, 1 + series[0] / 9)


def test_a_poisson_fit_of_special_functions_has_them_too(torch, series):
    from hotloop.torch import curve_fit

    def line(x, area, width, order):
        return area * special.voigt_profile(x, width, 0.3) + special.gamma(order) * torch.sqrt(
            x + 9
        )

    def solve(y):
        result = curve_fit(
            line, series[0], y, [20, 0.5, 2.5], loss="poisson", bounds=([0, 0, 1.6], 99)
        )
        return result.params, result.cost

    check(torch, solve, series[1] + 2)


def test_a_failed_fit_spoils_only_a_gradient_that_asks_for_it(torch, series):
    from hotloop.torch import curve_fit

    x, y = series[0], series[1][0].float()
    y[1] = torch.nan
    result = curve_fit(peak, x, y.requires_grad_(), np.float32([8, 0.1, 0.7, 2]))
    (of_good,) = torch.autograd.grad(result.params[result.ok].sum(), y, retain_graph=True)
    (of_all,) = torch.autograd.grad(result.params.sum(), y)
    assert not of_good[1].any()
    assert of_all[1].isnan().all()
    assert torch.equal(of_all[::2], of_good[::2])
    assert of_good[::2].all()


def test_a_fit_refuses_the_gradients_that_it_lacks(torch, series):
    from hotloop.torch import curve_fit

    x, y = series
    with pytest.raises(NotImplementedError, match="no gradient for bounds"):
        curve_fit(peak, x, y, [8, 0, 1, 2], bounds=(-x[-4:].requires_grad_(), None))
    with pytest.raises(NotImplementedError, match="no gradient for an x"):
        curve_fit(lambda x, a: a * (x - x[0]), x.requires_grad_(), y, [1])


@pytest.mark.parametrize("n", [5, 150])
@pytest.mark.parametrize(
    "options", [{}, {"bounds": (-0.3, 0.4)}, {"sizes": [2, 5, 0]}, {"line_search": "parallel"}]
)
def test_a_minimum_has_gradients_for_its_arguments(torch, device, n, options):
    from hotloop.torch import minimize

    def chain(x, goals, power, stiffness):
        return (x - goals).cosh().sum(-1) + stiffness * (x.diff() ** power).sum(-1)

    def solve(goals, stiffness):
        result = minimize(
            chain, torch.zeros_like(goals), (goals, 2, stiffness), gtol=1e-11, ftol=0, **options
        )
        assert result.ok.all()
        return result.x, result.fun

    goals = torch.randn(3, n, dtype=torch.float64, device=device)
    check(torch, solve, goals, goals.new_tensor(0.7))


def test_scale_serves_the_gradient_of_many_unlike_variables(torch, device):
    from hotloop.torch import minimize

    scale = torch.logspace(-2, 2, 129, dtype=torch.float64, device=device)
    goal = torch.ones_like(scale, requires_grad=True)
    result = minimize(
        lambda x, goal: (x / scale - goal).square().sum(-1), scale * 0, (goal,), scale=scale
    )
    (result.x / scale).sum().backward()
    torch.testing.assert_close(goal.grad, torch.ones_like(goal))


def test_what_the_objective_closes_over_is_constant(torch, device):
    from hotloop.torch import minimize

    goal, hidden = (torch.ones(2, device=device, requires_grad=True) for _ in range(2))
    result = minimize(
        lambda x, goal: (x - goal * hidden).square().sum(-1), goal.detach() * 0, args=(goal,)
    )
    result.x.sum().backward()
    torch.testing.assert_close(goal.grad, torch.ones_like(goal))
    assert hidden.grad is None
