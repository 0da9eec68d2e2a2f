"""Split and merge: move the least useful component to where the data most needs one.

EM cannot carry a component across a valley, so a start that spends two components on one cluster
and misses another stays wrong. Each candidate merge and split is fitted here by a few steps of EM
against the rest of the mixture, held fixed, and scored by its likelihood.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.em import posterior
from betajax.fitting.climb import Run
from betajax.fitting.problem import Problem
from betajax.fitting.starts import Sketch, pick_rows
from betajax.mixture import log_weights
from betajax.simplex import normalise
from betajax.tracing import PyTree

_SHORTLIST = 8
"""The most components that are considered for a merge, and for a split."""
_POWER_STEPS = 5
_PARTIAL_STEPS = 3
_FEWEST_ROWS = 3
"""A split that parts fewer rows from the others gains by fitting noise."""
_CHEAP = 40
_OPTIMISM, _NOISE = 3, 12
"""A swap is climbed if its merge costs less than `_OPTIMISM` × its split's gain + `_NOISE` nats."""


class Refit(NamedTuple):
    """Candidate components: C merged ones, then the two halves of each of 2C splits."""

    shares: Array
    params: PyTree
    weights: Array
    gains: Array
    """The change in the log-likelihood from each merge and each split, (3C,)."""


def _shortlist(scores: Array) -> Array:
    if len(scores) <= _SHORTLIST:
        return jnp.arange(len(scores))
    return jax.lax.top_k(scores, _SHORTLIST)[1]


def _cuts(sketch: Sketch, shares: Array, uniforms: Array) -> tuple[Array, Array]:
    """Choose components, (C,), and two ways to cut each, as the first half's shares, (2C, M).

    One cut crosses the axis along which the rows are most correlated. The other takes the
    neighbourhood of a random row, which finds a small or a narrow cluster inside a wide one.
    """
    points, n_axes = sketch.points, len(sketch.points)
    members = shares * sketch.weights
    counts = members.sum(axis=1, keepdims=True) + 1e-6
    centres = members @ points.T / counts
    scales = jax.lax.rsqrt(jnp.maximum(members @ points.T**2 / counts - centres**2, 1e-5))

    def project(axes: Array) -> Array:
        return (axes * scales) @ points - (axes * scales * centres).sum(axis=1, keepdims=True)

    def distances(origins: Array) -> Array:
        slopes = jnp.hstack([scales**2, -2 * origins * scales**2])
        return slopes @ jnp.vstack([points**2, points]) + ((origins * scales) ** 2).sum(1)[:, None]

    def refine(_: int, axes: Array) -> Array:
        axes *= jax.lax.rsqrt((axes**2).sum(axis=1, keepdims=True) + 1e-12)
        return (members * project(axes)) @ points.T * scales / counts

    draws, sizes, tastes = uniforms[: 3 * len(shares)].reshape(3, -1, 1)
    outlying = jnp.maximum(distances(centres) - n_axes, 0) ** 3 + 1e-3
    rows = jax.vmap(pick_rows)(members * jnp.where(tastes < 0.6, outlying, 1), draws)
    seeds = points.T[rows[:, 0]]
    widths = n_axes / 4 * 2 ** (5 * sizes - 3)
    # In many dimensions the seed would dwarf even its nearest neighbours, hence the cap.
    near = jnp.exp(jnp.minimum(n_axes - 1 - distances(seeds), 0) / widths)
    axes = jax.lax.fori_loop(0, _POWER_STEPS, refine, (seeds - centres) * scales)
    across = jax.nn.sigmoid(3 * project(axes) * jax.lax.rsqrt((axes**2).sum(1)[:, None] + 1e-12))

    stretch = (axes**2).sum(axis=1) ** 0.5 - (1 + (n_axes / counts[:, 0]) ** 0.5) ** 2
    homes = _shortlist(
        jnp.where(sketch.active, counts[:, 0] ** 0.5 * stretch + 4 * sizes[:, 0], -jnp.inf)
    )
    return homes, jnp.vstack([across[homes], near[homes]])


def propose_swap(
    summary: Problem, sketch: Sketch, best: Run, trial: Array, failures: Array
) -> tuple[Array, PyTree, Array, Array]:
    """Return the weights and parameters after one swap.

    Also tell whether it is worth a climb, and whether any merge is cheap.
    """
    family, encoding, features = summary.family, summary.encoding, summary.block.features
    weights, active, spot = sketch.weights, sketch.active, best.spot
    slots, total, uniforms = jnp.arange(len(active)), weights.sum(), sketch.roll(trial)

    joint = summary.log_densities(spot.params) + log_weights(spot.weights)[:, None]
    shares, log_probs = posterior(joint, jnp.ones_like(weights))
    # Each component would merge with the one that explains its rows best.
    affinity = (shares * weights) @ jnp.maximum(joint - log_probs, -1e4).T
    affinity = jnp.where(active & ~best.unsound & (slots != slots[:, None]), affinity, -jnp.inf)
    victims = _shortlist(
        jnp.where(best.unsound, jnp.inf, jnp.where(active, affinity.max(axis=1), -jnp.inf))
    )
    partners = affinity.argmax(axis=1)[victims]
    homes, cuts = _cuts(sketch, shares, uniforms)
    homes, n = jnp.tile(homes, 2), len(victims)

    # What a candidate replaces, and so the density that it leaves to the rest of the mixture.
    replaced = jnp.vstack([shares[victims] + shares[partners], shares[homes]])
    replaced_weights = jnp.append(
        spot.weights[victims] + spot.weights[partners], spot.weights[homes]
    )
    rest = jnp.maximum(1 - replaced, 0) / jnp.maximum(1 - replaced_weights, 1e-6)[:, None]

    def refit(_: int, state: Refit) -> Refit:
        members = state.shares * weights
        own_weights = members.sum(axis=1) / total
        params = family.start(features, members, weights, encoding)
        own = (
            jnp.exp(jnp.clip(summary.log_densities(params) - log_probs, -80, 80))
            * own_weights[:, None]
        )

        def by_move(values: Array) -> Array:
            return jnp.concatenate([values[:n], values[n : 3 * n] + values[3 * n :]])

        ratios = by_move(own) + rest * jnp.maximum(1 - by_move(own_weights), 0)[:, None]
        ratios += np.finfo(ratios.dtype).tiny
        return Refit(
            own / jnp.vstack([ratios, ratios[n:]]), params, own_weights, jnp.log(ratios) @ weights
        )

    sets = jnp.vstack([replaced[:n], replaced[n:] * cuts, replaced[n:] * (1 - cuts)])
    room = jax.tree.map(lambda leaf: jnp.zeros((5 * n, *leaf.shape[1:]), leaf.dtype), spot.params)
    new = jax.lax.fori_loop(0, _PARTIAL_STEPS, refit, Refit(sets, room, sets[:, 0], rest[:, 0]))

    costs = jnp.where(best.unsound[victims], -1e6, -new.gains[:n])[:, None]
    halves = new.weights[n:].reshape(2, -1)
    gains = jnp.where(halves.min(axis=0) * total >= _FEWEST_ROWS, new.gains[n:], -20)
    allowed = (active[victims] & active[partners])[:, None] & (victims[:, None] != homes)
    allowed &= (active & ~best.unsound)[homes]
    # A short refit shows only part of what a split can gain.
    worth = allowed & (costs < _OPTIMISM * jnp.maximum(gains, 0) + _NOISE)
    # After a failure, noise in the scores lets other moves have their turn.
    luck = (uniforms[-3 * n : -2 * n, None] + uniforms[-2 * n :]) % 1
    scores = gains - costs + jnp.minimum(4 * failures, 12) * luck
    merge, split = jnp.unravel_index(jnp.where(worth, scores, -jnp.inf).argmax(), scores.shape)

    victim, partner, home = victims[merge], partners[merge], homes[split]
    sources = jnp.select(
        [slots == victim, slots == home, slots == partner], [n + split, 3 * n + split, merge], -1
    )
    new_weights, params = jax.tree.map(
        lambda old, candidates: jnp.where(sources >= 0, candidates[sources].T, old.T).T,
        (spot.weights, spot.params),
        (jnp.maximum(new.weights, 1 / total), new.params),
    )
    return normalise(new_weights), params, worth.any(), (worth | (allowed & (costs < _CHEAP))).any()
