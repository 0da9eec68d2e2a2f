"""The probability of an interval under a Gamma distribution, with cheap derivatives.

In the logarithm of the variable the density is log-concave, so Gauss–Legendre nodes need only
cover a window around the interval's highest point.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.special.elementwise import forward_differentiated
from betajax.special.gamma import HALF_LOG_TWO_PI, stirling_remainder

OPEN = 1e5
"""Stands for an infinite end of an interval."""

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(20)
_FALL = 20.0
_FLAT = -8.0
"""Below this logarithm, the density is so nearly a power that its integral is known."""
_FAR = 15.0
"""An interval this far above the bulk has no probability, and further out it would overflow."""


@forward_differentiated
def log_gamma_mass(a: Array, low: Array, high: Array) -> Array:
    """Return log P(`low` < log G < `high`) for G ~ Gamma(a), for arrays of one shape."""
    middle = jax.lax.stop_gradient(jnp.log1p(a))
    beyond = jnp.maximum(low - middle - _FAR, 0)
    low, high = low - beyond, high - beyond
    # An open interval that holds the bulk would need too many nodes, and its complement does not.
    all_below = (low < -OPEN / 2) & (high > middle)
    all_above = (high > OPEN / 2) & (low < middle)
    first = jnp.where(all_below, jnp.minimum(high, middle + _FAR), jnp.where(all_above, -OPEN, low))
    last = jnp.where(all_below, OPEN, jnp.where(all_above, low, high))
    log_mass = _integrate(a, first, last)
    complement = jnp.log(-jnp.expm1(jnp.minimum(log_mass, -np.finfo(a.dtype).eps)))
    return jnp.where(all_below | all_above, complement, log_mass)


def _integrate(a: Array, low: Array, high: Array) -> Array:
    log_a, is_open = jnp.log(a), low < -OPEN / 2
    peak = jnp.clip(jax.lax.stop_gradient(log_a), low, high)
    height = jnp.exp(peak)
    down, up = _window(*jax.lax.stop_gradient((a, height)))
    end = jnp.minimum(high - peak, up)
    start = jnp.maximum(jnp.where(is_open, jnp.minimum(_FLAT - peak, end), low - peak), -down)

    places, weights = (
        values.astype(a.dtype).reshape(-1, *[1] * a.ndim)
        for values in ((_NODES + 1) / 2, _WEIGHTS / 2)
    )
    moves = start[None] + (end - start)[None] * places
    terms = weights * jnp.exp(a[None] * moves - height[None] * jnp.expm1(moves))
    below = jnp.exp(a * start - height * (jnp.exp(start) * (a / (a + 1)) - 1)) / a
    below = jnp.where(is_open & (start > -down), below, 0)
    rise = peak - log_a
    at_peak = a * (rise - jnp.expm1(rise)) + log_a / 2 - HALF_LOG_TWO_PI - stirling_remainder(a)
    return at_peak + jnp.log((end - start) * terms.sum(axis=0) + below)


def _window(a: Array, height: Array) -> tuple[Array, Array]:
    """Return how far below and above the logarithm of `height` the density has fallen enough."""
    linear = 2 * jnp.maximum(a - height, 0) - _FALL
    root = jnp.hypot(linear, math.sqrt(8 * _FALL) * jnp.sqrt(a))
    down = 4 * _FALL / jnp.maximum(linear + root, 1e-3)
    slope, room = jnp.maximum(height - a, 0), _FALL / jnp.maximum(height, a)
    return down, jnp.minimum(jnp.log1p(room + jnp.sqrt(2 * room)), _FALL / (slope + 1e-10))
