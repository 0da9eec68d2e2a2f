"""Acceleration: limited-memory BFGS whose first guess of the inverse Hessian is the EM step.

An EM step is about the gradient times the inverse complete-data information. That is right in most
directions, and far too short where components overlap. The memory learns those few directions.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.fitting.settings import EM
from betajax.runtime.arrays import dot


def empty_memory(point: Array) -> Array:
    """Return room for the secants, (m, 3, n): a move, and the falls in the gradient and EM step."""
    return jnp.zeros((EM.n_secants, 3, len(point)), point.dtype)


def remember(memory: Array, move: Array, fall: Array, expected_fall: Array) -> Array:
    """Add a secant and drop the oldest. The falls, (2, n), are in the gradient and the EM step.

    Near a saddle the slope hardly falls, or even rises. Powell's damping blends in the fall that
    was expected, which keeps the estimate definite and lets the next step grow up to fivefold.
    """
    seen, expected = dot(fall[0], move), dot(expected_fall[0], move)
    flat = seen < EM.min_curvature * expected
    trust = jnp.where(flat, (1 - EM.min_curvature) * expected / (expected - seen), 1)
    secant = jnp.vstack([move, trust * fall + (1 - trust) * expected_fall])
    return jnp.concatenate([memory[1:], jnp.where(expected > 0, secant, 0)[None]])


def rescale(memory: Array, growth: Array) -> Array:
    """Return the memory for an objective that is `growth` times as large."""
    return memory.at[:, 1].multiply(growth)


def is_empty(memory: Array) -> Array:
    """Tell whether the latest secant is missing."""
    return ~memory[-1, 0].any()


def direction(memory: Array, gradient: Array, em_step: Array) -> Array:
    """Return the accelerated step, by the two-loop recursion."""
    curvatures = (memory[:, 0] * memory[:, 1]).sum(axis=1)
    usable = curvatures > float(np.finfo(memory.dtype).tiny) ** 0.5
    inverses = jnp.where(usable, 1 / jnp.where(usable, curvatures, 1), 0)

    def newest_to_oldest(pair: Array, entry: tuple[Array, Array]) -> tuple[Array, Array]:
        secant, inverse = entry
        amount = inverse * (secant[0] * pair[0]).sum()
        return pair - amount * secant[1:], amount

    def oldest_to_newest(step: Array, entry: tuple[Array, Array, Array]) -> tuple[Array, None]:
        secant, inverse, amount = entry
        return step + (amount - inverse * (secant[1] * step).sum()) * secant[0], None

    pair, amounts = jax.lax.scan(
        newest_to_oldest, jnp.stack([gradient, em_step]), (memory, inverses), reverse=True
    )
    step, _ = jax.lax.scan(oldest_to_newest, pair[1], (memory, inverses, amounts))
    return em_step + jnp.clip(step - em_step, -EM.max_extrapolation, EM.max_extrapolation)
