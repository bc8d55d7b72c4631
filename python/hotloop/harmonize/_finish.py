"""Post-processing: takes out the network's stray colours, and puts in the painting's own."""

import math

from torch import Tensor

from hotloop import match
from hotloop.harmonize import _filters
from hotloop.harmonize._scene import Scene

_PATCH = 7
# The exact search runs on pictures shrunk to this side. Its time grows with the fourth power.
_SEARCH_SIDE = 360
# Rebuilding drops every colour that the painting lacks. At this strength it is half done.
_EVEN_STRENGTH = 2
# About the most that rebuilding may brighten or darken an area.
_TONE_CHANGE = 0.05


def finish(scene: Scene, picture: Tensor, strength: float) -> tuple[Tensor, Tensor]:
    """The finished picture, and the field of the patches that it was rebuilt from."""
    smooth = _filters.guided(picture, scene.pasted, radius=2, epsilon=0.01)
    picture = smooth + _filters.luma(picture - smooth)  # Only the hue was to be smoothed.
    field = _similar_patches(scene, picture)
    rebuilt = match.vote(scene.painting, field, patch=_PATCH)
    detail = picture - _filters.gaussian_blur(picture, 3, 1)
    share = scene.loose.float() * (strength / (strength + _EVEN_STRENGTH))
    change = (rebuilt + detail - picture) * share
    # A painting that lacks the object's lights or darks would flatten it, so those are kept.
    tone = _filters.luma(change)
    lacking = _filters.gaussian_blur(tone.square(), 6, 3) / _TONE_CHANGE**2
    return (picture + change - tone * lacking / (1 + lacking)).clamp(0, 1), field


def _similar_patches(scene: Scene, picture: Tensor) -> Tensor:
    """An exact search at a small size, refined at the working one."""
    size = scene.painting.shape[1:]
    halvings = max(math.ceil(math.log2(max(size) / _SEARCH_SIDE)), 0)
    query, key = (_filters.shrunk(x, 1 << halvings) for x in (picture, scene.painting))
    wanted = _filters.shrunk(scene.loose[None].float(), 1 << halvings)[0] > 0
    field = match.nearest(query, key, patch=_PATCH - 2, metric="l2", query_mask=wanted).field
    # The last cells reach past the picture. Squeezed into it, all would drift off their pixels.
    cells = query.shape[1] << halvings, query.shape[2] << halvings
    field = match.upsample(field, cells, key_size=key.shape[1:], new_key_size=size)
    field = field[: picture.shape[1], : picture.shape[2]]
    return match.search_window(
        picture,
        scene.painting,
        field,
        radius=2,
        patch=_PATCH,
        metric="l2",
        query_mask=scene.loose,
    ).field
