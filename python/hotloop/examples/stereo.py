"""Estimates disparity on a rectified stereo pair: the Middlebury 2014 motorcycle in scikit-image.

A point appears on the same row of both pictures, so each band of rows in the left picture is
searched for only in the same band of the right one. How far its patch moved is its disparity.
"""

import time

import numpy as np
from numpy.typing import NDArray
from skimage import data, transform

import hotloop
from hotloop import match
from hotloop.examples import Report

SHRINK = 2
PATCH = 7
BAND = 2


def reduce(picture: NDArray[np.uint8]) -> NDArray[np.float32]:
    """[H, W, 3] bytes to a smaller float32 [3, H, W] map."""
    small = transform.downscale_local_mean(picture, (SHRINK, SHRINK, 1))
    return np.asarray(small.transpose(2, 0, 1) / 255, np.float32)


def disparity(
    left: NDArray[np.float32], right: NDArray[np.float32], device: str
) -> NDArray[np.int64]:
    _, height, width = left.shape
    bands = []
    for top in range(0, height, BAND):
        # The band's patches also need the rows just above and below it.
        first, end = max(top - PATCH // 2, 0), top + BAND + PATCH // 2
        query = hotloop.to_device(left[:, first:end], device)
        key = hotloop.to_device(right[:, first:end], device)
        field = hotloop.to_host(match.nearest(query, key, patch=PATCH, metric="l2").field)
        bands.append(np.arange(width) - field[top - first :][:BAND, :, 0])
    return np.concatenate(bands)


def run(device: str) -> Report:
    left, right, truth = data.stereo_motorcycle()
    left, right, truth = reduce(left), reduce(right), truth[::SHRINK, ::SHRINK] / SHRINK

    start = time.perf_counter()
    estimate = disparity(left, right, device)
    seconds = time.perf_counter() - start

    known = np.isfinite(truth)
    close = float((abs(estimate - truth)[known] <= 1).mean())
    return Report(
        job="stereo disparity (match)",
        device=device,
        size=f"{left.shape[2]} x {left.shape[1]} pixels",
        seconds=seconds,
        check=f"{close:.0%} within a pixel of the ground truth",
        passed=close >= 0.6,
    )
