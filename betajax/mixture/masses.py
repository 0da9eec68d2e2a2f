"""What point masses add to a mixture's moments, tails, quantiles and draws, on the unit scale."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.families.core.beta_margins import beta_quantile_logit, beta_tail
from betajax.families.inflated import inflate
from betajax.families.inflated.moments import Margins, PiledMoments
from betajax.mixture import Mixture
from betajax.runtime.tracing import AnyArray, to_host
from betajax.special.precision import Place


def _moments(mixture: Mixture) -> PiledMoments:
    parts = mixture.family, mixture.params, mixture.masses, mixture.cells
    return inflate(mixture.family).moments(*parts)


def unpiled_shares(mixture: Mixture) -> AnyArray:
    """Return the probability that a value lies on no point mass, (K, d)."""
    if mixture.masses is None:
        return np.ones((mixture.n_components, mixture.n_columns), mixture.weights.dtype)
    return _moments(mixture).rest


def list_masses(mixture: Mixture) -> dict[tuple[int, float], np.ndarray]:
    """Return the probabilities, (K,), of each mass, by its column and its value in user units."""
    if mixture.masses is None:
        return {}
    cells, masses = to_host(mixture.cells), _moments(to_host(mixture)).pile_probabilities()
    values = cells.to_units(cells.piles[..., 0].T).T
    places = sorted(np.argwhere(cells.has_pile).tolist(), key=lambda at: (at[0], values[*at]))
    digits = np.finfo(values.dtype).precision  # Beyond them, the change of units leaves errors.
    return {(j, float(f"{values[j, m]:.{digits}g}")): masses[:, j, m] for j, m in places}


def means_with_masses(mixture: Mixture, means: Array) -> Array:
    """Return the components' means, (K, d), given their `means` without the masses."""
    return means if mixture.masses is None else _moments(mixture).means(means)


def covariances_with_masses(mixture: Mixture, means: Array, covariances: Array) -> Array:
    """Return the components' covariances, (K, d, d), given both moments without the masses."""
    if mixture.masses is None:
        return covariances
    return _moments(mixture).covariances(means, covariances)


def sample_with_masses(key: Array, mixture: Mixture, labels: Array, totals: Array | None) -> Array:
    """Draw one row from each of the components that `labels`, (B,), name."""
    if mixture.masses is None:
        return mixture.family.sample_from(key, mixture.params, labels, totals)
    return _moments(mixture).sample(key, labels, totals)


def component_margins(mixture: Mixture) -> Margins:
    """Return each component's distribution in each column."""
    if mixture.masses is not None:
        return _moments(mixture).margins()
    shapes = mixture.family.marginal_shapes(mixture.params)[:, :, None]
    return Margins(unpiled_shares(mixture)[..., None], shapes, None, None)


class Margin(NamedTuple):
    """One column's distribution: Betas with `weights`, (K,), and `masses` at `values`, (M,)."""

    weights: Array
    shapes: Array
    values: Array | None
    masses: Array | None

    @classmethod
    def of_each_column(cls, mixture: Mixture) -> Margin:
        """Return the margins of a mixture whose weights sum to 1, with the columns first."""
        weights, shapes, values, masses = component_margins(mixture)
        mixing, d = mixture.weights[:, None, None], mixture.n_columns
        return cls(
            (mixing * weights).swapaxes(0, 1).reshape(d, -1),
            shapes.swapaxes(0, 1).reshape(d, -1, 2),
            values,
            None if masses is None else (mixing * masses).sum(axis=0),
        )

    def tail(self, place: Place, upper: bool) -> Array:
        """Return P(X ≤ x), or P(X > x) if `upper`."""
        smooth = beta_tail(self.weights, self.shapes, place, upper)
        if self.values is None or self.masses is None:
            return smooth
        values = self.values[:, None]
        # A pile's value may come back from the user's units with a rounding error.
        reached = place.x[None] >= values * (1 - 8 * np.finfo(values.dtype).eps)
        reached = jnp.where(values == 1, place.y[None] <= 0, reached)
        own, other = (
            (self.weights.sum() * share + jnp.where(side, self.masses[:, None], 0).sum(axis=0))
            for share, side in [(smooth, reached != upper), (1 - smooth, reached == upper)]
        )
        return own / (own + other)

    def quantile(self, probability: Place) -> tuple[Array, Array | None]:
        """Return the logit of the quantile among the Betas, and NaN or the pile that it lies on."""
        if self.values is None or self.masses is None:
            return beta_quantile_logit(self.weights, self.shapes, probability), None
        values, masses, rest = self.values[:, None], self.masses[:, None], self.weights.sum()
        tops = self.tail(Place(self.values, 1 - self.values), False)[:, None]
        passed = (probability.x[None] > tops) & (values < 1)
        lower, upper = (
            jnp.maximum(share - jnp.where(side, masses, 0).sum(axis=0), 0) / rest
            for share, side in [(probability.x, passed), (probability.y, ~passed)]
        )
        logit = beta_quantile_logit(
            self.weights, self.shapes, Place(lower, upper, probability.depth)
        )
        on_pile = ~passed & (probability.x[None] > tops - masses) & (masses > 0)
        return logit, jnp.where(on_pile.any(axis=0), self.values[on_pile.argmax(axis=0)], jnp.nan)
