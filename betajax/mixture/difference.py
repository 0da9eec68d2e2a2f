"""The distribution of the difference between two independent mixtures of one column."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from betajax.data.arguments import as_floats
from betajax.families.core.beta_difference import probability_below
from betajax.families.core.beta_margins import beta_tail
from betajax.mixture import Mixture, cast, check_mixture
from betajax.mixture.masses import Margin
from betajax.mixture.prediction import mixture_in
from betajax.runtime.arrays import normalise, take
from betajax.runtime.compiled import program
from betajax.runtime.tracing import certainly
from betajax.special.arguments import common_dtype
from betajax.special.bisection import rising_root
from betajax.special.precision import Precise, locate

_POINTS_AT_ONCE = 64


def difference_cdf(first: Any, second: Any, d: ArrayLike) -> Array:
    """Return P(X − Y ≤ d), where X follows `first` and Y, independently, follows `second`.

    Parameters
    ----------
    first, second : Mixture, FitResult, Selection or fitted estimator
        Of one column each, with any bounds and point masses. For count families, X and Y are the
        probabilities behind the counts.
    d : array_like
        Differences, in the units of the bounds.

    Returns
    -------
    Array, shaped like `d`

    Examples
    --------
    >>> import betajax as bj
    >>> uniform = bj.Mixture(bj.Beta(), [1], [[[1, 1]]])
    >>> round(float(bj.difference_cdf(uniform, uniform, 0.5)), 3)
    0.875
    """
    return _difference(*_checked(first, second, d), inverse=False)


def difference_ppf(first: Any, second: Any, p: ArrayLike) -> Array:
    """Return the least differences at which `difference_cdf` reaches `p`.

    Parameters
    ----------
    first, second
        As for `difference_cdf`.
    p : array_like
        Probabilities. 0 and 1 give the ends of the range.

    Returns
    -------
    Array, shaped like `p`
        Under a trace, NaN for a probability outside [0, 1]. A concrete one raises `ValueError`.
    """
    *mixtures, p = _checked(first, second, p)
    if certainly(lambda p: (p < 0) | (p > 1), p):
        raise ValueError(f"p must lie in [0, 1]; got {p[(p < 0) | (p > 1)][0]!s}.")
    return _difference(*mixtures, p, inverse=True)


def _checked(first: Any, second: Any, points: Any) -> tuple[Any, ...]:
    """Return both mixtures and the points, in the wider of the mixtures' dtypes."""
    mixtures = mixture_in(first), mixture_in(second)
    for mixture in mixtures:
        check_mixture(mixture)
        if mixture.n_columns != 1:
            raise ValueError(f"A difference needs mixtures of one column; got {mixture.n_columns}.")
        if mixture.family.count_categories(mixture.params):
            raise ValueError("A difference needs columns of numbers, not of categories.")
    dtype = common_dtype(*jax.tree.leaves([mixture.params for mixture in mixtures]))
    return *(cast(mixture, dtype) for mixture in mixtures), as_floats(points, dtype)


@program
def _difference(first: Mixture, second: Mixture, points: Array, *, inverse: bool) -> Array:
    x, y = (
        take(Margin.of_each_column(each.replace(weights=normalise(each.weights))), 0)
        for each in (first, second)
    )
    bounds = jnp.vstack([first.cells.bounds, second.cells.bounds])
    least, most = bounds[0] - bounds[1, ::-1]

    def cdf(margin: Array) -> Array:
        inner = _cdf(x, y, bounds, jnp.clip(margin, least, most)).clip(0, 1)
        return jnp.where(margin < least, 0, jnp.where(margin >= most, 1, inner))

    def answer(point: Array) -> Array:
        value = _invert(cdf, point, least, most) if inverse else cdf(point)
        valid = (point >= 0) & (point <= 1) if inverse else point == point
        return jnp.where(valid, value, jnp.nan)

    batch_size = max(min(points.size, _POINTS_AT_ONCE), 1)
    padded = jnp.pad(points.ravel(), (0, -points.size % batch_size))
    return jax.lax.map(answer, padded, batch_size=batch_size)[: points.size].reshape(points.shape)


def _cdf(x: Margin, y: Margin, bounds: Array, margin: Array) -> Array:
    """Add up the pairs of Betas, and the pairs in which one or both are point masses."""
    pairs = jnp.stack(jnp.broadcast_arrays(x.shapes[:, None], y.shapes[None]), axis=2)
    each = jax.vmap(probability_below, (0, None, None))(pairs.reshape(-1, 2, 2), bounds, margin)
    total = (jnp.outer(x.weights, y.weights).ravel() * each).sum()
    (x_low, x_high), (y_low, y_high) = bounds
    if y.values is not None and y.masses is not None:
        limits = Precise(y_low + (y_high - y_low) * y.values + margin)
        total += (y.masses * x.tail(locate(limits, Precise(bounds[0])), False)).sum()
    if x.values is not None and x.masses is not None:
        limits = Precise(x_low + (x_high - x_low) * x.values - margin)
        above = beta_tail(y.weights, y.shapes, locate(limits, Precise(bounds[1])), True)
        total += y.weights.sum() * (x.masses * above).sum()
    return total


def _invert(cdf: Callable[[Array], Array], p: Array, least: Array, most: Array) -> Array:
    """Find a quantile. The probabilities 0 and 1 give the ends of the range."""
    root = rising_root(lambda margin: cdf(margin) - p, least, most)
    return jnp.where(p == 0, least, jnp.where(p == 1, most, root))
