"""One small block that stands for the data while starts are tried."""

import jax
import jax.numpy as jnp
from jax import Array

from betajax.blocks import SINGLE_BLOCK, SparseRows, sum_blocks
from betajax.cells import Encoding, spaced_rows
from betajax.em import Block, read_block
from betajax.fitting.problem import Problem
from betajax.validation import Checked

_UNBINNED_ROWS = 1024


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
    second = min(n, int(min(2**16, 2**20 / n_slots) / problem.family.cost**0.5))
    return [first, second] if second > first and n_slots > 1 else [first]


def summarise(
    problem: Problem, data: Checked, size: int | None, phase: Array
) -> tuple[Problem | None, Array]:
    """Return the summary, and the weight that is one row's evidence in it.

    Rows that lie on a line are binned, which loses next to nothing. Others are subsampled to
    `size`. Small data needs no summary, and gets None.
    """
    n, evidence = data.x.shape[0], jnp.ones_like(problem.unit)
    if size is None:
        if n <= _UNBINNED_ROWS or not _can_bin(problem):
            return None, evidence
        return _bin(problem, 512 if n <= 2**11 else 1024 if n <= 2**17 else 2048), evidence

    data = data._replace(weights=data.weights / problem.unit, valid=None)
    if size < n:
        share, rows = data.weights.sum() / size, spaced_rows(data.weights, size, phase)
        data = jax.tree.map(lambda leaf: leaf[rows], data)._replace(weights=jnp.full(size, share))
        evidence = jnp.maximum(share, 1)
    return problem.with_block(read_block(problem.family, problem.encoding, data)[0]), evidence


def _bin(problem: Problem, n_bins: int) -> Problem:
    """Replace the rows in each bin by their mean features."""

    def tally(encoding: Encoding, blocks: Block) -> Array:
        def count(block: Block) -> Array:
            bins = (problem.family.position(block.features, encoding) * (n_bins - 1)).astype(
                jnp.int32
            )
            sums = jnp.vstack([block.features * block.weights, block.weights])
            return jax.ops.segment_sum(sums.T, bins, n_bins)

        return sum_blocks(count, blocks).T

    totals = problem.placement.sum(tally, problem.encoding, problem.blocks)
    weights = totals[-1]
    return problem.with_block(Block(totals[:-1] / jnp.where(weights > 0, weights, 1), weights))
