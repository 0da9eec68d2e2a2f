"""A start for tables so wide that each row holds its component in place.

There, a row's own values shape its component so much that EM never moves it. A refit to a few of
the rows frees the others. If rows are too short to show their component clearly, that loses too
much, and stochastic EM at a falling temperature frees them instead (Celeux and Diebolt, 1992).
"""

import jax
import jax.numpy as jnp
from jax import Array

from betajax.em import posterior
from betajax.fitting.climb import Spot
from betajax.fitting.problem import Problem
from betajax.fitting.starts import Sketch
from betajax.mixture import log_weights
from betajax.simplex import dot, normalise
from betajax.tracing import PyTree, choose

_STEPS = 150
_FIRST_POWERS, _LAST_POWER = (0.42, 0.58), 0.9
"""The densities are raised to a power, the inverse temperature, that rises between these."""
_KEPT_SHARES = (0.02, 0.12)
_CLEAR = 0.8
"""Rows are clear if their largest responsibilities average this much at the least power."""


def annealed_start(
    summary: Problem, sketch: Sketch, best: Spot, trial: Array
) -> tuple[Array, PyTree, Array]:
    """Return the weights and parameters of the start, and whether it took annealing."""
    key = jax.random.fold_in(jax.random.wrap_key_data(sketch.seed, impl="threefry2x32"), trial)
    weights, uniforms = sketch.weights, sketch.roll(trial)[0]
    kept_share, first_power = (
        low + (high - low) * uniform
        for (low, high), uniform in zip([_KEPT_SHARES, _FIRST_POWERS], uniforms[:2], strict=True)
    )

    def joint(shares: Array, params: PyTree) -> Array:
        return summary.log_densities(params) + log_weights(shares)[:, None]

    def refit(members: Array) -> PyTree:
        return summary.family.start(summary.block.features, members, weights, summary.encoding)

    def step(number: Array, state: tuple[Array, PyTree]) -> tuple[Array, PyTree]:
        power = first_power * (_LAST_POWER / first_power) ** (number.astype(weights.dtype) / _STEPS)
        tempered = power * joint(*state)
        tempered += jax.random.gumbel(
            jax.random.fold_in(key, number), tempered.shape, weights.dtype
        )
        members = posterior(tempered, weights)[0]
        return normalise(jnp.where(sketch.active, members.sum(axis=1) + 1, 0)), refit(members)

    start = best.weights, best.params
    kept = jax.random.uniform(key, weights.shape, weights.dtype) < kept_share
    from_few = best.weights, refit(posterior(joint(*start), jnp.where(kept, weights, 0))[0])
    largest = jax.nn.softmax(_FIRST_POWERS[0] * joint(*from_few), axis=0).max(axis=0)
    unclear = dot(largest, normalise(weights)) < _CLEAR
    annealed = jax.lax.fori_loop(0, jnp.where(unclear, _STEPS, 0), step, start)
    shares, params = choose(unclear, annealed, from_few)
    return shares, params, unclear
