"""Questions about the response of each row of covariates."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from betajax.cells.geometry import at_edges, edge_widths
from betajax.data.batch import Covariates
from betajax.data.blocks import join_blocks, split_rows
from betajax.inference.regression.result import Regression, row_mixtures
from betajax.mixture import Mixture, marginals
from betajax.mixture.density import responsibilities
from betajax.mixture.sampling import sample
from betajax.runtime.compiled import program
from betajax.runtime.tracing import PyTree


@program
def ask(result: Regression, covariates: Covariates, given: PyTree, *, question: Any) -> Array:
    """Return ``question(mixture, *given)`` for each row, with that row's part of `given`."""

    def answer(block: PyTree) -> Array:
        return jax.vmap(question)(row_mixtures(result, block[0]), *block[1])

    return join_blocks(
        jax.lax.map(answer, split_rows((covariates, given), 1)), len(covariates.mean)
    )


def mean(mixture: Mixture) -> Array:
    """Return the mean, (d,). For counts it is that of the proportion."""
    return marginals.mean(mixture)


def quantiles(mixture: Mixture, probabilities: Array, trials: Array | None) -> Array:
    """Return the quantiles, (Q, d)."""
    return marginals.ppf(mixture, probabilities[:, None], total_count=trials)


def draw(mixture: Mixture, seed: Array, trials: Array | None) -> Array:
    """Return one random response, (d,). For counts it is the successes."""
    rows = sample(jax.random.key(seed), mixture, 1, total_count=trials)[0]
    return rows[0] if trials is None else rows[0, :, 0]


def posterior(mixture: Mixture, y: Array) -> Array:
    """Return the responsibilities, (K,)."""
    return responsibilities(mixture, y[None])[0]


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
