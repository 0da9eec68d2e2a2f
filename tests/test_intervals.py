"""Data that is known only within limits, against SciPy and mpmath."""

import jax
import mpmath
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import optimize, special, stats

import betajax as bj
from betajax.families.core.interval_integral import log_interval_integral
from tests.helpers import KEY

EDGES = np.array([0, 0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 1])
COUNTS = np.array([108, 273, 820, 530, 224, 44, 1])
BINS = bj.Intervals(EDGES[:-1], EDGES[1:])
LOW = np.array([[0, 20], [30, 5], [np.nan, 60], [0, 100]])
HIGH = np.array([[10, 90], [30, 100], [np.nan, 60], [100, 100]])
MARGINS = np.array([[0.8, 2], [3, 0.6]])
integrate = jax.jit(log_interval_integral)


@given(st.integers(0, 2**31))
def test_the_integral_holds_for_any_shapes_and_limits(seed):
    rng = np.random.default_rng(seed)
    a, b = 10 ** rng.uniform(-1.5, 2.5, 2)
    low, high = np.sort(special.expit(rng.normal(size=2) * rng.choice([0.01, 1, 8])))
    low, high = low * (rng.random() > 0.3), high ** (rng.random() > 0.3)
    with mpmath.workdps(400):
        expected = mpmath.log(mpmath.betainc(a, b, low, high))
    assert integrate(a, b, low, high) == pytest.approx(float(expected), abs=1e-4)


def test_intervals_have_probabilities_and_values_have_densities():
    mixture = bj.Mixture(bj.Beta(), [1.0], [MARGINS], bounds=(0, 100))
    margins = stats.beta(*MARGINS.T, scale=100)
    terms = np.where(LOW == HIGH, margins.pdf(LOW), margins.cdf(HIGH) - margins.cdf(LOW))
    found = bj.log_prob(mixture, bj.Intervals(LOW, HIGH))
    assert_allclose(found[:3], np.nansum(np.log(terms[:3]), axis=1), atol=1e-6)
    assert found[3] == pytest.approx(bj.log_prob(mixture, [[np.nan, 100]])[0])


@pytest.mark.parametrize(
    ("low", "high", "fault"),
    [
        ([0.1, 0.5], [0.2, 0.4], "Row 1, column 0 holds 0.5, a lower limit that is above"),
        ([0.1, 0.5], [0.2, 4], "Row 1, column 0 holds 4, which is outside"),
        ([np.nan, 0.5], [0.2, 0.6], "Row 0, column 0 holds NaN, but its other limit"),
        ([0.1, 0.5], [0.2], "same shape"),
    ],
)
def test_invalid_limits_are_named(low, high, fault):
    with pytest.raises(ValueError, match=fault):
        bj.fit(KEY, bj.Intervals(low, high), 1)


def test_what_cannot_take_intervals_says_so():
    with pytest.raises(ValueError, match=r"Dirichlet\(\) does not take Intervals"):
        bj.fit(KEY, BINS, 1, family=bj.Dirichlet())
    with pytest.raises(TypeError, match="cannot take Intervals"):
        bj.fit(KEY, bj.Chunks([BINS]), 1)


@pytest.mark.slow
def test_unequal_bins_reach_the_maximum_and_choose_one_component():
    def loss(logs):
        return -COUNTS @ np.log(np.diff(stats.beta.cdf(EDGES, *np.exp(logs))))

    best = optimize.minimize(loss, [0, 0], method="Nelder-Mead")
    frames = (pd.DataFrame({"share": 100 * end}) for end in (BINS.low, BINS.high))
    X = bj.Intervals(*frames)
    model = bj.BetaMixture("auto", bounds=(0, 100), random_state=0).fit(X, sample_weight=COUNTS)
    assert model.mixture_.family == bj.Beta()
    assert_allclose(model.shapes_, [[np.exp(best.x)]], rtol=1e-3)
    assert model.log_likelihood_ == pytest.approx(-best.fun, abs=0.01)
    assert model.score(X, sample_weight=COUNTS) == pytest.approx(-best.fun / 2000, abs=1e-5)
    assert "share: 2,000 in intervals" in model.summary(X)
    traced = jax.jit(lambda bins: bj.fit(KEY, bins, 1, sample_weight=COUNTS))(BINS)
    assert_allclose(traced.mixture.params, model.shapes_, rtol=1e-3)


@pytest.mark.slow
def test_clusters_are_found_below_a_limit_of_detection():
    truth = bj.Mixture(bj.Beta(), [0.4, 0.6], [[[0.9, 12]], [[8, 4]]])
    x = np.asarray(bj.sample(KEY, truth, 4000)[0], np.float32)
    censored = bj.Intervals(np.where(x < 0.05, 0, x), np.maximum(x, 0.05))
    mixture = bj.fit(KEY, censored, 2).mixture
    assert mixture.params.dtype == np.float32
    assert_allclose(mixture.params, truth.params, rtol=0.15)


@pytest.mark.slow
def test_the_copula_gives_a_box_its_probability():
    correlation = np.array([[1, 0.6], [0.6, 1]])
    params = bj.CopulaBeta.Params([MARGINS], [correlation])
    mixture, margins = bj.Mixture(bj.CopulaBeta(), [1.0], params), stats.beta(*MARGINS.T)
    low, high = special.ndtri(margins.cdf([LOW / 100, HIGH / 100]))
    densities = margins.pdf(LOW / 100)
    expected = [
        stats.multivariate_normal(cov=correlation).cdf(high[0], lower_limit=low[0]),
        densities[1, 0] * stats.norm.sf(low[1, 1], 0.6 * low[1, 0], 0.8),
        densities[2, 1],
    ]
    found = bj.log_prob(mixture, bj.Intervals(LOW / 100, HIGH / 100))
    assert_allclose(found[:3], np.log(expected), atol=2e-3)

    places = np.searchsorted(EDGES, bj.sample(KEY, mixture, 200_000)[0]).clip(1)
    binned = bj.Intervals(EDGES[places - 1], EDGES[places])
    fitted = bj.fit(KEY, binned, 1, family=bj.CopulaBeta()).mixture
    jax.tree.map(lambda *pair: assert_allclose(*pair, rtol=0.02), fitted.params, mixture.params)
