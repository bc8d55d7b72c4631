"""Models as people write them, each against the same function run by NumPy.

A fit with no steps shows the model's value through its cost, and the derivative through its error.
"""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from hotloop import fit

X = np.linspace(0, 3, 13)
ANY, POSITIVE, UNIT = (-5, 5), (0.05, 30), (-0.95, 0.95)
FUNCTIONS = [
    *((f, ANY) for f in (np.exp, np.exp2, np.expm1, np.sin, np.cos, np.tanh, np.sinh, np.cosh)),
    *((f, ANY) for f in (np.arctan, np.arcsinh, np.cbrt, np.abs, np.square, np.sinc, np.i0)),
    *((f, ANY) for f in (np.floor, np.ceil, np.rint, np.trunc, np.sign, np.deg2rad, np.rad2deg)),
    *((f, ANY) for f in (special.erf, special.erfc, special.ndtr, special.expit, special.exprel)),
    *((f, ANY) for f in (special.log_expit, special.j0, special.j1, special.i1, special.exp10)),
    *((f, POSITIVE) for f in (np.log, np.log2, np.log10, np.sqrt, np.reciprocal, special.gammaln)),
    *((f, UNIT) for f in (np.arcsin, np.arccos, np.arctanh, np.log1p, np.tan, special.erf)),
    *((f, (-40, 40)) for f in (special.i0e, special.i1e, np.arctan, np.tanh, np.exp)),
    (np.sin, (-9000, 9000)),
    (np.arccosh, (1.1, 9)),
    (special.erfcx, (-2, 9)),
    (special.gamma, (0.1, 9)),
    (special.gamma, (-1.9, -1.1)),
    (special.logit, (0.05, 0.95)),
    (lambda x: x**7 + x**-2 + x**0.5 + x**1.5 + x**0.3 + 0.7**x + x**x, (0.2, 3)),
    (lambda x: x % 1.3 + x % -0.7 + np.fmod(x, 2) + x // 0.6 + np.fmod(40, x + 6), ANY),
    (lambda x: np.arctan2(x, 1 - x) + np.hypot(x, 3) + np.copysign(x + 1, x), ANY),
    (lambda x: np.maximum(x, 1) + np.fmin(x, x * x) + np.clip(x, -1, 2) + np.heaviside(x, 1), ANY),
    (lambda x: ((x > 1) & ~(x >= 3) | (x < -2) ^ (x <= -4)) * x + np.isfinite(x), ANY),
    (lambda x: np.logaddexp(x, 2 * x) + special.xlogy(x, x * x) + special.xlog1py(2, x * x), ANY),
    (lambda x: special.beta(x, 2.5) + special.betaln(x, x), (0.3, 6)),
    (lambda x: special.voigt_profile(x, 0.8 + x / 9, 0.6 + x / 10), ANY),
    (lambda x: special.wofz(x + 0.2j * x).real + np.imag(special.wofz(x)), (-2, 2)),
    (
        lambda x: abs(np.sqrt(1j * x + 1) / (2 + (1j * x) ** 0.7)) + np.angle(np.exp(1j * x)),
        (0.1, 3),
    ),
]


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 3e-6), ("f8", 2e-14)])
def test_each_function_has_numpys_value_and_derivative(curve_fit, random, dtype, tolerance):
    def chosen(x, shift):
        place, which, lift = x
        pieces = (np.where(which == k, f(place + shift), 0) for k, (f, _) in enumerate(FUNCTIONS))
        return sum(pieces) + lift * shift  # The lift lets the slope's sign show.

    places = np.array([random.uniform(*ends, 64) for _, ends in FUNCTIONS]).astype(dtype)
    values, ahead, behind = (
        np.array(
            [f(row.astype(float) + shift) for (f, _), row in zip(FUNCTIONS, places, strict=True)]
        )
        for shift in (0, 1e-6, -1e-6)
    )
    slopes = (ahead - behind) / 2e-6
    lift = 2 * abs(slopes) + 1e-2 * (abs(values) + 1)
    x = places, np.arange(len(FUNCTIONS))[:, None], lift
    result = curve_fit(
        chosen,
        tuple(each[..., None] for each in x),
        values[..., None],
        np.zeros(1, dtype),
        max_iter=0,
        absolute_sigma=True,
    )
    allowed = tolerance * (abs(values) + 0.1 + abs(slopes) * np.minimum(abs(places), 40))
    assert not np.flatnonzero(~(np.sqrt(result.cost) <= allowed).all(1)).tolist()
    misses = abs(1 / result.stderr[..., 0] - lift - slopes) / lift
    assert not np.flatnonzero(~(misses <= max(100 * tolerance, 1e-5)).all(1)).tolist()


def by_storing(x, a, b):
    y = np.zeros_like(x)
    y[x < 1] = a * x[x < 1]
    y += b
    y *= np.ones_like(x)
    return y.ravel()


def by_pieces(x, a, b):
    return np.piecewise(x, [x < 1], [lambda t: a * t, 0]) + np.select([x >= 0], [b])


def by_arrays(x, *p):
    ends, powers = np.array([[1], [9]]), np.array([[1], [0]])
    return (np.array(p)[:, None] * x**powers * (x < ends)).sum(axis=0)


def by_lists(x, a, b):
    return np.sum([a * x * (x < 1), b + 0 * x], axis=0)


def by_looking_at_all_points(x, a, b):
    y = np.zeros(len(x))
    y += a * np.where(np.asarray(x, float) < x.mean() - 0.5, x - x[0], 0)
    return y + b


RAMP = X * (X < 1)


@pytest.mark.parametrize(
    ("model", "x"),
    [
        (by_storing, X),
        (by_pieces, X),
        (by_lists, X.tolist()),
        (by_arrays, X),
        (by_looking_at_all_points, X),
        (lambda _, a, b: RAMP * a + b, X),
        (lambda x, a, b: a * x * ((x < 1) * (x < 2) + (x < 0.5)) + b, X),
        (lambda x, a, b: a * x * ((X < 1) + (x < 0.5)) + b, X),
        (lambda x, a, b: a * x * (np.sum([x < 1, x < 2], axis=0) == 2) + b, X),
        (lambda x, a, b: a * x * np.maximum(x < 1, np.where(x > 1, x < 0, x < 0.5)) + b, X),
        (lambda x, a, b: x[0] * a + x[1] * b, (RAMP, 1)),
        (lambda x, a, b: x[0] * a + x[1] * b, np.stack([RAMP, X**0])),
        (lambda x, a, b: x[:, 1] * a + b, np.column_stack([X, RAMP])),
        (lambda x, *p: np.stack([x * (x < 1) * p[0], x * 0 + p[1]], axis=1) @ [1, 1], X),
    ],
)
def test_the_ways_of_writing_one_model_agree(curve_fit, random, model, x):
    y = random.normal(size=(2, len(X)))
    assert_allclose(curve_fit(model, x, y, [1, 1]).params, np.polyfit(RAMP, y.T, 1).T, atol=1e-5)


def test_a_mesh_grid_is_ravelled(curve_fit):
    rows, columns = np.mgrid[:3, :4]
    plane = curve_fit(
        lambda x, a, b: (a * x[0] + b * x[1]).ravel(),
        (rows, columns),
        (2 * rows - columns).ravel(),
        [1, 1],
    )
    assert_allclose(plane.params, [2, -1])


@pytest.mark.parametrize(
    "model",
    [
        lambda x, a, b: a * x**b,
        lambda x, a, b: np.exp(-((x / a) ** (b / 3))),
        lambda x, a, b: 1 / (1 + (a / x) ** b),
        lambda x, a, b: np.exp(-((np.log(x) - a) ** 2) / b),
        lambda x, a, b: b / (1 + np.exp((x - a) * 600)) + a * x,
        lambda x, a, b: np.where(x > a, b * np.sqrt(x - a), 0),
        lambda x, a, b: np.sqrt(a * x) + b,
        lambda x, a, b: a * np.nan_to_num(np.sin(b * x) / (b * x), nan=1),
    ],
)
def test_a_derivative_survives_zero_times_infinity(curve_fit, model):
    with np.errstate(all="ignore"):
        y = model(X, 1.1, 1.7)
    result = curve_fit(model, X, y, [1.2, 1.5])
    assert result.ok
    assert_allclose(result.params, [1.1, 1.7], rtol=1e-8)


def test_a_model_sees_todays_value_of_what_it_closes_over(curve_fit):
    def line(x, a):
        return a * gain * x

    for gain in (2, 0.37, 0.91):
        assert_allclose(curve_fit(line, X, X, [1]).params, 1 / gain)


def branches(x, a):
    if a > 0:
        return x
    return a


def stores(x, a):
    y = np.zeros(13)
    y[0] = a
    return y


@pytest.mark.parametrize(
    ("model", "source", "advice"),
    [
        (branches, "if a > 0:", "np.where"),
        (stores, "y[0] = a", "dtype=object"),
        (lambda x, a: math.exp(a) * x, "math.exp(a)", "np.exp for math.exp"),
        (lambda x, a: max(a, 0) * x, "max(a, 0)", "np.maximum"),
        (lambda x, a: sum(x for _ in range(a)), "range(a)", "must be a constant"),
        (lambda x, a: x / (a * x).sum(), ".sum()", "each point alone"),
        (lambda x, a: x / np.max(a * x), "np.max", "each point alone"),
        (lambda x, a: np.cumsum(a * x), "np.cumsum", "each point alone"),
        (lambda x, a: x - (a * x)[0], "[0]", "each point alone"),
        (lambda x, a: x / np.array([a * x, a + x]).sum(), ".sum()", "each point alone"),
        (lambda x, a: np.interp(x - a, X, X), "np.interp", "np.interp cannot be compiled"),
        (lambda x, a: (x < a) * (x > 0) + (x > 2), "+ (x > 2)", "a | b"),
        (lambda x, a: np.sum([x < a, x > -a], axis=0), "np.sum", "to count"),
        (lambda x, a: stats.norm.pdf(x, a), "norm.pdf", "write the formula"),
        (lambda x, a: np.poly1d([a, 1])(x), "np.poly1d", "np.polyval"),
        (lambda x, a: np.vectorize(pow)(x, a), "np.vectorize", "the function itself"),
        (lambda x, a: special.airy(a * x)[0], "airy", "airy cannot be compiled"),
    ],
)
def test_what_cannot_be_traced_names_the_line_and_the_remedy(model, source, advice):
    with pytest.raises(fit.TraceError) as caught:
        fit.curve_fit(model, X, X, [1])
    place, line, reason = str(caught.value).splitlines()
    assert f'"{__file__}", line ' in place
    assert source in line
    assert advice in reason


@pytest.mark.parametrize(
    ("model", "words"),
    [
        (lambda x, a: None, "not a number"),
        (lambda x, a: 1j * a * x, "complex"),
        (lambda x, a: [a, a], "one formula for all the points"),
        (lambda x, a: sum(a * k + x for k in range(10**9)), "more than 20,000 operations"),
    ],
)
def test_a_result_that_is_no_curve_is_refused(model, words):
    with pytest.raises(fit.TraceError, match=words):
        fit.curve_fit(model, X, X, [1])


def test_each_fits_own_points_cannot_be_indexed():
    for fits in (2, 100):
        with pytest.raises(fit.TraceError, match="each point alone"):
            fit.curve_fit(
                lambda x, a: a * (x - x[0]), np.ones((fits, 13)), np.ones((fits, 13)), [1]
            )


def test_the_models_own_errors_pass_through():
    with pytest.raises(ZeroDivisionError):
        fit.curve_fit(lambda x, a: 1 / 0, X, X, [1])
