"""Super-resolution microscopy: locates the molecules that blink in a stack of camera frames.

Each bright peak's 7 x 7 pixels are fitted with a Gaussian, integrated over each pixel, by Poisson
maximum likelihood. Together the positions show two rings that no single frame can tell apart.

    python locate_spots.py [cpu|cuda]        # writes locate_spots.png
"""

import sys
import time
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage
from scipy.special import erf

from hotloop import fit, synchronize, to_device, to_host

FRAMES, SIDE, REACH = 20_000, 20, 3
RADII = 4.0, 4.8  # In pixels. A spot is about three pixels across.


def spot(pixel: Any, photons: Any, row: Any, column: Any, width: Any, background: Any) -> Any:
    def share(offset: Any) -> Any:
        edge = np.sqrt(2) * width
        return (erf((offset + 0.5) / edge) - erf((offset - 0.5) / edge)) / 2

    return photons * share(pixel[0] - row) * share(pixel[1] - column) + background


def record() -> tuple[Any, Any]:
    """Frames with one molecule alight in each, and where those are."""
    random = np.random.default_rng(0)
    angles, radii = random.uniform(0, 2 * np.pi, FRAMES), random.choice(RADII, FRAMES)
    places = (SIDE - 1) / 2 + radii * np.array([np.sin(angles), np.cos(angles)])
    photons = random.uniform(600, 2000, (FRAMES, 1, 1))
    rows, columns = places[:, :, None, None]
    light = spot(np.ogrid[:SIDE, :SIDE], photons, rows, columns, 1.2, 8)
    return random.poisson(light).astype(np.uint16), places.T


def main(device: str) -> None:
    frames, truth = record()
    smooth = ndimage.gaussian_filter(frames.astype(np.float32), 1, axes=(1, 2))
    peaks = np.column_stack(np.divmod(smooth.reshape(FRAMES, -1).argmax(axis=1), SIDE))
    offsets = np.mgrid[-REACH : REACH + 1, -REACH : REACH + 1].reshape(2, -1)
    squares = frames[
        np.arange(FRAMES)[:, None], peaks[:, :1] + offsets[0], peaks[:, 1:] + offsets[1]
    ]

    guess = np.array([1000, 0, 0, 1, 10], np.float32)
    bounds = [0, -REACH, -REACH, 0.3, 0], [np.inf, REACH, REACH, REACH, np.inf]
    counts = to_device(squares, device)
    locate = partial(
        fit.curve_fit, spot, tuple(offsets), counts, guess, loss="poisson", bounds=bounds
    )
    locate(max_iter=0)  # Compiles it.
    synchronize()
    start = time.perf_counter()
    result = locate()
    synchronize()
    seconds = time.perf_counter() - start

    places = peaks + to_host(result.params)[:, 1:3]
    scores = ((places - truth) / to_host(result.stderr)[:, 1:3]).ravel()
    print(f"{FRAMES:,} spots in {seconds * 1e3:.1f} ms on {device}")
    print(
        f"They miss by {(places - truth).std():.3f} pixels, or {scores.std():.3f} standard errors"
    )
    draw(frames, places, scores).savefig("locate_spots.png", dpi=90)
    assert to_host(result.ok).all()
    assert abs(scores.std() - 1) < 0.05


def draw(frames: Any, places: Any, scores: Any) -> Figure:
    figure = Figure((12, 3.3), layout="constrained")
    one, total, located, errors = figure.subplots(1, 4)
    one.imshow(frames[0], cmap="magma")
    one.plot(*places[0, ::-1], "+", color="tab:cyan", markersize=12)
    total.imshow(frames.sum(axis=0), cmap="magma")
    extent = -0.5, SIDE - 0.5
    density = np.histogram2d(places[:, 0], places[:, 1], bins=8 * SIDE, range=[extent, extent])[0]
    located.imshow(density, cmap="magma", extent=(*extent, *extent[::-1]))
    titles = "One frame, and its fit", "All the frames added", "The fitted positions"
    for axes, title in zip((one, total, located), titles, strict=True):
        axes.set(title=title, xticks=[], yticks=[])
    grid = np.linspace(-4, 4, 65)
    errors.hist(scores, grid, density=True, color="silver")
    errors.plot(grid, np.exp(-(grid**2) / 2) / np.sqrt(2 * np.pi), "k", label="Normal")
    errors.set(title="Misses over their standard errors", yticks=[])
    errors.legend(frameon=False)
    return figure


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "cpu")
