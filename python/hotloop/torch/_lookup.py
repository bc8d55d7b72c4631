"""Row lookups as PyTorch operators.

`padding` is an id that gets no gradient, or -1. With `starts`, the offsets lack the last bag's end.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hotloop import _core
from hotloop._arrays import Call, Described, Output
from hotloop.rows._table import bag_output, gather_output
from hotloop.torch._common import Maybe, with_contiguous_rows
from hotloop.torch._operator import Gradient, define
from hotloop.torch._transforms import Batch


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


def _sparse_outputs(source: Described, ids: Described, *rest: Any) -> list[Output]:
    count = math.prod(ids.shape)
    return [((count,), "int64"), ((count, source.shape[-1]), rest[3])]


def _sparse_sums(
    source: Tensor,
    ids: Tensor,
    weights: Maybe,
    rows: int,
    padding: int,
    dtype: torch.dtype,
    offsets: Maybe = None,
    mode: str = "sum",
    starts: bool = False,
) -> tuple[Tensor, Tensor]:
    call = Call("torch.Embedding", "upstream", with_contiguous_rows(source))
    indices, bounds = call.read("input", ids), call.read_optional("offsets", offsets)
    wanted = _sparse_outputs(call.first, indices, weights, rows, padding, call.dtype(dtype))
    (keys, values), views = call.outputs(wanted)
    options = {
        "mode": mode,
        "weights": call.read_optional("per_sample_weights", weights),
        "padding_id": padding,
        "last_offset_implied": starts,
    }
    _core.sparse_gradient(views, rows, indices, bounds, call.first, options, call)
    return keys, values


def _weights_gradient(
    upstream: Tensor,
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    dtype: torch.dtype,
    padding: int,
    starts: bool,
) -> Tensor:
    call = Call("torch.EmbeddingBag", "upstream", with_contiguous_rows(upstream))
    tables = [call.read("weight", with_contiguous_rows(table))]
    bags = call.read("input", ids), call.read("offsets", offsets)
    out, view = call.empty(bags[0].shape, call.dtype(dtype))
    options = {"padding_id": padding, "last_offset_implied": starts}
    _core.weights_gradient(tables, [], *bags, call.first, view, options, call)
    return out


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
        # An entry for each id, so that the host need not wait to count the distinct ones.
        keys, values = _sparse_operator(
            source, ids, weights, self.rows, self.padding, self.dtype, *bags
        )
        shape = self.rows, source.shape[-1]
        return torch.sparse_coo_tensor(keys[None], values, shape, check_invariants=False)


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
    if ctx.needs_input_grad[0]:
        for_table = ctx.table.gradient(upstream, ids, weights, offsets, ctx.mode, ctx.starts)
    if table is not None:
        rules = weights.dtype, ctx.table.padding, ctx.starts
        for_weights = _weights_operator(upstream, table, ids, offsets, *rules)
    return for_table, None, None, for_weights


def _many_gathers(batch: Batch) -> Any:
    return batch.in_turn() if batch.maps(0) else batch.function(*batch.arguments)


def _many_sums(batch: Batch) -> Any:
    """Each item's ids are moved to its own rows of one long table."""
    _, _, _, source_ids, rows, padding, dtype, *bags = batch.arguments
    if source_ids is not None or (bags and bags[0] is not None):
        return batch.in_turn()
    source, ids, weights = batch.full(0), batch.full(1).long(), batch.full(2)
    starts = torch.arange(batch.size, device=ids.device).view(-1, *[1] * (ids.dim() - 1)) * rows
    moved = torch.where((ids >= 0) & (ids < rows) & (ids != padding), ids + starts, -1)
    sums = batch.function(source, moved, weights, None, batch.size * rows, -1, dtype)
    return sums.unflatten(0, (batch.size, rows))


gather_operator = define(
    "embedding(Tensor table, Tensor ids, bool strict, SymInt padding, bool sparse) -> Tensor",
    _gather,
    lambda table, ids, *_: gather_output(table, ids),
    Gradient(_save_gather, _gather_backward),
    vectorised=_many_gathers,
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
    vectorised=_many_sums,
)
_sparse_operator = define(
    "embedding_sparse_gradient(Tensor source, Tensor ids, Tensor? weights, SymInt rows, "
    "SymInt padding, ScalarType dtype, Tensor? offsets=None, str mode='sum', bool starts=False)"
    " -> (Tensor, Tensor)",
    _sparse_sums,
    _sparse_outputs,
)
_weights_operator = define(
    "embedding_weights_gradient(Tensor upstream, Tensor table, Tensor ids, Tensor offsets, "
    "ScalarType dtype, SymInt padding, bool starts) -> Tensor",
    _weights_gradient,
    lambda *given: (given[2].shape, given[4]),
)
