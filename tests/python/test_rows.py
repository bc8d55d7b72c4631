import ml_dtypes
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import hotloop
from hotloop import rows, to_host


def test_gather_returns_the_callers_kind(kind, random):
    table, ids = random.normal(size=(9, 5)).astype("f4"), random.integers(9, size=(3, 4))
    out = rows.gather(kind(table), kind(ids))
    assert kind.owns(out)
    np.testing.assert_array_equal(to_host(out), table[ids], strict=True)


def test_gather_zeroes_or_keeps_padding(kind):
    table, ids, out = kind([[1.0, 2.0]]), kind([-1, 0]), kind(np.full((2, 2), 7.0))
    assert rows.gather(table, ids, out=out, padding="keep") is out
    assert to_host(out).tolist() == [[7, 7], [1, 2]]
    assert to_host(rows.gather(table, ids)).tolist() == [[0, 0], [1, 2]]


@settings(
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    dtype=st.sampled_from(["?", "i1", "u2", "f2", ml_dtypes.bfloat16, "f4", "i8", "c16"]),
    dim=st.integers(0, 40),
    ids=arrays.arrays(
        "i4", arrays.array_shapes(min_dims=0, min_side=0), elements=st.integers(0, 6)
    ),
)
def test_gather_equals_numpy_indexing(device, dtype, dim, ids):
    table = (np.arange(7 * dim).reshape(7, dim) % 101).astype(dtype)
    out = rows.gather(hotloop.to_device(table, device), hotloop.to_device(ids, device))
    np.testing.assert_array_equal(to_host(out), table[ids], strict=True)


def test_scatter_add_sums_repeats(kind, random):
    table, source = random.normal(size=(5, 3)), random.normal(size=(200, 3))
    ids = random.integers(-1, 5, size=200)
    target = kind(table, "f4")
    rows.scatter_add(target, kind(ids), kind(source, "f4"), alpha=-2)
    np.add.at(table, ids[ids >= 0], -2 * source[ids >= 0])
    np.testing.assert_allclose(to_host(target), table, atol=1e-5)


def test_an_id_past_the_table_is_raised_once(kind):
    table, out = kind(np.ones((4, 2), "f4")), kind(np.zeros((3, 2), "f4"))

    def gather_and_wait():
        rows.gather(table, kind([0, 4, 1]), out=out)
        hotloop.synchronize()

    with pytest.raises(IndexError, match=r"rows.gather: ids\[1\] is 4, out of range for 4 rows"):
        gather_and_wait()
    hotloop.synchronize()
    expected = [[1, 1], [np.nan, np.nan], [1, 1]] if kind.on_gpu else np.zeros((3, 2))
    np.testing.assert_array_equal(to_host(out), expected)


@pytest.mark.usefixtures("gpu")
def test_a_later_call_only_warns():
    table = hotloop.to_device(np.ones((4, 2), "f4"))
    to_host(rows.gather(table, hotloop.to_device([9])))
    with pytest.warns(RuntimeWarning, match="an earlier rows.gather") as caught:
        out = rows.gather(table, hotloop.to_device([1]))
    assert caught[0].filename == __file__
    assert to_host(out).tolist() == [[1, 1]]
    with pytest.raises(IndexError):
        hotloop.synchronize()
