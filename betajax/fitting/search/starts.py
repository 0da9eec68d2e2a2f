"""Fresh starts: K sets of rows in the embedding, each fitted by the method of moments."""

import enum

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.fitting.problem import Problem
from betajax.fitting.search.embedding import Embedding, draw_uniforms, pick_rows
from betajax.fitting.search.relabelling import label_strengths
from betajax.fitting.settings import SEARCH
from betajax.runtime.arrays import dot, normalise
from betajax.runtime.tracing import PyTree


class Style(enum.IntEnum):
    """The kinds of fresh start. Each finds mixtures that the others miss."""

    K_MEANS = 0  # Clusters side by side, from greedy k-means++ (Arthur and Vassilvitskii, 2007).
    BACKGROUND = 1  # K − 1 such clusters, and one component that is fitted to all the rows.
    SCATTERED = 2
    """Overlapping sets of random sizes around random rows, for components inside each other."""


def fresh_start(
    key: Array, summary: Problem, embedding: Embedding, style: Array
) -> tuple[Array, PyTree]:
    """Return the weights and parameters of one start."""
    active, weights = summary.active, embedding.weights[None]
    k = len(active)
    seeds, centres, sizes = draw_uniforms(key, weights, k * SEARCH.seed_candidates, k, k)
    is_background = (jnp.arange(k) == active.sum() - 1) & (style == int(Style.BACKGROUND))
    clusters = _k_means(
        embedding,
        _seed_centres(embedding, seeds.reshape(k, -1)),
        active & ~is_background,
        summary.block.log_priors,
        SEARCH.lloyd_steps,
    )
    sets = jnp.where(is_background[:, None], weights / k, clusters)
    scattered = _scattered_sets(embedding, centres, sizes, SEARCH.narrowest_set) * weights
    sets = jnp.where(style == int(Style.SCATTERED), scattered, sets)
    counts = jnp.maximum(sets.sum(axis=1), np.finfo(sets.dtype).eps)
    return normalise(jnp.where(active, counts, 0)), summary.start(sets)


def _seed_centres(embedding: Embedding, uniforms: Array) -> Array:
    """Return centres by greedy k-means++: of a few far rows, keep the one that helps most."""
    points, weights = embedding

    def add_centre(nearest: Array, draws: Array) -> tuple[Array, Array]:
        candidates = points.T[pick_rows(weights * nearest, draws)]
        options = jnp.minimum(nearest[None], embedding.squared_distances(candidates))
        best = jnp.argmin(dot(options, weights))
        return options[best], candidates[best]

    # The first centre is one plain draw, so that starts differ.
    uniforms = uniforms.at[0].set(uniforms[0, 0])
    return jax.lax.scan(add_centre, jnp.full_like(weights, 1e12), uniforms)[1]


def _k_means(
    embedding: Embedding, centres: Array, in_use: Array, log_priors: Array | None, n_steps: int
) -> Array:
    """Return each row's weight in the cluster of its nearest centre, (K, M)."""
    weights = embedding.weights[None]
    penalties = jnp.where(in_use, 0, jnp.inf).astype(weights.dtype)[:, None]

    def recentre(centres: Array, clusters: Array) -> Array:
        counts = clusters.sum(axis=1, keepdims=True)
        return jnp.where(counts > 0, dot(clusters, embedding.points.T) / counts, centres)

    def lloyd_step(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        distances = embedding.squared_distances(state[0]) + penalties
        clusters = jnp.where(distances == distances.min(axis=0, keepdims=True), weights, 0)
        return recentre(state[0], clusters), clusters

    if log_priors is not None:
        # A component starts among the rows that are known to favour it.
        centres = recentre(centres, label_strengths(log_priors) * weights)
        penalties -= 2 * jnp.maximum(log_priors, -1e6)
    empty = jnp.zeros((len(centres), weights.size), centres.dtype)
    return jax.lax.fori_loop(0, n_steps, lloyd_step, (centres, empty))[1]


def _scattered_sets(embedding: Embedding, places: Array, sizes: Array, narrowest: float) -> Array:
    """Return soft sets around random rows, (K, M), from a few rows at size 0 to most at size 1."""
    points, weights = embedding
    distances = embedding.squared_distances(points.T[pick_rows(weights, places)])
    typical = dot(distances, normalise(weights))[:, None] + 1e-12
    # Distances differ less and less as dimensions are added, and so must the widths.
    root = len(points) ** 0.5
    widths = 2 * typical / root * narrowest ** ((1 - sizes[:, None]) * 2 / (1 + root))
    return jnp.exp(-distances / widths)
