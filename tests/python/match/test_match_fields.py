"""Each use of a field against the manual's formula, in float64, on random shapes."""

import itertools
from fractions import Fraction
from math import floor

import ml_dtypes
import numpy as np
import pytest

import hotloop
from hotloop import match

TYPES = ["f4", "f2", ml_dtypes.bfloat16]


@pytest.fixture(params=range(9))
def case(request):
    """A source, a field into it that is partly coherent and partly unmatched, and a mask."""
    random = np.random.default_rng(request.param)
    channels = [1, 3, 5, 9, 16, 33, 70, 2, 8][request.param]
    size, key_size = random.integers(1, 19, size=(2, 2))
    source = random.normal(size=(channels, *key_size)).astype(TYPES[request.param % 3])
    field = random.integers(key_size, size=(*size, 2))
    coherent = random.random(size) < 0.5
    field[coherent] = (np.argwhere(coherent) + 1) % key_size
    field[random.random(size) < 0.15] = -1
    return source, field[..., ::-1].astype("i4"), random.random(size) < 0.7


def inside(x, y, size, margin=0):
    return margin <= y < size[0] - margin and margin <= x < size[1] - margin


def proposals(field, x, y, radius, key_size):
    for dx, dy in itertools.product(range(-radius, radius + 1), repeat=2):
        if inside(x + dx, y + dy, field.shape) and field[y + dy, x + dx, 0] >= 0:
            proposal = tuple(field[y + dy, x + dx] - (dx, dy))
            if inside(*proposal, key_size):
                yield proposal


def assert_rounded(got, exact, dtype):
    assert got.dtype == dtype
    np.testing.assert_allclose(got.astype("f8"), exact, float(ml_dtypes.finfo(dtype).eps) / 2, 1e-6)


@pytest.mark.parametrize("radius", [0, 2])
def test_neighbours_and_warp(call, case, radius):
    source, field, _ = case
    offsets = list(itertools.product(range(-radius, radius + 1), repeat=2))
    expected = np.zeros((len(source), len(field), len(offsets), field.shape[1]), source.dtype)
    for (y, x), (k, (dy, dx)) in itertools.product(
        np.argwhere(field[..., 0] >= 0), enumerate(offsets)
    ):
        u, v = field[y, x] + (dx, dy)
        if inside(u, v, source.shape[1:]):
            expected[:, y, k, x] = source[:, v, u]
    np.testing.assert_array_equal(
        call(match.neighbours, source, field, radius=radius), expected, strict=True
    )
    np.testing.assert_array_equal(
        call(match.warp, source, field), expected[:, :, len(offsets) // 2], strict=True
    )


@pytest.mark.parametrize("patch", [1, 3, 7])
def test_vote(call, case, patch):
    source, field, _ = case
    expected = np.zeros((len(source), *field.shape[:2]))
    for y, x in np.ndindex(field.shape[:2]):
        if votes := [
            source[:, v, u] for u, v in proposals(field, x, y, patch // 2, source.shape[1:])
        ]:
            expected[:, y, x] = np.array(votes, "f8").mean(0)
    assert_rounded(call(match.vote, source, field, patch=patch), expected, source.dtype)


@pytest.mark.parametrize("radius", [0, 2])
def test_coverage(call, case, radius):
    source, field, mask = case
    expected = np.zeros(source.shape[1:], bool)
    for x, y in field[mask & (field[..., 0] >= 0)]:
        expected[max(y - radius, 0) : y + radius + 1, max(x - radius, 0) : x + radius + 1] = True
    for given in (mask, np.where(mask, 0.1, 0.0999)):
        got = call(match.coverage, field, expected.shape, radius=radius, mask=given)
        np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize(("size", "new_key_size"), [((31, 20), None), ((5, 7), (3, 2**28 + 1))])
def test_upsample(call, case, size, new_key_size):
    source, field, _ = case
    expected = np.full((*size, 2), -1)
    for p in np.ndindex(size):
        u = [Fraction((2 * p[axis] + 1) * field.shape[axis], 2 * size[axis]) for axis in (0, 1)]
        entry = field[floor(u[0]), floor(u[1])][::-1].tolist()
        for axis in (0, 1) if entry[0] >= 0 else ():
            ratio = Fraction((new_key_size or size)[axis], source.shape[1 + axis])
            expected[p][1 - axis] = floor((entry[axis] + u[axis] % 1) * ratio)
    got = call(match.upsample, field, size, key_size=source.shape[1:], new_key_size=new_key_size)
    np.testing.assert_array_equal(got, expected)


def test_upsample_keeps_the_identity(call):
    small, large = (np.dstack(np.mgrid[:n, : n + n][::-1]).astype("i4") for n in (3, 6))
    np.testing.assert_array_equal(call(match.upsample, small, (6, 12)), large)


@pytest.mark.parametrize(("patch", "iterations"), [(3, 0), (3, 1), (3, 2), (5, 3)])
def test_smooth(call, case, patch, iterations):
    guide, field, mask = case
    expected, vectors = field, guide.astype("f8").T
    for _ in range(iterations):
        before, expected = expected, expected.copy()
        for y, x in np.argwhere(mask & (field[..., 0] >= 0)):
            offers = list(proposals(before, x, y, patch // 2, guide.shape[1:]))
            others = np.array([vectors[each] for each in offers])
            expected[y, x] = min(
                (each for each in offers if inside(*each, guide.shape[1:], patch // 2)),
                key=lambda each: sum(np.linalg.norm(others - vectors[each], axis=1).tolist()),
                default=before[y, x],
            )
    got = call(match.smooth, field, guide, patch=patch, mask=mask, iterations=iterations)
    np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("channels", [1, 2, 4, 5, 11])
def test_warp_and_blend_over_many_pixels(call, random, channels):
    a, b = random.normal(size=(2, 2, channels, 53, 97)).astype("f4")
    field, mask = random.integers((97, 53), size=(61, 73, 2)), random.random((53, 97)) < 0.5
    np.testing.assert_array_equal(call(match.warp, a, field), a[..., field[..., 1], field[..., 0]])
    np.testing.assert_array_equal(call(match.blend, a, b, mask, 1), np.where(mask, a, b))


def test_blend(call, case, random):
    a, b = case[0].copy(), case[0][::-1, ::-1].copy()
    mask = random.choice([0, 0.049, 0.05, 1], a.shape[1:])
    a[:, mask < 0.05] = np.nan
    expected = np.where(mask >= 0.05, 0.25 * a.astype("f8") + 0.75 * b.astype("f8"), b.astype("f8"))
    assert_rounded(call(match.blend, a, b, mask, 0.25), expected, a.dtype)


@pytest.mark.parametrize("entry", [(3, 0), (0, 2), (-1, 0), (2**31 - 1, -(2**31))])
def test_an_entry_outside_the_key_is_an_error(call, entry):
    source, field = np.ones((1, 2, 3), "f4"), np.zeros((2, 3, 2), "i4")
    field[1, 1:] = entry

    def attempt(function, *arguments, **options):
        call(function, *arguments, **options)
        hotloop.synchronize()

    for function, arguments, options in (
        (match.warp, (source, field), {}),
        (match.vote, (source, field), {"patch": 3}),
        (match.neighbours, (source, field), {"radius": 1}),
        (match.coverage, (field, (2, 3)), {"radius": 1}),
        (match.upsample, (field, (4, 4)), {}),
        (match.smooth, (field, source), {"patch": 1, "iterations": 2}),
    ):
        words = rf"match.{function.__name__}: entry 4 of field is \({entry[0]}, {entry[1]}\)"
        with pytest.raises(IndexError, match=words):
            attempt(function, *arguments, **options)


@pytest.mark.parametrize(
    ("shape", "size"), [((0, 2, 2), (2, 2)), ((2, 0, 3), (2, 2)), ((2, 2, 2), (3, 0))]
)
def test_empty_maps_and_fields(call, shape, size):
    source, field = np.ones(shape, "f4"), np.full((*size, 2), -1, "i4")
    for got in (call(match.warp, source, field), call(match.vote, source, field, patch=3)):
        np.testing.assert_array_equal(got, np.zeros((shape[0], *size), "f4"), strict=True)
    np.testing.assert_array_equal(call(match.smooth, field, source, patch=3), field)
    assert not call(match.coverage, field, shape[1:], radius=1).any()


def test_bad_options_are_named():
    source, field = np.ones((1, 2, 3), "f4"), np.zeros((2, 3, 2), "i4")
    for attempt, error, words in (
        (lambda: match.vote(source, field, patch=2), ValueError, "patch must be odd"),
        (lambda: match.neighbours(source, field, radius=-1), ValueError, "radius must be from 0"),
        (lambda: match.upsample(field, 4), TypeError, r"size must be \(height, width\)"),
        (lambda: match.upsample(field, (2**20, 2**20)), ValueError, r"2\^30 positions"),
        (lambda: match.upsample(field[:0], (2, 2)), ValueError, "must not be empty"),
        (lambda: match.smooth(field, source, patch=3, iterations=-1), ValueError, "iterations"),
        (lambda: match.warp(source, field.astype("f4")), TypeError, "field must be int32"),
    ):
        with pytest.raises(error, match=words):
            attempt()
