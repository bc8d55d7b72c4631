"""A map of MRI decay times (T2), with the error of each, from a simulated scan of 16 echoes.

The scan goes in as it is, [rows, columns, echoes] of int16, and the times are in seconds. The air
around the head has been zeroed, as scanners do, and those voxels simply come back as not ok.

    python decay_map.py [cpu|cuda]        # writes decay_map.png
"""

import sys
import time
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from hotloop import fit, synchronize, to_device, to_host

SIDE, NOISE = 256, 15.0
ECHOES = 0.012 * np.arange(1, 17)
# Ellipses, each painted over those before: centre, half axes, signal, and decay time.
TISSUES = [
    ((0, 0), (0.92, 0.72), 900, 0.045),
    ((0, 0), (0.84, 0.64), 1200, 0.100),
    ((0, 0), (0.68, 0.48), 1000, 0.070),
    ((-0.05, -0.14), (0.30, 0.08), 1500, 0.250),
    ((-0.05, 0.14), (0.30, 0.08), 1500, 0.250),
    ((0.42, 0.18), (0.10, 0.12), 1100, 0.140),
]


def decay(t: Any, amplitude: Any, time: Any) -> Any:
    return amplitude * np.exp(-t / time)


def scan() -> tuple[Any, Any]:
    """The echoes, and the true decay times, which are NaN in the air."""
    rows, columns = np.ogrid[-1 : 1 : SIDE * 1j, -1 : 1 : SIDE * 1j]
    truth = np.full((2, SIDE, SIDE), np.nan)
    for (row, column), (height, width), *values in TISSUES:
        inside = ((rows - row) / height) ** 2 + ((columns - column) / width) ** 2 < 1
        truth[:, inside] = np.array(values)[:, None]
    signal = np.random.default_rng(0).normal(decay(ECHOES, *truth[..., None]), NOISE)
    return np.nan_to_num(signal).round().astype(np.int16), truth[1]


def main(device: str) -> None:
    echoes, truth = scan()
    volume = to_device(echoes, device)
    solve = partial(
        fit.curve_fit, decay, ECHOES, volume, [1000, 0.08], sigma=NOISE, absolute_sigma=True
    )
    solve(max_iter=0)  # Compiles it.
    synchronize()
    start = time.perf_counter()
    result = solve()
    synchronize()
    seconds = time.perf_counter() - start

    ok = to_host(result.ok)
    times, errors = (
        np.where(ok, to_host(each)[..., 1], np.nan) for each in (result.params, result.stderr)
    )
    scores = (times - truth) / errors
    print(f"{ok.size:,} voxels in {seconds * 1e3:.1f} ms on {device}; {ok.sum():,} are ok")
    print(f"The times miss by {np.nanstd(scores):.3f} of their standard errors")

    figure = Figure((12, 3), layout="constrained")
    panels: list[tuple[str, Any, dict[str, Any]]] = [
        ("First echo", echoes[..., 0], {"cmap": "gray"}),
        ("Decay time (ms)", 1e3 * times, {}),
        ("Its standard error (ms)", 1e3 * errors, {"cmap": "cividis", "vmin": 0}),
        ("Miss over standard error", scores, {"cmap": "coolwarm", "vmin": -4, "vmax": 4}),
    ]
    for axes, (title, picture, style) in zip(figure.subplots(1, 4), panels, strict=True):
        figure.colorbar(axes.imshow(picture, **style), shrink=0.8)
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig("decay_map.png", dpi=90)
    assert (ok == np.isfinite(truth)).all()
    assert abs(np.nanstd(scores) - 1) < 0.05


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "cpu")
