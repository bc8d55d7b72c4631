"""What each rank sends and holds, for the same whole job split over more and more of them.

The ranks are processes on this machine, on Gloo. Both figures are Linux's own counts, so they
include Gloo's headers and buffers: the bytes that a process wrote, and the rise of its peak memory.
"""

import argparse
import json
import math
import os
import re
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

from bench.harness import require
from bench.sparse import five_point_grid
from hotloop import distributed, sparse

# A job makes this rank's inputs, does the work, and returns its check. `scale` divides its size.
Check = Callable[[], object]


def own_count(count: int) -> int:
    part = distributed.my_part(count)
    return len(range(count)[part])


def total(own: torch.Tensor) -> torch.Tensor:
    dist.all_reduce(own)
    return own


def cross_entropy(scale: int) -> Check:
    tokens, classes = 1024 // scale, 65_536
    part = distributed.my_part(classes)
    logits = torch.randn(tokens, part.stop - part.start, requires_grad=True)
    targets = torch.arange(tokens) * 61 % classes
    value = distributed.cross_entropy(logits, targets, first_class=part.start, classes=classes)
    (gradient,) = torch.autograd.grad(value, logits)
    return lambda: (
        abs(value.item() - math.log(classes) - 0.5) < 5 / tokens**0.5
        and total(gradient.sum(1)).abs().max() < 1e-4 / tokens
    )


def load_balance(scale: int) -> Check:
    tokens = own_count(262_144 // scale)
    probs = torch.full((tokens, 256), 1 / 256, requires_grad=True)
    value = distributed.load_balance_loss(probs, torch.arange(tokens * 8).view(-1, 8) % 256)
    torch.autograd.grad(value, probs)
    return lambda: abs(value.item() - 8) < 1e-5


def table(scale: int) -> Check:
    length = 1_048_576 // scale
    rows = distributed.ShardedTable(torch.ones(own_count(length), 128))
    ids = torch.randint(length, (own_count(length // 8),))
    rows.scatter_add(ids, rows.gather(ids))
    return lambda: total(rows.shard[:, 0].sum()) == length + length // 8


def solve(scale: int) -> Check:
    matrix, batch = five_point_grid().tocsr(), own_count(8192 // scale)
    plan = sparse.analyze(matrix.indptr, matrix.indices, matrix.data)
    values = torch.empty(batch, matrix.nnz, dtype=torch.float64).uniform_(0.9, 1.1)
    rhs = torch.randn(batch, matrix.shape[0], dtype=torch.float64)
    result = distributed.solve(plan, values.mul_(torch.from_numpy(matrix.data)), rhs)
    return lambda: result.ok.sum() == 8192 // scale


def minimize(scale: int) -> Check:
    stiffness = torch.linspace(1, 9, 128)
    result = distributed.minimize(
        lambda x: ((stiffness * x * x).sum(1) / 2, stiffness * x),
        torch.randn(own_count(16_384 // scale), 128),
        gtol=1e-3,
    )
    return lambda: len(result.x) == 16_384 // scale and result.x.abs().max() <= 1e-3


_JOBS = {
    "cross_entropy, 1024 x 65536": cross_entropy,
    "load_balance_loss, 262144 x 256": load_balance,
    "gather and scatter_add, 131072 ids in 1048576 x 128": table,
    "solve, 30 x 30 grid x 8192": solve,
    "minimize, 16384 x 128": minimize,
}


def counter(file: str, name: str) -> int:
    return int(re.findall(rf"^{name}:\s*(\d+)", Path("/proc/self", file).read_text(), re.M)[0])


def measure(job: Callable[[int], Check]) -> dict[str, int]:
    """The most of any rank."""
    job(64)  # Loads the code and makes the connections.
    dist.barrier()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    written, resident = counter("io", "wchar"), counter("status", "VmRSS")
    check = job(1)
    used = [counter("io", "wchar") - written, 1024 * (counter("status", "VmHWM") - resident)]
    require(check(), job.__name__)
    most = torch.tensor(used)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return dict(zip(("sent", "memory"), most.tolist(), strict=True))


def run_rank() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    figures = {name: measure(job) for name, job in _JOBS.items()}
    if dist.get_rank() == 0:
        print(json.dumps(figures))
    dist.destroy_process_group()


def launch(ranks: int) -> dict[str, dict[str, int]]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command = [
        *torchrun,
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
        "-m",
        "bench.ranks",
    ]
    # With the threshold fixed, malloc gives freed arrays back at once.
    settings = {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "MALLOC_MMAP_THRESHOLD_": "65536",
    }
    done = subprocess.run(command, env=os.environ | settings, stdout=subprocess.PIPE, check=True)
    figures: dict[str, dict[str, int]] = json.loads(done.stdout.splitlines()[-1])
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.ranks", description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2, 4, 8])
    parser.add_argument("--json", type=Path, default=Path("build/ranks.json"))
    arguments = parser.parse_args()
    report = {ranks: launch(ranks) for ranks in arguments.ranks}
    for name in _JOBS:
        print(name)
        for ranks, figures in report.items():
            sent, memory = figures[name]["sent"] / 1e3, figures[name]["memory"] / 1e6
            print(f"{ranks:>6} ranks {sent:>12,.1f} kB sent {memory:>10,.1f} MB held")
    arguments.json.parent.mkdir(parents=True, exist_ok=True)
    arguments.json.write_text(json.dumps(report, indent=2) + "\n")


if "TORCHELASTIC_RUN_ID" in os.environ:
    run_rank()
else:
    main()
