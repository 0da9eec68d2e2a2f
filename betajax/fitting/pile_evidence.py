"""What the piled columns say about fits, on the host, so that needless ones are never compiled."""

import numpy as np
from scipy.special import betainc, rel_entr

from betajax.cells.geometry import pile_cells
from betajax.cells.piles import PiledColumn
from betajax.families.inflated.costs import naming_costs, stating_cost
from betajax.fitting.inputs import Inputs
from betajax.fitting.result import FitResult, Status
from betajax.mixture import Mixture
from betajax.mixture.forms import public_form
from betajax.mixture.masses import unpiled_shares
from betajax.runtime.tracing import to_host

_SPENT = 0.9
"""A component with this share of a column in the cell of a pile stands for that pile."""


class Evidence:
    """The columns of concrete `inputs` that have piles."""

    def __init__(self, inputs: Inputs) -> None:
        batch, self.cells = to_host((inputs.batch, inputs.encoding.cells))
        self.n_rows = batch.weights.sum()
        self.columns = {
            j: PiledColumn(batch.x[:, j], batch.weights, self.cells.columns([j]))
            for j in np.flatnonzero(self.cells.has_pile.any(axis=1))
        }

    def has_certain_pile(self) -> bool:
        """Tell whether the model without masses need not be tried."""
        return any(column.has_certain_pile() for column in self.columns.values())

    def spends_a_component(self, plain: FitResult) -> bool:
        """Tell whether a component of a fit without masses stands for a pile."""
        mixture = to_host(plain.mixture)
        shares = self._smooth_shares(mixture)[mixture.weights > 0]
        return bool(((shares > _SPENT) & self.cells.has_pile).any())

    def leaves_room(self, plain: FitResult) -> bool:
        """Tell whether masses might improve on a fit without them."""
        # A component that stands for a pile matches it, but may be needed for a cluster.
        if int(plain.status) == Status.DEGENERATE or self.spends_a_component(plain):
            return True
        mixture = to_host(plain.mixture)
        shapes = _marginal_shapes(mixture)
        # The bins around a pile also fall short by chance, by about the price of one more mass.
        prices = self._prices(mixture) + stating_cost(self.n_rows)
        weights, in_use = mixture.weights, self.cells.has_pile
        return any(
            (column.shortfalls(weights, shapes[:, j]) > prices[j, in_use[j]]).any()
            for j, column in self.columns.items()
        )

    def most_gain(self, plain: FitResult) -> float:
        """Return about the most nats by which masses could shorten the message of a fit."""
        mixture = to_host(plain.mixture)
        shapes = _marginal_shapes(mixture)
        prices = self._prices(mixture).min(axis=1, where=self.cells.has_pile, initial=np.inf)
        return sum(
            max(column.most_gain(mixture.weights, shapes[:, j]) - prices[j], 0)
            for j, column in self.columns.items()
        )

    def paying_piles(self, piled: FitResult) -> np.ndarray:
        """Tell which masses, (d, M), gain more than they cost, with all the shapes held."""
        mixture = to_host(public_form(piled.mixture))
        smooth, rest = self._smooth_shares(mixture), unpiled_shares(mixture)[..., None]
        shares = np.array([mixture.masses + rest * smooth, (mixture.masses + rest) * smooth], float)
        if self.cells.shares_masses:
            shares = np.einsum("k,ikdm->idm", mixture.weights, shares)[:, None]
        shares = shares.clip(1e-300, 1 - 1e-15)
        by_row = rel_entr(*shares) + rel_entr(*(1 - shares))
        gains = np.einsum("k,kdm->dm", self._rows_behind_masses(mixture), by_row)
        return self.cells.has_pile & (gains > self._prices(mixture))

    def _rows_behind_masses(self, mixture: Mixture) -> np.ndarray:
        return self.n_rows * (np.ones(1) if self.cells.shares_masses else mixture.weights)

    def _prices(self, mixture: Mixture) -> np.ndarray:
        """Return what each mass adds to the message, (d, M). Any parameter adds half a nat."""
        rows = self._rows_behind_masses(mixture)
        return (stating_cost(rows[rows > 0]) + 0.5).sum() + naming_costs(self.cells)

    def _smooth_shares(self, mixture: Mixture) -> np.ndarray:
        """Return the probability that each component's Beta gives each pile's cell, (K, d, M)."""
        shapes, ends = _marginal_shapes(mixture), np.array(pile_cells(self.cells), float)[:, None]
        return np.diff(betainc(shapes[..., :1], shapes[..., 1:], ends), axis=0)[0]


def _marginal_shapes(mixture: Mixture) -> np.ndarray:
    return np.asarray(mixture.family.marginal_shapes(mixture.params), float)
