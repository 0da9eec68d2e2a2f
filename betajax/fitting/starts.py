"""Fresh starts: k-means++ in the family's embedding, then moments."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.em import posterior
from betajax.fitting.problem import Problem
from betajax.mixture import log_weights
from betajax.simplex import normalise
from betajax.tracing import AnyArray, PyTree

_SEED_CANDIDATES = 4
_LLOYD_STEPS = 4
_MAX_DIMENSIONS = 32
_POWER_STEPS = 8


class Sketch(NamedTuple):
    """A summary's rows as points, with the random numbers that all trials draw on.

    Attributes
    ----------
    points : (D, M)
    weights : (M,)
        In units of `evidence`.
    evidence : ()
        The summary's weight that is worth one row.
    active : (K,)
        The components in use. A sweep over K keeps one shape and masks the others.
    dice : (2, n)
        Uniform numbers. Trial t uses the fractional part of ``dice[0] + t * dice[1]``.
    """

    points: Array
    weights: Array
    evidence: Array
    active: Array
    dice: Array

    def roll(self, trial: Array) -> Array:
        """Return this trial's uniform numbers."""
        return (self.dice[0] + trial.astype(self.dice.dtype) * self.dice[1]) % 1


def count_dice(n_slots: int) -> int:
    """Return how many uniform numbers a trial needs."""
    return 8 * n_slots


def draw_sketch(
    key: Array, summary: Problem, evidence: Array, active: Array, dice: Array
) -> Sketch:
    """Embed the summary's rows."""
    weights = summary.block.weights / evidence
    points = summary.family.embed(summary.block.features, weights, summary.encoding)
    if not isinstance(points, Array) or len(points) > _MAX_DIMENSIONS:
        points = _principal_scores(key, points, weights, active)
    return Sketch(points, weights, evidence, active, dice)


def _principal_scores(key: Array, points: AnyArray, weights: Array, active: Array) -> Array:
    """Project onto the leading principal axes, where K clusters are not drowned in noise."""
    rank = min(len(active) + 2, points.shape[0])
    shares = normalise(weights)

    def project(axes: Array) -> Array:
        scores = points.T @ axes
        return scores - shares @ scores

    def refine(_: int, axes: Array) -> Array:
        return jnp.linalg.qr(points @ (shares[:, None] * project(axes)))[0]

    axes = jax.random.normal(key, (points.shape[0], rank), weights.dtype)
    # With more columns than rows, the clusters' axes barely stand out, and spare ones are noise.
    wide = points.shape[0] > points.shape[1]
    scores = project(jax.lax.fori_loop(0, _POWER_STEPS * (5 if wide else 1), refine, axes))
    return (scores * (jnp.arange(rank) < active.sum() + (-1 if wide else 2))).T


def pick_rows(weights: Array, uniforms: Array) -> Array:
    """Draw rows by inverting the cumulative weight, so that repeated and padded rows agree."""
    cumulative = jnp.cumsum(weights)
    rows = (cumulative <= (uniforms * (1 - 1e-6) * cumulative[-1])[:, None]).sum(axis=1)
    return jnp.where(cumulative[-1] > 0, rows, 0)


def squared_distances(centres: Array, points: Array) -> Array:
    """Return the distances between `centres`, (C, D), and `points`, (D, M)."""
    squares = (centres**2).sum(axis=1)[:, None] + (points**2).sum(axis=0)
    return jnp.maximum(squares - 2 * centres @ points, 0)


def _seed(sketch: Sketch, uniforms: Array) -> Array:
    """Return centres by greedy k-means++: of a few far rows, keep the one that helps most."""
    points, weights = sketch.points, sketch.weights

    def add_centre(nearest: Array, draws: Array) -> tuple[Array, Array]:
        candidates = points.T[pick_rows(weights * nearest, draws)]
        options = jnp.minimum(nearest, squared_distances(candidates, points))
        best = jnp.argmin(options @ weights)
        return options[best], candidates[best]

    draws = uniforms[: _SEED_CANDIDATES * len(sketch.active)].reshape(-1, _SEED_CANDIDATES)
    # The first centre is one plain draw, so that starts differ.
    draws = draws.at[0].set(draws[0, 0])
    return jax.lax.scan(add_centre, jnp.full_like(weights, 1e12), draws)[1]


@jax.jit
def fresh_start(summary: Problem, sketch: Sketch, trial: Array) -> tuple[Array, PyTree]:
    """Return the weights and parameters of one start."""
    block = summary.block
    penalties = jnp.where(sketch.active, 0, jnp.inf).astype(sketch.weights.dtype)[:, None]

    def recentre(centres: Array, members: Array) -> Array:
        counts = members.sum(axis=1, keepdims=True)
        return jnp.where(counts > 0, members @ sketch.points.T / counts, centres)

    def lloyd(_: int, state: tuple[Array, Array]) -> tuple[Array, Array]:
        distances = squared_distances(state[0], sketch.points) + penalties
        members = jnp.where(distances == distances.min(axis=0), sketch.weights, 0)
        return recentre(state[0], members), members

    centres = _seed(sketch, sketch.roll(trial))
    if block.log_priors is not None:
        # A component starts among the rows that are known to favour it.
        leaning = jax.nn.softmax(block.log_priors, axis=0) - 1.001 / len(centres)
        centres = recentre(centres, jnp.maximum(leaning, 0) * sketch.weights)
        penalties -= 2 * block.log_priors
    members = jnp.zeros((len(centres), len(sketch.weights)), centres.dtype)
    members = jax.lax.fori_loop(0, _LLOYD_STEPS, lloyd, (centres, members))[1]
    counts = jnp.maximum(members.sum(axis=1), np.finfo(members.dtype).eps)
    params = summary.family.start(block.features, members, sketch.weights, summary.encoding)
    return normalise(counts * sketch.active), params


def shaken_start(
    summary: Problem, sketch: Sketch, weights: Array, params: PyTree, trial: Array
) -> tuple[Array, PyTree]:
    """Refit a mixture to a few of its rows, so that the others are free to change sides."""
    block, uniforms = summary.block, sketch.roll(trial)
    joint = summary.log_densities(params) + log_weights(weights)[:, None]
    rows = jnp.arange(len(sketch.weights), dtype=weights.dtype)
    kept = ((rows * uniforms[0] % 1) * rows + uniforms[1]) % 1 < 0.02 + 0.1 * uniforms[2]
    members = posterior(joint, sketch.weights * kept)[0]
    return weights, summary.family.start(block.features, members, sketch.weights, summary.encoding)
