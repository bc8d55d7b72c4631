"""The k best matches in a bank of vectors."""

from typing import Any, Literal, TypeAlias

from hotloop import _core
from hotloop._arrays import Array, Call, Described, Output, to_device, to_host
from hotloop.match._shapes import mask_of

Metric: TypeAlias = Literal["l2", "dot", "cosine"]

_PICKLE_FORMAT = 1
_MOST_NEIGHBOURS = 256


def checked_k(call: Call, k: int) -> int:
    if not 1 <= (k := call.integer("k", k, 64)) <= _MOST_NEIGHBOURS:
        raise ValueError(f"{call.operation}: k must be from 1 to {_MOST_NEIGHBOURS}, got {k}")
    return k


def index_outputs(queries: Described, k: int) -> list[Output]:
    shape = (*queries.shape[:-1], k)
    return [(shape, "float32"), (shape, "int64")]


def search_in(
    bank: _core.Index, queries: Array, k: int, allowed: Array | None
) -> tuple[Array, Array]:
    call = Call("match.Index.search", "queries", queries)
    # Other masks may be integers, but here those are far more likely to be ids.
    if (mask := mask_of(call, "allowed", allowed)[0]) and mask.dtype != "bool":
        raise TypeError(f"{call.operation}: allowed must be bool [M], got {mask.dtype}")
    (scores, ids), views = call.outputs(index_outputs(call.first, checked_k(call, k)))
    bank.search(call.first, views, {"allowed": allowed}, call)
    return scores, ids


class Index:
    """A bank of vectors [M, C], prepared once for exact searches on the device that they are on.

    `l2` is the squared distance. `cosine` has no epsilon, and a zero vector scores 0. The vectors
    are copied, in float32, and the index never changes.
    """

    def __init__(self, vectors: Array, *, metric: Metric = "l2") -> None:
        call = Call("match.Index", "vectors", vectors)
        call.choice("metric", metric, ("l2", "dot", "cosine"))
        self._index = _core.make_index(call.first, {"metric": metric}, call)
        self._shape, self._metric = call.first.shape, metric
        self._device = "cpu" if call.gpu < 0 else f"cuda:{call.gpu}"

    def __len__(self) -> int:
        return self._shape[0]

    def __repr__(self) -> str:
        return f"Index({len(self)} x {self.width}, metric={self.metric!r}, on {self.device})"

    @property
    def width(self) -> int:
        return self._shape[1]

    @property
    def metric(self) -> Metric:
        return self._metric

    @property
    def device(self) -> str:
        return self._device

    def search(
        self, queries: Array, k: int = 1, *, allowed: Array | None = None
    ) -> tuple[Array, Array]:
        """Returns float32 scores and int64 ids, both [..., k] and best first, for queries [..., C].

        Each is within 5e-6 of the true best for its place, and ties go to the lower id. `allowed`,
        boolean [M], says which vectors may be returned. A score that is not finite never wins.
        Places that are left over get the id -1, and the worst score: inf for `l2`, or else -inf.
        """
        return search_in(self._index, queries, k, allowed)

    def to(self, device: str) -> "Index":
        """The same index on "cpu", "cuda" or "cuda:N"."""
        return Index(to_device(self._vectors(), device), metric=self.metric)

    def __getstate__(self) -> dict[str, Any]:
        kept = {"vectors": self._vectors(), "metric": self.metric, "device": self.device}
        return {"format": _PICKLE_FORMAT, **kept}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["format"] != _PICKLE_FORMAT:
            raise ValueError(
                f"match.Index: this pickle has format {state['format']}, and this release of "
                f"hotloop reads format {_PICKLE_FORMAT}; upgrade hotloop"
            )
        # What was saved on a GPU must open on a machine that does not have it.
        gpu = Call("match.Index").gpu_index(state["device"])
        device = state["device"] if 0 <= gpu < len(_core.info()["gpus"]) else "cpu"
        Index.__init__(self, to_device(state["vectors"], device), metric=state["metric"])

    def _vectors(self) -> Array:
        call = Call("match.Index", "vectors", to_device([0.0], self.device))
        vectors, view = call.empty(self._shape, "float32")
        self._index.copy_vectors(view, call)
        return to_host(vectors)
