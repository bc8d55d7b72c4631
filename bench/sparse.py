"""plan.solve with its error check: float64, each entry varied by 10% for each system."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse
import torch
from scipy.sparse.linalg import splu

from bench.harness import Bench, Case, Timings, require
from hotloop import sparse

# Polar Newton Jacobians of the MATPOWER cases, and the batch for each.
_JACOBIANS = {"jac_case118": 4096, "jac_case1354pegase": 1024, "jac_case9241pegase": 256}
_SCIPY_SAMPLE = 16


def tridiagonal() -> Any:
    return scipy.sparse.diags_array([1.0, 5.0, 1.0], offsets=[-1, 0, 1], shape=(100, 100))


def five_point_grid() -> Any:
    line = scipy.sparse.diags_array([1.0, 2.5, 1.0], offsets=[-1, 0, 1], shape=(30, 30))
    return scipy.sparse.kronsum(line, line)


def backward_error(matrix: Any, values: torch.Tensor, x: torch.Tensor, rhs: torch.Tensor) -> float:
    """The worst system's, worked out independently of the solver."""
    entries = matrix.tocoo()
    row, column = torch.tensor(entries.row).long(), torch.tensor(entries.col).long()
    norms = torch.zeros_like(rhs).index_add_(1, row, values.abs())
    residual = rhs.index_add(1, row, -values * x[:, column])
    scale = x.abs().amax(1) + (rhs / norms).abs().amax(1)
    return float(((residual / norms).abs().amax(1) / scale).max())


def solve(bench: Bench, load: Callable[[], Any], batch: int) -> Timings:
    matrix = scipy.sparse.csr_array(load())
    plan = sparse.analyze(matrix.indptr, matrix.indices, matrix.data)
    variation = torch.rand(batch, matrix.nnz, dtype=torch.float64) * 0.2 + 0.9
    values = torch.tensor(matrix.data) * variation
    rhs = torch.randn(batch, matrix.shape[0], dtype=torch.float64)
    result = plan.solve(values, rhs)
    require(result.ok.all(), "every system is solved")
    require(backward_error(matrix, values, result.x, rhs) <= 1.01e-12, "backward error")

    def scipy_sample() -> None:
        for data, side in zip(values.numpy()[:_SCIPY_SAMPLE], rhs.numpy(), strict=False):
            splu(scipy.sparse.csr_array((data, matrix.indices, matrix.indptr)).tocsc()).solve(side)

    peers = {}
    if not bench.on_gpu:
        name = f"SciPy splu, scaled from {_SCIPY_SAMPLE} systems"
        peers[name] = bench.time(scipy_sample) * batch / _SCIPY_SAMPLE
    return Timings(bench.time(lambda: plan.solve(values, rhs, out=result.x)), peers)


def analyze(bench: Bench, load: Callable[[], Any]) -> Timings:
    matrix = scipy.sparse.csr_array(load())
    work = partial(sparse.analyze, matrix.indptr, matrix.indices, matrix.data)
    require(work().solve(matrix.data[None], np.ones((1, matrix.shape[0]))).ok.all(), "the plan")
    return Timings(bench.time(work, waits=True))


def cases(bench: Bench) -> Iterator[Case]:
    for batch in (512, 65_536):
        yield Case(
            f"sparse.solve tridiagonal 100 x {batch}", partial(solve, bench, tridiagonal, batch)
        )
    yield Case("sparse.solve 30 x 30 grid x 1024", partial(solve, bench, five_point_grid, 1024))
    if bench.matrices is None:
        return
    for name, batch in _JACOBIANS.items():
        load = partial(scipy.io.mmread, bench.matrices / f"{name}.mtx", spmatrix=False)
        yield Case(f"sparse.solve {name} x {batch}", partial(solve, bench, load, batch))
    yield Case(f"sparse.analyze {name}", partial(analyze, bench, load))
