"""Starts for overparametrised data, where each row holds its component in place.

There, a row's own values shape its component so much that EM never moves it. A refit to a few of
the rows frees the others. If rows are too short to show their component clearly, that loses too
much, and stochastic EM at a falling temperature frees them instead (Celeux and Diebolt, 1992).
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.fitting.em_state import EMState
from betajax.fitting.problem import Problem
from betajax.fitting.search.embedding import draw_uniforms
from betajax.fitting.settings import SEARCH
from betajax.mixture import Mixture
from betajax.mixture.scorer import posterior
from betajax.runtime.arrays import choose, dot, normalise
from betajax.runtime.tracing import AnyArray, PyTree, namespace


def is_overparametrised(summary: Problem, state: EMState, n_components: AnyArray) -> AnyArray:
    """Tell whether components have many parameters, and in all half as many as there are rows."""
    each = state.iterate.coordinates.size // len(state.unsound)
    crowded = 2 * each * n_components > summary.blocks.weights.size
    return (each > SEARCH.wide_parameters) & (n_components > 1) & crowded


def allowed_effort(summary: Problem, state: EMState, n_components: AnyArray) -> AnyArray:
    """Return the effort that these starts get: the family's hint on such data, and otherwise 0."""
    overparametrised = is_overparametrised(summary, state, n_components)
    hint = np.int32(summary.family.hints.annealing_effort)
    return namespace(overparametrised).where(overparametrised, hint, 0)


def small_cluster_penalty(summary: Problem, state: EMState) -> Array:
    """Return what small components gain by fitting noise, which there beats real clusters."""
    counts, active = state.iterate.statistics.counts, summary.active
    applies = active & is_overparametrised(summary, state, active.sum())
    per_parameter = jnp.where(applies, SEARCH.small_penalty / jnp.maximum(counts - 1, 0.25), 0)
    return state.iterate.coordinates.size // len(counts) * per_parameter.sum()


def annealed_start(key: Array, summary: Problem, best: Mixture) -> tuple[Array, PyTree, Array]:
    """Return the weights and parameters of a start, and whether it took annealing."""
    block = summary.block._replace(log_priors=None)
    weights = block.weights
    (share, power), tickets = draw_uniforms(key, weights, 2, len(weights))

    def between(ends: tuple[float, float], uniform: Array) -> Array:
        return ends[0] + (ends[1] - ends[0]) * uniform

    def log_joint(start: tuple[Array, PyTree]) -> Array:
        return summary.scorer(summary.mixture(*start)).log_joint(block)

    def stochastic_step(number: Array, start: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        first, progress = between(SEARCH.first_powers, power), number.astype(weights.dtype)
        exponent = first * (SEARCH.last_power / first) ** (progress / SEARCH.annealing_steps)
        shape = len(summary.active), len(weights)
        noise = jax.random.gumbel(jax.random.fold_in(key, number), shape, weights.dtype)
        sets = posterior(exponent * log_joint(start) + noise, weights)[0]
        return normalise(jnp.where(summary.active, sets.sum(axis=1) + 1, 0)), summary.start(sets)

    start = best.weights, best.params
    kept = jnp.where(tickets < between(SEARCH.kept_shares, share), weights, 0)
    from_few = best.weights, summary.start(posterior(log_joint(start), kept)[0])
    largest = jax.nn.softmax(SEARCH.first_powers[0] * log_joint(from_few), axis=0).max(axis=0)
    unclear = dot(largest, normalise(weights)) < SEARCH.clear_responsibility
    n_steps = jnp.where(unclear, SEARCH.annealing_steps, 0)
    annealed = jax.lax.fori_loop(0, n_steps, stochastic_step, start)
    mixing, params = choose(unclear, annealed, from_few)
    return mixing, params, unclear
