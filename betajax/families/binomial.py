"""Independent binomial distributions, one per column."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.families.beta import Beta
from betajax.families.core.draws import draw_counts
from betajax.families.counts.encoders import PairEncoder, Table
from betajax.families.protocols import Charges, ColumnCosts, Costs, Family, Prior
from betajax.runtime.arrays import dot
from betajax.runtime.tracing import AnyArray, PyTree, certainly
from betajax.special import betaln
from betajax.special.gamma import log_ways

_POINT_CONCENTRATION = 1e15
"""A Beta distribution this narrow stands for one probability, in tails and moments."""


class BinomialEncoder(PairEncoder):
    """Reads successes and failures, with the binomial coefficients as the offset."""

    def features(self, x: Array, encoding: Encoding) -> tuple[Table, Array]:
        """Return the table, and the sum of each row's log binomial coefficients."""
        table = super().features(x, encoding)[0]
        return table, log_ways(x[..., 1] + 1, x[..., 0]).sum(axis=1)


class BinomialCosts(ColumnCosts):
    """Costs from the Fisher information, which grows with the trials and not with the rows."""

    def curvature(self, features: Table, responsibilities: Array) -> Array:
        """Count each component's trials in each column, (K, d)."""
        return dot(responsibilities, features.totals.T)

    def by_column(self, counts: Array, curvature: Array, prior: Prior) -> Charges:
        """Use Jeffreys's prior for the message length, and the fit's prior for Laplace's."""
        # The Hessian over the logit is (n + 2s)·p·q, and the prior's density is (p·q)^s / B(s, s).
        log_pq = _logs(self.params).sum(axis=-1)
        laplace = (jnp.log((curvature + 2 * prior.shape) / (2 * math.pi)) + log_pq) / 2
        laplace += betaln(prior.shape, prior.shape) - prior.shape * log_pq
        message = jnp.log1p(math.pi**2 * curvature / 12) / 2
        tried = curvature.sum(axis=0, keepdims=True) > 0
        return Charges(tried.astype(counts.dtype), message, jnp.where(tried, laplace, 0))


class Binomial(Family):
    """Successes and failures in d independent columns, with no overdispersion.

    `x` has shape (N, d, 2), or (N, 2) for one column. `params` holds the probabilities of success,
    (K, d). ``shape_prior=(s, r)`` adds s successes and s failures to each of them.
    """

    encoder = BinomialEncoder("Binomial")
    weak_shape_prior = (0.1, 0.1)

    def n_columns(self, params: AnyArray, batch_rank: int = 0) -> int:
        """Return the width of the data, or raise `ValueError` if `params` are invalid."""
        if params.ndim != batch_rank + 2 or certainly(lambda p: (p < 0) | (p > 1), params):
            raise ValueError(f"params of Binomial must be probabilities, (K, d); got {params}.")
        return params.shape[-1]

    def can_choose_columns(self) -> bool:
        """Confirm it."""
        return True

    def param_ranges(self, params: Array) -> PyTree:
        """Return the limits of a probability."""
        return 0, 1

    def to_coordinates(self, params: Array) -> Array:
        """Return the logits."""
        return -jnp.diff(_logs(params))[..., 0]

    def from_coordinates(self, coordinates: Array) -> Array:
        """Return the probabilities with these logits."""
        return _clip(jax.nn.sigmoid(coordinates))

    def free_coordinates(self, params: Array, cells: Cells, sums: PyTree = None) -> Array:
        """Tell which probabilities are neither 0 nor 1, as far as a fit can tell."""
        return jnp.abs(self.to_coordinates(params)) < -0.9 * math.log(np.finfo(params.dtype).eps)

    def natural(self, params: Array, cells: Cells) -> Array:
        """Return log p and log(1 − p), whose statistics are the successes and the failures."""
        return _logs(params)

    def log_densities(self, coefficients: Array, features: Table) -> Array:
        """Return the log-probabilities less the offset, (K, B)."""
        return jnp.tensordot(coefficients, features.counts, precision="highest")

    def maximise(self, params: Array, sums: Array, cells: Cells, prior: Prior) -> Array:
        """Return the proportions of successes. A column without trials keeps its probability."""
        trials = sums.sum(axis=-1) + 2 * prior.shape
        fitted = (sums[..., 0] + prior.shape) / jnp.where(trials > 0, trials, 1)
        return jnp.where(_is_tried(sums) & (trials > 0), _clip(fitted), params)

    def pool(self, params: Array, sums: Array, cells: Cells, prior: Prior) -> Array:
        """Give a component without trials in a column the proportion of that whole column."""
        whole = sums.sum(axis=0, keepdims=True) + 0.5
        return jnp.where(_is_tried(sums), params, whole[..., 0] / whole.sum(axis=-1))

    def start(
        self, features: Table, responsibilities: Array, weights: Array, encoding: Encoding
    ) -> Array:
        """Add half a success and half a failure, since EM never leaves a probability of 0 or 1."""
        sums = jnp.tensordot(responsibilities, features.counts, (1, 2), precision="highest") + 0.5
        return sums[..., 0] / sums.sum(axis=-1)

    def log_prior(self, params: Array, cells: Cells, prior: Prior) -> Array:
        """Return the log-density of the logits under Beta(s, s), up to a constant."""
        return prior.shape * _logs(params).sum(axis=(1, 2))

    def costs(self, params: Array, encoding: Encoding) -> Costs:
        """Charge by the number of trials."""
        return BinomialCosts(self, params, encoding)

    def marginal_shapes(self, params: Array) -> Array:
        """Return Beta distributions that are points, for which the beta-binomial is binomial."""
        return _POINT_CONCENTRATION * jnp.stack([_clip(params), 1 - _clip(params)], axis=-1)

    def concentrations(self, params: Array) -> Array:
        """Return NaN, since the probabilities do not vary."""
        return jnp.full_like(params, jnp.nan)

    def cross_covariances(self, params: Array) -> float:
        """Return 0, since the columns are independent."""
        return 0.0

    def latent(self, params: Array) -> tuple[Family, Array]:
        """Return `Beta` components that are points at the probabilities."""
        return Beta(), self.marginal_shapes(params)

    def sample(self, key: Array, params: Array, total_count: Array | None) -> Array:
        """Draw one row of counts from each of the components in `params`."""
        return draw_counts(key, jnp.stack([params, 1 - params], axis=-1), total_count)


def _is_tried(sums: Array) -> Array:
    """Tell where a component has half a trial, or is so small that no column has many more."""
    trials = sums.sum(axis=-1)
    return trials >= jnp.minimum(0.5, 0.6 * trials.max(axis=1, keepdims=True))


def _clip(probabilities: Array) -> Array:
    """Keep both logarithms finite."""
    eps = float(np.finfo(probabilities.dtype).eps)
    return jnp.clip(probabilities, eps**2, 1 - eps)


def _logs(probabilities: Array) -> Array:
    return jnp.stack([jnp.log(_clip(probabilities)), jnp.log1p(-_clip(probabilities))], axis=-1)
