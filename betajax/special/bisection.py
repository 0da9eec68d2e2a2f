"""The root of a rising function by bisection, which also finds a jump."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def rising_root(function: Callable[[Array], Array], low: Array, high: Array) -> Array:
    """Return the least points in a bracket at which an elementwise `function` reaches 0.

    The derivative is implicit, and 0 where the function does not rise.
    """

    def bisect(excess: Callable[[Array], Array], _: Array) -> Array:
        def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (bracket[0] + bracket[1]) / 2
            short = excess(middle) < 0
            return jnp.where(short, middle, bracket[0]), jnp.where(short, bracket[1], middle)

        return jax.lax.fori_loop(0, np.finfo(low.dtype).nmant + 12, halve, (low, high))[1]

    def divide(slope: Callable[[Array], Array], change: Array) -> Array:
        rise = slope(jnp.ones_like(low))
        return change / jnp.where(rise > 0, rise, jnp.inf)

    return jax.lax.custom_root(function, low, bisect, divide)
