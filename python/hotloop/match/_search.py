"""Finding each patch of one map in another."""

from dataclasses import dataclass
from typing import Literal

from hotloop import _core
from hotloop._call import Call
from hotloop._frameworks import Array


@dataclass(frozen=True, eq=False)
class Result:
    field: Array  # int32 [H, W, 2]: the key position, as (x, y), or (-1, -1) for none.
    score: Array  # float32 [H, W]; NaN for none.


def nearest(
    query: Array,
    key: Array,
    *,
    patch: int = 3,
    metric: Literal["cosine", "dot", "mean_dot", "l2"] = "cosine",
    border: Literal["zero"] = "zero",
    step: int = 1,
) -> Result:
    """For each patch of `query`, finds the best patch of `key`, comparing it with every one.

    The maps are float32 [C, H, W] and [C, H', W'], with any strides; taps outside them are zero.
    `patch` is odd and at most 61. The highest score wins, except that `l2` is the squared distance
    and the lowest does. The key returned is within 5e-6 of the best, and among identical patches it
    is the first in row-major order. A score that is not finite never wins.
    """
    call = Call("match.nearest", "query", query)
    call.only("border", border, "zero")
    call.only("step", step, 1)
    size = call.first.shape[-2:]
    field, field_view = call.empty((*size, 2), "int32")
    score, score_view = call.empty(size, "float32")
    _core.nearest(
        call.first,
        call.read("key", key),
        field_view,
        score_view,
        call.integer("patch", patch),
        call.choice("metric", metric, _core.Metric),
        call,
    )
    return Result(field, score)
