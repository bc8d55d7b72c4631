"""What the passes measure.

Most terms are a squared error over the squared size of its target. So the weights between them
hold for any network, and for any size of object.
"""

from collections.abc import Callable, Collection
from typing import TypeAlias

import torch
from torch import Tensor

from hotloop import match
from hotloop.harmonize import _filters
from hotloop.harmonize._network import STAGES, Network
from hotloop.harmonize._scene import Scene

Term: TypeAlias = Callable[[Tensor], Tensor]
"""Scores samples: [n, C], one for each cell of a tap that is in the loose mask."""

_BINS = 256
_TINY = 1e-12
# The roughness of steps of 1%, which can hardly be seen.
_FINEST_GRAIN = 1e-4


class Features:
    """The network's view of a scene, with each channel scaled by its size in the painting."""

    def __init__(self, network: Network, scene: Scene) -> None:
        self._network = network
        maps = network.taps(scene.painting)
        self._gains = [_gains(tap) for tap in maps]
        self.painting = self._scaled(maps)
        self.masks = [cells(scene.loose[None].float(), tap, 0.5) for tap in range(STAGES)]
        self._indices = [mask.flatten().nonzero()[:, 0] for mask in self.masks]

    def maps(self, picture: Tensor) -> list[Tensor]:
        return self._scaled(self._network.taps(picture))

    def masked(self, values: Tensor, tap: int) -> Tensor:
        """The samples of a map of the window."""
        return values.permute(1, 2, 0).flatten(0, 1).index_select(0, self._indices[tap])

    def samples(self, picture: Tensor, taps: Collection[int]) -> dict[int, Tensor]:
        maps = self._network.taps(picture, max(taps) + 1)
        return {tap: self.masked(maps[tap], tap) * self._gains[tap] for tap in taps}

    def _scaled(self, maps: list[Tensor]) -> list[Tensor]:
        return [x.mul_(gains[:, None, None]) for x, gains in zip(maps, self._gains, strict=True)]


def cells(mask: Tensor, tap: int, share: float) -> Tensor:
    """The cells of a tap that hold this share as much of a [1, H, W] mask as the fullest does."""
    filled = _filters.shrunk(mask, 1 << tap)[0]
    return filled >= share * filled.max()


def content(target: Tensor) -> Term:
    scale = _inverse_size(target)
    return lambda samples: (samples - target).square().sum() * scale


def style(reference: Tensor) -> Term:
    error = content(_gram(reference))
    return lambda samples: error(_gram(samples))


def capped(term: Term, start: Tensor) -> Term:
    """Scaled to start at 1 at most. Beside a bare painting's small target, any object is so wrong
    that the term would swamp the rest."""
    scale = 1 / term(start).clamp(min=1)
    return lambda samples: term(samples) * scale


def bareness(scene: Scene, region: Tensor) -> Tensor:
    """1 if a [1, H, W] region of the painting shows no brushwork, and toward 0 the more it does."""
    grain = _roughness(scene.painting)[:, region[0, :-1, :-1] > 0].nanmedian().nan_to_num()
    return _FINEST_GRAIN / (grain + _FINEST_GRAIN)


def outline(scene: Scene, evenly: Tensor) -> Callable[[Tensor], Tensor]:
    """Scores how well a picture keeps the plain paste's strong edges, which leaves room for
    brushwork between them; and with the weight `evenly`, how well it keeps all alike."""

    def edges(picture: Tensor) -> Tensor:
        return torch.cat(_steps(_filters.gaussian_blur(picture, 2, 1)))

    target, inside = edges(scene.pasted), scene.loose[:-1, :-1]
    power = target.square().sum(0) * inside
    weight = power * _inverse_size(power) + evenly * inside * _inverse_size(power.sqrt())
    return lambda picture: ((edges(picture) - target).square() * weight).sum()


def speckle(scene: Scene, bare: Tensor) -> Callable[[Tensor], Tensor]:
    """A picture's total variation, in units of the painting's own grain."""
    per_grain, scale = bare / _FINEST_GRAIN, bare / (3 * scene.loose.sum())
    return lambda picture: (_roughness(picture) * per_grain + 1).sqrt().sum() * scale


def histogram(reference: Tensor) -> Term:
    """The distance to the same samples, moved in order so as to have the reference's histograms.

    Those are the nearest such values, so the gradient is exact although they count as constants.
    """
    lo, hi = reference.aminmax(dim=0)
    hi = torch.maximum(hi, lo + 1e-3)  # For a channel that never fires.
    counts = match.histogram(reference.T[:, None], _BINS, lo=lo, hi=hi)
    scale = _inverse_size(reference) * len(reference)

    def term(samples: Tensor) -> Tensor:
        values = samples.T.contiguous()
        moved = match.remap(values.detach()[:, None], counts, lo, hi)[:, 0]
        return (values - moved).square().sum() * (scale / len(samples))

    return term


def _steps(picture: Tensor) -> tuple[Tensor, Tensor]:
    """At each value, its differences to the right and below."""
    return picture[:, :-1].diff(dim=2), picture[:, :, :-1].diff(dim=1)


def _roughness(picture: Tensor) -> Tensor:
    right, below = _steps(picture)
    return (right.square() + below.square()) / 2


def _gram(samples: Tensor) -> Tensor:
    return samples.T @ samples / len(samples)


def _inverse_size(target: Tensor) -> Tensor:
    return 1 / (target.square().sum() + _TINY)


def _gains(tap: Tensor) -> Tensor:
    """Halfway to making the channels equal: a few loud ones would drown the rest, but the quietest
    are mostly noise. The mean square comes out as 1."""
    power = tap.square().mean((1, 2))
    gains = (power + 0.05 * power.mean() + _TINY) ** -0.25
    return gains * ((power * gains.square()).mean() + _TINY).rsqrt()
