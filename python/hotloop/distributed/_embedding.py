"""An embedding module with its rows spread over ranks."""

from typing import Any, Self

import torch
from torch import Tensor

from hotloop import rows
from hotloop._arrays import Call
from hotloop.distributed._checkpoint import ShardedModule
from hotloop.distributed._table import Layout, Traffic, describe
from hotloop.torch._common import (
    eager,
    refuse_higher_derivatives,
    with_contiguous_rows,
)
from hotloop.torch._lookup import Table
from hotloop.torch._sharded.ranks import Group, Ranks, my_part, tensor_on

_NAME = "distributed.ShardedEmbedding"


class ShardedEmbedding(ShardedModule):
    """`hotloop.torch.Embedding`, where `weight` is only this rank's rows, `own_rows`.

    Each rank looks up ids of its own. The backward pass is a collective too, and gives `weight` the
    gradient of the sum of all the ranks' losses. Keep the module outside DistributedDataParallel
    and FSDP, which would take the different shards for copies of one.
    """

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        *,
        padding_idx: int | None = None,
        sparse: bool = False,
        group: Group = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
        _shard: Tensor | None = None,
    ) -> None:
        super().__init__()
        ranks, checks = Ranks(_NAME, group), Call(_NAME)
        with ranks.meeting(_shard, tensor_on(device)) as meeting:
            shard = _shard
            if shard is None:
                count = len(range(num_embeddings)[my_part(num_embeddings, group)])
                shape = count, checks.integer("embedding_dim", embedding_dim, 64)
                shard = torch.empty(shape, device=device, dtype=dtype)
            if padding_idx is not None:
                padding_idx = checks.integer("padding_idx", padding_idx, 64)
            made = "given" if _shard is not None else num_embeddings
            meeting.terms = f"{made} {describe(_NAME, shard)}, padding_idx {padding_idx}"
            meeting.outgoing = [len(shard)] * ranks.size
        self._layout = Layout(ranks, meeting.incoming)
        self.num_embeddings, self.embedding_dim = self._layout.length, shard.shape[1]
        self.own_rows = self._layout.own
        if padding_idx is not None:
            if not -self.num_embeddings <= padding_idx < self.num_embeddings:
                raise ValueError(
                    f"{_NAME}: padding_idx is {padding_idx}, with {self.num_embeddings} rows"
                )
            padding_idx %= self.num_embeddings
        self.padding_idx, self.sparse = padding_idx, sparse
        self.weight = torch.nn.Parameter(shard)
        if _shard is None:
            self.reset_parameters()

    @classmethod
    def from_pretrained(
        cls,
        shard: Tensor,
        *,
        freeze: bool = True,
        padding_idx: int | None = None,
        sparse: bool = False,
        group: Group = None,
    ) -> Self:
        """From this rank's rows, however many. They are kept, not copied."""
        module = cls(0, 0, padding_idx=padding_idx, sparse=sparse, group=group, _shard=shard)
        module.weight.requires_grad_(not freeze)
        return module

    def reset_parameters(self) -> None:
        """Normal noise, which differs between ranks even if all have the same seed."""
        seed = int(torch.randint(1 << 62, (), device="cpu")) + self.own_rows.start
        with torch.no_grad():
            if not self.weight.is_meta:
                self.weight.normal_(generator=torch.Generator(self.weight.device).manual_seed(seed))
            if (row := self._own_padding()) >= 0:
                self.weight[row] = 0

    @eager
    def forward(self, input: Tensor) -> Tensor:
        with self._layout.routing(_NAME, self.weight, input, strict=True) as traffic:
            if self.weight.requires_grad and torch.is_grad_enabled():
                traffic.meeting.terms += ", with a gradient"
        table = Table(len(self.weight), self.weight.dtype, self._own_padding(), self.sparse)
        return _Lookup.apply(self.weight, traffic, table)

    def extra_repr(self) -> str:
        own = f"own_rows={self.own_rows.start}:{self.own_rows.stop}"
        return f"{self.num_embeddings}, {self.embedding_dim}, {own}"

    def _own_padding(self) -> int:
        row = -1 if self.padding_idx is None else self.padding_idx - self.own_rows.start
        return row if 0 <= row < len(self.weight) else -1


class _Lookup(torch.autograd.Function):  # type: ignore[misc, unused-ignore]
    @staticmethod
    def forward(ctx: Any, shard: Tensor, traffic: Traffic, table: Table) -> Tensor:
        ctx.traffic, ctx.table = traffic, table
        return rows.gather(traffic.from_owners(shard), traffic.slots)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        traffic = ctx.traffic
        with traffic.ranks.meeting(upstream) as meeting:
            refuse_higher_derivatives(_NAME, upstream)
            meeting.terms = f"the backward pass of {traffic.meeting.terms}"
            sums = traffic.zero_sums(upstream.shape[-1], ctx.table.dtype)
            rows.scatter_add(sums, traffic.slots, with_contiguous_rows(upstream))
        return ctx.table.gradient(traffic.to_owners(sums), traffic.asked), None, None
