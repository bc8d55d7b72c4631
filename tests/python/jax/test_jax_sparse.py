from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse

import hotloop.jax as hot
from hotloop import sparse

pytestmark = pytest.mark.usefixtures("wide")


def system(random, n=12, density=0.5, dtype="f8", kind="general", triangle=None):
    """Both forms for one system, and the values and right-hand sides of three."""
    pattern = (random.random((n, n)) < density) | np.eye(n, dtype=bool)
    matrix = scipy.sparse.csr_array(np.tril(pattern) if triangle else pattern)
    rows, columns = matrix.nonzero()

    def noise(*shape):
        return random.normal(size=(*shape, 2)) @ [1, 1j if dtype[0] == "c" else 0]

    values = np.where(rows == columns, n + noise(3, len(rows)).real, noise(3, len(rows))).astype(
        dtype
    )
    plan = sparse.analyze(matrix.indptr, matrix.indices, values, kind=kind, triangle=triangle)

    def dense(values, rhs):
        a = jnp.zeros((n, n), dtype).at[rows, columns].set(values)
        mirrored = jnp.tril(a, -1).T if kind == "symmetric" else jnp.tril(a, -1).conj().T
        return jnp.linalg.solve(a + mirrored if triangle else a, rhs.T).T

    return (partial(hot.sparse_solve, plan), dense), values, noise(3, n).astype(dtype)


def with_gradients(form):
    return jax.value_and_grad(lambda *given: jnp.abs(form(*given) + 1).sum(), (0, 1))


def with_tangent(form):
    return lambda *given: jax.jvp(
        form, given, tuple(jnp.cos(a.real).astype(a.dtype) for a in given)
    )


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n": 40, "density": 0.02},  # Too light for its factors to be kept.
        {"dtype": "f4"},
        {"dtype": "c16"},
        {"kind": "definite", "triangle": "lower"},
        {"dtype": "c16", "kind": "symmetric", "triangle": "lower"},
        {"dtype": "c16", "kind": "hermitian", "triangle": "lower"},
    ],
    ids=str,
)
def test_values_gradients_and_tangents(agree, random, options):
    (ours, dense), *given = system(random, **options)
    for transform in (lambda form: form, with_gradients, with_tangent):
        agree(transform(ours), transform(jax.vmap(dense)), *given)


@pytest.mark.parametrize("axes", [(0, 0), (None, 0), (0, None)])
@pytest.mark.parametrize("columns", [(), (2,)])
def test_vmap_is_one_batch(agree, random, axes, columns):
    forms, values, _ = system(random)
    arrays = values, random.normal(size=(3, *columns, 12))
    given = [each if axis == 0 else each[0] for each, axis in zip(arrays, axes, strict=True)]
    text = agree(*(jax.vmap(form, axes) for form in forms), *given)
    assert (text.count('custom_call_target="hotloop"'), " while(" in text) == (1, False)
    agree(*(jax.vmap(with_gradients(form), axes) for form in forms), *given)
    agree(*(with_gradients(jax.vmap(form, axes)) for form in forms), *given)


def test_a_batch_of_one_broadcasts_and_jacobians_have_any_order(agree, random):
    (ours, dense), values, rhs = system(random, n=5)
    many = jax.vmap(dense)
    shared = lambda values, rhs: many(*(jnp.repeat(a, 3 // len(a), 0) for a in (values, rhs)))  # noqa: E731
    for given in ((values[:1], rhs), (values, rhs[:1])):
        agree(jax.jacfwd(ours, (0, 1)), jax.jacfwd(shared, (0, 1)), *given)
        agree(jax.jacrev(ours, (0, 1)), jax.jacrev(shared, (0, 1)), *given)
    agree(jax.hessian(ours), jax.hessian(dense), values[0], rhs[0])


def test_a_gradient_factors_once(there, random):
    (ours, _), *given = system(random)
    text = jax.jit(with_gradients(ours)).lower(*given).compile().as_text()
    calls = [line for line in text.splitlines() if 'custom_call_target="hotloop"' in line]
    assert len(calls) == 3
    assert all("u8[" in line for line in calls)


@pytest.mark.parametrize("spoilt", [0, 1])
@pytest.mark.parametrize("wrap", [lambda form: form, jax.vmap], ids=["batch", "vmap"])
def test_a_failed_system_is_nan_and_spoils_no_other(there, random, wrap, spoilt):
    (ours, _), *given = system(random)
    given[spoilt][1] = [0, np.nan][spoilt]
    solve = jax.jit(wrap(ours))
    for result in (solve(*given), with_tangent(solve)(*given)[1]):
        assert np.isnan(result).mean(1).tolist() == [0, 1, 0]
    for gradient in jax.grad(lambda *a: solve(*a).sum(), (0, 1))(*given):
        assert np.isnan(gradient).mean(1).tolist() == [0, 1, 0]
    for gradient in jax.grad(lambda *a: solve(*a)[::2].sum(), (0, 1))(*given):
        assert (np.abs(gradient).sum(1) > 0).tolist() == [True, False, True]
        assert np.isfinite(gradient).all()


def test_bad_arguments_are_named(there, random):
    (ours, _), values, rhs = system(random)
    with pytest.raises(ValueError, match=r"\[B, 12\] or .* got \[3, \d+\] and \[3, 11\]"):
        ours(values, rhs[:, 1:])
    with pytest.raises(TypeError, match="rhs must be float64, got float32"):
        ours(values, rhs.astype("f4"))
    with pytest.raises(TypeError, match=r"plan must be a sparse\.Plan"):
        hot.sparse_solve(None, values, rhs)


def test_a_solve_can_be_transposed(agree):
    plan = sparse.analyze(indptr=[0, 2, 3], indices=[0, 1, 1], values=[1.0, 1.0, 1.0])
    ours = partial(hot.sparse_solve, plan, jnp.array([2.0, 1, 4]))
    dense = partial(jnp.linalg.solve, jnp.array([[2.0, 1], [0, 4]]))
    rhs = jnp.array([1.0, 3])
    agree(jax.linear_transpose(ours, rhs), jax.linear_transpose(dense, rhs), rhs)
