"""The group of torchrun's processes. All draw the same random numbers, and take their parts."""

import os
from datetime import timedelta

import pytest


class World:
    def __init__(self, rank, size, device):
        self.rank, self.size, self.device = rank, size, device
        self.last = rank == size - 1
        self.on_gpu = device == "cuda"

    def parts(self, count):
        """Uneven, and with three ranks or more, empty on the second."""
        shares = [3, 0, 1, 5] if self.size > 2 else [3, 1]
        ends = [count * sum(shares[:i]) // sum(shares[: self.size]) for i in range(self.size + 1)]
        return [slice(*ends[i : i + 2]) for i in range(self.size)]

    def part(self, count):
        return self.parts(count)[self.rank]


@pytest.fixture(scope="session")
def group():
    import torch.distributed as dist

    dist.init_process_group(os.environ["TEST_BACKEND"], timeout=timedelta(seconds=60))
    yield World(dist.get_rank(), dist.get_world_size(), os.environ["TEST_DEVICE"])
    dist.destroy_process_group()


@pytest.fixture
def world(group, torch):
    with torch.device(group.device):
        yield group
