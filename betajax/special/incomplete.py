"""The regularised incomplete Beta function Iₓ(a, b) and its logarithm."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from betajax.special.arguments import Numbers, as_floats
from betajax.special.elementwise import blockwise, forward_differentiated
from betajax.special.gamma import HALF_LOG_TWO_PI, log_rising
from betajax.special.kernel import log_kernel, shortfall

_SMALL_SHAPE = 0.25
_MAX_TERMS = 1000


def _terms_needed(a: Array, b: Array, x: Array, y: Array, gap: Array) -> Array:
    digits = -math.log(jnp.finfo(x.dtype).eps)
    variance = (a + b) * x * y
    centre = 1 / (1 / jnp.cbrt(digits**2 * variance) + 1.5 * (gap + 1) ** 2 / variance / digits**2)
    edge = x / (4 * jnp.sqrt(y) / digits + 12 * (a + b) * y / digits**2)
    series = digits * (0.2 + 2.4 * x + 0.4 * b * x)
    return jnp.where(a < _SMALL_SHAPE, series, digits / 6 + centre + edge)


def _log_tail(a: Array, b: Array, x: Array, y: Array, gap: Array, wanted: Array) -> Array:
    small = a < _SMALL_SHAPE

    def add_term(state: tuple[Array, Array]) -> tuple[Array, Array]:
        m, rest = state
        numerator = m * (b - m) * x / (a + (2 * m - 1))
        inner = gap + 1 + m * (1 + y) + (a + b + m) * x * rest
        fraction = numerator / (m + numerator + (a + m) / (a + (2 * m + 1)) * inner)
        series = (m - b) * x * (1 / m) * (1 / (a + m) + rest)
        return m - 1, jnp.where(small, series, fraction)

    terms = jnp.where(wanted, _terms_needed(*jax.lax.stop_gradient((a, b, x, y, gap))), 0)
    depth = jnp.ceil(jnp.fmin(terms, _MAX_TERMS).max(initial=0))
    _, rest = jax.lax.while_loop(lambda state: state[0] > 0, add_term, (depth, jnp.zeros_like(x)))
    fraction = log_kernel(a, b, x, y) - jnp.log(a / (a + 1) * (gap + 1 + (a + b) * x * rest))
    series = (
        a * jnp.log(x) + log_rising(b, a) - log_rising(jnp.ones_like(a), a) + jnp.log1p(a * rest)
    )
    return jnp.where(small, series, fraction)


def _edgeworth(a: Array, b: Array, gap: Array) -> Array:
    """Return Iₓ(a, b) within a standard deviation of the mean, for large shapes."""
    total = a + b
    scale = jnp.sqrt(1 / a + 1 / b)
    z = -gap * scale * jnp.sqrt(1 + 1 / total)
    skew = 2 * (b - a) / (total + 2) * scale
    kurtosis = 1.5 * skew**2 - 6 / total
    square = z * z
    second_order = kurtosis / 24 * (square - 3) + skew**2 / 72 * (square * (square - 10) + 15)
    correction = skew / 6 * (square - 1) + z * second_order
    normal = 0.5 + 0.5 * jax.lax.erf(z * math.sqrt(0.5))
    return normal - jnp.exp(-0.5 * square - HALF_LOG_TWO_PI) * correction


def log_cdf(a: Array, b: Array, x: Array, y: Array) -> Array:
    """Return log Iₓ(a, b) for x inside (0, 1); the smaller of x and y = 1 − x is taken as exact."""
    gap = shortfall(a, b, x, y)
    size = 1 / (1 / a + 1 / b)
    normal = (size > (1e6 if x.dtype == jnp.float64 else 2e3)) & (gap * gap < size)
    flip = gap < x - y
    mirrored = (jnp.where(flip, u, v) for u, v in ((b, a), (a, b), (y, x), (x, y), (-gap, gap)))
    tail = _log_tail(*mirrored, ~normal & (x > 0) & (y > 0) & (size > 0))
    complement = jnp.where(tail < -1, jnp.log1p(-jnp.exp(tail)), jnp.log(-jnp.expm1(tail)))
    return jnp.where(normal, jnp.log(_edgeworth(a, b, gap)), jnp.where(flip, complement, tail))


def in_domain(a: Array, b: Array, x: Array) -> Array:
    """Return where the shapes are positive and finite and x lies in [0, 1]."""
    return (a > 0) & (b > 0) & jnp.isfinite(a + b) & (x >= 0) & (x <= 1)


@forward_differentiated
def _log_betainc(a: Array, b: Array, x: Array) -> Array:
    value = jnp.where(x == 0, -jnp.inf, jnp.where(x == 1, 0, log_cdf(a, b, x, 1 - x)))
    return value * jnp.where(in_domain(a, b, x), 1, jnp.nan)


@jax.jit
def log_betainc(a: Numbers, b: Numbers, x: Numbers) -> Array:
    """Return log Iₓ(a, b), which stays finite where `betainc` underflows.

    Parameters
    ----------
    a, b : array_like
        Positive, finite shapes.
    x : array_like
        Points in [0, 1]. All three arguments broadcast together.

    Returns
    -------
    Array, of the broadcast shape
        −inf at x = 0, and NaN outside the domain.
    """
    return blockwise(_log_betainc, *as_floats(a, b, x))


@jax.jit
def betainc(a: Numbers, b: Numbers, x: Numbers) -> Array:
    """Return the regularised incomplete Beta function Iₓ(a, b), the Beta distribution function.

    Parameters
    ----------
    a, b : array_like
        Positive, finite shapes.
    x : array_like
        Points in [0, 1]. All three arguments broadcast together.

    Returns
    -------
    Array, of the broadcast shape
        NaN outside the domain.
    """
    return jnp.exp(log_betainc(a, b, x))
