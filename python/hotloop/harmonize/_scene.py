"""The pictures at the working size, cut down to the object and its surroundings, with its masks."""

from dataclasses import dataclass

import torch
from torch import Tensor

from hotloop.harmonize import _filters, _pictures
from hotloop.harmonize._network import STAGES
from hotloop.harmonize._placing import FAINT, Paste

# The loose mask reaches about 12 pixels past the object in a picture of 700.
_LOOSE_SIGMA = 35 / 3 / 700
# The blend fades out over twice this many pixels, from the object's edge.
_FEATHER = 2
_DEEPEST_STRIDE = 1 << (STAGES - 1)
# Context round the loose mask. More costs time, and less lets the network see the cut.
_MARGIN = 2 * _DEEPEST_STRIDE


@dataclass(frozen=True, eq=False)
class Scene:
    painting: Tensor  # RGB in [0, 1], whole. The rest are cut to the window.
    window: tuple[slice, slice]
    pasted: Tensor
    tight: Tensor  # [1, H, W]: how much of each pixel the object covers.
    weight: Tensor  # [1, H, W]: the repainted picture's share in the result.
    loose: Tensor  # Boolean [H, W]: the pixels that may move.

    @staticmethod
    def of(paste: Paste, device: torch.device) -> "Scene":
        painting, pasted, tight = (
            torch.from_numpy(_pictures.fractions(x)).to(device)
            for x in (paste.painting, paste.pasted, paste.cover[None])
        )
        grown = _filters.box_blur((tight > FAINT).float(), _FEATHER) > 0
        weight = _filters.gaussian_blur(grown.float(), _FEATHER, _FEATHER)
        sigma = max(_LOOSE_SIGMA * max(tight.shape), _FEATHER)
        spread = _filters.gaussian_blur(tight, round(1.5 * sigma), sigma)
        # A thin part hardly shows in the blur, but has to move too.
        loose = ((spread > 0.1) | (weight > 0))[0]
        window = _pictures.bounds(loose.cpu().numpy(), _MARGIN, _DEEPEST_STRIDE)
        return Scene(
            painting.expand(3, -1, -1),
            window,
            pasted[:, *window].expand(3, -1, -1).contiguous(),
            tight[:, *window],
            weight[:, *window],
            loose[window],
        )

    def blended(self, picture: Tensor) -> Tensor:
        """The object from `picture`, and its surroundings from the painting."""
        return torch.lerp(self.painting[:, *self.window], picture, self.weight)
