"""A family written against the protocols: rows of two arrays, and a parameter that is shared."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize, special, stats

import betajax as bj
from betajax.data.validation import Rule
from betajax.families.protocols import Encoder
from tests.helpers import KEY


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Rows:
    values: np.ndarray
    codes: np.ndarray

    shape = property(lambda self: (len(self.values), 2))
    dtype = property(lambda self: self.values.dtype)


class ValueAndCode(Encoder):
    """The code is the number of measurements of which the value is the mean."""

    padding = Rows(0.0, 1)

    def arrange(self, x):
        return Rows(x[:, 0], x[:, 1].astype(np.int32))

    def to_unit_scale(self, x, cells):
        return x

    def rules(self, x, cells, flags):
        return [Rule((x.codes < 1)[:, None], "which is no code.", x.codes[:, None])]

    def features(self, x, encoding):
        n = x.codes.astype(x.dtype)
        powers = jnp.stack([n * x.values**2, n * x.values, n, jnp.ones_like(n)])
        return powers, jnp.log(n / (2 * np.pi)) / 2

    def embed(self, features, weights, encoding):
        return features[1:2] / features[2:3]


class Params(NamedTuple):
    means: np.ndarray
    variances: np.ndarray


class CommonVariance(bj.Family):
    encoder = ValueAndCode("CommonVariance")

    def n_columns(self, params, batch_rank=0):
        return 2

    def to_coordinates(self, params):
        return Params(params.means, jnp.log(params.variances.mean(keepdims=True)))

    def from_coordinates(self, coordinates):
        means, log_variance = coordinates
        return Params(means, jnp.broadcast_to(jnp.exp(log_variance), means.shape))

    def natural(self, params, cells):
        m, v = params
        return jnp.stack([-1 / (2 * v), m / v, -(m**2) / (2 * v), -jnp.log(v) / 2], axis=1)

    def log_densities(self, coefficients, features):
        return coefficients @ features

    def maximise(self, params, sums, cells, prior):
        squares, totals, sizes, counts = (sums + 1e-12).T
        variance = (squares - totals**2 / sizes).sum() / counts.sum()
        return Params(totals / sizes, jnp.full_like(sizes, variance))

    def start(self, features, responsibilities, weights, encoding):
        return self.maximise(None, responsibilities @ features.T, None, None)

    def means(self, params):
        return jnp.tile(jax.nn.sigmoid(params.means)[:, None], (1, 2))


@pytest.mark.slow
def test_the_fit_is_that_of_a_direct_maximisation():
    rng = np.random.default_rng(0)
    codes = rng.integers(1, 5, 5000)  # Enough rows for blocks and a subsample.
    values = rng.normal(np.where(rng.random(5000) < 0.3, -1, 1), 0.8 / np.sqrt(codes))

    def loss(v):
        logs = stats.norm.logpdf(values[:, None], v[1:3], np.sqrt(v[3] / codes)[:, None])
        return -special.logsumexp(logs, b=[v[0], 1 - v[0]], axis=1).sum()

    limits = [(0.1, 0.9), (-2, 0), (0, 2), (0.1, 2)]
    best = optimize.minimize(loss, [0.3, -1, 1, 0.6], bounds=limits, tol=1e-14)
    x = np.c_[values, codes]
    result = bj.fit(KEY, x, 2, family=CommonVariance(), tol=1e-8)
    np.testing.assert_allclose(result.log_likelihood, -best.fun, atol=1e-5)
    np.testing.assert_allclose(result.mixture.params, [best.x[1:3], best.x[[3, 3]]], atol=1e-4)
    errors = bj.standard_errors(result.mixture, x).params.variances
    assert 0 < errors[0] == errors[1] < 0.05

    x[7, 1] = 0
    with pytest.raises(ValueError, match=r"Row 7.* holds 0, which is no code"):
        bj.fit(KEY, x, 2, family=CommonVariance())
