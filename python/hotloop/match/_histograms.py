"""Histograms of a map's channels, and giving a map another's."""

import warnings

from hotloop import _core
from hotloop._arrays import REALS, Array, Call, Shape
from hotloop.match._shapes import batch_of, mask_of

_NARROW_FLOATS = ("float32", "float16", "bfloat16")


def _bound(call: Call, name: str, value: float | Array | None) -> float | _core.Array | None:
    if value is None:
        return None
    if isinstance(value, REALS):
        return float(value)
    view = call.read_option(
        name, value, "float32" if call.first.dtype in _NARROW_FLOATS else "float64"
    )
    return view.leading(0) if view and set(view.shape) == {1} else view


def _ends(*bounds: float | _core.Array | None) -> list[tuple[_core.Array, int]]:
    return [(bound, 1) for bound in bounds if isinstance(bound, _core.Array)]


def _channels_first(call: Call, view: _core.Array, channel_axis: int | None) -> _core.Array:
    """A picture, or a batch of them, as the library takes maps."""
    axes = list(range(len(view.shape)))
    if channel_axis is None:
        return view.batched() if len(axes) == 2 else view
    axis = call.integer("channel_axis", channel_axis)
    if len(axes) < 3 or not -len(axes) <= axis < len(axes):
        raise ValueError(
            f"{call.operation}: channel_axis must be one of a picture's three axes, or four with a "
            f"batch, got {axis} for shape {list(view.shape)}"
        )
    channels = axes.pop(axis)
    return view.arranged([*axes[:-2], channels, *axes[-2:]])


def _with_one_channel(counts: _core.Array) -> _core.Array:
    *leading, bins = range(len(counts.shape))
    return counts.arranged([*leading, -1, bins])


def _first_map(call: Call, channel_axis: int | None) -> _core.Array:
    shape = call.first.shape
    seems_last = len(shape) > 2 and shape[-1] in (3, 4) and shape[-3] > 4
    # A deep layer's features may be 3 or 4 wide, but they are then not much taller.
    seems_picture = seems_last and (call.first.dtype in ("uint8", "uint16") or shape[-2] > 16)
    if channel_axis is None and seems_picture:
        warnings.warn(
            f"{call.operation}: shape {list(shape)} is taken for {shape[-3]} channels; pass "
            "channel_axis=-1 for a colour picture, or channel_axis=-3 if that is meant",
            stacklevel=3,
        )
    return _channels_first(call, call.first, channel_axis)


def _changed_map(call: Call, batch: Shape, channel_axis: int | None) -> tuple[Array, _core.Array]:
    """A new array that is laid out like the first, with the call's batch, and its view as a map."""
    shape = list(call.first.shape)
    if len(shape) == 2:
        out, view = call.empty((*batch, *shape), call.first.dtype)
        return out, view.arranged([0, -1, 1, 2] if batch else [-1, 0, 1])
    axis = None if channel_axis is None else channel_axis % len(shape) - len(shape)
    if len(shape) == 4:
        shape[1 if axis == -4 else 0] = batch[0]
    out, view = call.empty((*(batch if len(shape) == 3 else ()), *shape), call.first.dtype)
    return out, _channels_first(call, view, axis)


def histogram(
    x: Array,
    bins: int,
    *,
    lo: float | Array | None = None,
    hi: float | Array | None = None,
    mask: Array | None = None,
    channel_axis: int | None = None,
) -> Array:
    """Returns int64 [C, bins]: how many of each channel's masked values fall in each bin.

    `x` may have any real type. A picture of two axes has no C, here and in the result. `lo` and
    `hi` are numbers or [C], by default the channel's finite extremes in the mask. Values outside
    them, and NaN, are not counted. Where they are equal, each moves out by 1.
    """
    call = Call("match.histogram", "x", x)
    if not 1 <= call.integer("bins", bins) <= 1 << 24:
        raise ValueError(f"match.histogram: bins must be from 1 to 2^24, got {bins}")
    values = _first_map(call, channel_axis)
    options, ends = {"mask": mask}, []
    if lo is not None or hi is not None:
        options |= {"lo": _bound(call, "lo", lo), "hi": _bound(call, "hi", hi)}
        ends = _ends(options["lo"], options["hi"])
    shape, is_grey = values.shape, values is not call.first and len(call.first.shape) == 2
    if mask is not None or ends:
        shape = (*batch_of((values, 3), mask_of(call, "mask", mask), *ends), *shape[-3:])
    out, view = call.empty((*shape[: -3 if is_grey else -2], int(bins)), "int64")
    _core.histogram(values, _with_one_channel(view) if is_grey else view, options, call)
    return out


def remap(
    x: Array,
    counts: Array,
    lo: float | Array,
    hi: float | Array,
    *,
    mask: Array | None = None,
    channel_axis: int | None = None,
) -> Array:
    """Returns x with its masked values moved, in order, to have the histogram `counts`.

    Ties are ranked by position. Values outside the mask, NaN, and channels with no counts pass
    through.
    """
    call = Call("match.remap", "x", x)
    least, most = _bound(call, "lo", lo), _bound(call, "hi", hi)
    if least is None or most is None:
        raise TypeError("match.remap: lo and hi must be numbers or arrays, got None")
    values, wanted = _first_map(call, channel_axis), call.read_as("counts", counts, "int64")
    if len(call.first.shape) == 2 and wanted.shape:
        wanted = _with_one_channel(wanted)
    batch = batch_of((values, 3), (wanted, 2), mask_of(call, "mask", mask), *_ends(least, most))
    out, view = _changed_map(call, batch, channel_axis)
    _core.remap(values, wanted, least, most, view, {"mask": mask}, call)
    return out


def match_histograms(
    source: Array,
    reference: Array,
    *,
    source_mask: Array | None = None,
    reference_mask: Array | None = None,
    channel_axis: int | None = None,
) -> Array:
    """Returns the source with each masked value replaced by the reference's at its quantile.

    Equal values stay equal, and NaN is left out and kept. Each picture may have any real type; the
    result has the source's, rounded to nearest. `channel_axis` is for both.
    """
    call = Call("match.match_histograms", "source", source)
    mine = _first_map(call, channel_axis)
    theirs = _channels_first(call, call.read("reference", reference), channel_axis)
    masks = {"source_mask": source_mask, "reference_mask": reference_mask}
    batch = batch_of((mine, 3), (theirs, 3), *(mask_of(call, *each) for each in masks.items()))
    out, view = _changed_map(call, batch, channel_axis)
    _core.match_histograms(mine, theirs, view, masks, call)
    return out
