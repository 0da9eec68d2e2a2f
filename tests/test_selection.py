"""The criteria, and the sweep over the number of components."""

import math

import jax
import numpy as np
import pytest
from scipy import special, stats

import betajax as bj
from tests.helpers import KEY, THREE, beta_log_prob, draw


def test_criteria_follow_their_formulas():
    x, n, k, p = draw(THREE, 1000), 1000, 3, 14
    likelihood, a = beta_log_prob(THREE, x).sum(), THREE.params
    total, trigamma = a.sum(axis=-1), special.polygamma(1, a)
    fisher = (n * THREE.weights[:, None]) ** 2 * trigamma.prod(axis=-1)
    fisher *= 1 - special.polygamma(1, total) * (1 / trigamma).sum(axis=-1)
    prior = 1 / (total**2 * np.log(1e8))
    length = -likelihood + np.log1p(fisher / (prior**2 * 144)).sum() / 2 + p / 2
    length += ((k - 1) * np.log(n / 12) - np.log(THREE.weights).sum()) / 2
    length -= math.log(math.factorial(k - 1) * math.factorial(k))
    bic = p * np.log(n) - 2 * likelihood
    entropy = stats.entropy(bj.responsibilities(THREE, x), axis=1).sum()
    expected = [length, bic, 2 * p - 2 * likelihood, bic + 2 * entropy]
    np.testing.assert_allclose(bj.criteria(THREE, x)[:4], expected, rtol=1e-10)
    doubled = bj.criteria(THREE, x[:500], sample_weight=np.full(500, 2))
    np.testing.assert_allclose(doubled, bj.criteria(THREE, np.tile(x[:500], (2, 1))))


@pytest.mark.slow
def test_message_length_finds_the_true_number_of_separated_components():
    right = []
    for seed in range(20):
        rng, k = np.random.default_rng(seed), 1 + seed % 5
        means = np.stack([rng.permutation(np.linspace(0.1, 0.9, 5))[:k] for _ in range(2)], axis=1)
        truth = bj.Mixture(bj.Beta(), rng.uniform(1, 3, k), 60 * np.stack([means, 1 - means], -1))
        chosen = bj.select(KEY, draw(truth, 1000, seed), range(1, 9))
        right.append(chosen.n_components == k)
    assert np.mean(right) >= 0.9


def test_select_reports_every_candidate_as_fit_would():
    x = draw(THREE, 1000)
    chosen = bj.select(KEY, x, [8, 3, 1], criterion="bic")
    assert (chosen.n_components, chosen.candidates) == (3, (8, 3, 1))
    assert [result.mixture.n_components for result in chosen.fits] == [8, 3, 1]
    assert chosen.best.log_likelihood == pytest.approx(
        float(bj.fit(KEY, x, 3).log_likelihood), abs=2e-3
    )
    np.testing.assert_allclose(np.array(chosen.criteria)[:, 1], bj.criteria(chosen.best.mixture, x))
    with pytest.raises(ValueError, match="criterion"):
        bj.select(KEY, x, [1], criterion="luck")


@pytest.mark.slow
def test_cross_validation_finds_the_true_number_on_folds_that_follow_the_key():
    x, keys = draw(THREE, 1000), [KEY, KEY, jax.random.key(1)]
    chosen = bj.select(KEY, x, [1, 2, 3, 8], criterion="cv")
    assert chosen.n_components == 3
    assert 0 < chosen.cv[2] + chosen.best.log_likelihood < 40
    # One component has one maximum, so only the folds can differ.
    first, again, other = (bj.select(key, x, [1, 8], criterion="cv").cv[0] for key in keys)
    assert first == again != pytest.approx(other, abs=1e-3)


def test_an_estimator_keeps_the_prior_of_laplaces_criterion():
    x = draw(THREE, 1000)
    model = bj.BetaMixture("auto", criterion="laplace", random_state=0).fit(x)
    expected = bj.standard_errors(model.mixture_, x, shape_prior=(0.1, 0.1))
    np.testing.assert_allclose(model.standard_errors(x).params, expected.params)
    assert model.criteria(x).laplace == pytest.approx(model.selection_.criteria.laplace.min())
