"""Every operation under each framework's CUDA graphs, and with each of its allocations failing."""

import contextlib
import inspect
import itertools

import numpy as np
import pytest
from operations import CAPTURABLE, WAITING, Inputs, bits_of

import hotloop
from hotloop._arrays import framework_of

CANARY = 0x07070707


def test_the_list_has_every_operation():
    public = set()
    for name in ("rows", "loss", "sparse", "lbfgs", "lbfgs.shifted", "fit", "match"):
        module = __import__(f"hotloop.{name}", fromlist=["__all__"])
        for each in module.__all__:
            value = getattr(module, each)
            if inspect.isfunction(value):
                public.add(f"{name}.{each}")
            elif inspect.isclass(value):
                methods = (m for m, found in vars(value).items() if inspect.isfunction(found))
                public.update(f"{name}.{each}.{m}" for m in methods if not m.startswith("_"))
    # None of these takes memory from the caller's framework. The C++ tests starve those of sparse.
    on_host = {"sparse.analyze", "sparse.Plan.to", "sparse.Plan.stats_on", "match.Index.to"}
    assert public - {*CAPTURABLE, *WAITING} == on_host


class CuPyGraphs:
    def __init__(self, stack):
        self.cupy = pytest.importorskip("cupy")
        self.convert, self.pool = self.cupy.asarray, self.cupy.cuda.MemoryPool()
        self.stream = stack.enter_context(self.cupy.cuda.Stream(non_blocking=True))
        stack.enter_context(self.cupy.cuda.using_allocator(self.pool.malloc))

    def capture(self, call):
        self.stream.begin_capture()
        try:
            results = call()
        finally:
            graph = self.stream.end_capture()
        return graph.launch, results

    def take_free_memory(self):
        sizes = itertools.chain([4096] * (self.pool.free_bytes() >> 14), itertools.repeat(128))
        canaries = [self.cupy.full(1 << 18, CANARY, "i4")]
        while self.pool.free_bytes():
            canaries.append(self.cupy.full(next(sizes), CANARY, "i4"))
        return canaries

    def are_intact(self, canaries):
        return bool((self.cupy.concatenate(canaries) == CANARY).all())


class TorchGraphs:
    def __init__(self, stack):
        import torch

        self.torch = torch

    def convert(self, array):
        return self.torch.tensor(array, device="cuda")

    def capture(self, call):
        graph = self.torch.cuda.CUDAGraph()
        with self.torch.cuda.graph(graph):
            results = call()
        return graph.replay, results

    def take_free_memory(self):
        sizes = [128] * 64 + [1 << bits for bits in range(8, 21)] * 2
        return [self.convert(np.int32(CANARY)).repeat(size) for size in sizes]

    def are_intact(self, canaries):
        return bool((self.torch.cat(canaries) == CANARY).all())


@pytest.fixture(params=[CuPyGraphs, pytest.param(TorchGraphs, marks=pytest.mark.torch)])
def graphs(request, gpu):
    with contextlib.ExitStack() as stack:
        yield request.param(stack)


@pytest.mark.parametrize("name", CAPTURABLE)
@pytest.mark.parametrize("results_are", ["kept", "dropped"])
def test_a_graph_repeats_the_call_and_writes_nothing_else(graphs, name, results_are):
    plain = Inputs(graphs.convert)
    call = CAPTURABLE[name](plain)
    expected = [(bits_of(call()), bits_of(plain.arrays)) for _ in range(2)]

    # Only the caller's own arrays outlive the capture: any plan, factors or solver goes now.
    inputs = Inputs(graphs.convert)
    replay, results = graphs.capture(CAPTURABLE[name](inputs))
    results = results if results_are == "kept" else None
    canaries = []
    for expected_results, expected_inputs in expected:
        canaries += graphs.take_free_memory()
        replay()
        assert graphs.are_intact(canaries)
        assert bits_of(inputs.arrays) == expected_inputs
        assert results is None or bits_of(results) == expected_results


@pytest.mark.usefixtures("gpu")
def test_a_cupy_graph_reuses_its_scratch_and_frees_it_at_the_end(monkeypatch):
    alive = []

    class Counted(hotloop._core.Buffer):
        def __init__(self, gpu, size):
            super().__init__(gpu, size)
            alive.append(None)

        def __del__(self):
            alive.pop()

    monkeypatch.setattr(hotloop._core, "Buffer", Counted)
    with contextlib.ExitStack() as stack:
        graphs = CuPyGraphs(stack)
        call = CAPTURABLE["rows.scatter_add"](Inputs(graphs.convert))
        call()
        replay, _ = graphs.capture(lambda: [call() for _ in range(50)])
        replay()
        hotloop.synchronize()
        assert 0 < len(alive) <= 3
        del replay
        # CUDA tells of a graph's end from a thread of its own.
        for _ in range(100_000):
            hotloop.synchronize()
            if not alive:
                break
        assert not alive


@pytest.mark.parametrize("kind", ["numpy", "hotloop-cuda", "cupy-cuda"], indirect=True)
@pytest.mark.parametrize("name", [*CAPTURABLE, *WAITING])
def test_any_allocation_may_fail_and_nothing_is_lost(kind, name, monkeypatch):
    scenario, plain, inputs = (CAPTURABLE | WAITING)[name], Inputs(kind), Inputs(kind)
    expected = bits_of(scenario(plain)(), plain.arrays)
    call, framework = scenario(inputs), type(framework_of(inputs.arrays[0]))
    before, empty = bits_of(inputs.arrays), framework.empty

    def failing(*arguments):
        if next(countdown) == 0:
            raise MemoryError("planted")
        return empty(*arguments)

    monkeypatch.setattr(framework, "empty", failing)
    for failures in itertools.count():
        countdown = itertools.count(failures, -1)
        with contextlib.suppress(MemoryError):
            results = call()
            break
        countdown = itertools.repeat(1)
        assert bits_of(inputs.arrays) == before
    assert next(countdown) >= 0  # No failure was swallowed.
    monkeypatch.undo()
    assert bits_of(results, inputs.arrays) == expected
