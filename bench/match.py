"""The exact search: cosine, 3 x 3 patches, on ReLU of normal noise."""

from collections.abc import Iterator
from functools import partial

import torch
from torch.nn.functional import avg_pool2d, normalize, pad, unfold

from bench.harness import Bench, Case, Timings, require
from hotloop import match

_GPU_SHAPES = ((512, 88), (256, 176), (256, 256))
_CPU_SHAPES = ((512, 88),)


def unit_patches(features: torch.Tensor) -> torch.Tensor:
    return normalize(unfold(features[None], 3, padding=1)[0].T)


def by_unfolding(query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
    keys = unit_patches(key).T
    return torch.cat([(part @ keys).argmax(1) for part in unit_patches(query).split(4096)])


def by_shifting(query: torch.Tensor, key: torch.Tensor, band: int) -> torch.Tensor:
    """One-pixel products for a band of query rows, summed along their diagonals."""
    weights = avg_pool2d(key.square().sum(0)[None], 3, 1, 1)[0].rsqrt()
    query, key = pad(query, (1, 1, 1, 1)), pad(key, (1, 1, 1, 1))
    found = []
    for top in range(0, query.shape[1] - 2, band):
        part = query[:, top : top + band + 2]
        s = (part.flatten(1).T @ key.flatten(1)).view(*part.shape[1:], *key.shape[1:])
        s = (s[:-2, :, :-2] + s[1:-1, :, 1:-1]).add_(s[2:, :, 2:])
        s = (s[:, :-2, :, :-2] + s[:, 1:-1, :, 1:-1]).add_(s[:, 2:, :, 2:])
        found.append(s.mul_(weights).flatten(2).argmax(2).flatten())
    return torch.cat(found)


def require_exact(query: torch.Tensor, key: torch.Tensor, found: list[torch.Tensor]) -> None:
    """Each search's key is within 5e-6 of the best, in float64, for every query."""
    queries, keys = unit_patches(query.double()), unit_patches(key.double()).T
    for start in range(0, len(queries), 2048):
        scores = queries[start : start + 2048] @ keys
        for positions in found:
            chosen = scores.gather(1, positions[start : start + 2048, None].long())[:, 0]
            require((scores.amax(1) - chosen).max() <= 5e-6, "the best key")


def nearest(bench: Bench, channels: int, side: int) -> Timings:
    query, key = torch.randn(2, channels, side, side).relu()
    shifted = partial(by_shifting, query, key, 44 if bench.on_gpu else 22)
    field = match.nearest(query, key).field
    require_exact(query, key, [(field[..., 1] * side + field[..., 0]).flatten(), shifted()])
    peers = {
        "PyTorch unfold": bench.time(lambda: by_unfolding(query, key)),
        "PyTorch shifted 1x1": bench.time(shifted),
    }
    return Timings(bench.time(lambda: match.nearest(query, key)), peers)


def cases(bench: Bench) -> Iterator[Case]:
    for channels, side in _GPU_SHAPES if bench.on_gpu else _CPU_SHAPES:
        yield Case(
            f"match.nearest {channels} x {side} x {side}", partial(nearest, bench, channels, side)
        )
