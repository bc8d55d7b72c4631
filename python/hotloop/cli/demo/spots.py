"""Locates single molecules: fits a Gaussian spot to each of many small squares of camera pixels.

The model is plain NumPy, which is traced and compiled into the solver. The check is that the error
bars are honest: the misses, each divided by its own standard error, must have a deviation of 1.
"""

import time
from functools import partial
from typing import Any

import numpy as np

from hotloop import fit, synchronize, to_device, to_host
from hotloop.cli.demo.report import Report

SPOTS = 200_000
SIDE = 7


def spot(pixel: Any, height: Any, row: Any, column: Any, width: Any, background: Any) -> Any:
    distance = (pixel[0] - row) ** 2 + (pixel[1] - column) ** 2
    return height * np.exp(-distance / (2 * width**2)) + background


def run(device: str) -> Report:
    random = np.random.default_rng(0)
    pixels = np.indices((SIDE, SIDE), np.float32).reshape(2, -1)
    truth = random.uniform([200, 2.5, 2.5, 1, 5], [800, 3.5, 3.5, 1.5, 20], (SPOTS, 5))
    counts = random.poisson(spot(pixels, *truth.T[:, :, None])).astype(np.uint16)

    x, y = tuple(to_device(each, device) for each in pixels), to_device(counts, device)
    guess = np.array([400, 3, 3, 1.2, 10], np.float32)
    locate = partial(fit.curve_fit, spot, x, y, guess, loss="poisson")
    locate(max_iter=0)  # Compiles it.
    synchronize()
    start = time.perf_counter()
    result = locate()
    synchronize()
    seconds = time.perf_counter() - start

    misses = to_host(result.params) - truth
    deviations = (misses / to_host(result.stderr)).std(axis=0)
    honesty = abs(deviations - 1).max()
    return Report(
        job="locating molecules (fit)",
        device=device,
        size=f"{SPOTS:,} spots of {SIDE} x {SIDE}",
        seconds=seconds,
        check=f"to {misses[:, 1:3].std():.3f} px; error bars within {honesty:.1%}",
        passed=bool(to_host(result.ok).all() and honesty < 0.05),
    )
