"""The inverse of the incomplete Beta function, solved for the logit of x.

The logit of a Beta variable has a log-concave density, so log Iₓ is concave in it: a root finder
meets no plateau or inflection, and a root close to either end keeps its digits.
"""

import math

import jax
import jax.numpy as jnp
from jax import Array

from betajax.runtime.compiled import program
from betajax.special.arguments import Numbers, broadcast_point, shapes_and_point
from betajax.special.elementwise import blockwise
from betajax.special.gamma import log_rising, polynomial
from betajax.special.incomplete import in_domain, log_tail, orient
from betajax.special.kernel import log_kernel, shortfall
from betajax.special.precision import Place, Precise, locate, log_share

_MAX_STEPS = 50
_NORMAL_NUMERATOR = (2.515517, 0.802853, 0.010328)
_NORMAL_DENOMINATOR = (1, 1.432788, 0.189269, 0.001308)


def _logistic(logit: Array) -> tuple[Array, Array]:
    """Return x and 1 − x, each with an accurate value and derivative."""
    odds = jnp.exp(jnp.where(logit < 0, logit, -logit))
    minor = odds / (1 + odds)
    return jnp.where(logit < 0, minor, 1 - minor), jnp.where(logit < 0, 1 - minor, minor)


def _start(a: Array, b: Array, log_p: Array) -> tuple[Array, Array]:
    """Return a first guess at the logit for p ≤ ½, and a lower bound on it."""
    least = jnp.minimum(a, b)
    log_beta = jax.lax.lgamma(least) - log_rising(jnp.maximum(a, b), least)
    # Near the ends, Iₓ ≈ xᵃ/(a·B) and 1 − Iₓ ≈ yᵇ/(b·B).
    log_x = (log_p + jnp.log(a) + log_beta) / a
    log_y = (jnp.log1p(-jnp.exp(log_p)) + jnp.log(b) + log_beta) / b
    middle = jnp.log((a + 1) / (b + 1))
    lower = log_x - jnp.log(-jnp.expm1(log_x))
    upper = jnp.log(-jnp.expm1(log_y)) - log_y
    power_law = jnp.where(lower < middle, lower, jnp.fmax(upper, middle))
    # Abramowitz and Stegun 26.2.23 and 26.5.22: a normal quantile, corrected for skew.
    root = jnp.sqrt(-2 * log_p)
    z = root - polynomial(_NORMAL_NUMERATOR, root) / polynomial(_NORMAL_DENOMINATOR, root)
    u, v = 1 / (2 * a - 1), 1 / (2 * b - 1)
    h, shift = 2 / (u + v), (z * z - 3) / 6
    w = z * jnp.sqrt(h + shift) / h - (v - u) * (shift + 5 / 6 - 2 / (3 * h))
    normal = jnp.log(a / b) - 2 * w
    return jnp.where(least > 1, normal, power_law), log_x


def _solve(a: Array, b: Array, log_p: Array) -> Array:
    """Return the logit at which log Iₓ(a, b) = log p ≤ log ½, by Householder's method."""
    info = jnp.finfo(a.dtype)
    limit = -math.log(info.tiny) - 0.01
    guess, bound = _start(a, b, log_p)
    floor = jnp.clip(bound - 1, -limit, limit)

    def improve(state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        count, logit, active = state
        x, y = _logistic(logit)
        *point, flip = orient(a, b, x, y)
        value = log_tail(*point, flip, active)
        slope = jnp.exp(log_kernel(*point) - value)
        curvature = (a + b) * x * y
        # The second and third derivatives of log Iₓ, over the first.
        second = shortfall(a, b, x, y) - slope
        third = second * (second - slope) - curvature
        newton = (log_p - value) / slope
        bend = newton * second
        gain = (1 + bend / 2) / (1 + bend + newton * newton * third / 6)
        # Far from the root, a bounded Halley step is safer.
        gain = jnp.where(abs(bend) < 0.7, gain, 1 / jnp.maximum(1 + bend / 2, 0.5))
        moved = jnp.clip(logit + newton * jnp.clip(gain, 0.5, 2), floor, limit)
        # The error left is about the fourth power of the step, in units of the density's width.
        tolerance = 4 * jnp.sqrt(jnp.sqrt(info.eps * jax.lax.rsqrt(1 + curvature) ** 3))
        tolerance += 2 * info.eps * (1 + abs(logit))
        unsettled = (abs(moved - logit) > tolerance) & (abs(log_p - value) > -info.eps * log_p)
        return count + 1, jnp.where(active, moved, logit), active & unsettled

    _, logit, _ = jax.lax.while_loop(
        lambda state: (state[0] < _MAX_STEPS) & state[2].any(),
        improve,
        (jnp.array(0), jnp.clip(guess, floor, limit), jnp.isfinite(bound)),
    )
    return jnp.where(abs(logit) >= limit, logit * jnp.inf, logit)


@jax.custom_jvp
def _lower_logit(a: Array, b: Array, log_p: Array) -> Array:
    """Return the logit of the quantile for p ≤ ½, infinite where x or 1 − x underflows."""
    # Every step lands near the mean, where large shapes need the longest continued fractions.
    logit = blockwise(_solve, a, b, log_p, slow=jnp.minimum(a, b) > 50)
    return jnp.where(log_p == -jnp.inf, -jnp.inf, logit)


@_lower_logit.defjvp
def _lower_logit_jvp(primals: tuple[Array, ...], dots: tuple[Array, ...]) -> tuple[Array, Array]:
    """Differentiate log Iₓ(a, b) = log p implicitly."""
    a, b, log_p = primals
    logit = _lower_logit(a, b, log_p)
    at_end = jnp.isinf(logit)
    x, y = _logistic(jnp.where(at_end, 0, logit))
    value, value_dot = jax.jvp(lambda a, b: log_tail(*orient(a, b, x, y), True), (a, b), dots[:2])
    run = jnp.where(at_end, 0, jnp.exp(value - log_kernel(a, b, x, y)))
    return logit, (dots[2] - value_dot) * run


def betaincinv(a: Numbers, b: Numbers, p: Numbers) -> Array:
    """Return the x at which `betainc(a, b, x)` equals p, the Beta quantile.

    Parameters
    ----------
    a, b : array_like
        Positive, finite shapes.
    p : array_like
        Probabilities in [0, 1]. All three arguments broadcast together.

    Returns
    -------
    Array, of the broadcast shape
        0 where the quantile is below the smallest normal number, and NaN outside the domain.
    """
    return _betaincinv(*shapes_and_point(a, b, p))


@program
def _betaincinv(a: Array, b: Array, p: Precise) -> Array:
    return quantile(a, b, locate(p))


def quantile(a: Array, b: Array, probability: Place) -> Array:
    """Return `betaincinv` of a probability that comes with its complement."""
    a, b, (p, q, depth) = broadcast_point(a, b, probability)
    x = _logistic(quantile_logit(a, b, Place(p, q, depth)))[0]
    return x * jnp.where(in_domain(a, b, p) & (q >= 0), 1, jnp.nan)


def quantile_logit(a: Array, b: Array, probability: Place) -> Array:
    """Return the logit of the quantile, infinite where x or 1 − x underflows."""
    a, b, (p, q, depth) = broadcast_point(a, b, probability)
    flip = p > 0.5
    first, second, minor = (jnp.where(flip, u, v) for u, v in ((b, a), (a, b), (q, p)))
    logit = _lower_logit(first, second, log_share(minor, depth))
    return jnp.where(flip, -logit, logit)
