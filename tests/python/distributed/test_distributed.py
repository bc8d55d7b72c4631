"""Starts real processes. Under torchrun, each of them runs the tests in ranks/."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.torch

RANKS = Path(__file__).parent / "ranks"
ROOT = Path(__file__).parents[3]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}


def torchrun(ranks, *arguments, **environment):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    done = subprocess.run(
        [sys.executable, *launcher, f"--nproc-per-node={ranks}", *arguments],
        env=os.environ | LOOPBACK | environment,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_on_every_rank(ranks, backend, device):
    files = sorted(RANKS.glob("on_*.py"))
    arguments = ["-m", "pytest", "-qx", "-p", "no:cacheprovider", *files]
    printed = torchrun(ranks, *arguments, TEST_BACKEND=backend, TEST_DEVICE=device)
    assert printed.count(" passed") == ranks


@pytest.mark.parametrize("ranks", [2, 3, 4])
def test_gloo(ranks):
    run_on_every_rank(ranks, "gloo", "cpu")


def test_nccl_at_one_rank(gpu):
    run_on_every_rank(1, "nccl", "cuda")


def test_ranks_that_share_a_gpu(gpu):
    run_on_every_rank(3, "gloo", "cuda")


def test_the_manuals_program_runs(tmp_path):
    page = (ROOT / "docs/distributed.md").read_text()
    (tmp_path / "train.py").write_text(page.split("```python\n")[1].split("```")[0])
    first, *_, last = map(
        float, torchrun(2, tmp_path / "train.py", CUDA_VISIBLE_DEVICES="").split()
    )
    assert last < first / 2


def test_a_killed_rank_ends_the_others(tmp_path):
    # Not under torchrun, which would end them itself.
    ranks = [
        subprocess.Popen(
            [sys.executable, RANKS / "lose_a_rank.py", str(rank), tmp_path / "store"],
            env=os.environ | LOOPBACK,
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(3)
    ]
    try:
        printed = [rank.communicate(timeout=300)[0].split() for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert ranks[1].returncode == -9
    assert printed[0] == printed[2] == ["RuntimeError"] * 4 + ["unchanged"]


def test_no_process_group_is_named(torch):
    from hotloop import distributed

    with pytest.raises(RuntimeError, match="start the program with torchrun"):
        distributed.ShardedTable(torch.zeros(2, 2))


@pytest.fixture
def meeting_places(torch, monkeypatch):
    """The devices of the meetings of a lone rank whose back end, like NCCL, cannot use the CPU.

    The meta device stands for a GPU other than the current one.
    """
    from hotloop.torch._sharded.ranks import Ranks

    places = []

    def meet(self, meeting, device, error):
        places.append(device.type)
        meeting.incoming = meeting.outgoing

    monkeypatch.setattr(Ranks, "_meet", meet)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "get_rank", lambda group: 0)
    monkeypatch.setattr(torch.distributed, "get_world_size", lambda group: 1)
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda _: "cuda:nccl,meta:nccl")
    return places


def test_an_embedding_meets_on_the_device_that_it_is_made_on(torch, meeting_places):
    from hotloop.distributed import ShardedEmbedding

    ShardedEmbedding(4, 2, device="meta")
    with torch.device("meta"):
        ShardedEmbedding(4, 2)
    with pytest.raises(TypeError, match="embedding_dim"):
        ShardedEmbedding(4, 2.5, device="meta")
    assert meeting_places == ["meta"] * 3
    with pytest.raises(RuntimeError, match="nowhere"):
        ShardedEmbedding(4, 2, device="nowhere")
    assert meeting_places[3:] == ["cuda"]


def test_any_argument_can_say_where_to_meet(torch, meeting_places):
    from hotloop import distributed

    table, elsewhere = distributed.ShardedTable(torch.ones(1, 1)), torch.ones(1, 1, device="meta")
    for call in (
        lambda: table.gather(elsewhere.long()),
        lambda: distributed.solve(None, [[1.0]], elsewhere),
        lambda: distributed.minimize(None, [[1.0]], data=elsewhere),
    ):
        with pytest.raises((TypeError, ValueError)):
            call()
    assert meeting_places[1:] == ["meta"] * 3
