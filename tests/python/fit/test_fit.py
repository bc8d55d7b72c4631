"""What a fit's results mean, against SciPy and against the truth behind simulated data."""

import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal

import hotloop
from hotloop import fit
from hotloop.fit import Status

T = np.linspace(0, 8, 24)
TRUTH = np.array([100.0, 2.0, 10.0])
TIGHT = {"ftol": 1e-14, "xtol": 1e-14, "gtol": 1e-14}


def decay(t, amplitude, time, offset):
    return amplitude * np.exp(-t / time) + offset


def polynomial(x, *coefficients):
    return np.polyval(coefficients, x)


def noisy(random, *batch, t=T):
    return decay(t, *TRUTH) + random.normal(size=(*batch, len(t)))


def assert_like_scipy(result, model, x, y, p0, share=1e-3, **options):
    """To a share of each standard error."""
    for i, series in enumerate(y):
        params, covariance = scipy.optimize.curve_fit(model, x, series, p0, **options, **TIGHT)
        errors = np.sqrt(covariance.diagonal())
        assert result.ok[i]
        assert_allclose(result.params[i] / errors, params / errors, rtol=0, atol=share)
        assert_allclose(result.stderr[i], errors, rtol=share)
        products = np.outer(errors, errors)
        assert_allclose(result.covariance[i] / products, covariance / products, atol=2 * share)


@pytest.mark.parametrize(("dtype", "share"), [("float32", 1e-2), ("float64", 1e-4)])
@pytest.mark.parametrize("points", [4, 24, 70, 513, 3000, 70_001])
def test_fits_of_any_length_are_scipys(curve_fit, random, points, dtype, share):
    t = np.linspace(0, 8, points)
    y, p0 = noisy(random, 3, t=t).astype(dtype), np.array([60, 1, 0], dtype)
    result = curve_fit(decay, t, y, p0)
    assert result.params.dtype == result.covariance.dtype == result.cost.dtype == dtype
    assert_like_scipy(result, decay, t, y, p0.astype(float), share)
    residuals = decay(t, *result.params.T[..., None].astype(float)) - y
    assert_allclose(result.cost, (residuals**2).sum(1), rtol=share)
    assert not result.at_bound.any()


@pytest.mark.parametrize(("n", "dtype"), [(1, "f8"), (9, "f4"), (13, "f4"), (32, "f8")])
def test_any_number_of_parameters(curve_fit, random, n, dtype):
    def waves(x, *p):
        return sum(each**3 * np.cos(k * x) for k, each in enumerate(p))

    for points in (45, 5000):
        x, p0 = np.linspace(0, 3, points), np.full(n, 1.3)
        y = waves(x, *random.uniform(1, 2, (n, 5, 1))) + random.normal(size=(5, points)) / 10
        assert_like_scipy(curve_fit(waves, x, y, p0.astype(dtype)), waves, x, y, p0, 2e-2)


def test_the_errors_are_honest_with_a_known_sigma(curve_fit, random):
    sigma = 0.2 + T / 8
    y = random.normal(decay(T, *TRUTH), sigma, (20_000, len(T)))
    result = curve_fit(decay, T, y, np.float32([60, 1, 0]), sigma=sigma, absolute_sigma=True)
    assert result.ok.all()
    assert_allclose(((result.params - TRUTH) / result.stderr).std(0), 1, atol=0.03)
    assert_like_scipy(result, decay, T, y[:3], TRUTH, 1e-2, sigma=sigma, absolute_sigma=True)
    relative = curve_fit(decay, T, y[:3], np.float32([60, 1, 0]), sigma=1e9 * sigma)
    assert_like_scipy(relative, decay, T, y[:3], TRUTH, 1e-2, sigma=sigma)


@pytest.mark.parametrize("truth", [(1e6, 2, 1e5), (300, 1, 3), (200, 0.7, 0.2)])
def test_poisson_fits_have_the_most_likely_parameters_and_fishers_errors(curve_fit, random, truth):
    counts = random.poisson(decay(T, *truth), (20_000, len(T))).astype(np.uint32)
    start = np.float32([truth[0] / 2, 1, 0.01])
    result = curve_fit(decay, T, counts, start, loss="poisson", bounds=(0, np.inf))
    assert result.ok.all()
    scores = ((result.params - truth) / result.stderr).std(0)
    assert_allclose(scores[: 3 if truth[2] > 1 else 2], 1, atol=0.05)

    a, time, offset = result.params[:200].T[..., None].astype(float)
    y, mean, fall = counts[:200], decay(T, a, time, offset), np.exp(-T / time)
    jacobian = np.stack([fall, a * fall * T / time**2, np.ones_like(fall)], axis=1)
    fisher = np.linalg.inv(jacobian / mean[:, None] @ jacobian.mT)
    assert_allclose(result.stderr[:200], np.sqrt(fisher.diagonal(0, 1, 2)), rtol=1e-3)
    step = (fisher @ jacobian @ (y / mean - 1)[..., None])[..., 0]
    assert (abs(step) < 0.02 * result.stderr[:200])[~result.at_bound[:200, 2]].all()
    deviance = 2 * (mean - y + scipy.special.xlogy(y, y / mean)).sum(1)
    assert_allclose(result.cost[:200], deviance, rtol=1e-3)


@pytest.mark.parametrize("loss", ["huber", "cauchy"])
def test_robust_fits_are_scipys(curve_fit, random, loss):
    y = noisy(random, 6)
    y[:, [5, 17]] += 40
    result = curve_fit(decay, T, y, [90, 1.8, 9], loss=loss, loss_scale=1.5)
    options = {"loss": loss, "f_scale": 1.5, "method": "trf"}
    assert_like_scipy(result, decay, T, y, [90, 1.8, 9], **options)
    theirs = scipy.optimize.least_squares(lambda p: decay(T, *p) - y[0], TRUTH, **options)
    assert_allclose(result.cost[0], 2 * theirs.cost, rtol=1e-6)


def test_hubers_loss_with_a_tiny_scale_converges(curve_fit, random):
    y = noisy(random, 500)
    result = curve_fit(decay, T, y, [60, 1, 0], loss="huber", loss_scale=1e-3)
    assert result.ok.mean() > 0.99
    residuals = abs(decay(T, *result.params.T[..., None]) - y)
    assert (np.sort(residuals)[:, 2] <= 1e-3).mean() > 0.95  # Most pass through three points.


def test_bounds_hold_and_the_rest_adjust(curve_fit, random):
    y, bounds = noisy(random, 8), ([0, 2.1, -np.inf], [np.inf, 5, 10])
    result = curve_fit(decay, T, y, [-5, 9, 0], bounds=bounds)
    assert_like_scipy(result, decay, T, y, [100, 3, 0], bounds=bounds)
    assert_array_equal(result.at_bound, np.isin(result.params, [2.1, 10]))
    assert result.at_bound[:, 1].all()
    for form in (list(bounds), tuple(map(tuple, bounds)), scipy.optimize.Bounds(*bounds)):
        assert_array_equal(curve_fit(decay, T, y, [-5, 9, 0], bounds=form).params, result.params)


def test_each_fit_may_have_its_own_bounds(curve_fit, random):
    lower, upper = np.zeros((3, 3)), np.full((3, 3), np.inf)
    lower[1, 1] = upper[1, 1] = 3
    upper[2, 0] = 50
    result = curve_fit(decay, T, noisy(random, 3), [60, 1, 0], bounds=(lower, upper))
    assert result.ok.all()
    assert (result.params[1, 1], result.stderr[1, 1], result.params[2, 0]) == (3, 0, 50)
    assert not result.at_bound[0].any()


def test_a_fixed_parameter_keeps_its_start_and_needs_no_derivative(curve_fit, random):
    x = np.linspace(-1, 1, 9)  # The derivative by the exponent takes the logarithm of these.
    y = 2 * x**3 + 1 + random.normal(size=(4, 9)) / 10
    result = curve_fit(lambda x, a, k, b: a * x**k + b, x, y, [1, 3, 0], fixed=[False, True, False])
    assert_array_equal(result.params[:, 1], 3)
    assert not result.covariance[:, 1].any()
    assert not result.stderr[:, 1].any()
    result.params, result.stderr = result.params[:, ::2], result.stderr[:, ::2]
    result.covariance = result.covariance[:, ::2, ::2]
    assert_like_scipy(result, lambda x, a, b: a * x**3 + b, x, y, [1, 0])


@pytest.mark.parametrize("points", [24, 1001])
def test_a_mask_leaves_points_out_whatever_they_hold(curve_fit, random, points):
    t = np.linspace(0, 8, points)
    y, mask = noisy(random, 5, t=t), random.random((5, points)) < 0.7
    mask[3:] = False
    mask[3, :3] = True
    x = np.where(mask, t, -np.inf)
    result = curve_fit(decay, x, np.where(mask, y, np.nan), [60, 1, 0], mask=mask)
    for i in range(3):
        alone = curve_fit(decay, t[mask[i]], y[i, mask[i]], [60, 1, 0])
        assert_allclose(result.params[i], alone.params, rtol=1e-6)
        assert_allclose(result.covariance[i], alone.covariance, rtol=1e-5)
    assert np.isinf(result.stderr[3:]).all()
    assert result.status[4] == Status.singular


@pytest.mark.parametrize(("dtype", "power"), [("f4", 9), ("f4", 28), ("f8", 9), ("f8", 250)])
def test_the_answer_does_not_depend_on_units(curve_fit, random, dtype, power):
    y, p0, large = noisy(random, 20), np.array([60, 1, 1.0]), 10.0**power
    usual = curve_fit(decay, T, y, p0.astype(dtype))
    for of_t, of_y in ((1, large), (1, 1 / large), (large, 1), (1 / large, 1), (large, large)):
        units = np.array([of_y, of_t, of_y])
        other = curve_fit(decay, T * of_t, y * of_y, (p0 * units).astype(dtype))
        assert other.ok.all()
        assert (abs(other.params / units - usual.params) < 0.01 * usual.stderr).all()
        assert_allclose(other.stderr / units, usual.stderr, rtol=1e-3)


@pytest.mark.parametrize(("dtype", "origin", "n"), [("f4", 60, 3), ("f8", 1e5, 3), ("f4", 0.3, 7)])
def test_errors_stay_right_where_the_normal_equations_would_lose_them(
    curve_fit, random, dtype, origin, n
):
    x = (origin + np.linspace(0, 2 if n == 3 else 1, 40)).astype(dtype)
    y = random.normal(size=(6, 40))
    result = curve_fit(polynomial, x, y, np.zeros(n, dtype), absolute_sigma=True)
    columns = np.vander(x.astype(float), n)
    scale = np.linalg.norm(columns, axis=0)
    assert np.linalg.cond(columns / scale) ** 2 * np.finfo(dtype).eps > 1
    inverse = np.linalg.pinv(columns / scale, rtol=0) / scale[:, None]
    assert result.ok.all()
    assert_allclose(result.stderr[0], np.linalg.norm(inverse, axis=1), rtol=0.01)
    assert (abs(result.params - y @ inverse.T) < 0.1 * result.stderr).all()


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_parameters_that_the_data_cannot_tell_apart_are_singular(curve_fit, random, dtype):
    y = 3 * T + random.normal(size=(50, len(T)))
    result = curve_fit(lambda t, a, b, c: a * b * t + c, T, y, np.array([1, 2, 0], dtype))
    assert (result.status == Status.singular).all()
    assert np.isinf(result.stderr).all()
    assert_allclose(result.params[:, :2].prod(1), np.polyfit(T, y.T, 1)[0], rtol=1e-3)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_bad_voxels_spoil_no_other(curve_fit, random, dtype):
    y, p0 = noisy(random, 100), np.tile(np.array([60, 1, 1], dtype), (100, 1))
    clean = curve_fit(decay, T, y, p0)
    y[3], y[4, 7], y[5, 0], p0[6, 1], y[7] = 0, np.nan, np.inf, np.nan, 7
    result = curve_fit(decay, T, y, p0)
    assert result.status[3:7].tolist() == [Status.singular, *[Status.not_finite] * 3]
    assert np.isnan(result.params[4:7]).all()
    assert not result.ok[7] or result.stderr[7, 1] > 0.05  # A flat series has no decay time.
    others = np.r_[:3, 8:100]
    for name, field in vars(clean).items():
        assert_array_equal(getattr(result, name)[others], field[others])
        assert_array_equal(getattr(curve_fit(decay, T, y[50], p0[50]), name), field[50])


def test_a_fit_that_is_cut_short_or_stuck_says_so(curve_fit, random):
    y = noisy(random, 4)
    for most in (0, 2):
        result = curve_fit(decay, T, y, [10, 7, 0], max_iter=most)
        assert (result.status == Status.max_iter).all()
        assert (result.iterations == most).all()
    walled = curve_fit(lambda t, a: np.where(a < 1, a * t, np.nan), T, 3 * T, [0.5])
    assert walled.status == Status.stalled


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("angle", [0, 0.3])
def test_a_round_start_does_not_fling_the_angle_of_a_spot(curve_fit, random, angle, dtype):
    def spot(xy, height, x0, y0, long, short, angle, offset):
        x, y, c, s = xy[0] - x0, xy[1] - y0, np.cos(angle), np.sin(angle)
        squares = ((x * c + y * s) / long) ** 2 + ((y * c - x * s) / short) ** 2
        return offset + height * np.exp(-squares / 2)

    xy, truth = tuple(np.indices((11, 11), float).reshape(2, -1)), [100, 5.2, 4.7, 1.2, 2, 0.7, 10]
    y = random.normal(spot(xy, *truth), 3, (100, 121))
    result = curve_fit(spot, xy, y, np.array([50, 5, 5, 1.5, 1.5, angle, 0], dtype))
    assert result.ok.all()
    assert (result.cost <= ((y - spot(xy, *truth)) ** 2).sum(1)).all()
    assert abs(result.params[:, 5]).max() < 100


def test_a_parameter_that_float32_cannot_resolve_is_not_ok(curve_fit, random):
    def line(hertz, height, centre, width):
        return height / (1 + ((hertz - centre) / width) ** 2)

    hertz, p0 = 4e8 + np.linspace(-500, 500, 101), np.array([0.8, 4e8, 75])
    y = random.normal(line(hertz, 1, 4e8 + 15, 50), 0.02, (20, 101))
    assert (curve_fit(line, hertz, y, p0.astype("f4")).status == Status.stalled).all()
    assert curve_fit(line, hertz, y, p0).ok.all()


def test_exact_data_converge(curve_fit, random):
    truth = random.uniform([1, 0.5, -1], [100, 4, 1], (300, 3))
    for dtype, tolerance in (("f4", 1e-3), ("f8", 1e-11)):
        result = curve_fit(decay, T, decay(T, *truth.T[..., None]), np.ones(3, dtype))
        assert result.ok.all()
        assert_allclose(result.params, truth, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [*"?bBhHiIlLefd", ml_dtypes.bfloat16])
def test_data_may_have_any_real_type(curve_fit, random, dtype):
    y = (noisy(random, 3) - (np.dtype(dtype).kind != "u") * 30).astype(dtype)
    expected = curve_fit(decay, T, y.astype(float), [60, 1, 0])
    assert_array_equal(curve_fit(decay, T, y, [60, 1, 0]).params, expected.params)


def test_a_volume_goes_in_as_it_lies_and_the_rest_broadcasts(kind, random):
    y, p0 = noisy(random, 4, 3, 5), random.uniform(1, 2, (3, 1, 3))
    t, sigma = T * random.uniform(1, 2, (4, 1, 1, 1)), random.uniform(1, 2, (5, len(T)))
    volume = kind(y.transpose(2, 1, 0, 3))
    volume = volume.swapaxes(0, 2) if hasattr(volume, "swapaxes") else kind(y)
    result = fit.curve_fit(decay, kind(t), volume, kind(p0), sigma=kind(sigma))
    assert kind.owns(result.covariance)
    assert (result.covariance.shape, result.ok.shape) == ((4, 3, 5, 3, 3), (4, 3, 5))
    for i, j, k in ((0, 0, 0), (3, 1, 4), (1, 2, 2)):
        alone = fit.curve_fit(decay, t[i, 0, 0], kind(y[i, j, k]), p0[j, 0], sigma=sigma[k])
        assert_allclose(hotloop.to_host(result.params)[i, j, k], hotloop.to_host(alone.params))


def test_no_fits_and_no_points(curve_fit):
    assert curve_fit(decay, T, np.zeros((0, len(T))), TRUTH).covariance.shape == (0, 3, 3)
    assert curve_fit(decay, [], np.zeros((2, 0)), TRUTH).status.tolist() == [Status.singular] * 2


def test_the_threads_do_not_change_a_bit(random):
    t, before = np.linspace(0, 8, 50_000), hotloop.threads()
    for x, y in ((T, noisy(random, 3000)), (t, noisy(random, 3, t=t))):
        found = []
        try:
            for threads in (1, 5):
                hotloop.set_threads(threads)
                found.append(fit.curve_fit(decay, x, y, [60, 1, 0]).covariance)
        finally:
            hotloop.set_threads(before)
        assert_array_equal(*found)
    assert np.float32(1e-39) * np.float32(0.5) > 0  # Subnormal numbers are back on.


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"x": T[1:]}, ValueError, "x must broadcast to"),
        ({"y": 1.0}, ValueError, "y must be"),
        ({"y": T + 1j}, TypeError, "y must hold"),
        ({"p0": np.ones((3, 3))}, ValueError, "p0 must broadcast"),
        ({"p0": [1, 2]}, TypeError, "missing 1 required"),
        ({"p0": np.ones(33)}, ValueError, "from 1 to 32 parameters"),
        ({"p0": None}, TypeError, "p0"),
        ({"model": "a * x"}, TypeError, "callable"),
        ({"sigma": np.ones((24, 24))}, ValueError, "sigma must broadcast"),
        ({"sigma": 1, "loss": "poisson"}, ValueError, "sigma does not go"),
        ({"bounds": (1, 0)}, ValueError, "at most its upper"),
        ({"bounds": [(0, 1)] * 3}, TypeError, "not a pair for each"),
        ({"bounds": ([0, 0], 9)}, ValueError, "lower must broadcast"),
        ({"fixed": [1]}, TypeError, "3 booleans"),
        ({"fixed": [True]}, ValueError, "3 booleans"),
        ({"loss": "linear"}, ValueError, "must be one of"),
        ({"loss_scale": 0}, ValueError, "loss_scale must be positive"),
        ({"max_iter": -1}, ValueError, "max_iter"),
        ({"maxfev": 9}, TypeError, "no option 'maxfev'"),
    ],
)
def test_bad_arguments_are_named(change, error, words):
    with pytest.raises(error, match=f"fit.curve_fit: .*{words}"):
        fit.curve_fit(**{"model": decay, "x": T, "y": np.ones((2, 24)), "p0": TRUTH} | change)


def test_a_model_is_compiled_once_for_every_shape_constant_and_process(device):
    program = f"""
import sys, numpy as np, hotloop
from hotloop._compile import HostCompiler, Nvrtc

def fit(rate, fits, points):
    x = np.linspace(0, 1, points)
    y = hotloop.to_device(np.tile(3 * np.exp(rate * x), (fits, 1)), "{device}")
    found = hotloop.fit.curve_fit(lambda x, a: a * np.exp(rate * x), x, y, [1]).params
    assert np.allclose(hotloop.to_host(found), 3)

if sys.argv[1] == "first":
    fit(0.123, 1, 5)
HostCompiler.compile = Nvrtc.compile = None
fit(0.456, 100, 3000)
"""
    for turn in ("first", "second"):
        subprocess.run([sys.executable, "-c", program, turn], check=True)
