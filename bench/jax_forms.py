"""hotloop.jax under jit, beside the same work through PyTorch, by the wall clock.

Each side makes several calls in a row and then waits, as a training loop does.
"""

import importlib
import importlib.util
import os
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

import hotloop
import hotloop.torch
from bench.fit import make_spots, spot
from bench.harness import Bench, Case, Timings, Work, require
from bench.lbfgs import VALLEYS
from bench.rows import power_law
from bench.sweep import matrices

_CALLS_IN_A_ROW = 10


class Contest:
    def __init__(self, bench: Bench) -> None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch needs some too.
        self.bench = bench
        self.jax: Any = importlib.import_module("jax")
        self.hot: Any = importlib.import_module("hotloop.jax")

    def size(self, on_gpu: int) -> int:
        return on_gpu if self.bench.on_gpu else max(on_gpu // 32, 1)

    def compiled(self, function: Callable[..., Any], *given: Tensor, donates: bool = False) -> Work:
        """With `donates`, each call's result is the next one's first argument."""
        jax = self.jax
        arrays = [jax.numpy.array(jax.dlpack.from_dlpack(each.detach())) for each in given]
        jitted = jax.jit(function, donate_argnums=(0,) if donates else ())

        def call() -> Any:
            result = jitted(*arrays)
            arrays[0] = result if donates else arrays[0]
            return result

        return call

    def run(self, ours: Work, theirs: Callable[[], Any], **others: Work) -> Timings:
        for got, wanted in zip(*map(self.jax.tree.leaves, (ours(), theirs())), strict=True):
            got, wanted = torch.from_dlpack(got.copy().block_until_ready()), wanted.detach()
            require(torch.allclose(got.to(wanted.dtype), wanted, 1e-6, 1e-9), "PyTorch's results")

        def in_a_row(work: Work) -> float:
            def calls() -> None:
                for _ in range(_CALLS_IN_A_ROW - 1):
                    work()
                self.jax.block_until_ready(work())

            with torch._C.DisableTorchFunction():  # See Bench.time_host.
                return self.bench.time(calls, waits=True) / _CALLS_IN_A_ROW

        peers = {"PyTorch form": theirs, **others} if self.bench.with_peers else {}
        return Timings(in_a_row(ours), {name: in_a_row(work) for name, work in peers.items()})

    def with_gradients(
        self, ours: Callable[..., Any], theirs: Callable[..., Tensor], leaves: int, *given: Tensor
    ) -> Timings:
        """Both passes, for the first few arguments."""
        tracked = [each.requires_grad_() for each in given[:leaves]]
        upstream = torch.randn_like(theirs(*given))

        def in_jax(upstream: Any, *arrays: Any) -> Any:
            out, backward = self.jax.vjp(
                lambda *own: ours(*own, *arrays[leaves:]), *arrays[:leaves]
            )
            return out, backward(upstream)

        def in_torch() -> Any:
            out = theirs(*given)
            return out, torch.autograd.grad(out, tracked, upstream)

        return self.run(self.compiled(in_jax, upstream, *given), in_torch)


def cross_entropy(c: Contest) -> Timings:
    logits = torch.randn(c.size(8192), 128_256, dtype=torch.bfloat16, requires_grad=True)
    targets = torch.randint(logits.shape[1], logits.shape[:1], dtype=torch.int32)

    def theirs() -> Any:
        value = hotloop.torch.cross_entropy(logits, targets)
        return value, torch.autograd.grad(value, logits)

    def plain(logits: Any, targets: Any) -> Any:
        losses = importlib.import_module("optax").softmax_cross_entropy_with_integer_labels
        return losses(logits.astype("float32"), targets).mean()

    ours, optax = (
        c.compiled(c.jax.value_and_grad(form), logits, targets)
        for form in (c.hot.cross_entropy, plain)
    )
    return c.run(ours, theirs, **{"optax": optax} if importlib.util.find_spec("optax") else {})


def table_and_ids(c: Contest) -> tuple[Tensor, Tensor]:
    length = c.size(10_485_760)
    return torch.randn(length, 128), power_law(length // 2, length).int()


def gather(c: Contest) -> Timings:
    def theirs(table: Tensor, ids: Tensor) -> Tensor:
        return hotloop.torch.functional.embedding(ids, table)

    return c.with_gradients(c.hot.gather, theirs, 1, *table_and_ids(c))


def scatter_add(c: Contest) -> Timings:
    table, ids = table_and_ids(c)
    source = torch.randn(len(ids), 128)

    def theirs() -> Tensor:
        hotloop.rows.scatter_add(table, ids, source)
        return table

    return c.run(c.compiled(c.hot.scatter_add, table, ids, source, donates=True), theirs)


def bag(c: Contest) -> Timings:
    bags = c.size(1_000_000)
    table, ids = torch.randn(bags, 128), torch.randint(bags, (20 * bags,), dtype=torch.int32)
    offsets = torch.searchsorted(power_law(len(ids), bags).sort()[0], torch.arange(bags + 1)).int()

    def theirs(table: Tensor, ids: Tensor, offsets: Tensor) -> Tensor:
        pool = hotloop.torch.functional.embedding_bag
        return pool(ids, table, offsets, mode="sum", include_last_offset=True)

    return c.with_gradients(c.hot.bag, theirs, 1, table, ids, offsets)


def sparse_solve(c: Contest, make: Any, n: int, batch: int, has_gradients: bool) -> Timings:
    matrix = scipy.sparse.csr_array(make(n, np.random.default_rng(0)))
    plan = hotloop.sparse.analyze(matrix.indptr, matrix.indices, matrix.data)
    values = torch.tensor(matrix.data) * (1 + torch.rand(c.size(batch), 1))
    given = values, torch.randn(len(values), matrix.shape[0], dtype=torch.float64)
    ours, theirs = (partial(home.sparse_solve, plan) for home in (c.hot, hotloop.torch))
    with c.jax.enable_x64(True):
        if has_gradients:
            return c.with_gradients(ours, theirs, 2, *given)
        return c.run(c.compiled(ours, *given), partial(theirs, *given))


def curve_fit(c: Contest) -> Timings:
    def fits(home: Any, places: Any, counts: Any, p0: Any) -> Any:
        return home.curve_fit(spot, tuple(places), counts, p0).params

    given = make_spots(c.size(1_000_000), 5)
    return c.run(c.compiled(partial(fits, c.hot), *given), partial(fits, hotloop.torch, *given))


def minimize(c: Contest) -> Timings:
    def solves(home: Any, x0: Any) -> Any:
        return home.minimize(VALLEYS, x0, gtol=1e-3, ftol=0).x

    x0 = torch.rand(c.size(65_536), 8) * 4 - 2
    return c.run(c.compiled(partial(solves, c.hot), x0), partial(solves, hotloop.lbfgs, x0))


def search(c: Contest, queries: int, width: int) -> Timings:
    index = hotloop.match.Index(torch.randn(c.size(1_000_000), width), metric="dot")
    asked = torch.randn(min(queries, c.size(10_000)), width)
    return c.run(
        c.compiled(partial(c.hot.search, index, k=10), asked), partial(index.search, asked, 10)
    )


def nearest(c: Contest) -> Timings:
    def fields(home: Any, query: Any, key: Any) -> Any:
        return home.nearest(query, key).field

    maps = torch.randn(2, c.size(32), 256, 32, 32).relu()
    return c.run(c.compiled(partial(fields, c.hot), *maps), partial(fields, hotloop.match, *maps))


def cases(bench: Bench) -> Iterator[Case]:
    if not (importlib.util.find_spec("jax") and importlib.util.find_spec("hotloop.jax")):
        return
    measures: dict[str, Callable[[Contest], Timings]] = {
        "cross_entropy and its gradient": cross_entropy,
        "gather and its gradient": gather,
        "scatter_add": scatter_add,
        "bag and its gradient": bag,
        "curve_fit": curve_fit,
        "minimize": minimize,
        "search, many queries": partial(search, queries=10_000, width=128),
        "search, 16 queries": partial(search, queries=16, width=768),
        "nearest": nearest,
    }
    grids = {
        "100 x 100": (matrices.mesh_2d, 100**2, 256),
        "20 x 20 x 20": (matrices.mesh_3d, 20**3, 32),
    }
    for name, (make, n, batch) in grids.items():
        solve = partial(sparse_solve, make=make, n=n, batch=batch)
        measures[f"sparse_solve {name}"] = partial(solve, has_gradients=False)
        measures[f"sparse_solve {name} and gradients"] = partial(solve, has_gradients=True)

    def measure(function: Callable[[Contest], Timings]) -> Timings:
        return function(Contest(bench))

    for name, function in measures.items():
        yield Case(f"jax.{name}", partial(measure, function))
