"""Hands the cases to worker processes, and replaces a worker whose case passes its time limit.

A GPU is lent to one worker at a time, while the others do their host work: starting up, compiling,
analysing, and running SciPy. On a CPU there is only one worker. That other work, or the state that
earlier cases left the allocator in, can make a case look slow. So each cliff is run again at the
end, with the machine to itself.
"""

import contextlib
import queue
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch

from bench.report import Report
from bench.sweep import fit, head, lbfgs, loss, match, row_layers, rows, sparse
from bench.sweep.contest import Deadline, Outcome, Recipe, Signal, SweepCase, serve
from bench.sweep.draws import Draws
from bench.sweep.results import Result, Results
from bench.worker import Worker, WorkerDiedError


class Family(NamedTuple):
    recipes: Callable[[Draws], Iterator[Recipe]]
    gpu_workers: int  # More overlap more host work, but each loads the family's kernels anew.


_FAMILIES = {
    "rows": Family(lambda draws: chain(rows.recipes(draws), row_layers.recipes(draws)), 1),
    "loss": Family(lambda draws: chain(loss.recipes(draws), head.recipes(draws)), 1),
    "sparse": Family(sparse.recipes, 5),
    "lbfgs": Family(lbfgs.recipes, 2),
    "fit": Family(fit.recipes, 5),
    "match": Family(match.recipes, 1),
}

# The seconds that one call of hotloop's may take, by default.
_GPU_LIMIT, _CPU_LIMIT = 2.0, 8.0
# How many such limits any other step may take, such as a peer or a check, before its case fails.
_PATIENCE = 15
_START_UP_SECONDS = 180
# A cliff's result is the median of its first run and this many more.
_RERUNS = 2


def draw_cases(seed: int, on_gpu: bool, only: str) -> list[SweepCase]:
    cases = (
        SweepCase(name, recipe, seed)
        for name, family in _FAMILIES.items()
        for recipe in family.recipes(Draws(name, seed, on_gpu))
    )
    return list({case.name: case for case in cases if re.search(only, case.name)}.values())


class Supervisor:
    def __init__(self, device: str, on_gpu: bool, limit: float, results: Results) -> None:
        # Beside a GPU, the host's peers are timed on one thread, since the workers share its cores.
        environment = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"} if on_gpu else {}
        self._start = partial(Worker, partial(serve, device=device, limit=limit), environment)
        patience = max(_PATIENCE * limit, _PATIENCE * _GPU_LIMIT)
        self._usual = Deadline(patience, Outcome("failed", note=f"no progress in {patience:g} s"))
        self._results = results
        self._device = threading.Lock()
        self._stopping = False

    def run(self, groups: list[tuple[list[SweepCase], int]]) -> None:
        """Each group of cases is shared among its own number of workers."""
        lanes = []
        for cases, workers in groups:
            waiting = queue.SimpleQueue[SweepCase]()
            for case in cases:
                waiting.put(case)
            lanes += [waiting] * min(workers, len(cases))
        with ThreadPoolExecutor(len(lanes)) as pool:
            try:
                list(pool.map(self._work_through, lanes))
            finally:
                self._stopping = True

    def _work_through(self, waiting: queue.SimpleQueue[SweepCase]) -> None:
        worker = None
        with contextlib.ExitStack() as workers, contextlib.suppress(queue.Empty):
            while not self._stopping:
                case = waiting.get_nowait()
                if worker is None or not worker.alive:
                    worker = workers.enter_context(contextlib.closing(self._start()))
                self._results.add(self._attend(worker, case))

    def _attend(self, worker: Worker, case: SweepCase) -> Result:
        """Follows one case to its end. The device passes on only once the worker has left it."""
        deadline = Deadline(_START_UP_SECONDS, Outcome("failed", note="the worker did not start"))
        turns: list[float] = []
        worker.send(case)
        with contextlib.ExitStack() as turn:
            while True:
                try:
                    message = worker.receive(deadline.seconds)
                except TimeoutError:
                    message = deadline.outcome
                except WorkerDiedError as error:
                    message = Outcome("failed", note=str(error))

                if isinstance(message, Outcome):
                    break
                deadline = message if isinstance(message, Deadline) else self._usual
                if message is Signal.claim:
                    turn.enter_context(self._turn(turns))
                    worker.send(None)
                elif message is Signal.release:
                    turn.close()
        return Result(case, message, sum(turns))

    @contextlib.contextmanager
    def _turn(self, turns: list[float]) -> Iterator[None]:
        with self._device:
            start = time.perf_counter()
            yield
            turns.append(time.perf_counter() - start)


def run(device: str, only: str, json: Path, seed: int, limit: float | None) -> int:
    on_gpu = torch.device(device).type == "cuda"
    cases = draw_cases(seed, on_gpu, only)
    if not cases:
        sys.exit(f"no case matches {only!r}")
    groups = [(cases, 1)]
    if on_gpu:
        groups = [
            ([case for case in cases if case.family == name], family.gpu_workers)
            for name, family in _FAMILIES.items()
        ]

    results = Results(Report(json, device), seed, list(_FAMILIES))
    limit = limit or (_GPU_LIMIT if on_gpu else _CPU_LIMIT)
    Supervisor(device, on_gpu, limit, results).run(groups)
    if cliffs := results.cliffs():
        print("\nThe cliffs again, alone:", flush=True)
        Supervisor(device, on_gpu, limit, results).run([(cliffs * _RERUNS, 1)])
    results.print_summary()
    return 1 if results.failed else 0
