"""Finds flaws in a brick wall by PatchCore's method, having seen only a sound part of it.

Roth et al., "Towards Total Recall in Industrial Anomaly Detection" (2022), describe each small
region by its features, and keep a bank of those that sound samples have. A region is suspect if it
is far from every one. They take a network's features; filters stand in here, to need no download.

    python find_defects.py [cpu|cuda]        # writes find_defects.png
"""

import sys
import time
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage
from skimage import data, draw

from hotloop import match, to_device, to_host

STRIDE, BANK_SIZE = 2, 4000
FLAWS = [(60, 110), (170, 270), (90, 420)]


def features(picture: Any) -> Any:
    """[rows, columns, 18]: the strength of six Gaussian derivatives at three scales, nearby."""
    orders = [(0, 0), (0, 1), (1, 0), (0, 2), (1, 1), (2, 0)]
    responses = [
        ndimage.gaussian_filter(picture, sigma, order) * sigma ** sum(order)
        for sigma in (1, 2, 4)
        for order in orders
    ]
    pooled = ndimage.uniform_filter(np.abs(responses), (1, 5, 5))
    return np.moveaxis(pooled, 0, -1)[::STRIDE, ::STRIDE].astype(np.float32)


def coreset(vectors: Any, device: str) -> Any:
    """Adds vectors that are far from the bank until it is full, so that it keeps the rare ones."""
    random, everything = np.random.default_rng(0), to_device(vectors, device)
    bank = vectors[:1]
    while len(bank) < BANK_SIZE:
        distances = to_host(match.Index(to_device(bank, device)).search(everything)[0])[:, 0]
        chances = np.square(distances, dtype=float)
        bank = np.r_[bank, random.choice(vectors, 250, replace=False, p=chances / chances.sum())]
    return bank


def with_flaws(wall: Any) -> Any:
    wall, (crack, stain, chip) = wall.copy(), FLAWS
    for shift in range(2):
        wall[
            draw.line(crack[0] - 15 + shift, crack[1] - 15, crack[0] + 15 + shift, crack[1] + 15)
        ] = 40
    wall[draw.ellipse(*stain, 7, 11)] *= 0.6
    wall[draw.disk(chip, 9)] = data.gravel()[draw.disk(chip, 9)]
    return wall


def main(device: str) -> None:
    sound, tested = np.split(data.brick().T.astype(float), 2)
    sound, tested = sound[::-1], with_flaws(tested)  # Mirrored, so that both recede alike.
    known = features(sound).reshape(-1, 18)
    spread = known.std(0)
    index = match.Index(to_device(coreset(known / spread, device), device))

    regions = to_device(features(tested) / spread, device)
    start = time.perf_counter()
    distances = to_host(index.search(regions)[0])[..., 0]
    seconds = time.perf_counter() - start
    suspicion = ndimage.gaussian_filter(np.sqrt(distances), 2)
    is_flawed = suspicion > 3.3 * np.median(suspicion)
    labels, count = ndimage.label(is_flawed)
    print(f"{distances.size:,} regions were looked up in {seconds * 1e3:.1f} ms on {device}")
    print(f"The bank has {len(index):,} vectors, and {count} flaws were found")

    figure = Figure((12, 2.3), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    for axes, title, wall in (left, "The sound sample", sound), (middle, "Flaws found", tested):
        axes.imshow(wall, cmap="gray", vmin=0, vmax=255)
        axes.set(title=title, xticks=[], yticks=[])
    middle.contour(is_flawed.repeat(STRIDE, 0).repeat(STRIDE, 1), [0.5], colors="red")
    right.imshow(suspicion, cmap="magma")
    right.set(title="Distance to the bank", xticks=[], yticks=[])
    figure.savefig("find_defects.png", dpi=90)
    assert count == len(FLAWS)
    assert all(labels[row // STRIDE, column // STRIDE] for row, column in FLAWS)


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "cpu")
