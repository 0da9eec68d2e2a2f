"""Tails, quantiles and crossings of a mixture of Beta distributions on one column.

`weights` is (K,) and sums to 1, `shapes` is (K, 2), and points are (N,). Roots are sought in the
logit of x, where both tails are nearly straight and a root close to either end keeps its digits.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.special.elementwise import blockwise
from betajax.special.incomplete import log_tail, orient
from betajax.special.kernel import log_kernel

_MAX_STEPS = 128
_GRID = np.linspace(-8, 8, 65)
"""Where each component is tabulated to bracket a quantile, in standard deviations of its logit."""


def _tails(weights: Array, shapes: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """Return the mass below and above x = 1 − y, each to full relative accuracy."""
    a, b, x, y = jnp.broadcast_arrays(shapes[:, :1], shapes[:, 1:], x, y)
    log_below = log_tail(*orient(a, b, x, y), True)
    # XLA would not vectorise the tails if it computed them inside the sums.
    below, above = jax.lax.optimization_barrier((jnp.exp(log_below), -jnp.expm1(log_below)))
    return (weights[:, None] * below).sum(axis=0), (weights[:, None] * above).sum(axis=0)


def beta_tail(weights: Array, shapes: Array, x: Array, y: Array, upper: bool) -> Array:
    """Return P(X ≤ x), or P(X > x) if `upper`, for any real x = 1 − y."""

    def tail(x: Array, y: Array) -> Array:
        outside = (x <= 0) | (y <= 0)
        masses = _tails(weights, shapes, jnp.where(outside, 0.5, x), jnp.where(outside, 0.5, y))
        return jnp.where(outside, ((x <= 0) == upper).astype(x.dtype), masses[upper] / sum(masses))

    return blockwise(tail, x, y)


def _point(logit: Array) -> tuple[Array, Array]:
    return jax.nn.sigmoid(logit), jax.nn.sigmoid(-logit)


def _log_densities(shapes: Array, logit: Array) -> Array:
    """Return the log-density of the logit under shapes (..., 2)."""
    return log_kernel(*jnp.broadcast_arrays(shapes[..., 0], shapes[..., 1], *_point(logit)))


def _density(weights: Array, shapes: Array, logit: Array) -> Array:
    return (weights[:, None] * jnp.exp(_log_densities(shapes[:, None], logit))).sum(axis=0)


@jax.custom_jvp
def beta_quantile_logit(weights: Array, shapes: Array, p: Array) -> Array:
    """Return the logit of the quantile, infinite where x or 1 − x underflows."""
    info = jnp.finfo(p.dtype)
    limit = -math.log(info.tiny) - 1

    def log_odds(logit: Array) -> tuple[Array, Array]:
        """Return the logit of the distribution function, and its slope."""
        below, above = _tails(weights, shapes, *_point(logit))
        return jnp.log(below) - jnp.log(above), _density(weights, shapes, logit) / (below * above)

    spreads = jnp.sqrt((1 / shapes + 1 / shapes**2).sum(axis=1, keepdims=True))
    grid = jnp.log(shapes[:, :1] / shapes[:, 1:]) + spreads * _GRID.astype(p.dtype)[None]
    grid = jnp.pad(jnp.clip(grid.ravel(), -limit, limit).sort(), 1, constant_values=(-limit, limit))
    table = log_odds(grid)[0]

    def improve(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, active, target, logit, low, high, stride = state
        value, slope = log_odds(logit)
        miss = value - target
        low, high = jnp.where(miss < 0, logit, low), jnp.where(miss < 0, high, logit)
        newton = logit - miss / slope
        inside = (newton >= low) & (newton <= high)
        close = abs(miss) <= info.eps**0.75
        # Newton's method stalls on the plateau between separated components; halving does not.
        brisk = inside & (close | (2 * abs(newton - logit) <= stride))
        moved = jnp.where(brisk, newton, jnp.where(close, logit, (low + high) / 2))
        stride = abs(moved - logit)
        unsettled = active & ~close & (stride > info.eps * (1 + abs(logit)))
        return count + 1, unsettled, target, jnp.where(active, moved, logit), low, high, stride

    def solve(p: Array) -> Array:
        target = jnp.log(p) - jnp.log1p(-p)
        right = jnp.clip(jnp.searchsorted(table, target), 1, len(grid) - 1)
        low, high = grid[right - 1], grid[right]
        share = (target - table[right - 1]) / (table[right] - table[right - 1])
        guess = low + (high - low) * jnp.where((share > 0) & (share <= 1), share, 0.5)
        active = (target > table[0]) & (target < table[-1])
        state: tuple[Array, ...] = (
            jnp.array(0),
            active,
            target,
            guess,
            low,
            high,
            2 * (high - low),
        )
        logit = jax.lax.while_loop(lambda s: (s[0] < _MAX_STEPS) & s[1].any(), improve, state)[3]
        beyond = [active, target <= table[0], target >= table[-1]]
        return jnp.select(beyond, [logit, -jnp.inf, jnp.inf], jnp.nan)

    return blockwise(solve, p)


@beta_quantile_logit.defjvp
def _quantile_jvp(primals: tuple[Array, ...], dots: tuple[Array, ...]) -> tuple[Array, Array]:
    """Differentiate the smaller tail implicitly."""
    weights, shapes, p = primals
    logit = beta_quantile_logit(*primals)
    found = jnp.isfinite(logit)
    at = jnp.where(found, logit, 0)
    _, (below, above) = jax.jvp(lambda w, s: _tails(w, s, *_point(at)), primals[:2], dots[:2])
    density = jnp.maximum(_density(weights, shapes, at), jnp.finfo(p.dtype).tiny)
    return logit, (dots[2] - jnp.where(p > 0.5, -above, below)) * jnp.where(found, 1 / density, 0)


def beta_crossing_logits(weights: Array, shapes: Array) -> tuple[Array, Array]:
    """Return where each component yields to the next by mean, (K − 1,), and whether it does.

    Between two means the log ratio of the densities has the slope Aᵢ(mᵢ − x) − Aⱼ(mⱼ − x) < 0 in
    the logit, so there is at most one root.
    """
    centres = jnp.log(shapes[:, 0] / shapes[:, 1])
    order = jnp.argsort(jnp.where(weights > 0, centres, jnp.inf))
    weights, shapes, centres = weights[order], shapes[order], jax.lax.stop_gradient(centres[order])
    log_weights = jnp.log(jnp.where(weights > 0, weights, 1))
    pairs = jnp.stack([shapes[:-1], shapes[1:]])

    def lead(logit: Array) -> Array:
        lower, upper = _log_densities(pairs, logit)
        return lower - upper - jnp.diff(log_weights)

    ends = centres[:-1], centres[1:]
    exists = (lead(ends[0]) >= 0) & (lead(ends[1]) <= 0) & (ends[0] < ends[1]) & (weights[1:] > 0)

    def bisect(function: Callable[[Array], Array], _: Array) -> Array:
        def halve(_: int, bracket: tuple[Array, Array]) -> tuple[Array, Array]:
            middle = (bracket[0] + bracket[1]) / 2
            ahead = function(middle) > 0
            return jnp.where(ahead, middle, bracket[0]), jnp.where(ahead, bracket[1], middle)

        return jax.lax.fori_loop(0, 64, halve, ends)[0]

    def divide(slope: Callable[[Array], Array], change: Array) -> Array:
        return change / jnp.where(exists, slope(jnp.ones_like(ends[0])), 1)

    return jax.lax.custom_root(lead, ends[0], bisect, divide), exists
