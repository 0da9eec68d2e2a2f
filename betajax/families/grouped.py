"""What all families share whose components are G groups of P Dirichlet shapes."""

import abc
import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import HANDFUL, Cells
from betajax.families.base import Family, Prior
from betajax.families.shapes import MAX_SHAPE, MIN_SHAPE, Information
from betajax.special.gamma import sum_of_others
from betajax.tracing import AnyArray, PyTree, where_leading

_LOG_PRIOR_RANGE = math.log(math.log(1e8))
"""The message length's prior is log-uniform in the concentration, over eight decades."""


class Curvature(NamedTuple):
    """What the criteria need to know about each component's groups.

    Attributes
    ----------
    observed : (K, G)
        The rows that say anything about the group.
    dispersed : (K, G)
        The rows that say anything about its concentration. A single trial does not.
    terms : pytree
        Whatever else the family's `information` needs.
    """

    observed: Array
    dispersed: Array
    terms: PyTree = ()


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
        return jnp.where(self.parts_in_use(cells)[None], self.groups(params), 0)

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
        terms = _log_gamma_prior(self.groups(params), prior)
        return jnp.where(self.parts_in_use(cells)[None], terms, 0).sum(axis=(1, 2))

    def n_parameters(self, params: Array, cells: Cells) -> Array:
        """Return the number of shapes in use in one component."""
        return self.parts_in_use(cells).sum()

    @abc.abstractmethod
    def rows_behind(self, sums: PyTree) -> Array:
        """Return the rows that say anything about each group, (K, G), from the statistics."""

    def own_groups(self, observed: Array) -> Array:
        """Tell which groups are fitted: all but those with a handful of values among missing ones.

        Maximum likelihood would shrink the component onto those values, and rule other rows out.
        """
        enough = observed >= jnp.minimum(HANDFUL, 0.6 * observed.max(axis=1, keepdims=True))
        return enough | (observed >= 0.999 * observed.sum(axis=0, keepdims=True))

    def borrowed(self, params: Array, sums: PyTree) -> Array:
        """Tell which shapes belong to groups that are not fitted."""
        lacking = ~self.own_groups(self.rows_behind(sums))[..., None]
        return self.ungroup(jnp.broadcast_to(lacking, self.groups(params).shape))

    def parts_shown(self, curvature: Curvature, cells: Cells) -> Array:
        """Tell which parts, (G, P), have shapes that the criteria charge for."""
        return self.parts_in_use(cells)

    def _n_identified_by_group(self, curvature: Curvature, cells: Cells) -> Array:
        n_parts = self.parts_shown(curvature, cells).sum(axis=-1)[None]
        only_means = curvature.dispersed.sum(axis=0, keepdims=True) == 0
        n_free = jnp.where(only_means, jnp.maximum(n_parts - 1, 0), n_parts)
        # Shapes that are borrowed from a whole column count once, where it has the most values.
        observed = curvature.observed
        leads = (observed == observed.max(axis=0, keepdims=True)) & (observed > 0)
        return jnp.where(self.own_groups(observed) | leads, n_free, 0)

    def n_identified(self, params: Array, curvature: Curvature, cells: Cells) -> Array:
        """Leave out groups without enough rows, and concentrations that no row shows, (K,)."""
        return self._n_identified_by_group(curvature, cells).sum(axis=1)

    @abc.abstractmethod
    def information(self, shapes: Array, curvature: Curvature, ridge: Array) -> Information:
        """Return each group's Fisher information, plus `ridge`, (K, G, P), on its diagonal."""

    def statement_cost(self, shapes: Array, curvature: Curvature, log_lattice: Array) -> Array:
        """Return ½·log(1 + |F|/(h²·12^P)) for each group, given the log of that denominator."""
        fisher = self.information(shapes, curvature, jnp.zeros_like(shapes))
        return jax.nn.softplus(log_determinant(fisher) - log_lattice) / 2

    def parameter_costs(
        self, params: Array, counts: Array, curvature: Curvature, cells: Cells, prior: Prior
    ) -> tuple[Array, Array]:
        """Return what each component's shapes add to the message length and to Laplace's."""
        shapes = jnp.where(self.parts_shown(curvature, cells)[None], self.groups(params), 0)
        used = shapes > 0
        in_use, safe = used.any(axis=-1), jnp.where(used, shapes, 1)
        n_free = self._n_identified_by_group(curvature, cells).astype(shapes.dtype)
        curvature = curvature._replace(observed=_share_out(counts, curvature.observed))
        n_parts = jnp.maximum(used.sum(axis=-1), 1).astype(shapes.dtype)
        log_total = jnp.log(jnp.where(in_use, shapes.sum(axis=-1), 1))
        log_h = jax.lax.lgamma(n_parts) - n_parts * log_total - _LOG_PRIOR_RANGE
        message = self.statement_cost(shapes, curvature, 2 * log_h + n_parts * math.log(12))
        # The Fisher information is singular in a parameter that the data cannot determine.
        plain = n_free * jnp.log1p(curvature.observed / 12) / 2
        message = jnp.where(n_free < n_parts, plain, message)

        # At the posterior mode, the Hessian over log a is a·(F + shape/a²)·a.
        posterior = self.information(shapes, curvature, prior.shape / safe**2)
        constant = prior.shape * jnp.log(prior.rate) - jax.lax.lgamma(prior.shape)
        per_shape = jnp.log(safe) - _log_gamma_prior(safe, prior) - constant
        per_shape = jnp.where(used, per_shape - math.log(2 * math.pi) / 2, 0)
        laplace = log_determinant(posterior) / 2 + per_shape.sum(axis=-1)
        return (
            jnp.where(in_use, message, 0).sum(axis=-1),
            jnp.where(in_use, laplace, 0).sum(axis=-1),
        )

    def borrow_moments(self, counts: Array, *sums: Array) -> PyTree:
        """Give the groups that are not fitted the `match_moments` arguments of all the rows."""
        own = self.own_groups(counts)
        return jax.tree.map(lambda part: where_leading(own, part, part[-1:]), (counts, *sums))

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
        variance = variance[:-1] + doubt**3 * variance[-1:]
        mean = mean[:-1] + doubt**2 * (mean[-1:] - mean[:-1])
        # A part near 1 has lost its variance to rounding; the other parts hold it.
        minor = mean < 0.75
        spread = jnp.where(minor, variance, 0).sum(axis=-1, keepdims=True)
        bernoulli = jnp.where(minor, mean * (1 - mean), 0).sum(axis=-1, keepdims=True)
        concentration = jnp.maximum(bernoulli / jnp.maximum(spread, info.tiny) - 1, 0.1)
        return self.ungroup(jnp.clip(mean * concentration, 1e-3, MAX_SHAPE))


def _log_gamma_prior(shapes: Array, prior: Prior) -> Array:
    return prior.shape * jnp.log(shapes) - prior.rate * shapes


def _share_out(counts: Array, observed: Array) -> Array:
    """Share out each component's `counts`, (K,), to its groups as they are `observed`, (K, G)."""
    most = observed.max(axis=1, keepdims=True)
    shares = jnp.where(most > 0, observed / jnp.where(most > 0, most, 1), 1)
    return counts[:, None] * jnp.maximum(shares, np.finfo(counts.dtype).eps)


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
