"""Ratios of Gamma functions, written around Stirling's remainder so that nothing cancels."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.runtime.tracing import namespace
from betajax.special.elementwise import define_partials, same_rank

HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)
_SERIES = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156)
_SLOPE_SERIES = tuple(-(2 * k + 1) * coefficient for k, coefficient in enumerate(_SERIES))


def _shift(a: Array) -> int:
    """Return the argument from which Stirling's series is exact in the precision of `a`."""
    return 10 if jnp.result_type(a) == jnp.float64 else 4


def polynomial(coefficients: tuple[float, ...], u: Array) -> Array:
    """Return Σ coefficients[k]·uᵏ."""
    total = jnp.full_like(u, coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total * u + coefficient
    return total


def _secant(coefficients: tuple[float, ...], u: Array, v: Array) -> Array:
    """Return (P(u) − P(v)) / (u − v) for the polynomial P, without subtracting."""
    value = slope = jnp.zeros_like(u)
    for coefficient in coefficients[:0:-1]:
        value = value * u + coefficient
        slope = slope * v + value
    return slope


def _sum_of_inverses(terms: list[Array]) -> Array:
    """Return Σ 1/term with one division, as XLA may compile a kernel for each."""
    numerator, denominator = jnp.ones_like(terms[0]), terms[0]
    for term in terms[1:]:
        numerator, denominator = numerator * term + denominator, denominator * term
    return numerator / denominator


@jax.custom_jvp
def stirling_remainder(a: Array) -> Array:
    """Return lgamma(a) − (a − ½)·log a + a − ½·log 2π, which falls like 1/12a."""
    shift = _shift(a)
    small = a < shift
    low = jnp.where(small, a, 1)
    inverse = 1 / jnp.where(small, a + shift, a)
    rising = math.prod(((low + k) * inverse for k in range(1, shift)), start=math.exp(shift))
    recurrence = (low + 0.5) * jnp.log(low * inverse) + jnp.log(rising)
    return inverse * polynomial(_SERIES, inverse * inverse) - jnp.where(small, recurrence, 0)


@jax.jit
def stirling_slope(a: Array) -> Array:
    """Return the derivative of `stirling_remainder`: ψ(a) − log a + 1/2a."""
    shift = _shift(a)
    small = a < shift
    low = jnp.where(small, a, 1)
    inverse = 1 / jnp.where(small, a + shift, a)
    harmonic = _sum_of_inverses([2 * low, *(low + k for k in range(1, shift))])
    recurrence = harmonic + 0.5 * inverse + jnp.log(low * inverse)
    square = inverse * inverse
    return square * polynomial(_SLOPE_SERIES, square) - jnp.where(small, recurrence, 0)


stirling_remainder.defjvps(lambda tangent, _, a: tangent * stirling_slope(a))


@jax.custom_jvp
def log_rising(a: Array, n: Array) -> Array:
    """Return lgamma(a + n) − lgamma(a) for a > 0 and n ≥ 0.

    Every term carries a factor n, so the result keeps its digits however small n/a is.
    """
    a, n = same_rank(a, n)
    shift = _shift(a + n)
    z = a + shift
    u, v = 1 / z, 1 / (z + n)
    share = n * v
    # Π (1 + n/(a + k)) / (1 + n/z) − 1. Dividing each factor keeps it bounded for large n.
    excess, product = jnp.zeros_like(v), jnp.ones_like(u)
    for k in range(shift):
        factor, extra = (a + k) * u, (shift - k) * share * u
        excess, product = excess * (factor + extra) + product * extra, product * factor
    series = polynomial(_SERIES, u * u) + v * (u + v) * _secant(_SERIES, u * u, v * v)
    stirling = (a - 0.5) * jnp.log1p(n * u) + n * (jnp.log(z + n) - 1) - share * u * series
    return stirling - jnp.log1p(excess / product)


def _zeta(k: int) -> float:
    """Return Riemann's ζ(k). Importing SciPy's would slow the start of every program."""
    cut = 1000
    tail = (cut / (k - 1) + 0.5 + k / (12 * cut)) / cut**k
    return math.fsum(n**-k for n in range(1, cut)) + tail


_FACTORIAL_SERIES = (0, -np.euler_gamma, *((-1) ** k * _zeta(k) / k for k in range(2, 27)))


def small_log_factorial(a: Array) -> Array:
    """Return lgamma(1 + a) for |a| ≤ ¼, to full relative accuracy."""
    return polynomial(_FACTORIAL_SERIES, a)


def lgamma(a: Array) -> Array:
    """Return log Γ(a) for a > 0. JAX's also covers a < 0, with a sine that is not vectorised."""
    return (a - 0.5) * jnp.log(a) - a + HALF_LOG_TWO_PI + stirling_remainder(a)


def digamma(a: Array) -> Array:
    """Return ψ(a) for a > 0. It compiles faster than JAX's, which also covers a < 0."""
    return jnp.log(a) - 0.5 / a + stirling_slope(a)


def digamma_gap(a: Array, n: Array) -> Array:
    """Return ψ(a + n) − ψ(a) for a > 0 and n ≥ 0, to full relative accuracy."""
    a, n = same_rank(a, n)
    shift = _shift(a + n)
    z = a + shift
    u, v = 1 / z, 1 / (z + n)
    steps = _sum_of_inverses([(a + k) * u * ((a + k + n) * v) for k in range(1, shift)])
    series = 0.5 - (u + v) * _secant((0, *_SLOPE_SERIES), u * u, v * v)
    return n / (a + n) * (1 / a) + jnp.log1p(n * u) + n * v * u * (steps + series)


define_partials(log_rising, digamma_gap, lambda a, n: digamma(a + n))


@jax.custom_jvp
def log_ways(a: Array, x: Array) -> Array:
    """Return log Γ(a + x)/(Γ(a)·x!).

    The larger of the two Gamma functions cancels analytically. Taken apart, they would leave an
    error of x·log x roundings, which in float32 is a whole nat at a million trials.
    """
    a, x = same_rank(a, x)
    count = jnp.where(x == 0, 1, x)
    if a.shape == jnp.broadcast_shapes(a.shape, x.shape):
        smaller = lgamma(jnp.minimum(a, count))
    else:
        # XLA takes its own, slower lgamma before broadcasting, but would repeat ours after it.
        smaller = jnp.where(a < count, jax.lax.lgamma(a), jax.lax.lgamma(count))
    ways = log_rising(jnp.maximum(a, count), jnp.minimum(a, count)) - smaller - jnp.log(count)
    return jnp.where(x == 0, 0, ways)


define_partials(log_ways, digamma_gap, lambda a, x: digamma(a + x) - digamma(x + 1))


def sum_of_others(alpha: Array) -> Array:
    """Return, for each shape, the sum of the others on the last axis."""
    total = alpha.sum(-1, keepdims=True)
    # Subtracting a dominant shape from the total would leave only rounding error.
    dominant = alpha > 0.5 * total
    xp = namespace(alpha)
    minor_total = xp.where(dominant, 0, alpha).sum(-1, keepdims=True)
    return xp.where(dominant, minor_total, total - alpha)


def _parts_and_rests(alpha: Array) -> tuple[Array, Array]:
    """Return each shape and the sum of the others; an absent part gets 1 and 0."""
    alpha = jnp.where(alpha == 0, 0, alpha)  # No derivative flows to an absent part.
    rest = sum_of_others(alpha)
    return jnp.where(alpha == 0, 1, alpha), jnp.where(alpha == 0, 0, rest)


@jax.jit
def mean_logs(alpha: Array) -> Array:
    """Return ψ(αₚ) − ψ(Σα) over the last axis, and 0 for an absent part (αₚ = 0)."""
    return -digamma_gap(*_parts_and_rests(alpha))


@jax.custom_jvp
def log_normaliser(alpha: Array) -> Array:
    """Return Σ lgamma(αₚ) − lgamma(Σα) over the last axis, without the absent parts (αₚ = 0)."""
    part, rest = _parts_and_rests(alpha)
    total = part + rest
    odds = rest / part
    log_share = jnp.where(jnp.isinf(odds), jnp.log(part) - jnp.log(total), -jnp.log1p(odds))

    def correction(a: Array) -> Array:
        return HALF_LOG_TWO_PI - 0.5 * jnp.log(a) + stirling_remainder(a)

    terms = jnp.where(alpha == 0, 0, part * log_share + correction(part)).sum(-1)
    whole = alpha.sum(-1)
    return jnp.where(whole == 0, 0, terms - correction(whole))


log_normaliser.defjvps(lambda tangent, _, alpha: (tangent * mean_logs(alpha)).sum(-1))
