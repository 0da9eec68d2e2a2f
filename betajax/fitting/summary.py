"""One small block that stands for the data while starts are tried."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.blocks import SINGLE_BLOCK, SparseRows, sum_blocks
from betajax.cells import Encoding, spaced_rows
from betajax.em import Block, read_block
from betajax.fitting.problem import Problem
from betajax.validation import Checked

_UNBINNED_ROWS = 384
_FINE_BINS = 2048
_LABELLED_SHARE = 0.25
"""The share of a subsample that is set aside for rows with labels."""


def _can_bin(problem: Problem) -> bool:
    return problem.blocks.log_priors is None and problem.family.lies_on_a_line(
        problem.encoding.cells
    )


def subsample_sizes(problem: Problem, data: Checked, n_slots: int) -> list[int | None]:
    """Return the sizes of a first subsample and perhaps a larger one, or None for none."""
    n = data.x.shape[0]
    whole = n <= SINGLE_BLOCK and problem.placement.mesh is None
    if whole or isinstance(data.x, SparseRows) or (n > _UNBINNED_ROWS and _can_bin(problem)):
        return [None]
    # Some 40 rows of a component of 1% weight; more if there are many components.
    first = min(n, max(SINGLE_BLOCK, min(256 * n_slots, 2**14)))
    second = int(min(2**16, 2**20 / n_slots) / problem.family.cost**0.5)
    # Where all the rows cost little more, they spare the search a subsample's noise.
    second = n if n <= 1.6 * second else second
    return [first, second] if second > first and n_slots > 1 else [first]


def summarise(
    problem: Problem, data: Checked, size: int | None, phase: Array
) -> tuple[Problem | None, Array]:
    """Return the summary, and the number of the data's rows for which each of its own stands.

    Rows that lie on a line are binned, which loses next to nothing. Others are subsampled to
    `size`. Small data needs no summary, and gets None.
    """
    n, thinning = data.x.shape[0], jnp.ones_like(problem.unit)
    if size is None:
        if n <= _UNBINNED_ROWS or not _can_bin(problem):
            return None, thinning
        return _bin(problem, 256 if n <= 2**14 else 512 if n <= 2**17 else 1024), thinning

    data = data._replace(valid=None)
    if size < n:
        thinning = jnp.maximum(data.weights.sum() / size, 1)
        chances = _inclusion_probabilities(data)
        rows = spaced_rows(chances, size, phase)
        weights = data.weights[rows] / (chances[rows] * size * thinning)
        data = jax.tree.map(lambda leaf: leaf[rows], data)._replace(weights=weights)
    summary = problem.with_block(read_block(problem.family, problem.encoding, data)[0])
    return summary._replace(
        offset=problem.offset / thinning,
        unit=problem.unit * thinning,
        prior=jax.tree.map(lambda value: value / thinning, problem.prior),
    ), thinning


def leanings(log_priors: Array) -> Array:
    """Return how far each row's prior, (K, B), favours each component. It is 0 without a label."""
    shares = jax.nn.softmax(log_priors, axis=0)
    return shares - shares.min(axis=0, keepdims=True)


def _inclusion_probabilities(data: Checked) -> Array:
    """Return each row's probability in one draw. The labels of every class get their share."""
    plain = data.weights / data.weights.sum()
    if data.log_priors is None:
        return plain
    by_class = leanings(data.log_priors.T) * plain[None]
    totals = by_class.sum(axis=1, keepdims=True)
    labelled = (by_class / jnp.where(totals > 0, totals, 1)).mean(axis=0)
    mixed = (1 - _LABELLED_SHARE) * plain + _LABELLED_SHARE * labelled
    return mixed / mixed.sum()


def _bin(problem: Problem, n_bins: int) -> Problem:
    """Replace the rows in each bin by their mean features."""

    def tally(encoding: Encoding, blocks: Block) -> Array:
        def count(block: Block) -> Array:
            bins = (problem.family.position(block.features, encoding) * (_FINE_BINS - 1)).astype(
                jnp.int32
            )
            sums = jnp.vstack([block.features * block.weights[None], block.weights])
            return jax.ops.segment_sum(sums.T, bins, _FINE_BINS)

        return sum_blocks(count, blocks)

    fine = problem.placement.sum(tally, problem.encoding, problem.blocks)
    totals = jax.ops.segment_sum(fine, _join_bins(fine[:, -1] > 0, n_bins), n_bins).T
    weights = totals[-1]
    return problem.with_block(
        Block(totals[:-1] / jnp.where(weights > 0, weights, 1)[None], weights)
    )


def _join_bins(occupied: Array, n_bins: int) -> Array:
    """Share out the occupied fine bins evenly. Those of edges and missing values stay apart."""
    places = np.arange(_FINE_BINS) / (_FINE_BINS - 1)
    inner = abs(places - 0.5) < 0.485
    ranks = jnp.cumsum(occupied & inner, dtype=jnp.int32)
    joined = 3 + jnp.maximum(ranks - 1, 0) * (n_bins - 3) // jnp.maximum(ranks[-1], 1)
    return jnp.where(inner, joined, np.select([places == 0, places == 1], [0, 1], 2).astype("i4"))
