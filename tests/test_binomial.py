"""The binomial family, against SciPy."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import betajax as bj
from tests.helpers import KEY

TRUTH = bj.Mixture(bj.Binomial(), [0.3, 0.7], [[0.1, 0.6], [0.5, 0.35]])
RNG = np.random.default_rng(0)
TRIALS = RNG.integers(1, 30, (500, 2))
SUCCESSES = RNG.binomial(TRIALS, TRUTH.params[RNG.choice(2, 500, p=TRUTH.weights)])
X = np.stack([SUCCESSES, TRIALS - SUCCESSES], axis=-1).astype(float)


def scipy_log_probs(weights, probabilities):
    logs = stats.binom.logpmf(SUCCESSES[:, None], TRIALS[:, None], probabilities).sum(axis=-1)
    return special.logsumexp(logs + np.log(weights), axis=1)


def test_log_probabilities():
    assert_allclose(bj.log_prob(TRUTH, X), scipy_log_probs(TRUTH.weights, TRUTH.params), 1e-12)


@pytest.mark.slow
def test_the_fit_and_its_errors_are_those_of_a_direct_maximisation():
    def loss(v):
        return -scipy_log_probs([v[0], 1 - v[0]], v[1:].reshape(2, 2)).sum()

    start = np.r_[0.3, TRUTH.params.ravel()]
    best = optimize.minimize(loss, start, bounds=[(0.01, 0.99)] * 5, tol=1e-14)
    steps = 1e-4 * np.eye(5)
    hessian = [
        [(loss(best.x + a + b) - loss(best.x + a - b)) * 2 for a in steps]
        - np.array([loss(best.x - a + b) - loss(best.x - a - b) for a in steps]) * 2
        for b in steps
    ]
    errors = np.sqrt(np.diag(np.linalg.inv(np.array(hessian) / 8e-8)))

    model = bj.BinomialMixture(2, tol=1e-9, random_state=0).fit(SUCCESSES, trials=TRIALS)
    assert_allclose(np.r_[model.weights_[0], model.probabilities_.ravel()], best.x, atol=1e-5)
    assert_allclose(model.bic(SUCCESSES, trials=TRIALS), 2 * best.fun + 5 * np.log(500))
    found = model.standard_errors(SUCCESSES, trials=TRIALS)
    assert_allclose(np.r_[found.weights[0], found.params.ravel()], errors, 1e-3)
    assert "probabilities" in model.summary()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_column_without_successes_converges_to_zero(dtype):
    x = X.astype(dtype)
    x[:, 1, 0] = 0
    result = bj.fit(KEY, x, 2, family=bj.Binomial())
    assert result.status == bj.Status.CONVERGED
    assert (result.mixture.params[:, 1] < 1e-6).all()
    assert_allclose(result.mixture.params[:, 0], [0.1, 0.5], atol=0.03)


def test_laplace_criterion_against_the_exact_evidence():
    totals = X.sum(axis=0)
    mode = bj.Mixture(bj.Binomial(), [1.0], [(totals[:, 0] + 2) / (totals.sum(axis=1) + 4)])
    coefficients = np.log(special.comb(TRIALS, SUCCESSES)).sum()
    evidence = coefficients + (special.betaln(*(totals.T + 2)) - special.betaln(2, 2)).sum()
    assert_allclose(bj.criteria(mode, X, shape_prior=(2, 1)).laplace, -evidence, atol=1e-3)
    assert_allclose(bj.em_step(mode, X, shape_prior=(2, 1))[0].params, mode.params)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-9)])
def test_tails_quantiles_and_moments(dtype, tolerance):
    mixture = jax.tree.map(lambda leaf: leaf.astype(dtype), TRUTH)
    counts = np.arange(41, dtype=dtype)[:, None]
    masses = np.einsum(
        "k,nkd->nd", TRUTH.weights, stats.binom.pmf(counts[..., None], 40, TRUTH.params)
    )
    assert_allclose(bj.cdf(mixture, counts, total_count=40), masses.cumsum(axis=0), tolerance)
    medians = bj.ppf(mixture, dtype(0.5), total_count=40)
    assert_allclose(medians, (masses.cumsum(axis=0) < 0.5).sum(axis=0))
    means = (masses * counts).sum(axis=0)
    assert_allclose(bj.mean(mixture, total_count=40), means, tolerance)
    variances = np.diag(bj.covariance(mixture, total_count=40))
    assert_allclose(variances, (masses * (counts - means) ** 2).sum(axis=0), tolerance)


@pytest.mark.slow
def test_draws_a_traced_fit_and_the_choice_of_k():
    x = bj.sample(KEY, TRUTH, 500, total_count=25)[0]
    assert (x.sum(axis=-1) == 25).all()
    traced = jax.jit(lambda x: bj.fit(KEY, x, 2, family=bj.Binomial()).mixture)(x)
    assert_allclose(traced.params, TRUTH.params, atol=0.03)
    assert bj.select(KEY, x, [1, 2, 3], family=bj.Binomial()).n_components == 2


def test_saving(tmp_path):
    bj.save(tmp_path / "binomial.json", TRUTH)
    jax.tree.map(np.testing.assert_array_equal, bj.load(tmp_path / "binomial.json"), TRUTH)


def test_probabilities_outside_the_unit_interval_are_refused():
    with pytest.raises(ValueError, match="must be probabilities"):
        bj.Mixture(bj.Binomial(), [1], [[1.5]])


@pytest.mark.slow
def test_a_component_without_trials_in_a_column_gets_that_columns_proportion():
    rng = np.random.default_rng(0)
    trials = np.repeat([[60, 40], [60, 0]], 100, axis=0)
    successes = rng.binomial(trials, np.repeat([[0.1, 0.9], [0.9, 0.5]], 100, axis=0))
    result = bj.fit(KEY, np.stack([successes, trials - successes], -1), 2, family=bj.Binomial())
    assert result.status == bj.Status.CONVERGED
    np.testing.assert_allclose(result.mixture.params[:, 1], successes[:, 1].sum() / 4000, atol=1e-3)
