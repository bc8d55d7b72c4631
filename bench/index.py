"""Searches of a built Index, beside PyTorch's exact form and, on the CPU, faiss's flat index."""

import importlib
import importlib.util
from collections.abc import Iterator
from functools import partial
from typing import Literal, TypeAlias

import torch
from torch import Tensor
from torch.nn.functional import normalize

import hotloop
from bench.harness import Bench, Case, Timings, Work, require
from hotloop import match

Metric: TypeAlias = Literal["l2", "dot", "cosine"]

# Queries, vectors and width.
_GPU_SHAPES = ((10_000, 1_000_000, 128), (25_088, 200_000, 1024), (16, 1_000_000, 768))
_CPU_SHAPES = ((1000, 200_000, 128), (1000, 20_000, 1024), (16, 200_000, 768))
_CHECKED_QUERIES = 16
# PyTorch holds about this many scores at once.
_GPU_SCORES, _CPU_SCORES = 1 << 30, 1 << 25


def peers_for(vectors: Tensor, queries: Tensor, k: int, metric: Metric) -> dict[str, Work]:
    """What depends only on the bank is done beforehand, as it is for hotloop."""
    keys = normalize(vectors) if metric == "cosine" else vectors
    offsets = keys.square().sum(1) / -2
    rows = max((_GPU_SCORES if keys.is_cuda else _CPU_SCORES) // len(keys), 1)

    def best(part: Tensor) -> Tensor:
        scores = torch.addmm(offsets, part, keys.T) if metric == "l2" else part @ keys.T
        return scores.topk(k).indices

    peers: dict[str, Work] = {"PyTorch": lambda: [best(part) for part in queries.split(rows)]}
    if not keys.is_cuda and importlib.util.find_spec("faiss"):
        faiss = importlib.import_module("faiss")
        faiss.omp_set_num_threads(hotloop.threads())
        flat = (faiss.IndexFlatL2 if metric == "l2" else faiss.IndexFlatIP)(keys.shape[1])
        flat.add(keys.numpy())
        peers["faiss"] = partial(flat.search, queries.numpy(), k)
    return peers


def require_best(vectors: Tensor, queries: Tensor, metric: Metric, ids: Tensor) -> None:
    """For a sample of the queries, each place is within 5e-6 of the true one in float64."""
    keys = normalize(vectors.double()) if metric == "cosine" else vectors.double()
    norms = keys.norm(dim=1)
    for i in torch.randperm(len(queries))[:_CHECKED_QUERIES].tolist():
        query, found = queries[i].double(), ids[i]
        if metric == "l2":
            sizes = (keys - query).square_().sum(1)
            merits = -sizes
        else:
            merits, sizes = keys @ query, norms * query.norm()
        best, true = merits.topk(len(found))
        require(len(found.unique()) == len(found) and found.min() >= 0, "k different ids")
        require((best - merits[found] <= 5e-6 * sizes[found].maximum(sizes[true])).all(), "k best")


def search(bench: Bench, queries: int, count: int, width: int) -> Timings:
    """Normal noise, by dot product, with k = 10."""
    vectors, asked = torch.randn(count, width), torch.randn(queries, width)
    ours = partial(match.Index(vectors, metric="dot").search, asked, 10)
    require_best(vectors, asked, "dot", ours()[1])
    return Timings(bench.time(ours), bench.time_peers(peers_for(vectors, asked, 10, "dot")))


def cases(bench: Bench) -> Iterator[Case]:
    for shape in _GPU_SHAPES if bench.on_gpu else _CPU_SHAPES:
        yield Case("match.Index {} in {} x {}".format(*shape), partial(search, bench, *shape))
