"""Questions about the response of each row of covariates."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from betajax.cells.geometry import at_edges, edge_widths
from betajax.data.batch import Covariates
from betajax.data.by_row import by_row
from betajax.inference.regression.result import Regression, row_mixtures
from betajax.mixture import Mixture, assemble, marginals
from betajax.mixture.density import responsibilities
from betajax.mixture.masses import sample_with_masses
from betajax.runtime.arrays import take
from betajax.runtime.compiled import program
from betajax.runtime.tracing import PyTree


def ask(result: Regression, covariates: Covariates, given: PyTree, *, question: Any) -> Array:
    """Return ``question(mixtures, *given)``, where both hold one entry for each row of a block."""
    return by_row(_answer, (result,), (covariates, given), 1, question=question)


@program
def _answer(result: Regression, blocks: PyTree, *, question: Any) -> Array:
    return jax.lax.map(lambda block: question(row_mixtures(result, block[0]), *block[1]), blocks)


@jax.vmap
def mean(mixture: Mixture) -> Array:
    """Return the mean, (d,). For counts it is that of the proportion."""
    return marginals.mean(mixture)


@jax.vmap
def quantiles(mixture: Mixture, probabilities: Array, trials: Array | None) -> Array:
    """Return the quantiles, (Q, d)."""
    return marginals.ppf(mixture, probabilities[:, None], total_count=trials)


def draw(mixtures: Mixture, seeds: Array, trials: Array | None) -> Array:
    """Return a random response for each row, (B, d). For counts it is the successes."""
    label_key, row_key = jax.random.split(jax.random.key(seeds[0]))
    (size, k), family, cells = mixtures.weights.shape, mixtures.family, take(mixtures.cells, 0)
    labels = k * jnp.arange(size) + jax.random.categorical(label_key, jnp.log(mixtures.weights))
    # As one mixture of all the rows' components, they are drawn far faster than under `vmap`.
    weights, params, masses = jax.tree.map(
        lambda leaf: jax.lax.collapse(leaf, 0, 2),
        (mixtures.weights, mixtures.params, mixtures.masses),
    )
    rows = sample_with_masses(
        row_key, assemble(family, weights, params, cells, masses), labels, trials
    )
    return family.encoder.from_unit_scale(rows, cells) if trials is None else rows[..., 0]


@jax.vmap
def posterior(mixture: Mixture, y: Array) -> Array:
    """Return the responsibilities, (K,)."""
    return responsibilities(mixture, y[None])[0]


@jax.vmap
def probabilities_around(mixture: Mixture, y: Array) -> Array:
    """Return the probability below the cell of each part, and that up to its top, (2, d)."""
    if y.ndim == 2:
        return marginals.cdf(mixture, jnp.stack([y[:, 0] - 1, y[:, 0]]), total_count=y.sum())
    cells = mixture.cells
    unit, widths = (y - cells.low) / cells.span, edge_widths(cells)
    lower, upper = (side[:, 0] for side in at_edges(unit[:, None], cells))
    half = jnp.maximum(cells.step / 2, 1e-9 * jnp.minimum(unit, 1 - unit))
    ends = jnp.stack(
        [
            jnp.where(upper, 1 - widths[:, 1], unit - half),
            jnp.where(lower, widths[:, 0], unit + half),
        ]
    )
    below, up_to = marginals.cdf(mixture, cells.to_units(ends))
    return jnp.stack([jnp.where(lower, 0, below), jnp.where(upper, 1, up_to)])
