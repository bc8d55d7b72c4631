"""Each family against float64 NumPy, on small arrays full of ties, zeros and uneven sizes."""

import numpy as np
import scipy.special
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from numpy.testing import assert_allclose, assert_array_equal

import hotloop
from hotloop import fit, loss, match, rows, sparse

SIZES = st.integers(1, 70)


def floats(shape, most=1024):
    return arrays("f4", shape, elements=st.floats(-most, most, width=32, allow_subnormal=False))


def integers(shape, least, most):
    return arrays("i8", shape, elements=st.integers(least, most))


def on(device, *given):
    return [hotloop.to_device(each, device) for each in given]


@given(data=st.data(), length=SIZES, width=SIZES, count=st.integers(0, 300))
def test_bags_and_scatters_are_sums(device, data, length, width, count):
    table, ids = data.draw(floats((length, width))), data.draw(integers(count, -1, length - 1))
    offsets = np.sort(data.draw(integers(st.integers(1, 20), 0, count)))
    terms = np.where(ids[:, None] < 0, 0, table[ids].astype(float))
    close = {"rtol": 0, "atol": count * 2.0**-24 * np.abs(terms).sum(0).max() + 1e-30}
    running = np.vstack([np.zeros(width), terms.cumsum(0)])
    pooled = rows.bag(*on(device, table, ids, offsets))
    assert_allclose(hotloop.to_host(pooled), np.diff(running[offsets], axis=0), **close)
    sums, wanted = hotloop.to_device(0 * table, device), np.zeros(table.shape)
    rows.scatter_add(sums, *on(device, ids, terms.astype("f4")))
    np.add.at(wanted, ids, terms)
    assert_allclose(hotloop.to_host(sums), wanted, **close)


@given(data=st.data(), tokens=SIZES, classes=st.integers(1, 300))
def test_cross_entropy_follows_its_formula(device, data, tokens, classes):
    logits, targets = (
        data.draw(floats((tokens, classes))),
        data.draw(integers(tokens, 0, classes - 1)),
    )
    value, gradient = loss.cross_entropy_with_grad(*on(device, logits, targets), reduction="sum")
    logs, chosen = scipy.special.log_softmax(logits.astype(float), 1), np.eye(classes)[targets]
    assert_allclose(hotloop.to_host(value), -(logs * chosen).sum(), rtol=1e-5, atol=1e-4 * tokens)
    assert_allclose(hotloop.to_host(gradient), np.exp(logs) - chosen, atol=2e-4)


@given(data=st.data(), n=st.integers(1, 9))
def test_a_system_that_is_ok_is_solved(device, data, n):
    pattern = data.draw(arrays(bool, (n, n))) | np.eye(n, dtype=bool)
    dense = data.draw(integers((4, n, n), -3, 3)) * pattern.astype(float)
    dense[0] += 99 * np.eye(n)
    indptr, rhs = np.append(0, pattern.sum(1).cumsum()), data.draw(integers((4, n), -3, 3)) + 0.5
    plan = sparse.analyze(indptr, pattern.nonzero()[1], dense[0][pattern])
    result = plan.solve(*on(device, dense[:, pattern], rhs))
    x, ok = hotloop.to_host(result.x), hotloop.to_host(result.ok)
    assert ok[0]
    assert_allclose(np.einsum("bij,bj->bi", dense, x)[ok], rhs[ok], atol=1e-6)


@given(y=integers(st.tuples(SIZES, st.integers(3, 40)), -99, 99))
def test_a_fitted_line_is_the_least_squares_line(device, y):
    x = np.arange(y.shape[1], dtype=float)
    result = fit.curve_fit(lambda x, a, b: a * x + b, *on(device, x, y), [1, 1])
    assert hotloop.to_host(result.ok).all()
    assert_allclose(hotloop.to_host(result.params), np.polyfit(x, y.T, 1).T, atol=1e-4)


@given(data=st.data(), count=st.integers(1, 300), width=SIZES, k=st.integers(1, 40))
def test_an_index_ranks_exactly_and_breaks_ties_by_id(device, data, count, width, k):
    bank, queries = (data.draw(integers((each, width), -4, 4)) for each in (count, 5))
    index = match.Index(*on(device, bank.astype("f4")))
    _, ids = index.search(*on(device, queries.astype("f4")), k)
    order = ((queries[:, None] - bank) ** 2).sum(-1).argsort(1, kind="stable")
    assert_array_equal(hotloop.to_host(ids), np.hstack([order, np.full((5, k), -1)])[:, :k])


@given(data=st.data(), dtype=st.sampled_from(["f4", "f8"]), bins=SIZES, lo=st.floats(-9, 9))
def test_remap_gives_the_histogram_that_was_asked_for(device, data, dtype, bins, lo):
    counts, hi = data.draw(integers(bins, 0, 5)), lo + data.draw(st.floats(0.1, 99))
    x = data.draw(floats((1, int(counts.sum())))).astype(dtype)
    moved = match.remap(*on(device, x, counts), lo, hi)
    assert_array_equal(hotloop.to_host(match.histogram(moved, bins, lo=lo, hi=hi)), counts)
