"""JAX's arrays in the plain calls."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hotloop import lbfgs, loss, match, rows, sparse, to_host


@pytest.mark.parametrize("dtype", ["f4", ml_dtypes.bfloat16, "i1", bool])
@pytest.mark.parametrize("ids", [[2, 0, 2], [], 1])
def test_results_are_jax_arrays_on_the_same_device(put, dtype, ids):
    table = np.arange(15).reshape(3, 5).astype(dtype)
    result = rows.gather(put(table), put(ids, "i4"))
    assert isinstance(result, jax.Array)
    assert result.device == put(table).device
    assert_array_equal(np.asarray(result), table[ids], strict=True)


def test_work_is_ordered_with_jaxs_own(put, random):
    step = jax.jit(lambda x: jax.lax.fori_loop(0, 30, lambda _, y: jnp.tanh(y @ x), x))
    x, targets = put(random.normal(size=(512, 512)) / 20, "f4"), put(range(512), "i4")
    for _ in range(3):
        doubled = 2 * loss.cross_entropy_with_grad(step(x), targets)[1]
        expected = (jax.nn.softmax(step(x)) - jax.nn.one_hot(targets, 512)) / 256
        assert_allclose(doubled, expected, atol=1e-8, rtol=1e-5)


def test_wide_results_are_whole_with_64_bit_mode_off(put):
    assert not jax.config.jax_enable_x64
    counts = match.histogram(put([[[0, 1, 1, 3]]], "f4"), 3)
    assert_array_equal(to_host(counts), [[1, 2, 1]], strict=True)


def test_solves_and_minimisations(put):
    plan = sparse.analyze(put([0, 1], "i4"), put([0], "i4"), put([2], "f4"))
    result = plan.solve(put([[2], [0]], "f4"), put([[6]], "f4"))
    assert (result.x[0, 0], result.ok.tolist()) == (3, [True, False])

    def bowl(x):
        return ((x - 3) ** 2).sum(-1), 2 * (x - 3)

    solver = lbfgs.Solver(put(np.zeros((2, 4)), "f4"))
    for _ in range(20):
        if solver.done:
            break
        solver.tell(*bowl(solver.ask()))
    assert solver.done
    for result in (
        solver.result(),
        lbfgs.minimize(bowl, put(np.zeros((2, 4)), "f4"), bounds=(0, 9)),
    ):
        assert_allclose(result.x, 3, atol=1e-5)


def test_writing_and_tracing_are_refused(put):
    table, ids = put(np.ones((2, 2)), "f4"), put([0, 1], "i4")
    with pytest.raises(ValueError, match=r"table .*read-only"):
        rows.scatter_add(table, ids, table + 1)
    with pytest.raises(ValueError, match=r"out .*read-only"):
        rows.gather(table + 1, ids, out=table)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(rows.gather)(table, ids)
    assert (table == 1).all()
