"""Cells and missing values in the families whose columns depend on each other, against SciPy."""

import itertools

import jax
import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import integrate, optimize, special, stats

import betajax as bj
from betajax.families.multivariate_beta.gamma_integral import OPEN, log_gamma_mass
from experiments.benchmarks.rounding import record
from tests.helpers import KEY

CORRELATION = np.array([[1, 0.8, -0.5], [0.8, 1, -0.6], [-0.5, -0.6, 1]])
MARGINS = np.array([[0.8, 2], [3, 3], [4, 1]])
COPULA = bj.Mixture(bj.CopulaBeta(), [1.0], bj.CopulaBeta.Params([MARGINS], [CORRELATION]))


def to_grid(x, n_steps):
    return (x * n_steps).round() / n_steps


def with_holes(x):
    return np.where(np.random.default_rng(1).random(x.shape) < 0.2, np.nan, x)


def draw_shared_gamma(shapes, n):
    gammas = np.random.default_rng(0).gamma(shapes, size=(n, len(shapes)))
    return gammas[:, :-1] / (gammas[:, :-1] + gammas[:, -1:])


def draw_copula(n):
    z = np.random.default_rng(0).multivariate_normal(np.zeros(3), CORRELATION, n)
    return stats.beta(*MARGINS.T).ppf(special.ndtr(z))


def on_grid(mixture, step):
    """The mixture for values that were rounded to `step`, with zeros and ones among them."""
    grid = np.repeat(np.linspace(0, 1, round(1 / step) + 1), 2)
    return mixture.replace(cells=bj.find_cells(np.tile(grid, (mixture.n_columns, 1)).T))


def shared_gamma_masses(shapes, x, step):
    """Each row's cell probability, by the trapezoidal rule over the logarithm of G₀."""
    logs = np.linspace(-86, 6, 1400)
    ends = [(x + side * step / 2).clip(0, 1) for side in (-1, 1)]
    low, high = (np.exp(logs + special.logit(end)[..., None]) for end in ends)
    own = np.asarray(shapes)[:-1, None]
    given_shared = (special.gammainc(own, high) - special.gammainc(own, low)).prod(axis=1)
    return integrate.trapezoid(given_shared * stats.loggamma.pdf(logs, shapes[-1]), logs)


def test_the_gamma_integral_holds_for_any_shape_and_interval():
    rng, n = np.random.default_rng(0), 20_000
    a = 10 ** rng.uniform(-2, 5, n)
    low = np.log(a) + rng.normal(size=n) * rng.choice([1, 5], n) * (a**-0.5).clip(max=4)
    high = low + rng.uniform(0.05, 2.2, n)
    kind = rng.integers(3, size=n)
    low, high = np.where(kind == 0, -OPEN, low), np.where(kind == 1, OPEN, high)
    ends = np.exp([low, high.clip(max=700)])
    lower, upper = np.diff(special.gammainc(a, ends), axis=0), special.gammaincc(a, ends)
    expected = np.where(ends[0] < a, lower[0], upper[0] - upper[1])
    known = (expected > 1e-200) & (low < np.log1p(a) + 15)
    assert_allclose(
        jax.jit(log_gamma_mass)(a, low, high)[known], np.log(expected[known]), atol=2e-5
    )
    single = (v.astype(np.float32) for v in (a * 10 ** rng.uniform(-4, 4, n), low, high))
    assert np.isfinite(jax.jit(log_gamma_mass)(*single)).all()


@pytest.mark.slow
@given(st.lists(st.floats(-0.5, 1.3), min_size=3, max_size=3))
@example([0, 0, -0.5])  # The longest tail of G₀.
def test_multivariate_beta_gives_a_five_point_scale_its_probabilities(exponents):
    shapes = 10 ** np.array(exponents)
    x = np.array(list(itertools.product(np.linspace(0, 1, 5), repeat=2)))
    mixture = on_grid(bj.Mixture(bj.MultivariateBeta(), [1.0], [shapes]), 0.25)
    widths = np.where((x > 0) & (x < 1), 0.25, 0.125).prod(axis=1)
    masses = shared_gamma_masses(shapes, x, 0.25).clip(1e-300)
    found = bj.e_step(mixture, x, sample_weight=masses).log_likelihood
    assert found == pytest.approx(masses @ np.log(masses / widths), abs=1e-5)


@pytest.mark.parametrize("shapes", [(8, 6, 3, 1), (2, 0.7, 1, 0.3)])
def test_the_density_at_ones_is_the_mean_over_their_cells(shapes):
    x = np.array([[1, 0.9, 0.7], [1, 1, 0.98], [1, 1, 1], [1, np.nan, 0.4], [1, 0, 0.5]])
    mixture = on_grid(bj.Mixture(bj.MultivariateBeta(), [1.0], [shapes]), 0.01)

    logs = np.linspace(-90, 5, 3000)
    g = np.exp(logs)

    def given_shared(value, a):
        if value in (0, 1):
            return 200 * (special.gammaincc(a, 199 * g) if value else special.gammainc(a, g / 199))
        odds = value / (1 - value)
        return g**0 if np.isnan(value) else stats.gamma.pdf(g * odds, a) * g / (1 - value) ** 2

    factors = np.prod([list(map(given_shared, row, shapes[:-1], strict=True)) for row in x], axis=1)
    expected = integrate.trapezoid(factors * stats.loggamma.pdf(logs, shapes[-1]), logs)
    assert_allclose(bj.log_prob(mixture, x), np.log(expected), atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("shapes", [(8, 6, 1), (8, 6, 0.3)])
def test_multivariate_beta_recovers_its_shapes_beside_ones(shapes):
    x = to_grid(draw_shared_gamma(shapes, 200_000), 100)
    model = bj.MultivariateBetaMixture("auto", random_state=0).fit(x)
    assert model.n_components_ == 1
    assert_allclose(model.shapes_[0], shapes, rtol=0.02)


@pytest.mark.slow
def test_multivariate_beta_maximises_the_likelihood_of_a_coarse_scale():
    x = to_grid(draw_shared_gamma([3, 5, 4], 2000), 4)
    rows, counts = np.unique(x, axis=0, return_counts=True)

    def loss(logs):
        return -counts @ np.log(shared_gamma_masses(np.exp(logs), rows, 0.25))

    best = optimize.minimize(loss, np.log([3, 5, 4]))
    mixture = bj.fit(KEY, x, 1, family=bj.MultivariateBeta()).mixture
    assert_allclose(mixture.params[0], np.exp(best.x), rtol=2e-3)
    hessian = np.array(
        [
            optimize.approx_fprime(
                best.x, lambda v, i=i: optimize.approx_fprime(v, loss, 1e-4)[i], 1e-4
            )
            for i in range(3)
        ]
    )
    errors = np.exp(best.x) * np.diag(np.linalg.inv(hessian)) ** 0.5
    assert_allclose(bj.standard_errors(mixture, x).params[0], errors, rtol=0.01)


@pytest.mark.parametrize("family", [bj.MultivariateBeta(), bj.Dirichlet()])
def test_a_fine_grid_counts_with_its_cells_to_second_order(family):
    values, shapes = np.arange(1, 100) / 100, np.array([[150.0, 100.0]])
    x = values[:, None] if family == bj.MultivariateBeta() else np.c_[values, 1 - values]
    plain = bj.Mixture(family, [1.0], shapes)
    mixture = plain.replace(cells=bj.find_cells(x, family=family, resolution=0.01))
    masses = np.diff(stats.beta.cdf(np.arange(0.5, 100) / 100, *shapes[0])).clip(1e-300)
    found = bj.e_step(mixture, x, sample_weight=masses).log_likelihood
    # The mean log-density would be 4e-3 too low.
    assert found == pytest.approx(masses @ np.log(masses / 0.01), abs=5e-5)


def test_missing_values_leave_the_margin_of_the_others():
    shapes, nan = np.array([2, 3, 0.6, 5]), np.nan
    x = [[0.2, nan, 0.1, nan], [0.2, 0.3, nan, 0.4], [nan, nan, nan, nan]]
    expected = [
        stats.dirichlet.logpdf([0.2, 0.1, 0.7], [2, 0.6, 8]),
        stats.dirichlet.logpdf([0.2, 0.3, 0.1, 0.4], shapes),
        0,
    ]
    percentages = bj.Mixture(bj.Dirichlet(), [1.0], [shapes], bounds=(0, 100))
    found = bj.log_prob(percentages, 100 * np.array(x))
    assert_allclose(found + np.log(100) * np.array([2, 3, 0]), expected, atol=1e-12)
    with pytest.raises(ValueError, match=r"sums to 130"):
        bj.log_prob(percentages, [[60, 70, nan, nan]])

    x, odds = [[nan, 0.3, nan], [0.5, nan, 0.2], [nan, nan, nan]], np.array([1, 0.25])
    pair = stats.dirichlet.logpdf(np.r_[odds, 1] / 2.25, [2, 0.6, 5]) - 3 * np.log(2.25)
    expected = [stats.beta.logpdf(0.3, 3, 5), pair + 2 * np.log1p(odds).sum(), 0]
    found = bj.log_prob(bj.Mixture(bj.MultivariateBeta(), [1.0], [shapes]), x)
    assert_allclose(found, expected, atol=1e-12)


def test_the_copula_integrates_out_missing_and_censored_scores():
    x = np.array([[0.3, np.nan, 0.9], [0, np.nan, 0.9], [np.nan] * 3, [0, 0.2, 1]])
    margins = stats.beta(*MARGINS.T)
    z, cuts = special.ndtri(margins.cdf([[0.3, 0.2, 0.9], [0.05, 0.5, 0.95]]))
    own = margins.logpdf([0.3, 0.2, 0.9])
    pair = stats.multivariate_normal(cov=CORRELATION[::2, ::2]).logpdf(z[::2])
    slopes = CORRELATION[::2, 1]
    covariance = CORRELATION[::2, ::2] - np.outer(slopes, slopes)
    corner = stats.multivariate_normal(slopes * z[1], covariance).cdf(
        [cuts[0], np.inf], lower_limit=[-np.inf, cuts[2]]
    )
    expected = [
        pair + (own - stats.norm.logpdf(z))[::2].sum(),
        own[2] + stats.norm.logcdf(cuts[0], -0.5 * z[2], 0.75**0.5) - np.log(0.05),
        0,
    ]
    found = bj.log_prob(on_grid(COPULA, 0.1), x)
    assert_allclose(found[:3], expected, atol=1e-9)
    assert found[3] == pytest.approx(own[1] + np.log(corner / 0.05**2), abs=1e-3)


@pytest.mark.slow
def test_the_copula_keeps_its_correlations_on_a_five_point_scale_with_missing_values():
    x = with_holes(to_grid(draw_copula(200_000), 4))
    shapes, correlation = bj.fit(KEY, x, 1, family=bj.CopulaBeta()).mixture.params
    assert_allclose(shapes[0], MARGINS, rtol=0.02)
    assert_allclose(correlation[0], CORRELATION, atol=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [bj.DirichletMixture, bj.MultivariateBetaMixture])
def test_clusters_are_found_with_a_fifth_of_the_values_missing(estimator):
    truth = np.array([[2, 9, 4, 6], [12, 3, 8, 2]])
    x, labels = bj.sample(KEY, bj.Mixture(estimator.family, [0.4, 0.6], truth), 4000)
    model = estimator(2, random_state=0).fit(with_holes(x))
    assert_allclose(model.shapes_, truth, rtol=0.1)
    assert (model.predict(with_holes(x)) == labels).mean() > 0.93


def test_a_zero_beside_a_missing_value_has_the_probability_of_its_margin():
    mixture = on_grid(bj.Mixture(bj.MultivariateBeta(), [1.0], [[0.7, 200, 3]]), 0.01)
    expected = stats.beta.logcdf(0.005, 0.7, 3) - np.log(0.005)
    assert bj.log_prob(mixture, [[0, np.nan]])[0] == pytest.approx(expected, abs=1e-5)


def test_a_part_that_the_others_imply_has_the_cells_of_its_values():
    x = np.random.default_rng(0).dirichlet([3, 4, 0.5], 500).round(2)
    x[:, 2] = (1 - x[:, :2].sum(axis=1)).round(2).clip(0)
    hidden = np.c_[x[:, :2], np.full(len(x), np.nan)]
    cells, expected = (bj.find_cells(each, family=bj.Dirichlet()) for each in (hidden, x))
    assert cells.varies.all()
    assert_allclose(cells.reach[2, 0], expected.reach[2, 0])

    mixture = bj.Mixture(bj.Dirichlet(), [1.0], [[2, 3, 0.5]])
    least = 12 * np.finfo(float).eps
    mean_density = stats.beta.logcdf(least, 0.5, 5) - np.log(least) + stats.beta.logpdf(0.5, 2, 3)
    assert bj.log_prob(mixture, [[0.5, 0.5, np.nan]])[0] == pytest.approx(mean_density)


def test_the_classifier_refuses_a_column_that_a_class_cannot_borrow():
    x = np.c_[np.linspace(0.1, 0.9, 6), [np.nan] * 3 + [0.2, 0.4, 0.5]]
    with pytest.raises(ValueError, match="Class 0 has no values in column 1"):
        bj.MixtureClassifier(bj.MultivariateBetaMixture()).fit(x, [0, 0, 0, 1, 1, 1])


@pytest.mark.slow
@pytest.mark.parametrize("keep_sums", [False, True])
def test_a_coarse_composition_has_the_share_of_draws_that_round_to_it(keep_sums):
    shapes = [0.4, 6, 2]
    x = record(np.random.default_rng(0).dirichlet(shapes, 1_000_000), 4, keep_sums)
    cells = bj.find_cells(x[:2000], family=bj.Dirichlet())
    assert cells.grid.tolist() == [4, keep_sums]
    _, firsts, counts = np.unique(x @ [1, 10, 100], return_index=True, return_counts=True)
    mixture = bj.Mixture(bj.Dirichlet(), [1.0], [shapes], cells)
    common = x[firsts[counts > 1000]]
    found = [bj.log_likelihood(mixture, [row]) for row in common]
    assert_allclose(np.exp(found) / 16, counts[counts > 1000] / len(x), rtol=0.06, atol=1e-4)


def test_multivariate_beta_integrates_over_a_grid_at_any_offset():
    shapes, x = [3, 5, 4], np.array(list(itertools.product([0.2, 0.5, 0.8], repeat=2)))
    cells = bj.find_cells(x, resolution=0.3)
    mixture = bj.Mixture(bj.MultivariateBeta(), [1.0], [shapes], cells)
    expected = np.log(shared_gamma_masses(shapes, x, 0.3) / 0.3**2).sum()
    assert bj.log_likelihood(mixture, x) == pytest.approx(expected, abs=1e-3)


def test_only_rounding_may_move_the_sum_of_a_composition():
    rng = np.random.default_rng(0)
    x = rng.dirichlet([2, 3, 5], 500).round(1)
    assert bj.find_cells(x, family=bj.Dirichlet()).grid.tolist() == [10, 0]
    for faulty in [np.r_[x, [[0.5, 0.5, 0.2]]], rng.beta(2, 4, x.shape).round(1), x[:, :2]]:
        with pytest.raises(ValueError, match="sums to"):
            bj.find_cells(faulty, family=bj.Dirichlet())


@pytest.mark.slow
def test_coarse_compositions_give_their_shapes_and_their_number_of_components():
    truth = np.array([[0.6, 6, 1.5], [5, 0.8, 3]])
    exact = np.asarray(bj.sample(KEY, bj.Mixture(bj.Dirichlet(), [0.5, 0.5], truth), 200_000)[0])
    chosen = bj.select(KEY, record(exact, 10, True), [1, 2, 3], family=bj.Dirichlet())
    assert chosen.n_components == 2
    assert_allclose(chosen.best.mixture.params, truth, rtol=0.02)
