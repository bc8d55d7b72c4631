"""Exact searches. They have no derivatives."""

from typing import Any, Unpack

import jax
from jax import Array

from hotloop import match
from hotloop._arrays import Call, Output
from hotloop.jax._operation import Batch, Operation, as_array, staged, with_arrays
from hotloop.match._index import checked_k, index_outputs, search_in
from hotloop.match._search import Comparison, search_outputs
from hotloop.match._shapes import batch_of

jax.tree_util.register_dataclass(match.Result)

_RANKS = {"query": 3, "key": 3, "query_mask": 2, "key_mask": 2}


def search(
    index: match.Index, queries: Array, k: int = 1, *, allowed: Array | None = None
) -> tuple[Array, Array]:
    """`index.search`. The ids are int32 unless JAX is in its 64-bit mode."""
    call = Call("jax.search")
    if not isinstance(index, match.Index):
        raise TypeError(
            f"{call.operation}: index must be a match.Index, got {type(index).__name__}"
        )
    given = with_arrays(call.operation, {"allowed": allowed}, "allowed")
    given["queries"] = as_array(call.operation, "queries", queries)
    given |= {"bank": index._index, "k": checked_k(call, k), "_gpu": call.gpu_index(index.device)}
    scores, ids = staged(_searching, given)
    return scores, ids


def nearest(
    query: Array,
    key: Array,
    *,
    k: int | None = None,
    exclude_radius: int = 0,
    mutual: bool = False,
    **options: Unpack[Comparison],
) -> match.Result:
    """`match.nearest`."""
    call = Call("jax.nearest")
    call.keywords(options, Comparison.__annotations__)
    given = with_arrays(call.operation, options, "query_mask", "key_mask")
    given["query"] = as_array(call.operation, "query", query)
    given["key"] = as_array(call.operation, "key", key)
    given["k"] = None if k is None else checked_k(call, k)
    return match.Result(
        *staged(_matching, given | {"exclude_radius": exclude_radius, "mutual": mutual})
    )


def _search_many(batch: Batch) -> list[Array]:
    is_one_call = batch.mapped == {"queries"} and batch.arguments["queries"].ndim > 1
    return batch.call() if is_one_call else batch.in_turn()


def _match(**given: Any) -> list[Any]:
    found = match.nearest(**given)
    return [found.field, found.score]


def _match_outputs(k: int | None, **given: Any) -> list[Output]:
    batch = batch_of(*((given.get(name), rank) for name, rank in _RANKS.items()))
    return search_outputs(given["query"], batch if k is None else (*batch, k))


def _match_many(batch: Batch) -> list[Array]:
    return batch.folded(_RANKS, min(batch.mapped))


_searching = Operation(
    "jax.search", search_in, lambda queries, k, **_: index_outputs(queries, k), _search_many
)
_matching = Operation("jax.nearest", _match, _match_outputs, _match_many)
