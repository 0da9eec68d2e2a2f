"""What point masses cost in the criteria."""

import dataclasses
import math
import operator

import jax
import jax.numpy as jnp
from jax import Array

from betajax.cells import Cells
from betajax.cells.geometry import on_piles, pile_cells
from betajax.families.inflated.encoder import InflatedFeatures
from betajax.families.protocols import Charges, Costs, Prior
from betajax.runtime.tracing import AnyArray, PyTree, namespace


@dataclasses.dataclass
class InflatedCosts(Costs):
    """The `base` family's costs, and those of probabilities that are uniform beforehand."""

    base: Costs

    def cell_correction(self, x: Array) -> Array | float:
        """Correct the values that are not piled."""
        piled = on_piles(x.T, self.encoding.cells).any(axis=1).T
        return self.base.cell_correction(jnp.where(piled, jnp.nan, x))

    def curvature(self, features: InflatedFeatures, responsibilities: Array) -> PyTree:
        """Add each component's rows to what the base family needs."""
        extended = self.family.encoder.for_base(responsibilities)
        return self.base.curvature(features.base, extended), responsibilities.sum(axis=1)

    def charges(self, counts: Array, curvature: PyTree, prior: Prior) -> Charges:
        """Add the charges of the masses to those of the base family."""
        base, own = (
            self.base.charges(counts, curvature[0], prior),
            self._masses(counts, curvature[1]),
        )
        return jax.tree.map(lambda base, own: base + own.sum(axis=1), base, own)

    def by_column(self, counts: Array, curvature: PyTree, prior: Prior) -> Charges:
        """Do the same for each column."""
        base = self.base.by_column(counts, curvature[0], prior)
        return jax.tree.map(operator.add, base, self._masses(counts, curvature[1]))

    def _masses(self, counts: Array, seen: Array) -> Charges:
        """Charge a parameter for each mass, (K, d), and the message the place of an inner pile."""
        cells, rows = self.encoding.cells, counts[:, None]
        shares = (seen / seen.sum())[:, None]  # They spread what is stated only once.
        naming = naming_costs(cells).sum(axis=1)[None] * shares
        n_masses = cells.has_pile.sum(axis=1, dtype=counts.dtype)[None]
        if cells.shares_masses:
            n_masses, rows = n_masses * shares, seen.sum()
        message, laplace = (n_masses * stating_cost(rows, each) for each in (12, 2 * math.pi))
        return Charges(n_masses, message + naming, laplace + naming)


def naming_costs(cells: Cells) -> AnyArray:
    """Return the nats that state where each pile lies, (d, M). One at a bound needs none."""
    xp, (low, high) = namespace(cells), pile_cells(cells)
    return xp.where(cells.has_pile & (low > 0) & (high < 1), -xp.log(high - low), 0)


def stating_cost(rows: AnyArray, lattice: float = 12) -> AnyArray:
    """Return the nats that state a probability as precisely as so many `rows` determine it."""
    # In the arcsine of its root, a probability has the range π/2 and an information of 4.
    return namespace(rows).log1p(math.pi**2 * rows / lattice) / 2
