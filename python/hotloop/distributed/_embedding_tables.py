"""A recommender's tables, each whole on one rank.

Each rank has samples of its own, with every feature. It sends each feature's bags to the rank that
owns its table. That rank then has those features for all the samples, rank 0's first, and so looks
them up and updates them just as one process would. The pooled rows go back by one all-to-all, and
their gradients come by another.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotloop._arrays import Call
from hotloop.torch._common import Maybe, eager, require_tensors
from hotloop.torch._sharded.ranks import Group, Ranks, tensor_on
from hotloop.torch._tables.module import EmbeddingTables, checked_shapes


class ShardedEmbeddingTables(EmbeddingTables):
    """`hotloop.torch.EmbeddingTables`, where table t is only on the rank `owners[t]`.

    By default the tables are shared out so that the ranks hold about as many bytes. Both passes are
    collectives. The update is for the sum of all the ranks' losses.
    """

    _operation = "distributed.ShardedEmbeddingTables"

    def __init__(
        self,
        shapes: Sequence[tuple[int, int]],
        *,
        owners: Sequence[int] | None = None,
        group: Group = None,
        **options: Any,
    ) -> None:
        ranks, checks = Ranks(self._operation, group), Call(self._operation)
        with ranks.meeting(tensor_on(options.get("device"))) as meeting:
            listed = checked_shapes(checks, shapes)
            self.owners = _checked_owners(checks, owners, listed, ranks.size)
            self._ranks = ranks
            super().__init__(listed, **options)
            shared = (
                self.features,
                self.mode,
                self.optimizer,
                self.weights[0].dtype,
                self.output_dtype,
            )
            meeting.terms = f"{listed}, owners {self.owners} and {shared}"
        # The features, by their numbers, that each rank looks up.
        self._shares = [
            [f for f, table in enumerate(self.features) if self.owners[table] == rank]
            for rank in range(ranks.size)
        ]

    @eager
    def forward(self, ids: Tensor, offsets: Tensor, weights: Maybe = None) -> Tensor:
        """This rank's samples, however many. It waits for the device, to learn the sizes."""
        ranks, own = self._ranks, self._shares[self._ranks.me]
        with ranks.meeting(self.step) as meeting:
            batch = self._split(ids, offsets, weights)
            parcels = [batch.parcel(share) for share in self._shares]
            meeting.outgoing = [len(each) for each in parcels]
            learns = [
                torch.is_grad_enabled() and each is not None and each.requires_grad
                for each in (self.anchor, weights)
            ]
            meeting.terms = (
                f"weights of {getattr(weights, 'dtype', None)}, and gradients for {learns}"
            )
        received = ranks.exchange(torch.cat(parcels), meeting.outgoing, meeting.incoming)
        parts = received.split(meeting.incoming)
        headers = torch.stack([part[: 1 + len(own)] for part in parts]).tolist()
        samples, counts = [each[0] for each in headers], [each[1:] for each in headers]
        bodies = [
            part[1 + len(own) :].split([*[count] * len(own), *sizes])
            for part, count, sizes in zip(parts, samples, counts, strict=True)
        ]
        if weights is not None:
            sent = [[batch.weights[f] for f in share] for share in self._shares]
            sizes = [sum(map(len, each)) for each in sent], list(map(sum, counts))
            weights = _Exchange.apply(
                torch.cat([weights[:0], *itertools.chain(*sent)]), ranks, *sizes
            )
            pieces = [
                part.split(each) for part, each in zip(weights.split(sizes[1]), counts, strict=True)
            ]
            weights = torch.cat([weights[:0], *_by_feature(pieces)])
        pooled = self._pool(bodies, weights)

        widths = [[self.shapes[self.features[f]][1] for f in share] for share in self._shares]
        outgoing = [count * sum(widths[ranks.me]) for count in samples]
        incoming = [batch.samples * sum(each) for each in widths]
        returned = _Exchange.apply(pooled, ranks, outgoing, incoming).split(incoming)
        columns: dict[int, Tensor] = {}
        for part, share, each in zip(returned, self._shares, widths, strict=True):
            if share:
                columns.update(
                    zip(share, part.view(batch.samples, sum(each)).split(each, 1), strict=True)
                )
        return torch.cat([columns[f] for f in range(len(self.features))], 1)

    def _owns(self, table: int) -> bool:
        return self.owners[table] == self._ranks.me

    def _count_step(self, _: Tensor) -> None:
        self.step += 1

    def _pool(self, bodies: list[tuple[Tensor, ...]], weights: Maybe) -> Tensor:
        """From each rank's lengths and then its ids, for each of this rank's features."""
        own = [self.features[f] for f in self._shares[self._ranks.me]]
        if not own:  # Even so, this rank must take part in the backward pass, and count the step.
            nothing = self.anchor.clone()
            if nothing.requires_grad:
                nothing.register_hook(self._count_step)
            nothing = nothing if weights is None else nothing + weights
            return nothing.to(self.output_dtype or self.weights[0].dtype)
        listed, half = _by_feature(bodies), len(own) * len(bodies)
        offsets = torch.cat([listed[0].new_zeros(1), *listed[:half]]).cumsum(0)
        return self._look_up(own, torch.cat(listed[half:]), offsets, weights).view(-1)

    def _split(self, ids: Tensor, offsets: Tensor, weights: Maybe) -> "_Batch":
        """Refuses here all that an owner would, so that every rank can be told of it."""
        name, count = self._operation, len(self.features)
        given = {"ids": ids, "offsets": offsets} | ({} if weights is None else {"weights": weights})
        require_tensors(name, **given)
        for what, tensor in given.items():
            if tensor.device != self.step.device or tensor.dim() != 1:
                raise ValueError(
                    f"{name}: {what} must have one axis and be on {self.step.device}, got "
                    f"{list(tensor.shape)} on {tensor.device}"
                )
            if tensor.is_floating_point() != (what == "weights") or tensor.dtype == torch.bool:
                raise TypeError(f"{name}: {what} cannot be {tensor.dtype}")
        self._ranks.require_reachable("ids", ids.device)
        if weights is not None and (self.mode != "sum" or weights.shape != ids.shape):
            raise ValueError(f"{name}: weights go only with mode sum, and one for each id")
        if len(offsets) % count != 1 % count or len(offsets) == 0:
            raise ValueError(
                f"{name}: offsets must have one entry more than a multiple of the {count} "
                f"features, got {len(offsets)}"
            )
        samples, ids, offsets = (len(offsets) - 1) // count, ids.long(), offsets.long()
        lengths = offsets.diff()
        bounds = offsets[torch.arange(count + 1, device=ids.device) * samples]
        first, *_, last = edges = bounds.tolist()
        if first < 0 or last > len(ids) or (lengths < 0).any():
            raise IndexError(
                f"{name}: offsets must lie between 0 and the number of ids, and never fall"
            )
        rows = torch.tensor([self.shapes[table][0] for table in self.features], device=ids.device)
        limits = rows.repeat_interleave(bounds.diff(), output_size=last - first)
        for place in (ids[first:last] >= limits).nonzero()[:1, 0].tolist():
            raise IndexError(
                f"{name}: ids[{first + place}] is {int(ids[first + place])}, out of range for "
                f"{int(limits[place])} rows"
            )
        sizes = [end - start for start, end in itertools.pairwise(edges)]
        factors = () if weights is None else weights[first:last].split(sizes)
        return _Batch(samples, lengths.view(count, samples), ids[first:last].split(sizes), factors)


class _Batch(NamedTuple):
    """One rank's samples, feature by feature."""

    samples: int
    lengths: Tensor
    ids: Sequence[Tensor]
    weights: Sequence[Tensor]

    def parcel(self, share: list[int]) -> Tensor:
        """The counts of samples and of each feature's ids, the bags' lengths, and the ids."""
        header = self.lengths.new_tensor([self.samples, *(len(self.ids[f]) for f in share)])
        return torch.cat([header, *(self.lengths[f] for f in share), *(self.ids[f] for f in share)])


def _by_feature(by_rank: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [piece for feature in zip(*by_rank, strict=True) for piece in feature]


def _checked_owners(
    checks: Call, owners: Sequence[int] | None, shapes: list[tuple[int, int]], ranks: int
) -> list[int]:
    if owners is not None:
        listed = [checks.integer("each of the owners", each) for each in owners]
        if len(listed) != len(shapes) or not all(0 <= each < ranks for each in listed):
            raise ValueError(
                f"{checks.operation}: owners must name one of the {ranks} ranks for each of the "
                f"{len(shapes)} tables, got {listed}"
            )
        return listed
    # The largest table goes first, each to the rank that holds least.
    found, held = [0] * len(shapes), [0] * ranks
    for table in sorted(range(len(shapes)), key=lambda each: -math.prod(shapes[each])):
        found[table] = held.index(min(held))
        held[found[table]] += math.prod(shapes[table])
    return found


class _Exchange(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    """An all-to-all, whose gradient is the same the other way."""

    @staticmethod
    def forward(
        ctx: Any, items: Tensor, ranks: Ranks, outgoing: list[int], incoming: list[int]
    ) -> Tensor:
        ctx.ranks, ctx.sizes = ranks, (incoming, outgoing)
        return ranks.exchange(items.contiguous(), outgoing, incoming)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Maybe, ...]:
        return ctx.ranks.exchange(upstream.contiguous(), *ctx.sizes), None, None, None
