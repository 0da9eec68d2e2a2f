import itertools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import betajax as bj
from tests.helpers import KEY, OLKIN_LIU, SIMPLEX, THREE, beta_log_prob, draw

shapes = st.floats(-1.7, 5).map(lambda power: 10**power)
NODES, WEIGHTS = np.polynomial.legendre.leggauss(80)
NODES, WEIGHTS = (NODES + 1) / 2, WEIGHTS / 2
SQUARE = np.array(list(itertools.product(NODES, NODES)))


def density_on_square(mixture):
    return np.exp(bj.log_prob(mixture, SQUARE)).reshape(80, 80)


@pytest.mark.parametrize("mixture", [THREE, OLKIN_LIU])
def test_density_integrates_to_one(mixture):
    assert WEIGHTS @ density_on_square(mixture) @ WEIGHTS == pytest.approx(1, abs=1e-6)


def test_dirichlet_integrates_to_one_and_matches_scipy():
    s, t = SQUARE.T
    x = np.c_[s, (1 - s) * t, (1 - s) * (1 - t)]
    density = np.exp(bj.log_prob(SIMPLEX, x))
    assert np.outer(WEIGHTS, WEIGHTS).ravel() @ (density * (1 - s)) == pytest.approx(1, abs=1e-10)
    parts = [stats.dirichlet.pdf(x.T, alpha) for alpha in SIMPLEX.params]
    np.testing.assert_allclose(density, SIMPLEX.weights @ parts, rtol=1e-10)


@given(shapes, shapes)
def test_beta_matches_scipy_and_multivariate_beta_in_one_column(a, b):
    x = stats.beta.ppf(np.linspace(0.3, 0.7, 5), a, b).clip(1e-200, 1 - 1e-9)
    expected = stats.beta.logpdf(x, a, b)
    for mixture in (
        bj.Mixture(bj.Beta(), [1], [[[a, b]]]),
        bj.Mixture(bj.MultivariateBeta(), [1], [[a, b]]),
    ):
        np.testing.assert_allclose(bj.log_prob(mixture, x), expected, rtol=1e-9, atol=2e-9)


def test_multivariate_beta_has_beta_margins_and_the_known_value():
    mixture = bj.Mixture(bj.MultivariateBeta(), [0.5, 0.5], [[2, 3, 4]] * 2)
    density = density_on_square(mixture)
    np.testing.assert_allclose(density @ WEIGHTS, stats.beta.pdf(NODES, 2, 4), atol=1e-5)
    np.testing.assert_allclose(WEIGHTS @ density, stats.beta.pdf(NODES, 3, 4), atol=1e-5)
    assert bj.log_prob(mixture, [[0.3, 0.6]])[0] == pytest.approx(0.9586273266107064, abs=1e-13)


def test_responsibilities_and_likelihood_follow_from_the_densities():
    x, weights = draw(THREE, 6400), np.arange(6400.0) % 3
    expected = beta_log_prob(THREE, x)
    np.testing.assert_allclose(bj.log_prob(THREE, x), expected, atol=1e-12)
    first = 0.3 * stats.beta.pdf(x, [2, 9], [12, 3]).prod(axis=1) / np.exp(expected)
    np.testing.assert_allclose(bj.responsibilities(THREE, x)[:, 0], first, atol=1e-12)
    x[0] = 7.0  # Its weight is zero.
    assert bj.log_likelihood(THREE, x, weights) == pytest.approx(weights @ expected)


def test_bounds_put_densities_and_samples_in_the_users_units():
    low, span = np.array([[0.0, -5]]), np.array([[100.0, 10]])
    scaled = bj.Mixture(bj.Beta(), THREE.weights, THREE.params, bounds=[(0, 100), (-5, 5)])
    expected = bj.log_prob(THREE, SQUARE) - np.log(1000)
    np.testing.assert_allclose(bj.log_prob(scaled, low + span * SQUARE), expected, atol=1e-9)
    unit = bj.sample(KEY, THREE, 20_000)[0]
    np.testing.assert_allclose(bj.sample(KEY, scaled, 20_000)[0], low + span * unit)


@pytest.mark.parametrize("mixture", [THREE, OLKIN_LIU, SIMPLEX])
def test_samples_match_an_independent_simulation(mixture):
    x, labels = map(np.asarray, bj.sample(KEY, mixture, 20_000))
    reference = draw(mixture, 20_000)
    np.testing.assert_allclose(np.bincount(labels) / 20_000, mixture.weights, atol=0.015)
    for summary in (lambda v: v[:, 0], lambda v: v[:, 0] - v[:, 1]):
        assert stats.ks_2samp(summary(x), summary(reference)).pvalue > 0.001


def test_traced_rows_are_nan_only_where_invalid():
    x = np.array([[0.2, 0.3], [1.5, 0.3], [0.0, 1.0], [np.nan, 0.4], [np.nan, np.nan]], np.float32)
    scores = jax.jit(bj.log_prob)(THREE, x)
    assert scores.dtype == jnp.float32
    assert np.isfinite(scores).tolist() == [True, False, True, True, True]
    np.testing.assert_allclose(scores[::3], beta_log_prob(THREE, x[::3].astype(float)), rtol=1e-5)
    assert scores[4] == pytest.approx(0, abs=1e-6)


def test_mixture_is_an_immutable_pytree():
    assert pickle.loads(pickle.dumps(THREE)).params.dtype == np.float64
    assert jax.tree.structure(THREE) == jax.tree.structure(THREE.replace(weights=[1, 1, 1]))
    assert len(repr(THREE)) < 200
    with pytest.raises(AttributeError):
        THREE.weights = None
