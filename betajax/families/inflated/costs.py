"""What point masses cost in the criteria."""

import dataclasses
import math

import jax.numpy as jnp
from jax import Array

from betajax.cells.geometry import pile_cells
from betajax.families.inflated.encoder import InflatedFeatures, hide_piles
from betajax.families.protocols import Charges, Costs, Prior
from betajax.runtime.tracing import PyTree


@dataclasses.dataclass
class InflatedCosts(Costs):
    """The `base` family's costs, and those of probabilities that are uniform beforehand."""

    base: Costs

    def cell_correction(self, x: Array) -> Array | float:
        """Correct the values that are not piled."""
        return self.base.cell_correction(hide_piles(x, self.encoding.cells))

    def curvature(self, features: InflatedFeatures, responsibilities: Array) -> PyTree:
        """Add each component's rows to what the base family needs."""
        extended = self.family.encoder.for_base(responsibilities)
        return self.base.curvature(features.base, extended), responsibilities.sum(axis=1)

    def charges(self, counts: Array, curvature: PyTree, prior: Prior) -> Charges:
        """Add a parameter for each mass, and to the message the place of each inner pile."""
        base, cells = self.base.charges(counts, curvature[0], prior), self.encoding.cells
        shares = curvature[1] / curvature[1].sum()  # They spread what is stated only once.
        low, high = pile_cells(cells)
        naming = jnp.where(cells.has_pile & (low > 0) & (high < 1), -jnp.log(high - low), 0).sum()
        n_masses, rows = cells.has_pile.sum(dtype=counts.dtype), counts
        if cells.shares_masses:
            n_masses, rows = n_masses * shares, curvature[1].sum()
        # In the arcsine of its root, a probability has the range π/2 and an information of 4.
        fisher = math.pi**2 * rows
        return Charges(
            base.n_parameters + n_masses,
            base.message_length + n_masses * jnp.log1p(fisher / 12) / 2 + naming * shares,
            base.laplace + n_masses * jnp.log1p(fisher / (2 * math.pi)) / 2 + naming * shares,
        )
