"""Fresh starts: sets of rows in the family's embedding, each fitted by its moments."""

import enum
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from betajax.fitting.problem import Problem
from betajax.fitting.summary import leanings
from betajax.simplex import dot, normalise
from betajax.tracing import AnyArray, PyTree

_SEED_CANDIDATES = 4
_LLOYD_STEPS = 4
_MAX_DIMENSIONS = 32
_POWER_STEPS = 8
_NARROWEST = 0.02
"""The least variance of a scattered set on a line, as a share of the greatest."""


class Style(enum.IntEnum):
    """The kinds of fresh start. Each finds mixtures that the others miss."""

    K_MEANS = 0
    """Clusters side by side, from k-means++."""
    BACKGROUND = 1
    """K − 1 such clusters, and one component that is fitted to all the rows."""
    SCATTERED = 2
    """Overlapping sets of random sizes around random rows, for components inside each other."""


class Sketch(NamedTuple):
    """A summary's rows as points, with the random numbers that all trials draw on.

    Attributes
    ----------
    points : (D, M)
    weights : (M,)
    thinning : ()
        The number of the data's rows for which each of the summary's stands.
    active : (K,)
        The components in use. A sweep over K keeps one shape and masks the others.
    dice : (2, 5, n)
        Uniform numbers. Trial t uses the fractional part of ``dice[0] + t * dice[1]``.
    seed : (2,)
        The data of a PRNG key, for a trial that needs more.
    """

    points: Array
    weights: Array
    thinning: Array
    active: Array
    dice: Array
    seed: Array

    def roll(self, trial: Array) -> Array:
        """Return this trial's uniform numbers, (5, n), with n ≥ 32 and n ≥ 2K."""
        return (self.dice[0] + trial.astype(self.dice.dtype) * self.dice[1]) % 1


def throw_dice(key: Array, n_slots: int, dtype: DTypeLike) -> Array:
    """Return the uniform numbers of a `Sketch`, which do not depend on the dtype."""
    return jax.random.uniform(key, (2, 5, max(2 * n_slots, 32)), jnp.float32).astype(dtype)


def draw_sketch(
    key: Array, summary: Problem, thinning: Array, active: Array, dice: Array
) -> Sketch:
    """Embed the summary's rows."""
    weights = summary.block.weights
    points = summary.family.embed(summary.block.features, weights, summary.encoding)
    if not isinstance(points, Array) or len(points) > _MAX_DIMENSIONS:
        points = _principal_scores(key, points, weights, active)
    return Sketch(points, weights, thinning, active, dice, jax.random.key_data(key)[:2])


def _principal_scores(key: Array, points: AnyArray, weights: Array, active: Array) -> Array:
    """Project onto the leading principal axes, where K clusters are not drowned in noise."""
    rank = min(len(active) + 2, points.shape[0])
    shares = normalise(weights)

    def project(axes: Array) -> Array:
        scores = points.T @ axes
        return scores - dot(shares, scores)[None]

    def refine(_: int, axes: Array) -> Array:
        return jnp.linalg.qr(points @ (shares[:, None] * project(axes)))[0]

    axes = jax.random.normal(key, (points.shape[0], rank), weights.dtype)
    # With more columns than rows, the clusters' axes barely stand out, and spare ones are noise.
    wide = points.shape[0] > points.shape[1]
    scores = project(jax.lax.fori_loop(0, _POWER_STEPS * (5 if wide else 1), refine, axes))
    in_use = jnp.arange(rank) < active.sum() + (-1 if wide else 2)
    return jnp.where(in_use[:, None], scores.T, 0)


def pick_rows(weights: Array, uniforms: Array) -> Array:
    """Draw rows by inverting the cumulative weight, so that repeated and padded rows agree."""
    cumulative = jnp.cumsum(weights)
    rows = (cumulative[None] <= (uniforms * (1 - 1e-6) * cumulative[-1])[:, None]).sum(axis=1)
    return jnp.where(cumulative[-1] > 0, rows, 0)


def squared_distances(centres: Array, points: Array) -> Array:
    """Return the distances between `centres`, (C, D), and `points`, (D, M)."""
    squares = (centres**2).sum(axis=1)[:, None] + (points**2).sum(axis=0)[None]
    return jnp.maximum(squares - 2 * dot(centres, points), 0)


def _seed(sketch: Sketch, uniforms: Array) -> Array:
    """Return centres by greedy k-means++: of a few far rows, keep the one that helps most."""
    points, weights = sketch.points, sketch.weights

    def add_centre(nearest: Array, draws: Array) -> tuple[Array, Array]:
        candidates = points.T[pick_rows(weights * nearest, draws)]
        options = jnp.minimum(nearest[None], squared_distances(candidates, points))
        best = jnp.argmin(dot(options, weights))
        return options[best], candidates[best]

    draws = uniforms[:_SEED_CANDIDATES, : len(sketch.active)].T
    # The first centre is one plain draw, so that starts differ.
    draws = draws.at[0].set(draws[0, 0])
    return jax.lax.scan(add_centre, jnp.full_like(weights, 1e12), draws)[1]


def _k_means(summary: Problem, sketch: Sketch, uniforms: Array, in_use: Array) -> Array:
    """Return each row's weight in the cluster of its nearest centre, (K, M)."""
    log_priors, weights = summary.block.log_priors, sketch.weights[None]
    penalties = jnp.where(in_use, 0, jnp.inf).astype(weights.dtype)[:, None]

    def recentre(centres: Array, members: Array) -> Array:
        counts = members.sum(axis=1, keepdims=True)
        return jnp.where(counts > 0, dot(members, sketch.points.T) / counts, centres)

    def lloyd(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        distances = squared_distances(state[0], sketch.points) + penalties
        members = jnp.where(distances == distances.min(axis=0, keepdims=True), weights, 0)
        return recentre(state[0], members), members

    centres = _seed(sketch, uniforms)
    if log_priors is not None:
        # A component starts among the rows that are known to favour it.
        centres = recentre(centres, leanings(log_priors) * weights)
        penalties -= 2 * jnp.maximum(log_priors, -1e6)
    members = jnp.zeros((len(centres), weights.size), centres.dtype)
    return jax.lax.fori_loop(0, _LLOYD_STEPS, lloyd, (centres, members))[1]


def _neighbourhoods(sketch: Sketch, rows: Array, sizes: Array) -> Array:
    """Return soft sets around `rows`, (C, M), from a few rows at size 0 to nearly all at size 1."""
    distances = squared_distances(sketch.points.T[rows], sketch.points)
    typical = dot(distances, normalise(sketch.weights))[:, None] + 1e-12
    # Distances differ less and less as dimensions are added, and so must the widths.
    root = len(sketch.points) ** 0.5
    widths = 2 * typical / root * _NARROWEST ** ((1 - sizes[:, None]) * 2 / (1 + root))
    return jnp.exp(-distances / widths)


@jax.jit
def fresh_start(
    summary: Problem, sketch: Sketch, trial: Array, style: Array
) -> tuple[Array, PyTree]:
    """Return the weights and parameters of one start."""
    uniforms, n_slots, weights = sketch.roll(trial), len(sketch.active), sketch.weights[None]
    last = jnp.arange(n_slots) == sketch.active.sum() - 1
    background = last & (style == int(Style.BACKGROUND))
    members = _k_means(summary, sketch, uniforms, sketch.active & ~background)
    members = jnp.where(background[:, None], weights / n_slots, members)
    places, sizes = uniforms[-1, : 2 * n_slots].reshape(2, -1)
    scattered = _neighbourhoods(sketch, pick_rows(sketch.weights, places), sizes) * weights
    members = jnp.where(style == int(Style.SCATTERED), scattered, members)
    counts = jnp.maximum(members.sum(axis=1), np.finfo(members.dtype).eps)
    params = summary.family.start(summary.block.features, members, sketch.weights, summary.encoding)
    return normalise(jnp.where(sketch.active, counts, 0)), params
