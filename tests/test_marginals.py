import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import optimize, stats

from betajax.families import (
    Beta,
    BetaBinomial,
    Dirichlet,
    DirichletMultinomial,
    Family,
    MultivariateBeta,
)
from betajax.mixture import Mixture
from betajax.mixture.marginals import cdf, covariance, mean, ppf, sf
from betajax.mixture.thresholds import thresholds

# Most tests share two components and nine points, and so share their compiled programs.
P = np.array([1e-100, 1e-12, 1e-3, 0.25, 0.3, 0.5, 0.9, 1 - 1e-6, 1 - 1e-13])
WEIGHTS = np.array([0.3, 0.7])
SHAPES = np.array([[2.0, 8.0], [9.0, 3.0]])


def one_column(shapes=SHAPES, weights=WEIGHTS, family=Beta(), **options):  # noqa: B008
    return Mixture(family, weights, np.asarray(shapes, float)[:, None], **options)


def mixed(function, x, shapes=SHAPES, weights=WEIGHTS):
    return sum(w * function(x, a, b) for w, (a, b) in zip(weights, shapes, strict=True))


def test_tails_keep_their_digits():
    x = np.array([1e-100, 1e-20, 1e-3, 0.2, 0.5, 0.8, 0.999, 1 - 1e-9, 1 - 1e-15])
    assert_allclose(cdf(one_column(), x), mixed(stats.beta.cdf, x), rtol=1e-11)
    assert_allclose(sf(one_column(), x), mixed(stats.beta.sf, x), rtol=1e-11)
    # 1 − x rounds to 1 here, but much of the mass is still below x.
    piled = [[1e-3, 2], [1e-2, 5]]
    assert_allclose(sf(one_column(piled), x), mixed(stats.beta.sf, x, piled), rtol=1e-11)


def test_bounds_ends_and_gaps():
    mixture = one_column(weights=[3, 7], bounds=(-0.1, 0.2))
    x = np.array([-np.inf, -5, -0.1, 0.05, 0.2, 7, np.inf, np.nan, 0.05])
    half = mixed(stats.beta.cdf, 0.5)
    expected = np.array([0, 0, 0, half, 1, 1, 1, np.nan, half])
    assert_allclose(cdf(mixture, x), expected, rtol=1e-13)
    assert_allclose(sf(mixture, x), 1 - expected, rtol=1e-13)
    assert_allclose(ppf(mixture, expected), np.clip(x, -0.1, 0.2), rtol=1e-13)
    assert_array_equal(np.asarray(ppf(mixture, expected))[[0, 4]], [-0.1, 0.2])


def assert_inverts(shapes, weights=WEIGHTS):
    """Each probability lies between SciPy's tails just below and just above its quantile."""
    x = np.asarray(ppf(one_column(shapes, weights), P))
    nudge = 1e-12 * np.minimum(x, 1 - x) + np.where(x > 0.5, 3e-16, 1e-307)
    for side, point in [(-1, x - nudge), (1, x + nudge)]:
        below, above = (mixed(f, point, shapes, weights) for f in (stats.beta.cdf, stats.beta.sf))
        miss = np.where(P < 0.5, below / P - 1, 1 - above / (1 - P))
        assert (side * miss > -1e-10).all(), (x, miss)
    assert (np.diff(x) >= 0).all()


@pytest.mark.parametrize(
    "shapes",
    [
        SHAPES,
        [[100, 1e5], [1e5, 100]],
        [[0.05, 0.05], [0.5, 0.2]],
        [[1e-3, 5], [5, 1e-3]],
        [[0.3, 0.3], [1e6, 1e6]],
    ],
)
def test_quantiles_of_hard_mixtures(shapes):
    assert_inverts(shapes)


@given(st.lists(st.floats(-2, 4), min_size=4, max_size=4), st.floats(0, 1))
def test_quantiles_invert_the_tails(log_shapes, weight):
    assert_inverts(10 ** np.reshape(log_shapes, (2, 2)), [weight, 1 - weight])


@pytest.mark.slow
def test_derivatives_of_quantiles_and_tails():
    p = np.array([0, 1e-9, 0.2, 0.6, 1 - 1e-9, 1])

    def reference(theta, p):
        weights, shapes = theta[:2] / theta[:2].sum(), theta[2:].reshape(2, 2)
        tail, target = (stats.beta.cdf, p) if p < 0.5 else (stats.beta.sf, 1 - p)
        return optimize.brentq(lambda x: mixed(tail, x, shapes, weights) - target, 0, 1, xtol=1e-20)

    def quantile(theta, p):
        return ppf(Mixture(Beta(), theta[:2], theta[2:].reshape(2, 1, 2)), p)

    theta = np.r_[WEIGHTS, SHAPES.ravel()]
    by_theta, by_p = jax.jit(jax.vmap(jax.grad(quantile, (0, 1)), (None, 0)))(theta, p)
    assert_array_equal(np.asarray(by_theta)[[0, -1]], 0)
    for i in range(1, 5):
        steps = 1e-5 * np.eye(6)
        slopes = [(reference(theta + h, p[i]) - reference(theta - h, p[i])) / 2e-5 for h in steps]
        assert_allclose(by_theta[i], slopes, rtol=1e-6, atol=1e-10)
        assert_allclose(1 / by_p[i], mixed(stats.beta.pdf, reference(theta, p[i])), rtol=1e-9)

    x = np.array([-1, 0, 0.3, 0.9, 1, np.inf])
    density = jax.jit(jax.vmap(jax.grad(lambda x: -sf(one_column(), x))))(x)
    assert_allclose(density, mixed(stats.beta.pdf, x), rtol=1e-10)


def test_single_precision():
    shapes = [[0.3, 4], [3000, 1000]]
    p = np.float32([1e-8, 0.01, 0.29, 0.31, 0.5, 0.999])
    with jax.enable_x64(False):
        x = ppf(one_column(shapes), p)
    assert x.dtype == np.float32
    assert_allclose(mixed(stats.beta.cdf, np.float64(x), shapes), p, rtol=1e-4)


def test_single_precision_on_thousands_of_points_in_a_batch_of_one():
    # At this size XLA hands the sums over the components to another library.
    parts = [[2, 8], [9, 9], [9, 3]], [0.3, 0.2, 0.5]
    mixture, x = one_column(*parts), np.linspace(0.01, 0.99, 6000, dtype=np.float32)
    expected = mixed(stats.beta.cdf, np.float64(x), *parts)
    with jax.enable_x64(False):
        assert_allclose(cdf(mixture, x), expected, rtol=1e-4)
        assert_allclose(jax.vmap(lambda x: cdf(mixture, x))(x[None])[0], expected, rtol=1e-4)


def eager_and_traced(ask, mixture, x, **options):
    """Answer in 32-bit mode, with the mixture concrete and then traced."""
    with jax.enable_x64(False), jax.debug_nans():
        answers = ask(mixture, x, **options), jax.jit(lambda m: ask(m, x, **options))(mixture)
    assert all(answer.dtype == np.float32 for answer in answers)
    return np.array([answers[0], answers[1]], float)


@pytest.mark.slow
def test_float64_probabilities_keep_their_tails_in_single_precision():
    shapes, p = [[60, 5e7], [2, 3]], np.array([1e-300, 1e-60, 0.3, 1 - 1e-9, 1 - 1e-15])
    for x in eager_and_traced(ppf, one_column(shapes, [1, 0]), p):
        assert_allclose(x[3], 2.373236e-6, rtol=1e-6)
        assert_allclose(x, stats.beta.ppf(p, 60, 5e7), rtol=1e-5)
    shapes = [[60, 5e7], [50, 4e7]]
    with jax.enable_x64(False):
        x = np.float64(ppf(one_column(shapes), p))
    assert_allclose(mixed(stats.beta.cdf, x, shapes), p, rtol=1e-3)
    assert_allclose(mixed(stats.beta.sf, x, shapes), 1 - p, rtol=1e-3)


@pytest.mark.slow
def test_float64_points_keep_their_distance_from_the_bounds_in_single_precision():
    shapes, x = [[0.01, 2], [3, 0.1]], np.array([-1e-60, 1e-300, 1e-60, 1 - 1e-9, 1 + 1e-9])
    for ask, exact in [(cdf, stats.beta.cdf), (sf, stats.beta.sf)]:
        for found in eager_and_traced(ask, one_column(shapes), x):
            assert_allclose(found, mixed(exact, x, shapes), rtol=1e-5)
    with jax.enable_x64(False):
        mirrored = sf(one_column(np.fliplr(shapes), bounds=(-1, 0)), -x)
    assert_allclose(mirrored, mixed(stats.beta.cdf, x, shapes), rtol=1e-5)


def test_bounds_with_a_large_offset_in_single_precision():
    low, high = 1.7e9 + 0.1, 1.7e9 + 10.1
    mixture, x = one_column(bounds=(low, high)), np.linspace(low, high, 4)
    with jax.enable_x64(False):
        assert_allclose(cdf(mixture, x), mixed(stats.beta.cdf, np.linspace(0, 1, 4)), rtol=1e-5)
        assert_allclose(covariance(mixture), 100 * np.asarray(covariance(one_column())), 1e-5)
        # Float32 points lie on the bounds that they were rounded from.
        ends = cdf(one_column([[0.01, 0.01]] * 2, bounds=(0.7, 0.9)), np.float32([0.7, 0.9]))
    assert_array_equal(ends, [0, 1])


def test_float64_points_and_probabilities_of_counts_in_single_precision():
    shapes = [[60, 90], [80, 100]]
    mixture, masses = one_column(shapes, family=BetaBinomial()), count_masses(1000, shapes)
    p = np.array([0, 1e-60, 1e-9, 0.6, 1 - 1e-9, 1 - 1e-13, 1])
    lower = np.searchsorted(masses.cumsum(), p[:4])
    upper = [(masses[::-1].cumsum()[:-1] > 1 - chance).sum() for chance in p[4:]]
    for found in eager_and_traced(ppf, mixture, p, total_count=1000):
        assert_array_equal(found, [*lower, *upper])
    with jax.enable_x64(False):
        below = cdf(mixture, [400 - 1e-9, 400], total_count=1000)
    assert_allclose(below, masses.cumsum()[399:401], rtol=1e-4)


def test_weights_and_shapes_of_different_dtypes():
    mixture = Mixture(Beta(), WEIGHTS, np.float32(SHAPES)[:, None])
    for ask in mean, covariance, thresholds:
        assert_allclose(ask(mixture), ask(one_column()), rtol=1e-12, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("ask", [cdf, ppf])
def test_no_nan_arises_on_the_way_to_a_gradient(ask):
    def total(shapes, x):
        return ask(Mixture(Beta(), WEIGHTS, shapes[:, None]), x).sum()

    with jax.debug_nans():
        slopes = jax.grad(total, (0, 1))(SHAPES, np.array([0, 0.3, 1]))
    assert all(np.isfinite(slope).all() for slope in slopes)


@pytest.mark.parametrize(
    ("family", "params", "margins"),
    [
        (Dirichlet(), [[1, 2, 3], [6, 1, 2]], [[6, 3], [1, 8], [2, 7]]),
        (MultivariateBeta(), [[1, 2, 3], [6, 1, 2]], [[6, 2], [1, 2]]),
    ],
)
def test_one_component_of_several_columns(family, params, margins):
    x = np.array([[0.1], [0.7]])
    found = cdf(Mixture(family, WEIGHTS, params), x, component=1)
    assert_allclose(found, stats.beta.cdf(x, *np.transpose(margins)), rtol=1e-12)


def count_masses(n, shapes=SHAPES):
    return mixed(lambda k, a, b: stats.betabinom.pmf(k, n, a, b), np.arange(n + 1), shapes)


def test_tails_and_quantiles_of_counts():
    shapes = [[0.4, 60], [30, 90]]
    mixture, k = one_column(shapes, family=BetaBinomial()), np.arange(-1.0, 102)
    masses = np.r_[0, count_masses(100, shapes), 0]
    below = cdf(mixture, k + 0.5, total_count=100)
    assert_allclose(below, masses.cumsum(), rtol=1e-11)
    above = np.r_[masses[:0:-1].cumsum()[::-1], 0]
    assert_allclose(sf(mixture, k, total_count=100), above, rtol=1e-11)
    quantiles = ppf(mixture, below, total_count=100)
    assert_array_equal(quantiles[:60], np.maximum(k[:60], 0))
    assert quantiles[-1] == 100


def test_counts_with_a_total_for_each_row():
    mixture = Mixture(DirichletMultinomial(), WEIGHTS, SHAPES)
    x = np.array([[0, 0], [3, 4], [20, 50], [1, 1.0]])
    found = jax.jit(lambda n: cdf(mixture, x, total_count=n))(np.array([0, 7, 70, -1]))
    for row, n in enumerate([0, 7, 70]):
        tables = count_masses(n).cumsum(), count_masses(n, SHAPES[:, ::-1]).cumsum()
        assert_allclose(found[row], [t[int(k)] for t, k in zip(tables, x[row], strict=True)], 1e-12)
    assert np.isnan(found[3]).all()


def test_derivative_of_a_count_tail():
    def tail(shapes):
        return sf(Mixture(BetaBinomial(), WEIGHTS, shapes[:, None]), 12, total_count=40)

    steps = 1e-5 * np.eye(4).reshape(4, 2, 2)
    slopes = [(count_masses(40, SHAPES + h) - count_masses(40, SHAPES - h))[13:] for h in steps]
    assert_allclose(jax.jit(jax.grad(tail))(SHAPES).ravel(), np.sum(slopes, 1) / 2e-5, rtol=1e-6)


def assert_moments(mixture, parts, scale=1, shift=0, **options):
    """Compare with the raw moments of `parts`, one (mean, covariance) a component."""
    first = sum(w * m for w, (m, _) in zip(WEIGHTS, parts, strict=True))
    second = sum(w * (c + np.outer(m, m)) for w, (m, c) in zip(WEIGHTS, parts, strict=True))
    expected = (second - np.outer(first, first)) * np.outer(scale, scale)
    assert_allclose(mean(mixture, **options), shift + scale * first, rtol=1e-13)
    assert_allclose(covariance(mixture, **options), expected, rtol=1e-11)


def test_moments():
    alpha = np.array([[1, 2, 3.0], [6, 0.5, 2]])
    chances = [(stats.dirichlet.mean(a), stats.dirichlet.cov(a)) for a in alpha]
    assert_moments(Mixture(Dirichlet(), WEIGHTS, alpha), chances)
    tables = Mixture(DirichletMultinomial(), WEIGHTS, alpha)
    assert_moments(tables, chances)
    counts = [stats.dirichlet_multinomial(a, 20) for a in alpha]
    assert_moments(tables, [(c.mean(), c.cov()) for c in counts], total_count=20)
    assert_allclose(mean(tables, component=1), chances[1][0])

    pairs = np.array([[[2, 8], [0.5, 0.5]], [[9, 3], [4, 1]]])
    bounded = Mixture(Beta(), WEIGHTS, pairs, bounds=[(0, 100), (-1, 1)])
    parts = [(stats.beta.mean(*p.T), np.diag(stats.beta.var(*p.T))) for p in pairs]
    assert_moments(bounded, parts, scale=np.array([100, 2]), shift=np.array([0, -1]))
    counts = [stats.betabinom(9, *p.T) for p in pairs]
    parts = [(c.mean(), np.diag(c.var())) for c in counts]
    assert_moments(Mixture(BetaBinomial(), WEIGHTS, pairs), parts, total_count=9)


@pytest.mark.parametrize(
    "shapes", [(2, 3, 4), (0.3, 0.2, 0.1), (1e-3, 2e-3, 1e-3), (0.5, 40, 0.05), (300, 100, 200)]
)
def test_multivariate_beta_covariance_equals_a_double_integral(shapes):
    # Cov = ab ∬ exp(−(a + c)u − (b + c)v)·[(1 − (1 − e⁻ᵘ)(1 − e⁻ᵛ))⁻ᶜ − 1], from the Laplace
    # transforms. Each half, v = u + w, is summed on a logarithmic grid.
    a, b, c = shapes
    w = np.exp(np.arange(-36, 12, 0.125))
    u = w[:, None]
    excess = c * (u - np.log1p(-np.exp(-w) * np.expm1(-u)))
    common = np.exp(excess - (a + b + 2 * c) * u) * -np.expm1(-excess) * u * w * 0.125**2
    expected = a * b * (common * (np.exp(-(a + c) * w) + np.exp(-(b + c) * w))).sum()
    found = covariance(Mixture(MultivariateBeta(), [1], [shapes]))
    assert_allclose(found[0, 1], expected, rtol=1e-10)
    assert_allclose(np.diag(found), stats.beta.var(shapes[:2], shapes[2]), rtol=1e-12)


def test_multivariate_beta_covariance_by_simulation():
    gammas = np.random.default_rng(0).gamma([0.4, 3, 0.7], size=(400_000, 3))
    expected = np.cov((gammas[:, :2] / (gammas[:, :2] + gammas[:, 2:])).T)
    found = covariance(Mixture(MultivariateBeta(), [1], [[0.4, 3, 0.7]]))
    assert_allclose(found, expected, rtol=0.01)


def test_threshold_is_the_crossing_between_the_means():
    shapes = np.array([[1, 4], [12, 8]])
    assert_allclose(thresholds(one_column(shapes, [1, 1])), [0.40960078], rtol=2e-8)
    flipped = one_column(shapes[::-1], [1, 1], bounds=(0, 100))
    assert_allclose(thresholds(flipped), [40.960078], rtol=2e-8)
    assert_allclose(thresholds(Mixture(Dirichlet(), [1, 1], shapes), column=1), [0.59039922], 2e-8)


@given(st.permutations(range(4)))
def test_thresholds_ignore_order_and_empty_components(order):
    shapes = np.array([[0.5, 12], [20, 20], [9, 0.7], [3, 7]])
    weights = np.array([0.5, 0.2, 0.3, 0])
    cuts = np.asarray(thresholds(one_column(shapes[order], weights[order])))
    densities = weights[:, None] * stats.beta.pdf(cuts[:2], shapes[:, :1], shapes[:, 1:])
    assert_allclose(np.diag(densities), np.diag(densities, -1), rtol=1e-12)
    assert cuts[0] < 0.5 < cuts[1]
    assert np.isnan(cuts[2])


def test_thresholds_without_a_crossing():
    assert np.isnan(thresholds(one_column([[4, 6], [5, 5]], [0.99, 0.01]))).all()
    assert np.isnan(thresholds(one_column([[4, 4], [4, 4]], [1, 1]))).all()
    assert thresholds(one_column([[4, 6]], [1])).shape == (0,)


def test_derivative_of_a_threshold():
    def cut(shapes):
        return thresholds(Mixture(Beta(), WEIGHTS, shapes[:, None]))[0]

    slopes = [(cut(SHAPES + h) - cut(SHAPES - h)) / 2e-5 for h in 1e-5 * np.eye(4).reshape(4, 2, 2)]
    assert_allclose(jax.jit(jax.grad(cut))(SHAPES).ravel(), slopes, rtol=1e-6)


def test_a_batch_of_mixtures_and_a_traced_component():
    batch = Mixture(Beta(), [WEIGHTS] * 2, np.stack([SHAPES, SHAPES + 1])[:, :, None])
    found = jax.vmap(lambda mixture, k: mean(mixture, component=k))(batch, jnp.arange(2))
    assert_allclose(found, [[0.2], [10 / 14]])


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: ppf(one_column(), [0.5, 95]), r"\[0, 1\]; got 95"),
        (lambda: cdf(one_column(), np.ones((3, 2))), "has 1 column"),
        (lambda: cdf(one_column(), 0.5, component=2), "component must be below 2"),
        (lambda: sf(one_column(), 0.5, total_count=3), "applies to count families"),
        (lambda: mean(one_column(family=BetaBinomial()), total_count=[3, 4]), "one number"),
        (lambda: cdf(one_column(family=BetaBinomial()), 1, total_count=2.5), "whole numbers"),
        (lambda: cdf(one_column(family=BetaBinomial()), P, total_count=[3, 4]), "does not match"),
        (lambda: thresholds(Mixture(Dirichlet(), WEIGHTS, SHAPES)), "Pass column="),
    ],
)
def test_bad_arguments(ask, message):
    with pytest.raises(ValueError, match=message):
        ask()


def test_a_family_without_margins_says_what_it_lacks():
    class Bare(Beta):
        marginal_shapes = Family.marginal_shapes

    with pytest.raises(NotImplementedError, match="marginal_shapes"):
        cdf(one_column(family=Bare()), 0.5)
