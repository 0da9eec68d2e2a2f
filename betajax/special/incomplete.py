"""The regularised incomplete Beta function Iₓ(a, b) and its logarithm.

Throughout, y = 1 − x and `gap` is the `shortfall` a·y − b·x.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from betajax.runtime.compiled import program
from betajax.special.arguments import Numbers, broadcast_point, shapes_and_point
from betajax.special.elementwise import blockwise, forward_differentiated
from betajax.special.gamma import log_rising, polynomial, small_log_factorial
from betajax.special.kernel import log_kernel, shortfall
from betajax.special.precision import Precise, locate

_SMALL_SHAPE = 0.25
_MAX_TERMS = 1200
# Taylor series in z² of exp(−z²/2) and of its integral over z, for |z| ≤ 1.
_BELL = tuple((-0.5) ** k / math.factorial(k) for k in range(12))
_BELL_INTEGRAL = tuple(coefficient / (2 * k + 1) for k, coefficient in enumerate(_BELL))


def _terms_needed(a: Array, b: Array, x: Array, y: Array, gap: Array) -> Array:
    """Return an upper bound on the terms that `_expansion` takes to reach rounding error.

    The forms are the asymptotic rates of convergence near the mean, in a Gaussian tail and near
    x = 1. The constants were fitted to observed counts.
    """
    digits = -math.log(jnp.finfo(x.dtype).eps)
    spread = digits**2 * (a + b) * x * y
    centre = 1 / (jnp.exp(jnp.log(spread) / -3) + 1.5 * (gap + 1) ** 2 / spread)
    edge = digits * x / (4 * jnp.sqrt(y) + 12 / digits * (a + b) * y)
    series = digits * (0.2 + 2.4 * x + 0.4 * b * x)
    return jnp.where(a < _SMALL_SHAPE, series, digits / 6 + centre + edge)


def _expansion(a: Array, b: Array, x: Array, y: Array, gap: Array, wanted: Array) -> Array:
    """Sum the continued fraction, or for small a the power series, from its last term back.

    Going backwards is stable and carries one array, so a term compiles to a single kernel. With
    r the result, Iₓ is xᵃ/(a·B(a, b)) times

    - fraction (DiDonato and Morris's form): yᵇ·(a + 1) / (gap + 1 + (a + b)·x·r);
    - series: 1 + a·r, where r = Σₘ (1 − b)ₘ·xᵐ / (m!·(a + m)) from m = 1.
    """
    small = a < _SMALL_SHAPE
    scale = 1 / (a + 1)  # Keeps products of three shapes within float32.

    def add_term(state: tuple[Array, Array]) -> tuple[Array, Array]:
        m, rest = state
        below, middle, above = ((a + k) * scale for k in (2 * m - 1, m, 2 * m + 1))
        lead = m * (b - m) * x * scale
        inner = gap + 1 + m * (1 + y) + (a + b + m) * x * rest
        denominator = (m * below + lead) * above + below * middle * inner
        numerator = jnp.where(small, (m - b) * x * (1 + (a + m) * rest), lead * above)
        return m - 1, numerator / jnp.where(small, m * (a + m), denominator)

    terms = jnp.where(wanted, _terms_needed(*jax.lax.stop_gradient((a, b, x, y, gap))), 0)
    depth = jnp.ceil(jnp.fmin(terms, _MAX_TERMS).max(initial=0))
    return jax.lax.while_loop(lambda state: state[0] > 0, add_term, (depth, jnp.zeros_like(x)))[1]


def _edgeworth(a: Array, b: Array, gap: Array) -> Array:
    """Return Iₓ(a, b) within a standard deviation of the mean, for large shapes."""
    inverse_total = 1 / (a + b)
    scale = jnp.sqrt(1 / a + 1 / b)
    z = -gap * scale * (1 + 0.5 * inverse_total)
    skew = 2 * (b - a) * inverse_total * scale
    kurtosis = 1.5 * skew**2 - 6 * inverse_total
    square = z * z
    second_order = kurtosis / 24 * (square - 3) + skew**2 / 72 * (square * (square - 10) + 15)
    correction = polynomial(_BELL, square) * (skew / 6 * (square - 1) + z * second_order)
    return 0.5 + (z * polynomial(_BELL_INTEGRAL, square) - correction) / math.sqrt(2 * math.pi)


@forward_differentiated
def log_tail(
    a: Array,
    b: Array,
    x: Array,
    y: Array,
    complement: Array,
    wanted: Array,
    depth: Array | None = None,
) -> Array:
    """Return log Iₓ(a, b), or log(1 − Iₓ) where `complement`, for x ≤ (a + 1)/(a + b + 2).

    The smaller of x and y is taken as exact. The loop does not wait for elements not `wanted`.
    With `depth`, the point is x·exp(depth), for an x so small that Iₓ is proportional to xᵃ.
    """
    gap = shortfall(a, b, x, y)
    size = 1 / (1 / a + 1 / b)
    # The fraction slows without bound at the mean of large shapes, where they are nearly normal.
    normal = (size > (1e6 if x.dtype == jnp.float64 else 2e3)) & (gap * gap < size)
    valid = in_domain(a, b, x)
    rest = _expansion(a, b, x, y, gap, wanted & valid & (x > 0) & ~normal)
    fraction = log_kernel(a, b, x, y) - jnp.log(a / (a + 1) * (gap + 1 + (a + b) * x * rest))
    # Each term here is of order a, so 1 − Iₓ keeps its digits as a goes to 0.
    log_scale = log_rising(b, a) - small_log_factorial(a)
    series = a * jnp.log(x) + log_scale + jnp.log1p(a * rest)
    tail = jnp.where(a < _SMALL_SHAPE, series, fraction)
    tail = jnp.where(normal, jnp.log(_edgeworth(a, b, gap)), jnp.where(x == 0, -jnp.inf, tail))
    if depth is not None:
        tail += a * depth
    other = jnp.where(tail < -1, jnp.log1p(-jnp.exp(tail)), jnp.log(-jnp.expm1(tail)))
    return jnp.where(complement, other, tail) * jnp.where(valid & (y >= 0), 1, jnp.nan)


def orient(a: Array, b: Array, x: Array, y: Array) -> tuple[Array, ...]:
    """Return the arguments of `log_tail` that give log Iₓ(a, b), by Iₓ(a, b) = 1 − I_y(b, a)."""
    flip = shortfall(a, b, x, y) < x - y
    return *(jnp.where(flip, u, v) for u, v in ((b, a), (a, b), (y, x), (x, y))), flip


def in_domain(a: Array, b: Array, x: Array) -> Array:
    """Return where the shapes are positive and finite and x lies in [0, 1]."""
    return (a > 0) & (b > 0) & jnp.isfinite(a + b) & (x >= 0) & (x <= 1)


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
    return _log_betainc(*shapes_and_point(a, b, x))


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
    return _betainc(*shapes_and_point(a, b, x))


@program
def _log_betainc(a: Array, b: Array, point: Precise) -> Array:
    def evaluate(a: Array, b: Array, point: Precise) -> Array:
        x, y, depth = locate(point)
        return log_tail(*orient(a, b, x, y), True, depth)

    return blockwise(evaluate, *broadcast_point(a, b, point))


@program
def _betainc(a: Array, b: Array, point: Precise) -> Array:
    return jnp.exp(_log_betainc(a, b, point))
