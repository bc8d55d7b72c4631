"""Steps with a full history, each storing a fresh pair, and whole solves. All in float32."""

import importlib.util
import itertools
import os
import tempfile
import time
import uuid
from collections.abc import Iterator
from functools import partial
from unittest import mock

import numpy as np
import scipy.optimize
import torch

from bench.harness import Bench, Case, Timings, require
from hotloop import lbfgs

_GPU_SIZES = (
    (16_384, 175, 15),
    (512, 175, 15),
    (32, 175, 15),
    (32_768, 7, 6),
    (4, 112, 27),
    (1, 1_048_576, 20),
)
_CPU_SIZES = ((16_384, 175, 15), (32_768, 7, 6), (1, 1_048_576, 20))
# As many as a timed graph has calls, so that a replay starts from a different point than it ends.
_POINTS = 32
_SOLVE_SIZES = ((65_536, 8), (4_096, 128))
_SOLVE_OPTIONS: lbfgs.Options = {"history": 10, "gtol": 1e-3, "ftol": 0}
# Evaluations in a Solver's graph. More of them wait for the device less often, but overshoot.
_ROUNDS = 16

VALLEYS = lbfgs.Objective("""
T objective(const T* x, T* g, Problem, Lanes lanes) {
  T f = 0;
  for (const int pair : lanes.share(n / 2)) {
    const T a = x[2 * pair], valley = x[2 * pair + 1] - a * a;
    f += 100 * valley * valley + (1 - a) * (1 - a);
    g[2 * pair] = -400 * valley * a - 2 * (1 - a);
    g[2 * pair + 1] = 200 * valley;
  }
  return lanes.sum(f);
}
""")


def two_loop(s: torch.Tensor, y: torch.Tensor, rho: torch.Tensor, g: torch.Tensor) -> torch.Tensor:
    """The recursion alone, over pairs [m, B, n] with the newest last."""
    alphas = []
    for i in reversed(range(len(s))):
        alphas.append(rho[i] * (s[i] * g).sum(-1, keepdim=True))
        g = torch.addcmul(g, alphas[-1], y[i], value=-1)
    g = g / (rho[-1] * (y[-1] * y[-1]).sum(-1, keepdim=True))
    for i in range(len(s)):
        g = torch.addcmul(g, alphas.pop() - rho[i] * (y[i] * g).sum(-1, keepdim=True), s[i])
    return -g


def step(bench: Bench, batch: int, n: int, m: int, *, shifted: bool = False) -> Timings:
    # Random points on a convex quadratic, so that every pair has positive curvature.
    x = torch.randn(_POINTS, batch, n)
    g = x * (1 + 4 * torch.rand(batch, n))
    d = torch.empty(batch, n)
    points = itertools.cycle(list(zip(x, g, strict=True)))
    if shifted:
        buffers = torch.zeros(m, batch), torch.zeros(m, batch, n), torch.zeros(m, batch, n)
        previous = x[-1].clone(), g[-1].clone()
    else:
        history = lbfgs.History(x[-1], g[-1], history=m)

    def next_step() -> None:
        point, gradient = next(points)
        if shifted:
            lbfgs.shifted.step(d, *buffers, point, gradient, *previous, 0.01)
        else:
            history.step(point, gradient, out=d)

    for _ in range(_POINTS):
        next_step()
    s, y = x[-m - 1 :].diff(dim=0), g[-m - 1 :].diff(dim=0)
    rho = 1 / (s * y).sum(-1, keepdim=True)
    expected = two_loop(s.double(), y.double(), rho.double(), g[-1].double())
    require(((d - expected).norm(dim=1) <= 1e-4 * expected.norm(dim=1)).all(), "direction")

    peers = {}
    if bench.with_peers:
        peers["PyTorch two-loop"] = bench.time_in_graph(lambda: two_loop(s, y, rho, g[-1]))
    return Timings(bench.time_in_graph(next_step), peers)


def valleys(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    a, b = x[:, 0::2], x[:, 1::2]
    valley, miss = b - a * a, 1 - a
    g = torch.stack([-400 * valley * a - 2 * miss, 200 * valley], dim=2).flatten(1)
    return (100 * valley * valley + miss * miss).sum(1), g


def require_converged(result: lbfgs.Result) -> None:
    require(result.ok.all(), "every problem converges")
    # The solver saw this gradient rounded to float32.
    require(valleys(result.x.double())[1].abs().max() <= 1.1e-3, "the gradients")


def valleys_for_scipy(x: np.ndarray) -> tuple[float, np.ndarray]:
    a, g = x[0::2], np.empty_like(x)
    valley, miss = x[1::2] - a * a, 1 - a
    g[0::2], g[1::2] = -400 * valley * a - 2 * miss, 200 * valley
    return 100 * (valley @ valley) + miss @ miss, g


def time_scipy(starts: torch.Tensor) -> float:
    options = {"maxcor": 10, "gtol": 1e-3, "ftol": 0}
    begun = time.perf_counter()
    for x0 in starts.double().numpy():
        result = scipy.optimize.minimize(
            valleys_for_scipy, x0, jac=True, method="L-BFGS-B", options=options
        )
        require(result.success, "SciPy converges")
    return time.perf_counter() - begun


def whole_solves(bench: Bench, batch: int, n: int) -> Timings:
    x0 = torch.rand(batch, n) * 4 - 2
    work = partial(lbfgs.minimize, VALLEYS, x0, **_SOLVE_OPTIONS)
    require_converged(work())
    peers = bench.time_peers({"verify=False": partial(work, verify=False)})
    if bench.with_peers and not bench.on_gpu:
        peers["SciPy loop, from 256"] = time_scipy(x0[:256]) * batch / 256
    return Timings(bench.time(work), peers)


def first_use() -> Timings:
    """Of an Objective that no cache has seen, so that nearly all of it is compiling."""
    x0 = torch.rand(1, 8) * 4 - 2
    unseen = lbfgs.Objective(f"{VALLEYS.source}// {uuid.uuid4()}")
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, HOTLOOP_CACHE=cache):
        start = time.perf_counter()
        require_converged(lbfgs.minimize(unseen, x0, **_SOLVE_OPTIONS))
        return Timings(time.perf_counter() - start)


def solver_in_graph(bench: Bench, batch: int, n: int) -> Timings:
    x0 = torch.rand(batch, n) * 4 - 2
    solver = lbfgs.Solver(x0, **_SOLVE_OPTIONS)
    solver.tell(*valleys(solver.ask()))
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(_ROUNDS):
            solver.tell(*valleys(solver.ask()))

    def work() -> lbfgs.Result:
        solver.reset(x0)
        while not solver.done:
            graph.replay()
        return solver.result()

    require_converged(work())
    return Timings(bench.time(work, waits=True))


def arm_poses(bench: Bench) -> Timings:
    # A comparison may be with the first release, which kept the demo's jobs elsewhere.
    demo = (
        "hotloop.examples" if importlib.util.find_spec("hotloop.examples") else "hotloop.cli.demo"
    )
    inverse_kinematics = importlib.import_module(f"{demo}.inverse_kinematics")

    def median() -> float:
        reports = [inverse_kinematics.run(str(bench.device)) for _ in range(3)]
        require(all(report.passed for report in reports), reports[0].check)
        return float(sorted(report.seconds for report in reports)[1])

    seconds = median()
    with mock.patch.object(lbfgs, "minimize", partial(lbfgs.minimize, verify=False)):
        return Timings(seconds, {"verify=False": median()} if bench.with_peers else {})


def cases(bench: Bench) -> Iterator[Case]:
    sizes = _GPU_SIZES if bench.on_gpu else _CPU_SIZES
    for batch, n, m in sizes:
        yield Case(f"lbfgs.step {batch} x {n}, history {m}", partial(step, bench, batch, n, m))
    for batch, n, m in sizes[:-1]:
        measure = partial(step, bench, batch, n, m, shifted=True)
        yield Case(f"lbfgs.shifted.step {batch} x {n}, history {m}", measure)
    for batch, n in _SOLVE_SIZES:
        yield Case(f"lbfgs.minimize {batch} x {n}", partial(whole_solves, bench, batch, n))
    for batch, n in _SOLVE_SIZES if bench.on_gpu else ():
        yield Case(f"lbfgs.Solver {batch} x {n}", partial(solver_in_graph, bench, batch, n))
    yield Case("lbfgs.minimize 10000 arm poses x 16 starts", partial(arm_poses, bench))
    yield Case("lbfgs.Objective, first use", first_use, steady=False)
