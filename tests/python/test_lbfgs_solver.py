"""Solver, the options, the shifting buffers, and the PyTorch forms."""

import numpy as np
import pytest
import scipy.optimize

import hotloop
from hotloop import lbfgs, to_host


def bowl(x):
    weights = np.arange(1, x.shape[-1] + 1)
    return ((x - 3) ** 2 * weights).sum(-1), 2 * (x - 3) * weights


def drive(solver, kind):
    while not to_host(solver.done):
        solver.tell(*map(kind, bowl(to_host(solver.ask()))))


@pytest.mark.parametrize("line_search", ["wolfe", "parallel", "none"])
def test_ask_and_tell(kind, random, line_search):
    solver = lbfgs.Solver(kind(random.normal(size=(5, 4))), line_search=line_search)
    assert kind.owns(solver.ask())
    assert solver.ask().shape == ((5, 5, 4) if line_search == "parallel" else (5, 4))
    assert (to_host(solver.result().status) == lbfgs.Status.running).all()
    drive(solver, kind)
    assert to_host(solver.result().ok).all()
    np.testing.assert_allclose(to_host(solver.result().x), 3, atol=1e-5)
    np.testing.assert_allclose(to_host(solver.ask()), 3, atol=1e-5)


def test_problems_are_reset_one_by_one(kind):
    solver = lbfgs.Solver(kind(np.zeros((3, 2))), bounds=(-1, 9))
    done = solver.done
    drive(solver, kind)
    first = to_host(solver.result().evaluations)
    solver.reset(kind(np.full((3, 2), 20.0)), kind([False, False, False]))
    assert to_host(done)
    solver.reset(kind(np.full((3, 2), 20.0)), kind([False, True, False]))
    assert not to_host(done)
    np.testing.assert_allclose(to_host(solver.ask())[:, 0], [3, 9, 3], atol=1e-5)
    drive(solver, kind)
    assert to_host(solver.result().ok).all()
    assert (to_host(solver.result().evaluations)[::2] == first[::2]).all()


def test_a_refused_evaluation_leaves_the_solver_usable():
    solver = lbfgs.Solver(np.zeros((3, 2)))
    f, g = bowl(solver.ask())
    with pytest.raises(ValueError, match=r"g must have shape \[3, 2\], got \[2, 3\]"):
        solver.tell(f, g.T)
    with pytest.raises(ValueError, match=r"out must be float64 of shape \[3, 2\]"):
        solver.ask(out=np.zeros(6))
    solver.tell(f, g)
    with pytest.raises(RuntimeError, match="since the last ask"):
        solver.tell(f, g)
    drive(solver, np.array)
    np.testing.assert_array_equal(solver.result().x, lbfgs.minimize(bowl, np.zeros((3, 2))).x)


def test_scale_and_sizes_may_be_lists(kind):
    result = lbfgs.minimize(
        lambda x: tuple(map(kind, bowl(to_host(x)))),
        kind(np.zeros((2, 3))),
        scale=[1, 2, 0.5],
        sizes=[3, 1],
    )
    np.testing.assert_allclose(to_host(result.x), [[3, 3, 3], [3, 0, 0]], atol=1e-5)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"tol": 1}, TypeError, "there is no option 'tol'"),
        ({"line_search": "armijo"}, ValueError, "must be one of 'wolfe', 'parallel', 'none'"),
        ({"line_search": "parallel", "step_lengths": []}, ValueError, "must not be empty"),
        ({"line_search": "parallel", "step_lengths": 1}, TypeError, "must be a sequence"),
        ({"scale": [1, 0]}, ValueError, "scale of problem 0"),
        ({"sizes": [1.0, 2.0]}, TypeError, "sizes must be int32 or int64"),
        ({"data": [1]}, TypeError, "data is for an Objective"),
    ],
)
def test_bad_options_are_refused(options, error, words):
    with pytest.raises(error, match=words):
        lbfgs.minimize(bowl, np.zeros((2, 2)), **options)


def powell(x):
    a, b, c, d = x
    return (a + 10 * b) ** 2 + 5 * (c - d) ** 2 + (b - 2 * c) ** 4 + 10 * (a - d) ** 4


def wood(x):
    a, b, c, d = x
    coupling = 10.1 * ((b - 1) ** 2 + (d - 1) ** 2) + 19.8 * (b - 1) * (d - 1)
    return 100 * (b - a * a) ** 2 + (1 - a) ** 2 + 90 * (d - c * c) ** 2 + (1 - c) ** 2 + coupling


def beale(x):
    return sum((y - x[0] * (1 - x[1] ** k)) ** 2 for k, y in ((1, 1.5), (2, 2.25), (3, 2.625)))


def quadratic(x):
    matrix = np.random.default_rng(0).normal(size=(24, 20))
    return ((matrix @ x - 2) ** 2).sum(0)


STANDARD = [
    (scipy.optimize.rosen, [-1.2, 1] * 5, None),
    (scipy.optimize.rosen, [-1.2, 0.4] * 3, (-1.5, 0.8)),
    (powell, [3, -1, 0, 1], None),
    (wood, [-3, -1, -3, -1], None),
    (beale, [1, 1], None),
    (quadratic, [0] * 20, (-0.3, 0.3)),
]


def evaluations_beside_scipy(function, starts, box):
    def one(x):  # The gradient by complex steps, which is exact.
        values = function(x[:, None] + 1e-100j * np.eye(len(x)))
        return values[0].real, values.imag * 1e100

    settings = {"jac": True, "method": "L-BFGS-B", "options": {"ftol": 0}}
    settings["bounds"] = box and [box] * starts.shape[1]
    theirs = [scipy.optimize.minimize(one, x0, **settings) for x0 in starts]
    ours = lbfgs.minimize(
        lambda x: tuple(map(np.array, zip(*map(one, x), strict=True))), starts, bounds=box
    )
    assert ours.ok.all()
    assert np.median(ours.fun) <= np.median([each.fun for each in theirs]) + 1e-6
    return ours.evaluations.sum(), sum(each.nfev for each in theirs)


def test_standard_functions_cost_about_what_scipy_pays_overall(random):
    counts = [
        evaluations_beside_scipy(function, start + random.normal(0, 0.05, (10, len(start))), box)
        for function, start, box in STANDARD
    ]
    ours, theirs = np.sum(counts, axis=0)
    assert ours <= 1.3 * theirs


def test_shifted_buffers(kind):
    # f = 2 x^2, from 5 to 3.
    rho, Y, S = kind(np.zeros((2, 1, 1))), kind(np.zeros((2, 1, 1))), kind(np.zeros((2, 1, 1)))
    x, g, x_prev, g_prev, d = (kind([[value]]) for value in (3.0, 12.0, 5.0, 20.0, 0.0))
    assert lbfgs.shifted.step(d, rho, Y, S, x, g, x_prev, g_prev, 0.1) is d
    assert [to_host(each).ravel().tolist() for each in (d, rho, Y, S, x_prev)] == [
        [-3],
        [0, 1 / 16],
        [0, -8],
        [0, -2],
        [3],
    ]
    lbfgs.shifted.update(rho, Y, S, kind([[1.0]]), kind([[4.0]]), x_prev, g_prev)
    assert to_host(lbfgs.shifted.direction(d, rho, Y, S, g_prev, 0.0)).item() == -1
    assert to_host(lbfgs.shifted.push_rho(d, rho, g_prev, x_prev)).item() == 0.25
    assert to_host(rho).ravel().tolist() == [1 / 16, 0.25]


@pytest.mark.torch
@pytest.mark.parametrize("line_search", ["wolfe", "parallel"])
def test_autograd_supplies_the_gradient(torch, device, line_search):
    import hotloop.torch

    weight = torch.tensor([1.0, 4.0], device=device, requires_grad=True)
    goals, squared = torch.randn(6, 2, device=device), weight * weight
    with torch.inference_mode():
        result = hotloop.torch.minimize(
            lambda x: (squared * (x - goals) ** 2).sum(-1),
            torch.zeros(6, 2, device=device),
            line_search=line_search,
        )
    assert result.ok.all()
    torch.testing.assert_close(result.x, goals, atol=1e-4, rtol=0)
    assert weight.grad is None


@pytest.mark.torch
@pytest.mark.parametrize(
    ("fun", "words"),
    [(lambda x: x.sum(), "one value for each problem"), (lambda x: x.detach().sum(1), "no path")],
)
def test_a_function_that_autograd_cannot_serve_is_refused(torch, fun, words):
    import hotloop.torch

    with pytest.raises(ValueError, match=words):
        hotloop.torch.minimize(fun, torch.zeros(3, 2))


@pytest.mark.torch
@pytest.mark.usefixtures("gpu")
@pytest.mark.parametrize("n", [4, 5000])
def test_a_solver_and_a_compiled_objective_are_captured(torch, n):
    goals, x0 = torch.zeros(3, n, device="cuda"), torch.zeros(3, n, device="cuda")
    objective = lbfgs.Objective(
        "template <class S> S objective(const S* x, Problem p) { return cosh(x[0] - p.data[0]); }"
    )
    solver = lbfgs.Solver(x0)
    lbfgs.minimize(objective, x0[:, :1], data=goals)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        solver.reset(x0)
        for _ in range(12):
            miss = solver.ask() - goals
            solver.tell(miss.square().sum(1), 2 * miss)
        stepped, whole = solver.result(), lbfgs.minimize(objective, x0[:, :1], data=goals)
    for _ in range(2):
        goals.normal_()
        graph.replay()
        hotloop.synchronize()
        assert solver.done
        torch.testing.assert_close(stepped.x, goals, atol=1e-4, rtol=0)
        torch.testing.assert_close(whole.x, goals[:, :1], atol=2e-3, rtol=0)
