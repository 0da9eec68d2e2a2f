"""A summary's rows as points in a space where distances make sense, for proposing starts."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.fitting.problem import Problem
from betajax.fitting.settings import SEARCH
from betajax.runtime.arrays import dot, normalise
from betajax.runtime.compiled import program
from betajax.runtime.tracing import AnyArray


class Embedding(NamedTuple):
    """M rows as `points`, (D, M), with their `weights`, (M,)."""

    points: Array
    weights: Array

    def squared_distances(self, centres: Array) -> Array:
        """Return the squared distances, (C, M), of the rows from `centres`, (C, D)."""
        squares = (centres**2).sum(axis=1)[:, None] + (self.points**2).sum(axis=0)[None]
        return jnp.maximum(squares - 2 * dot(centres, self.points), 0)


@program
def embed_rows(summary: Problem) -> AnyArray:
    """Return the encoder's points, (D, M)."""
    features, weights, _ = summary.block
    return summary.family.encoder.embed(features, weights, summary.encoding)


def embed(key: Array, summary: Problem) -> Embedding:
    """Take the encoder's points, or their leading principal components if they are long."""
    points, weights = embed_rows(summary), summary.block.weights
    if not isinstance(points, Array) or len(points) > SEARCH.max_dimensions:
        points = _principal_scores(key, points, weights, summary.active)
    return Embedding(points, weights)


def _principal_scores(key: Array, points: AnyArray, weights: Array, active: Array) -> Array:
    """Project onto K + 2 axes by subspace iteration, so that noise does not drown K clusters."""
    rank, probabilities = min(len(active) + 2, points.shape[0]), normalise(weights)

    def project(axes: Array) -> Array:
        scores = points.T @ axes
        return scores - dot(probabilities, scores)[None]

    def refine(_: int, axes: Array) -> Array:
        return jnp.linalg.qr(points @ (probabilities[:, None] * project(axes)))[0]

    # With more columns than rows, the K − 1 axes of the clusters barely stand out from noise.
    wide = points.shape[0] > points.shape[1]
    n_steps = SEARCH.wide_pca_steps if wide else SEARCH.pca_steps
    axes = jax.random.normal(key, (points.shape[0], rank), weights.dtype)
    scores = project(jax.lax.fori_loop(0, n_steps, refine, axes))
    in_use = jnp.arange(rank) < active.sum() + (-1 if wide else 2)
    return jnp.where(in_use[:, None], scores.T, 0)


def draw_uniforms(key: Array, like: Array, *sizes: int) -> list[Array]:
    """Return vectors of uniform numbers that are the same in any dtype.

    They come from one call to `jax.random`, since every call adds to the compilation.
    """
    uniforms = jax.random.uniform(key, (sum(sizes),), jnp.float32).astype(like.dtype)
    return jnp.split(uniforms, np.cumsum(sizes)[:-1])


def pick_rows(weights: Array, uniforms: Array) -> Array:
    """Draw rows by inverting the cumulative weight, so that repeated and padded rows agree."""
    cumulative = jnp.cumsum(weights)
    rows = (cumulative[None] <= (uniforms * (1 - 1e-6) * cumulative[-1])[:, None]).sum(axis=1)
    return jnp.where(cumulative[-1] > 0, rows, 0)
