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
        ({"bounds": (0, [1, 2, 3])}, ValueError, "upper must broadcast"),
        ({"sizes": [1.0, 2.0]}, TypeError, "sizes must be int32 or int64"),
        ({"data": [1]}, TypeError, "data is for an Objective"),
    ],
)
def test_bad_options_are_refused(options, error, words):
    with pytest.raises(error, match=words):
        lbfgs.minimize(bowl, np.zeros((2, 2)), **options)


def exponential(x):
    with np.errstate(all="ignore"):
        return (np.exp(x) - 2 * x).sum(-1), np.exp(x) - 2


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("line_search", ["wolfe", "parallel", "none"])
@pytest.mark.parametrize("scale", [None, [1, 1e-6, 30]])
def test_pairs_or_a_scale_that_freeze_the_search_do_not_pass_for_convergence(
    random, dtype, line_search, scale
):
    x0 = random.normal(0, 10, (100, 3)).astype(dtype)
    result = lbfgs.minimize(exponential, x0, line_search=line_search, scale=scale, max_iter=300)
    assert line_search == "none" or result.ok.mean() >= 0.9  # With no search, most diverge.
    np.testing.assert_allclose(result.x[result.ok], np.log(2), atol=5e-3)


@pytest.mark.parametrize("step", [1, 0.1])
def test_with_no_search_float32_still_converges_where_gtol_is_out_of_reach(random, step):
    weights, goals = np.array([300, 1000], "f4"), random.uniform(1, 2, (50, 2))

    def steep(x):
        return (1 + (weights * (x - goals) ** 2).sum(-1)).astype("f4"), (
            2 * weights * (x - goals)
        ).astype("f4")

    result = lbfgs.minimize(
        steep, np.zeros((50, 2), "f4"), line_search="none", step=step, max_step=0.5
    )
    assert result.ok.all()
    np.testing.assert_allclose(result.x, goals, atol=1e-4)


@pytest.mark.parametrize(("start", "goal"), [(1e8, 3e7), (0, 1e9)])
def test_the_parallel_search_lengthens_steps_that_are_too_short(start, goal):
    def far(x):
        return ((x - goal) ** 2).sum(-1), 2 * (x - goal)

    result = lbfgs.minimize(far, np.array([start], "f4"), line_search="parallel", max_iter=30)
    assert result.ok
    assert result.x == pytest.approx([goal])


def test_neither_a_nan_start_nor_an_overflow_leaves_the_bounds():
    def watched(x):
        assert ((x >= -1) & (x <= 86)).all()
        return exponential(x)

    result = lbfgs.minimize(watched, np.array([[np.nan], [85]], "f4"), bounds=([-1], 86), scale=100)
    assert result.status.tolist() == [lbfgs.Status.not_finite, lbfgs.Status.converged]


def test_a_badly_scaled_fit_reaches_its_parameters():
    t, truth = np.linspace(50, 125, 16), np.array([5.6e-3, 6181.0, 345.0])

    def squares(points):
        a, b, c = points[0]
        with np.errstate(all="ignore"):
            curve = a * np.exp(b / (t + c))
            miss = curve - truth[0] * np.exp(truth[1] / (t + truth[2]))
            slopes = curve * [np.full_like(t, 1 / a), 1 / (t + c), -b / (t + c) ** 2]
            return (miss @ miss)[None], 2 * (slopes @ miss)[None]

    x0 = np.array([0.02, 4000, 250])
    result = lbfgs.minimize(squares, x0, scale=x0, gtol=0, ftol=0, max_iter=3000)
    np.testing.assert_allclose(result.x, truth, rtol=1e-6)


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


def evaluations_beside_scipy(function, starts, box, verify):
    def one(x):  # The gradient by complex steps, which is exact.
        values = function(x[:, None] + 1e-100j * np.eye(len(x)))
        return values[0].real, values.imag * 1e100

    settings = {"jac": True, "method": "L-BFGS-B", "options": {"ftol": 0}}
    settings["bounds"] = box and [box] * starts.shape[1]
    theirs = [scipy.optimize.minimize(one, x0, **settings) for x0 in starts]
    ours = lbfgs.minimize(
        lambda x: tuple(map(np.array, zip(*map(one, x), strict=True))),
        starts,
        bounds=box,
        verify=verify,
    )
    assert ours.ok.all()
    assert np.median(ours.fun) <= np.median([each.fun for each in theirs]) + 1e-6
    return ours.evaluations.sum(), sum(each.nfev for each in theirs)


@pytest.mark.parametrize(("verify", "most"), [(False, 1.3), (True, 1.7)])
def test_standard_functions_cost_about_what_scipy_pays_overall(random, verify, most):
    counts = [
        evaluations_beside_scipy(
            function, start + random.normal(0, 0.05, (10, len(start))), box, verify
        )
        for function, start, box in STANDARD
    ]
    ours, theirs = np.sum(counts, axis=0)
    assert ours <= most * theirs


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
