"""A swap: merge two components, and spend the free slot on a split or an insertion.

EM cannot carry a component across a valley, so a start that spends two components on one cluster
and misses another stays wrong (Ueda, Nakano, Ghahramani and Hinton, 2000).
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from betajax.data.blocks import count_rows
from betajax.fitting.em_state import EMState
from betajax.fitting.problem import Problem
from betajax.fitting.search.embedding import Embedding
from betajax.fitting.search.moves import Moves, draw_for_moves, list_moves
from betajax.fitting.search.partial_em import ByMove, Fitted, by_move, fit_moves, replaced
from betajax.fitting.settings import EM, SEARCH
from betajax.mixture.scorer import posterior
from betajax.runtime.arrays import dot, normalise, take, where_leading
from betajax.runtime.tracing import PyTree

_FREE, _USELESS = -1e6, -1e3
"""The loss of dropping an unsound component, and the gain of an addition that is too small."""


class Swap(NamedTuple):
    """A proposed start, and what the candidate moves say about the mixture that it changes."""

    weights: Array
    params: PyTree
    least_loss: Array  # The nats that the cheapest merge loses.
    most_gain: Array  # The nats that the best addition, a split or an insertion, gains.


def propose_swap(
    key: Array, summary: Problem, embedding: Embedding, best: EMState, noise: Array
) -> Swap:
    """Return the swap with the highest gain less loss, after adding up to `noise` nats to each."""
    mixture, total = best.iterate.mixture, embedding.weights.sum()
    draws = draw_for_moves(key, summary, embedding.points)
    log_joint = summary.scorer(mixture).log_joint(summary.block._replace(log_priors=None))
    responsibilities, log_probs = posterior(log_joint, jnp.ones_like(embedding.weights))
    log_responsibilities = log_joint - log_probs[None]

    moves = list_moves(embedding, log_responsibilities, summary.active, best.unsound, draws)
    fitted = fit_moves(summary, mixture, moves, responsibilities, log_probs)
    changes = _changes_in_likelihood(moves, fitted, embedding.weights)
    losses = _merge_losses(moves, changes, summary.active, best.unsound)
    large = total * _added_weights(moves, fitted, summary.active & ~best.unsound) >= EM.tiny_count
    gains = jnp.where(large, jnp.append(changes.splits, changes.insertions), _USELESS)

    merge, addition = _best_pair(
        moves, losses - noise * draws.merge_noise, gains + noise * draws.addition_noise / 4
    )
    new = jnp.maximum(fitted.weights, 1 / total), fitted.params
    weights, params = _apply(moves, merge, addition, (mixture.weights, mixture.params), new)
    return Swap(normalise(weights), params, losses.min(), gains.max())


def _changes_in_likelihood(moves: Moves, fitted: Fitted, weights: Array) -> ByMove:
    changes = dot(jnp.log(fitted.ratios), weights)
    # A fit by moments loses something even where nothing changes, which is not the move's fault.
    baseline = replaced(moves, jnp.minimum(by_move(moves, changes).refits, 0))
    return by_move(moves, changes - baseline * float(SEARCH.baseline))


def _merge_losses(moves: Moves, changes: ByMove, active: Array, unsound: Array) -> Array:
    possible = active[moves.dropped] & (active & ~unsound)[moves.partners]
    return jnp.where(unsound[moves.dropped], _FREE, jnp.where(possible, -changes.merges, jnp.inf))


def _added_weights(moves: Moves, fitted: Fitted, sound: Array) -> Array:
    """Return the weight of each split's smaller half, and of each insertion."""
    weights, second_halves = by_move(moves, fitted.weights), fitted.weights[-len(moves.parents) :]
    smaller = jnp.where(sound[moves.parents], jnp.minimum(weights.splits, second_halves), 0)
    return jnp.append(smaller, weights.insertions)


def _split_slots(moves: Moves) -> Array:
    """Return the component that each addition splits, or −1 for an insertion."""
    return jnp.pad(moves.parents, (0, len(moves.neighbourhoods)), constant_values=-1)


def _best_pair(moves: Moves, losses: Array, gains: Array) -> tuple[Array, ...]:
    """Return the best merge and addition. A component cannot be both dropped and split."""
    clash = moves.dropped[:, None] == _split_slots(moves)[None]
    scores = jnp.where(clash, -jnp.inf, gains[None] - losses[:, None])
    return jnp.unravel_index(jnp.nan_to_num(scores, nan=-jnp.inf).argmax(), scores.shape)


def _apply(moves: Moves, merge: Array, addition: Array, old: PyTree, new: PyTree) -> PyTree:
    """Put the `new` components of one merge and one addition in the slots of the `old` ones."""
    c, slots = len(moves.parents), jnp.arange(count_rows(old), dtype=moves.parents.dtype)
    slot_and_source = [
        (moves.dropped[merge], c + addition),  # The insertion, or the first half of the split.
        (_split_slots(moves)[addition], count_rows(new) - c + addition),  # The second half.
        (moves.partners[merge], merge),  # The merger, unless its partner is the one that is split.
    ]
    chosen = [slots == slot for slot, _ in slot_and_source]
    sources = jnp.select(chosen, [source for _, source in slot_and_source], -1)
    return jax.tree.map(functools.partial(where_leading, sources >= 0), take(new, sources), old)
