"""Row lookups and sums, with their gradients.

Under `vmap`, tables that differ are stacked, and each item's ids are moved to its own rows.
"""

import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array

from hotloop import _core, rows
from hotloop._arrays import Call, Output
from hotloop.jax._operation import Arguments, Batch, Operation, as_array, staged, with_arrays
from hotloop.rows._table import bag_output, gather_output, read_weights


def gather(table: Array, ids: Array) -> Array:
    """`table[ids]`, with zeros for a negative id. Its gradient has the same bits every run."""
    return staged(_gather, _lookups("jax.gather", table, ids))


def scatter_add(
    table: Array, ids: Array, source: Array, *, alpha: float = 1.0, ordered: bool = True
) -> Array:
    """Returns the table with `alpha * source[i]` added to row `ids[i]`, as `rows.scatter_add` does.

    Under `jit`, the table is changed in place if it is donated, or has no later use.
    """
    operation = "jax.scatter_add"
    terms = {
        "source": as_array(operation, "source", source),
        "alpha": Call(operation).number("alpha", alpha),
        "ordered": ordered,
    }
    return staged(_scatter_add, {**_lookups(operation, table, ids), **terms})


def bag(
    table: Array,
    ids: Array,
    offsets: Array,
    *,
    mode: Literal["sum", "mean", "max"] = "sum",
    weights: Array | None = None,
) -> Array:
    """`rows.bag`, with gradients for the table and the weights."""
    operation = "jax.bag"
    Call(operation).choice("mode", mode, ("sum", "mean", "max"))
    bags = {"offsets": _as_indices(operation, "offsets", offsets), "mode": mode, "weights": weights}
    return staged(_bag, with_arrays(operation, _lookups(operation, table, ids) | bags, "weights"))


def _lookups(operation: str, table: Any, ids: Any) -> Arguments:
    table = as_array(operation, "table", table)
    if table.ndim != 2:
        raise ValueError(f"{operation}: table must have shape [rows, dim], got {list(table.shape)}")
    return {"table": table, "ids": _as_indices(operation, "ids", ids)}


def _as_indices(operation: str, name: str, given: Any) -> Array:
    """As int32 or int64. One that does not fit stays out of range."""
    array = as_array(operation, name, given)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{operation}: {name} must be integers, got {array.dtype}")
    if array.dtype in (jnp.int32, jnp.int64):
        return array
    signed = array.astype(int)
    return jnp.where((signed < 0) & (array > 0), jnp.iinfo(signed.dtype).max, signed)


def _fits(count: int) -> bool:
    """Whether JAX's integers can number so many things."""
    return bool(count < jnp.iinfo(jnp.result_type(int)).max)


def _starts(batch: Batch, step: int, like: Array) -> Array:
    return (jnp.arange(batch.size) * step).reshape(-1, *[1] * (like.ndim - 1))


def _stacked(batch: Batch, is_written: bool = False) -> Arguments | None:
    """One table, and ids with the mapped axis; or None if they could not be numbered."""
    ids = batch.full("ids")
    if not is_written and "table" not in batch.mapped:
        return {"table": batch.arguments["table"], "ids": ids}
    tables = batch.full("table")
    _, length, dim = tables.shape
    if not _fits(total := batch.size * length):
        return None
    moved = jnp.where(ids < length, ids + _starts(batch, length, ids), total)
    return {"table": tables.reshape(total, dim), "ids": jnp.where(ids < 0, -1, moved)}


def _joined(batch: Batch, is_written: bool = False) -> Arguments | None:
    """The same, with all the items' bags in one list. An empty bag follows each item's."""
    lookups, offsets = _stacked(batch, is_written), batch.full("offsets")
    if lookups is None or lookups["ids"].ndim != 2 or offsets.ndim != 2 or not offsets.size:
        return None
    ids, count = lookups["ids"], lookups["ids"].shape[1]
    if not _fits(ids.size):
        return None
    places = jnp.arange(count)
    is_used = (places >= offsets[:, :1]) & (places < offsets[:, -1:])
    is_valid = (offsets >= 0) & (offsets <= count)
    moved = jnp.where(is_valid, offsets + _starts(batch, count, offsets), -1)
    lookups["ids"] = jnp.where(is_used, ids, -1).ravel()
    lookups["offsets"] = jnp.append(moved, ids.size)
    if batch.arguments.get("weights") is not None:
        lookups["weights"] = batch.full("weights").ravel()
    if "upstream" in batch.arguments:
        padded = jnp.pad(batch.full("upstream"), ((0, 0), (0, 1), (0, 0)))
        lookups["upstream"] = padded.reshape(offsets.size, padded.shape[-1])
    return lookups


def _gather_many(batch: Batch) -> list[Array]:
    lookups = _stacked(batch)
    return batch.call(**lookups) if lookups else batch.in_turn()


def _add_many(batch: Batch) -> list[Array]:
    if (lookups := _stacked(batch, is_written=True)) is None:
        return batch.in_turn()
    return [
        batch.call(**lookups, source=batch.full("source"))[0].reshape(batch.full("table").shape)
    ]


def _pool_many(batch: Batch) -> list[Array]:
    if (lookups := _joined(batch)) is None:
        return batch.in_turn()
    shape = *batch.full("offsets").shape, lookups["table"].shape[1]
    pooled, *winners = (each.reshape(shape)[:, :-1] for each in batch.call(**lookups))
    length = batch.full("table").shape[1] if "table" in batch.mapped else 0
    return [pooled, *(jnp.maximum(each - _starts(batch, length, each), -1) for each in winners)]


def _spread_many(batch: Batch) -> list[Array]:
    if (lookups := _joined(batch, is_written=True)) is None:
        return batch.in_turn()
    return [batch.call(**lookups)[0].reshape(batch.full("table").shape)]


def _weigh_many(batch: Batch) -> list[Array]:
    if (lookups := _joined(batch)) is None:
        return batch.in_turn()
    return [batch.call(**lookups)[0].reshape(batch.full("ids").shape)]


def _add(table: Any, ids: Any, source: Any, **options: Any) -> list[Any]:
    rows.scatter_add(table, ids, source, **options)
    return [table]


def _pool_outputs(table: Any, offsets: Any, wants_winners: bool, **_: Any) -> list[Output]:
    shape, dtype = bag_output(table, offsets)
    return [(shape, dtype), (shape, "int64")][: 1 + wants_winners]


def _pool(table: Any, ids: Any, offsets: Any, weights: Any, mode: str, **rest: bool) -> list[Any]:
    call = Call("jax.bag", "table", table)
    arrays, (pooled, *winners) = call.outputs(_pool_outputs(table, offsets, **rest))
    options = {"mode": mode, "weights": read_weights(call, weights, call.first)}
    options["winners"] = winners[0] if winners else None
    _core.bag(call.first, ids.view, offsets.view, pooled, options, call)
    return arrays


def _spread(
    table: Any, ids: Any, offsets: Any, upstream: Any, weights: Any, mode: str
) -> list[Any]:
    call = Call("jax.bag", "table", table)
    options = {"mode": mode, "weights": read_weights(call, weights, call.first)}
    _core.bag_backward(call.first, ids.view, offsets.view, upstream.view, options, call)
    return [table]


def _weigh(table: Any, ids: Any, offsets: Any, upstream: Any, dtype: str) -> list[Any]:
    call = Call("jax.bag", "table", table)
    out, view = call.empty(ids.shape, dtype)
    _core.weights_gradient([call.first], [], ids.view, offsets.view, upstream.view, view, {}, call)
    return [out]


def _like_table(table: Any, **_: Any) -> list[Output]:
    return [(table.shape, table.dtype)]


_gathering = Operation(
    "jax.gather",
    lambda table, ids: [rows.gather(table, ids)],
    lambda table, ids: [gather_output(table, ids)],
    _gather_many,
)
_adding = Operation("jax.scatter_add", _add, _like_table, _add_many, updates="table")
_pooling = Operation("jax.bag", _pool, _pool_outputs, _pool_many)
_spreading = Operation("jax.bag", _spread, _like_table, _spread_many, updates="table")
_weighing = Operation("jax.bag", _weigh, lambda ids, dtype, **_: [(ids.shape, dtype)], _weigh_many)


def _blank(table: Array, first: Array) -> Array:
    """What the table's gradient is added to. `first` is the first number of the forward pass.

    Inside `shard_map`, a CPU's call that meets a bad id gives NaN and adds nothing. Zeros would
    then pass for a gradient.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return jnp.zeros_like(table)
    return jnp.where(jnp.isnan(first).any(), jnp.nan, jnp.zeros_like(table))


@jax.custom_vjp
def _gather(table: Array, ids: Array) -> Array:
    return _gathering(table=table, ids=ids)[0]


def _gather_forward(table: Array, ids: Array) -> tuple[Array, Any]:
    found = _gather(table, ids)
    return found, (table, ids, found.ravel()[:1])


def _gather_backward(saved: Any, upstream: Array) -> tuple[Array, None]:
    table, ids, first = saved
    return _scatter_add(_blank(table, first), ids, upstream, 1.0, True), None


_gather.defvjp(_gather_forward, _gather_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3, 4))
def _scatter_add(table: Array, ids: Array, source: Array, alpha: float, ordered: bool) -> Array:
    return _adding(table=table, ids=ids, source=source, alpha=alpha, ordered=ordered)[0]


def _scatter_add_backward(
    alpha: float, _: bool, saved: tuple[Array, Array], upstream: Array
) -> tuple[Array, None, Array]:
    ids, source = saved
    return upstream, None, (alpha * _gather(upstream, ids)).astype(source.dtype)


_scatter_add.defvjp(lambda *given: (_scatter_add(*given), given[1:3]), _scatter_add_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _bag(table: Array, ids: Array, offsets: Array, weights: Array | None, mode: str) -> Array:
    bags = {"ids": ids, "offsets": offsets, "weights": weights, "mode": mode}
    return _pooling(table=table, **bags, wants_winners=False)[0]


def _bag_forward(
    table: Array, ids: Array, offsets: Array, weights: Array | None, mode: str
) -> tuple[Array, Any]:
    bags = {"ids": ids, "offsets": offsets}
    pooled, *winners = _pooling(
        table=table, **bags, weights=weights, mode=mode, wants_winners=mode == "max"
    )
    return pooled, (table, bags, weights, winners, pooled.ravel()[:1])


def _bag_backward(mode: str, saved: Any, upstream: Array) -> tuple[Array, None, None, Array | None]:
    table, bags, weights, winners, first = saved
    zeros = _blank(table, first)
    if mode == "max":
        return _to_winners(zeros, winners[0], upstream), None, None, None
    (for_table,) = _spreading(table=zeros, **bags, upstream=upstream, weights=weights, mode=mode)
    if weights is None or not jnp.issubdtype(weights.dtype, jnp.floating):
        return for_table, None, None, None
    (for_weights,) = _weighing(table=table, **bags, upstream=upstream, dtype=weights.dtype.name)
    return for_table, None, None, for_weights


def _to_winners(zeros: Array, winners: Array, upstream: Array) -> Array:
    """Each entry goes to its own winner, so the table is taken for one of single numbers."""
    if not _fits(zeros.size):
        raise ValueError("jax.bag: the gradient of mode 'max' needs jax_enable_x64 for this table")
    entries = winners * zeros.shape[1] + jnp.arange(zeros.shape[1])
    sums = _scatter_add(zeros.reshape(-1, 1), entries, upstream[..., None], 1.0, True)
    return sums.reshape(zeros.shape)


_bag.defvjp(_bag_forward, _bag_backward)
