import numpy as np
import pytest

from hotloop import match, to_host


@pytest.mark.parametrize("patch", [3, 5])
@pytest.mark.parametrize(("metric", "perfect"), [("cosine", 1), ("l2", 0)])
def test_a_planted_shift_is_found(kind, random, patch, metric, perfect):
    key = random.normal(size=(6, 30, 150)).astype("f4")
    result = match.nearest(kind(key[:, 7:20, 11:140]), kind(key), patch=patch, metric=metric)
    assert kind.owns(result.field)
    y, x = np.mgrid[7:20, 11:140]
    inner = np.s_[2:-2, 2:-2]
    np.testing.assert_array_equal(to_host(result.field)[inner], np.dstack([x, y])[inner])
    np.testing.assert_allclose(to_host(result.score)[inner], perfect, atol=1e-6)


def test_channels_last_pictures_need_no_copy(random):
    query, key = random.random((2, 9, 8, 3), "f4").transpose(0, 3, 1, 2)
    strided = match.nearest(query, key, metric="mean_dot")
    dense = match.nearest(query.copy(), key.copy(), metric="dot")
    np.testing.assert_array_equal(strided.field, dense.field)
    np.testing.assert_allclose(strided.score, dense.score / 9, rtol=1e-6)
