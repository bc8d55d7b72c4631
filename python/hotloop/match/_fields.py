"""Using a field. An entry outside the key, other than (-1, -1), raises IndexError."""

from collections.abc import Sequence
from typing import TypeAlias

from hotloop import _core
from hotloop._arrays import Array, Call, Described, Output
from hotloop.match._shapes import batch_of, mask_of

Size: TypeAlias = Sequence[int]


def _size(call: Call, name: str, size: Size) -> tuple[int, int]:
    try:
        height, width = size
    except (TypeError, ValueError):
        raise TypeError(f"{call.operation}: {name} must be (height, width), got {size!r}") from None
    height, width = call.integer(name, height), call.integer(name, width)
    if min(height, width) < 0 or height * width > 1 << 30:
        raise ValueError(f"{call.operation}: {name} may have from 0 to 2^30 positions, got {size}")
    return height, width


def warp_output(source: Described, field: Described) -> Output:
    batch, channels = batch_of((source, 3), (field, 3)), source.shape[-3:-2]
    return batch + channels + field.shape[-3:-1], source.dtype


def warp(source: Array, field: Array) -> Array:
    """Returns source[:, f(p)] at each p, or 0 where there is no match. Any type is copied."""
    call = Call("match.warp", "source", source)
    matches = call.read_as("field", field, "int32")
    out, view = call.empty(*warp_output(call.first, matches))
    _core.warp(call.first, matches, view, call)
    return out


def vote(source: Array, field: Array, *, patch: int) -> Array:
    """Rebuilds the query from the source's patches, averaging where they overlap.

    Each p gets the mean of source[:, f(p + o) - o] over the patch's offsets o for which both
    positions are inside, or 0 if there are none.
    """
    call = Call("match.vote", "source", source)
    matches = call.read_as("field", field, "int32")
    out, view = call.empty(*warp_output(call.first, matches))
    _core.vote(call.first, matches, view, call.integer("patch", patch), call)
    return out


def neighbours_output(source: Described, field: Described, radius: int) -> Output:
    taps = (2 * max(radius, 0) + 1) ** 2
    shape, dtype = warp_output(source, field)
    return (*shape[:-1], taps, *shape[-1:]), dtype


def neighbours(source: Array, field: Array, *, radius: int) -> Array:
    """Returns [C, H, (2 radius + 1)^2, W]: source[:, f(p) + o], or 0 outside.

    The offsets are in row-major order.
    """
    call = Call("match.neighbours", "source", source)
    matches, radius = call.read_as("field", field, "int32"), call.integer("radius", radius)
    out, view = call.empty(*neighbours_output(call.first, matches, radius))
    _core.neighbours(call.first, matches, view, radius, call)
    return out


def coverage(field: Array, key_size: Size, *, radius: int, mask: Array | None = None) -> Array:
    """Returns a boolean map of the key, true within ±radius of the matches of the mask."""
    call = Call("match.coverage", "field", field)
    batch = batch_of((call.first, 3), mask_of(call, "mask", mask))
    out, view = call.empty(batch + _size(call, "key_size", key_size), "bool")
    options = {"radius": radius, "mask": mask}
    _core.coverage(call.read_as("field", field, "int32"), view, options, call)
    return out


def upsample(
    field: Array, size: Size, *, key_size: Size | None = None, new_key_size: Size | None = None
) -> Array:
    """Returns the field at another size, pointing into a key that was resized too.

    `key_size` defaults to the field's size, and `new_key_size` to `size`.
    """
    call = Call("match.upsample", "field", field)
    out, view = call.empty((*batch_of((call.first, 3)), *_size(call, "size", size), 2), "int32")
    old = None if key_size is None else _size(call, "key_size", key_size)
    new = None if new_key_size is None else _size(call, "new_key_size", new_key_size)
    sizes = {"key_size": old, "new_key_size": new}
    _core.upsample(call.read_as("field", field, "int32"), view, sizes, call)
    return out


def smooth(
    field: Array, guide: Array, *, patch: int, mask: Array | None = None, iterations: int = 1
) -> Array:
    """Returns a field whose neighbours agree more. `guide` is a map of the key's size.

    Each matched p in the mask takes, among the proposals f(p + o) - o whose patch is inside the
    key, the one whose guide vector is nearest on average to those of all the proposals.
    """
    call = Call("match.smooth", "field", field)
    matches, guiding = call.read_as("field", field, "int32"), call.read("guide", guide)
    batch = batch_of((matches, 3), (guiding, 3), mask_of(call, "mask", mask))
    out, view = call.empty(batch + matches.shape[-3:], "int32")
    options = {"patch": patch, "mask": mask, "iterations": iterations}
    _core.smooth(matches, guiding, view, options, call)
    return out


def blend(a: Array, b: Array, mask: Array, alpha: float) -> Array:
    """Returns alpha a + (1 - alpha) b where the mask is at least 0.05, and b elsewhere."""
    call = Call("match.blend", "a", a)
    other, chosen = call.read("b", b), call.read_as("mask", mask, "bool")
    batch = batch_of((call.first, 3), (other, 3), (chosen, 2))
    out, view = call.empty(batch + call.first.shape[-3:], call.first.dtype)
    _core.blend(call.first, other, chosen, call.number("alpha", alpha), view, call)
    return out
