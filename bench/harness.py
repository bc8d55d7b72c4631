"""What a benchmark case is, and how it is timed."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch

import hotloop

Work = Callable[[], object]

# Another library's idle threads spin for up to this long, on cores that hotloop needs.
SPIN_SECONDS = 0.25
# Below this, a launch costs as much as the work, so calls are timed in a graph.
_SHORTEST_DIRECT_SECONDS = 50e-6
_CALLS_IN_A_GRAPH = 32
# Few enough that a GPU's queue never fills and makes the host wait.
_CALLS_IN_A_BURST = 100
_FLUSH_BYTES = 256 << 20


class WrongAnswerError(Exception):
    pass


def require(condition: object, what: str) -> None:
    """Every result is checked before its time is reported."""
    if not condition:
        raise WrongAnswerError(what)


@dataclass(frozen=True)
class Timings:
    """Seconds for one call."""

    hotloop: float
    peers: dict[str, float] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)
    """Of hotloop and of each peer, for a case that is judged by its memory too."""


@dataclass(frozen=True)
class Case:
    name: str
    measure: Callable[[], Timings]
    steady: bool = True
    """False if the time is mostly another program's, and too noisy to compare builds by."""


class Bench:
    """One device, and the timers for it. Without `with_peers`, cases time only hotloop."""

    _budget_seconds = 0.5
    _fewest_runs, _most_runs = 3, 30
    # About a millisecond, which covers a forward and a backward pass through autograd.
    _head_start_cycles = 2_000_000

    def __init__(self, device: str, matrices: Path | None, *, with_peers: bool = True) -> None:
        self.device = torch.device(device)
        self.on_gpu: bool = self.device.type == "cuda"
        self.matrices = matrices
        self.with_peers = with_peers
        # Once this has been called, even to no effect, MKL's batched LU can hang.
        if torch.get_num_threads() != hotloop.threads():
            torch.set_num_threads(hotloop.threads())
        if self.on_gpu:
            torch.cuda.set_device(self.device.index or 0)
            self._flushed = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=self.device)

    def run(self, case: Case) -> Timings:
        torch.manual_seed(0)
        with self.device:
            timings = case.measure()
        hotloop.synchronize()
        torch.cuda.empty_cache()
        return timings

    def time(self, work: Work, *, flush: bool = False, waits: bool = False) -> float:
        """The median time of a call, after a warm-up. `flush` empties a GPU's L2 before each."""
        work()
        if not self.on_gpu or waits:
            return self._median(lambda: self._wall_time(work))
        seconds = self._median(lambda: self._event_time(work, flush))
        return seconds if seconds >= _SHORTEST_DIRECT_SECONDS else self.time_in_graph(work)

    def time_in_graph(self, work: Work) -> float:
        """The median time of a call among many in one CUDA graph. The CPU just makes the calls."""
        if not self.on_gpu:
            return self.time(work)
        work()
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            for _ in range(_CALLS_IN_A_GRAPH):
                work()
        graph.replay()
        return self._median(lambda: self._event_time(graph.replay, False)) / _CALLS_IN_A_GRAPH

    def time_host(self, work: Work) -> float:
        """The median time that a call keeps the host, which on a GPU only enqueues it."""

        def burst() -> float:
            if self.on_gpu:
                torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(_CALLS_IN_A_BURST):
                work()
            return (time.perf_counter() - start) / _CALLS_IN_A_BURST

        # `with device` sends each of PyTorch's functions through Python, which would be counted.
        with torch._C.DisableTorchFunction():
            burst()
            return self._median(burst)

    def time_peers(self, peers: dict[str, Work], *, flush: bool = False) -> dict[str, float]:
        if not self.with_peers:
            return {}
        return {name: self.time(work, flush=flush) for name, work in peers.items()}

    def time_copy(self, like: torch.Tensor) -> dict[str, float]:
        """A plain copy of a tensor, as a peer: the floor for work that reads and writes it once."""
        target = torch.empty_like(like)
        return self.time_peers({"copy": lambda: target.copy_(like)}, flush=True)

    def _wall_time(self, work: Work) -> float:
        start = time.perf_counter()
        work()
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def _event_time(self, work: Work, flush: bool) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        # Keeps the GPU busy while the host enqueues, so that Python's time is not counted.
        torch.cuda._sleep(self._head_start_cycles)
        if flush:
            self._flushed.zero_()
        start.record()
        work()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def _median(self, sample: Callable[[], float]) -> float:
        times = [sample() for _ in range(self._fewest_runs)]
        while len(times) < self._most_runs and sum(times) < self._budget_seconds:
            times.append(sample())
        return statistics.median(times)
