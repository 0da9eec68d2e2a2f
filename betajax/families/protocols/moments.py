"""The protocol of questions about components: moments, marginals and random draws."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.runtime.tracing import AnyArray, PyTree


class Moments:
    """Optional answers, on the unit scale. For counts they describe the probabilities behind them.

    A family defines those that it can. Asking for another raises `NotImplementedError`.
    """

    def means(self, params: PyTree) -> Array:
        """Return each component's mean, (K, d). By default it is that of the Beta marginals."""
        shapes = self.marginal_shapes(params)
        return shapes[..., 0] / (shapes[..., 0] + shapes[..., 1])

    def covariances(self, params: PyTree) -> Array:
        """Return each component's covariance matrix, (K, d, d)."""
        shapes = self.marginal_shapes(params)
        a, b = shapes[..., :1], shapes[..., 1:]
        variances = a / (a + b) * (b / (a + b)) / (a + b + 1)
        return jnp.where(np.eye(a.shape[1], dtype=bool), variances, self.cross_covariances(params))

    def cross_covariances(self, params: PyTree) -> Array | float:
        """Return the covariances between different columns, (K, d, d). The diagonal is not used."""
        raise NotImplementedError(f"{self} does not define covariances().")

    def marginal_shapes(self, params: PyTree) -> Array:
        """Return the shapes of each column's Beta marginal, (K, d, 2)."""
        raise NotImplementedError(
            f"{self} does not define marginal_shapes(). Tails, quantiles and thresholds need it, "
            "and so do moments, unless the family defines means() and covariances()."
        )

    def concentrations(self, params: PyTree) -> Array:
        """Return a + b of each column's Beta marginal, (K, d), or NaN where it has none."""
        return self.marginal_shapes(params).sum(axis=-1)

    def category_probabilities(self, params: PyTree) -> dict[int, AnyArray]:
        """Return the probabilities of the codes, (K, L), for each column that holds categories."""
        return {}

    def sample(self, key: Array, params: PyTree, total_count: Array | None) -> Array:
        """Draw one row from each of the components in `params`, on the unit scale."""
        raise NotImplementedError(f"{self} does not define sample().")

    def sample_from(
        self, key: Array, params: PyTree, labels: Array, total_count: Array | None
    ) -> Array:
        """Draw one row from each of the components that `labels`, (B,), name."""
        return self.sample(key, jax.tree.map(lambda leaf: leaf[labels], params), total_count)

    def sort_keys(self, params: PyTree) -> Array:
        """Return what the components are ordered by, (K, d)."""
        return self.means(params)

    def latent(self, params: PyTree) -> tuple[Any, PyTree]:
        """Return the family and the parameters of the probabilities behind counts, or these."""
        return self, params
