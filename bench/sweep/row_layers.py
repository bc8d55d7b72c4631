"""Many tables, graph layers and expert routing, each forward and backward, beside plain PyTorch."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import hotloop.torch
from bench.harness import require
from bench.sweep.contest import Contest, Recipe, SweepBench, deterministic
from bench.sweep.draws import Draws
from bench.sweep.rows import Lookups, bag_of_each_id, draw_lookups, integers, offsets_of

_FLOATS = torch.float32, torch.float32, torch.bfloat16, torch.float64


def both_passes(
    ours: Callable[..., Tensor], plain: Callable[..., Tensor], *inputs: Tensor
) -> Contest:
    upstream = torch.randn_like(plain(*inputs))

    def passes(function: Callable[..., Tensor], given: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        leaves = [each.detach().requires_grad_() for each in given]
        out = function(*leaves)
        return out.detach(), *torch.autograd.grad(out, leaves, upstream.to(out.dtype))

    def check(got: tuple[Tensor, ...]) -> None:
        allowed = max(
            2 * torch.finfo(inputs[0].dtype).eps, 1e-12 if upstream.element_size() == 8 else 1e-5
        )
        exact = passes(plain, tuple(each.double() for each in inputs))
        for one, wanted in zip(got, exact, strict=True):
            require((one - wanted).norm() <= allowed * (wanted.norm() + exact[0].norm()), "results")

    peers = {"deterministic PyTorch": deterministic(partial(passes, plain, inputs))}
    return Contest(partial(passes, ours, inputs), check, peers)


def aggregate(
    _: SweepBench, edges: Lookups, dtype: torch.dtype, reduce: Any, heads: int
) -> Contest:
    """With no heads there are no weights. The terms are odd numbers, so exact, and never 0."""
    index, senders, size = edges.ids().long(), edges.ids().long(), edges.length
    parts = max(min(heads, edges.dim), 1)
    shapes = [(size, parts, edges.dim // parts), (edges.number, parts)][: 2 if heads else 1]

    def ours(source: Tensor, weights: Tensor | None = None) -> Tensor:
        return hotloop.torch.aggregate(
            source, index, size, reduce=reduce, source_ids=senders, weights=weights
        )

    def plain(source: Tensor, weights: Tensor | None = None) -> Tensor:
        terms, zeros = source.index_select(0, senders), torch.zeros_like(source)
        terms = terms if weights is None else terms * weights[..., None]
        if reduce == "max":
            return zeros.scatter_reduce(
                0, index[:, None, None].expand_as(terms), terms, "amax", include_self=False
            )
        sums = zeros.index_add_(0, index, terms)
        return (
            sums
            if reduce == "sum"
            else sums / index.bincount(minlength=size).clamp(min=1).to(sums.dtype)[:, None, None]
        )

    return both_passes(ours, plain, *(2 * integers(*shape, dtype=dtype) + 1 for shape in shapes))


def segment_softmax(_: SweepBench, edges: Lookups, dtype: torch.dtype) -> Contest:
    index, size = edges.ids().long(), edges.length

    def plain(scores: Tensor) -> Tensor:
        zeros, places = scores.new_zeros(size, edges.dim), index[:, None].expand_as(scores)
        tops = zeros.scatter_reduce(0, places, scores.detach(), "amax", include_self=False)
        powers = (scores - tops.index_select(0, index)).exp()
        return powers / zeros.index_add_(0, index, powers).index_select(0, index)

    ours = partial(hotloop.torch.segment_softmax, index=index, size=size)
    return both_passes(ours, plain, torch.randn(edges.number, edges.dim, dtype=dtype))


def experts(_: SweepBench, slots: Lookups, k: int, dtype: torch.dtype) -> Contest:
    """The experts do nothing, so this is a dispatch and a combine."""
    tokens = max(slots.number // k, 1)
    chosen = slots._replace(number=tokens * k).ids().view(tokens, k)

    def ours(x: Tensor, gates: Tensor) -> Tensor:
        sent = hotloop.torch.dispatch(x, chosen, slots.length)
        return hotloop.torch.combine(sent.rows, sent, gates)

    def plain(x: Tensor, gates: Tensor) -> Tensor:
        order = chosen.flatten().argsort(stable=True)
        terms = x.index_select(0, order // k) * gates.flatten()[order, None]
        return torch.zeros_like(x).index_add_(0, order // k, terms)

    return both_passes(ours, plain, *(integers(tokens, n, dtype=dtype) for n in (slots.dim, k)))


def tables(
    _: SweepBench, ids: Lookups, count: int, length: int, sizes: str, optimizer: Any
) -> Contest:
    """A step of `count` tables, some half as wide, which share out the ids and the rows."""
    each = ids._replace(length=max(ids.length // count, 1), number=max(ids.number // count, 1))
    samples, dims = max(each.number // length, 1), [max(ids.dim >> i % 2, 1) for i in range(count)]
    module = hotloop.torch.EmbeddingTables(
        [(each.length, dim) for dim in dims], optimizer=optimizer, eps=1
    )
    theirs = [table.clone().requires_grad_() for table in module.weights]
    by_table, upstream = (
        [each.ids() for _ in dims],
        integers(samples, sum(dims), dtype=torch.float32),
    )
    starts = offsets_of(bag_of_each_id(each.number, samples, sizes), samples, ids.id_type)[:-1]
    ends = [
        *(starts + i * each.number for i in range(count)),
        starts.new_tensor([count * each.number]),
    ]
    listed, offsets = torch.cat(by_table), torch.cat(ends)
    kind = {
        "sgd": torch.optim.SGD,
        "adagrad": partial(torch.optim.Adagrad, eps=1),
        "adam": partial(torch.optim.SparseAdam, eps=1),
    }[optimizer]
    pool = partial(torch.nn.functional.embedding_bag, offsets=starts, mode="sum", sparse=True)

    def plain_step(weights: list[Tensor], stepper: Any) -> None:
        stepper.zero_grad()
        torch.cat(list(map(pool, by_table, weights)), 1).backward(upstream.to(weights[0].dtype))
        stepper.step()

    exact = [table.double().requires_grad_() for table in module.weights]
    plain_step(exact, kind(exact, module.lr))

    def check(_: None) -> None:
        for got, wanted in zip(module.weights, exact, strict=True):
            require(((got - wanted).abs() <= 1e-6 * (1 + wanted.abs())).all(), "weights")

    peers = {
        "deterministic PyTorch": deterministic(partial(plain_step, theirs, kind(theirs, module.lr)))
    }
    return Contest(lambda: module(listed, offsets).backward(upstream), check, peers, waits=True)


def smaller(ids: Lookups) -> Lookups:
    """The peers and the checks keep several rows in float64 for each id."""
    return ids._replace(length=max(ids.length // 8, 1), number=max(ids.number // 4, 1))


def recipes(draws: Draws) -> Iterator[Recipe]:
    for draw in draws("aggregate", 10):
        options: Any = {
            "reduce": draw.one_of("sum", "sum", "mean", "max"),
            "heads": draw.one_of(0, 1, 4, 4096),  # At most one for each column.
        }
        yield partial(
            aggregate, edges=smaller(draw_lookups(draw)), dtype=draw.one_of(*_FLOATS), **options
        )
    for draw in draws("segment_softmax", 3):
        edges = smaller(draw_lookups(draw))._replace(dim=draw.size(1, 16))
        yield partial(segment_softmax, edges=edges, dtype=draw.one_of(*_FLOATS))
    for draw in draws("experts", 4):
        slots = smaller(draw_lookups(draw))._replace(length=draw.size(2, 512))
        yield partial(experts, slots=slots, k=draw.size(1, 8), dtype=draw.one_of(*_FLOATS))
    for draw in draws("tables", 6):
        yield partial(
            tables,
            ids=smaller(draw_lookups(draw)),
            count=draw.size(1, 100),
            length=draw.size(1, 200),
            sizes=draw.one_of("even", "skewed", "hub"),
            optimizer=draw.one_of("sgd", "adagrad", "adam"),
        )
