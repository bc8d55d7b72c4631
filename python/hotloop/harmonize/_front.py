"""The function. It checks and places the pictures first, since PyTorch takes seconds to import."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hotloop.harmonize import _options


@dataclass(frozen=True, eq=False)
class Result:
    picture: NDArray[Any]  # Of the painting's shape and type.
    pasted: NDArray[Any]  # The plain paste, likewise.
    mask: NDArray[np.bool_]  # [H, W]. Outside it, `picture` equals the painting.
    style_loss: tuple[float, float]  # Before and after the second pass.
    device: str


def harmonize(
    painting: ArrayLike,
    cutout: ArrayLike,
    *,
    at: tuple[float, float] | None = None,
    scale: float | None = None,
    mask: ArrayLike | None = None,
    strength: float = _options.STRENGTH,
    size: int = _options.SIZE,
    iterations: int = _options.ITERATIONS,
    device: str | None = None,
    model: str | os.PathLike[str] = _options.MODEL,
    progress: _options.Progress | None = None,
) -> Result:
    """Pastes a cut-out into a painting, and repaints it in the painting's manner.

    Pictures are Pillow images, or uint8 or uint16 arrays laid out as Pillow's are: [H, W], or
    [H, W, C] with C from 1 to 4, where the last of 2 or 4 channels is alpha.

    The cut-out is resized by `scale` and centred on `at`, an (x, y) in the painting's pixels. With
    a `mask` [H, W], it is instead the painting with the object already pasted in.

    The work is done with the painting shrunk to a longest side of `size`, in two passes of
    `iterations` each. `model` is a name on the Hugging Face hub, or a safetensors file.
    """
    from hotloop.harmonize import _pictures, _placing

    _options.check(at, scale, mask is not None, strength, size, iterations)
    canvas, thing = _pictures.unpacked("painting", painting), _pictures.unpacked("cutout", cutout)
    ground = _pictures.visible_colour(canvas)
    if mask is None:
        paste = _placing.place(ground, thing, at, scale)
    else:
        paste = _placing.select(ground, thing, _pictures.mask_levels(mask))
    small = paste.shrunk(size)

    from hotloop.harmonize import _job

    chosen = _job.choose_device(device)
    show = progress or (lambda stage, done: None)
    patch, style_loss = _job.repaint(small, model, chosen, strength, iterations, show)
    show("blending", None)
    colour, changed = _placing.blend(paste, small, patch)
    picture = _pictures.packed(colour, changed, paste.cover, canvas)
    pasted = _pictures.packed(paste.pasted, paste.cover > 0, paste.cover, canvas)
    return Result(picture, pasted, changed, style_loss, str(chosen))
