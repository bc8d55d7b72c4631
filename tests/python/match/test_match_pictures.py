"""The layouts and types that pictures come in, against NumPy and scikit-image."""

import numpy as np
import pytest
import skimage.exposure
from numpy.testing import assert_allclose, assert_array_equal

from hotloop import match

TYPES = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f8"]


def picture(random, dtype, *shape):
    """Wide types get an offset that no float32 could see past."""
    if np.dtype(dtype).itemsize >= 4:
        signs = random.choice([1, 1, 0, 1 if dtype[0] == "u" else -1], shape)
        return (signs * (2e9 + random.normal(0, 40, shape))).astype(dtype)
    limits = np.iinfo(dtype)
    return (limits.min + (limits.max - limits.min) * random.beta(2, 3, shape)).astype(dtype)


@pytest.mark.parametrize("bins", [1, 10, 256, 3000])
@pytest.mark.parametrize("dtype", TYPES)
def test_histograms_are_numpys(call, random, dtype, bins):
    x = picture(random, dtype, 70, 90)
    assert_array_equal(call(match.histogram, x, bins), np.histogram(x, bins)[0])
    lo, hi = (2e9 - 50, 2e9 + 50.5) if x.itemsize >= 4 else (0, 100)
    expected = np.histogram(x, bins, (lo, hi))[0]
    assert_array_equal(call(match.histogram, x, bins, lo=lo, hi=hi), expected)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_an_end_of_one_element_is_a_number_whatever_its_axes(call, rank):
    x, lo = np.arange(8, dtype="f4").reshape(2, 2, 2), np.zeros((1,) * rank, "f4")
    assert call(match.histogram, x, 2, lo=lo, hi=8).tolist() == [[4, 0], [0, 4]]


def test_doubles_at_the_ends_of_their_range(call):
    x = np.array([[-1.7e308, -1e300, 1e300, 1.7e308, np.nan, np.inf]])
    assert call(match.histogram, x, 4).tolist() == [1, 1, 1, 1]
    assert call(match.histogram, np.full((2, 2), 1e300), 3).tolist() == [0, 4, 0]


@pytest.mark.parametrize("side", [7, 200])
@pytest.mark.parametrize("dtype", TYPES)
def test_matching_is_scikit_images(call, random, dtype, side):
    source, reference = picture(random, dtype, side, side, 3), picture(random, dtype, side, 150, 3)
    got = call(match.match_histograms, source, reference, channel_axis=-1)
    doubles = source.astype(float), reference.astype(float)
    expected = skimage.exposure.match_histograms(*doubles, channel_axis=-1)
    assert (got.dtype, got.flags.c_contiguous) == (source.dtype, True)
    assert_allclose(got, expected, rtol=0, atol=1e-2 if dtype == "f8" else 0.51)


@pytest.mark.parametrize("dtype", ["i1", "u2"])
def test_small_integers_match_as_their_doubles_do_under_masks(call, random, dtype):
    source, reference = picture(random, dtype, 2, 300, 250), picture(random, "u1", 2, 40, 50)
    masks = {"source_mask": source[0] > 20, "reference_mask": reference[0] > 90}
    expected = call(match.match_histograms, source.astype(float), reference, **masks)
    limits = np.iinfo(dtype)
    got = call(match.match_histograms, source, reference, **masks)
    assert_array_equal(got, expected.round().clip(limits.min, limits.max))


@pytest.mark.parametrize("bins", [16, 256])
@pytest.mark.parametrize("dtype", ["u1", "i2", "i4"])
def test_a_remapped_integer_picture_has_the_histogram_in_order(call, random, dtype, bins):
    x, wanted = picture(random, dtype, 60, 50), picture(random, "u1", 60, 50)
    counts = match.histogram(wanted, bins, lo=0, hi=255)
    got = call(match.remap, x, counts, 0, 255)
    assert_array_equal(match.histogram(got, bins, lo=0, hi=255), counts)
    assert (np.diff(got.ravel()[x.argsort(None, kind="stable")].astype(int)) >= 0).all()


def test_nan_passes_through_doubles(call):
    source = np.array([[3, np.nan, 1e-320, 0, -1e-320]])
    got = call(match.match_histograms, source, np.array([[10.0, 20, np.nan, 30, 40]]))
    assert_array_equal(got, [[40, np.nan, 30, 20, 10]])


@pytest.mark.parametrize("axis", [0, 1, 2, -1])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_the_channels_may_be_on_any_axis(call, random, axis, batch):
    x = random.normal(size=(*batch, 3, 5, 6)).astype("f4")
    moved, counts = np.moveaxis(x, -3, axis), match.histogram(x, 4)
    assert_array_equal(call(match.histogram, moved, 4, channel_axis=axis), counts)
    got = call(match.remap, moved, counts, 0, 1, channel_axis=axis)
    assert_array_equal(got, np.moveaxis(call(match.remap, x, counts, 0, 1), -3, axis))


def test_colours_last_get_a_warning_unless_the_axis_is_given():
    colours = np.zeros((8, 8, 3), "u1")
    with pytest.warns(UserWarning, match=r"taken for 8 channels; pass channel_axis=-1"):
        assert match.histogram(colours, 2).shape == (8, 2)
    with pytest.raises(ValueError, match="channel_axis must be"):
        match.histogram(colours, 2, channel_axis=3)


@pytest.mark.parametrize("dtype", ["?", "u1", "i2", "i4", "f8", "c8", "c16"])
def test_warp_copies_any_type(call, random, dtype):
    source = (random.integers(3, size=(9, 4, 5)) * (1 + 1j if dtype[0] == "c" else 1)).astype(dtype)
    field = random.integers((5, 4), size=(3, 6, 2))
    expected = source[:, field[..., 1], field[..., 0]]
    field[1, 2], expected[:, 1, 2] = -1, 0
    assert_array_equal(call(match.warp, source, field), expected, strict=True)
