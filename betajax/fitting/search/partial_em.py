"""Fit every candidate move at once, each against the rest of the mixture held fixed."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.fitting.problem import Problem
from betajax.fitting.search.moves import Moves
from betajax.fitting.settings import SEARCH
from betajax.mixture import Mixture
from betajax.runtime.arrays import dot, take
from betajax.runtime.tracing import PyTree

_LOG_RATIO_LIMIT = 60
"""Density ratios are cut off here, so that they fit in float32."""


class ByMove(NamedTuple):
    """Values for each kind of move, in the order in which one stacked array holds them.

    A refit replaces a component by itself. It shows what partial EM loses when nothing changes.
    """

    merges: PyTree
    splits: PyTree
    insertions: PyTree
    refits: PyTree


class Fitted(NamedTuple):
    """The new components of all the moves, stacked, with the second halves of the splits last."""

    responsibilities: Array
    weights: Array
    params: PyTree
    ratios: Array  # Each row's density after each move, over that before.


def by_move(moves: Moves, stacked: Array) -> ByMove:
    """Take an array with one entry per move apart."""
    c, q = len(moves.parents), len(moves.neighbourhoods)
    return ByMove(*jnp.split(stacked, [c, 2 * c, 2 * c + q]))


def replaced(moves: Moves, values: Array) -> Array:
    """Add up `values`, (K, ...), over the components that each move replaces."""
    nothing = jnp.zeros((len(moves.neighbourhoods), *values.shape[1:]), values.dtype)
    merged = values[moves.dropped] + values[moves.partners]
    return jnp.concatenate(ByMove(merged, values[moves.parents], nothing, values))


def fit_moves(
    summary: Problem, mixture: Mixture, moves: Moves, responsibilities: Array, log_probs: Array
) -> Fitted:
    """Alternate fits by moments and E-steps. All densities are relative to the mixture's."""
    weights, c = summary.block.weights, len(moves.parents)
    splits, insertions = slice(c, 2 * c), slice(2 * c, 2 * c + len(moves.neighbourhoods))
    taken = replaced(moves, responsibilities)
    other_weight = jnp.maximum(1 - replaced(moves, mixture.weights), 1e-6)
    others = jnp.maximum(1 - taken, 0) / other_weight[:, None]

    def join_halves(values: Array) -> Array:
        return values[:-c].at[splits].add(values[-c:])

    def step(_: int, state: Fitted) -> Fitted:
        sets = state.responsibilities * weights[None]
        shares, params = sets.sum(axis=1) / weights.sum(), summary.start(sets)
        log_densities = summary.scorer(summary.mixture(shares, params)).log_densities(summary.block)
        limit = _LOG_RATIO_LIMIT
        densities = jnp.exp(jnp.clip(log_densities - log_probs[None], -limit, limit))
        if SEARCH.newton:
            improved = _newton_step(densities[insertions], weights, shares[insertions])
            shares = shares.at[insertions].set(improved)
        own = densities * shares[:, None]
        ratios = join_halves(own) + others * jnp.maximum(1 - join_halves(shares), 0)[:, None]
        ratios += np.finfo(ratios.dtype).tiny
        return Fitted(own / jnp.vstack([ratios, ratios[splits]]), shares, params, ratios)

    parents = taken[splits]
    first = ByMove(taken[:c], parents * moves.sides, moves.neighbourhoods / 2, responsibilities)
    sets = jnp.vstack([*first, parents * (1 - moves.sides)])
    blank = take(mixture.params, np.zeros(len(sets), np.int32))
    return jax.lax.fori_loop(0, SEARCH.partial_steps, step, Fitted(sets, sets[:, 0], blank, others))


def _newton_step(densities: Array, weights: Array, shares: Array) -> Array:
    """Improve the mixing weights of inserted components, where EM would crawl."""
    slopes = (densities - 1) / (1 + shares[:, None] * (densities - 1))
    newton = shares + dot(slopes, weights) / (dot(slopes**2, weights) + 1e-12)
    return jnp.clip(newton, shares / 8, 0.5) + 1e-12
