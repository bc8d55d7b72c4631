"""The two passes. Taps are numbered from 0, and tap k has a cell for every 2^k pixels a side."""

from torch import Tensor
from torch.nn import functional

from hotloop import match
from hotloop.harmonize import _filters, _terms
from hotloop.harmonize._scene import Scene
from hotloop.harmonize._terms import Features

# Each tap's weight. The second pass multiplies all but content and outline by the strength. Style
# at taps 0 and 1 gives colour, and deeper gives brushwork. The outline holds thin lines in place.
_CONTENT = {2: 0.15, 3: 0.85}
_COARSE_STYLE = {2: 1.0, 3: 1.0, 4: 1.0}
_FINE_STYLE = {0: 0.1, 1: 0.1, 2: 0.5, 3: 0.5}
_HISTOGRAM = {0: 0.1, 3: 0.1}
_OUTLINE = 0.8
# On a painting with no brushwork to imitate, the network would put noise in place of the object.
_SPECKLE, _BARE_OUTLINE = 0.05, 5.0
_MATCHED_TAP = 3


class CoarseLoss:
    """Each tap is matched on its own, and takes the style of the painting's cells that it chose."""

    def __init__(self, features: Features, scene: Scene) -> None:
        self._features = features
        self._content = _content(features, scene)
        pasted = features.maps(scene.pasted)
        self._style = {}
        for tap in _COARSE_STYLE:
            query, key, mask = pasted[tap], features.painting[tap], features.masks[tap]
            found = match.nearest(query, key, metric="cosine", border="overlap", query_mask=mask)
            self._style[tap] = _terms.style(features.masked(match.warp(key, found.field), tap))

    def __call__(self, picture: Tensor) -> Tensor:
        samples = self._features.samples(picture, {*_CONTENT, *_COARSE_STYLE})
        style = _total(_COARSE_STYLE, self._style, samples)
        return _total(_CONTENT, self._content, samples) + style


class FineLoss:
    """All taps take their style from one region: the parts most like the first pass's result."""

    def __init__(self, features: Features, scene: Scene, coarse: Tensor, strength: float) -> None:
        self._features, self._strength = features, strength
        self._content = _content(features, scene)
        region = _style_region(features, scene, coarse)
        references = {}
        for tap in {*_FINE_STYLE, *_HISTOGRAM}:
            key = features.painting[tap]
            references[tap] = key.permute(1, 2, 0)[_terms.cells(region, tap, 0.5)]
        start = features.samples(scene.pasted, references)
        self._style = {
            tap: _terms.capped(_terms.style(references[tap]), start[tap]) for tap in _FINE_STYLE
        }
        self._histogram = {
            tap: _terms.capped(_terms.histogram(references[tap]), start[tap]) for tap in _HISTOGRAM
        }
        bare = _terms.bareness(scene, region)
        self._outline = _terms.outline(scene, _BARE_OUTLINE * bare.square())
        self._speckle = _terms.speckle(scene, bare)

    def __call__(self, picture: Tensor) -> Tensor:
        samples = self._features.samples(picture, {*_CONTENT, *_FINE_STYLE, *_HISTOGRAM})
        manner = (
            _total(_FINE_STYLE, self._style, samples)
            + _total(_HISTOGRAM, self._histogram, samples)
            + _SPECKLE * self._speckle(picture)
        )
        likeness = _total(_CONTENT, self._content, samples) + _OUTLINE * self._outline(picture)
        return likeness + self._strength * manner

    def style(self, picture: Tensor) -> float:
        """The mean of the style terms."""
        samples = self._features.samples(picture, _FINE_STYLE)
        return float(_total(_FINE_STYLE, self._style, samples)) / sum(_FINE_STYLE.values())


def _style_region(features: Features, scene: Scene, coarse: Tensor) -> Tensor:
    """[1, H, W] over the painting's pixels: 1 in the region, and 0 outside."""
    tap, stride = _MATCHED_TAP, 1 << _MATCHED_TAP
    query, key = (
        functional.normalize(maps[tap], dim=0, eps=1e-8)
        for maps in (features.maps(coarse), features.painting)
    )
    inside = _terms.cells(scene.tight, tap, 0.1)
    asked = inside | features.masks[tap]  # The neighbours' matches count in the smoothing.
    field = match.nearest(query, key, metric="dot", border="same_side", query_mask=asked).field
    field = match.smooth(field, _filters.shrunk(scene.painting, stride), patch=5, mask=inside)
    region = match.coverage(field, key.shape[1:], radius=1, mask=inside)
    _, height, width = scene.painting.shape
    pixels = region.repeat_interleave(stride, 0).repeat_interleave(stride, 1)
    return pixels[None, :height, :width].float()


def _content(features: Features, scene: Scene) -> dict[int, _terms.Term]:
    return {tap: _terms.content(x) for tap, x in features.samples(scene.pasted, _CONTENT).items()}


def _total(
    weights: dict[int, float], terms: dict[int, _terms.Term], samples: dict[int, Tensor]
) -> Tensor:
    return sum(weight * terms[tap](samples[tap]) for tap, weight in weights.items())
