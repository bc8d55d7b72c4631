import ml_dtypes
import numpy as np
import pytest
from skimage import exposure

import hotloop
from hotloop import match


@pytest.fixture(params=range(6))
def case(request):
    """A map with ties, zeros of both signs and NaN, and a mask."""
    random = np.random.default_rng(request.param)
    shape = [(1, 1, 1), (3, 17, 5), (11, 70, 131), (2, 300, 310), (9, 4, 600), (1, 700, 500)][
        request.param
    ]
    x = np.maximum(random.normal(size=shape) * 3, -2).astype(
        ["f4", "f2", "f4", ml_dtypes.bfloat16, "f4", "f4"][request.param]
    )
    x[::2][random.random(x[::2].shape) < 0.4] *= 0
    x[random.random(shape) < 0.01] = np.nan
    return x, random.random(shape[1:]) < 0.7


@pytest.mark.parametrize("bins", [1, 7, 256, 5000, 9000])
@pytest.mark.parametrize("given", ["neither", "lo", "both"])
def test_histogram(call, case, bins, given):
    x, mask = case
    options = {
        "neither": {},
        "lo": {"lo": -1.5},
        "both": {"lo": -1.5, "hi": np.arange(len(x), dtype="f4")},
    }[given]
    got = call(match.histogram, x, bins, mask=mask, **options)
    assert got.dtype == np.int64
    for channel, values in enumerate(x.astype("f4")[:, mask]):
        lo = np.float32(options.get("lo", np.nanmin(values, initial=np.inf)))
        hi = options["hi"][channel] if "hi" in options else np.nanmax(values, initial=-np.inf)
        lo, hi = (lo - 1, hi + 1) if lo == hi else (lo, hi)
        k = np.arange(bins + 1)
        with np.errstate(invalid="ignore"):  # A channel may have no values, and so no ends.
            edges = ((float(lo) * (bins - k) + float(hi) * k) / bins).astype("f4")
        places = np.searchsorted(edges, values[(values >= lo) & (values <= hi)], "right") - 1
        expected = np.bincount(np.minimum(places, bins - 1), minlength=bins)
        np.testing.assert_array_equal(got[channel], expected)


@pytest.mark.parametrize("levels", [10, 22, 100, 255, 1000, 4095, 65_535, 1_000_003])
@pytest.mark.parametrize(("lo", "hi"), [(0, None), (0, 1), (-1, 1), (-3, 4.5)])
def test_a_value_on_an_edge_is_in_the_bin_that_starts_there(call, levels, lo, hi):
    hi = levels if hi is None else hi
    k = np.arange(levels)
    ramp = ((lo * (levels - k) + hi * k) / levels).astype("f4")
    below = np.nextafter(ramp[1:], np.float32(-np.inf))
    assert (call(match.histogram, ramp[None, None], levels, lo=lo, hi=hi) == 1).all()
    assert (call(match.histogram, below[None, None], levels, lo=lo, hi=hi)[0, :-1] == 1).all()


@pytest.mark.parametrize(("lo", "hi"), [(0, 255), (0, 256), (-100, 150), (1000, 1255)])
def test_pictures_get_numpys_counts(call, random, lo, hi):
    x = random.integers(lo, hi + 1, (1, 200, 200)).astype("f4")
    for bins in (3, 10, 17, 50, 51, 85, 100, 255, 256):
        expected = np.histogram(x, bins, (lo, hi))[0]
        np.testing.assert_array_equal(call(match.histogram, x, bins, lo=lo, hi=hi)[0], expected)


def test_histogram_of_extreme_values(call):
    x = np.array([[[-3e38, 3e38, 1]], [[1e9] * 3], [[-np.inf, 5, np.inf]], [[np.nan] * 3]], "f4")
    assert call(match.histogram, x, 3).tolist() == [[1, 1, 1], [0, 3, 0], [0, 1, 0], [0, 0, 0]]


@pytest.mark.parametrize("bins", [3000, 10_000, 40_000])
def test_many_bins_of_many_values(call, random, bins):
    """A GPU then gives each block fewer channels, so that their counts fit on the chip."""
    x = random.integers(bins, size=(11, 1100, 1000), dtype="u2")
    expected = [np.bincount(channel.ravel(), minlength=bins) for channel in x]
    np.testing.assert_array_equal(call(match.histogram, x, bins, lo=0, hi=bins), expected)


def test_a_bin_counts_past_float32s_integers(call):
    assert call(match.histogram, np.zeros((1, 4099, 4097), "f2"), 3).tolist() == [
        [0, 4099 * 4097, 0]
    ]


@pytest.mark.parametrize(("bins", "most"), [(1, 9), (300, 4), (6, 2**38)])
def test_remap(call, case, random, bins, most):
    x, mask = case
    counts = random.integers(most, size=(len(x), bins))
    counts[2:3] = 0
    lo = np.arange(len(x), dtype="f4") - 9
    expected = x.astype("f8")
    for channel, values in enumerate(expected):
        counted = mask & ~np.isnan(values)
        n, total = int(counted.sum()), int(counts[channel].sum())
        if total == 0:
            continue
        places = values[counted].argsort(kind="stable").argsort() * total
        running = np.append(0, counts[channel].cumsum()) * n
        b = np.searchsorted(running, places, "right") - 1
        share = (places - running[b]) / (counts[channel, b] * n)
        values[counted] = lo[channel] + (b + share) * (4 - lo[channel].item()) / bins
    got = call(match.remap, x, counts, lo, 4.0, mask=mask)
    assert got.dtype == x.dtype
    # Each is rounded to nearest, unless that could take it out of its bin.
    ulp, width = (
        float(ml_dtypes.finfo(x.dtype).eps) * np.abs(expected),
        (4.0 - lo.astype("f8")) / bins,
    )
    place = (expected - lo[:, None, None]) / width[:, None, None]
    is_at_edge = np.abs(place - place.round()) * width[:, None, None] <= ulp
    np.testing.assert_array_equal(np.isnan(got), np.isnan(expected))
    assert not (
        np.abs(got.astype("f8") - expected) > np.where(is_at_edge, ulp, ulp / 2) + 1e-7
    ).any()


def test_nothing_changes_under_an_empty_mask(call, random):
    x, mask = random.normal(size=(2, 9, 9)).astype("f4"), np.zeros((9, 9), bool)
    assert not call(match.histogram, x, 4, mask=mask).any()
    for got in (
        call(match.remap, x, np.ones((2, 4), "i8"), 0, 1, mask=mask),
        call(match.match_histograms, x, x + 1, source_mask=mask),
        call(match.match_histograms, x, x + 1, reference_mask=mask),
        call(match.match_histograms, x, x[:, :0]),
    ):
        np.testing.assert_array_equal(got, x)
    assert call(match.match_histograms, x[:0], x[:0]).shape == (0, 9, 9)


def test_match_histograms_equals_scikit_images(call, case, random):
    x, mask = case
    reference = (random.exponential(size=(len(x), 90, 77)) * 40).round(1).astype("f4")
    reference[:, 0, :9] = np.nan
    allowed = random.random((90, 77)) < 0.8
    expected = x.astype("f8")
    for values, theirs in zip(expected, reference.astype("f8"), strict=True):
        counted = mask & ~np.isnan(values)
        values[counted] = exposure.match_histograms(
            values[counted], theirs[allowed & ~np.isnan(theirs)]
        )
    got = call(match.match_histograms, x, reference, source_mask=mask, reference_mask=allowed)
    np.testing.assert_allclose(
        got.astype("f8"), expected, float(ml_dtypes.finfo(x.dtype).eps) * 0.501, 1e-7
    )


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_integers_are_rounded_to_nearest_and_clamped(call, random, dtype):
    source = random.integers(np.iinfo(dtype).max + 1, size=(3, 50, 60), dtype=dtype)
    for reference in (source[:, :9, :7] // 3, random.normal(99, 200, (3, 8, 8)).astype("f4")):
        exact = exposure.match_histograms(
            source.astype("f8"), reference.astype("f8"), channel_axis=0
        )
        got = call(match.match_histograms, source, reference)
        assert got.dtype == dtype
        np.testing.assert_allclose(got, exact.clip(0, np.iinfo(dtype).max), atol=0.5 + 1e-9)


def test_infinities_keep_their_order(call):
    source, reference = np.array(
        [[[3, 1, 2, 0, np.inf, -np.inf]], [[-np.inf, -np.inf, 1, 1, np.inf, np.inf]]], "f4"
    )[:, None]
    assert call(match.match_histograms, source, reference).tolist() == [
        [[np.inf, -np.inf, 1, -np.inf, np.inf, -np.inf]]
    ]


def test_bad_ends_and_counts_are_errors(call):
    x, counts = np.ones((2, 2, 2), "f4"), np.array([[1, 1], [1, -4]])

    def attempt(*arguments, **options):
        call(*arguments, **options)
        hotloop.synchronize()

    with pytest.raises(ValueError, match="lo <= hi, but those of channel 1"):
        attempt(match.histogram, x, 2, lo=[0, 2], hi=1)
    # Plain numbers are refused at once, on a GPU too.
    with pytest.raises(ValueError, match="lo must be finite in float32, got -inf"):
        call(match.remap, x, abs(counts), -np.inf, 1)
    with pytest.raises(ValueError, match="lo must be at most hi, got 1 and 0"):
        call(match.histogram, x, 4, lo=1, hi=0)
    with pytest.raises(ValueError, match="but channel 1 has -4"):
        attempt(match.remap, x, counts, 0, 1)
    with pytest.raises(ValueError, match="bins must be from 1"):
        attempt(match.histogram, x, 0)


@pytest.mark.parametrize("dtype", ["float64", "float32", "float16"])
@pytest.mark.parametrize(
    ("lo", "hi", "bins"), [(-1, 1, 10), (-3, 3, 1000), (0, 1, 10), (0.1, 1.1, 77)]
)
def test_remap_meets_its_counts_at_the_bins_edges(device, dtype, lo, hi, bins):
    x = hotloop.to_device(np.arange(2 * bins, dtype=dtype)[None], device)
    moved = match.remap(x, hotloop.to_device(np.full(bins, 2), device), lo, hi)
    assert hotloop.to_host(match.histogram(moved, bins, lo=lo, hi=hi)).tolist() == [2] * bins


def test_match_histograms_spans_the_whole_range_of_doubles():
    found = match.match_histograms(np.array([[0.0, 1, 2, 3]]), np.array([[-1e308, 1e308]]))
    assert found.tolist() == [[-1e308, -1e308, 0, 1e308]]


def test_a_colour_picture_of_floats_gets_the_warning_too():
    with pytest.warns(UserWarning, match="pass channel_axis=-1"):
        match.histogram(np.zeros((32, 32, 3)), 4)


@pytest.mark.parametrize("dtype", ["u1", "f4", "f8"])
def test_many_small_channels_get_what_each_gets_alone(call, random, dtype):
    x, reference = (
        random.uniform(0, 255, (75, *size)).astype(dtype) for size in ((20, 31), (9, 40))
    )
    mask, counts = random.random((20, 31)) < 0.8, random.integers(9, size=(75, 12))
    matched = call(match.match_histograms, x, reference, source_mask=mask)
    remapped = call(match.remap, x, counts, lo=0, hi=240, mask=mask)
    for c in (slice(each, each + 1) for each in range(0, 75, 4)):
        alone = call(match.match_histograms, x[c], reference[c], source_mask=mask)
        np.testing.assert_array_equal(matched[c], alone)
        alone = call(match.remap, x[c], counts[c], lo=0, hi=240, mask=mask)
        np.testing.assert_array_equal(remapped[c], alone)
