"""The k best patches, against the table of all scores."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hotloop import match


def smooth_map(random, channels, height, width):
    """Neighbouring pixels are alike, so that a plain runner-up is the next pixel."""
    return random.normal(size=(channels, height, width)).cumsum(1).cumsum(2).astype("f4") / 9


@pytest.mark.parametrize("radius", [0, 2])
@pytest.mark.parametrize("border", ["zero", "same_side"])
@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize(("channels", "patch"), [(3, 5), (5, 1), (40, 3), (70, 1)])
@pytest.mark.parametrize("k", [2, 4, 9])
def test_each_place_is_the_best_that_is_left(
    call, random, k, channels, patch, metric, border, radius
):
    query, key = smooth_map(random, channels, 9, 21), smooth_map(random, channels, 14, 19)
    options = {"patch": patch, "metric": metric, "border": border}
    options["key_mask"] = random.random((14, 19)) < 0.9
    field, score = call(match.nearest, query, key, k=k, exclude_radius=radius, **options)
    assert (field.shape, score.shape) == ((k, 9, 21, 2), (k, 9, 21))
    table = match.scores(query, key, fill=np.nan, **options).reshape(9, 21, 14, 19)
    losses = np.nan_to_num(table if metric == "l2" else -table, nan=np.inf)
    rows, columns = np.indices((14, 19))
    for place, found in zip(field, score, strict=True):
        x, y = place[..., 0], place[..., 1]
        least, own = losses.min((2, 3)), losses[(*np.indices((9, 21)), y, x)]
        is_left = least < np.inf
        assert_array_equal(x >= 0, is_left)
        assert_allclose(own[is_left], least[is_left], rtol=1e-5, atol=1e-5)
        assert_allclose(abs(found[is_left]), abs(least[is_left]), rtol=1e-5, atol=1e-5)
        gaps = np.maximum(abs(columns - x[..., None, None]), abs(rows - y[..., None, None]))
        losses[gaps <= radius] = np.inf


@pytest.mark.parametrize(
    ("queries", "keys", "scale"),
    [((40, 50), (300, 250), 1), ((2, 150), (1000, 1000), 1e17), ((3, 3), (0, 4), 1)],
)
def test_many_places_start_with_the_few_that_searches_give(call, random, queries, keys, scale):
    """The tables of the first two take several windows, down and across."""
    query, key = (
        scale * random.normal(size=(2, 1, *each)).astype("f4") for each in (queries, keys)
    )
    few, many = (call(match.nearest, query, key, k=k, metric="dot") for k in (2, 6))
    assert_array_equal(many[0][:, :2], few[0])
    assert_allclose(many[1][:, :2], few[1], rtol=1e-5)


@pytest.mark.parametrize("channels", [2, 32])
@pytest.mark.parametrize("value", [0, 1])
def test_ties_come_in_row_major_order_until_none_is_left(call, channels, value):
    query, key = np.full((channels, 2, 2), value, "f4"), np.ones((channels, 3, 4), "f4")
    field, score = call(match.nearest, query, key, patch=1, k=5, exclude_radius=1)
    assert field[:, 1, 0].tolist() == [[0, 0], [2, 0], [0, 2], [2, 2], [-1, -1]]
    assert np.isnan(score[4]).all()


@pytest.mark.parametrize("k", [None, 3])
def test_a_mutual_match_is_one_that_the_search_the_other_way_returns(call, random, k):
    query, key = random.normal(size=(2, 20, 8, 9)).astype("f4")
    masks = random.random((2, 8, 9)) < 0.8
    options = {"k": k, "query_mask": masks[0], "key_mask": masks[1]}
    plain, _ = call(match.nearest, query, key, **options)
    back, _ = call(match.nearest, key, query, query_mask=masks[1], key_mask=masks[0])
    is_returned = (back[plain[..., 1], plain[..., 0]] == np.dstack(np.indices((8, 9))[::-1])).all(
        -1
    )
    is_returned &= plain[..., 0] >= 0
    field, score = call(match.nearest, query, key, mutual=True, **options)
    assert 0 < is_returned.mean() < 0.8
    assert_array_equal(field, np.where(is_returned[..., None], plain, -1))
    assert_array_equal(np.isnan(score), ~is_returned)


@pytest.mark.parametrize(
    ("options", "words"),
    [({"k": 0}, "k must be from 1 to 256"), ({"k": 2, "exclude_radius": -1}, "exclude_radius")],
)
def test_bad_options_are_named(options, words):
    with pytest.raises(ValueError, match=words):
        match.nearest(*np.ones((2, 1, 3, 3), "f4"), **options)


def test_a_no_data_value_leaves_the_other_scores_alone(call, random):
    query, key = random.normal(size=(2, 4, 5, 6)).astype("f4")
    clean = call(match.scores, query, key, patch=1)
    query[0, 0, 0] = key[0, 0, 0] = -3e38
    assert_allclose(call(match.scores, query, key, patch=1)[1:, 1:], clean[1:, 1:], atol=1e-6)
