"""One small block that stands for the data while starts are tried."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Encoding
from betajax.data.batch import Batch
from betajax.data.blocks import SINGLE_BLOCK, SparseRows, stratified_rows
from betajax.fitting.problem import Problem
from betajax.fitting.search.relabelling import label_strengths
from betajax.fitting.settings import SEARCH
from betajax.mixture.scorer import Block, encode_block
from betajax.runtime.arrays import normalise, take

_FINE_BINS = 2048
_APART = 3
"""The bins for the negative codes of `Encoder.position`."""


def subsample_sizes(problem: Problem, batch: Batch) -> list[int | None]:
    """Return the size of the subsample in each stage of the search, or None for no subsample."""
    n, n_slots = batch.x.shape[0], len(problem.active)
    whole = n <= SINGLE_BLOCK and problem.placement.mesh is None
    if whole or isinstance(batch.x, SparseRows) or _is_binned(problem, n):
        return [None]
    wanted = min(SEARCH.rows_per_component * n_slots, SEARCH.cheap_rows)
    first = max(SINGLE_BLOCK, wanted)
    first = n if n <= SEARCH.first_slack * first else first
    most = min(SEARCH.max_second_rows, SEARCH.max_second_size / n_slots)
    second = int(most / problem.family.hints.cost**0.5)
    second = n if n <= SEARCH.whole_data_slack * second else second
    return [first, second] if second > first and n_slots > 1 else [first]


def summarise(
    key: Array, problem: Problem, batch: Batch, size: int | None
) -> tuple[Problem | None, Array]:
    """Return the summary, and its thinning: the weight of the data over the summary's own.

    It is a subsample of `size` rows. Without a size it is bins, or None for small data.
    """
    n, thinning = batch.x.shape[0], jnp.ones_like(problem.unit)
    if size is None:
        n_bins = max(bins for rows, bins in SEARCH.n_bins if n > rows)
        return _bin(problem, n_bins) if _is_binned(problem, n) else None, thinning

    batch = batch._replace(valid=None)
    if size < n:
        thinning = jnp.maximum(batch.weights.sum() / size, 1)
        probabilities = _inclusion_probabilities(batch, SEARCH.labelled_share)
        rows = stratified_rows(probabilities, jax.random.uniform(key, (size,), jnp.float32))
        weights = batch.weights[rows] / (probabilities[rows] * size * thinning)
        batch = take(batch, rows)._replace(weights=weights)
    block = encode_block(problem.family.encoder, problem.encoding, batch)[0]
    prior = problem.constraints.prior.scaled(1 / thinning)
    return problem.with_block(block)._replace(
        offset=problem.offset / thinning,
        unit=problem.unit * thinning,
        constraints=problem.constraints._replace(prior=prior),
    ), thinning


def _is_binned(problem: Problem, n_rows: int) -> bool:
    unlabelled = problem.blocks.log_priors is None
    linear = isinstance(problem.blocks.features, Array) and problem.lies_on_a_line
    return n_rows > SEARCH.min_binned_rows and unlabelled and linear


def _inclusion_probabilities(batch: Batch, labelled_share: float) -> Array:
    """Return each row's probability in one draw. The labels of every class get their share."""
    plain = normalise(batch.weights)
    if batch.log_priors is None:
        return plain
    by_class = label_strengths(batch.log_priors.T) * plain[None]
    totals = by_class.sum(axis=1, keepdims=True)
    labelled = (by_class / jnp.where(totals > 0, totals, 1)).mean(axis=0)
    return normalise((1 - labelled_share) * plain + labelled_share * labelled)


def _bin(problem: Problem, n_bins: int) -> Problem:
    """Replace the rows in each bin by their mean features."""

    def tally(encoding: Encoding, block: Block) -> Array:
        places = problem.family.encoder.position(block.features, encoding)
        bins = _APART + jnp.where(places < 0, places, places * (_FINE_BINS - _APART - 1))
        sums = jnp.vstack([block.features * block.weights[None], block.weights])
        return jax.ops.segment_sum(sums.T, bins.astype(jnp.int32), _FINE_BINS)

    fine = problem.add_up(tally, problem.encoding)
    totals = jax.ops.segment_sum(fine, _join_bins(fine[_APART:, -1] > 0, n_bins), n_bins).T
    weights = totals[-1]
    means = totals[:-1] / jnp.where(weights > 0, weights, 1)[None]
    return problem.with_block(Block(means, weights))


def _join_bins(occupied: Array, n_bins: int) -> Array:
    """Share out the `occupied` fine bins evenly, so that no bin is spent on an empty stretch."""
    ranks = jnp.cumsum(occupied, dtype=jnp.int32)
    joined = jnp.maximum(ranks - 1, 0) * (n_bins - _APART) // jnp.maximum(ranks[-1], 1)
    return jnp.concatenate([np.arange(_APART, dtype=np.int32), _APART + joined])
