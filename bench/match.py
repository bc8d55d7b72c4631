"""On ReLU of normal noise. The search is by cosine, with 3 x 3 patches."""

import importlib.util
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import avg_pool2d, fold, normalize, pad, unfold

from bench import index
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


def nearest(bench: Bench, channels: int, side: int, period: int | None = None) -> Timings:
    """With a period, both maps repeat a tile of that side."""
    tile = period or side
    query, key = torch.randn(2, channels, tile, tile).relu().tile(side // tile, side // tile)
    shifted = partial(by_shifting, query, key, 44 if bench.on_gpu else 22)
    field = match.nearest(query, key).field
    require_exact(query, key, [(field[..., 1] * side + field[..., 0]).flatten(), shifted()])
    peers = bench.time_peers(
        {"PyTorch unfold": lambda: by_unfolding(query, key), "PyTorch shifted 1x1": shifted}
    )
    return Timings(bench.time(lambda: match.nearest(query, key)), peers)


def nearest_in_pairs(bench: Bench, pairs: int, channels: int, side: int) -> Timings:
    """A batch of small maps, by the wall clock."""
    query, key = torch.randn(2, pairs, channels, side, side).relu()
    field = match.nearest(query, key).field
    for i in (0, pairs - 1):
        require_exact(query[i], key[i], [(field[i, ..., 1] * side + field[i, ..., 0]).flatten()])

    def theirs() -> torch.Tensor:
        queries, keys = (unfold(x, 3, padding=1) for x in (query, key))
        return (queries.mT @ normalize(keys)).argmax(2)

    seconds = bench.time(lambda: match.nearest(query, key), waits=True)
    return Timings(seconds, bench.time_peers({"PyTorch unfold": theirs}))


def scores(bench: Bench, channels: int, side: int, patch: int) -> Timings:
    """Squared distances, beside torch.cdist of the unfolded patches."""
    query, key = torch.randn(2, channels, side, side).relu()

    def theirs() -> torch.Tensor:
        return torch.cdist(*(unfold(x, patch, padding=patch // 2).T for x in (query, key)))

    ours = partial(match.scores, query, key, patch=patch, metric="l2")
    require(torch.allclose(ours(), theirs().square(), rtol=1e-4), "distances")
    return Timings(bench.time(ours), bench.time_peers({"torch.cdist": theirs}))


def match_bytes(bench: Bench, height: int, width: int) -> Timings:
    """Two uint8 colour pictures, with their channels last."""
    source, reference = (torch.rand(height, width, 3).pow(n).mul(256).byte() for n in (1, 2))
    ours = partial(match.match_histograms, source, reference, channel_axis=-1)
    on_host = source.numpy(force=True), reference.numpy(force=True)
    theirs = partial(
        importlib.import_module("skimage.exposure").match_histograms, *on_host, channel_axis=-1
    )
    require(np.abs(ours().numpy(force=True) - theirs().astype(int)).max() <= 1, "values")
    return Timings(bench.time(ours), {"scikit-image": bench.time(theirs, waits=True)})


def nearest_half_blank(bench: Bench, channels: int, side: int) -> Timings:
    """Half of the query is zeros, which tie with every key."""
    query, key = torch.randn(2, channels, side, side).relu()
    query[:, : side // 2] = 0
    field = match.nearest(query, key).field
    require_exact(query, key, [(field[..., 1] * side + field[..., 0]).flatten()])
    return Timings(bench.time(lambda: match.nearest(query, key)))


def nearest_among_near_ties(bench: Bench, channels: int, side: int) -> Timings:
    """Both maps repeat a tile under faint noise, so over 100 keys nearly tie for a query."""
    tiles = torch.randn(2, channels, 8, 8).relu().tile(side // 8, side // 8)
    query, key = tiles + 1e-3 * torch.randn_like(tiles)
    field = match.nearest(query, key).field
    require_exact(query, key, [(field[..., 1] * side + field[..., 0]).flatten()])
    return Timings(bench.time(lambda: match.nearest(query, key)))


def command(bench: Bench) -> Timings:
    """`hotloop match` at its defaults, in a new process, on a cut-out of a smooth picture."""
    blotches = Image.fromarray(np.random.default_rng(0).integers(256, size=(43, 58, 3), dtype="u1"))
    painting = blotches.resize((1165, 859), Image.Resampling.BICUBIC)
    with tempfile.TemporaryDirectory() as folder:
        a, b, out = (f"{folder}/{name}.png" for name in ("a", "b", "out"))
        painting.crop((0, 0, 600, 400)).save(a)
        painting.save(b)
        words = [
            sys.executable,
            "-m",
            "hotloop",
            "match",
            a,
            b,
            f"--out={out}",
            f"--device={bench.device}",
        ]
        work = partial(subprocess.run, words, check=True, capture_output=True)
        work()
        with Image.open(out) as rebuilt, Image.open(a) as wanted:
            errors = np.asarray(rebuilt, float) - np.asarray(wanted.resize(rebuilt.size))
        require(np.abs(errors).mean() < 10, "the picture is rebuilt")
        return Timings(bench.time(work, waits=True))


def nearest_in_pictures(bench: Bench, height: int, width: int, patch: int = 7) -> Timings:
    """By distance, between three-channel pictures. One query in a thousand is checked."""
    query, key = torch.rand(2, 3, height, width)
    ours = partial(match.nearest, query, key, patch=patch, metric="l2")
    queries, keys = (unfold(x.double(), patch, padding=patch // 2).T for x in (query, key))
    x, y = ours().field.flatten(0, 1)[::1000].T
    best = torch.cdist(queries[::1000], keys).amin(1).square()
    found = (queries[::1000] - keys[y * width + x]).square().sum(1)
    require((found <= best * (1 + 5e-6)).all(), "the best key")
    return Timings(bench.time(ours))


def search_random(bench: Bench, channels: int, side: int) -> Timings:
    """Two feature pairs scored together are one pair with their channels stacked."""
    query, key = torch.randn(2, channels, side, side).relu()
    ours = partial(match.search_random, query, key, radius=6)
    result, start = ours(), ours(iterations=0)
    found = (result.field[..., 1] * side + result.field[..., 0]).flatten()
    scores = (unit_patches(query) * unit_patches(key)[found]).sum(1)
    require((scores - result.score.flatten()).abs().max() <= 5e-6, "scores")
    require((result.score > start.score).float().mean() > 0.9, "progress")
    return Timings(bench.time(ours))


def masked_map(channels: int, side: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The mask is a disc over a quarter of the map."""
    squares = (torch.arange(side) - side / 2).square()
    return torch.randn(channels, side, side).relu(), squares + squares[:, None] < side**2 / (
        4 * torch.pi
    )


def require_counts(values: torch.Tensor, counts: torch.Tensor) -> None:
    """`counts` bins each row between its extremes. A value that float32 cannot tell from a bin's
    edge may be on either side of it."""
    ordered = values.double().sort().values
    lo, hi, bins = ordered[:, :1], ordered[:, -1:], counts.shape[1]
    edges = lo + (hi - lo) * torch.arange(1, bins) / bins
    doubt = 2 * torch.finfo(torch.float32).eps * (hi - lo)
    least, most = (torch.searchsorted(ordered, edges + side * doubt) for side in (-1, 1))
    below = counts.cumsum(1)
    require((below[:, -1] == values.shape[1]).all(), "every value is counted")
    require(((least <= below[:, :-1]) & (below[:, :-1] <= most)).all(), "counts")


def histogram(bench: Bench, channels: int, side: int, bins: int = 256) -> Timings:
    x, mask = masked_map(channels, side)
    pixels, starts = mask.flatten().nonzero()[:, 0], torch.arange(channels)[:, None] * bins

    def theirs() -> torch.Tensor:
        values = x.flatten(1)[:, pixels]
        lo, hi = values.aminmax(dim=1, keepdim=True)
        places = ((values - lo) / (hi - lo) * bins).long().clamp_(max=bins - 1) + starts
        return places.flatten().bincount(minlength=channels * bins).view(channels, bins)

    ours = partial(match.histogram, x, bins, mask=mask)
    for counts in (ours(), theirs()):
        require_counts(x.flatten(1)[:, pixels], counts)
    return Timings(bench.time(ours), bench.time_peers({"PyTorch": theirs}))


def remap(bench: Bench, channels: int, side: int, bins: int = 256) -> Timings:
    x, mask = masked_map(channels, side)
    counts = match.histogram(torch.randn_like(x).relu(), bins, lo=0, hi=5)
    pixels = mask.flatten().nonzero()[:, 0]
    running = pad(counts.cumsum(1), (1, 0)) * len(pixels)
    places = torch.arange(len(pixels)) * counts.sum(1, keepdim=True)

    def theirs() -> torch.Tensor:
        order = x.flatten(1)[:, pixels].argsort(dim=1, stable=True)
        found = torch.searchsorted(running, places, right=True) - 1
        shares = (places - running.gather(1, found)) / (counts.gather(1, found) * len(pixels))
        return x.flatten(1).scatter(1, pixels[order], (found + shares) * (5 / bins)).view_as(x)

    ours = partial(match.remap, x, counts, 0, 5, mask=mask)
    require((ours() - theirs()).abs().max() <= 2e-6, "values")
    return Timings(bench.time(ours), bench.time_peers({"PyTorch": theirs}))


def vote(bench: Bench, channels: int, side: int) -> Timings:
    source = torch.randn(channels, side, side).relu()
    field = torch.randint(side, (side, side, 2), dtype=torch.int32)

    def theirs() -> torch.Tensor:
        found = (field[..., 1] * side + field[..., 0]).flatten()
        patches = unfold(torch.cat([source, torch.ones(1, side, side)]), 3, padding=1)
        sums = fold(patches[:, found], (side, side), 3, padding=1)
        return sums[:-1] / sums[-1]

    ours = partial(match.vote, source, field, patch=3)
    require((ours() - theirs()).abs().max() <= 2e-6, "means")
    return Timings(bench.time(ours), bench.time_peers({"PyTorch": theirs}))


def cases(bench: Bench) -> Iterator[Case]:
    yield from index.cases(bench)
    for channels, side in _GPU_SHAPES if bench.on_gpu else _CPU_SHAPES:
        yield Case(
            f"match.nearest {channels} x {side} x {side}", partial(nearest, bench, channels, side)
        )
    channels, side = _CPU_SHAPES[0]
    for name, period in (("flat", 1), ("tiled", 8)):
        yield Case(
            f"match.nearest {channels} x {side} x {side}, {name}",
            partial(nearest, bench, channels, side, period),
        )
    name = f"match.nearest {channels} x {side} x {side}, half zeros"
    yield Case(name, partial(nearest_half_blank, bench, channels, side))
    name = f"match.nearest {channels} x {side} x {side}, near ties"
    yield Case(name, partial(nearest_among_near_ties, bench, channels, side))
    yield Case(
        "match.nearest 32 pairs of 256 x 32 x 32", partial(nearest_in_pairs, bench, 32, 256, 32)
    )
    for patch in (1, 3):
        yield Case(
            f"match.scores 256 x 64 x 64, patch {patch}", partial(scores, bench, 256, 64, patch)
        )
    if importlib.util.find_spec("skimage"):
        yield Case(
            "match.match_histograms 2000 x 3000 x 3, uint8", partial(match_bytes, bench, 2000, 3000)
        )
    yield Case("match.command 600 x 400 in 1165 x 859", partial(command, bench), steady=False)
    height, width = (500, 700) if bench.on_gpu else (150, 200)
    yield Case(
        f"match.nearest 3 x {height} x {width}, patch 7, l2",
        partial(nearest_in_pictures, bench, height, width),
    )
    for measure, channels, side in (
        (search_random, 512, 176 if bench.on_gpu else 88),
        (histogram, 64, 700),
        (remap, 64, 700),
        (vote, 256, 176),
    ):
        name = f"match.{measure.__name__} {channels} x {side} x {side}"
        yield Case(name, partial(measure, bench, channels, side))
