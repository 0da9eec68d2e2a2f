"""Dirichlet-multinomial and beta-binomial distributions: one likelihood for tables of counts."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.families.beta import Beta
from betajax.families.core.draws import dirichlet, draw_counts
from betajax.families.core.groups import GroupedFamily
from betajax.families.core.layouts import fitted_groups
from betajax.families.core.shapes import MAX_SHAPE, MIN_SHAPE, borrow_moments, match_moments
from betajax.families.counts.costs import CountCosts
from betajax.families.counts.encoders import MultinomialEncoder, PairEncoder, Table, Terms
from betajax.families.dirichlet import Dirichlet
from betajax.families.protocols import Costs, Family, Prior, SearchHints
from betajax.runtime.arrays import dot
from betajax.runtime.tracing import PyTree
from betajax.special.gamma import log_ways


class CountFamily(GroupedFamily):
    """Multinomial counts whose probabilities are drawn from Dirichlet groups, afresh for each row.

    The log-likelihood is convex in log a and in the concentration A taken apart, so its tangent in
    those terms is a lower bound (Minka's), and the M-step maximises that bound in closed form.
    """

    hints = SearchHints(cost=30, annealing_effort=16)

    def natural(self, params: Array, cells: Cells) -> Terms:
        """Return log a and −A."""
        shapes = self.layout.groups(params)
        return Terms(jnp.log(shapes), -shapes.sum(axis=-1), jnp.zeros_like(shapes[..., 0]))

    def coefficients(self, natural: Terms, encoding: Encoding) -> Terms:
        """Return a and A."""
        return Terms(jnp.exp(natural.parts), -natural.groups, natural.rows)

    def log_densities(self, coefficients: Terms, features: Table) -> Array:
        """Return the log-probabilities, (K, B)."""
        over_totals = log_ways(coefficients.groups[..., None], features.totals).sum(axis=1)
        with_trials = dot(coefficients.rows, jnp.sign(features.totals))
        return features.sum_over_counts(coefficients.parts) - over_totals + with_trials

    def rows_behind(self, sums: Terms) -> Array:
        """Return the rows that have trials in each group, (K, G)."""
        return sums.rows

    def maximise(self, params: Array, sums: Terms, cells: Cells, prior: Prior) -> Array:
        """Maximise Σ (`sums.parts` + shape)·log a − (`sums.groups` + rate)·A."""
        rate = sums.groups[..., None] + prior.rate
        has_rows = rate > np.finfo(params.dtype).tiny ** 0.75
        has_rows &= fitted_groups(sums.rows)[..., None]
        shapes = (sums.parts + prior.shape) / jnp.where(has_rows, rate, 1)
        shapes = jnp.where(
            has_rows, jnp.clip(shapes, MIN_SHAPE, MAX_SHAPE), self.layout.groups(params)
        )
        return self.layout.ungroup(shapes)

    def pool(self, params: Array, sums: Terms, cells: Cells, prior: Prior) -> Array:
        """Give the groups that are not fitted the mean and the variance of their whole column."""
        shapes, own = self.layout.groups(params), fitted_groups(sums.rows)[..., None]
        rows = jnp.where(own | ~own.any(axis=0, keepdims=True), sums.rows[..., None], 0)
        shares = (rows + 1e-30) / (rows + 1e-30).sum(axis=0, keepdims=True)
        total = shapes.sum(axis=-1, keepdims=True)
        means = shapes / total
        mean = (shares * means).sum(axis=0, keepdims=True)
        spreads = means * (1 - means) / (total + 1) + (means - mean) ** 2
        variance = (shares * spreads).sum(axis=(0, 2), keepdims=True) + 1e-30
        concentration = (mean * (1 - mean)).sum(axis=2, keepdims=True) / variance - 1
        pooled = jnp.clip(mean * concentration, MIN_SHAPE, MAX_SHAPE)
        return self.layout.ungroup(jnp.where(own, shapes, pooled))

    def over_relax(self, params: Array, updated: Array, sums: Terms, counts: Array) -> Array:
        """Stretch the change in each concentration.

        Along log A the bound's curvature grows with the totals, while the true one stays below
        P − 1 a row. With large totals the plain step is so short that it looks like convergence.
        """
        old, new = self.layout.groups(params), self.layout.groups(updated)
        total = old.sum(axis=-1)
        excess = sums.groups * total / (jnp.maximum(counts, 1)[:, None] * (old.shape[-1] - 1)) - 1
        extra = jnp.clip((new - old).sum(axis=-1) / total * jnp.maximum(excess, 0), -1, 1)
        stretched = jnp.clip(new * jnp.exp(extra)[..., None], MIN_SHAPE, MAX_SHAPE)
        return self.layout.ungroup(jnp.where(new > MIN_SHAPE, stretched, new))

    def start(
        self, features: Table, responsibilities: Array, weights: Array, encoding: Encoding
    ) -> Array:
        """Match the means and the variances of the shares."""
        sets = jnp.vstack([responsibilities, weights])
        counts = dot(sets, (features.totals > 0).T.astype(sets.dtype))
        with jax.default_matmul_precision("highest"):  # `dot` takes no sparse table.
            first, second = (
                (features.shares(power) @ sets.T).T.reshape(*counts.shape, -1) for power in (1, 2)
            )
        if self.layout.paired:
            counts, first, second = borrow_moments(counts, first, second)
        shapes = match_moments(counts, first, second)
        # A class that a set has not seen yet must stay possible, or EM could never move its rows.
        overall = first[-1:] / jnp.maximum(counts[-1:], 1)[..., None]
        floor = overall * (shapes.sum(axis=-1) / (1 + counts[:-1]))[..., None]
        return self.layout.ungroup(jnp.maximum(shapes, floor))

    def costs(self, params: Array, encoding: Encoding) -> Costs:
        """Charge by the observed information."""
        return CountCosts(self, params, encoding)

    def latent(self, params: Array) -> tuple[Family, Array]:
        """Return the family whose draws are the probabilities of a row."""
        return Beta() if self.layout.paired else Dirichlet(), params

    def sample(self, key: Array, params: Array, total_count: Array | None) -> Array:
        """Draw one row of counts from each of the components in `params`."""
        parts_key, counts_key = jax.random.split(key)
        return draw_counts(counts_key, dirichlet(parts_key, params), total_count)


class DirichletMultinomial(CountFamily):
    """Rows of d ≥ 2 counts with any totals, such as taxa in samples or words in documents.

    `params` has shape (K, d). The data may be a SciPy sparse table.
    """

    encoder = MultinomialEncoder("DirichletMultinomial")
    layout = encoder.layout


class BetaBinomial(CountFamily):
    """Successes and failures in d independent columns, such as variant and reference reads.

    `x` has shape (N, d, 2), or (N, 2) for one column, and `params` has shape (K, d, 2).
    """

    encoder = PairEncoder("BetaBinomial")
    layout = encoder.layout


def predictive_family(prior: Family, params: PyTree, batch_rank: int) -> Family:
    """Return the family of the counts for which `prior` is conjugate, or raise `ValueError`."""
    if prior == Dirichlet():
        return DirichletMultinomial()
    if prior == Beta() and params.shape[batch_rank + 1] == 1:
        return BetaBinomial()
    raise ValueError(
        "A conjugate prior is a Dirichlet or one-column Beta mixture; got "
        f"{prior} with {prior.n_columns(params, batch_rank)} column(s)."
    )
