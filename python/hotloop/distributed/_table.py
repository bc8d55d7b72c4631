"""A table with its rows spread over ranks. hotloop/rows/route.hpp shows the steps."""

import copy
import itertools
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

from hotloop import rows
from hotloop._arrays import Call
from hotloop._runtime import synchronize
from hotloop.torch._common import eager, refuse_tangents, require_tensors, with_contiguous_rows
from hotloop.torch._sharded.ranks import Group, Meeting, Ranks

# How many tables each group has made, which names the next one alike on all its ranks.
_tables_made: Counter[str] = Counter()


class Traffic:
    """Where one call's distinct ids go. Once they have, their rows can follow, or come back."""

    asked: Tensor  # The rows of this rank's shard that were named, by rank 0 and then the next.

    def __init__(self, ranks: Ranks, routes: rows.Routes, meeting: Meeting) -> None:
        self.ranks, self.meeting = ranks, meeting
        self.distinct = sum(meeting.outgoing)
        self.slots, self.last = routes.slots, routes.last[: self.distinct]

    def to_owners(self, listed: Tensor) -> Tensor:
        return self.ranks.exchange(listed, self.meeting.outgoing, self.meeting.incoming)

    def from_owners(self, shard: Tensor) -> Tensor:
        wanted = rows.gather(shard, self.asked)
        return self.ranks.exchange(wanted, self.meeting.incoming, self.meeting.outgoing)

    def zero_sums(self, dim: int, *dtypes: torch.dtype) -> Tensor:
        """Sums travel in the type that they are made in, so that a row is still rounded once."""
        wide = torch.float64 in dtypes
        return self.slots.new_zeros(
            (self.distinct, dim), dtype=torch.float64 if wide else torch.float32
        )


class Layout:
    """Which rank has which rows of one table."""

    def __init__(self, ranks: Ranks, counts: list[int]) -> None:
        *self.starts, self.length = itertools.accumulate(counts, initial=0)
        self.own = slice(self.starts[ranks.me], self.starts[ranks.me] + counts[ranks.me])
        self._group, self._rank, self._calls = ranks.group, ranks.me, 0
        name = getattr(ranks.group or dist.group.WORLD, "group_name", "")
        _tables_made[name] += 1
        self._number = _tables_made[name]

    def __deepcopy__(self, _: object) -> "Layout":
        """A process group cannot be copied."""
        return copy.copy(self)

    @contextmanager
    def routing(
        self, operation: str, shard: Tensor, ids: Tensor, *, strict: bool = False
    ) -> Iterator[Traffic]:
        """Sends each distinct id to its owner, after the body has run without error on every rank.

        So all that can fail goes in the body, and what writes to the shard comes after it.
        """
        ranks = Ranks(operation, self._group)
        with ranks.meeting(shard, ids) as meeting:
            require_tensors(operation, ids=ids)
            refuse_tangents(operation, shard)
            kind = describe(operation, shard)
            if (ranks.me, ranks.size, len(shard)) != (
                self._rank,
                len(self.starts),
                self.own.stop - self.own.start,
            ):
                raise ValueError(
                    f"{operation}: it was made for rows {self.own.start} to {self.own.stop}, on "
                    f"rank {self._rank} of {len(self.starts)}, but has {len(shard)} rows on rank "
                    f"{ranks.me} of {ranks.size}"
                )
            # An empty tensor is never pinned.
            on_host = ids.is_cuda and shard.is_cpu and (shard.numel() == 0 or shard.is_pinned())
            if ids.device != shard.device and not on_host:
                raise ValueError(
                    f"{operation}: ids is on {ids.device} but the shard is on {shard.device}"
                )
            ranks.require_reachable("ids", ids.device)
            routes = rows.route(ids, self.starts, self.length, strict=strict)
            *meeting.outgoing, bad = routes.counts.tolist()
            if bad:
                synchronize()  # Raises what the GPU recorded.
                raise IndexError(f"{operation}: {bad} ids are out of range for {self.length} rows")
            meeting.terms = (
                f"call {self._calls} on table {self._number}, {kind}, ids on {ids.device.type}"
            )
            traffic = Traffic(ranks, routes, meeting)
            yield traffic
        self._calls += 1
        traffic.asked = traffic.to_owners(routes.rows[: traffic.distinct])


def describe(operation: str, shard: Tensor) -> str:
    """What all of a table's shards have in common. This refuses what cannot be one."""
    require_tensors(operation, shard=shard)
    if shard.dim() != 2 or (shard.stride(1) != 1 and shard.shape[1] > 1 and len(shard)):
        raise ValueError(
            f"{operation}: shard must be [rows, dim] and contiguous along dim, got shape "
            f"{list(shard.shape)} and strides {list(shard.stride())}"
        )
    return f"rows of {shard.shape[1]} {shard.dtype}"


class ShardedTable:
    """The table that the ranks' shards would make, end to end. A shard is kept, not copied.

    The methods are those of `hotloop.rows`, with ids into the whole table. They act as one call
    would on all the ranks' ids, rank 0's first. Each distinct id and its row travel once. They wait
    for the device, so a bad id raises at once, on every rank, with no shard changed.
    """

    def __init__(self, shard: Tensor, group: Group = None) -> None:
        ranks = Ranks("distributed.ShardedTable", group)
        with ranks.meeting(shard) as meeting:
            meeting.terms = describe(ranks.operation, shard)
            meeting.outgoing = [len(shard)] * ranks.size
        self._layout, self._shard = Layout(ranks, meeting.incoming), shard

    @property
    def shard(self) -> Tensor:
        return self._shard

    @property
    def own_rows(self) -> slice:
        """Where the shard lies in the whole table."""
        return self._layout.own

    @property
    def shape(self) -> tuple[int, int]:
        return self._layout.length, self._shard.shape[1]

    @eager
    def gather(
        self,
        ids: Tensor,
        *,
        out: Tensor | None = None,
        dtype: object = None,
        padding: Literal["zero", "keep"] = "zero",
    ) -> Tensor:
        with self._layout.routing("ShardedTable.gather", self._shard, ids) as traffic:
            refuse_tangents("ShardedTable.gather", out)
            # With no ids that name a row, these only check the arguments.
            if out is None:
                rows.gather(self._shard, traffic.last[:0], dtype=dtype, padding=padding)
            else:
                Call("ShardedTable.gather").choice("padding", padding, ("zero", "keep"))
                skipped = torch.full_like(ids, -1, dtype=torch.int64)
                rows.gather(self._shard, skipped, out=out, dtype=dtype, padding="keep")
        received = traffic.from_owners(self._shard)
        return rows.gather(received, traffic.slots, out=out, dtype=dtype, padding=padding)

    @eager
    def scatter(self, ids: Tensor, source: Tensor) -> None:
        """Where an id repeats, the last one of the highest rank wins."""
        operation, shard = "ShardedTable.scatter", self._shard
        with self._layout.routing(operation, shard, ids) as traffic:
            require_tensors(operation, source=source)
            refuse_tangents(operation, source)
            if source.shape != (expected := (*ids.shape, shard.shape[1])):
                raise ValueError(
                    f"{operation}: source must have shape {list(expected)}, "
                    f"got {list(source.shape)}"
                )
            listed = with_contiguous_rows(source.reshape(ids.numel(), shard.shape[1]))
            # This only checks the arguments, and by way of .data leaves the version alone.
            rows.scatter(shard.data, traffic.last[:0], listed[:0])
            winners = rows.gather(listed, traffic.last, dtype=shard.dtype)
        rows.scatter(shard, traffic.asked, traffic.to_owners(winners))

    @eager
    def scatter_add(
        self,
        ids: Tensor,
        source: Tensor,
        *,
        alpha: float = 1.0,
        weights: Tensor | None = None,
        source_ids: Tensor | None = None,
    ) -> None:
        """Each rank sums its own terms for a row, and the row's owner adds those in rank order."""
        shard = self._shard
        with self._layout.routing("ShardedTable.scatter_add", shard, ids) as traffic:
            require_tensors("ShardedTable.scatter_add", source=source)
            refuse_tangents("ShardedTable.scatter_add", source, weights)
            sums = traffic.zero_sums(shard.shape[1], shard.dtype, source.dtype)
            traffic.meeting.terms += f", sums in {sums.dtype}"
            rows.scatter_add(shard.data, traffic.last[:0], sums[:0])  # Only checks the arguments.
            rows.scatter_add(
                sums, traffic.slots, source, alpha=alpha, weights=weights, source_ids=source_ids
            )
            if source_ids is not None and ids.is_cuda:
                synchronize()  # Raises if one of them was bad.
        rows.scatter_add(shard, traffic.asked, traffic.to_owners(sums))
