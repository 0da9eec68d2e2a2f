"""The density of rows under a mixture, and their responsibilities."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from betajax.data.batch import Batch, DataFlags
from betajax.data.blocks import join_blocks
from betajax.data.precision import keeps_precision
from betajax.mixture import Mixture
from betajax.mixture.inputs import read_points, read_recorded
from betajax.mixture.scorer import RowScorer
from betajax.runtime.arrays import where_leading
from betajax.runtime.compiled import program


@program
def score_rows(mixture: Mixture, batch: Batch, flags: DataFlags, *, answer: str) -> Array:
    """Return "log_prob", (N,), "responsibilities", (N, K), or the likeliest "labels", (N,)."""
    encoder = mixture.family.encoder
    # Labels need few digits, unless a component is about as narrow as a cell.
    exact = answer != "labels" or flags.ties
    scorer = RowScorer.of(mixture, dataclasses.replace(flags, exact=exact))

    def score(rows: Batch) -> Array:
        _, log_joint, offsets = scorer.score(rows)
        if answer == "labels":
            return log_joint.argmax(axis=0)
        if answer == "responsibilities":
            return jax.nn.softmax(log_joint, axis=0).T
        # One component, as a classifier often has, needs no exponential and no logarithm.
        return offsets + (log_joint[0] if len(log_joint) == 1 else jax.nn.logsumexp(log_joint, 0))

    scores = join_blocks(jax.lax.map(score, batch.split(encoder.padding)), batch.x.shape[0])
    return scores if batch.valid is None else where_leading(batch.valid, scores, jnp.nan)


@program
def sum_log_probs(mixture: Mixture, batch: Batch, flags: DataFlags) -> Array:
    """Return the weighted sum of the rows' log-densities."""
    return (batch.row_weights() * score_rows(mixture, batch, flags, answer="log_prob")).sum()


@keeps_precision
def log_prob(mixture: Mixture, x: ArrayLike, *, clean: bool = False) -> Array:
    """Return the log-density, or log-probability, of each row.

    Inside the bounds it is the exact density. At an edge, and in an edge cell that held training
    values, it is the cell's mean density. Missing entries are left out. So is a column that was
    constant in training, as long as it keeps its value; another value there scores very low.

    Parameters
    ----------
    mixture : Mixture
    x : array_like, shape (N, d) or (N,)
    clean : bool, default False
        Promise that `x` has no edge values and no missing values, which makes a traced call
        cheaper.

    Returns
    -------
    Array, shape (N,)
        Under a trace, NaN for an invalid row. Concrete invalid data raises `ValueError`.
    """
    return score_rows(*read_points(mixture, x, clean=clean), answer="log_prob")


@keeps_precision
def responsibilities(
    mixture: Mixture, x: ArrayLike, *, row_prior: ArrayLike | None = None, clean: bool = False
) -> Array:
    """Return the posterior probability of each component for each row.

    In a rounded column in which some component is only a few steps wide, a value counts with
    the probability of its cell, as in the fit.

    Parameters
    ----------
    mixture, x, clean
        As for `log_prob`.
    row_prior : array_like, shape (N, K), optional
        Factors ≥ 0 on the mixing weights, row by row.

    Returns
    -------
    Array, shape (N, K)
    """
    return score_rows(
        *read_recorded(mixture, x, row_prior=row_prior, clean=clean), answer="responsibilities"
    )


@keeps_precision
def log_likelihood(
    mixture: Mixture,
    x: ArrayLike,
    sample_weight: ArrayLike | None = None,
    *,
    labels: ArrayLike | None = None,
    row_prior: ArrayLike | None = None,
    clean: bool = False,
) -> Array:
    """Return the weighted sum of `log_prob`.

    In a rounded column in which some component is only a few steps wide, a value counts with
    the mean density over its cell instead, since the density at one point says little there.

    Parameters
    ----------
    mixture, x, clean
        As for `log_prob`.
    sample_weight : array_like, shape (N,), optional
        Factors on the rows' terms. A row of weight zero has no effect, whatever it holds.
    labels, row_prior : optional
        As for `fit`. A labelled row counts with its own component's weight and density only.

    Returns
    -------
    Array, shape ()
    """
    return sum_log_probs(
        *read_recorded(mixture, x, sample_weight, labels=labels, row_prior=row_prior, clean=clean)
    )
