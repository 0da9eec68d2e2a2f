"""Data prepared for many passes, and the small summary on which starts are tried."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from betajax.blocks import SINGLE_BLOCK, SparseRows, split_rows, sum_blocks
from betajax.cells import Encoding, spaced_rows
from betajax.families.base import Family, Prior
from betajax.tracing import AnyArray, PyTree

_UNBINNED_ROWS = 1024


class Problem(NamedTuple):
    """All that a climb needs besides its own state.

    Attributes
    ----------
    family, encoding
        The model, and how the rows became features.
    features : pytree
        The rows' features, in blocks along the first axis.
    weights : (blocks, B)
        The rows' weights, in units of `unit`.
    offset : ()
        The part of the log-likelihood that has no parameter.
    unit : ()
        The sample weight that counts as one row: 1, or the mean weight if that is less. Tolerances
        therefore do not loosen when weights are scaled down.
    prior : Prior
        In units of `unit` too.
    """

    family: Family
    encoding: Encoding
    features: PyTree
    weights: Array
    offset: Array
    unit: Array
    prior: Prior


@jax.jit
def prepare(
    family: Family, encoding: Encoding, x: AnyArray, weights: Array, prior: Prior
) -> Problem:
    """Take the features of every row, once."""
    unit = jnp.minimum(weights.sum() / (weights > 0).sum(dtype=weights.dtype), 1)
    blocks, weights = split_rows(x, weights / unit)

    def read(block: tuple[AnyArray, Array]) -> tuple[PyTree, Array]:
        features, offsets = family.features(block[0], encoding)
        return features, (block[1] * offsets).sum()

    features, offsets = jax.lax.map(read, (blocks, weights))
    prior = jax.tree.map(lambda value: value / unit, prior)
    return Problem(family, encoding, features, weights, offsets.sum(), unit, prior)


def summarise(
    problem: Problem, x: AnyArray, phase: Array, n_slots: int
) -> tuple[Problem, Array] | None:
    """Return one block that stands for the data, and the weight that is one row's evidence in it.

    Rows that lie on a line are binned, which loses next to nothing. Others are subsampled.
    Small data needs no summary, and gets None.
    """
    family, encoding, n = problem.family, problem.encoding, x.shape[0]
    first = jax.tree.map(lambda leaf: leaf[0], problem.features)
    if n > _UNBINNED_ROWS and family.position(first, encoding) is not None:
        # The likelihood lost grows like N/bins⁴.
        return _bin(problem, 256 if n <= 2**14 else 1024), jnp.ones_like(problem.unit)
    if n <= SINGLE_BLOCK or isinstance(x, SparseRows):
        return None

    size = min(n, max(SINGLE_BLOCK, 256 * n_slots))
    weights = problem.weights.ravel()[:n]
    features, _ = family.features(x[spaced_rows(weights, size, phase)], encoding)
    share = weights.sum() / size
    features = jax.tree.map(lambda leaf: leaf[None], features)
    return problem._replace(features=features, weights=jnp.full((1, size), share)), jnp.maximum(
        share, 1
    )


def _bin(problem: Problem, n_bins: int) -> Problem:
    def count(block: tuple[Array, Array]) -> Array:
        features, weights = block
        place = problem.family.position(features, problem.encoding)
        assert place is not None
        bins = (place * (n_bins - 1)).astype(jnp.int32)
        return jax.ops.segment_sum(jnp.vstack([features * weights, weights]).T, bins, n_bins)

    totals = sum_blocks(count, (problem.features, problem.weights)).T
    weights = totals[-1]
    features = totals[:-1] / jnp.where(weights > 0, weights, 1)
    return problem._replace(features=features[None], weights=weights[None])
