"""Half of a large table's rows, by shuffled or skewed int32 ids."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import torch

from bench.harness import Bench, Case, Timings, require
from hotloop import rows


def table_rows(bench: Bench) -> int:
    return 10_485_760 if bench.on_gpu else 2_097_152


def make_ids(count: int, skewed: bool) -> torch.Tensor:
    if not skewed:
        return torch.randperm(count, dtype=torch.int32)[: count // 2].clone()
    # A power law, spread over the table by a multiplier.
    uniform = torch.rand(count // 2, dtype=torch.float64)
    ranks = ((1 + (count**-0.05 - 1) * uniform) ** -20).long()
    return (ranks * 7368787 % count).int()


def gather(bench: Bench, dim: int) -> Timings:
    table = torch.randn(table_rows(bench), dim)
    ids = make_ids(len(table), skewed=False)
    out = rows.gather(table, ids)
    require(torch.equal(out, table[ids]), "gather")
    peers = {
        "copy": bench.time_copy(out),
        "PyTorch": bench.time(lambda: torch.index_select(table, 0, ids, out=out), flush=True),
    }
    if not bench.on_gpu:
        arrays = table.numpy(), ids.numpy()
        peers["NumPy"] = bench.time(lambda: np.take(*arrays, axis=0, out=out.numpy(), mode="clip"))
    return Timings(bench.time(lambda: rows.gather(table, ids, out=out), flush=True), peers)


def scatter_add(bench: Bench, skewed: bool) -> Timings:
    table = torch.randn(table_rows(bench), 128)
    ids = make_ids(len(table), skewed)
    source = torch.randn(len(ids), 128)
    expected = table.double().index_add_(0, ids, source.double())
    rows.scatter_add(table, ids, source)
    require((expected.sub_(table).abs_().amax(1) <= 1e-5 * (1 + table.abs().amax(1))).all(), "sums")
    del expected

    def index_add() -> None:
        table.index_add_(0, ids, source)

    peers = {"copy": bench.time_copy(source), "index_add_": bench.time(index_add, flush=True)}
    if bench.on_gpu:
        torch.use_deterministic_algorithms(True)
        peers["deterministic index_add_"] = bench.time(index_add, flush=True)
        torch.use_deterministic_algorithms(False)
    return Timings(bench.time(lambda: rows.scatter_add(table, ids, source), flush=True), peers)


def cases(bench: Bench) -> Iterator[Case]:
    for dim in (8, 32, 100, 127, 128) if bench.on_gpu else (128,):
        yield Case(f"rows.gather dim {dim}", partial(gather, bench, dim))
    yield Case("rows.scatter_add dim 128", partial(scatter_add, bench, False))
    yield Case("rows.scatter_add dim 128, skewed", partial(scatter_add, bench, True))
