"""The mean of a Beta density over a cell that lies inside (0, 1).

In the logit, the integrand is log-concave for all shapes. Gauss–Legendre nodes cover the part of
the cell that holds its mass, so the rule stays accurate for a component far narrower than the cell.
All is relative to the cell's centre, so that narrow cells keep their digits.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(20)
_FALL = 20.0
"""The nodes end where the integrand is at least this many nats below its peak."""


def log_mean_ratio(a: Array, b: Array, x: Array, half: Array) -> Array:
    """Return the log of the mean density over `x` ± `half`, less the log-density at `x`."""
    shifts = jnp.stack([-half, half])
    ends = jnp.log1p(shifts / x[None]) - jnp.log1p(-shifts / (1 - x[None]))
    return log_logit_integral(a, b, x, ends, x * (1 - x) / (2 * half))


def log_logit_integral(a: Array, b: Array, x: Array, ends: Array, scale: Array | int = 1) -> Array:
    """Return the log of `scale` times the integral between two moves of the logit, (2, …).

    The integrand is xᵃ·(1 − x)ᵇ over its value at `x`.
    """
    sides = np.array([-1, 1], x.dtype).reshape(2, *[1] * x.ndim)
    window = _window(*jax.lax.stop_gradient((a[None], b[None], x[None], ends)), sides)
    start, end = jnp.clip(window, ends[:1], ends[1:])
    places, weights = (
        values.astype(a.dtype).reshape(-1, *[1] * a.ndim)
        for values in ((_NODES + 1) / 2, _WEIGHTS / 2)
    )
    moves = start[None] + (end - start)[None] * places
    terms = _log_integrand(a[None], b[None], x[None], moves)
    top = jax.lax.stop_gradient(terms.max(axis=0))
    mean = (weights * jnp.exp(terms - top[None])).sum(axis=0)
    return top + jnp.log(mean * (end - start) * scale)


def _log_integrand(a: Array, b: Array, x: Array, move: Array) -> Array:
    """Return how log(xᵃ·(1 − x)ᵇ) changes with a `move` of the logit."""
    # Mirrored in the upper half, where the terms would cancel.
    own, near = jnp.where(x < 0.5, a, b), jnp.where(x < 0.5, x, 1 - x)
    move = jnp.where(x < 0.5, move, -move)
    return own * move - (a + b) * jnp.log1p(near * jnp.expm1(move))


def _window(a: Array, b: Array, x: Array, ends: Array, sides: np.ndarray) -> Array:
    """Return the two moves of the logit, (2, …), beyond which the cell needs no nodes."""
    logit = jnp.log(x / (1 - x))

    def slope_and_curvature(move: Array) -> tuple[Array, Array]:
        lower, upper = jax.nn.sigmoid(logit + move), jax.nn.sigmoid(-logit - move)
        return jnp.abs(a * upper - b * lower), (a + b) * lower * upper

    peak = jnp.clip(jnp.log(a / b) - logit, ends[:1], ends[1:])
    slope, curvature = slope_and_curvature(peak)
    reach = 2 * _FALL / (slope + jnp.hypot(slope, jnp.sqrt(2 * _FALL * curvature)))
    guess = jnp.clip(peak + sides * reach, ends[:1], ends[1:])
    # By concavity, one step of Newton's method from the parabola's guess errs outwards.
    fall = _log_integrand(a, b, x, peak) - _log_integrand(a, b, x, guess)
    further = (_FALL - fall) / (slope_and_curvature(guess)[0] + 1e-10)
    distance = jnp.clip(jnp.abs(guess - peak) + further, reach / 2, 4 * reach)
    least = 4 * np.finfo(x.dtype).eps * jnp.abs(peak)  # Or the window would round to nothing.
    return peak + sides * jnp.maximum(distance, least)
