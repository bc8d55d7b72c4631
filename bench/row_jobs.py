"""Whole jobs on rows: a recommender's step, a graph's uneven bags, and routing to experts."""

import importlib
import importlib.util
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import hotloop.torch
from bench.harness import Bench, Case, Timings, Work, require
from bench.rows import power_law
from hotloop import rows

_SHAPES = [(int(10 ** (2 + 4.5 * i / 25)), 128) for i in range(26)]
_BAG_LENGTH, _LEARNING_RATE = 20, 0.01
_STEPS_IN_A_ROW = 10


def fbgemm_tables(weights: tuple[Tensor, ...]) -> Callable[[Tensor, Tensor], Tensor]:
    """FBGEMM's CPU build, with row-wise Adagrad and a copy of these weights."""
    home = importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    tables = home.SplitTableBatchedEmbeddingBagsCodegen(
        [(*each.shape, home.EmbeddingLocation.HOST, home.ComputeDevice.CPU) for each in weights],
        optimizer=home.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=_LEARNING_RATE,
    )
    for to, each in zip(tables.split_embedding_weights(), weights, strict=True):
        to.copy_(each)
    return lambda ids, offsets: tables(ids, offsets)


def recommender(bench: Bench, batch: int) -> Timings:
    """The wall time of a forward pass, a backward pass and the update, among several in a row."""
    tables = hotloop.torch.EmbeddingTables(_SHAPES, lr=_LEARNING_RATE)
    by_table = [power_law(batch * _BAG_LENGTH, length) for length, _ in _SHAPES]
    ids, upstream = torch.cat(by_table), torch.randn(batch, len(_SHAPES), 128)
    offsets = torch.arange(0, len(ids) + 1, _BAG_LENGTH)

    def step(module: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        out = module(ids, offsets)
        out.backward(upstream.flatten(1))
        return out.detach()

    checked = 20
    before, own = tables.weights[checked].double(), by_table[checked]
    pooled = step(tables).view_as(upstream)[:, checked]
    require((pooled - before[own].view(batch, -1, 128).sum(1)).abs().max() < 1e-7, "sums")
    gradient = torch.zeros_like(before).index_add_(
        0, own, upstream[:, checked].double().repeat_interleave(_BAG_LENGTH, 0)
    )
    after = before - _LEARNING_RATE * gradient / (
        gradient.square().mean(1, keepdim=True).sqrt() + 1e-8
    )
    require((tables.weights[checked] - after).abs().max() < 1e-6, "the update")

    def in_a_row(work: Work) -> float:
        with torch._C.DisableTorchFunction():  # See Bench.time_host.
            return (
                bench.time(lambda: [work() is None for _ in range(_STEPS_IN_A_ROW)], waits=True)
                / _STEPS_IN_A_ROW
            )

    ours, peers = in_a_row(partial(step, tables)), {}
    if bench.with_peers and bench.on_gpu:
        peers["hotloop in a graph"] = bench.time_in_graph(partial(step, tables))
        plain = [each.clone().requires_grad_() for each in tables.weights]
        adagrad, starts = torch.optim.Adagrad(plain, _LEARNING_RATE), offsets[:batch]

        def plain_step() -> None:
            pool = partial(
                torch.nn.functional.embedding_bag, offsets=starts, mode="sum", sparse=True
            )
            adagrad.zero_grad()
            torch.stack(list(map(pool, by_table, plain)), 1).backward(upstream)
            adagrad.step()

        with torch._C.DisableTorchFunction():
            peers["PyTorch with Adagrad"] = bench.time(plain_step, waits=True)
    elif bench.with_peers and importlib.util.find_spec("fbgemm_gpu"):
        peers["FBGEMM"] = in_a_row(partial(step, fbgemm_tables(tables.weights)))
    return Timings(ours, peers)


def skewed_bags(bench: Bench) -> Timings:
    """Uniform ids, of which the largest bag has a twentieth."""
    bags = 1_000_000 if bench.on_gpu else 200_000
    table = torch.randint(-4, 5, (bags, 128), dtype=torch.float32)
    ids, owners = torch.randint(bags, (20 * bags,)), power_law(20 * bags, bags).sort().values
    offsets = torch.searchsorted(owners, torch.arange(bags + 1))
    matrix = torch.sparse_csr_tensor(
        offsets, ids, torch.ones(len(ids)), (bags, bags), check_invariants=False
    )
    out = rows.bag(table, ids, offsets)
    require(torch.equal(out, matrix @ table), "sums")
    peers = bench.time_peers({"CSR product": lambda: matrix @ table}, flush=True)
    return Timings(bench.time(lambda: rows.bag(table, ids, offsets, out=out), flush=True), peers)


def experts(bench: Bench, name: str) -> Timings:
    tokens, count, k = 16_384 if bench.on_gpu else 1024, 256, 8
    x, (gates, chosen) = torch.randn(tokens, 4096).bfloat16(), torch.rand(tokens, count).topk(k)
    gates, sent = gates.bfloat16(), hotloop.torch.dispatch(x, chosen, count)

    def plain_dispatch() -> tuple[Tensor, Tensor]:
        listed, order = chosen.flatten().sort(stable=True)
        return x[order // k], torch.searchsorted(listed, torch.arange(count + 1))

    def plain_combine() -> Tensor:
        return (sent.rows[sent.places] * gates[..., None]).sum(1)

    require(
        all(torch.equal(a, b.to(a.dtype)) for a, b in zip(sent, plain_dispatch(), strict=False)),
        "rows",
    )
    exact = x.float() * gates.float().sum(1, keepdim=True)
    require(
        ((hotloop.torch.combine(sent.rows, sent, gates) - exact).abs() <= exact.abs() / 250).all(),
        "sums",
    )
    works: dict[str, tuple[Work, Work]] = {
        "dispatch": (partial(hotloop.torch.dispatch, x, chosen, count), plain_dispatch),
        "combine": (partial(hotloop.torch.combine, sent.rows, sent, gates), plain_combine),
    }
    ours, theirs = works[name]
    return Timings(bench.time(ours, flush=True), bench.time_peers({"PyTorch": theirs}, flush=True))


def cases(bench: Bench) -> Iterator[Case]:
    yield Case("rows.bag dim 128, skewed sizes", partial(skewed_bags, bench))
    if not hasattr(hotloop.torch, "dispatch"):  # An earlier build, under --compare.
        return
    for batch in (2048, 16_384) if bench.on_gpu else (2048,):
        yield Case(f"rows.recommender step, batch {batch}", partial(recommender, bench, batch))
    for name in ("dispatch", "combine"):
        yield Case(f"rows.{name}, top 8 of 256", partial(experts, bench, name))
