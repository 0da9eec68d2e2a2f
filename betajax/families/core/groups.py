"""The parameters, prior and moments of components that are G groups of P Dirichlet shapes."""

import abc
import math
from typing import ClassVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells
from betajax.families.core.layouts import Layout, fitted_groups
from betajax.families.core.shapes import MAX_SHAPE, MIN_SHAPE
from betajax.families.protocols import Family, Prior
from betajax.runtime.tracing import AnyArray, PyTree, certainly


class GroupedFamily(Family):
    """A family whose `params` are positive shapes, arranged by its `layout`."""

    layout: ClassVar[Layout]
    weak_shape_prior = (0.1, 0.1)

    def n_columns(self, params: AnyArray, batch_rank: int = 0) -> int:
        """Return the width of the data, or raise `ValueError` if `params` are invalid."""
        n_columns = self.layout.n_columns(params.shape[batch_rank:])
        if n_columns is None:
            expected = "(K, d, 2)" if self.layout.paired else "(K, P) with P ≥ 2"
            raise ValueError(f"params of {self} must have shape {expected}; got {params.shape}.")
        if certainly(lambda shapes: shapes <= 0, params):
            raise ValueError(f"The shapes in params must be positive; got {np.nanmin(params)}.")
        return n_columns

    def marginal_shapes(self, params: Array) -> Array:
        """Return the shapes of each column's Beta marginal, (K, d, 2)."""
        return self.layout.marginal_shapes(params)

    def cross_covariances(self, params: Array) -> Array | float:
        """Return the covariances between different columns. The diagonal is not used."""
        if self.layout.paired:
            return 0.0
        means = self.means(params)
        return -means[:, :, None] * means[:, None] / (params.sum(axis=-1) + 1)[:, None, None]

    def param_ranges(self, params: Array) -> PyTree:
        """Keep the shapes positive."""
        return 0, None

    def to_coordinates(self, params: Array) -> Array:
        """Return the logarithms of the shapes."""
        return jnp.log(params)

    def from_coordinates(self, coordinates: Array) -> Array:
        """Return the shapes with these logarithms, within the fixed limits."""
        shapes = jnp.exp(jnp.minimum(coordinates, math.log(MAX_SHAPE) + 1))
        # Snapping keeps a shape at its limit through a round trip by the logarithm.
        shapes = jnp.where(shapes < MIN_SHAPE * 1.0001, MIN_SHAPE, shapes)
        return jnp.where(shapes > MAX_SHAPE * 0.9999, MAX_SHAPE, shapes)

    def free_coordinates(self, params: Array, cells: Cells, sums: PyTree = None) -> Array:
        """Tell which shapes are in use, not at a limit, and of groups with enough rows."""
        free = self.layout.used_shapes(params, cells) > MIN_SHAPE
        if sums is not None:
            free &= fitted_groups(self.rows_behind(sums))[..., None]
        return self.layout.ungroup(free) & (params < MAX_SHAPE)

    def log_prior(self, params: Array, cells: Cells, prior: Prior) -> Array:
        """Return the Gamma prior's log-density over log a, (K,), up to a constant."""
        terms = log_gamma_prior(self.layout.groups(params), prior)
        return jnp.where(self.layout.parts_in_use(cells)[None], terms, 0).sum(axis=(1, 2))

    @abc.abstractmethod
    def rows_behind(self, sums: PyTree) -> Array:
        """Return the rows that say anything about each group, (K, G), from the statistics."""


def log_gamma_prior(shapes: Array, prior: Prior) -> Array:
    """Return the log-density of each log shape under the Gamma prior, up to a constant."""
    return prior.shape * jnp.log(shapes) - prior.rate * shapes
