"""Tails, quantiles and crossings of a mixture of Beta distributions on one column.

`weights` is (K,) and sums to 1, `shapes` is (K, 2), and points are (N,). Roots are sought in the
logit of x, where both tails are nearly straight and a root close to either end keeps its digits.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.runtime.arrays import normalise, take
from betajax.special.bisection import rising_root
from betajax.special.elementwise import blockwise
from betajax.special.incomplete import log_tail, orient
from betajax.special.inverse import quantile_logit
from betajax.special.kernel import log_kernel
from betajax.special.precision import Place, log_share

_MAX_STEPS = 128
_GRID = np.linspace(-8, 8, 65)
"""Where each component is tabulated to bracket a quantile, in standard deviations of its logit."""


def _log_tails(shapes: Array, place: Place) -> Array:
    """Return the logarithm of each component's mass below the points, (K, N)."""
    a, b, x, y = jnp.broadcast_arrays(shapes[:, :1], shapes[:, 1:], place.x, place.y)
    return log_tail(*orient(a, b, x, y), True, None if place.depth is None else place.depth[None])


def _mix(weights: Array, *terms: Array) -> list[Array]:
    # XLA would not vectorise the terms if it computed them inside the sums.
    return [(weights[:, None] * term).sum(axis=0) for term in jax.lax.optimization_barrier(terms)]


def beta_tail(weights: Array, shapes: Array, place: Place, upper: bool) -> Array:
    """Return P(X ≤ x), or P(X > x) if `upper`, for any real x, to full relative accuracy."""

    def tail(place: Place) -> Array:
        x, y, depth = place
        outside = (x <= 0) | (y <= 0)
        inner = Place(jnp.where(outside, 0.5, x), jnp.where(outside, 0.5, y), depth)
        logs = _log_tails(shapes, inner)
        masses = _mix(weights, jnp.exp(logs), -jnp.expm1(logs))
        return jnp.where(outside, ((x <= 0) == upper).astype(x.dtype), masses[upper] / sum(masses))

    return blockwise(tail, place)


def _point(logit: Array) -> tuple[Array, Array]:
    return jax.nn.sigmoid(logit), jax.nn.sigmoid(-logit)


def _log_densities(shapes: Array, logit: Array) -> Array:
    """Return the log-density of the logit under shapes (..., 2)."""
    return log_kernel(*jnp.broadcast_arrays(shapes[..., 0], shapes[..., 1], *_point(logit)))


def _log_odds(weights: Array, shapes: Array, logit: Array) -> tuple[Array, Array]:
    """Return the logit of the distribution function, and its slope."""
    logs = _log_tails(shapes, Place(*_point(logit)))
    # The lower tail is measured against its largest term, since the dtype may not hold it.
    largest = float(jnp.finfo(logit.dtype).max)
    unit = jax.lax.stop_gradient(logs).max(axis=0, where=weights[:, None] > 0, initial=-largest)
    cap = math.log(largest) / 2  # Only a component of weight zero reaches it.

    def scaled(logs: Array) -> Array:
        return jnp.exp(jnp.minimum(logs - unit[None], cap))

    densities = scaled(_log_densities(shapes[:, None], logit))
    below, above, density = _mix(weights, scaled(logs), -jnp.expm1(logs), densities)
    return unit + jnp.log(below) - jnp.log(above), density / (below * above)


def beta_quantile_logit(weights: Array, shapes: Array, probability: Place) -> Array:
    """Return the logit of the quantile, infinite where x or 1 − x underflows."""
    if len(weights) == 1:
        return quantile_logit(shapes[0, 0], shapes[0, 1], probability)
    target = log_share(probability.x, probability.depth) - log_share(probability.y, None)
    return _invert_log_odds(weights, shapes, target)


@jax.custom_jvp
def _invert_log_odds(weights: Array, shapes: Array, targets: Array) -> Array:
    info = jnp.finfo(targets.dtype)
    limit = -math.log(info.tiny) - 1
    spreads = jnp.sqrt((1 / shapes + 1 / shapes**2).sum(axis=1, keepdims=True))
    # For a few targets, a fine table would cost more than the steps that it saves.
    places = _GRID[:: 1 if targets.size > 16 else 16].astype(targets.dtype)
    grid = jnp.log(shapes[:, :1] / shapes[:, 1:]) + spreads * places[None]
    grid = jnp.pad(jnp.clip(grid.ravel(), -limit, limit).sort(), 1, constant_values=(-limit, limit))
    table = _log_odds(weights, shapes, grid)[0]

    def improve(state: tuple[Array, ...]) -> tuple[Array, ...]:
        count, active, target, logit, low, high, stride = state
        value, slope = _log_odds(weights, shapes, logit)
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

    def solve(target: Array) -> Array:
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

    return blockwise(solve, targets)


@_invert_log_odds.defjvp
def _quantile_jvp(primals: tuple[Array, ...], dots: tuple[Array, ...]) -> tuple[Array, Array]:
    """Differentiate the log-odds implicitly."""
    weights, shapes, _ = primals
    logit = _invert_log_odds(*primals)
    found = jnp.isfinite(logit)
    # Where there is no root, any point will do at which neither tail vanishes.
    heaviest = jax.lax.stop_gradient(shapes[weights.argmax()])
    at = jnp.where(found, logit, jnp.log(heaviest[0] / heaviest[1]))
    _, change, slope = jax.jvp(
        lambda w, s: _log_odds(w, s, at), primals[:2], dots[:2], has_aux=True
    )
    run = jnp.where(found, 1 / jnp.maximum(slope, jnp.finfo(slope.dtype).tiny), 0)
    return logit, (dots[2] - change) * run


def beta_crossing_logits(weights: Array, shapes: Array) -> tuple[Array, Array]:
    """Return where each component yields to the next by mean, (K − 1,), and whether it does.

    Between two means the log ratio of the densities has the slope Aᵢ(mᵢ − x) − Aⱼ(mⱼ − x) < 0 in
    the logit, so there is at most one root. Each component may itself be a mixture of Betas:
    `weights` is (K, A) and `shapes` is (K, A, 2).
    """
    in_use = (weights > 0).any(axis=1)
    weights = jnp.where(in_use[:, None], weights, 1)
    sides = (normalise(weights)[..., None] * normalise(shapes)).sum(axis=1)
    centres = jax.lax.stop_gradient(jnp.log(sides[:, 0] / sides[:, 1]))
    order = jnp.argsort(jnp.where(in_use, centres, jnp.inf))
    weights, shapes, centres, in_use = take((weights, shapes, centres, in_use), order)
    log_weights = jnp.where(weights > 0, jnp.log(jnp.where(weights > 0, weights, 1)), -jnp.inf)

    def lead(logit: Array) -> Array:
        logs, pairs = (jnp.stack([each[:-1], each[1:]]) for each in (log_weights, shapes))
        lower, upper = jax.nn.logsumexp(logs + _log_densities(pairs, logit[:, None]), axis=-1)
        return lower - upper

    ends = centres[:-1], centres[1:]
    exists = (lead(ends[0]) >= 0) & (lead(ends[1]) <= 0) & (ends[0] < ends[1]) & in_use[1:]
    return rising_root(lambda logit: -lead(logit), *ends), exists
