"""Curve fits beside a loop over SciPy's curve_fit, from one long fit to millions of short ones."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from bench.fit import require_like_scipy, scipy_fits
from bench.harness import require
from bench.sweep.contest import Contest, Recipe, SweepBench
from bench.sweep.draws import Draws
from hotloop import fit

# A model is compiled for each size, type and kind of options, which takes seconds, so there are
# only these. The options are SciPy's too.
_COMPILED = (
    (1, torch.float32, "plain"),
    (2, torch.float32, "sigma"),
    (3, torch.float64, "bounds"),
    (4, torch.float32, "plain"),
    (5, torch.float32, "cauchy"),
    (7, torch.float64, "plain"),
    (10, torch.float32, "bounds"),
    (14, torch.float32, "plain"),
    (20, torch.float64, "sigma"),
    (32, torch.float32, "plain"),
)
_SCIPY_FITS, _SCIPY_POINTS = 4, 100_000
_NOISE = 5.0


def spectrum(x: Any, *p: Any) -> Any:
    """Gaussian peaks, of three parameters each, on a polynomial made of the rest."""
    peaks, rest = divmod(len(p), 3)
    lines = (p[i] * np.exp(-(((x - p[i + 1]) / p[i + 2]) ** 2)) for i in range(0, 3 * peaks, 3))
    return sum(lines) + sum(p[3 * peaks + k] * x**k for k in range(rest))


def curve_fit(
    bench: SweepBench,
    fits: int,
    points: int,
    n: int,
    dtype: torch.dtype,
    kind: str,
    data: torch.dtype,
) -> Contest:
    peaks, rest = divmod(n, 3)
    truth = np.array([*(v for k in range(peaks) for v in (900, k + 0.5, 0.3)), *[100, 20][:rest]])
    x = np.linspace(0, max(peaks, 1), points)
    y = (
        torch.tensor(spectrum(x, *truth), dtype=dtype)
        + _NOISE * torch.randn(fits, points, dtype=dtype)
    ).to(data)
    slack = np.array([*(180, 0.06, 0.06) * peaks, *[20, 4][:rest]])
    p0 = (torch.tensor(truth) + torch.tensor(slack) * (2 * torch.rand(fits, n) - 1)).to(dtype)

    sigma = _NOISE * (1 + x / x[-1])
    choices: dict[str, Any] = {"sigma": {"sigma": sigma}, "bounds": {"bounds": (0, 1e4)}}
    ours: Any = choices.get(kind, {})
    theirs = ours
    if kind == "cauchy":
        ours = {"loss": "cauchy", "loss_scale": 4 * _NOISE}
        theirs = {"loss": "cauchy", "f_scale": 4 * _NOISE, "method": "trf", "x_scale": "jac"}
    elif kind == "sigma":
        ours = {"sigma": torch.tensor(sigma, dtype=dtype)}
    elif kind == "bounds":
        ours = {"bounds": (torch.zeros(n, dtype=dtype), torch.full((n,), 1e4, dtype=dtype))}
    solve: Any = partial(fit.curve_fit, spectrum, torch.tensor(x, dtype=dtype), **ours)

    few = min(fits, _SCIPY_FITS if points < _SCIPY_POINTS else 1)
    series, starts = (each[:few].double().cpu().numpy() for each in (y, p0))
    loop: Any = partial(scipy_fits, spectrum, x, series, **theirs)
    with bench.off_device():
        solve(y[:0], p0[:0])  # Compiles it.
        seconds = bench.time_on_host(partial(loop, starts))
        expected = loop(np.tile(truth, (few, 1)))  # From afar, SciPy may find a worse minimum.

    def check(got: fit.Result) -> None:
        require(got.ok.all(), "every fit converges")
        require_like_scipy(got, expected)

    return Contest(
        lambda: solve(y, p0), check, timed={"SciPy loop": seconds / few * bench.rounds(fits)}
    )


def recipes(draws: Draws) -> Iterator[Recipe]:
    for draw in draws("curve_fit", 60):
        n, dtype, kind = draw.one_of(*_COMPILED)
        # Most users have many short series, and some have a few long ones.
        points = draw.size(max(4, 3 * n), draw.one_of(10 * n, 2000, 2000, 1e6 / max(n // 4, 1)))
        values = draw.by_device(cpu=4e7, gpu=1e9) / max(n * n // 16, 1)
        fits = draw.amount(
            1, max(min(values / points, draw.by_device(cpu=4e6, gpu=1e7) / max(n * n // 16, 1)), 1)
        )
        data = draw.one_of(dtype, dtype, torch.int16)
        yield partial(curve_fit, fits=fits, points=points, n=n, dtype=dtype, kind=kind, data=data)
    for fits, points, n in ((1, 1_000_000, 4), (10_000_000, 4, 2)):
        dtype = torch.float32
        yield partial(
            curve_fit, fits=fits, points=points, n=n, dtype=dtype, kind="plain", data=dtype
        )
