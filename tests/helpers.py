"""Simulated data. Tests share a few shapes, because each new one costs seconds of compilation."""

import jax
import numpy as np
from scipy import stats

import betajax as bj

KEY = jax.random.key(0)
ROUNDED = bj.Mixture(bj.Beta(), [0.45, 0.15, 0.4], [[[0.4, 8]], [[8, 8]], [[10, 0.5]]])
THREE = bj.Mixture(
    bj.Beta(), [0.3, 0.2, 0.5], [[[2, 12], [9, 3]], [[14, 14], [2, 8]], [[10, 2], [6, 5]]]
)
OLKIN_LIU = bj.Mixture(bj.MultivariateBeta(), [0.4, 0.6], [[2, 3, 12], [15, 9, 4]])
SIMPLEX = bj.Mixture(bj.Dirichlet(), [0.4, 0.6], [[2, 10, 4], [12, 3, 5]])


def draw(mixture, n, seed=0):
    """Sample with NumPy alone, so that the data does not depend on the code under test."""
    rng = np.random.default_rng(seed)
    weights = np.asarray(mixture.weights)
    labels = rng.choice(len(weights), n, p=weights / weights.sum())
    shapes = np.asarray(mixture.params)[labels]
    if mixture.family == bj.Beta():
        return rng.beta(shapes[..., 0], shapes[..., 1])
    gammas = rng.gamma(shapes)
    if mixture.family == bj.Dirichlet():
        return gammas / gammas.sum(axis=1, keepdims=True)
    return gammas[:, :-1] / (gammas[:, :-1] + gammas[:, -1:])


def beta_log_prob(mixture, x):
    shapes = np.asarray(mixture.params)
    columns = stats.beta.logpdf(x[:, None], shapes[..., 0], shapes[..., 1])
    return np.logaddexp.reduce(np.nansum(columns, axis=2) + np.log(mixture.weights), axis=1)


def assert_recovers(found, truth, shapes, weights):
    np.testing.assert_allclose(found.params, truth.params, rtol=shapes)
    np.testing.assert_allclose(found.weights, truth.weights, atol=weights)


def is_finite(result):
    leaves = jax.tree.leaves((result.mixture, result.log_likelihood))
    return all(np.isfinite(leaf).all() for leaf in leaves) and (result.mixture.params > 0).all()
