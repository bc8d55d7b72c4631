"""The operations on one table."""

import math
from typing import Literal, NamedTuple, TypeAlias

from hotloop import _core
from hotloop._arrays import Array, Call, Described, Output, real_of

_Path: TypeAlias = Literal["auto", "vector", "bulk"]


def _begin(
    operation: str, table: Array, ids: Array, written: bool = False
) -> tuple[Call, _core.Array, _core.Array]:
    """The call, and views of both. With a table on the host, ids on a GPU decide where it runs."""
    call = Call(operation, "table", table, written)
    rows, indices = call.first, call.read_as("ids", ids, "index")
    if call.gpu < 0 <= indices.gpu:
        call = Call(operation, "ids", ids)
        indices = call.read_as("ids", ids, "index")
    return call, rows, indices


def read_weights(call: Call, weights: Array | None, table: _core.Array) -> _core.Array | None:
    """The kernels take every real type. Integers, as counts are, get the type of the sums."""
    view = call.read_optional("weights", weights)
    if view is None or "float" in view.dtype:
        return view
    return call.read_as("weights", weights, real_of(table.dtype))


def gather_output(table: Described, ids: Described) -> Output:
    return ids.shape + table.shape[-1:], table.dtype


def gather(
    table: Array,
    ids: Array,
    *,
    out: Array | None = None,
    dtype: object = None,
    padding: Literal["zero", "keep"] = "zero",
    path: _Path = "auto",
) -> Array:
    """Returns table[ids], with shape ids.shape + (dim,), in `dtype` or else the table's type.

    The row of a negative id is zeroed, or with `padding="keep"` left as it is in `out`. `path`
    chooses how a GPU copies, which never changes the result.
    """
    call, rows, indices = _begin("rows.gather", table, ids)
    if out is None and padding == "keep":
        raise ValueError("rows.gather: padding='keep' needs an out whose rows can be kept")
    result, view = call.typed_output(out, gather_output(rows, indices), dtype)
    _core.gather(rows, indices, view, {"padding": padding, "path": path}, call)
    call.changed(out)
    return result


def scatter(
    table: Array, ids: Array, source: Array, *, unique: bool = False, path: _Path = "auto"
) -> None:
    """Does table[ids[i]] = source[i], in place. Where an id repeats, the last one wins.

    `unique=True` promises that none does, and is faster. If one does, only its row is unspecified.
    """
    call, rows, indices = _begin("rows.scatter", table, ids, written=True)
    _core.scatter(
        rows, indices, call.read("source", source), {"unique": unique, "path": path}, call
    )
    call.changed(table)


def scatter_add(
    table: Array,
    ids: Array,
    source: Array,
    *,
    alpha: float = 1.0,
    ordered: bool = True,
    weights: Array | None = None,
    source_ids: Array | None = None,
) -> None:
    """Does table[ids[i]] += alpha * source[i], in place.

    A row's contributions are summed in an order fixed by the ids, in float32 or float64, and the
    row is rounded once, so the result has the same bits every run. `ordered=False` lets a GPU use
    atomics where they are faster. With both of the last options, which are shaped like `ids`, the
    term is alpha * weights[i] * source[source_ids[i]].
    """
    call, rows, indices = _begin("rows.scatter_add", table, ids, written=True)
    factors = read_weights(call, weights, rows)
    options = {"alpha": alpha, "ordered": ordered, "weights": factors, "source_ids": source_ids}
    _core.scatter_add(rows, indices, call.read("source", source), options, call)
    call.changed(table)


def bag_output(table: Described, offsets: Described, last_is_implied: bool = False) -> Output:
    bags = sum(offsets.shape[:1]) - (0 if last_is_implied else 1)
    return (max(bags, 0), *table.shape[-1:]), table.dtype


def bag(
    table: Array,
    ids: Array,
    offsets: Array,
    *,
    mode: Literal["sum", "mean", "max"] = "sum",
    weights: Array | None = None,
    out: Array | None = None,
    dtype: object = None,
) -> Array:
    """Returns [len(offsets) - 1, dim], where row b pools table[ids[offsets[b]:offsets[b + 1]]].

    `mean` is over the ids that are not padding, and `max` propagates NaN. `weights`, one for each
    id, go with `sum`. A bag with nothing but padding gives zeros.
    """
    call, rows, indices = _begin("rows.bag", table, ids)
    bounds = call.read_as("offsets", offsets, "index")
    result, view = call.typed_output(out, bag_output(rows, bounds), dtype)
    options = {"mode": mode, "weights": read_weights(call, weights, rows)}
    _core.bag(rows, indices, bounds, view, options, call)
    call.changed(out)
    return result


class Routes(NamedTuple):
    """All are int64. The first two have an entry for each id, and are -1 past the distinct ones."""

    rows: Array  # The distinct ids in rising order, each less its shard's start.
    last: Array  # Where each of them comes last among the ids, in row-major order.
    slots: Array  # Shaped like the ids: each one's place in `rows`, or -1 if it names no row.
    counts: Array  # How many of `rows` belong to each shard, then how many ids and starts were bad.


def route_outputs(ids: Described, starts: Described) -> list[Output]:
    listed, counted = (math.prod(ids.shape),), (math.prod(starts.shape) + 1,)
    return [(shape, "int64") for shape in (listed, listed, ids.shape, counted)]


def route(ids: Array, starts: Array, table_rows: int, *, strict: bool = False) -> Routes:
    """Sorts ids by the shard that has them, for a table spread over ranks. Nothing communicates.

    `starts` lists each shard's first row, rising from 0. With `strict`, a negative id is an error.
    """
    call = Call("rows.route", "ids", ids)
    firsts = call.read_option("starts", starts, "index") or call.read("starts", starts)
    arrays, views = call.outputs(route_outputs(call.first, firsts))
    length = call.integer("table_rows", table_rows, 64)
    _core.route(call.read_as("ids", ids, "index"), firsts, length, views, {"strict": strict}, call)
    return Routes(*arrays)
