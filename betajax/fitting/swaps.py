"""Split and merge: move the least useful component to where the data most needs one.

EM cannot carry a component across a valley, so a start that spends two components on one cluster
and misses a small one stays wrong. Each candidate merge and each candidate newcomer is fitted here
by a few steps of EM against the rest of the mixture, held fixed, and scored by its likelihood.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.em import posterior
from betajax.fitting.climb import Run
from betajax.fitting.problem import Problem
from betajax.fitting.starts import Sketch, one_block, pick_rows
from betajax.mixture import log_weights
from betajax.simplex import normalise
from betajax.tracing import PyTree

_NEWCOMERS = 8
_PARTIAL_STEPS = 4
OPT = [10, 10]


def _neighbourhoods(sketch: Sketch, shares: Array, uniforms: Array) -> Array:
    """Return soft sets of rows, (C, M), around random rows, half of them outliers."""
    points, weights = sketch.points, sketch.weights
    members = shares * weights
    counts = members.sum(axis=1, keepdims=True) + 1e-6
    centres = members @ points.T / counts
    variances = jnp.maximum(members @ points.T**2 / counts - centres**2, 1e-5)

    def distances(centres: Array, variances: Array) -> Array:
        slopes = jnp.hstack([1 / variances, -2 * centres / variances])
        return slopes @ jnp.vstack([points**2, points]) + (centres**2 / variances).sum(1)[:, None]

    excess = jnp.maximum((shares * distances(centres, variances)).sum(axis=0) - len(points), 0)
    draws, sizes = uniforms[: 2 * _NEWCOMERS].reshape(2, 2, -1)
    seeds = jax.vmap(pick_rows)(jnp.stack([weights, weights * excess**3]), draws).ravel()
    homes = shares[:, seeds].argmax(axis=0)
    widths = len(points) / 4 * 2 ** (4 * sizes.reshape(-1, 1) - 2)
    closeness = jnp.exp(-jnp.maximum(distances(points.T[seeds], variances[homes]), 0) / widths)
    # In many dimensions the seed would dwarf even its nearest neighbours.
    return jnp.minimum(closeness * jnp.exp(jnp.minimum(len(points) / widths, 60)), 1)


def propose_swap(
    summary: Problem, sketch: Sketch, best: Run, trial: Array, failures: Array
) -> tuple[Array, PyTree, Array]:
    """Return the weights and parameters after one swap, and whether it is worth a climb."""
    family, encoding, features = summary.family, summary.encoding, one_block(summary)
    weights, active, spot = sketch.weights, sketch.active, best.spot
    n_slots, total, tiny = len(active), weights.sum(), np.finfo(weights.dtype).tiny

    def log_densities(params: PyTree) -> Array:
        natural = family.natural(params, encoding.cells)
        return family.log_densities(family.coefficients(natural, encoding), features)

    joint = log_densities(spot.params) + log_weights(spot.weights)[:, None]
    shares, log_probs = posterior(joint, jnp.ones_like(weights))
    # Each component would merge with the one that explains its rows best.
    affinity = (shares * weights) @ jnp.maximum(joint - log_probs, -1e4).T
    eligible = active & ~best.unsound & ~jnp.eye(n_slots, dtype=bool)
    partners = jnp.where(eligible, affinity, -jnp.inf).argmax(axis=1)

    merged = shares + shares[partners]
    rest = jnp.vstack(
        [jnp.maximum(1 - merged, 0), jnp.ones((_NEWCOMERS, len(weights)), shares.dtype)]
    )
    rest_mass = jnp.append(
        1 - spot.weights - spot.weights[partners], jnp.ones(_NEWCOMERS, shares.dtype)
    )
    log_rest = jnp.log(jnp.maximum(rest, tiny)) - jnp.log(jnp.maximum(rest_mass, 1e-6))[:, None]

    def refit(
        _: int, state: tuple[Array, PyTree, Array, Array]
    ) -> tuple[Array, PyTree, Array, Array]:
        members = state[0] * weights
        mass = jnp.clip(members.sum(axis=1) / total, 1e-9, 1 - 1e-6)
        params = family.start(features, members, weights, encoding)
        own = log_densities(params) - log_probs + jnp.log(mass)[:, None]
        others = log_rest + jnp.log1p(-mass)[:, None]
        gains = jnp.logaddexp(own, others) @ weights
        return jax.nn.sigmoid(own - others), params, mass, gains

    sets = jnp.vstack([merged, _neighbourhoods(sketch, shares, sketch.roll(trial))])
    room = jax.tree.map(
        lambda leaf: jnp.zeros((len(sets), *leaf.shape[1:]), leaf.dtype), spot.params
    )
    state = (sets, room, rest_mass, rest_mass)
    _, params, masses, gains = jax.lax.fori_loop(0, _PARTIAL_STEPS, refit, state)

    # After a failure the next cheapest merge is tried. A pair that chose each other counts once.
    slots = jnp.arange(n_slots)
    repeated = (partners[partners] == slots) & (spot.weights > spot.weights[partners])
    costs = jnp.where(best.unsound, -1e9, jnp.where(active & ~repeated, -gains[:n_slots], jnp.inf))
    # A newcomer on a handful of rows gains by fitting noise.
    newcomer_gains = jnp.where(masses[n_slots:] * total >= 3, gains[n_slots:], -jnp.inf)
    newcomer = n_slots + jnp.argmax(newcomer_gains)
    worth = costs < OPT[0] * jnp.maximum(gains[newcomer], 0) + OPT[1]
    ranks = ((costs[:, None] > costs) | ((costs[:, None] == costs) & (slots[:, None] > slots))).sum(
        axis=1
    )
    victim = jnp.argmax(ranks == failures % jnp.maximum(worth.sum(), 1))
    partner = partners[victim]

    sources = jnp.where(slots == victim, newcomer, victim)
    changed = (slots == victim) | (slots == partner)
    new_params = jax.tree.map(
        lambda old, new: jnp.where(changed, new[sources].T, old.T).T, spot.params, params
    )
    kept = spot.weights.at[partner].add(spot.weights[victim]) * (1 - masses[newcomer])
    return normalise(kept.at[victim].set(masses[newcomer])), new_params, worth.any()
