"""What a case of the sweep is, and how a worker process checks and times it."""

import contextlib
import enum
import importlib
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, Literal, TypeAlias

import torch

import hotloop
from bench.harness import SPIN_SECONDS, Bench, Work, require
from bench.worker import explain

# Beyond this, one call's time is a good enough figure, and what a first call adds is lost in it.
_SLOW_SECONDS = 1.0
# On the host, a first call loads no kernels.
_SLOW_HOST_SECONDS = 0.2


@dataclass(frozen=True)
class Contest:
    """hotloop's way to do a job, and the others'. Peers run first, so they must spoil no input.

    A contest is built and checked with the bench's device as PyTorch's default. That sends every
    call through Python, so it is timed without: `ours` and `peers` must name their devices.
    """

    ours: Work
    check: Callable[[Any], None]
    """Judges what the first call of `ours` returned or wrote."""
    peers: Mapping[str, Work] = field(default_factory=dict)
    timed: dict[str, float] = field(default_factory=dict)
    """The seconds of peers that need a timer of their own."""
    waits: bool = False
    """Whether the job is a dialogue with the host, which only a wall clock measures."""


Recipe: TypeAlias = partial[Contest]


@dataclass(frozen=True)
class SweepCase:
    family: str
    recipe: Recipe
    seed: int

    @property
    def name(self) -> str:
        parameters = (f"{name}={value}" for name, value in self.recipe.keywords.items())
        words = f"{self.family}.{self.recipe.func.__name__}", *parameters
        return " ".join(words).replace("torch.", "")


@dataclass(frozen=True)
class Outcome:
    """With the status "over", hotloop was stopped, and its seconds are a lower bound."""

    status: Literal["timed", "over", "failed"]
    hotloop: float | None = None
    peers: dict[str, float] = field(default_factory=dict)
    note: str = ""


@dataclass(frozen=True)
class Deadline:
    """Asks the supervisor to kill this worker, and record `outcome`, if it stays silent so long."""

    seconds: float
    outcome: Outcome


class Signal(enum.Enum):
    """The supervisor lends the device to one worker at a time. Any signal ends a deadline."""

    claim = enum.auto()
    release = enum.auto()
    alive = enum.auto()


class SweepBench(Bench):
    """A bench in a worker process. It takes few samples, since a cliff needs no third digit."""

    _budget_seconds = 0.1
    _fewest_runs, _most_runs = 1, 7
    # Twice the usual, since some peers are dozens of launches.
    _head_start_cycles = 4_000_000

    def __init__(self, device: str, limit: float, supervisor: Connection) -> None:
        super().__init__(device, None)
        self._limit, self._supervisor = limit, supervisor

    def judge(self, case: SweepCase) -> Outcome:
        torch.manual_seed(zlib.crc32(f"{case.seed} {case.name}".encode()))
        with self.device:
            contest = case.recipe(self)

        peers = dict(contest.timed)
        for name, work in contest.peers.items():
            self._wall_time(work)
            peers[name] = self._sample(work, contest.waits)

        if contest.timed and not self.on_gpu:
            time.sleep(SPIN_SECONDS)
        results = []
        with self.limited(peers):
            seconds = self._wall_time(lambda: results.append(contest.ours()))
        hotloop.synchronize()
        with self.device:
            contest.check(results.pop())
        if seconds < _SLOW_SECONDS:
            seconds = self._sample(contest.ours, contest.waits)
        return Outcome("timed", seconds, peers)

    def time_on_host(self, work: Work) -> float:
        """The time of a peer that never touches a GPU."""
        with torch._C.DisableTorchFunction():
            start = time.perf_counter()
            work()
            seconds = time.perf_counter() - start
            return seconds if seconds > _SLOW_HOST_SECONDS else self._sample(work, waits=True)

    def rounds(self, batch: int) -> int:
        """The items that a serial peer does in turn, if it has as many threads as hotloop."""
        return batch if self.on_gpu else -(-batch // hotloop.threads())

    def captured(self, work: Work) -> Work:
        """On a GPU, the replay of a graph of the work."""
        if not self.on_gpu:
            return work
        work()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        # The graph reads memory that only `work` keeps alive.
        return lambda: (graph.replay(), work)

    @contextlib.contextmanager
    def limited(self, peers: dict[str, float], note: str = "", patience: int = 1) -> Iterator[None]:
        """Bounds hotloop's work. Beside a slow peer it gets longer, so that a stop means a loss."""
        seconds = min(max(patience * self._limit, 2 * min(peers.values())), 5 * self._limit)
        self._supervisor.send(Deadline(seconds, Outcome("over", seconds, peers, note)))
        yield
        self._supervisor.send(Signal.alive)

    @contextlib.contextmanager
    def off_device(self) -> Iterator[None]:
        """Lets other workers have the device during long work on the host."""
        self._supervisor.send(Signal.release)
        yield
        self.claim()

    def claim(self) -> None:
        self._supervisor.send(Signal.claim)
        self._supervisor.recv()

    def _sample(self, work: Work, waits: bool) -> float:
        """No graph is used: not every peer can be captured, and calls that short are not judged."""
        if self.on_gpu and not waits:
            return self._median(lambda: self._event_time(work, flush=True))
        return self._median(lambda: self._wall_time(work))


def serve(supervisor: Connection, device: str, limit: float) -> None:
    """Answers each case with its outcome."""
    # The first custom operator would import this, for seconds, inside some case's time limit.
    importlib.import_module("torch._dynamo")
    # Deterministic mode would also fill every new tensor, which is no part of a peer's work.
    torch.utils.deterministic.fill_uninitialized_memory = False
    bench = SweepBench(device, limit, supervisor)
    # The peers' linear algebra libraries take seconds to load, and no other worker need wait.
    identities = torch.eye(2, device=device).repeat(2, 1, 1)
    torch.linalg.solve(identities, identities @ identities)
    while True:
        case = supervisor.recv()
        bench.claim()
        try:
            outcome = bench.judge(case)
        except Exception as error:
            outcome = Outcome("failed", note=explain(error))
            supervisor.send(Signal.alive)
        if bench.on_gpu:
            # If a kernel has broken the context, this raises, and the worker is replaced.
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
        supervisor.send(outcome)


def deterministic(work: Work) -> Work:
    """The same work in PyTorch's deterministic mode, which is the peer of a reproducible sum."""

    def run() -> object:
        # The public switch also sets the compiler's options, which would be timed on a CPU.
        torch._C._set_deterministic_algorithms(True)
        try:
            return work()
        finally:
            torch._C._set_deterministic_algorithms(False)

    return run


def require_close(
    got: torch.Tensor, expected: torch.Tensor, allowed: torch.Tensor | float, what: str
) -> None:
    """Every element is within `allowed` of what is expected. NaN never is."""
    require(got.shape == expected.shape, f"{what}: the shape is {list(got.shape)}")
    misses = got.numel() - int(((got - expected).abs() <= allowed).sum())
    require(misses == 0, f"{what}: {misses} of {got.numel()} elements")


def rounding(expected: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The most that one rounding to `dtype` moves each element, subnormal ones included."""
    limits = torch.finfo(dtype)
    return expected.abs().clamp_(min=limits.tiny).mul_(limits.eps / 2)
