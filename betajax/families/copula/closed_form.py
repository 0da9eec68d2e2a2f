"""A copula whose normal scores have a closed form, for the search between estimated bounds.

The signed root of a Beta variable's deviance is nearly normal, far into the tails, once its mean
and its variance are allowed for (Barndorff-Nielsen, 1986). It needs no incomplete Beta function,
so a pass is several times quicker to compile and to run. The best run is finished exactly.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Encoding
from betajax.cells.geometry import half_widths
from betajax.families.beta import AveragedBeta
from betajax.families.copula import gaussian
from betajax.families.core.continuous import Natural
from betajax.runtime.arrays import dot

_MARGINS = AveragedBeta()
_GRADIENT_STEPS = 3
"""Conjugate gradients find the conditional means of so many unknown scores in a row exactly."""


class Features(NamedTuple):
    """The features of the margins, and what the scores need. All but the first end in (d, B)."""

    margins: Array
    values: Array
    logs: Array  # log x and log(1 − x).
    blur: Array | None  # A rounded value's variance in its cell, over x(1 − x).
    unknown: Array | None  # The missing and the censored values, which the copula leaves out.
    known: Array


class Coefficients(NamedTuple):
    """What K components contribute to the log-densities of any block."""

    margins: tuple[Array, Array]
    shapes: Array
    dependence: gaussian.Dependence


def features(margins: Array, x: Array, inside: Array, encoding: Encoding) -> Features:
    """Prepare values, (d, B), that hold the padding wherever they are not `inside` (0, 1)."""
    cells, flags = encoding
    blur = jnp.where(inside, half_widths(x, cells.step) ** 2 / (3 * x * (1 - x)), 0)
    unknown = cells.varies[:, None] & ~inside if flags.edges or flags.missing else None
    logs = jnp.stack([jnp.log(x), jnp.log1p(-x)])
    return Features(margins, x, logs, blur if flags.ties else None, unknown, inside)


def coefficients(
    margins: Natural, dependence: gaussian.Dependence, encoding: Encoding
) -> Coefficients:
    """Return those of the margins, with the terms of the copula as they are."""
    shapes = jnp.where(margins.parts > 0, margins.parts, 1)
    return Coefficients(_MARGINS.coefficients(margins, encoding), shapes, dependence)


def log_densities(terms: Coefficients, rows: Features) -> Array:
    """Return the approximate log-densities less the offset, (K, B)."""
    dependence, total = terms.dependence, _MARGINS.log_densities(terms.margins, rows.margins)
    z = jnp.where(rows.known[None], scores(terms.shapes, rows.values, rows.logs), 0)
    if rows.blur is not None:
        # The mean over each cell keeps equal columns from gaining freely.
        total -= dot(dependence.excess * terms.shapes.sum(axis=2), rows.blur) / 2
    if rows.unknown is not None:
        # Jensen's bound, with independent normal distributions for the unknown scores.
        z += _conditional_means(*jax.lax.stop_gradient((dependence, z)), rows.unknown)
        total -= dot(jnp.log1p(dependence.excess), rows.unknown.astype(z.dtype)) / 2
        total -= jnp.where(rows.unknown[None], z**2, 0).sum(axis=1) / 2
    return total + gaussian.log_copula(dependence, z)


def scores(shapes: Array, x: Array, logs: Array) -> Array:
    """Return the scores, (K, d, B), of `x`, (d, B), whose `logs` are log x and log(1 − x)."""
    a, b = shapes[..., :1], shapes[..., 1:]
    n = a + b
    size = a * b / n
    # These are exact for large shapes and as a shape tends to 0.
    mean = (a - b) / n / (3 * jnp.sqrt(size + 0.07))
    variance = 1 + 1 / (6 * a + 1) + 1 / (6 * b + 1) - 1 / (6 * n + 1) - mean**2

    peak = a * jnp.log(a / n) + b * jnp.log(b / n)
    deviance = jnp.maximum(2 * (peak - a * logs[:1] - b * logs[1:]), 0)
    # Near the mean the deviance is lost to rounding, and the straight line takes over.
    line = (n * x[None] - a) * jax.lax.rsqrt(size)
    near = 1e-4 * jnp.minimum(size, 1) - 64 * float(np.finfo(x.dtype).eps) * peak
    roots = line * jnp.sqrt((deviance + near) / (line**2 + near))
    return (roots - mean) * jax.lax.rsqrt(variance)


def _conditional_means(dependence: gaussian.Dependence, z: Array, unknown: Array) -> Array:
    """Return the means of the `unknown` scores given the others, and 0 for those, (K, d, B)."""
    tiny = float(np.finfo(z.dtype).tiny) ** 0.5

    def times_precision(vectors: Array) -> Array:
        return jnp.where(unknown[None], vectors + gaussian.couple(dependence.coupling, vectors), 0)

    def inner(first: Array, second: Array) -> Array:
        return (first * second).sum(axis=1, keepdims=True)

    def step(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        means, residuals, direction = state
        change, before = times_precision(direction), inner(residuals, residuals)
        length = before / (inner(direction, change) + tiny)
        residuals -= length * change
        turn = inner(residuals, residuals) / (before + tiny)
        return means + length * direction, residuals, residuals + turn * direction

    first = -times_precision(z)
    return jax.lax.fori_loop(0, _GRADIENT_STEPS, step, (jnp.zeros_like(z), first, first))[0]
