"""Gathering and scattering the rows of a table.

A table is [rows, dim], contiguous along dim. Ids are int32 or int64, of any shape. A negative id is
padding and is skipped. An id past the table raises IndexError: at once on the CPU, with nothing
written, and from `hotloop.synchronize()` on a GPU.
"""

from typing import Literal

from hotloop import _core
from hotloop._call import Call
from hotloop._frameworks import Array

__all__ = ["gather", "scatter_add"]


def gather(
    table: Array,
    ids: Array,
    *,
    out: Array | None = None,
    dtype: None = None,
    padding: Literal["zero", "keep"] = "zero",
) -> Array:
    """Returns table[ids], bit for bit, with shape ids.shape + (dim,).

    The row of a negative id is zeroed, or with `padding="keep"` left as it is in `out`.
    """
    call = Call("rows.gather", "table", table)
    call.only("dtype", dtype, None)
    mode = call.choice("padding", padding, _core.Padding)
    if out is None and mode is _core.Padding.keep:
        raise ValueError("rows.gather: padding='keep' needs an out whose rows can be kept")
    indices = call.read("ids", ids)
    result, view = call.output(out, indices.shape + call.first.shape[-1:], call.first.dtype)
    _core.gather(call.first, indices, view, mode, call)
    call.changed(out)
    return result


def scatter_add(
    table: Array, ids: Array, source: Array, *, alpha: float = 1.0, ordered: bool = True
) -> None:
    """Does table[ids[i]] += alpha * source[i], in place and in float32.

    A row's contributions are summed in an order fixed by the ids, then added to it once, so the
    result has the same bits every run.
    """
    call = Call("rows.scatter_add", "table", table, written=True)
    call.only("ordered", ordered, True)
    _core.scatter_add(
        call.first,
        call.read("ids", ids),
        call.read("source", source),
        call.number("alpha", alpha),
        call,
    )
    call.changed(table)
