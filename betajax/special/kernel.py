"""The density xᵃ·yᵇ / B(a, b) of a Beta variable's logit, accurate for large shapes.

Here y = 1 − x. Both are passed, and the smaller is taken as exact, so that a point close to 1
keeps its digits.
"""

import jax
import jax.numpy as jnp
from jax import Array

from betajax.special.elementwise import define_partials
from betajax.special.gamma import HALF_LOG_TWO_PI, polynomial, stirling_remainder, stirling_slope

_ATANH_SERIES = tuple(1 / (2 * k + 3) for k in range(11))


def _halves(value: Array) -> tuple[Array, Array]:
    """Split a number into two of half the precision, whose products are exact."""
    info = jnp.finfo(value.dtype)
    high = jax.lax.reduce_precision(value, info.nexp, (info.nmant - 1) // 2)
    return high, value - high


@jax.custom_jvp
def shortfall(a: Array, b: Array, x: Array, y: Array) -> Array:
    """Return a·y − b·x, which is a + b times the distance from x up to the mean.

    The terms cancel near the mean, so the products are carried in twice the precision.
    """
    near, far = jnp.where(x <= y, a, b), jnp.where(x <= y, b, a)
    point = jnp.minimum(x, y)
    total = near + far
    rounding = jnp.minimum(a, b) - (total - jnp.maximum(a, b))
    for total_half in _halves(total):
        for point_half in _halves(point):
            near -= total_half * point_half
    return jnp.where(x <= y, 1, -1) * (near - rounding * point)


define_partials(
    shortfall,
    lambda a, b, x, y: y,
    lambda a, b, x, y: -x,
    lambda a, b, x, y: -b,
    lambda a, b, x, y: a,
)


def _log_ratio(a: Array, b: Array, x: Array, gap: Array) -> tuple[Array, Array]:
    """Return log(x / mean), and a·log(x / mean) + gap without its cancellation near the mean."""
    s = gap / (gap - 2 * a)  # x / mean = (1 + s) / (1 − s)
    cubic = 2 * s * s * s * polynomial(_ATANH_SERIES, s * s)
    direct = jnp.log(x * (1 + b / a))
    close = abs(s) < 0.2
    deviance = jnp.where(close, a * cubic + gap * s, a * direct + gap)
    return jnp.where(close, 2 * s + cubic, direct), deviance


@jax.custom_jvp
def log_kernel(a: Array, b: Array, x: Array, y: Array) -> Array:
    """Return a·log x + b·log y − log B(a, b)."""
    gap = shortfall(a, b, x, y)
    deviance = _log_ratio(a, b, x, gap)[1] + _log_ratio(b, a, y, -gap)[1]
    remainder = stirling_remainder(a + b) - stirling_remainder(a) - stirling_remainder(b)
    return deviance + remainder - 0.5 * jnp.log(1 / a + 1 / b) - HALF_LOG_TWO_PI


def _shape_slope(a: Array, b: Array, x: Array, gap: Array) -> Array:
    remainder = stirling_slope(a + b) - stirling_slope(a)
    return _log_ratio(a, b, x, gap)[0] + b / (a + b) * (0.5 / a) + remainder


define_partials(
    log_kernel,
    lambda a, b, x, y: _shape_slope(a, b, x, shortfall(a, b, x, y)),
    lambda a, b, x, y: _shape_slope(b, a, y, -shortfall(a, b, x, y)),
    lambda a, b, x, y: a / x,
    lambda a, b, x, y: b / y,
)
