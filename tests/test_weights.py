"""Sample weights as frequencies and as relative weights."""

import numpy as np
import pytest
from scipy import stats

import betajax as bj
from tests.helpers import KEY, THREE, assert_recovers, beta_log_prob, draw

X = draw(THREE, 1000)
RELATIVE = np.random.default_rng(0).uniform(0.2, 1.8, 1000)
KISH = RELATIVE.sum() ** 2 / (RELATIVE**2).sum()


def test_whole_numbers_are_frequencies():
    x, weights = np.array([0.1, 0.2, 0.7, 0.9, np.inf]), [3, 1, 1, 2, 0]
    weighted, repeated = (
        bj.fit(KEY, x, 1, sample_weight=weights),
        bj.fit(KEY, np.repeat(x, weights), 1),
    )
    assert_recovers(weighted.mixture, repeated.mixture, shapes=1e-10, weights=1e-10)
    assert weighted.log_likelihood == pytest.approx(repeated.log_likelihood)


@pytest.mark.parametrize("total", [1, 1e9])
def test_the_scale_of_relative_weights_changes_nothing(total):
    weights = total * RELATIVE / RELATIVE.sum()
    whole, scaled = (bj.fit(KEY, X, 3, sample_weight=w) for w in (RELATIVE, weights))
    assert_recovers(scaled.mixture, whole.mixture, shapes=1e-4, weights=1e-5)
    assert scaled.log_likelihood / total == pytest.approx(whole.log_likelihood / RELATIVE.sum())
    assert bj.select(KEY, X, range(1, 9), sample_weight=weights).n_components == 3
    errors = [bj.standard_errors(whole.mixture, X, sample_weight=w) for w in (RELATIVE, weights)]
    np.testing.assert_allclose(errors[0].params, errors[1].params, rtol=1e-8)


def test_relative_weights_count_as_kishs_effective_sample_size():
    scores = beta_log_prob(THREE, X)
    expected = 14 * np.log(KISH) - 2 * KISH * np.average(scores, weights=RELATIVE)
    assert bj.criteria(THREE, X, sample_weight=RELATIVE).bic == pytest.approx(expected)


def test_weight_kind_overrides_the_rule():
    scores = beta_log_prob(THREE, X)
    counted = bj.criteria(THREE, X, sample_weight=RELATIVE, weight_kind="frequency")
    assert counted.bic == pytest.approx(14 * np.log(RELATIVE.sum()) - 2 * RELATIVE @ scores)
    equal = bj.criteria(THREE, X, sample_weight=np.full(1000, 7), weight_kind="relative")
    assert equal.bic == pytest.approx(14 * np.log(1000) - 2 * scores.sum())
    with pytest.raises(ValueError, match="weight_kind must be one of"):
        bj.fit(KEY, X, 3, weight_kind="survey")


def test_an_estimator_describes_its_weighted_fit():
    x, weights = np.array([[0.1], [0.2], [0.35], [0.5], [0.7]]), [40, 30, 20, 5, 5]
    model = bj.BetaMixture(resolution=0).fit(x, sample_weight=weights)
    repeated = np.repeat(x, weights)
    shapes = stats.beta.fit(repeated, floc=0, fscale=1)[:2]
    bic = 2 * np.log(100) - 2 * stats.beta.logpdf(repeated, *shapes).sum()
    assert model.bic(x) == model.bic(x, weights) == pytest.approx(bic)
    assert "BIC -115.99" in model.summary(x)
    for question in model.summary, model.bic:
        with pytest.raises(ValueError, match="not its rows in the same order"):
            question(x[::-1])
    assert model.bic(x / 2) == pytest.approx(bj.criteria(model.mixture_, x / 2).bic)


def test_partial_fit_forgets_the_weights_of_an_earlier_batch():
    model = bj.BetaMixture(3, random_state=0).fit(X, sample_weight=RELATIVE).partial_fit(X)
    assert model.bic(X) == pytest.approx(14 * np.log(1000) - 2 * model.score_samples(X).sum())


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_weights_of_extreme_scale(scale):
    whole = bj.fit(KEY, X, 3, sample_weight=RELATIVE).mixture
    found = bj.fit(KEY, bj.Chunks([(X, scale * RELATIVE)]), 3, weight_kind="relative").mixture
    assert_recovers(found, whole, shapes=0.01, weights=1e-3)
    with pytest.raises(ValueError, match="do not fit in float32"):
        bj.online_step(THREE, None, np.float32(X), sample_weight=scale * RELATIVE)
