"""What point masses add to the components' moments, margins and draws, on the unit scale."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells
from betajax.runtime.tracing import AnyArray, PyTree


class Margins(NamedTuple):
    """Each component's distribution in each column: a mixture of A Betas and M point masses."""

    weights: Array  # (K, d, A)
    shapes: Array  # (K, d, A, 2)
    values: Array | None  # (d, M)
    masses: Array | None  # (K, d, M)


@dataclasses.dataclass
class PiledMoments:
    """Components of `family` in which each value may move to a pile, whatever the others do."""

    family: Any
    params: PyTree
    masses: AnyArray
    cells: Cells

    @property
    def rest(self) -> AnyArray:
        """The probability that a value is not moved, (K, d)."""
        return (1 - self.masses.sum(axis=-1)).clip(0)

    def pile_probabilities(self) -> AnyArray:
        """Return the probability that a value lies on each of the piles, (K, d, M)."""
        return self.masses

    def means(self, means: Array) -> Array:
        """Return the means, (K, d), given the `means` without the masses."""
        return self.rest * means + (self.masses * self.cells.piles[None, ..., 0]).sum(axis=-1)

    def covariances(self, means: Array, covariances: Array) -> Array:
        """Return the covariances, (K, d, d), given both moments without the masses."""
        rest, centres = self.rest, self.means(means)
        offsets = self.cells.piles[None, ..., 0] - centres[..., None]
        between = rest * (means - centres) ** 2 + (self.masses * offsets**2).sum(axis=-1)
        own = rest[..., None] * covariances + between[..., None]
        across = rest[..., None] * rest[:, None] * covariances
        return jnp.where(np.eye(means.shape[1], dtype=bool), own, across)

    def margins(self) -> Margins:
        """Return each column's distribution."""
        shapes = self.family.marginal_shapes(self.params)[:, :, None]
        return Margins(self.rest[..., None], shapes, self.cells.piles[..., 0], self.masses)

    def sample(self, key: Array, labels: Array, total_count: Array | None) -> Array:
        """Draw one row from each of the components that `labels`, (B,), name."""
        row_key, mass_key = jax.random.split(key)
        x = self.family.sample_from(row_key, self.params, labels, total_count)
        uniforms = jax.random.uniform(mass_key, (*x.shape, 1), self.masses.dtype)
        places = (uniforms >= self.masses.cumsum(axis=-1)[labels]).sum(axis=-1, dtype=jnp.int32)
        values = jnp.take_along_axis(self.cells.piles[..., 0], places.T, axis=1, mode="clip").T
        return jnp.where(places < self.masses.shape[-1], values.astype(x.dtype), x)
