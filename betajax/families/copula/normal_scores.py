"""The normal score z = Φ⁻¹(Iₓ(a, b)) of a Beta variable, and its inverse."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import ndtr

from betajax.special import betaincinv
from betajax.special.elementwise import blockwise, same_rank
from betajax.special.gamma import HALF_LOG_TWO_PI, polynomial
from betajax.special.incomplete import log_tail, orient

_TAIL_SERIES = tuple((-1) ** k * float(math.prod(range(1, 2 * k, 2))) for k in range(13))
"""|z|·Φ(z)/φ(z) as a series in 1/z²."""

_NEWTON_STEPS = 3

_HERMITE_NODES = np.linspace(-7, 7, 281)
_HERMITE_TERMS = 96


def normal_tail(z: Array) -> tuple[Array, Array]:
    """Return log Φ(z), and φ(z)/Φ(z), which is minus the mean of a normal variable below z."""
    # Far out the asymptotic series is exact, and derivatives would overflow dividing by the mass.
    switch = -10.0 if z.dtype == jnp.float64 else -6.0
    is_far = z < switch
    near, far = jnp.where(is_far, switch, z), jnp.where(is_far, z, switch)
    mass = jax.lax.erfc(-near / math.sqrt(2)) / 2
    mass = jnp.where(is_far, -polynomial(_TAIL_SERIES, 1 / far**2) / far, mass)
    log_bell = -(z**2) / 2 - HALF_LOG_TWO_PI
    log_scale = jnp.where(is_far, log_bell, 0)
    return jnp.log(mass) + log_scale, jnp.exp(jnp.where(is_far, 0, log_bell)) / mass


@jax.custom_jvp
def _normal_quantile(log_p: Array) -> Array:
    """Return Φ⁻¹(p), even where p underflows, by Newton's method on the smaller tail."""
    lower = log_p < -math.log(2)
    target = jnp.where(lower, log_p, jnp.log(-jnp.expm1(log_p)))

    def improve(_: int, z: Array) -> Array:
        log_mass, slope = normal_tail(z)
        return z + (target - log_mass) / slope

    # Abramowitz and Stegun 26.2.22, good to 0.003.
    root = jnp.sqrt(-2 * target)
    guess = polynomial((2.30753, 0.27061), root) / polynomial((1, 0.99229, 0.04481), root) - root
    return jnp.where(lower, 1, -1) * jax.lax.fori_loop(0, _NEWTON_STEPS, improve, guess)


@_normal_quantile.defjvp
def _normal_quantile_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    z = _normal_quantile(*primals)
    return z, tangents[0] / normal_tail(z)[1]


def exact_scores(shapes: Array, x: Array, y: Array, *depth: Array) -> Array:
    """Return the scores of x = 1 − y under `shapes`, (..., 2), which broadcast with them.

    An optional `depth` is that of `log_tail`.
    """

    def score(a: Array, b: Array, x: Array, y: Array, *depth: Array) -> Array:
        *point, flip = orient(a, b, x, y)
        return jnp.where(flip, -1, 1) * _normal_quantile(log_tail(*point, False, True, *depth))

    return blockwise(score, *jnp.broadcast_arrays(shapes[..., 0], shapes[..., 1], x, y, *depth))


def scores_at_logits(shapes: Array, logits: Array) -> Array:
    """Return `exact_scores` at `logits`, where the derivative in a tiny x would overflow."""
    kept = jnp.maximum(logits, 0.6 * math.log(np.finfo(logits.dtype).tiny))
    return exact_scores(shapes, jax.nn.sigmoid(kept), jax.nn.sigmoid(-kept), logits - kept)


def values_at(shapes: Array, scores: Array) -> Array:
    """Invert `exact_scores`."""
    below_one = 1 - np.finfo(scores.dtype).epsneg
    return betaincinv(shapes[..., 0], shapes[..., 1], jnp.minimum(ndtr(scores), below_one))


def hermite_coefficients(shapes: Array) -> Array:
    """Expand each Beta variable, (..., 2), in orthonormal polynomials of its score, from degree 1.

    By Mehler's formula, two variables whose scores have correlation ρ have covariance Σ cₙ·c′ₙ·ρⁿ.
    """
    z = _HERMITE_NODES
    basis = [np.ones_like(z), z]
    for n in range(1, _HERMITE_TERMS):
        basis.append((z * basis[n] - math.sqrt(n) * basis[n - 1]) / math.sqrt(n + 1))
    weights = np.exp(-(z**2) / 2 - HALF_LOG_TWO_PI) * (z[1] - z[0])
    # Values near 1 have lost their spread to rounding, so those variables are mirrored.
    sign = jnp.where(shapes[..., :1] > shapes[..., 1:], -1, 1)
    shapes = jnp.sort(shapes, axis=-1)
    values = values_at(shapes[..., None, :], jnp.multiply(*same_rank(sign, z.astype(shapes.dtype))))
    centred = sign * (values - shapes[..., :1] / shapes.sum(axis=-1, keepdims=True))
    return jnp.matmul(centred, (basis[1:] * weights).T.astype(shapes.dtype), precision="highest")
