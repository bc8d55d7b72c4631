"""Searches of an Index, over its shapes and the kinds of data that banks hold."""

from collections.abc import Iterator
from functools import partial

import torch

from bench.index import Metric, peers_for, require_best
from bench.sweep.contest import Contest, Recipe, SweepBench
from bench.sweep.draws import Draws
from hotloop import match


def vectors_like(data: str, count: int, centres: torch.Tensor) -> torch.Tensor:
    noise = torch.randn(count, centres.shape[1])
    if data in ("noise", "offset"):
        return noise + 100 if data == "offset" else noise
    blur = 0.05 if data == "clustered" else 0
    return centres[torch.randint(len(centres), (count,))] + blur * noise


def index(
    _: SweepBench,
    queries: int,
    count: int,
    width: int,
    k: int,
    metric: Metric,
    data: str,
    kinds: int,
) -> Contest:
    """`kinds` is the number of clusters, or of different vectors."""
    centres = torch.randn(kinds, width)
    vectors, asked = (vectors_like(data, each, centres) for each in (count, queries))
    return Contest(
        partial(match.Index(vectors, metric=metric).search, asked, k),
        lambda got: require_best(vectors, asked, metric, got[1]),
        peers_for(vectors, asked, k, metric),
    )


def recipes(draws: Draws) -> Iterator[Recipe]:
    for draw in draws("index", 32):
        values, work = draw.by_device(cpu=(1 << 25, 1 << 33), gpu=(1 << 28, 1 << 39))
        width = draw.size(2, 4096)
        count = draw.size(256, min(values // width, 1 << 22))
        # For the peers, choosing the best costs about as much as 64 more channels.
        queries = draw.size(1, min(work // (count * (width + 64)), values // width, 1 << 20))
        yield partial(
            index,
            queries=queries,
            count=count,
            width=width,
            k=draw.size(1, 256),
            metric=draw.one_of("l2", "dot", "cosine"),
            data=draw.one_of("noise", "clustered", "duplicated", "offset"),
            kinds=draw.size(4, 4096),
        )
