"""The M-step of `CopulaBeta`: one step of Fisher scoring for a component's margins and correlation.

A change of a margin's shapes mostly shifts and stretches its normal scores. Taking that for all it
does gives the information of a multivariate normal distribution, whose inverse is known. The step
is then exact for nearly normal margins or independent columns, and uphill for all others.
"""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import Array

from betajax.families.core.shapes import information

_product = functools.partial(jnp.matmul, precision="highest")


def scoring_step(
    shapes: Array,
    correlation: Array,
    shape_slopes: Array,
    correlation_slopes: Array,
    ridge: Array,
    average: Callable[[Array], Array] | None,
) -> tuple[Array, Array, Array]:
    """Return the changes in the log shapes, (d, 2), and in the correlation, (d, d), and their size.

    The slopes are the gradient for one row. `ridge` is the shape prior's curvature for one row.
    If the correlation is shared, `average` takes the mean over the rows of all the components.
    """
    variances, total_variance, slack = information(shapes, ridge)
    total = variances.sum(axis=1)
    # The changes of (a, b) that shift the scores by 1, and that add 1 to their log spread.
    shift = jnp.sqrt(variances[:, 0] / total * variances[:, 1])
    shift = jnp.stack([shift, -shift], axis=1)
    stretch = -variances * jnp.sqrt(2 * total_variance / total / slack)[:, None]

    shifts = _product(correlation, (shape_slopes * shift).sum(axis=1))
    stretch_slopes, deviations = (shape_slopes * stretch).sum(axis=1), jnp.zeros_like(shifts)
    if average is not None:
        # Stretches that average to 0 over the components are orthogonal to the shared covariance.
        fisher = jnp.eye(len(shapes), dtype=shapes.dtype) + correlation * jnp.linalg.inv(
            correlation
        )
        deviations = jnp.linalg.solve(fisher, stretch_slopes - average(stretch_slopes))
        stretch_slopes, correlation_slopes = average(stretch_slopes), average(correlation_slopes)
    # The gradient with respect to the covariance of the scores, whose diagonal is the stretches.
    diagonal = stretch_slopes / 2 - (correlation_slopes * correlation).sum(axis=1)
    slopes = correlation_slopes + jnp.diag(diagonal)
    relative = 2 * _product(slopes, correlation)
    change = _product(correlation, relative)
    stretches = jnp.diag(change) / 2

    log_change = (shift * shifts[:, None] + stretch * (stretches + deviations)[:, None]) / shapes
    # The fourth root of the trace of the fourth power bounds the largest relative change.
    square = _product(relative, relative)
    size = jnp.maximum(jnp.abs(log_change).max(), jnp.abs((square * square.T).sum()) ** 0.25)
    return log_change, change - correlation * (stretches[:, None] + stretches[None]), size
