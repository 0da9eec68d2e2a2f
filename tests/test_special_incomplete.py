import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from betajax.special import betainc, betaincinv, log_betainc

SIZE = 4096
both_dtypes = pytest.mark.parametrize("dtype", [np.float64, np.float32])
shapes = st.floats(-3, 5).map(lambda exponent: 10**exponent)
fractions = st.integers(1, 2**20 - 1).map(lambda k: k / 2**20)

# Under `vmap` every element stops at its own number of terms, with no help from a slower one.
with_shape_slopes = jax.jit(jax.vmap(jax.value_and_grad(log_betainc, (0, 1))))


def padded(function, *arguments):
    """Call on arrays of one size, so that the tests share compilations."""
    arguments = np.broadcast_arrays(*arguments)
    result = function(*(np.resize(argument, SIZE) for argument in arguments))
    return jax.tree.map(lambda array: np.asarray(array)[: arguments[0].size], result)


def sample(size, dtype=np.float64, low=1e-3, high=1e5):
    """Draw log-uniform shapes, and points from the centre to far in both tails."""
    rng = np.random.default_rng(0)
    a, b = np.exp(rng.uniform(np.log(low), np.log(high), (2, size)))
    distance = rng.choice([-1, 1], size) * np.exp(rng.uniform(np.log(0.02), np.log(30), size))
    logit = np.log((a + 1) / (b + 1)) + distance * np.sqrt(1 / (a + 1) + 1 / (b + 1))
    x = np.minimum(scipy.special.expit(logit), 1 - np.finfo(dtype).eps)
    return a.astype(dtype), b.astype(dtype), x.astype(dtype)


def exact_log_betainc(a, b, x):
    """Sum the classical continued fraction, DLMF 8.17.22, forwards until it settles."""
    if x > (a + 1) / (a + b + 2):
        return mp.log1p(-mp.exp(exact_log_betainc(b, a, 1 - x)))
    total, upper, lower, k = 1, 1, 0, 0
    while abs(upper * lower - 1) > 1e-45:
        k += 1
        m = k // 2
        term = (-(a + m) * (a + b + m) if k % 2 else m * (b - m)) * x / ((a + k - 1) * (a + k))
        upper, lower = 1 + term / upper, 1 / (1 + term * lower)
        total *= upper * lower
    return a * mp.log(x) + b * mp.log1p(-x) - mp.log(a * mp.beta(a, b) * total)


def exact_with_shape_slopes(*columns):
    rows = []
    with mp.workdps(60):
        for row in np.column_stack(columns).tolist():
            (a, b, x), step = map(mp.mpf, row), mp.mpf(1e-20)
            value = exact_log_betainc(a, b, x)
            by_a = (exact_log_betainc(a + step, b, x) - value) / step
            by_b = (exact_log_betainc(a, b + step, x) - value) / step
            rows.append([value, by_a, by_b])
    return np.array(rows, dtype=float).T


def boost(data_dir, *names):
    paths = (data_dir / "special_functions" / f"{name}_data.csv" for name in names)
    return np.vstack([np.loadtxt(path, delimiter=",", skiprows=1) for path in paths]).T


def test_known_values():
    assert_allclose(log_betainc(2000.0, 10.0, 0.1), -4550.48917166692, rtol=1e-14)
    assert_allclose(betaincinv(2.0, 5.0, 0.9), 0.5103163065514917, rtol=1e-14)
    value, slopes = padded(with_shape_slopes, 2.0, 5.0, 0.3)
    assert_allclose(np.exp(value) * slopes, [[-0.252415781268286], [0.099444894569457]], 1e-13)


@both_dtypes
def test_equal_shapes_split_at_one_half(dtype):
    a = np.array([1e-30, 1e4, 1e5, 1e6, 1e7, 1e12], dtype)
    assert_allclose(padded(betainc, a, a, dtype(0.5)), 0.5, rtol=20 * np.finfo(dtype).eps)


@pytest.mark.parametrize(
    ("dtype", "low", "high", "tolerance", "slope_tolerance"),
    [
        (np.float64, 1e-3, 1e5, 1e-11, 1e-8),
        (np.float64, 0.05, 20, 1e-11, 1e-8),
        (np.float64, 1e-6, 1e12, 1e-9, 1e-8),
        (np.float32, 1e-3, 1e5, 1e-4, 1e-3),
        (np.float32, 1e-6, 1e12, 1e-4, 1e-3),
    ],
)
def test_values_and_shape_slopes_match_mpmath(dtype, low, high, tolerance, slope_tolerance):
    arguments = sample(80 if high < 1e6 else 30, dtype, low, high)  # Huge shapes slow mpmath.
    value, slopes = padded(with_shape_slopes, *arguments)
    truth, *true_slopes = exact_with_shape_slopes(*arguments)
    floor = np.finfo(dtype).tiny / np.finfo(dtype).eps
    representable = truth > np.log(floor)
    assert value.dtype == slopes[0].dtype == dtype
    assert_allclose(value[representable], truth[representable], rtol=0, atol=tolerance)
    assert_allclose(value, truth, rtol=tolerance, atol=floor)
    assert_allclose(slopes, true_slopes, rtol=slope_tolerance, atol=floor)


def test_normal_approximation_matches_mpmath():
    a, b = np.array([1.1e6, 2e6, 1e10]), np.array([1e9, 3e6, 1.1e6])
    x = scipy.stats.beta.ppf([0.17, 0.6, 0.8], a, b)
    value, slopes = padded(with_shape_slopes, a, b, x)
    truth, *true_slopes = exact_with_shape_slopes(a, b, x)
    assert_allclose(value, truth, rtol=0, atol=1e-9)
    assert_allclose(slopes, true_slopes, rtol=1e-8)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 1e-4)])
def test_betainc_matches_boost(data_dir, dtype, tolerance):
    table = boost(data_dir, "ibeta", "ibeta_small", "ibeta_large", "ibeta_int")
    arguments = table[:3].astype(dtype)
    assert_allclose(arguments, table[:3], rtol=1e-15)  # The tables' inputs are float32 numbers.
    assert_allclose(padded(betainc, *arguments), table[5], tolerance, 2 * np.finfo(dtype).tiny)


def test_betaincinv_matches_boost(data_dir):
    a, b, p, lower, upper = boost(data_dir, "ibeta_inv")
    promised = np.minimum(a, b) >= 1e-3
    for probability, truth in [(p, lower), (1 - p, upper)]:
        x = padded(betaincinv, a, b, probability)
        assert_allclose(x[promised], truth[promised], rtol=1e-11, atol=1e-307)
        assert_allclose(x, truth, rtol=1e-10, atol=1e-307)


def test_betaincinv_in_float32_and_far_tails():
    a, b, _ = sample(2000, np.float32)
    rng = np.random.default_rng(1)
    p = np.concatenate([rng.random(1000), 10 ** rng.uniform(-30, 0, 1000)]).astype(np.float32)
    x = padded(betaincinv, a.astype(float), b.astype(float), p.astype(float))
    single = padded(betaincinv, a, b, p)
    assert single.dtype == np.float32
    assert_allclose(single, x, rtol=1e-4, atol=2e-38)
    # SciPy's own inverse fails in the far tail, so bracket the root with its forward function.
    a, b, p, x = (array[x > 1e-300].astype(float) for array in (a, b, p, x))
    assert np.all(scipy.special.betainc(a, b, x * (1 - 1e-11)) <= p)
    assert np.all(scipy.special.betainc(a, b, np.minimum(x * (1 + 1e-11), 1)) >= p)


def test_betaincinv_derivatives_match_finite_differences():
    a, b, _ = sample(50, low=0.05, high=1e4)
    point = np.array([a, b, np.linspace(0.01, 0.99, 50)])
    slopes = jax.jit(jax.vmap(jax.grad(betaincinv, (0, 1, 2))))
    x = scipy.special.betaincinv(*point)
    for i, slope in enumerate(padded(slopes, *point)):
        step = 1e-6 * point * np.eye(3)[i, :, None]
        rise = scipy.special.betaincinv(*point + step) - scipy.special.betaincinv(*point - step)
        assert_allclose(slope * 2 * step[i] / x, rise / x, rtol=1e-6, atol=1e-14)
    assert_array_equal(padded(slopes, 2.0, 3.0, np.array([0.0, 1.0])), 0)


@pytest.mark.parametrize(
    ("second_derivatives", "orders"),
    [
        (jax.jacrev(jax.grad(log_betainc), (0, 1)), [(2, 0, 0), (1, 1, 0)]),
        (jax.jacfwd(jax.grad(log_betainc, 2), (1, 2)), [(0, 1, 1), (0, 0, 2)]),
    ],
    ids=["reverse", "forward"],
)
@pytest.mark.slow
def test_second_derivatives_match_mpmath(second_derivatives, orders):
    points = np.array([[2, 5, 0.3], [0.1, 3, 0.05], [4, 0.01, 0.9], [30, 20, 0.7], [1, 1, 0.5]])

    def exact(a, b, x):
        return mp.log(mp.betainc(a, b, 0, x, regularized=True))

    for row, order in zip(jax.jit(jax.vmap(second_derivatives))(*points.T), orders, strict=True):
        truth = [float(mp.diff(exact, point, order)) for point in points.tolist()]
        assert_allclose(row, truth, rtol=1e-9, atol=1e-12)


def test_slope_in_x_is_the_density():
    a, b, x = sample(500)
    slope = jax.jit(lambda x: jax.jvp(lambda x: betainc(a, b, x), (x,), (jnp.ones_like(x),))[1])
    assert_allclose(slope(x), scipy.stats.beta.pdf(x, a, b), rtol=1e-9, atol=1e-280)


@both_dtypes
def test_extreme_arguments_give_finite_values_and_slopes(dtype):
    grid = np.logspace(-6, 12, 19)
    points = [np.finfo(dtype).tiny, 1e-30, 1e-12, 1e-6, 1e-3, 1 / 11, 0.3, 0.5]
    a, b, x = (array.ravel().astype(dtype) for array in np.meshgrid(grid, grid, points))
    value, (by_a, by_b) = padded(with_shape_slopes, a, b, x)
    assert np.isfinite([value, by_a, by_b]).all()
    assert np.all((value <= 0) & (by_a <= 0) & (by_b >= 0))


def test_ends_of_the_interval():
    a, b, x = (array.ravel() for array in np.meshgrid([1e-3, 1, 1e7], [1e-3, 1, 1e7], [0.0, 1.0]))
    assert_array_equal(padded(betainc, a, b, x), x)
    assert_array_equal(padded(betaincinv, a, b, x), x)
    assert_array_equal(padded(with_shape_slopes, a, b, x)[1], 0)


@pytest.mark.parametrize("function", [betainc, betaincinv])
def test_nan_outside_the_domain(function):
    bad_shapes = [0, -0.5, -3, np.inf, np.nan]
    rows = [(bad, 2, x) for bad in bad_shapes for x in (0, 0.3, 1)]
    rows += [(2, bad, x) for bad in bad_shapes for x in (0, 0.3, 1)]
    rows += [(2, 3, bad) for bad in (-0.1, 1.1, np.inf, np.nan)]
    value = padded(function, *np.array([*rows, (1, 1, 0.3)]).T)
    assert np.isnan(value[:-1]).all()
    assert_allclose(value[-1], 0.3, rtol=1e-14)


def test_lists_integers_and_broadcasting_without_x64():
    with jax.enable_x64(False):
        value = betainc([[1], [2]], np.array([1, 2, 3]), 0.25)
    assert value.dtype == np.float32
    assert_allclose(value, scipy.special.betainc([[1], [2]], [1, 2, 3], 0.25), rtol=1e-5)
    assert betainc(np.ones(0), 1, 0.5).shape == (0,)
    assert jax.eval_shape(betaincinv, np.ones(3, np.float32), 2, 0.5).dtype == np.float32


def test_float64_points_keep_their_complements_and_logarithms_in_single_precision():
    a, b = np.array([[60, 60, 60, 0.01, 3], [5e7, 5e7, 5e7, 2, 0.1]])
    x = np.array([1e-300, 1e-60, 1 - 1e-9, 1e-60, 1 - 1e-12])
    with mp.workdps(60):
        rows = np.c_[a, b, x].tolist()
        truth = np.array([exact_log_betainc(*map(mp.mpf, row)) for row in rows], float)
    with jax.enable_x64(False), jax.debug_nans():
        logs, traced = log_betainc(a, b, x), jax.jit(lambda a: betainc(a, b, x))(a)
        quantiles = betaincinv(a, b, x)
    assert logs.dtype == traced.dtype == quantiles.dtype == np.float32
    assert_allclose(logs, truth, rtol=1e-5)
    assert_allclose(traced, np.exp(truth), rtol=1e-5)
    assert_allclose(quantiles, scipy.special.betaincinv(a, b, x), rtol=1e-5, atol=1e-307)


def test_a_python_number_keeps_its_complement_beside_float32_shapes():
    a, b = np.float32([3, 0.125])
    value = betainc(a, b, 1 - 1e-12)
    assert value.dtype == np.float32
    assert_allclose(value, scipy.special.betainc(3, 0.125, 1 - 1e-12), rtol=1e-6)
    assert np.isnan(betainc(a, b, 1 + 1e-12))


@pytest.mark.parametrize("function", [betainc, betaincinv])
def test_large_arrays_are_worked_in_blocks(function):
    a, b, _ = (array.reshape(3, -1) for array in sample(9003, low=0.1, high=500))
    x = np.linspace(0.3, 0.99, 3001)
    assert_allclose(
        function(a, b, x), getattr(scipy.special, function.__name__)(a, b, x), 1e-11, 1e-250
    )


@given(shapes, shapes, fractions)
def test_the_two_tails_sum_to_one(a, b, x):
    assert abs(np.logaddexp(log_betainc(a, b, x), log_betainc(b, a, 1 - x))) < 1e-13


@given(shapes, shapes, fractions)
def test_recurrence_in_the_shapes(a, b, x):
    left = np.log(a + b) + log_betainc(a, b, x)
    right = np.logaddexp(np.log(a) + log_betainc(a + 1, b, x), np.log(b) + log_betainc(a, b + 1, x))
    assert_allclose(left, right, rtol=1e-13, atol=1e-11)


@given(shapes, shapes, fractions)
def test_quantile_brackets_its_probability(a, b, p):
    x = float(betaincinv(a, b, p))
    below, above = x * (1 - 1e-11), min(1.0, max(x * (1 + 1e-11), 1e-307))
    assert log_betainc(a, b, below) <= np.log(p) <= log_betainc(a, b, above)
