"""Shrinking and smoothing of [C, H, W] tensors. Near an edge, only the pixels inside count."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from hotloop.harmonize._pictures import LUMA


def shrunk(picture: Tensor, factor: int) -> Tensor:
    """The means of square cells. The size is rounded up, as the network's is."""
    return functional.avg_pool2d(picture, factor, ceil_mode=True)


def luma(picture: Tensor) -> Tensor:
    return sum(weight * plane for weight, plane in zip(LUMA, picture.split(1), strict=True))


def box_blur(picture: Tensor, radius: int) -> Tensor:
    return _weighted_mean(picture, [1.0] * (2 * radius + 1))


def gaussian_blur(picture: Tensor, radius: int, sigma: float) -> Tensor:
    taps = [math.exp(-0.5 * (offset / sigma) ** 2) for offset in range(-radius, radius + 1)]
    return _weighted_mean(picture, taps)


def guided(picture: Tensor, guide: Tensor, radius: int, epsilon: float) -> Tensor:
    """He, Sun and Tang's filter: in each window, the best affine function of the guide's RGB."""

    def mean(x: Tensor) -> Tensor:
        return box_blur(x.flatten(0, -3), radius).view(x.shape)

    def covariance(x: Tensor) -> Tensor:  # [3, C, H, W]
        return mean(guide[:, None] * x) - mean(guide)[:, None] * mean(x)

    rows = covariance(guide) + epsilon * torch.eye(3).to(guide)[..., None, None]
    # Cramer's rule, for a symmetric 3 by 3 system at each pixel.
    adjugate = torch.linalg.cross(rows.roll(-1, 0), rows.roll(-2, 0), dim=1)
    inverse = adjugate / (adjugate[0] * rows[0]).sum(0)
    slopes = (inverse[:, :, None] * covariance(picture)).sum(1)
    offsets = mean(picture) - (slopes * mean(guide)[:, None]).sum(0)
    return (mean(slopes) * guide[:, None]).sum(0) + mean(offsets)


def _weighted_mean(picture: Tensor, taps: list[float]) -> Tensor:
    """Sums of shifted copies: a GPU's convolution would round its inputs to 10 bits."""
    radius = len(taps) // 2
    x = torch.cat([picture, torch.ones_like(picture[:1])])
    for _ in range(2):
        padded = functional.pad(x, (radius, radius))
        x = torch.zeros_like(x)
        for start, weight in enumerate(taps):
            x.add_(padded[..., start : start + x.shape[-1]], alpha=weight)
        x = x.mT
    return x[:-1] / x[-1]
