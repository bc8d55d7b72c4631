"""The collectives, and how ranks agree that none of them has failed."""

import hashlib
import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from hotloop._arrays import Array, Call

Group: TypeAlias = Any
"""A torch.distributed.ProcessGroup, or None for the default one."""

# An error reaches the other ranks as the last of these that it is.
_KINDS = (RuntimeError, ValueError, TypeError, IndexError, MemoryError)


def my_part(count: int, group: Group = None) -> slice:
    """This rank's part of `count` items, split in order and as evenly as they can be."""
    ranks = Ranks("distributed.my_part", group)
    if (count := Call(ranks.operation).integer("count", count, 64)) < 0:
        raise ValueError(f"{ranks.operation}: count must be 0 or more, got {count}")
    return slice(count * ranks.me // ranks.size, count * (ranks.me + 1) // ranks.size)


def tensor_on(device: Any) -> Tensor | None:
    """Gives None for a bad device, whose error must wait until the ranks can all be told of it."""
    with suppress(Exception):
        return torch.empty(0, device=device)
    return None


def as_tensor(array: Array) -> Tensor:
    """A result of PyTorch's or NumPy's, ready to be sent."""
    if isinstance(array, Tensor):
        return array.detach()
    return torch.from_numpy(np.require(array, requirements="C"))


@dataclass
class Meeting:
    """What a rank brings is set inside `Ranks.meeting`, and `incoming` is there after it."""

    outgoing: list[int]  # A number for each rank.
    terms: str = ""  # What must be the same on all of them, in words.
    incoming: list[int] = field(default_factory=list)


class Ranks:
    """A group, as one operation uses it."""

    def __init__(self, operation: str, group: Group) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise RuntimeError(
                f"{operation}: there is no process group; start the program with torchrun, and "
                "call torch.distributed.init_process_group()"
            )
        self.operation, self.group = operation, group
        self.me: int = dist.get_rank(group)
        self.size: int = dist.get_world_size(group)
        if self.me < 0:
            raise ValueError(f"{operation}: this process is not in the group")

    @contextmanager
    def meeting(self, *like: object) -> Iterator[Meeting]:
        """If the body raises on any rank, or the terms differ, every rank raises. This waits.

        The first of `like` that is a tensor on a GPU says which GPU is this rank's.
        """
        meeting = Meeting([0] * self.size)
        device = self.device_near(torch.empty(0, device="cpu"), *like)
        try:
            yield meeting
        except Exception as error:
            self._meet(meeting, device, error)
            raise
        self._meet(meeting, device, None)

    def exchange(self, items: Tensor, outgoing: list[int], incoming: list[int]) -> Tensor:
        """An all-to-all along the first axis, of a dense tensor."""
        received = items.new_empty((sum(incoming), *items.shape[1:]))
        size = math.prod(items.shape[1:]) * items.element_size()
        splits = [count * size for count in incoming], [count * size for count in outgoing]
        dist.all_to_all_single(_bytes(received), _bytes(items), *splits, group=self.group)
        return received

    def stack(self, own: Tensor) -> Tensor:
        """An all-gather of dense tensors of one shape, into [ranks, ...]."""
        stacked = own.new_empty((self.size, *own.shape))
        dist.all_gather([_bytes(part) for part in stacked], _bytes(own), group=self.group)
        return stacked

    def concatenate(self, own: Tensor, counts: list[int]) -> Tensor:
        """An all-gather along the first axis, whose length on each rank is in `counts`."""
        padded = own.new_zeros((max(counts), *own.shape[1:]))
        padded[: len(own)] = own
        stacked = self.stack(padded)
        if min(counts) == max(counts):
            return stacked.flatten(0, 1)
        return torch.cat([part[:count] for part, count in zip(stacked, counts, strict=True)])

    def add_up(self, own: Tensor) -> None:
        dist.all_reduce(own, group=self.group)

    def require_reachable(self, name: str, device: torch.device) -> None:
        if f"{device.type}:" not in (backends := dist.get_backend_config(self.group)):
            raise ValueError(
                f"{self.operation}: {name} is on {device}, but the group has {backends}"
            )

    def device_near(self, *arguments: object) -> torch.device:
        """That of the first tensor that the group can send, or else one that it can."""
        backends = dist.get_backend_config(self.group)
        devices = [each.device for each in arguments if isinstance(each, Tensor)]
        devices += [torch.device("cpu"), torch.device("cuda")]
        return next(device for device in devices if f"{device.type}:" in backends)

    def _meet(self, meeting: Meeting, device: torch.device, error: Exception | None) -> None:
        news = b"" if error is None else _encode(error)
        terms = f"{self.operation} with {meeting.terms}"
        digest = int.from_bytes(hashlib.blake2b(terms.encode(), digest_size=7).digest())
        sent = torch.tensor([[each, digest, len(news)] for each in meeting.outgoing], device=device)
        ones = [1] * self.size
        meeting.incoming, digests, lengths = self.exchange(sent, ones, ones).T.tolist()

        if any(lengths):
            first = next(rank for rank, length in enumerate(lengths) if length)
            told = list(news) if first == self.me else [0] * lengths[first]
            message = torch.tensor(told, dtype=torch.uint8, device=device)
            source = first if self.group is None else dist.get_global_rank(self.group, first)
            dist.broadcast(message, source, group=self.group)
            if error is None:
                kind, *words = message.tolist()
                raise _KINDS[kind](f"on rank {first}: {bytes(words).decode()}")
        elif others := [rank for rank, theirs in enumerate(digests) if theirs != digest]:
            raise ValueError(f"{terms}: rank {others[0]} called something else")


def _encode(error: Exception) -> bytes:
    kind = max((i for i, each in enumerate(_KINDS) if isinstance(error, each)), default=0)
    words = str(error) if type(error) in _KINDS else f"{type(error).__name__}: {error}"
    return bytes([kind]) + words.encode(errors="replace")


def _bytes(dense: Tensor) -> Tensor:
    """Back ends take few element types, and all take this one."""
    return dense.view(-1).as_strided((dense.numel(),), (1,)).view(torch.uint8)
