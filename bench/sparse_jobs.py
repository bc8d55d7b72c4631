"""Sparse jobs other than a batch of light systems: heavy fill, one large system, many right-hand
sides, triangles, and a first answer from a SciPy matrix. All are float64."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse
import scipy.sparse.linalg
import torch

from bench.harness import Bench, Case, Timings, require
from bench.sparse import analyze
from bench.suitesparse import backward_error, time_cholmod, time_klu
from bench.sweep import matrices
from hotloop import sparse

Make = Callable[[], Any]

_JACOBIAN = "jac_case9241pegase"


def generated(make: Callable[[int, np.random.Generator], Any], n: int) -> Make:
    return lambda: make(n, np.random.default_rng(0))


def stored(folder: Path, name: str) -> Make:
    return partial(scipy.io.mmread, folder / f"{name}.mtx", spmatrix=False)


def from_plan(bench: Bench, make: Make, kind: Any, batch: int = 1, sides: int = 1) -> Timings:
    """Factors, solves and checks. The CPU's peers factor and solve."""
    matrix = scipy.sparse.csr_array(make())
    plan = sparse.analyze(matrix.indptr, matrix.indices, matrix.data, kind=kind)
    scales = 1 + torch.arange(batch, dtype=torch.float64)[:, None] / batch
    values = torch.tensor(matrix.data) * scales
    rhs = torch.randn(batch, sides, matrix.shape[0], dtype=torch.float64)
    result = plan.solve(values, rhs)
    require(result.ok.all(), "every system is solved")
    require(backward_error(matrix, values[:, None], result.x, rhs) <= 1.01e-12, "backward error")

    seconds = bench.time(lambda: plan.solve(values, rhs, out=result.x))
    if bench.on_gpu or not bench.with_peers:
        return Timings(seconds)
    time_peer = time_cholmod if plan.stats.engine == "frontal" else time_klu
    return Timings(seconds, time_peer(matrix, values, rhs))


def in_little_memory(bench: Bench, make: Make, kind: Any) -> Timings:
    """The GPU's copy of the plan counts, and so does the workspace."""
    matrix = scipy.sparse.csr_array(make())
    plan = sparse.analyze(matrix.indptr, matrix.indices, matrix.data, kind=kind)
    values, rhs = torch.tensor(matrix.data)[None], torch.randn(1, plan.stats.n, dtype=torch.float64)
    free, _ = torch.cuda.mem_get_info()
    result = plan.solve(values, rhs)
    share = (free - torch.cuda.mem_get_info()[0]) / plan.stats_on("cuda").bytes_per_system
    require(result.ok.all(), "the system is solved")
    require(share <= 2, f"it took {share:.2f} times its factors' memory")
    return Timings(bench.time(lambda: plan.solve(values, rhs, out=result.x)))


def first_answer(bench: Bench, make: Make, ordering: str) -> Timings:
    """`ordering` is the one that suits SuperLU best."""
    matrix = scipy.sparse.csr_array(make())
    b = matrix @ np.ones(matrix.shape[0])
    require(np.allclose(sparse.spsolve(matrix, b), 1), "the answer")
    by_columns = matrix.tocsc()
    peers = {"SciPy splu": lambda: scipy.sparse.linalg.splu(by_columns, ordering).solve(b)}
    return Timings(bench.time(lambda: sparse.spsolve(matrix, b)), bench.time_peers(peers))


def gpu_cases(bench: Bench) -> Iterator[Case]:
    heavy = {
        "100 x 100 grid": (generated(matrices.mesh_2d, 100**2), 256),
        "20 x 20 x 20 grid": (generated(matrices.mesh_3d, 20**3), 32),
        "300 x 300 grid": (generated(matrices.mesh_2d, 300**2), 1),
        "40 x 40 x 40 grid": (generated(matrices.mesh_3d, 40**3), 1),
    }
    if bench.matrices is not None:
        heavy["bcsstk13"] = stored(bench.matrices, "bcsstk13"), 64
    for name, (make, batch) in heavy.items():
        for kind in ("general", "definite"):
            measure = partial(from_plan, bench, make, kind, batch)
            yield Case(f"sparse.solve {name} x {batch}, {kind}", measure)
    measure = partial(in_little_memory, bench, generated(matrices.mesh_2d, 1000**2), "definite")
    yield Case("sparse.solve 1000 x 1000 grid x 1, definite", measure)
    for name in ("300 x 300 grid", "20 x 20 x 20 grid"):
        yield Case(f"sparse.analyze {name}", partial(analyze, bench, heavy[name][0]))
    if bench.matrices is None:
        return
    for batch in (1, 16):
        measure = partial(from_plan, bench, stored(bench.matrices, _JACOBIAN), "general", batch)
        yield Case(f"sparse.solve {_JACOBIAN} x {batch}", measure)


def cpu_cases(bench: Bench) -> Iterator[Case]:
    grids = {
        "316 x 316 grid": generated(matrices.mesh_2d, 316**2),
        "22 x 22 x 22 grid": generated(matrices.mesh_3d, 22**3),
        "40 x 40 x 40 grid": generated(matrices.mesh_3d, 40**3),
    }
    for name, make in grids.items():
        for kind in ("definite", "general"):
            yield Case(f"sparse.solve {name}, {kind}", partial(from_plan, bench, make, kind))
    triangles = {
        "triangle 100000": generated(matrices.triangle, 100_000),
        "block triangle 100000": generated(matrices.block_triangle, 100_000),
    }
    for name, make in triangles.items():
        yield Case(f"sparse.solve {name}", partial(from_plan, bench, make, "general"))

    firsts = [(name, make, "MMD_AT_PLUS_A") for name, make in list(grids.items())[:2]]
    firsts.append(("circuit 100000", generated(matrices.circuit, 100_000), "COLAMD"))
    if bench.matrices is not None:
        firsts.append((_JACOBIAN, stored(bench.matrices, _JACOBIAN), "COLAMD"))
    for name, make, ordering in firsts:
        yield Case(f"sparse.spsolve {name}", partial(first_answer, bench, make, ordering))


def cases(bench: Bench) -> Iterator[Case]:
    # Release 0.1.0, which --compare may be running, has only the engine for light systems.
    if not hasattr(sparse, "spsolve"):
        return
    yield from gpu_cases(bench) if bench.on_gpu else cpu_cases(bench)
    if bench.matrices is not None:
        measure = partial(
            from_plan, bench, stored(bench.matrices, _JACOBIAN), "general", sides=1024
        )
        yield Case(f"sparse.solve {_JACOBIAN}, 1024 sides", measure)
