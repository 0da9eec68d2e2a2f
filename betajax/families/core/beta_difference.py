"""The probability that one Beta variable lies below a linear function of another.

It is the mean of the first one's distribution function over the quantiles of the second, which is
the narrower. The integrand is then bounded, and smooth but for the ends of the range.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells.levels import beta_variances
from betajax.special import betainc, betaincinv

_STEP = 1 / 8
_TIMES = np.arange(-22, 23) * _STEP
_NODES = 1 / (1 + np.exp(-np.pi * np.sinh(_TIMES)))
"""The tanh-sinh rule on (0, 1), which is not slowed by a singularity at either end."""
_WEIGHTS = np.cosh(_TIMES) * _NODES * _NODES[::-1]


def probability_below(shapes: Array, bounds: Array, margin: Array) -> Array:
    """Return P(X − Y ≤ `margin`), where `shapes` and `bounds`, (2, 2), hold a pair for each."""
    spans = bounds[:, 1] - bounds[:, 0]
    swap = jnp.diff(beta_variances(shapes) * spans**2)[0] > 0
    shapes, bounds, spans = (jnp.where(swap, each[::-1], each) for each in (shapes, bounds, spans))
    # Values near 1 keep their digits only when they are measured from 1.
    offsets = (jnp.where(swap, -margin, margin) + (bounds[1] - bounds[0])) / spans[0]
    mirrored, scale = jnp.stack([shapes, shapes[:, ::-1]]), spans[1] / spans[0]
    halves, joint = jax.vmap(_lower_half, (0, 0, None))(mirrored, offsets.at[1].mul(-1), scale)
    below = joint[0] + halves[1] - joint[1]
    return jnp.where(swap, 1 - below, below)


def _lower_half(shapes: Array, offset: Array, scale: Array) -> tuple[Array, Array]:
    """Return P(Y ≤ ½), and P(X ≤ `offset` + `scale`·Y and Y ≤ ½), on the unit scale."""
    (a, b), (c, d) = shapes
    info = np.finfo(shapes.dtype)
    least, most = float(info.tiny) ** 0.5, 1 - float(info.eps)
    # Between these ends, X is neither certainly above nor certainly below.
    ends = jnp.clip(jnp.stack([-offset, 1 - offset]) / scale, 0, 0.5)
    points = jnp.append(ends, np.array([0.5, least], shapes.dtype))
    below = jnp.where(points > 0, betainc(c, d, jnp.maximum(points, least)), 0)
    low, high, half, floor = below
    shares = jnp.clip(low + (high - low) * _NODES.astype(shapes.dtype), least, most)
    values = jnp.clip(betaincinv(c, d, jnp.maximum(shares, jnp.minimum(floor, most))), least, 0.5)
    heights = betainc(a, b, jnp.clip(offset + scale * values, least, most))
    # Below the least value both distribution functions are powers, so nothing need underflow.
    decay = jnp.minimum(shares / jnp.maximum(floor, least), 1) ** (a / c)
    heights *= jnp.where(offset == 0, decay, 1)
    mean = (heights * (_WEIGHTS / _WEIGHTS.sum()).astype(shapes.dtype)).sum()
    return half, half - high + (high - low) * mean
