"""What groups of Dirichlet shapes cost in the message length and in Laplace's criterion."""

import abc
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.families.core.groups import log_gamma_prior
from betajax.families.core.layouts import fitted_groups
from betajax.families.core.shapes import Information, information
from betajax.families.protocols import Charges, ColumnCosts, Prior
from betajax.runtime.arrays import dot
from betajax.runtime.tracing import PyTree

PRIOR_RANGE = math.log(1e8)
"""The message length's prior is log-uniform in the concentration, over eight decades."""


class Curvature(NamedTuple):
    """What the criteria need to know about each component's groups."""

    observed: Array  # (K, G): the rows that say anything about the group.
    dispersed: Array  # (K, G): those that show its concentration, as a single trial does not.
    terms: PyTree = ()  # Whatever else the family's `information` needs.


class GroupCosts(ColumnCosts, abc.ABC):
    """The costs of a `GroupedFamily`, from the Fisher information of each group."""

    @abc.abstractmethod
    def information(self, shapes: Array, curvature: Curvature, ridge: Array) -> Information:
        """Return each group's Fisher information, plus `ridge`, (K, G, P), on its diagonal."""

    def parts_charged(self, curvature: Curvature) -> Array:
        """Tell which parts, (G, P), have shapes that the criteria charge for."""
        return self.family.layout.parts_in_use(self.encoding.cells)

    def statement_cost(self, shapes: Array, curvature: Curvature, log_lattice: Array) -> Array:
        """Return ½·log(1 + |F|/(h²·12^P)) for each group, given the log of that denominator."""
        fisher = self.information(shapes, curvature, jnp.zeros_like(shapes))
        return jax.nn.softplus(log_determinant(fisher) - log_lattice) / 2

    def by_column(self, counts: Array, curvature: Curvature, prior: Prior) -> Charges:
        """Return the charges of each component's groups, (K, G)."""
        charged = self.parts_charged(curvature)[None]
        shapes = jnp.where(charged, self.family.layout.groups(self.params), 0)
        n_identified = _n_identified(charged.sum(axis=-1), curvature).astype(shapes.dtype)
        curvature = curvature._replace(observed=_share_out(counts, curvature.observed))
        by_group = Charges(
            n_identified,
            self._message_length(shapes, n_identified, curvature),
            self._laplace(shapes, curvature, prior),
        )
        in_use = (shapes > 0).any(axis=-1)
        return jax.tree.map(lambda cost: jnp.where(in_use, cost, 0), by_group)

    def _message_length(self, shapes: Array, n_identified: Array, curvature: Curvature) -> Array:
        n_parts = jnp.maximum((shapes > 0).sum(axis=-1), 1).astype(shapes.dtype)
        total = shapes.sum(axis=-1)
        log_prior = jax.lax.lgamma(n_parts) - n_parts * jnp.log(jnp.where(total > 0, total, 1))
        log_lattice = 2 * (log_prior - math.log(PRIOR_RANGE)) + n_parts * math.log(12)
        # The Fisher information is singular in a parameter that the data cannot determine.
        plain = n_identified * jnp.log1p(curvature.observed / 12) / 2
        full = self.statement_cost(shapes, curvature, log_lattice)
        return jnp.where(n_identified < n_parts, plain, full)

    def _laplace(self, shapes: Array, curvature: Curvature, prior: Prior) -> Array:
        safe = jnp.where(shapes > 0, shapes, 1)
        # At the posterior mode, the Hessian over log a is a·(F + shape/a²)·a.
        posterior = self.information(shapes, curvature, prior.shape / safe**2)
        constant = prior.shape * jnp.log(prior.rate) - jax.lax.lgamma(prior.shape)
        per_shape = jnp.log(safe) - log_gamma_prior(safe, prior) - constant
        per_shape = jnp.where(shapes > 0, per_shape - math.log(2 * math.pi) / 2, 0)
        return log_determinant(posterior) / 2 + per_shape.sum(axis=-1)


def _n_identified(n_parts: Array, curvature: Curvature) -> Array:
    """Leave out groups without enough rows, and concentrations that no row shows, (K, G)."""
    only_means = curvature.dispersed.sum(axis=0, keepdims=True) == 0
    n_free = jnp.where(only_means, jnp.maximum(n_parts - 1, 0), n_parts)
    # Shapes that are pooled over a whole column count once, where it has the most values.
    observed = curvature.observed
    leads = (observed == observed.max(axis=0, keepdims=True)) & (observed > 0)
    return jnp.where(fitted_groups(observed) | leads, n_free, 0)


def _share_out(counts: Array, observed: Array) -> Array:
    """Share out each component's `counts`, (K,), to its groups as they are `observed`, (K, G)."""
    most = observed.max(axis=1, keepdims=True)
    shares = jnp.where(most > 0, observed / jnp.where(most > 0, most, 1), 1)
    return counts[:, None] * jnp.maximum(shares, np.finfo(counts.dtype).eps)


def log_determinant(fisher: Information) -> Array:
    """Return the logarithm of the determinant, over the parts in use."""
    diagonal = jnp.log(jnp.where(fisher.variances > 0, fisher.variances, 1)).sum(axis=-1)
    return jnp.log(fisher.slack / fisher.total_variance) - diagonal


class ContinuousCosts(GroupCosts):
    """The costs of a `ContinuousFamily`."""

    def curvature(self, features: Array, responsibilities: Array) -> Curvature:
        """Count the rows behind each group. A column of zeros and ones shows only its mean."""
        parts, edges, observed = self.family.encoder.split(features, self.encoding)
        observed = jnp.ones_like(parts[:, 0]) if observed is None else observed
        inner = observed
        if edges is not None and self.family.layout.paired:
            inner = observed - edges.reshape(parts.shape).sum(axis=1)
        return Curvature(dot(responsibilities, observed.T), dot(responsibilities, inner.T))

    def information(self, shapes: Array, curvature: Curvature, ridge: Array) -> Information:
        """Return the Fisher information of the observed rows."""
        n = curvature.observed
        scaled = jnp.pad(ridge * shapes**2 / n[..., None], ((0, 0), (0, 0), (0, 1)))
        variances, total_variance, slack = information(shapes, scaled)
        return Information(variances / n[..., None], total_variance / n, slack / n)
