"""The fits and minimisations, on problems that JAX can solve in closed form."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hotloop.jax as hot
from hotloop import fit, lbfgs

TIMES = np.linspace(0, 3, 20)


def two_decays(t, a, b):
    return a * np.exp(-t) + b * np.exp(-t / 5)


def in_jax(t, *amplitudes):
    return jnp.exp(-t[:, None] / jnp.array([1.0, 5.0])) @ jnp.array(amplitudes)


def our_fit(model, t, y, sigma, mask):
    found = hot.curve_fit(model, t, y, [1, 1], sigma=sigma, mask=mask, absolute_sigma=True)
    return found.params, found.covariance, found.ok


def dense_fit(t, y, sigma, mask):
    basis = jnp.exp(-t[:, None] / jnp.array([1, 5])) * (mask / sigma)[:, None]
    covariance = jnp.linalg.inv(basis.T @ basis)
    return covariance @ basis.T @ (y / sigma), covariance, jnp.array(True)


@pytest.mark.parametrize("model", [two_decays, in_jax])
def test_fits_under_jit_and_vmap(agree, random, model):
    t, y, sigma = (TIMES + random.uniform(0.5, 1, (3, 3, 20))).astype("f4")
    mask, ours = random.random((3, 20)) < 0.8, partial(our_fit, model)
    close = partial(agree, tolerance=2e-3)
    close(ours, dense_fit, t[0], y[0], sigma[0], mask[0])
    close(ours, jax.vmap(dense_fit), t, y, sigma, mask)
    text = close(jax.vmap(ours), jax.vmap(dense_fit), t, y, sigma, mask)
    assert " while(" not in text
    axes, inner = (0, None, 0, None), jax.vmap(dense_fit, (None, 0, None, 0))
    close(jax.vmap(ours, axes), jax.vmap(inner, axes), t, y, sigma, mask)


def test_a_fit_takes_every_option_as_the_plain_call_does(put, wide, random):
    def plane(x, a, b, c):
        return a * x[0] + b * x[1] + c

    x, y = (TIMES, random.random((4, 20))), random.integers(0, 99, (4, 20), "u2")
    lower = np.tile([0.0, -9, -99], (4, 1))
    options = {"fixed": np.array([False, False, True]), "loss": "huber", "loss_scale": 9.0}
    ours = jax.jit(
        lambda y, low: hot.curve_fit(plane, x, y, [1, 1, 50], bounds=(low, 60), **options)
    )
    found, wanted = (
        ours(y, lower),
        fit.curve_fit(plane, x, y, [1, 1, 50], bounds=(lower, 60), **options),
    )
    assert isinstance(found, fit.Result)
    assert_array_equal(found.at_bound, wanted.at_bound)
    assert_allclose(found.params, wanted.params, rtol=1e-4, strict=True)


def bowl(x, data):
    return jnp.sum(jnp.cosh(x - data[::-1])) + jnp.where(x[0] > 9, x[0] ** 3, 0)


BOWL = lbfgs.Objective("""template <class N> N objective(const N* x, Problem p) {
  N f = 0;
  for (int i = 0; i < n; ++i) f += cosh(x[i] - p.data[n - 1 - i]);
  return f;
}""")


@pytest.mark.parametrize("objective", [bowl, BOWL], ids=["jax.numpy", "C++"])
def test_minimisations_under_jit_and_vmap(agree, random, objective):
    def ours(x0, data, upper):
        found = hot.minimize(objective, x0, data=data, bounds=(-0.5, upper), scale=[1, 2, 3])
        return found.x, found.ok

    def dense(x0, data, upper):
        x = jnp.clip(data[..., ::-1], -0.5, upper) + 0 * x0
        return x, jnp.ones(x.shape[:-1], bool)

    x0, data = random.normal(size=(2, 4, 2, 3)).astype("f4")
    upper, close = random.random(4, "f4"), partial(agree, tolerance=3e-3)
    close(ours, dense, x0[0], data[0], upper[0])
    for axes, given in [
        ((0, 0, 0), (x0, data, upper)),
        ((0, None, None), (x0, data[0], upper[0])),
        ((None, 0, 0), (x0[0, 0], data[:, 0], upper)),
    ]:
        assert " while(" not in close(jax.vmap(ours, axes), jax.vmap(dense, axes), *given)


def test_problems_keep_their_numbers_and_sizes_under_vmap(put):
    numbered = lbfgs.Objective("""template <class N> N objective(const N* x, Problem p) {
      return pow(x[0] - T(p.index), 2) + pow(x[1] - 5, 2);
    }""")
    solve = jax.vmap(lambda x0, sizes: hot.minimize(numbered, x0, sizes=sizes))
    found = solve(put(np.zeros((2, 2, 2)), "f4"), put([[2, 1], [1, 2]], "i4"))
    assert_allclose(found.x, [[[0, 5], [1, 0]], [[0, 0], [1, 5]]], atol=1e-3)


@pytest.mark.parametrize(
    "formula",
    [
        lambda x: jnp.linalg.norm(jnp.diff(x)) + jax.nn.sigmoid(x).prod() - jnp.max(x.at[1:].get()),
        lambda x: jnp.pad(x, 1).reshape(2, 3).T[jnp.array([2, 0])].sum() * jax.lax.rsqrt(x @ x),
        lambda x: jnp.clip(jax.nn.softplus(x), 0.5, 1).mean() + (x[0] > x[1]) * jnp.arctan2(*x[2:]),
    ],
)
def test_a_formula_in_jax_numpy_has_jaxs_value_and_gradient(wide, random, formula):
    x = jax.device_put(random.normal(size=(6, 4)), jax.devices("cpu")[0])
    found = hot.minimize(lambda x, _: formula(x), x, max_iter=0)
    values, gradients = jax.vmap(jax.value_and_grad(formula))(x)
    assert_allclose(found.fun, values, rtol=1e-12)
    assert_allclose(found.grad_norm, abs(gradients).max(1), rtol=1e-12)


@pytest.mark.parametrize(
    ("call", "kind", "words"),
    [
        (
            jax.grad(lambda y: hot.curve_fit(two_decays, TIMES, y, [1, 1]).cost),
            NotImplementedError,
            "jax.curve_fit: this derivative",
        ),
        (
            jax.jacfwd(lambda y: hot.minimize(bowl, y, data=y).x),
            NotImplementedError,
            "jax.minimize: this derivative",
        ),
        (lambda y: hot.curve_fit(two_decays, TIMES[1:], y, [1, 1]), ValueError, "x must broadcast"),
        (
            lambda y: hot.curve_fit(lambda t, a: a * t / t.sum(), y, y, [1]),
            TypeError,
            "must treat each point alone",
        ),
        (
            jax.jit(lambda y: hot.curve_fit(two_decays, y, y, [1, 1], fixed=y[:2] > 0)),
            TypeError,
            "fixed must be 2",
        ),
        (
            lambda y: hot.minimize(lambda x, _: jnp.sort(x)[0], y),
            TypeError,
            "sort cannot be compiled",
        ),
        (
            lambda y: hot.minimize(lambda x, _: jax.lax.cummax(x)[1], y),
            TypeError,
            "cummax cannot be compiled",
        ),
        (lambda y: hot.minimize(bowl, y, data=y, gtol=-1), ValueError, "gtol"),
    ],
)
def test_what_is_not_offered_raises(put, call, kind, words):
    with pytest.raises(kind, match=words):
        call(put(TIMES, "f4"))


@pytest.mark.parametrize(
    "mixed",
    [
        *(jnp.mean, jnp.max, jnp.cumsum, jnp.flip, jnp.size, len, lambda t: t[0], lambda t: t @ t),
        lambda t: jax.lax.dynamic_update_slice(t, jnp.ones(1), [0]),
    ],
)
def test_a_model_may_mix_its_points_only_if_they_are_known(mixed, wide):
    def model(t, a):
        return a * jnp.exp(mixed(jnp.sin(t)) / 20 - t)

    assert_allclose(hot.curve_fit(model, TIMES, model(TIMES, 3), [1]).params, [3])
    with pytest.raises(fit.TraceError, match="cannot trace the function"):
        hot.curve_fit(model, jnp.array(TIMES), TIMES, [1])


def test_a_model_may_never_sum_its_own_values():
    def share(t, rate):
        return jnp.exp(-rate * t) / jnp.sum(jnp.exp(-rate * t))

    with pytest.raises(fit.TraceError, match="must treat each point alone"):
        hot.curve_fit(share, TIMES, TIMES, [1])


def test_a_function_sees_what_it_closes_over_now(there):
    def objective(x, _):
        return jnp.sum((x - centre) ** 2)

    for centre in (1.25, 2.5):
        assert_allclose(hot.minimize(objective, jnp.zeros(1)).x, centre, rtol=1e-5)


def test_an_objective_may_round_count_and_accumulate(there, wide):
    def objective(x, data):
        steps = jnp.round(data) + data // 0.7 + (data > 0).sum()
        return jax.nn.logsumexp(data) + jnp.sum((jnp.cumsum(x) - steps) ** 2)

    data = jnp.array([2.5, -1.5, 0.8])
    found = hot.minimize(objective, jnp.zeros(3), data=data)
    assert_allclose(np.cumsum(found.x), [7, -3, 4], atol=1e-5)
    assert_allclose(jax.jit(objective)(found.x, data), jax.nn.logsumexp(data))


def test_fixed_may_be_an_array_of_jaxs(there):
    found = hot.curve_fit(
        two_decays, TIMES, two_decays(TIMES, 2, 3), [2, 1], fixed=jnp.arange(2) < 1
    )
    assert_allclose(found.params, [2, 3], rtol=1e-5)
