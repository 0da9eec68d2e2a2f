"""The probability that correlated normal scores lie in a box, by sequential conditioning.

Each score in turn has a normal distribution given the earlier ones. That gives the probability of
its interval, and its mean and variance there update the other scores.
The result is exact for points, and for one interval after them. For scores in a fixed order it adds
up to 1 over all the boxes of a grid, so its errors hardly move the maximum of the likelihood. The
first wide interval causes most of the error, so on a coarse grid its halves are followed apart.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.families.copula.normal_scores import normal_tail
from betajax.runtime.tracing import PyTree

_OPEN = 40.0
"""An interval without an end reaches so many standard deviations."""


def log_box(
    correlation: Array,
    ends: Array,
    sides: Array,
    points: Array,
    sweeps: Array,
    halved: Array | None,
) -> Array:
    """Return the log probability, (K, B), that the scores lie between `ends`, (2, K, d, B).

    The masks are (d, B). `sides` is −1 for an interval without a lower end, 1 for one without an
    upper end and 0 elsewhere. `points` count with their density over the standard normal one.
    `sweeps`, (2, d, B), marks the scores to take first and those to take after them. Any others are
    left out. `halved` marks at most one interval of a row, whose two halves are followed apart.
    """
    if halved is None:
        return _condition_in_turn(correlation, ends, sides, points, sweeps, None)
    ends, sides, points, sweeps = (jnp.tile(part, 2) for part in (ends, sides, points, sweeps))
    signs = halved.astype(jnp.int32)
    both = _condition_in_turn(correlation, ends, sides, points, sweeps, jnp.hstack([-signs, signs]))
    lower, upper = jnp.split(both, 2, axis=1)
    return jnp.where(halved.any(axis=0)[None], jnp.logaddexp(lower, upper), lower)


def _condition_in_turn(
    correlation: Array,
    ends: Array,
    sides: Array,
    points: Array,
    sweeps: Array,
    halves: Array | None,
) -> Array:
    """Return `log_box`, with only the lower half of an interval at −1 and the upper one at 1."""
    d, (_, k, _, n_rows) = len(points), ends.shape
    eps = float(np.finfo(ends.dtype).eps)

    def condition(state: tuple[Array, Array], column: PyTree) -> tuple[PyTree, Array]:
        (means, covariances), (j, use, ends, side, point, half) = state, column
        side, point, use = side[None], point[None], use[None]
        spread = jnp.sqrt(jnp.where(use, jnp.maximum(covariances[j, j], eps), 1))
        low, high = jnp.where(use[None], (ends - means[j][None]) / spread[None], 0)
        first = jnp.where(side < 0, jnp.minimum(high, 0) - _OPEN, jnp.where(point, low - 1, low))
        last = jnp.where(side > 0, jnp.maximum(low, 0) + _OPEN, high)
        if half is not None:
            cut = _middle(first, last)
            first, last = (
                jnp.where(half[None] > 0, cut, first),
                jnp.where(half[None] < 0, cut, last),
            )
        log_mass, shift, shrinkage = _truncate(first, last)
        log_mass = jnp.where(point, (ends[0] ** 2 - low**2) / 2 - jnp.log(spread), log_mass)
        gains = jnp.where(use[None], covariances[j] / spread[None], 0)
        means += gains * jnp.where(point, low, shift)[None]
        covariances -= gains[:, None] * (gains * jnp.where(point, 1, shrinkage)[None])[None]
        return (means, covariances), jnp.where(use, log_mass, 0)

    order = np.tile(np.arange(d, dtype=np.int32), 2)
    by_column = jnp.moveaxis(ends, 2, 0), sides, points, halves
    twice = jax.tree.map(lambda part: jnp.concatenate([part, part]), by_column)
    columns = order, sweeps.reshape(2 * d, -1), *twice
    prior = jnp.broadcast_to(jnp.moveaxis(correlation, 0, -1)[..., None], (d, d, k, n_rows))
    return jax.lax.scan(condition, (jnp.zeros_like(prior[0]), prior), columns)[1].sum(axis=0)


def _middle(low: Array, high: Array) -> Array:
    """Return a point near the mean of a standard normal variable in an interval."""
    peak = jnp.clip(0, low, high)
    reach = 2 / (1.25 + jnp.abs(peak))
    return (jnp.maximum(low, peak - reach) + jnp.minimum(high, peak + reach)) / 2


def _truncate(low: Array, high: Array) -> tuple[Array, Array, Array]:
    """Return an interval's standard normal log probability, its mean, and 1 less its variance."""
    mirrored = low + high > 0
    low, high = jnp.where(mirrored, -high, low), jnp.where(mirrored, -low, high)
    (log_low, log_high), (low_ratio, high_ratio) = normal_tail(jnp.stack([low, high]))
    fall = jnp.minimum(log_low - log_high, -8 * np.finfo(low.dtype).eps)
    share = -jnp.expm1(fall)
    at_low, at_high = low_ratio * jnp.exp(fall) / share, high_ratio / share
    mean = jnp.clip(at_low - at_high, low, high)
    shrinkage = jnp.clip(mean**2 + high * at_high - low * at_low, 0, 1)
    return log_high + jnp.log(share), jnp.where(mirrored, -mean, mean), shrinkage
