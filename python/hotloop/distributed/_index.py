"""A bank of vectors of which each rank holds a part."""

import numpy as np
import torch
from torch import Tensor

from hotloop import match
from hotloop._arrays import Array, Call
from hotloop.match._index import Metric
from hotloop.torch._sharded.ranks import Group, Ranks, as_tensor


class ShardedIndex:
    """`match.Index` over every rank's `vectors`, with rank 0's first in the ids.

    Arrays are PyTorch's or NumPy's. `part` is the slice of the ids that this rank holds.
    """

    def __init__(self, vectors: Array, *, metric: Metric = "l2", group: Group = None) -> None:
        ranks = Ranks("distributed.ShardedIndex", group)
        with ranks.meeting(vectors) as meeting:
            own = self._index = match.Index(vectors, metric=metric)
            ranks.require_reachable("vectors", device := torch.device(own.device))
            meeting.terms = f"{metric} on vectors of width {own.width} on {device.type}"
            meeting.outgoing = [len(own)] * ranks.size
        first = sum(meeting.incoming[: ranks.me])
        self.part = slice(first, first + len(own))
        self._size, self._group = sum(meeting.incoming), group

    def __len__(self) -> int:
        return self._size

    def search(
        self, queries: Array, k: int = 1, *, allowed: Array | None = None
    ) -> tuple[Array, Array]:
        """`Index.search` for this rank's queries, of which each rank may have any number.

        `allowed` is for this rank's vectors, and applies to every rank's queries.
        """
        ranks, index = Ranks("distributed.ShardedIndex.search", self._group), self._index
        with ranks.meeting(queries) as meeting:
            if not isinstance(queries, Tensor | np.ndarray):
                given = type(queries).__name__
                raise TypeError(
                    f"{ranks.operation}: queries must be PyTorch's or NumPy's, got {given}"
                )
            shape = Call(ranks.operation, "queries", queries).first.shape
            # Searching for none checks the arguments before any rank has sent its own.
            index.search(queries[None][:0], k, allowed=allowed)
            own = as_tensor(queries).reshape(-1, index.width).float()
            meeting.terms, meeting.outgoing = f"k = {k}", [len(own)] * ranks.size
        everyones = ranks.concatenate(own, meeting.incoming)
        with ranks.meeting(own):
            scores, ids = index.search(everyones, k, allowed=allowed)
        ids = torch.where(ids < 0, ids, ids + self.part.start)

        def from_each_rank(found: Tensor) -> Tensor:
            received = ranks.exchange(found, meeting.incoming, meeting.outgoing)
            return received.view(ranks.size, len(own), k).transpose(0, 1).flatten(1)

        # The ranks are in the order of their ids, so a stable sort gives ties to the lowest.
        scores, ids = from_each_rank(scores), from_each_rank(ids)
        losses = (scores if index.metric == "l2" else -scores).where(ids >= 0, torch.nan)
        best = losses.argsort(dim=1, stable=True)[:, :k]
        scores, ids = (each.gather(1, best).view(*shape[:-1], k) for each in (scores, ids))
        return (scores.numpy(), ids.numpy()) if isinstance(queries, np.ndarray) else (scores, ids)
