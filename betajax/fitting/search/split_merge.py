"""A swap: merge two components, and spend the free slot on a split or an insertion.

EM cannot carry a component across a valley, so a start that spends two components on one cluster
and misses another stays wrong (Ueda, Nakano, Ghahramani and Hinton, 2000). Every move is scored by
partial EM, which fits its new components while the rest of the mixture is held fixed.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.data.blocks import count_rows
from betajax.fitting.em_state import EMState
from betajax.fitting.problem import Problem
from betajax.fitting.search.embedding import Embedding
from betajax.fitting.search.moves import Moves, list_moves
from betajax.fitting.settings import EM, SEARCH
from betajax.mixture import Mixture
from betajax.mixture.scorer import posterior
from betajax.runtime.arrays import dot, normalise, take, where_leading
from betajax.runtime.tracing import PyTree

_LOG_RATIO_LIMIT = 60  # Density ratios are cut off here, so that they fit in float32.
_FREE = -1e6  # The loss of dropping an unsound component.
_USELESS = -1e3  # The gain of an addition that is too small.


class Swap(NamedTuple):
    """A proposed start, and what the candidate moves say about the mixture that it changes."""

    weights: Array
    params: PyTree
    least_loss: Array  # The nats that the cheapest merge loses.
    most_gain: Array  # The nats that the best addition, a split or an insertion, gains.


class _ByMove(NamedTuple):
    """The parts of an array that stacks one entry per move, or per new component."""

    merges: Array
    refits: Array  # Each component replaced by itself, which shows what partial EM loses anyway.
    splits: Array
    insertions: Array
    second_halves: Array  # Only among new components, since a split makes two.


def _by_move(stacked: Array, moves: Moves) -> _ByMove:
    k, q = len(moves.partners), len(moves.neighbourhoods)
    return _ByMove(*jnp.split(stacked, np.cumsum([k, k, k, q])))


def propose_swap(key: Array, summary: Problem, embedding: Embedding, best: EMState) -> Swap:
    """Return the swap whose addition gains most over what its merge loses."""
    mixture, row_weights = best.iterate.mixture, embedding.weights
    sound, total = summary.active & ~best.unsound, row_weights.sum()
    log_joint = summary.scorer(mixture).log_joint(summary.block._replace(log_priors=None))
    responsibilities, log_probs = posterior(log_joint, jnp.ones_like(row_weights))
    cost = summary.family.hints.cost
    moves = list_moves(key, embedding, log_joint - log_probs[None], sound, cost)
    weights, params, ratios = _partial_em(summary, mixture, moves, responsibilities, log_probs)

    changes = dot(jnp.log(ratios), row_weights)
    # A fit by moments loses something even where nothing changes, which is not the move's fault.
    changes -= _replaced(moves, jnp.minimum(_by_move(changes, moves).refits, 0))
    losses = _merge_losses(moves, _by_move(changes, moves), summary.active, sound)
    gains = _addition_gains(_by_move(changes, moves), _by_move(total * weights, moves), sound)
    new = jnp.maximum(weights, 1 / total), params
    weights, params = _apply_best(moves, losses, gains, (mixture.weights, mixture.params), new)
    return Swap(normalise(weights), params, losses.min(), gains.max())


def _replaced(moves: Moves, values: Array) -> Array:
    """Add up `values`, (K, ...), over the components that each move replaces."""
    nothing = jnp.zeros((len(moves.neighbourhoods), *values.shape[1:]), values.dtype)
    return jnp.concatenate([values + values[moves.partners], values, values, nothing])


def _partial_em(
    summary: Problem, mixture: Mixture, moves: Moves, responsibilities: Array, log_probs: Array
) -> tuple[Array, PyTree, Array]:
    """Return the new components, and each row's density after each move over that before."""
    row_weights, k = summary.block.weights, mixture.n_components
    splits, taken = slice(2 * k, 3 * k), _replaced(moves, responsibilities)
    untouched_weight = jnp.maximum(1 - _replaced(moves, mixture.weights), 1e-6)
    untouched = jnp.maximum(1 - taken, 0) / untouched_weight[:, None]

    def join_halves(values: Array) -> Array:
        return values[:-k].at[splits].add(values[-k:])

    def step(_: int, state: PyTree) -> PyTree:
        sets = state[0] * row_weights[None]
        new = summary.mixture(sets.sum(axis=1) / row_weights.sum(), summary.start(sets))
        log_ratios = summary.scorer(new).log_densities(summary.block) - log_probs[None]
        own = jnp.exp(log_ratios.clip(-_LOG_RATIO_LIMIT, _LOG_RATIO_LIMIT)) * new.weights[:, None]
        rest = untouched * jnp.maximum(1 - join_halves(new.weights), 0)[:, None]
        ratios = join_halves(own) + rest + np.finfo(own.dtype).tiny
        return own / jnp.vstack([ratios, ratios[splits]]), (new.weights, new.params, ratios)

    first, second = responsibilities * moves.sides, responsibilities * (1 - moves.sides)
    sets = jnp.vstack(_ByMove(taken[:k], responsibilities, first, moves.neighbourhoods / 2, second))
    blank = sets[:, 0], take(mixture.params, np.zeros(len(sets), np.int32)), untouched
    return jax.lax.fori_loop(0, SEARCH.partial_steps, step, (sets, blank))[1]


def _merge_losses(moves: Moves, changes: _ByMove, active: Array, sound: Array) -> Array:
    losses = jnp.where(active & sound[moves.partners], -changes.merges, jnp.inf)
    return jnp.where(active & ~sound, _FREE, losses)


def _addition_gains(changes: _ByMove, counts: _ByMove, sound: Array) -> Array:
    """Return the gains of the K splits, then those of the insertions."""
    smaller_halves = jnp.where(sound, jnp.minimum(counts.splits, counts.second_halves), 0)
    large_enough = jnp.append(smaller_halves, counts.insertions) >= EM.tiny_count
    return jnp.where(large_enough, jnp.append(changes.splits, changes.insertions), _USELESS)


def _apply_best(moves: Moves, losses: Array, gains: Array, old: PyTree, new: PyTree) -> PyTree:
    """Put the `new` components of the best merge and addition in the slots of the `old` ones."""
    k, slots = len(losses), jnp.arange(len(losses))
    # A component cannot be both dropped and split.
    scores = jnp.where(np.eye(k, len(gains), dtype=bool), -jnp.inf, gains[None] - losses[:, None])
    best = jnp.nan_to_num(scores, nan=-jnp.inf).argmax()
    dropped, addition = jnp.unravel_index(best, scores.shape)
    slot_and_source = [
        (dropped, 2 * k + addition),  # The insertion, or the first half of the split.
        (addition, count_rows(new) - k + addition),  # The second half. An insertion has no slot.
        (moves.partners[dropped], dropped),  # The merger, unless its slot is the one that is split.
    ]
    chosen = [slots == slot for slot, _ in slot_and_source]
    sources = jnp.select(chosen, [source for _, source in slot_and_source], -1)
    return jax.tree.map(functools.partial(where_leading, sources >= 0), take(new, sources), old)
