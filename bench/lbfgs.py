"""History.step in float32 with a full history. Every timed step stores a fresh pair."""

import itertools
from collections.abc import Iterator
from functools import partial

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
_CPU_SIZES = ((16_384, 175, 15), (32_768, 7, 6))
# As many as a timed graph has calls, so that a replay starts from a different point than it ends.
_POINTS = 32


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


def step(bench: Bench, batch: int, n: int, m: int) -> Timings:
    # Random points on a convex quadratic, so that every pair has positive curvature.
    x = torch.randn(_POINTS, batch, n)
    g = x * (1 + 4 * torch.rand(batch, n))
    history = lbfgs.History(x[-1], g[-1], history=m)
    d = torch.empty(batch, n)
    points = itertools.cycle(list(zip(x, g, strict=True)))

    def next_step() -> None:
        history.step(*next(points), out=d)

    for _ in range(_POINTS):
        next_step()
    s, y = x[-m - 1 :].diff(dim=0), g[-m - 1 :].diff(dim=0)
    rho = 1 / (s * y).sum(-1, keepdim=True)
    expected = two_loop(s.double(), y.double(), rho.double(), g[-1].double())
    require(((d - expected).norm(dim=1) <= 1e-4 * expected.norm(dim=1)).all(), "direction")

    peers = {"PyTorch two-loop": bench.time_in_graph(lambda: two_loop(s, y, rho, g[-1]))}
    return Timings(bench.time_in_graph(next_step), peers)


def cases(bench: Bench) -> Iterator[Case]:
    for batch, n, m in _GPU_SIZES if bench.on_gpu else _CPU_SIZES:
        yield Case(f"lbfgs.step {batch} x {n}, history {m}", partial(step, bench, batch, n, m))
