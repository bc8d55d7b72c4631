"""Row lookups as PyTorch operators.

`padding` is an id that gets no gradient, or -1. With `starts`, the offsets lack the last bag's end.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotloop import _core
from hotloop._arrays import Call, Described, Output
from hotloop.rows import bag_output, gather_output
from hotloop.torch._common import Maybe, real_of, with_contiguous_rows
from hotloop.torch._operator import Gradient, define


def _gather(table: Tensor, ids: Tensor, strict: bool, padding: int, sparse: bool) -> Tensor:
    call = Call("torch.Embedding", "weight", with_contiguous_rows(table))
    indices = call.read("input", ids)
    out, view = call.empty(*gather_output(call.first, indices))
    _core.gather(call.first, indices, view, {"strict": strict}, call)
    return out


def _bag_outputs(
    table: Described, offsets: Described, wants_winners: bool, starts: bool = False
) -> list[Output]:
    shape, dtype = bag_output(table, offsets, starts)
    return [(shape, dtype), (shape if wants_winners else (0,), "int64")]


def _bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    weights: Maybe,
    mode: str,
    wants_winners: bool,
    padding: int,
    sparse: bool,
    starts: bool = False,
) -> tuple[Tensor, Tensor]:
    call = Call("torch.EmbeddingBag", "weight", with_contiguous_rows(table))
    bounds = call.read("offsets", offsets)
    (out, winners), views = call.outputs(_bag_outputs(call.first, bounds, wants_winners, starts))
    options = {
        "mode": mode,
        "weights": call.read_optional("per_sample_weights", weights),
        "winners": views[1] if wants_winners else None,
        "strict": True,
        "padding_id": padding,
        "last_offset_implied": starts,
    }
    _core.bag(call.first, call.read("input", ids), bounds, views[0], options, call)
    return out, winners


def _sums(
    source: Tensor,
    ids: Tensor,
    weights: Maybe,
    source_ids: Maybe,
    rows: int,
    padding: int,
    dtype: torch.dtype,
    offsets: Maybe = None,
    mode: str = "sum",
    starts: bool = False,
) -> Tensor:
    """scatter_add, into a table of zeros. With `offsets`, the source has a row for each bag."""
    table = source.new_zeros((rows, source.shape[-1]), dtype=dtype)
    call = Call("torch.Embedding", "the gradient", table)
    indices, terms = call.read("input", ids), call.read("upstream", with_contiguous_rows(source))
    options = {"weights": call.read_optional("per_sample_weights", weights), "padding_id": padding}
    if offsets is None:
        _core.scatter_add(call.first, indices, terms, {**options, "source_ids": source_ids}, call)
    else:
        bags = {**options, "mode": mode, "last_offset_implied": starts}
        _core.bag_backward(call.first, indices, call.read("offsets", offsets), terms, bags, call)
    return table


class Table(NamedTuple):
    """What a backward pass needs to know of the table."""

    rows: int
    dtype: torch.dtype
    padding: int
    sparse: bool

    def gradient(self, source: Tensor, ids: Tensor, weights: Maybe = None, *bags: Any) -> Tensor:
        """`bags` are the offsets, the mode and `starts`, if the rows were pooled."""
        if not self.sparse:
            return _sums_operator(
                source, ids, weights, None, self.rows, self.padding, self.dtype, *bags
            )
        # An entry for each id, so that the host need not wait to count the distinct ones. Of equal
        # ones the first has the whole sum and the rest zeros: no order of adding them can show.
        ids = ids.long()
        counts = (ids >= 0) & (ids < self.rows) & (ids != self.padding)
        # The other ids' entries name a row that is in use anyway, since optimisers step every row
        # that is named.
        used = torch.nn.functional.pad(
            torch.where(counts, ids, -1).flatten(), (1, 0), value=-1
        ).max()
        spare = torch.where(used >= 0, used, max(self.padding, 0))
        keys = torch.where(counts, ids, spare).contiguous()
        listed = keys.view(-1).sort().values
        slots = torch.where(counts, torch.searchsorted(listed, keys), -1)
        values = _sums_operator(source, slots, weights, None, len(listed), -1, self.dtype, *bags)
        shape = self.rows, source.shape[-1]
        return torch.sparse_coo_tensor(listed[None], values, shape, check_invariants=False)


def _save_gather(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.table = Table(inputs[0].shape[0], inputs[0].dtype, *inputs[-2:])
    ctx.save_for_backward(inputs[1])


def _gather_backward(ctx: Any, upstream: Tensor) -> tuple[Maybe, ...]:
    return (ctx.table.gradient(upstream, *ctx.saved_tensors),)


def _save_bag(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    table, ids, offsets, weights, ctx.mode, has_winners, padding, sparse, ctx.starts = inputs
    ctx.table = Table(table.shape[0], table.dtype, padding, sparse)
    ctx.mark_non_differentiable(output[1])
    # Under vmap, or in an exported program, the caller may not have foreseen a gradient.
    lacks_winners = ctx.mode == "max" and not has_winners
    needs_table = lacks_winners or (weights is not None and weights.requires_grad)
    winners = output[1] if has_winners else None
    ctx.save_for_backward(table if needs_table else None, ids, offsets, weights, winners)


def _max_gradient(table: Table, upstream: Tensor, winners: Tensor) -> Tensor:
    """Each entry goes to its own winner, so the table is taken for one of single numbers."""
    dim = upstream.shape[1]
    entries = winners * dim + torch.arange(dim, device=winners.device)
    numbers = Table(table.rows * dim, table.dtype, -1, False)
    return numbers.gradient(upstream[..., None], entries).view(table.rows, dim)


def _bag_backward(ctx: Any, upstream: Tensor, _: Maybe) -> tuple[Maybe, ...]:
    table, ids, offsets, weights, winners = ctx.saved_tensors
    if ctx.mode == "max":
        if winners is None:
            options = "max", True, ctx.table.padding, False, ctx.starts
            winners = bag_operator(table.detach(), ids, offsets, None, *options)[1]
        return (_max_gradient(ctx.table, upstream, winners),)

    for_table = for_weights = None
    if table is not None or ctx.table.sparse:
        # Both of these must know which ids count. Bad offsets have been reported already.
        positions = torch.arange(ids.shape[0], device=ids.device)
        bags = torch.searchsorted(offsets.long().contiguous(), positions, right=True) - 1
        ids = ids.long()
        counts = (bags >= 0) & (bags < upstream.shape[0]) & (ids != ctx.table.padding)
        ids = torch.where(counts, ids, -1)
    if ctx.needs_input_grad[0]:
        for_table = ctx.table.gradient(upstream, ids, weights, offsets, ctx.mode, ctx.starts)
    if table is not None:
        rows = gather_operator(table, ids, False, -1, False)
        pulls = gather_operator(upstream, torch.where(counts, bags, -1), False, -1, False)
        for_weights = (rows.to(real_of(upstream.dtype)) * pulls).sum(-1).to(weights.dtype)
    return for_table, None, None, for_weights


gather_operator = define(
    "embedding(Tensor table, Tensor ids, bool strict, SymInt padding, bool sparse) -> Tensor",
    _gather,
    lambda table, ids, *_: gather_output(table, ids),
    Gradient(_save_gather, _gather_backward),
)
bag_operator = define(
    "embedding_bag(Tensor table, Tensor ids, Tensor offsets, Tensor? weights, str mode, "
    "bool wants_winners, SymInt padding, bool sparse, bool starts=False) -> (Tensor, Tensor)",
    _bag,
    lambda table, _, offsets, *rest: _bag_outputs(table, offsets, rest[2], *rest[5:]),
    Gradient(_save_bag, _bag_backward),
)
_sums_operator = define(
    "embedding_gradient(Tensor source, Tensor ids, Tensor? weights, Tensor? source_ids, "
    "SymInt rows, SymInt padding, ScalarType dtype, Tensor? offsets=None, str mode='sum', "
    "bool starts=False) -> Tensor",
    _sums,
    lambda source, *rest: ((rest[3], source.shape[-1]), rest[5]),
)
