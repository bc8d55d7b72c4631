"""Each item of a batch gets the result that it would get alone."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import hotloop
from hotloop import match

# Each call, with the kind of array that each of its arguments is.
SEARCH = {"query": "map", "key": "map", "query_mask": "mask", "key_mask": "mask"}
DEEP = SEARCH | {"query": "deep map", "key": "deep map"}
CALLS = {
    "nearest": (match.nearest, SEARCH),
    "nearest of pixels": (partial(match.nearest, patch=1, metric="l2"), SEARCH),
    "nearest of features": (partial(match.nearest, border="overlap"), DEEP),
    "nearest of flat features": (match.nearest, DEEP | {"key": "near ties"}),
    "k nearest": (partial(match.nearest, k=2, exclude_radius=1, mutual=True), DEEP),
    "scores": (match.scores, SEARCH),
    "search_window": (partial(match.search_window, radius=2), SEARCH | {"field": "field"}),
    "search_random": (partial(match.search_random, iterations=2), DEEP),
    "warp": (match.warp, {"source": "map", "field": "field"}),
    "vote": (partial(match.vote, patch=3), {"source": "deep map", "field": "field"}),
    "neighbours": (partial(match.neighbours, radius=1), {"source": "map", "field": "field"}),
    "coverage": (
        partial(match.coverage, key_size=(9, 11), radius=0),
        {"field": "field", "mask": "mask"},
    ),
    "upsample": (partial(match.upsample, size=(20, 13)), {"field": "field"}),
    "smooth": (
        partial(match.smooth, patch=3, iterations=2),
        {"field": "field", "guide": "map", "mask": "mask"},
    ),
    "blend": (partial(match.blend, alpha=0.3), {"a": "map", "b": "map", "mask": "mask"}),
    "histogram": (partial(match.histogram, bins=7), {"x": "map", "mask": "mask", "lo": "ends"}),
    "remap": (
        partial(match.remap, hi=9),
        {"x": "doubles", "counts": "counts", "lo": "ends", "mask": "mask"},
    ),
    "match_histograms": (
        match.match_histograms,
        {"source": "map", "reference": "doubles", "source_mask": "mask", "reference_mask": "mask"},
    ),
}


def batch_of(random, what, count):
    sizes = np.logspace(-3, 3, count)[:, None, None, None]  # Each item has its own scale.
    return {
        "map": (sizes * random.normal(size=(count, 3, 9, 11))).astype("f4"),
        "deep map": (sizes * random.normal(size=(count, 40, 9, 11))).astype("f4"),
        "near ties": random.normal(1, 1e-5, (count, 40, 9, 11)).astype("f4"),
        "doubles": random.normal(size=(count, 3, 9, 11)),
        "mask": random.random((count, 9, 11)) < 0.8,
        "field": random.integers((11, 9), size=(count, 9, 11, 2), dtype="i4"),
        "counts": random.integers(9, size=(count, 3, 5)),
        "ends": -random.random((count, 3), "f4"),
    }[what]


def as_list(result):
    return list(result) if isinstance(result, tuple) else [result]


@pytest.mark.parametrize("count", [2, 9])
@pytest.mark.parametrize("name", CALLS)
def test_any_of_the_arrays_may_have_the_batch(call, random, name, count):
    function, kinds = CALLS[name]
    arrays = {key: batch_of(random, what, count) for key, what in kinds.items()}
    for batched in [set(arrays), *({key} for key in arrays)]:
        # The others have a batch of 1, or no such axis.
        other = np.s_[:1] if count == 2 else 0
        given = {key: each if key in batched else each[other] for key, each in arrays.items()}
        together = as_list(call(function, **given))
        for i in (0, count - 1):
            own = {key: each[i if key in batched else 0] for key, each in arrays.items()}
            for whole, alone in zip(together, as_list(call(function, **own)), strict=True):
                assert len(whole) == count
                assert_array_equal(whole[i], alone)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("count", [0, 1])
def test_a_batch_of_none_or_one_keeps_its_axis(call, random, name, count):
    function, kinds = CALLS[name]
    arrays = {key: batch_of(random, what, 1) for key, what in kinds.items()}
    alone = as_list(call(function, **{key: each[0] for key, each in arrays.items()}))
    got = as_list(call(function, **{key: each[:count] for key, each in arrays.items()}))
    assert [each.shape for each in got] == [(count, *each.shape) for each in alone]


def test_more_items_than_a_grid_holds(call, random):
    key = random.permuted(np.tile(np.arange(4, dtype="f4"), (70_000, 1)), axis=1)
    query = np.full((1, 1, 1), 2, "f4")
    field, _ = call(match.nearest, query, key[:, None, None], patch=1, metric="l2")
    assert_array_equal(field[:, 0, 0, 0], (key == 2).argmax(1))


def test_a_bad_entry_is_numbered_through_the_batch(call):
    fields = np.zeros((5, 2, 3, 2), "i4")
    fields[3, 1, 0] = 9

    def work():
        call(match.warp, np.ones((1, 2, 2), "f4"), fields)
        hotloop.synchronize()

    with pytest.raises(IndexError, match=r"entry 21 of field is \(9, 9\)"):
        work()


def test_batches_must_agree():
    with pytest.raises(ValueError, match="key has a batch of 3, but query has one of 2"):
        match.nearest(np.ones((2, 1, 4, 4), "f4"), np.ones((3, 1, 4, 4), "f4"))
