"""Ratios of Gamma functions, written around Stirling's remainder so that nothing cancels."""

import math

import jax
import jax.numpy as jnp
from jax import Array

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_SHIFT = 10
_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)


def _series(z: Array) -> Array:
    inverse = 1 / z
    total = jnp.full_like(z, _SERIES[-1])
    for coefficient in _SERIES[-2::-1]:
        total = total * inverse * inverse + coefficient
    return total * inverse


def stirling_remainder(a: Array) -> Array:
    """Return lgamma(a) − (a − ½)·log a + a − ½·log 2π, which falls like 1/12a."""
    small = a < _SHIFT
    low = jnp.where(small, a, 1)
    shifted = low + _SHIFT
    rising = math.prod((low + step for step in range(2, _SHIFT)), start=low + 1)
    recurrence = (shifted - 0.5) * jnp.log(shifted) - (low + 0.5) * jnp.log(low) - _SHIFT
    return _series(jnp.where(small, shifted, a)) + jnp.where(small, recurrence - jnp.log(rising), 0)


def stirling_slope(a: Array) -> Array:
    """Return the derivative of `stirling_remainder`: ψ(a) − log a + 1/2a."""
    return jax.jvp(stirling_remainder, (a,), (jnp.ones_like(a),))[1]
