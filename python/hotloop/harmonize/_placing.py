"""Putting the object into the painting at full size: plainly at first, and at last repainted."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hotloop import match
from hotloop.harmonize._pictures import (
    Box,
    Layers,
    bounds,
    fractions,
    levels,
    resampled,
    with_channels,
)

# An object that covers no more of a pixel than this is not there.
FAINT = 0.02
# With no scale given, the object spans at most this share of the painting's width and height.
_DEFAULT_SPAN = 0.5
# Three cells of the map that the second pass matches.
_LEAST_SIDE = 24
# More is sharper, but more like a photograph.
_OWN_DETAIL = 0.5


@dataclass(frozen=True, eq=False)
class Paste:
    painting: NDArray[Any]  # uint8 or uint16 [C, H, W].
    pasted: NDArray[Any]  # The same, with the object.
    cover: NDArray[np.uint8]  # [H, W]: the object's alpha.

    def shrunk(self, longest_side: int) -> "Paste":
        """At the working size. This refuses one at which there is too little to work on."""
        scale = min(longest_side / max(self.cover.shape), 1)
        size = tuple(round(side * scale) for side in self.cover.shape)
        at_size = f"at the working size of {size[1]} by {size[0]}"
        if min(size) < _LEAST_SIDE:
            raise ValueError(
                f"the painting is too small {at_size}: a side needs {_LEAST_SIDE} pixels"
            )
        painting, pasted, cover = (
            levels(resampled(x, size) / np.iinfo(x.dtype).max, x.dtype)
            for x in (self.painting, self.pasted, self.cover[None])
        )
        if fractions(cover).max() <= FAINT:
            raise ValueError(f"the object is too small or too faint to see {at_size}")
        return Paste(painting, pasted, cover[0])


@dataclass(frozen=True, eq=False)
class Patch:
    """The repainted object, in a window of the painting at the working size."""

    window: tuple[slice, slice]
    colour: NDArray[Any]  # float32 RGB [3, H, W].
    weight: NDArray[Any]  # float32 [1, H, W]: its share in the blend with the painting.
    field: NDArray[np.int32]  # Where the painting has the most similar patches.


def place(
    painting: NDArray[Any], cutout: Layers, at: tuple[float, float] | None, scale: float | None
) -> Paste:
    if cutout.alpha is None:
        raise ValueError(
            "the object has no transparency: give a cut-out, or a mask with a composite"
        )
    visible = fractions(cutout.alpha) > FAINT
    if not visible.any():
        raise ValueError("the object is wholly transparent")
    used = bounds(visible)
    alpha = fractions(cutout.alpha[used])[None]
    colour = with_channels(fractions(cutout.colour[:, *used]), len(painting))

    _, height, width = painting.shape
    x, y = (width / 2, height / 2) if at is None else at
    if scale is None:
        scale = min(1, _DEFAULT_SPAN * min(height / alpha.shape[1], width / alpha.shape[2]))
    rows, top, bottom = _span(y, alpha.shape[1], scale, height)
    columns, left, right = _span(x, alpha.shape[2], scale, width)
    size = rows.stop - rows.start, columns.stop - columns.start
    outside = f"the object, centred at {x:g},{y:g}, is outside the painting's {width} by {height}"
    if min(size) <= 0:
        raise ValueError(outside)
    # Multiplied by alpha, so that hidden colours do not bleed into the rest.
    placed = resampled(np.concatenate([colour * alpha, alpha]), size, (left, top, right, bottom))
    colour, alpha = placed[:-1] / np.maximum(placed[-1], 1e-3), placed[-1].clip(0, 1)
    if alpha.max() <= FAINT and (right - left, bottom - top) != visible[used].shape[::-1]:
        raise ValueError(outside)

    pasted, cover = painting.copy(), np.zeros((height, width), np.uint8)
    pasted[:, rows, columns] = _mixed(painting[:, rows, columns], colour, alpha)
    cover[rows, columns] = levels(alpha, np.uint8)
    return Paste(painting, pasted, cover)


def select(painting: NDArray[Any], composite: Layers, mask: NDArray[Any]) -> Paste:
    """Takes from a composite only what the mask selects."""
    _, height, width = painting.shape
    if composite.colour.shape[1:] != (height, width):
        _, its_height, its_width = composite.colour.shape
        raise ValueError(
            f"the composite is {its_width} by {its_height}, but the painting is {width} by {height}"
        )
    if mask.dtype.kind not in "biuf":
        raise TypeError(f"mask must be an array of booleans or numbers, got {mask.dtype}")
    if mask.shape != (height, width):
        raise ValueError(f"mask must have the shape {[height, width]}, got {list(mask.shape)}")
    if not 0 <= mask.min() <= mask.max() < np.inf:
        raise ValueError("mask must be finite and not negative")
    if not mask.any():
        raise ValueError("the mask is empty")
    used = bounds(mask)
    alpha = (mask[used] / mask.max()).astype(np.float32)
    opacity = np.ones_like(alpha) if composite.alpha is None else fractions(composite.alpha[used])
    colour = with_channels(fractions(composite.colour[:, *used]), len(painting))

    pasted, cover = painting.copy(), np.zeros((height, width), np.uint8)
    # A soft edge is in the composite already.
    pasted[:, *used] = _mixed(painting[:, *used], colour, opacity * (alpha > 0))
    cover[used] = levels(alpha * opacity, np.uint8)
    return Paste(painting, pasted, cover)


def blend(whole: Paste, small: Paste, patch: Patch) -> tuple[NDArray[Any], NDArray[np.bool_]]:
    """The painting with the patch enlarged and blended in, and the pixels that this touches."""
    (rows, top, bottom), (columns, left, right) = map(
        _enlarged, patch.window, small.cover.shape, whole.cover.shape
    )
    size, box = (rows.stop - rows.start, columns.stop - columns.start), (left, top, right, bottom)
    weight = resampled(patch.weight, size, box)[0].clip(0, 1)
    colour = resampled(with_channels(patch.colour, len(whole.painting)), size, box)
    if small.cover.shape != whole.cover.shape:
        # Detail too fine for the working size: the grain of the patches that were matched, and
        # enough of the plain paste's to keep the edges sharp.
        sizes = {"key_size": small.cover.shape, "new_key_size": whole.cover.shape}
        field = match.upsample(patch.field, size, **sizes)
        colour += match.vote(_detail(whole.painting, small.painting), field, patch=3)
        edges = _detail(whole.pasted[:, rows, columns], small.pasted[:, *patch.window], box)
        colour += _OWN_DETAIL * edges

    picture, changed = whole.painting.copy(), np.zeros(whole.cover.shape, bool)
    picture[:, rows, columns] = _mixed(whole.painting[:, rows, columns], colour, weight)
    changed[rows, columns] = weight > 0
    return picture, changed


def _detail(whole: NDArray[Any], small: NDArray[Any], box: Box | None = None) -> NDArray[Any]:
    """[1, H, W]: the variation in brightness that shrinking took away."""
    sharp, coarse = (with_channels(fractions(x), 1) for x in (whole, small))
    sharp -= resampled(coarse, sharp.shape[1:], box)
    return sharp


def _mixed(under: NDArray[Any], colour: NDArray[Any], alpha: NDArray[Any]) -> NDArray[Any]:
    return levels(fractions(under) * (1 - alpha) + colour.clip(0, 1) * alpha, under.dtype)


def _span(centre: float, length: int, scale: float, room: int) -> tuple[slice, float, float]:
    """On one axis, the painting's pixels that the object lands on, and the part of it that does."""
    scaled = max(round(length * scale), 1)
    first = math.floor(centre - scaled / 2 + 0.5)
    start, stop = (min(max(end, 0), room) for end in (first, first + scaled))
    if start == stop:
        return slice(0, 0), 0, 0
    return slice(start, stop), (start - first) * length / scaled, (stop - first) * length / scaled


def _enlarged(window: slice, small: int, whole: int) -> tuple[slice, float, float]:
    """On one axis, the full-size pixels that lie within a window, and where in it they lie."""
    start, stop = -(-window.start * whole // small), window.stop * whole // small
    first, last = ((end * small - window.start * whole) / whole for end in (start, stop))
    return slice(start, stop), first, last
