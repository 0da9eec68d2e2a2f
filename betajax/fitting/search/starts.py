"""Fresh starts: K sets of rows in the embedding, each fitted by the method of moments.

A k-means++ start (Arthur and Vassilvitskii, 2007) finds clusters that lie side by side. A scattered
start has overlapping sets of random sizes, and finds components that lie inside each other.
"""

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


def fresh_start(
    key: Array, summary: Problem, embedding: Embedding, scattered: Array
) -> tuple[Array, PyTree]:
    """Return the weights and parameters of one start."""
    active = summary.active
    places, sizes = draw_uniforms(key, embedding.weights, len(active), len(active))
    clusters = _k_means_sets(embedding, places, active, summary.block.log_priors)
    sets = jnp.where(scattered, _scattered_sets(embedding, places, sizes), clusters)
    sets *= embedding.weights[None]
    counts = jnp.maximum(sets.sum(axis=1), np.finfo(sets.dtype).eps)
    return normalise(jnp.where(active, counts, 0)), summary.start(sets)


def _k_means_sets(
    embedding: Embedding, places: Array, active: Array, log_priors: Array | None
) -> Array:
    """Draw each centre by its squared distance from the earlier ones, and give rows the nearest."""
    points, weights = embedding

    def add_centre(nearest: Array, place: Array) -> tuple[Array, Array]:
        distances = embedding.squared_distances(points.T[pick_rows(weights * nearest, place)])[0]
        return jnp.minimum(nearest, distances), distances

    distances = jax.lax.scan(add_centre, jnp.full_like(weights, 1e12), places[:, None])[1]
    if log_priors is not None:
        # A component starts among the rows that are known to favour it.
        labelled = label_strengths(log_priors) * weights[None]
        counts = labelled.sum(axis=1, keepdims=True)
        from_labels = embedding.squared_distances(dot(labelled, points.T) / (counts + 1e-30))
        distances = jnp.where(counts > 0, from_labels, distances) - 2 * log_priors.clip(min=-1e6)
    distances = jnp.where(active[:, None], distances, jnp.inf)
    return (distances == distances.min(axis=0, keepdims=True)).astype(weights.dtype)


def _scattered_sets(embedding: Embedding, places: Array, sizes: Array) -> Array:
    """Return soft sets around random rows, (K, M), from a few rows at size 0 to most at size 1."""
    points, weights = embedding
    distances = embedding.squared_distances(points.T[pick_rows(weights, places)])
    typical = dot(distances, normalise(weights))[:, None] + 1e-12
    # Distances differ less and less as dimensions are added, and so must the widths.
    root = len(points) ** 0.5
    widths = 2 * typical / root * SEARCH.narrowest_set ** ((1 - sizes[:, None]) * 2 / (1 + root))
    return jnp.exp(-distances / widths)
