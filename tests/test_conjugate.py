import jax
import mpmath
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import integrate, stats

from betajax import BetaMixture, FitResult, Selection, conjugate
from betajax.families import Beta, BetaBinomial, Dirichlet, DirichletMultinomial, MultivariateBeta
from betajax.mixture import Mixture

ALPHA = np.array([0.5, 2, 3])
COUNTS = np.array([[3, 0, 7], [0, 0, 0], [40, 2, 1], [1, 1, 1]])
PRIOR = Mixture(Beta(), [0.1, 0.9], [[[1.05, 1.95]], [[44, 7.7647]]])
PARTS = Mixture(Dirichlet(), [0.4, 0.6], [ALPHA, [9, 1, 2]])


def test_known_values():
    prior, counts = conjugate.jeffreys(3), [3, 0, 7]
    assert_array_equal(conjugate.update(prior, counts), [3.5, 0.5, 7.5])
    assert_allclose(conjugate.posterior_mean(prior, counts), np.array([3.5, 0.5, 7.5]) / 11.5)
    assert_allclose(conjugate.log_evidence(prior, counts), -4.034683018164033, rtol=1e-14)
    assert_allclose(conjugate.log_evidence(0.5, counts), -4.034683018164033, rtol=1e-14)
    assert_allclose(conjugate.mle(counts), [0.3, 0, 0.7], rtol=1e-15)
    posterior = conjugate.update_mixture(PRIOR, successes=12, trials=30)
    assert_allclose(posterior.weights, [0.99715, 0.00285], atol=5e-6)
    assert_allclose(posterior.params, PRIOR.params + np.array([12, 18]))


def test_a_batch_equals_scipy():
    shapes, totals = ALPHA + COUNTS, COUNTS.sum(axis=1)
    p = np.array([0.25, 0, 0.75])
    assert_allclose(
        conjugate.multinomial_log_prob(p, COUNTS), stats.multinomial.logpmf(COUNTS, totals, p)
    )
    expected = stats.dirichlet_multinomial.logpmf(COUNTS, ALPHA, totals)
    assert_allclose(conjugate.log_evidence(ALPHA, COUNTS), expected, rtol=1e-12, atol=1e-14)
    expected = [stats.dirichlet.cov(row) for row in shapes]
    assert_allclose(conjugate.posterior_covariance(ALPHA, COUNTS), expected, rtol=1e-13)
    expected = stats.beta.interval(0.9, shapes, shapes.sum(axis=1, keepdims=True) - shapes)
    assert_allclose(conjugate.credible_interval(ALPHA, COUNTS, level=0.9), expected, rtol=1e-11)


def test_mode():
    modes = conjugate.posterior_mode([[1, 1, 1], [0.5, 0.5, 0.5]], [3, 0, 7])
    assert_allclose(modes, [[0.3, 0, 0.7], [2.5 / 9, 0, 6.5 / 9]])
    assert np.isnan(conjugate.posterior_mode(0.5, [0, 0])).all()


def test_draws_follow_the_posterior():
    draws = np.asarray(conjugate.sample_posterior(jax.random.key(0), ALPHA, COUNTS[:2], n=4000))
    assert draws.shape == (4000, 2, 3)
    assert_allclose(draws.sum(axis=-1), 1)
    assert stats.kstest(draws[:, 0, 0], stats.beta(3.5, 12).cdf).pvalue > 0.01
    assert stats.kstest(draws[:, 1, 2], stats.beta(3, 2.5).cdf).pvalue > 0.01


def test_successes_and_trials_broadcast():
    assert_array_equal(conjugate.update(1, successes=[2, 5], trials=5), [[3, 4], [6, 1]])
    assert_allclose(conjugate.mle(successes=1, trials=[2, 4]), [[0.5, 0.5], [0.25, 0.75]])


def test_mixture_update_and_prediction_equal_quadrature():
    def moment(power):
        def integrand(p):
            density = PRIOR.weights @ stats.beta.pdf(p, *PRIOR.params[:, 0].T)
            return p**power * density * stats.binom.pmf(21, 30, p)

        return integrate.quad(integrand, 0, 1, epsrel=1e-12)[0]

    evidence = conjugate.log_predictive(PRIOR, successes=21, trials=30)
    assert_allclose(evidence, np.log(moment(0)), rtol=1e-10)
    posterior = conjugate.update_mixture(PRIOR, [21, 9])
    mean, variance = moment(1) / moment(0), moment(2) / moment(0) - (moment(1) / moment(0)) ** 2
    assert_allclose(posterior.weights @ stats.beta.mean(*posterior.params[:, 0].T), mean)
    assert_allclose(conjugate.effective_sample_size(posterior), mean * (1 - mean) / variance - 1)


counts_of_three = st.lists(st.integers(0, 10_000), min_size=3, max_size=3).map(np.array)


@given(counts_of_three, counts_of_three)
def test_two_updates_equal_one(first, second):
    weights = conjugate.update_mixture(conjugate.update_mixture(PARTS, first), second).weights
    assert_allclose(weights, conjugate.update_mixture(PARTS, first + second).weights, rtol=1e-8)


@given(st.integers(0, 40))
def test_the_predictive_distribution_sums_to_one(trials):
    successes = np.minimum(np.arange(41), trials)
    masses = np.exp(conjugate.log_predictive(PRIOR, successes=successes, trials=trials))
    assert_allclose(masses[: trials + 1].sum(), 1, rtol=1e-12)


def test_batches_of_mixtures():
    batch = conjugate.update_mixture(PARTS, COUNTS)
    mapped = jax.vmap(conjugate.update_mixture, (None, 0))(PARTS, COUNTS)
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-12, strict=True), batch, mapped)
    assert_allclose(batch.weights[1], PARTS.weights)
    expected = [
        weights @ stats.dirichlet_multinomial.pmf([1, 2, 0], np.asarray(shapes), 3)
        for weights, shapes in zip(np.asarray(batch.weights), batch.params, strict=True)
    ]
    assert_allclose(np.exp(conjugate.log_predictive(batch, [1, 2, 0])), expected, rtol=1e-12)
    assert conjugate.add_vague_component(batch).params.shape == (4, 3, 3)
    singles = Mixture(Dirichlet(), np.ones((4, 1)), (ALPHA + COUNTS)[:, None])
    assert_allclose(conjugate.effective_sample_size(singles), (ALPHA + COUNTS).sum(axis=1))


def test_a_posterior_can_be_a_scan_carry_in_single_precision():
    prior = jax.tree.map(np.float32, PRIOR)
    trials = np.array([[5, 7], [7, 11]])
    for x64 in (False, True):
        with jax.enable_x64(x64):
            final, _ = jax.lax.scan(lambda m, n: (conjugate.update_mixture(m, n), 0), prior, trials)
        assert final.weights.dtype == np.float32
        assert_allclose(final.weights, [0.99715, 0.00285], atol=5e-6)


def test_float64_levels_and_weights_keep_their_complements_in_single_precision():
    def interval(alpha):
        return conjugate.credible_interval(alpha, successes=59, trials=5e7, level=1 - 1e-9)

    expected = stats.beta.interval(1 - 1e-9, 60, 5e7 - 58)
    with jax.enable_x64(False), jax.debug_nans():
        for low, high in interval(1.0), jax.jit(interval)(1.0):
            assert low.dtype == np.float32
            assert_allclose([low[0], high[0]], expected, rtol=1e-5)
        weights = conjugate.add_vague_component(PRIOR, weight=1 - 1e-9).weights
    assert_allclose(weights, [1e-10, 9e-10, 1], rtol=1e-6)


@pytest.mark.parametrize("x64", [False, True])
def test_a_few_failures_in_many_trials_survive_single_precision(x64):
    def update(successes=10**9, trials=10**9 + 3):
        return conjugate.update(np.ones(2, np.float32), successes=successes, trials=trials)

    with jax.enable_x64(x64):
        traced = jax.jit(update)
        for shapes in update(), traced(10**9), traced(trials=10**9 + 3), traced(10**9, 10**9 + 3):
            assert_array_equal(shapes, np.float32([1e9, 4]), strict=True)
        with pytest.raises(ValueError, match="got -1 at"):
            update(10**9 + 4)


def test_multinomial_probabilities_of_extreme_chances_in_single_precision():
    p, counts = np.array([[1 - 1e-9, 1e-9], [1, 1e-60]]), np.array([[5e8, 2], [7, 3]])
    with mpmath.workdps(40):
        expected = [
            float(mpmath.log(mpmath.binomial(m + n, n) * mpmath.mpf(u) ** m * mpmath.mpf(v) ** n))
            for u, v, m, n in np.c_[p, counts].tolist()
        ]
    with jax.enable_x64(False), jax.debug_nans():
        found = conjugate.multinomial_log_prob(p, counts)
    assert found.dtype == np.float32
    assert_allclose(found, expected, rtol=1e-5)


def test_vague_component_and_predictive_family():
    percent = Mixture(Beta(), [1, 9], PRIOR.params, bounds=(0, 100))
    robust = conjugate.add_vague_component(percent, weight=0.5, alpha=[0.5, 2])
    assert_allclose(robust.weights, [0.05, 0.45, 0.5])
    assert_array_equal(robust.params, [*PRIOR.params, [[0.5, 2]]])
    assert_array_equal(robust.cells.bounds, [[0, 100]])
    future = conjugate.predictive(robust)
    assert (future.family, future.cells.bounds.tolist()) == (BetaBinomial(), [[0, 1]])
    assert conjugate.predictive(PARTS).family == DirichletMultinomial()


def test_results_and_estimators_stand_for_their_mixture():
    result = FitResult(*[None] * len(FitResult._fields))._replace(mixture=PRIOR)
    selection = Selection(*[None] * len(Selection._fields))._replace(best=result)
    estimator = BetaMixture(2)
    with pytest.raises(ValueError, match="no mixture_"):
        conjugate.predictive(estimator)
    with pytest.raises(TypeError, match="fitted estimator; got <class 'list'>"):
        conjugate.predictive([1, 2])
    estimator.mixture_ = PRIOR
    for model in result, selection, estimator:
        posterior = conjugate.update_mixture(model, successes=12, trials=30)
        assert_allclose(posterior.weights, [0.99715, 0.00285], atol=5e-6)
        expected = PRIOR.weights @ stats.betabinom.pmf(21, 30, *PRIOR.params[:, 0].T)
        assert_allclose(np.exp(conjugate.log_predictive(model, [21, 9])), expected)
        assert_array_equal(conjugate.predictive(model).params, PRIOR.params)
        assert_allclose(conjugate.add_vague_component(model).weights, [0.08, 0.72, 0.2])
        assert conjugate.effective_sample_size(model) == conjugate.effective_sample_size(PRIOR)
        with pytest.raises(TypeError, match="use update_mixture"):
            conjugate.update(model, [1, 2])


def test_gradients():
    by_p = jax.jit(jax.grad(conjugate.multinomial_log_prob))(np.array([0.25, 0, 0.75]), COUNTS[0])
    assert_allclose(by_p, [12, 0, 28 / 3])
    by_alpha = jax.jit(jax.grad(conjugate.log_evidence))(ALPHA, COUNTS[0])
    evidence = [
        stats.dirichlet_multinomial.logpmf(COUNTS[0], ALPHA + h * np.eye(3), 10)
        for h in (1e-5, -1e-5)
    ]
    assert_allclose(by_alpha, np.subtract(*evidence) / 2e-5, rtol=1e-7)


def test_an_invalid_traced_member_is_nan_alone():
    counts = np.array([[1, 3], [-1, 3], [np.inf, 0]])
    means = jax.jit(conjugate.posterior_mean)(np.ones(2), counts)
    assert_allclose(means, [[1 / 3, 2 / 3], [np.nan] * 2, [np.nan] * 2])
    weights = jax.jit(conjugate.update_mixture)(PRIOR, counts).weights
    assert_array_equal(np.isnan(weights).all(axis=1), [False, True, True])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: conjugate.update(1, [[1, 2], [3, -4]]), r"≥ 0; got -4 at index \[1, 1\]"),
        (lambda: conjugate.update(1, [np.nan, 1]), "finite"),
        (lambda: conjugate.update([1, 0], [1, 2]), "alpha must be positive"),
        (lambda: conjugate.update(-1, [1, 2]), "alpha must be positive"),
        (lambda: conjugate.update(ALPHA, [1, 2]), "3 classes, but counts has 2"),
        (lambda: conjugate.update(np.ones((2, 3)), COUNTS), "do not broadcast"),
        (lambda: conjugate.update(1, 5), "at least 2 classes"),
        (lambda: conjugate.update(1, successes=30, trials=12), "trials − successes"),
        (lambda: conjugate.mle(COUNTS), r"positive total count; got 0 at index \[1\]"),
        (lambda: conjugate.log_evidence(1, [0.2, 0.8]), "whole numbers"),
        (lambda: conjugate.multinomial_log_prob([0.5, 0.6], [1, 2]), "sum to 1; got 1.1"),
        (lambda: conjugate.credible_interval(1, [1, 2], level=95), r"level must lie in \[0, 1\]"),
        (lambda: conjugate.jeffreys(1), "integer ≥ 2"),
        (lambda: conjugate.update_mixture(PARTS, successes=1, trials=2), "3 classes"),
        (lambda: conjugate.add_vague_component(PRIOR, weight=2), "weight must lie"),
        (lambda: conjugate.add_vague_component(PRIOR, alpha=ALPHA), "the mixture has 2"),
        (lambda: conjugate.predictive(Mixture(MultivariateBeta(), [1], [[1, 2]])), "conjugate"),
        (lambda: conjugate.predictive(Mixture(Beta(), [1], np.ones((1, 2, 2)))), "one-column"),
        (lambda: conjugate.predictive(Mixture(Beta(), [1], [[[1, 2]]], bounds=(0, 5))), "bounds"),
    ],
)
def test_bad_values(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize(
    "options", [{}, {"successes": 1}, {"counts": [1, 2], "successes": 1, "trials": 2}]
)
def test_counts_are_given_one_way(options):
    with pytest.raises(TypeError, match="either counts"):
        conjugate.update(1, **options)


@pytest.mark.parametrize(("x64", "tolerance"), [(False, 3e-3), (True, 1e-9)])
def test_multinomial_probabilities_keep_their_digits_at_any_total(x64, tolerance):
    rng = np.random.default_rng(0)
    p, totals = rng.dirichlet([0.3, 1, 5], 40), 10 ** (np.arange(40) % 10)
    counts = rng.multinomial(totals, p)

    def exact(shares, row):
        terms = (
            n * mpmath.log(mpmath.mpf(share) / mpmath.fsum(shares)) - mpmath.loggamma(n + 1)
            for share, n in zip(shares, row, strict=True)
        )
        return float(mpmath.loggamma(sum(row) + 1) + mpmath.fsum(terms))

    with mpmath.workdps(40), jax.enable_x64(x64):
        expected = list(map(exact, p.tolist(), counts.tolist(), strict=True))
        assert_allclose(conjugate.multinomial_log_prob(p, counts), expected, atol=tolerance)
