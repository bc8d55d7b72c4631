"""scores against float64, and the three searches against that table."""

import itertools

import ml_dtypes
import numpy as np
import pytest

import hotloop
from hotloop import match


def exact_scores(query, key, patch, metric, border, step, query_mask, key_mask):
    """[H W, H' W'], with NaN for a closed pair."""
    r, offsets = patch // 2, range(0, patch, step)

    def taps(values):
        windows = np.lib.stride_tricks.sliding_window_view(
            np.pad(values, ((0, 0), (r, r), (r, r))), (patch, patch), (1, 2)
        )
        picked = np.stack([windows[..., y, x] for y, x in itertools.product(offsets, offsets)])
        return picked.reshape(len(picked), len(values), -1).astype("f8")

    a, b = taps(query)[..., None], taps(key)[:, :, None]
    counted = taps(np.ones_like(query[:1]))[..., None] * taps(np.ones_like(key[:1]))[:, :, None]
    counted = np.ones_like(counted) if border == "zero" else counted
    dot, aa, bb, l2 = ((counted * each).sum((0, 1)) for each in (a * b, a * a, b * b, (a - b) ** 2))
    with np.errstate(invalid="ignore"):
        table = {
            "dot": dot,
            "mean_dot": dot / counted.sum((0, 1)),
            "cosine": dot / (np.sqrt(aa * bb) + 1e-9),
            "l2": l2,
        }[metric]
    is_open = np.outer(query_mask, key_mask)
    for axis in (0, 1) if border == "same_side" else ():
        mine, theirs = (np.indices(each.shape[1:])[axis].ravel() for each in (query, key))
        is_open &= ~np.outer(mine >= r, theirs < r)
        is_open &= ~np.outer(mine < query.shape[1 + axis] - r, theirs >= key.shape[1 + axis] - r)
    return np.where(is_open, table, np.nan)


@pytest.fixture(
    params=list(
        itertools.product(
            ["cosine", "dot", "mean_dot", "l2"], ["zero", "overlap", "same_side"], [3, 45]
        )
    ),
    ids=str,
)
def case(request):
    metric, border, channels = request.param
    random = np.random.default_rng(request.param_index)
    dtype = ["f4", "f2", ml_dtypes.bfloat16][random.integers(3)]
    query, key = (
        random.normal(size=(channels, *random.integers(4, 11, 2))).astype(dtype) for _ in range(2)
    )
    patch, step = [(1, 1), (3, 1), (5, 1), (5, 2), (7, 4)][request.param_index % 5]
    options = {"patch": patch, "metric": metric, "border": border, "step": step}
    for name, values in (("query_mask", query), ("key_mask", key)):
        options[name] = random.random(values.shape[1:]) < 0.85
    field = random.integers(key.shape[:0:-1], size=(*query.shape[1:], 2), dtype="i4")
    field[1, :2] = -1
    return query, key, field, options, exact_scores(query, key, **options)


def merits(table, metric):
    return np.nan_to_num(-table if metric == "l2" else table, nan=-np.inf)


def looked_up(table, field, width, otherwise):
    x, y = field.reshape(-1, 2).T
    return np.where(x >= 0, table[np.arange(len(table)), np.maximum(y * width + x, 0)], otherwise)


def test_scores(call, case):
    query, key, _, options, table = case
    got = call(match.scores, query, key, fill=np.nan, **options)
    np.testing.assert_allclose(got, table, 0, 1e-6 * np.nanmax(abs(table)))


@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize(
    ("channels", "patch", "step", "key_size"),
    [(1, 5, 1, (1, 150)), (2, 9, 4, (31, 5)), (23, 1, 1, (9, 17)), (131, 1, 1, (141, 1))],
)
def test_scores_of_patches_with_few_terms_or_taps(
    call, random, channels, patch, step, key_size, metric
):
    query, key = (
        random.normal(size=(channels, *each)).astype("f4") for each in ((11, 13), key_size)
    )
    masks = [random.random(each.shape[1:]) < 0.9 for each in (query, key)]
    options = {"patch": patch, "step": step, "query_mask": masks[0], "key_mask": masks[1]}
    got = call(match.scores, query, key, metric=metric, fill=np.nan, **options)
    table = exact_scores(query, key, patch, metric, "zero", step, *masks)
    np.testing.assert_allclose(got, table, 5e-6, 1e-6)


def test_a_large_table_of_single_values_is_their_products(call, random):
    query, key = (random.normal(size=(1, *each)).astype("f4") for each in ((30, 41), (211, 199)))
    got = call(match.scores, query, key, patch=1, metric="dot")
    assert np.allclose(got, np.outer(query, key), rtol=3e-7, atol=0)


@pytest.mark.parametrize(("metric", "border"), [("cosine", "overlap"), ("l2", "zero")])
@pytest.mark.parametrize(("channels", "patch"), [(1, 7), (2, 9), (3, 3), (5, 1), (17, 3), (17, 5)])
@pytest.mark.parametrize("shape", [(3, 71), (37, 5)])
def test_maps_of_several_tiles_with_ragged_ends(
    call, random, shape, channels, patch, metric, border
):
    query, key = (random.normal(size=(channels, *each)).astype("f4") for each in (shape, (9, 17)))
    everywhere = [np.ones(each.shape[1:], bool) for each in (query, key)]
    table = exact_scores(query, key, patch, metric, border, 1, *everywhere)
    options = {"patch": patch, "metric": metric, "border": border}
    np.testing.assert_allclose(call(match.scores, query, key, **options), table, 5e-6, 1e-6)
    found, ranked = call(match.nearest, query, key, **options)[0], merits(table, metric)
    np.testing.assert_allclose(looked_up(ranked, found, 17, -np.inf), ranked.max(1), 5e-6, 1e-6)


@pytest.mark.parametrize(("metric", "border"), [("cosine", "overlap"), ("l2", "zero")])
@pytest.mark.parametrize(("channels", "patch"), [(4100, 1), (467, 3)])
def test_small_maps_of_very_many_channels(call, random, channels, patch, metric, border):
    """The key's pixels are so alike that float16 leaves several for each query to rescore."""
    query = random.normal(size=(channels, 3, 5)).astype("f4")
    key = (query[:, :1, :1] + 0.003 * random.normal(size=(channels, 7, 9))).astype("f4")
    everywhere = [np.ones(each.shape[1:], bool) for each in (query, key)]
    table = exact_scores(query, key, patch, metric, border, 1, *everywhere)
    found, score = call(match.nearest, query, key, patch=patch, metric=metric, border=border)
    ranked = merits(table, metric)
    np.testing.assert_allclose(looked_up(ranked, found, 9, -np.inf), ranked.max(1), 5e-6, 1e-6)
    np.testing.assert_allclose(score.ravel(), looked_up(table, found, 9, np.nan), 5e-6, 1e-6)


@pytest.mark.parametrize("channels", [2, 37])
@pytest.mark.parametrize("axes", [(1, 2, 0), (2, 1, 0), (0, 2, 1)])
def test_the_layout_of_the_maps_changes_no_bit(random, channels, axes):
    """The last value is so large that the products overflow unless it sets the maps' scale."""
    maps = random.normal(size=(2, channels, 5, 19)).astype("f4")
    maps[:, -1, -1, -1] = 1e9
    moved = [each.transpose(axes).copy().transpose(np.argsort(axes)) for each in maps]
    got, expected = match.nearest(*moved), match.nearest(*maps)
    np.testing.assert_array_equal(got.field, expected.field)
    np.testing.assert_array_equal(got.score, expected.score)


def test_nearest_finds_the_best_of_all(call, case):
    query, key, _, options, table = case
    found, score = call(match.nearest, query, key, **options)
    ranked = merits(table, options["metric"])
    np.testing.assert_allclose(
        looked_up(ranked, found, key.shape[2], -np.inf), ranked.max(1), 1e-6, 5e-6
    )
    np.testing.assert_allclose(
        score.ravel(), looked_up(table, found, key.shape[2], np.nan), 1e-5, 3e-5
    )


@pytest.mark.parametrize("metric", ["cosine", "l2"])
@pytest.mark.parametrize("channels", [3, 27])
def test_nearest_is_exact_on_a_photograph(call, metric, channels):
    """Its smooth parts are full of near ties. Deep maps are its own 3 by 3 patches."""
    from skimage import data

    picture = data.astronaut().transpose(2, 0, 1) / np.float32(255)
    shifted = [np.roll(picture, offset, (1, 2)) for offset in np.ndindex(3, 3)]
    picture = np.concatenate(shifted)[:channels]
    query, key = picture[:, 20:32, 290:306], picture[:, 40:64, 284:316]
    everywhere = [np.ones(each.shape[1:], bool) for each in (query, key)]
    ranked = merits(exact_scores(query, key, 3, metric, "zero", 1, *everywhere), metric)
    found, _ = call(match.nearest, query, key, metric=metric)
    best = ranked.max(1)
    assert (looked_up(ranked, found, key.shape[2], -np.inf) >= best - 5e-6 * abs(best)).all()


def test_a_seed_may_have_64_bits(call, random):
    query, key = random.normal(size=(2, 3, 9, 9)).astype("f4")
    fields = [
        call(match.search_random, query, key, iterations=0, seed=s)[0] for s in (2**64 - 1, -1, 1)
    ]
    assert np.array_equal(*fields[:2])
    assert not np.array_equal(*fields[1:])


@pytest.mark.parametrize("radius", [0, (3, 1), 99])
def test_search_window_finds_the_best_in_reach(call, case, radius):
    query, key, field, options, table = case
    found, score = call(match.search_window, query, key, field, radius=radius, **options)
    keys = np.indices(key.shape[1:])[::-1].reshape(2, -1).T
    starts = field.reshape(-1, 1, 2)
    near = (abs(keys - starts) <= radius).all(2) & (starts[..., 0] >= 0)
    ranked = np.where(near, merits(table, options["metric"]), -np.inf)
    np.testing.assert_allclose(
        looked_up(ranked, found, key.shape[2], -np.inf), ranked.max(1), 1e-6, 1e-5
    )
    np.testing.assert_allclose(
        score.ravel(), looked_up(table, found, key.shape[2], np.nan), 1e-5, 3e-5
    )


def test_search_random_never_gets_worse(call, case):
    query, key, field, options, table = case
    ranked = merits(table, options["metric"])
    before = first = looked_up(ranked, field, key.shape[2], -np.inf)
    for iterations in (0, 1, 4):
        found, score = call(
            match.search_random, query, key, field, iterations=iterations, **options
        )
        after = looked_up(ranked, found, key.shape[2], -np.inf)
        assert (after >= before - 1e-5).all()
        assert (found[1, :2] == -1).all()
        np.testing.assert_allclose(
            score.ravel(), looked_up(table, found, key.shape[2], np.nan), 1e-5, 3e-5
        )
        before = after
    assert (after > first).any()


def test_search_random_finds_a_planted_shift_and_follows_its_seed(call, random):
    key = random.normal(size=(4, 60, 70)).astype("f4")
    y, x = np.mgrid[7:50, 11:60]
    found = call(
        match.search_random, key[:, 7:50, 11:60], key, metric="l2", border="overlap", patch=5
    )[0]
    assert (found == np.dstack([x, y])).all(2).mean() > 0.99
    first, again, other = (
        call(match.search_random, key, key[::-1], iterations=1, seed=seed)[0] for seed in (5, 5, 6)
    )
    assert (first == again).all()
    assert (first != other).mean() > 0.5


def test_search_random_ends_with_no_neighbour_holding_a_better_match(call, random):
    query, key = random.normal(size=(2, 3, 12, 12)).astype("f4")
    everywhere = np.ones((12, 12), bool)
    table = exact_scores(query, key, 3, "dot", "zero", 1, everywhere, everywhere)
    field, score = call(match.search_random, query, key, radius=0, iterations=50, metric="dot")
    for (y, x), jump, way in itertools.product(
        np.ndindex(12, 12), (8, 4, 2, 1), [(1, 0), (-1, 0), (0, 1), (0, -1)]
    ):
        dx, dy = np.multiply(way, jump)
        if 0 <= x + dx < 12 and 0 <= y + dy < 12:
            u, v = field[y + dy, x + dx] - (dx, dy)
            if 0 <= u < 12 and 0 <= v < 12:
                assert table[12 * y + x, 12 * v + u] <= score[y, x] + 1e-5


def test_a_tie_keeps_the_match_or_takes_the_first(call):
    query, key = np.ones((1, 1, 2), "f4"), np.array([[[0, 1, 1], [1, 0, 1]]], "f4")
    field = np.array([[[2, 1], [1, 1]]], "i4")
    found = call(match.search_window, query, key, field, radius=2, patch=1, metric="l2")[0]
    assert found.tolist() == [[[2, 1], [1, 0]]]


@pytest.mark.parametrize("scale", [1e-30, 1e30])
@pytest.mark.parametrize("metric", ["dot", "l2", "cosine"])
def test_the_scale_of_the_maps_does_not_matter(call, random, metric, scale):
    query, key = random.normal(size=(2, 40, 5, 5)).astype("f4")
    field, options = np.zeros((5, 5, 2), "i4"), {"radius": 4, "metric": metric}
    got = call(match.search_window, query * scale, key * scale, field, **options)[0]
    if metric == "cosine" and scale < 1:  # The 1e-9 is then all of the divisor.
        options["metric"] = "dot"
    np.testing.assert_array_equal(got, call(match.search_window, query, key, field, **options)[0])


def test_an_empty_key_and_a_bad_field(call):
    query = np.ones((2, 1, 2), "f4")
    assert (call(match.search_random, query, query[:, :0])[0] == -1).all()

    def attempt():
        call(match.search_window, query, query, np.array([[[0, 0], [0, 1]]], "i4"), radius=1)
        hotloop.synchronize()

    with pytest.raises(IndexError, match=r"entry 1 of field is \(0, 1\)"):
        attempt()


@pytest.mark.parametrize("border", ["zero", "same_side"])
@pytest.mark.parametrize("start", ["random", "closed keys"])
def test_a_random_search_matches_every_query_that_has_an_open_key(call, random, border, start):
    query, key = random.random((3, 20, 20), "f4"), random.random((3, 128, 130), "f4")
    key_mask = np.zeros((128, 130), bool)
    key_mask[0, :6] = key_mask[127, 129] = True  # With same_side, most queries have none.
    options = {"key_mask": key_mask, "border": border}
    field = None if start == "random" else np.full((20, 20, 2), 60, "i4")
    found = call(match.search_random, query, key, field, iterations=field is not None, **options)[0]
    matched = call(match.nearest, query, key, **options)[0][..., 0] >= 0
    np.testing.assert_array_equal(found[..., 0] >= 0, matched)
    x, y = found[matched].T
    assert key_mask[y, x].all()
    assert len(set(x)) > 4
