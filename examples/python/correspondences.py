"""Matches two views of a motorcycle, and keeps the matches that can be trusted.

Every patch has a nearest one, even on a blank wall. The mutual test keeps a match only if the
search the other way returns it, and the ratio test only if it is clearly better than the best
elsewhere. The pictures and their true disparities are Middlebury's, from scikit-image.

    python correspondences.py [cpu|cuda]        # writes correspondences.png
"""

import sys
import time
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from skimage import data, transform

from hotloop import match, to_device, to_host

SHRINK, MOST_RATIO = 4, 0.8


def shrunk(picture: Any) -> Any:
    small = transform.downscale_local_mean(picture[:, :740] / 255, (SHRINK, SHRINK, 1))
    return small.astype(np.float32)


def main(device: str) -> None:
    *views, disparities = data.stereo_motorcycle()
    left, right = map(shrunk, views)
    query, key = (to_device(view.transpose(2, 0, 1), device) for view in (left, right))

    start = time.perf_counter()
    found = match.nearest(query, key, patch=5, metric="l2", k=2, exclude_radius=2)
    returned = match.nearest(query, key, patch=5, metric="l2", mutual=True)
    field, (best, runner_up) = to_host(found.field)[0], to_host(found.score)
    is_mutual = to_host(returned.field)[..., 0] >= 0
    print(f"{best.size:,} patches in {(time.perf_counter() - start) * 1e3:.0f} ms on {device}")
    is_clear = best < MOST_RATIO**2 * runner_up  # The scores are squared distances.

    y, x = np.indices(best.shape)
    truth = disparities[SHRINK // 2 :: SHRINK, SHRINK // 2 :: SHRINK] / SHRINK
    is_right = np.hypot(x - truth - field[..., 0], y - field[..., 1]) < 1.5
    tests = {
        "All": np.isfinite(truth),
        "Mutual": is_mutual,
        "Mutual and ratio": is_mutual & is_clear,
    }

    figure, shares = Figure((12, 2.4), layout="constrained"), []
    first, *panels = figure.subplots(1, 4)
    first.imshow(left)
    first.set(title="The left view", xticks=[], yticks=[])
    for axes, (name, passed) in zip(panels, tests.items(), strict=True):
        kept = passed & np.isfinite(truth)
        shares.append(is_right[kept].mean())
        title = f"{name}: {shares[-1]:.0%} of {kept.sum():,} right"
        print(title)
        shifts = axes.imshow(np.where(kept, x - field[..., 0], np.nan), vmin=0, vmax=16)
        axes.set(title=title, xticks=[], yticks=[])
        axes.title.set_size(10)
    figure.colorbar(shifts, label="Disparity (pixels)", shrink=0.8)
    figure.savefig("correspondences.png", dpi=90)
    assert shares[0] < shares[1] < shares[2]
    assert shares[2] > 0.85


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "cpu")
