"""What all families share whose components are G groups of P Dirichlet shapes."""

import abc
import math
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells
from betajax.families.base import Family, Prior
from betajax.families.shapes import MAX_SHAPE, MIN_SHAPE, Information
from betajax.special.gamma import sum_of_others
from betajax.tracing import AnyArray, PyTree

_LOG_PRIOR_RANGE = math.log(math.log(1e8))
"""The message length's prior is log-uniform in the concentration, over eight decades."""


class GroupedFamily(Family):
    """A family whose `params` are positive shapes, (K, d, 2) if `paired` and (K, P) if not."""

    paired: ClassVar[bool] = False

    def n_columns(self, params: AnyArray, batch_rank: int = 0) -> int:
        """Return the width of the data, or raise `ValueError` if `params` are misshapen."""
        shape = params.shape[batch_rank:]
        fits = (
            len(shape) == 3 and shape[2] == 2 if self.paired else len(shape) == 2 and shape[1] > 1
        )
        if not fits:
            expected = "(K, d, 2)" if self.paired else "(K, P) with P ≥ 2"
            raise ValueError(f"params of {self} must have shape {expected}; got {params.shape}.")
        if isinstance(params, np.ndarray) and (params <= 0).any():
            raise ValueError(f"The shapes in params must be positive; got {np.nanmin(params)}.")
        return shape[1]

    def layout(self, n_columns: int) -> tuple[int, int]:
        """Return the numbers of groups and of parts, G and P."""
        return (n_columns, 2) if self.paired else (1, n_columns)

    def groups(self, params: Array) -> Array:
        """View `params` as (K, G, P)."""
        return params if self.paired else params[:, None, :]

    def ungroup(self, groups: Array) -> Array:
        """Invert `groups`."""
        return groups if self.paired else groups[:, 0, :]

    def parts_in_use(self, cells: Cells) -> Array:
        """Tell which parts, (G, P), belong to columns that vary."""
        varies = cells.varies[:, None] if self.paired else cells.varies
        return jnp.broadcast_to(varies, self.layout(len(cells.step)))

    def used_shapes(self, params: Array, cells: Cells) -> Array:
        """Return the shapes as (K, G, P), with 0 for the parts that are left out."""
        return jnp.where(self.parts_in_use(cells), self.groups(params), 0)

    def marginal_shapes(self, params: Array) -> Array:
        """Return the shapes of each column's Beta marginal, (K, d, 2)."""
        return params if self.paired else against_the_rest(params)

    def means(self, params: Array) -> Array:
        """Return each component's mean on the unit scale, (K, d)."""
        marginals = self.marginal_shapes(params)
        return marginals[..., 0] / (marginals[..., 0] + marginals[..., 1])

    def covariances(self, params: Array) -> Array:
        """Return each component's covariance matrix on the unit scale, (K, d, d)."""
        return with_variances(self.marginal_shapes(params), self.cross_covariances(params))

    def cross_covariances(self, params: Array) -> Array | float:
        """Return the covariances between different columns. The diagonal is not used."""
        if self.paired:
            return 0.0
        means = self.means(params)
        return -means[:, :, None] * means[:, None] / (params.sum(axis=-1) + 1)[:, None, None]

    def unconstrain(self, params: Array) -> Array:
        """Return the logarithms of the shapes."""
        return jnp.log(params)

    def constrain(self, free: Array) -> Array:
        """Return the shapes with these logarithms, within the fixed limits."""
        shapes = jnp.exp(jnp.minimum(free, math.log(MAX_SHAPE) + 1))
        # Snapping keeps a shape at its limit through a round trip by the logarithm.
        shapes = jnp.where(shapes < MIN_SHAPE * 1.0001, MIN_SHAPE, shapes)
        return jnp.where(shapes > MAX_SHAPE * 0.9999, MAX_SHAPE, shapes)

    def movable(self, params: Array, cells: Cells) -> Array:
        """Tell which shapes are in use and not at a limit."""
        return self.ungroup(self.used_shapes(params, cells) > MIN_SHAPE) & (params < MAX_SHAPE)

    def log_prior(self, params: Array, cells: Cells, prior: Prior) -> Array:
        """Return the Gamma prior's log-density over log a, (K,), up to a constant."""
        shapes = self.groups(params)
        terms = prior.shape * jnp.log(shapes) - prior.rate * shapes
        return jnp.where(self.parts_in_use(cells), terms, 0).sum(axis=(1, 2))

    def n_parameters(self, params: Array, cells: Cells) -> Array:
        """Return the number of shapes in use in one component."""
        return self.parts_in_use(cells).sum()

    @abc.abstractmethod
    def information(
        self, shapes: Array, counts: Array, curvature: PyTree, ridge: Array
    ) -> Information:
        """Return each group's Fisher information, plus `ridge`, (K, G, P), on its diagonal."""

    def statement_cost(
        self, shapes: Array, counts: Array, curvature: PyTree, log_lattice: Array
    ) -> Array:
        """Return ½·log(1 + |F|/(h²·12^P)) for each group, given the log of that denominator."""
        fisher = self.information(shapes, counts, curvature, jnp.zeros_like(shapes))
        return jax.nn.softplus(log_determinant(fisher) - log_lattice) / 2

    def parameter_costs(
        self, params: Array, counts: Array, curvature: PyTree, cells: Cells, prior: Prior
    ) -> tuple[Array, Array]:
        """Return what each component's shapes add to the message length and to Laplace's."""
        shapes = self.used_shapes(params, cells)
        used = shapes > 0
        in_use, safe = used.any(axis=-1), jnp.where(used, shapes, 1)
        n_parts = jnp.maximum(used.sum(axis=-1), 1).astype(shapes.dtype)
        log_total = jnp.log(jnp.where(in_use, shapes.sum(axis=-1), 1))
        log_h = jax.lax.lgamma(n_parts) - n_parts * log_total - _LOG_PRIOR_RANGE
        message = self.statement_cost(shapes, counts, curvature, 2 * log_h + n_parts * math.log(12))

        # At the posterior mode, the Hessian over log a is a·(F + shape/a²)·a.
        posterior = self.information(shapes, counts, curvature, prior.shape / safe**2)
        constant = prior.shape * jnp.log(prior.rate) - jax.lax.lgamma(prior.shape)
        per_shape = jnp.where(used, jnp.log(safe) - constant - math.log(2 * math.pi) / 2, 0)
        laplace = log_determinant(posterior) / 2 + per_shape.sum(axis=-1)
        return (
            jnp.where(in_use, message, 0).sum(axis=-1),
            jnp.where(in_use, laplace, 0).sum(axis=-1) - self.log_prior(params, cells, prior),
        )

    def match_moments(self, counts: Array, first: Array, second: Array) -> Array:
        """Return shapes from the weighted sums of the parts and of their squares.

        `counts` is (K + 1, G or 1), and the sums are (K + 1, G, P). The last entry covers all the
        rows; it steadies the sets that have only a few.
        """
        info = np.finfo(first.dtype)
        n = jnp.maximum(counts, info.eps)[..., None]
        mean = first / n
        variance = jnp.maximum(second / n - mean**2, 16 * info.eps * mean**2)
        doubt = 1 / (1 + n[:-1])
        variance = variance[:-1] + doubt**3 * variance[-1]
        mean = mean[:-1] + doubt**2 * (mean[-1] - mean[:-1])
        # A part near 1 has lost its variance to rounding; the other parts hold it.
        minor = mean < 0.75
        spread = jnp.where(minor, variance, 0).sum(axis=-1, keepdims=True)
        bernoulli = jnp.where(minor, mean * (1 - mean), 0).sum(axis=-1, keepdims=True)
        concentration = jnp.maximum(bernoulli / jnp.maximum(spread, info.tiny) - 1, 0.1)
        return self.ungroup(jnp.clip(mean * concentration, 1e-3, MAX_SHAPE))


def against_the_rest(shapes: Array) -> Array:
    """Pair each shape with the sum of the others on the last axis, (..., P, 2)."""
    return jnp.stack([shapes, sum_of_others(shapes)], axis=-1)


def with_variances(shapes: Array, cross: Array | float) -> Array:
    """Put the variances of Beta margins, (K, d, 2), on the diagonals of `cross`, (K, d, d)."""
    a, b = shapes[..., :1], shapes[..., 1:]
    variances = a / (a + b) * (b / (a + b)) / (a + b + 1)
    return jnp.where(jnp.eye(shapes.shape[1], dtype=bool), variances, cross)


def log_determinant(fisher: Information) -> Array:
    """Return the logarithm of the determinant, over the parts in use."""
    diagonal = jnp.log(jnp.where(fisher.variances > 0, fisher.variances, 1)).sum(axis=-1)
    return jnp.log(fisher.slack / fisher.total_variance) - diagonal
