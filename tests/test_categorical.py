"""The latent class model, against plain EM in NumPy."""

import jax
import numpy as np
import pytest
from scipy.special import logsumexp

import betajax as bj
from tests.helpers import KEY

PROBABILITIES = np.array(
    [
        [[0.8, 0.2, 0], [0.7, 0.2, 0.1], [0.1, 0.9, 0], [0.1, 0.3, 0.6]],
        [[0.1, 0.9, 0], [0.1, 0.2, 0.7], [0.7, 0.3, 0], [0.6, 0.3, 0.1]],
    ]
)
TRUTH = bj.Mixture(bj.Categorical(), [0.4, 0.6], PROBABILITIES)


def log_joint(weights, probabilities, x):
    picked = probabilities[:, np.arange(x.shape[1]), np.nan_to_num(x).astype(int)]
    return np.log(weights)[:, None] + np.log(np.where(np.isnan(x), 1, picked)).sum(axis=2)


@pytest.fixture(scope="module")
def codes():
    x = np.array(bj.sample(KEY, TRUTH, 250)[0])
    return np.where(np.random.default_rng(0).random(x.shape) < 0.1, np.nan, x)


def test_log_prob_leaves_missing_codes_out(codes):
    expected = logsumexp(log_joint(TRUTH.weights, PROBABILITIES, codes), axis=0)
    np.testing.assert_allclose(bj.log_prob(TRUTH, codes), expected, atol=1e-12)


def test_a_new_code_scores_low_and_says_nothing_about_the_component():
    rows = [[np.nan, 0, 1, 2], [2, 0, 1, 2], [7000, 0, 1, 2]]
    scores, shares = bj.log_prob(TRUTH, rows), bj.responsibilities(TRUTH, rows)
    np.testing.assert_allclose(scores[1:], scores[0] + np.log(1e-10))
    np.testing.assert_allclose(shares[1:], shares[np.zeros(2, int)])


def test_draws_have_the_stated_moments():
    x = np.asarray(bj.sample(KEY, TRUTH, 20_000)[0])
    np.testing.assert_allclose(x.mean(axis=0), bj.mean(TRUTH), atol=0.02)
    np.testing.assert_allclose(np.cov(x.T), bj.covariance(TRUTH), atol=0.02)


@pytest.mark.parametrize("value", [-1, 0.5, np.inf, 1000])
def test_what_is_not_a_code_is_refused(value):
    with pytest.raises(ValueError, match=r"Row 1, column 0 holds .*code"):
        bj.fit(KEY, [0, value, 1], 1, family=bj.Categorical())


@pytest.mark.slow
def test_a_fit_is_the_maximum_of_plain_em_and_counts_its_parameters(codes):
    weights, probabilities, marks = TRUTH.weights, PROBABILITIES, codes[..., None] == np.arange(3)
    for _ in range(2000):
        joint = log_joint(weights, probabilities, codes)
        shares = np.exp(joint - logsumexp(joint, axis=0))
        counts = np.einsum("kn,ndl->kdl", shares, marks)
        weights, probabilities = shares.mean(axis=1), counts / counts.sum(axis=2, keepdims=True)
    best = logsumexp(joint, axis=0).sum()

    result = bj.fit(KEY, codes, 2, family=bj.Categorical(), tol=1e-7)
    assert result.status == bj.Status.CONVERGED
    assert result.log_likelihood == pytest.approx(best, abs=1e-4)
    np.testing.assert_allclose(result.mixture.params, probabilities, atol=1e-3)
    assert bj.criteria(result.mixture, codes).aic == pytest.approx(2 * 13 - 2 * best, abs=1e-3)


@pytest.mark.slow
def test_one_component_has_the_errors_of_a_proportion(codes):
    counts = (codes[..., None] == np.arange(3)).sum(axis=0)
    n = counts.sum(axis=1, keepdims=True)
    errors = bj.standard_errors(bj.Mixture(bj.Categorical(), [1], [counts / n]), codes)
    np.testing.assert_allclose(errors.params[0], np.sqrt(counts * (n - counts) / n**3), atol=1e-8)


@pytest.mark.slow
@pytest.mark.extended
def test_a_traced_fit_has_room_for_sixteen_categories(codes):
    fit = jax.jit(lambda x: bj.fit(KEY, x, 2, family=bj.Categorical()))
    eager = bj.fit(KEY, codes, 2, family=bj.Categorical())
    np.testing.assert_allclose(fit(codes).mixture.params[..., :3], eager.mixture.params, atol=0.01)
    assert fit(8 * codes).status == bj.Status.INVALID_INPUT
    wider = bj.fit(KEY, 2 * codes, 2, init=eager.mixture)
    assert wider.log_likelihood == pytest.approx(float(eager.log_likelihood), abs=0.01)
