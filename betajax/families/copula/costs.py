"""What the margins and the correlations of `CopulaBeta` cost in the criteria."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array

from betajax.families.core.costs import ContinuousCosts, Curvature
from betajax.families.protocols import Charges, Prior
from betajax.runtime.tracing import AnyArray, PyTree


@dataclasses.dataclass
class CopulaCosts(ContinuousCosts):
    """The costs of the margins, and of correlations that are uniform on (−1, 1) beforehand."""

    correlated: AnyArray
    shared: AnyArray

    def curvature(self, features: PyTree, responsibilities: Array) -> Curvature:
        """Return what the margins need."""
        return super().curvature(features.margins, responsibilities)

    def charges(self, counts: Array, curvature: Curvature, prior: Prior) -> Charges:
        """Add the correlations, each with an information of 1 per row."""
        margins = super().charges(counts, curvature, prior)
        n_varying = self.encoding.cells.varies.sum(dtype=counts.dtype)
        n_pairs = jnp.where(self.correlated, n_varying * (n_varying - 1) / 2, 0)
        rows = curvature.observed.max(axis=1)  # They spread what is stated only once.
        n_pairs *= jnp.where(self.shared, rows / rows.sum(), 1)
        counts = jnp.where(self.shared, rows.sum(), counts)
        return Charges(
            margins.n_parameters + n_pairs,
            margins.message_length + n_pairs * jnp.log1p(4 * counts / 12) / 2,
            margins.laplace + n_pairs * jnp.log1p(4 * counts / (2 * math.pi)) / 2,
        )
