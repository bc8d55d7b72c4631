"""Finding each patch of one map in another."""

import math
from dataclasses import dataclass
from typing import Literal, TypedDict, Unpack

from hotloop import _core
from hotloop._arrays import Array, Call, Described, Output, Shape
from hotloop.match._index import checked_k
from hotloop.match._shapes import batch_of, mask_of


@dataclass(frozen=True, eq=False)
class Result:
    field: Array  # int32 [H, W, 2]: the key position, as (x, y), or (-1, -1) for none.
    score: Array  # float32 [H, W]; NaN for none.


def search_outputs(query: Described, leading: Shape) -> list[Output]:
    shape = (*leading, *query.shape[-2:])
    return [((*shape, 2), "int32"), (shape, "float32")]


class Comparison(TypedDict, total=False):
    """The defaults are a patch of 3, "cosine", "zero", a step of 1, and no masks."""

    patch: int
    metric: Literal["cosine", "dot", "mean_dot", "l2"]
    border: Literal["zero", "overlap", "same_side"]
    step: int
    query_mask: Array | None
    key_mask: Array | None


def _with_new_axis(view: _core.Array, place: int) -> _core.Array:
    return view.arranged([*range(place), -1, *range(place, len(view.shape))])


def _batch(
    call: Call, key: Described, options: Comparison, field: Described | None = None
) -> Shape:
    masks = (mask_of(call, name, options.get(name)) for name in ("query_mask", "key_mask"))
    return batch_of((call.first, 3), (key, 3), (field, 3), *masks)


def nearest(
    query: Array,
    key: Array,
    *,
    k: int | None = None,
    exclude_radius: int = 0,
    mutual: bool = False,
    **options: Unpack[Comparison],
) -> Result:
    """For each patch of `query`, finds the best patch of `key`, comparing it with every one.

    The maps are [C, H, W] and [C, H', W']. The highest score wins, except that `l2` is the squared
    distance and the lowest does. The key returned is within 5e-6 of the best, and among identical
    patches it is the first in row-major order. A score that is not finite never wins.

    With `k`, the field is [k, H, W, 2] and the score [k, H, W], best first. Each later match is
    more than `exclude_radius` pixels, in x or in y, from every better one. With `mutual`, a match
    becomes (-1, -1) unless `nearest(key, query)` returns it.
    """
    call = Call("match.nearest", "query", query)
    keys = call.read("key", key)
    batch = _batch(call, keys, options)
    places = () if k is None else (checked_k(call, k),)
    arrays, views = call.outputs(search_outputs(call.first, batch + places))
    if k is None:
        views = [_with_new_axis(view, len(batch)) for view in views]
    ranking = {"exclude_radius": exclude_radius, "mutual": mutual}
    _core.k_nearest(call.first, keys, views, ranking, options, call)
    return Result(*arrays)


def search_window(
    query: Array,
    key: Array,
    field: Array,
    *,
    radius: int | tuple[int, int],
    **options: Unpack[Comparison],
) -> Result:
    """Finds the best key within ±radius, or ±(x, y), of each query's match in `field`.

    On a tie that match stays, or else the first in row-major order wins.
    """
    call = Call("match.search_window", "query", query)
    x, y = radius if isinstance(radius, tuple | list) and len(radius) == 2 else (radius, radius)
    keys, start = call.read("key", key), call.read_as("field", field, "int32")
    arrays, views = call.outputs(search_outputs(call.first, _batch(call, keys, options, start)))
    x, y = call.integer("radius", x), call.integer("radius", y)
    _core.search_window(call.first, keys, start, views, x, y, options, call)
    return Result(*arrays)


def search_random(
    query: Array,
    key: Array,
    field: Array | None = None,
    *,
    radius: int | None = None,
    iterations: int = 10,
    seed: int = 0,
    **options: Unpack[Comparison],
) -> Result:
    """Randomised PatchMatch, from `field` or from random matches. No score ever gets worse.

    Each query starts from a key that is open to it, if it has any. The random windows halve from
    `radius`, by default the whole key. The seed fixes the result.
    """
    call = Call("match.search_random", "query", query)
    keys, start = call.read("key", key), call.read_option("field", field, "int32")
    arrays, views = call.outputs(search_outputs(call.first, _batch(call, keys, options, start)))
    seed = call.integer("seed", seed, 65) % 2**64
    search = {"field": field, "radius": radius, "iterations": iterations, "seed": seed}
    _core.search_random(call.first, keys, views, search, options, call)
    return Result(*arrays)


def scores_output(query: Described, key: Described, batch: Shape) -> Output:
    return (*batch, math.prod(query.shape[-2:]), math.prod(key.shape[-2:])), "float32"


def scores(query: Array, key: Array, *, fill: float = -1.0, **options: Unpack[Comparison]) -> Array:
    """Returns float32 [H W, H' W']: the score of every pair, or `fill` for one that is excluded."""
    call = Call("match.scores", "query", query)
    keys = call.read("key", key)
    out, view = call.empty(*scores_output(call.first, keys, _batch(call, keys, options)))
    _core.scores(call.first, keys, view, call.number("fill", fill), options, call)
    return out
