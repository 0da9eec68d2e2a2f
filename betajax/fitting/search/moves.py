"""Candidate moves on a mixture: pairs to merge, components to split, and places to insert one."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.fitting.problem import Problem
from betajax.fitting.search.embedding import Embedding, draw_uniforms, pick_rows
from betajax.fitting.settings import SEARCH
from betajax.runtime.arrays import dot, normalise


class Moves(NamedTuple):
    """C merges, C splits and Q insertions, on M rows."""

    dropped: Array  # (C,): a merge frees the slot of this component,
    partners: Array  # (C,): and puts the merger in the slot of this one.
    parents: Array  # (C,): the components to split.
    sides: Array  # (C, M): the share of each row that goes to the first half of a split.
    neighbourhoods: Array  # (Q, M): the soft sets of rows from which new components start.


class _Clusters(NamedTuple):
    """The weighted rows, (K, M), with their sums, (K, 1), means and inverse spreads, (K, D)."""

    rows: Array
    counts: Array
    centres: Array
    scales: Array


class Draws(NamedTuple):
    """The uniform numbers behind one proposal: two sets of K, two of Q, and one per move."""

    split_seeds: Array
    split_noise: Array
    insertion_places: Array
    insertion_sizes: Array
    merge_noise: Array
    addition_noise: Array


def draw_for_moves(key: Array, summary: Problem, points: Array) -> Draws:
    """Draw the numbers. A line has fewer places for insertions, and a costly family tries fewer."""
    k, cost = len(summary.active), summary.family.hints.cost
    c, q = (
        min(k, SEARCH.shortlist),
        round(SEARCH.n_insertions * min(len(points) / 2, 1) / cost**0.25),
    )
    return Draws(*draw_uniforms(key, points, k, k, q, q, c, c + q))


def list_moves(
    embedding: Embedding, log_responsibilities: Array, active: Array, unsound: Array, draws: Draws
) -> Moves:
    """Return the moves that look best in the embedding."""
    rows = jnp.exp(log_responsibilities) * embedding.weights[None]
    counts = rows.sum(axis=1, keepdims=True) + 1e-6
    centres = dot(rows, embedding.points.T) / counts
    variances = dot(rows, embedding.points.T**2) / counts - centres**2
    clusters = _Clusters(rows, counts, centres, jax.lax.rsqrt(jnp.maximum(variances, 1e-5)))
    return Moves(
        *_merges(rows, log_responsibilities, active, unsound, SEARCH.shortlist),
        *_splits(embedding.points, clusters, active, draws),
        _neighbourhoods(embedding, clusters, draws),
    )


def _highest(scores: Array, n: int) -> Array:
    if len(scores) <= n:
        return jnp.arange(len(scores), dtype=jnp.int32)
    return jax.lax.top_k(scores, n)[1]


def _merges(
    rows: Array, log_responsibilities: Array, active: Array, unsound: Array, n: int
) -> tuple[Array, Array]:
    """Return components to drop, and for each the other one that explains its rows best."""
    affinity = dot(rows, jnp.maximum(log_responsibilities, -1e4).T)
    others = (active & ~unsound)[None] & ~np.eye(len(affinity), dtype=bool)
    affinity = jnp.where(others, affinity, -jnp.inf)
    closeness = jnp.where(active, affinity.max(axis=1), -jnp.inf)
    dropped = _highest(jnp.where(unsound, jnp.inf, closeness), n)
    return dropped, affinity.argmax(axis=1).astype(jnp.int32)[dropped]


def _splits(points: Array, clusters: _Clusters, active: Array, draws: Draws) -> tuple[Array, Array]:
    """Return components to split, and cuts across the first principal axis of each one's rows."""
    rows, counts, centres, scales = clusters

    def project(axes: Array) -> Array:
        directions = axes * scales * jax.lax.rsqrt((axes**2).sum(axis=1, keepdims=True) + 1e-12)
        return dot(directions, points) - (directions * centres).sum(axis=1, keepdims=True)

    def power_step(_: int, axes: Array) -> Array:
        return dot(rows * project(axes), points.T) * scales / counts

    seeds = points.T[jax.vmap(pick_rows)(rows, draws.split_seeds[:, None])[:, 0]]
    axes = jax.lax.fori_loop(0, SEARCH.split_axis_steps, power_step, (seeds - centres) * scales)
    # The leading eigenvalue, less the Marchenko–Pastur limit for noise, in standard errors.
    excess = (axes**2).sum(axis=1) ** 0.5 - (1 + (len(points) / counts[:, 0]) ** 0.5) ** 2
    merit = counts[:, 0] ** 0.5 * excess + SEARCH.split_noise * draws.split_noise
    parents = _highest(jnp.where(active, merit, -jnp.inf), SEARCH.shortlist)
    return parents, jax.nn.sigmoid(SEARCH.split_sharpness * project(axes)[parents])


def _neighbourhoods(embedding: Embedding, clusters: _Clusters, draws: Draws) -> Array:
    """Return soft sets around random rows, (Q, M). Half of those rows are outliers."""
    (points, weights), n_axes = embedding, len(embedding.points)
    excess = jnp.maximum(_scaled_distances(points, clusters.centres, clusters.scales) - n_axes, 0)
    outlying = (clusters.rows * (excess**SEARCH.outlier_power + 1e-3)).sum(axis=0)
    picked = pick_rows(normalise(weights) + normalise(outlying), draws.insertion_places)
    scales = clusters.scales[clusters.rows[:, picked].argmax(axis=0)]
    distances = _scaled_distances(points, points.T[picked], scales)
    (least, most), sizes = SEARCH.insertion_widths, draws.insertion_sizes[:, None]
    widths = n_axes * least * (most / least) ** sizes
    # In many dimensions the row itself would dwarf even its nearest neighbours, hence the cap.
    return jnp.exp(jnp.minimum((n_axes - 1) * sizes - distances, 0) / widths)


def _scaled_distances(points: Array, origins: Array, scales: Array) -> Array:
    """Return the squared distances of the rows from `origins`, (C, M), each in its own metric."""
    slopes = jnp.hstack([scales**2, -2 * origins * scales**2])
    constants = ((origins * scales) ** 2).sum(axis=1, keepdims=True)
    return dot(slopes, jnp.vstack([points**2, points])) + constants
