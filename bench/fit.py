"""Gaussian spots with Poisson noise, fitted by least squares in float32, with their covariances."""

import contextlib
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any
from unittest import mock

import numpy as np
import scipy.optimize
import torch

import hotloop
from bench.harness import Bench, Case, Timings, require

# Fits, and the side of a spot's square of pixels.
_GPU_SIZES = ((1_000_000, 5), (1_000_000, 7), (100_000, 15))
_CPU_SIZES = ((100_000, 5), (100_000, 7), (10_000, 15))
_SCIPY_FITS = 200


def spot(xy: Any, height: Any, x0: Any, y0: Any, width: Any, offset: Any) -> Any:
    x, y = xy
    return height * np.exp(-((x - x0) ** 2 + (y - y0) ** 2) / (2 * width**2)) + offset


def make_spots(count: int, side: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The pixels' places [2, m], the counts, and starts that are within 20% of the truth."""
    places = torch.cartesian_prod(*[torch.arange(float(side))] * 2).T.contiguous()
    truth = torch.tensor([500, (side - 1) / 2, (side - 1) / 2, 1.2, 10])
    clean = torch.tensor(spot(places.cpu().numpy(), *truth.tolist()))
    return (
        places,
        torch.poisson(clean.expand(count, -1)),
        truth * (0.8 + 0.4 * torch.rand(count, 5)),
    )


def scipy_fits(
    model: Callable[..., Any], x: Any, y: np.ndarray, p0: np.ndarray, **options: Any
) -> tuple[np.ndarray, np.ndarray]:
    """The parameters and standard errors of a loop over `curve_fit`."""
    with warnings.catch_warnings(action="ignore"):
        fits = [
            scipy.optimize.curve_fit(model, x, *each, **options) for each in zip(y, p0, strict=True)
        ]
    return np.array([p for p, _ in fits]), np.sqrt(
        [covariance.diagonal() for _, covariance in fits]
    )


def require_like_scipy(got: Any, expected: Sequence[np.ndarray]) -> None:
    """Of the first few fits, as many as SciPy made."""
    params, errors = expected
    found, found_errors = (
        hotloop.to_host(each[: len(params)]) for each in (got.params, got.stderr)
    )
    require((abs(found - params) <= 0.05 * errors).all(), "the parameters")
    require((abs(found_errors - errors) <= 0.05 * errors).all(), "the standard errors")


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    before = hotloop.threads()
    hotloop.set_threads(1)
    try:
        yield
    finally:
        hotloop.set_threads(before)


def spots(bench: Bench, count: int, side: int) -> Timings:
    places, counts, p0 = make_spots(count, side)
    work = partial(hotloop.fit.curve_fit, spot, tuple(places), counts, p0)
    result = work()
    require(result.ok.all(), "every fit converges")
    few = (each.double().cpu().numpy() for each in (places, counts[:_SCIPY_FITS], p0[:_SCIPY_FITS]))
    loop = partial(scipy_fits, spot, *few)
    start = time.perf_counter()
    expected = loop()
    peers = {f"SciPy loop, from {_SCIPY_FITS}": (time.perf_counter() - start) * count / _SCIPY_FITS}
    require_like_scipy(result, expected)
    with one_thread():
        return Timings(bench.time(work), peers if bench.with_peers else {})


def first_use() -> Timings:
    """Of a model that no cache has seen, so that nearly all of it is compiling."""
    places, counts, p0 = make_spots(1, 5)
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, HOTLOOP_CACHE=cache),
        mock.patch.dict(hotloop._compile._entries, clear=True),
    ):
        start = time.perf_counter()
        require(hotloop.fit.curve_fit(spot, tuple(places), counts, p0).ok.all(), "it converges")
        return Timings(time.perf_counter() - start)


def cases(bench: Bench) -> Iterator[Case]:
    if not hasattr(hotloop, "fit"):  # A comparison may be with the first release.
        return
    threads = "" if bench.on_gpu else ", one thread"
    for count, side in _GPU_SIZES if bench.on_gpu else _CPU_SIZES:
        yield Case(
            f"fit.curve_fit {count} x {side * side}{threads}", partial(spots, bench, count, side)
        )
    yield Case("fit.curve_fit, first use", first_use, steady=False)
