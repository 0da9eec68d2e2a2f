"""Candidate moves on a mixture: a merge and a split for each component, and some insertions."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.fitting.search.embedding import Embedding, draw_uniforms, pick_rows
from betajax.fitting.settings import SEARCH
from betajax.runtime.arrays import dot, normalise


class Moves(NamedTuple):
    """The moves for K components and M rows."""

    partners: Array  # (K,): the component that each would be merged into.
    sides: Array  # (K, M): the share of each row that goes to the first half of each split.
    neighbourhoods: Array  # (Q, M): the soft sets of rows from which insertions start.


def list_moves(
    key: Array, embedding: Embedding, log_responsibilities: Array, sound: Array, cost: float
) -> Moves:
    """Return the moves. A line has fewer places for insertions, and a costly family tries fewer."""
    points, weights = embedding
    n_insertions = round(SEARCH.n_insertions * min(len(points) / 2, 1) / cost**0.25)
    seeds, places, sizes = draw_uniforms(key, weights, len(sound), n_insertions, n_insertions)
    clusters = jnp.exp(log_responsibilities) * weights[None]
    counts = clusters.sum(axis=1, keepdims=True) + 1e-6
    centres = dot(clusters, points.T) / counts
    scales = jax.lax.rsqrt(jnp.maximum(dot(clusters, points.T**2) / counts - centres**2, 1e-5))

    # Half of the insertions are around outliers, which a missing component would leave.
    excess = jnp.maximum(_scaled_distances(points, centres, scales) - len(points), 0)
    outlying = (clusters * (excess**SEARCH.outlier_power + 1e-3)).sum(axis=0)
    around = pick_rows(normalise(weights) + normalise(outlying), places)
    through = jax.vmap(pick_rows)(clusters, seeds[:, None])[:, 0]
    return Moves(
        _partners(clusters, log_responsibilities, sound),
        _sides(points, centres, scales, points.T[through]),
        _neighbourhoods(points, points.T[around], scales[clusters[:, around].argmax(0)], sizes),
    )


def _partners(clusters: Array, log_responsibilities: Array, sound: Array) -> Array:
    """Return for each component the sound one, besides itself, that explains its rows best."""
    affinity = dot(clusters, jnp.maximum(log_responsibilities, -1e4).T)
    others = sound[None] & ~np.eye(len(sound), dtype=bool)
    return jnp.where(others, affinity, -jnp.inf).argmax(axis=1)


def _sides(points: Array, centres: Array, scales: Array, through: Array) -> Array:
    """Cut each component at its centre, across the line `through` one of its rows."""
    axes = (through - centres) * scales
    directions = axes * scales * jax.lax.rsqrt((axes**2).sum(axis=1, keepdims=True) + 1e-12)
    along = dot(directions, points) - (directions * centres).sum(axis=1, keepdims=True)
    return jax.nn.sigmoid(SEARCH.split_sharpness * along)


def _neighbourhoods(points: Array, origins: Array, scales: Array, sizes: Array) -> Array:
    """Return soft sets around the `origins`, whose `sizes` are in [0, 1]."""
    (least, most), sizes = SEARCH.insertion_widths, sizes[:, None]
    widths = len(points) * least * (most / least) ** sizes
    # In many dimensions the row itself would dwarf even its nearest neighbours, hence the cap.
    excess = _scaled_distances(points, origins, scales) - (len(points) - 1) * sizes
    return jnp.exp(-jnp.maximum(excess, 0) / widths)


def _scaled_distances(points: Array, origins: Array, scales: Array) -> Array:
    """Return the squared distances of the rows from `origins`, (C, M), each in its own metric."""
    slopes = jnp.hstack([scales**2, -2 * origins * scales**2])
    constants = ((origins * scales) ** 2).sum(axis=1, keepdims=True)
    return dot(slopes, jnp.vstack([points**2, points])) + constants
