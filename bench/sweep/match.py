"""Searches, fields and histograms beside PyTorch's exact forms, and scikit-image."""

import importlib.util
import math
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch.nn.functional import fold, max_pool2d, pad, unfold

from bench.harness import Work, require
from bench.match import require_counts
from bench.sweep import index
from bench.sweep.contest import Contest, Recipe, SweepBench, require_close, rounding
from bench.sweep.draws import Draw, Draws
from hotloop import match

Metric: TypeAlias = Literal["cosine", "dot", "mean_dot", "l2"]

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
_METRICS: tuple[Metric, ...] = ("cosine", "l2", "dot", "mean_dot")
# What docs/match.md guarantees of a search.
_ACCURACY = 5e-6
_CHECKED_QUERIES = 256
# A peer holds about this many scores at once.
_GPU_SCORES, _CPU_SCORES = 1 << 28, 1 << 23


class Map(NamedTuple):
    channels: int
    height: int
    width: int
    dtype: torch.dtype

    def __str__(self) -> str:
        return f"{self.channels}x{self.height}x{self.width} {self.dtype}"

    @property
    def area(self) -> int:
        return self.height * self.width

    def noise(self) -> torch.Tensor:
        x = torch.randn(self.channels, self.height, self.width)
        if not self.dtype.is_floating_point:
            x = x.sigmoid_().mul_(torch.iinfo(self.dtype).max)
        return x.to(self.dtype)

    def field_into(self, key: "Map") -> torch.Tensor:
        ends = key.width, key.height
        return torch.stack([torch.randint(n, (self.height, self.width)) for n in ends], -1).int()


def draw_map(draw: Draw, channels: int, most_area: int, dtype: torch.dtype) -> Map:
    """Up to four times as wide as it is high, or the reverse."""
    area, aspect = draw.amount(256, most_area), draw.size(25, 400) / 100
    height = round(math.sqrt(area / aspect))
    return Map(channels, height, area // height, dtype)


def features(query: Map, key: Map, data: str) -> list[torch.Tensor]:
    """Noise; or 16 vectors over and over, either exactly or blurred into tight clusters."""
    maps, centres = [query.noise(), key.noise()], torch.randn(query.channels, 16)
    if data == "noise":
        return maps
    blur = 0.02 if data == "clustered" else 0
    return [(centres[:, torch.randint(16, x.shape[1:])] + blur * x).to(x.dtype) for x in maps]


def patches(x: torch.Tensor, patch: int) -> torch.Tensor:
    """[H W, C patch^2], with zeros outside the map."""
    return unfold(x[None], patch, padding=patch // 2)[0].T


def positions(field: torch.Tensor, key: Map) -> torch.Tensor:
    return (field[..., 1].long() * key.width + field[..., 0]).flatten()


def pair_scores(
    queries: torch.Tensor, keys: torch.Tensor, metric: Metric, patch: int
) -> torch.Tensor:
    """[Q, K], as hotloop defines them."""
    if metric == "l2":
        squares = torch.addmm(keys.square().sum(1), queries, keys.T, alpha=-2)
        return squares.add_(queries.square().sum(1, keepdim=True))
    if metric == "cosine":
        queries, keys = (x / x.norm(dim=1, keepdim=True).clamp(min=1e-30) for x in (queries, keys))
    return (queries / patch**2 if metric == "mean_dot" else queries) @ keys.T


def exact_scores(
    queries: torch.Tensor, keys: torch.Tensor, metric: Metric, patch: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each pair's score in float64, and the error that hotloop's guarantee allows it."""
    scores = pair_scores(queries, keys, metric, patch)
    norms = queries.norm(dim=1, keepdim=True) * keys.norm(dim=1)
    if metric == "cosine":
        return scores * norms / (norms + 1e-9), torch.full_like(scores, _ACCURACY)
    if metric == "l2":  # The second term is this reference's own rounding.
        return scores, _ACCURACY * scores.abs() + 1e-13 * norms
    return scores, _ACCURACY * norms / (patch**2 if metric == "mean_dot" else 1)


def require_best(
    maps: list[torch.Tensor],
    found: torch.Tensor,
    metric: Metric,
    patch: int,
    candidates: torch.Tensor | None = None,
) -> None:
    """For a sample of the queries, the key that was found is as good as any of their candidates."""
    queries, keys = (patches(x.double(), patch) for x in maps)
    require(((found >= 0) & (found < len(keys))).all(), "every query has a key")
    sample = torch.randperm(len(queries))[:_CHECKED_QUERIES]
    scores, allowed = exact_scores(queries[sample], keys, metric, patch)
    gains, chosen = -scores if metric == "l2" else scores, found[sample, None]
    # The guarantee may be relative to either key's norm.
    rivals = gains - allowed.maximum(allowed.gather(1, chosen))
    if candidates is not None:
        require((candidates[sample] == chosen).any(1).all(), "the key is a candidate")
        rivals = rivals.gather(1, candidates[sample])
    require((gains.gather(1, chosen) >= rivals).all(), "the best key")


def merits(products: torch.Tensor, key_squares: torch.Tensor, metric: Metric) -> torch.Tensor:
    """The keys are along the last axis. What is the same for all of a query's keys is left out."""
    if metric == "cosine":
        products.mul_(key_squares.rsqrt())
    elif metric == "l2":
        products.sub_(key_squares, alpha=0.5)
    return products


def best_key(products: torch.Tensor, key_squares: torch.Tensor, metric: Metric) -> torch.Tensor:
    return merits(products, key_squares, metric).argmax(-1)


def by_unfolding(maps: list[torch.Tensor], metric: Metric, patch: int, held: int) -> torch.Tensor:
    queries, keys = (patches(x.float(), patch) for x in maps)
    squares, parts = keys.square().sum(1), queries.split(max(held // len(keys), 1))
    return torch.cat([best_key(part @ keys.T, squares, metric) for part in parts])


def by_shifting(maps: list[torch.Tensor], metric: Metric, patch: int, held: int) -> torch.Tensor:
    """One-pixel products for a band of query rows, summed along their diagonals."""
    squares = patches(maps[1].float().square().sum(0, keepdim=True), patch).sum(1)
    query, key = (pad(x.float(), [patch // 2] * 4) for x in maps)
    band, found = max(held // (query.shape[2] * key[0].numel()), patch), []
    for top in range(0, maps[0].shape[1], band):
        part = query[:, top : top + band + patch - 1]
        sums = (part.flatten(1).T @ key.flatten(1)).view(*part.shape[1:], *key.shape[1:])
        for axis in (0, 1):
            windows = sums.unfold(axis, patch, 1).unfold(axis + 2, patch, 1)
            first, second, *rest = windows.diagonal(dim1=-2, dim2=-1).unbind(-1)
            sums = first + second
            for term in rest:
                sums += term
        found.append(best_key(sums.flatten(2), squares, metric).flatten())
    return torch.cat(found)


def nearest(
    bench: SweepBench, query: Map, key: Map, patch: int, metric: Metric, data: str
) -> Contest:
    maps, held = features(query, key, data), _GPU_SCORES if bench.on_gpu else _CPU_SCORES
    peers: dict[str, Work] = {"PyTorch unfold": partial(by_unfolding, maps, metric, patch, held)}
    if patch > 1 and query.channels >= 16:  # With fewer, its passes cost more than they save.
        peers["PyTorch shifted 1x1"] = partial(by_shifting, maps, metric, patch, held)
    return Contest(
        lambda: match.nearest(maps[0], maps[1], patch=patch, metric=metric),
        lambda got: require_best(maps, positions(got.field, key), metric, patch),
        peers,
    )


def k_nearest(
    bench: SweepBench, query: Map, key: Map, patch: int, metric: Metric, k: int, batch: int
) -> Contest:
    pairs = [features(query, key, "noise") for _ in range(batch)]
    maps = [torch.stack(each) for each in zip(*pairs, strict=True)]
    held = (_GPU_SCORES if bench.on_gpu else _CPU_SCORES) // batch

    def theirs() -> torch.Tensor:
        queries, keys = (unfold(x.float(), patch, padding=patch // 2) for x in maps)
        squares, parts = keys.square().sum(1, True), queries.mT.split(max(held // key.area, 1), 1)
        return torch.cat([merits(part @ keys, squares, metric).topk(k)[1] for part in parts], 1)

    def check(got: match.Result) -> None:
        found = torch.stack([positions(place, key) for place in got.field[-1]], 1)
        queries, keys = (patches(x.double(), patch) for x in pairs[-1])
        sample = torch.randperm(len(queries))[:_CHECKED_QUERIES]
        exact, allowed = exact_scores(queries[sample], keys, metric, patch)
        best = exact.topk(k, largest=metric != "l2")[0]
        require_close(exact.gather(1, found[sample]), best, allowed.amax(1, True), "the k best")

    ours = partial(match.nearest, *maps, k=k, patch=patch, metric=metric)
    return Contest(ours, check, {"PyTorch unfold": theirs})


def scores(_: SweepBench, query: Map, key: Map, patch: int, metric: Metric) -> Contest:
    maps = features(query, key, "noise")

    def check(got: torch.Tensor) -> None:
        queries, keys = (patches(x.double(), patch) for x in maps)
        sample = torch.randperm(len(queries))[:_CHECKED_QUERIES]
        require_close(got[sample], *exact_scores(queries[sample], keys, metric, patch), "scores")

    def theirs() -> torch.Tensor:
        queries, keys = (patches(x.float(), patch) for x in maps)
        return pair_scores(queries, keys, metric, patch)

    ours = partial(match.scores, *maps, patch=patch, metric=metric)
    return Contest(ours, check, {"PyTorch": theirs})


def search_window(_: SweepBench, maps: Map, patch: int, metric: Metric, radius: int) -> Contest:
    pair, field = features(maps, maps, "noise"), maps.field_into(maps)
    steps = torch.arange(-radius, radius + 1)
    offsets, last = torch.cartesian_prod(steps, steps), torch.tensor([maps.width, maps.height]) - 1

    def candidates() -> torch.Tensor:
        """[H W, offsets]. One that falls outside the key repeats another at its edge."""
        places = (field[:, :, None] + offsets).clamp_(min=0).minimum(last)
        return positions(places, maps).view(maps.area, -1)

    def theirs() -> torch.Tensor:
        queries, keys = (patches(x.float(), patch).contiguous() for x in pair)
        tried = candidates()
        products = torch.stack([(queries * keys[each]).sum(1) for each in tried.T], 1)
        return tried.gather(1, best_key(products, keys.square().sum(1)[tried], metric)[:, None])

    return Contest(
        lambda: match.search_window(
            pair[0], pair[1], field, radius=radius, patch=patch, metric=metric
        ),
        lambda got: require_best(pair, positions(got.field, maps), metric, patch, candidates()),
        {"PyTorch": theirs},
    )


def the_same(ours: Work, theirs: Work) -> Contest:
    """For an operation that only moves values."""
    return Contest(
        ours, lambda got: require(torch.equal(got, theirs()), "values"), {"PyTorch": theirs}
    )


def warp(_: SweepBench, source: Map) -> Contest:
    x, field = source.noise(), source.field_into(source)
    return the_same(
        lambda: match.warp(x, field),
        lambda: x.flatten(1).index_select(1, positions(field, source)).view_as(x),
    )


def neighbours(_: SweepBench, source: Map, radius: int) -> Contest:
    x, field, steps = source.noise(), source.field_into(source), torch.arange(2 * radius + 1)
    down, across = torch.cartesian_prod(steps, steps).T[:, :, None]
    return the_same(
        lambda: match.neighbours(x, field, radius=radius),
        lambda: pad(x, [radius] * 4)[:, field[:, None, :, 1] + down, field[:, None, :, 0] + across],
    )


def coverage(_: SweepBench, height: int, width: int, radius: int) -> Contest:
    """The matches are few enough to cover only part of the key."""
    key = Map(1, height, width, torch.float32)
    field = Map(1, -(-height // (2 * radius + 1)), width // 4, key.dtype).field_into(key)

    def theirs() -> torch.Tensor:
        hit = field.new_zeros(key.area, dtype=key.dtype).index_fill_(0, positions(field, key), 1)
        return max_pool2d(hit.view(1, height, width), 2 * radius + 1, 1, radius)[0] > 0

    return the_same(lambda: match.coverage(field, (height, width), radius=radius), theirs)


def vote(_: SweepBench, source: Map, patch: int) -> Contest:
    x, field = source.noise(), source.field_into(source)

    def plain(x: torch.Tensor) -> torch.Tensor:
        columns = patches(torch.cat([x, torch.ones_like(x[:1])]), patch).T
        sums = fold(columns[:, positions(field, source)], x.shape[1:], patch, padding=patch // 2)
        return sums[:-1] / sums[-1]

    def check(got: torch.Tensor) -> None:
        exact = plain(x.double())
        require_close(got, exact, rounding(exact, source.dtype) + 2e-6, "means")

    return Contest(lambda: match.vote(x, field, patch=patch), check, {"PyTorch": lambda: plain(x)})


def blend(_: SweepBench, maps: Map) -> Contest:
    a, b, mask = maps.noise(), maps.noise(), torch.rand(maps.height, maps.width) < 0.5

    def plain(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return torch.where(mask, b.lerp(a, 0.25), b)

    def check(got: torch.Tensor) -> None:
        exact = plain(a.double(), b.double())
        require_close(got, exact, rounding(exact, maps.dtype) + 1e-6, "values")

    return Contest(lambda: match.blend(a, b, mask, 0.25), check, {"PyTorch": lambda: plain(a, b)})


def histogram(_: SweepBench, source: Map, bins: int, data: str) -> Contest:
    """After a ReLU, half of the values fall in one bin."""
    x = source.noise().relu() if data == "relu" else source.noise()
    starts = torch.arange(source.channels)[:, None] * bins

    def by_bincount() -> torch.Tensor:
        values = x.flatten(1).float()
        lo, hi = values.aminmax(dim=1, keepdim=True)
        places = ((values - lo) * (bins / (hi - lo))).long().clamp_(max=bins - 1) + starts
        return places.flatten().bincount(minlength=source.channels * bins).view(-1, bins)

    peers: dict[str, Work] = {"bincount": by_bincount}
    if source.channels <= 16:
        peers["histc"] = lambda: torch.stack([channel.histc(bins) for channel in x.float()])
    return Contest(
        lambda: match.histogram(x, bins), lambda got: require_counts(x.flatten(1), got), peers
    )


def remap(_: SweepBench, source: Map, bins: int) -> Contest:
    """Onto the range from 0 to 1."""
    x, counts = source.noise(), torch.randint(1, 100, (source.channels, bins))
    ranks = torch.arange(source.area)

    def plain() -> torch.Tensor:
        running = pad(counts.cumsum(1), (1, 0))
        places, running = ranks * running[:, -1:], running * source.area
        found = torch.searchsorted(running, places, right=True) - 1
        shares = (places - running.gather(1, found)) / (counts.gather(1, found) * source.area)
        order = x.flatten(1).argsort(dim=1, stable=True)
        return torch.empty_like(shares).scatter_(1, order, (found + shares) / bins).view(x.shape)

    def check(got: torch.Tensor) -> None:
        expected = plain()
        # A value is not rounded to nearest where that would take it out of its bin.
        half = rounding(expected, source.dtype) + 5e-7
        is_at_edge = (expected * bins - (expected * bins).round()).abs() <= half * bins
        require_close(got, expected, half * (1 + is_at_edge), "values")

    return Contest(lambda: match.remap(x, counts, 0, 1), check, {"PyTorch": plain})


def by_quantiles(source: torch.Tensor, reference: torch.Tensor) -> torch.Tensor:
    """scikit-image's rule, for all channels at once: straight lines between the distinct values."""
    ordered, order = source.flatten(1).sort()
    levels = reference.flatten(1).sort().values
    ranks = torch.searchsorted(ordered, ordered, right=True) * levels.shape[1]
    above = levels.gather(1, (ranks - 1) // ordered.shape[1])
    first, end = (torch.searchsorted(levels, above, right=right) for right in (False, True))
    below = levels.gather(1, (first - 1).clamp_(min=0))
    shares = (ranks - first * ordered.shape[1]).to(source.dtype) / (
        (end - first) * ordered.shape[1]
    )
    return torch.empty_like(ordered).scatter_(1, order, below.lerp(above, shares)).view_as(source)


def match_histograms(bench: SweepBench, source: Map, reference: Map) -> Contest:
    x, y = source.noise(), reference.noise()

    def check(got: torch.Tensor) -> None:
        exact = by_quantiles(x.double(), y.double())
        allowed = rounding(exact, x.dtype) if x.is_floating_point() else 0.5
        require_close(got.double(), exact, allowed + 1e-6 * (1 + exact.abs()), "values")

    peers: dict[str, Work] = {"PyTorch": lambda: by_quantiles(x.float(), y.float())}
    if not bench.on_gpu and x.dtype != torch.bfloat16 and importlib.util.find_spec("skimage"):
        from skimage import exposure

        peers["scikit-image"] = partial(
            exposure.match_histograms, x.numpy(), y.numpy(), channel_axis=0
        )
    return Contest(lambda: match.match_histograms(x, y), check, peers)


def draw_search(draw: Draw, pairs: int, products: int) -> dict[str, Any]:
    """Two maps with at most so many pairs of patches, and multiply-adds to score them all."""
    channels, dtype = draw.size(1, 2048), draw.one_of(*_FLOATS)
    patch = draw.one_of(1, 3, 3, 5, 7) if channels <= 128 else draw.one_of(1, 3, 3)
    length = channels * patch**2
    pairs, area = min(pairs, products // length), draw.by_device(cpu=1 << 24, gpu=1 << 27) // length
    key = draw_map(
        draw, channels, min(area, pairs // 256, 1 << draw.by_device(cpu=16, gpu=19)), dtype
    )
    query = draw_map(draw, channels, min(area, pairs // key.area, 1 << 20), dtype)
    return {"query": query, "key": key, "patch": patch, "metric": draw.one_of(*_METRICS)}


def draw_source(draw: Draw, taps: int = 1, types: tuple[torch.dtype, ...] = _FLOATS) -> Map:
    """A picture or a network's features, for work that holds `taps` numbers for each value."""
    values = draw.by_device(cpu=1 << 23, gpu=1 << 26) // taps
    channels = draw.one_of(1, 3, draw.size(4, 512), draw.size(4, 512))
    return draw_map(draw, channels, min(values // channels, 1 << 24), draw.one_of(*types))


def recipes(draws: Draws) -> Iterator[Recipe]:
    yield from index.recipes(draws)
    for draw in draws("nearest", 24):
        limits = draw.by_device(cpu=(1 << 27, 1 << 35), gpu=(1 << 32, 1 << 41))
        data = draw.one_of("noise", "noise", "clustered", "duplicated")
        yield partial(nearest, **draw_search(draw, *limits), data=data)
    for draw in draws("k_nearest", 8):
        batch = draw.one_of(1, draw.size(2, 32))
        pairs, products = draw.by_device(cpu=(1 << 25, 1 << 33), gpu=(1 << 30, 1 << 39))
        search = draw_search(draw, pairs // batch, products // batch)
        yield partial(k_nearest, **search, k=draw.size(2, 128), batch=batch)
    for draw in draws("scores", 6):
        limits = draw.by_device(cpu=(1 << 24, 1 << 32), gpu=(1 << 29, 1 << 38))
        yield partial(scores, **draw_search(draw, *limits))
    for draw in draws("search_window", 4):
        patch, channels = draw.one_of(1, 3, 5), draw.size(1, 256)
        area = min(draw.by_device(cpu=1 << 22, gpu=1 << 26) // (channels * patch**2), 1 << 17)
        maps = draw_map(draw, channels, area, draw.one_of(*_FLOATS))
        metric, radius = draw.one_of(*_METRICS), draw.size(1, 4)
        yield partial(search_window, maps=maps, patch=patch, metric=metric, radius=radius)

    for draw in draws("warp", 3):
        yield partial(warp, source=draw_source(draw))
    for draw in draws("neighbours", 3):
        radius = draw.size(1, 3)
        yield partial(neighbours, source=draw_source(draw, (2 * radius + 1) ** 2), radius=radius)
    for draw in draws("coverage", 2):
        height, width = draw.size(32, 2048), draw.size(32, 2048)
        yield partial(coverage, height=height, width=width, radius=draw.size(1, 7))
    for draw in draws("vote", 4):
        patch = draw.one_of(3, 5, 7)
        yield partial(vote, source=draw_source(draw, patch**2 // 2), patch=patch)
    for draw in draws("blend", 3):
        yield partial(blend, maps=draw_source(draw))

    for draw in draws("histogram", 8):
        bins, data = draw.size(2, 65_536), draw.one_of("noise", "relu")
        yield partial(histogram, source=draw_source(draw), bins=bins, data=data)
    for draw in draws("remap", 4):
        yield partial(remap, source=draw_source(draw), bins=draw.size(2, 4096))
    for draw in draws("match_histograms", 8):
        source = draw_source(draw, 2, (*_FLOATS, torch.uint8, torch.uint16))
        reference = draw_map(draw, source.channels, 2 * source.area, source.dtype)
        yield partial(match_histograms, source=source, reference=reference)
