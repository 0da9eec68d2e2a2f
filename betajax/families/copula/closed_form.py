"""A copula whose normal scores have a closed form, for the search between estimated bounds.

The signed root of a Beta variable's deviance is nearly normal, far into the tails, once its mean
and its variance are allowed for (Barndorff-Nielsen, 1986). Here it is taken to be exactly normal,
which gives a proper density without any incomplete Beta function. A pass is then several times
quicker to compile and to run. The best run is finished with the true density.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Encoding
from betajax.cells.geometry import edge_widths, half_widths
from betajax.families.copula import gaussian
from betajax.families.core.continuous import Natural
from betajax.runtime.arrays import dot
from betajax.special.gamma import HALF_LOG_TWO_PI, log_normaliser


class Features(NamedTuple):
    """The features of the margins, for starts, and what the scores need. These end in (d, B)."""

    margins: Array
    values: Array
    logs: Array  # log x and log(1 − x).
    blur: Array  # A value's variance in its cell, over x(1 − x).
    observed: Array
    missing: Array | None


class Coefficients(NamedTuple):
    """What K components contribute to the log-densities of any block."""

    shapes: Array
    dependence: gaussian.Dependence
    nothing: Array  # (K, d): a term of 0 for each value, so that the statistics count them.


def features(
    margins: Array, x: Array, observed: Array, sides: Array, encoding: Encoding
) -> tuple[Features, Array]:
    """Return the features of values, (d, B), and what the censored ones add to the offsets.

    `sides` is −1 in a lower edge cell and 1 in an upper one. Such a value stands at its middle.
    """
    cells, flags = encoding
    half = jnp.where(sides < 0, edge_widths(cells)[:, :1], edge_widths(cells)[:, 1:]) / 2
    low = jnp.where(sides < 0, half, jnp.where(sides > 0, 1 - half, x))
    high = jnp.where(sides > 0, half, 1 - low)
    half = jnp.where(sides == 0, half_widths(x, cells.step), half)
    blur, logs = (
        jnp.where(observed, half / low * (half / high) / 3, 0),
        jnp.log(jnp.stack([low, high])),
    )
    missing = cells.varies[:, None] & ~observed if flags.missing else None
    offsets = -jnp.where(sides == 0, 0, logs.sum(axis=0)).sum(axis=0)
    return Features(margins, low, logs, blur, observed.astype(x.dtype), missing), offsets


def coefficients(margins: Natural, dependence: gaussian.Dependence) -> Coefficients:
    """Return the natural terms in the form that `log_densities` takes."""
    shapes = jnp.where(margins.parts > 0, margins.parts, 1)
    return Coefficients(shapes, dependence, margins.groups + log_normaliser(margins.parts))


def log_densities(terms: Coefficients, rows: Features) -> Array:
    """Return the approximate log-densities less the offset, (K, B)."""
    shapes, dependence, nothing = terms
    z, slopes, log_scales = scores(shapes, rows.values, rows.logs)
    z, precisions = z * rows.observed[None], 1 + dependence.excess
    total = dot(nothing + log_scales - HALF_LOG_TWO_PI, rows.observed)
    total += (rows.observed[None] * jnp.log(slopes) - z**2 / 2).sum(axis=1)
    # The mean over each cell keeps a component from gaining freely on equal values or columns.
    total -= dot(precisions * shapes.sum(axis=2), rows.blur) / 2
    if rows.missing is not None:
        total += _without_missing(dependence, z, rows.missing)
    return total + gaussian.log_copula(dependence, z)


def scores(shapes: Array, x: Array, logs: Array) -> tuple[Array, Array, Array]:
    """Return the scores, (K, d, B), of `x`, (d, B), whose `logs` are log x and log(1 − x).

    Their slopes in the logit are the second result times the exponential of the third, (K, d).
    """
    a, b = shapes[..., :1], shapes[..., 1:]
    n = a + b
    size, peak = a * b / n, -a * jnp.log1p(b / a) - b * jnp.log1p(a / b)
    # These are right for large shapes, and as a shape tends to 0.
    mean = (a - b) / n / (3 * jnp.sqrt(size + 0.07))
    variance = 1 + 1 / (6 * a + 1) + 1 / (6 * b + 1) - 1 / (6 * n + 1) - mean**2

    # Without the barrier XLA repeats what follows in the derivative for each parameter.
    deviance, line = jax.lax.optimization_barrier(
        (2 * (peak - a * logs[:1] - b * logs[1:]), (n * x[None] - a) * jax.lax.rsqrt(size))
    )
    # Near the mean the deviance is lost to rounding, and the straight line takes over.
    near = 1e-6 * jnp.minimum(size, 1) - 1e3 * float(np.finfo(x.dtype).eps) * peak
    near = jax.lax.stop_gradient(near)
    slopes = jnp.sqrt((line**2 + near) / (jnp.maximum(deviance, 0) + near))
    z = (line / slopes - mean) * jax.lax.rsqrt(variance)
    return z, slopes, jnp.log(size / variance)[..., 0] / 2


def _without_missing(dependence: gaussian.Dependence, z: Array, missing: Array) -> Array:
    """Return a lower bound on what integrating over the `missing` scores adds, (K, B).

    They move from 0 towards their separate conditional means, as far as that pays. It is exact for
    one missing score, and for several that are independent given the others.
    """
    precisions = 1 + dependence.excess
    pulls = jnp.where(missing[None], gaussian.couple(dependence.coupling, z), 0)
    moves = pulls / precisions[..., None]
    curvatures = (moves * (moves + gaussian.couple(dependence.coupling, moves))).sum(axis=1)
    gains = (pulls * moves).sum(axis=1) ** 2 / (curvatures + 1e-12)
    return (gains - dot(jnp.log(precisions), missing.astype(z.dtype))) / 2
