"""Questions to a mixture: its moments, and each column's tails and quantiles."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from betajax.data.arguments import as_floats, as_index
from betajax.families.core.count_margins import count_quantile, count_tail
from betajax.mixture import Mixture, assemble, cast, check_mixture
from betajax.mixture.masses import (
    Margin,
    covariances_with_masses,
    means_with_masses,
)
from betajax.runtime.arrays import is_count, normalise
from betajax.runtime.compiled import program
from betajax.runtime.tracing import AnyArray, certainly, to_host
from betajax.special.arguments import common_dtype
from betajax.special.precision import Precise, locate, lossless_dtype, split


def mean(
    mixture: Mixture, *, component: int | None = None, total_count: ArrayLike | None = None
) -> Array:
    """Return the mean of each column, in the user's units.

    Parameters
    ----------
    mixture : Mixture
    component : int, optional
        Answer for this component alone.
    total_count : int, optional
        For count families, the number of trials. With it the answer is about the counts (the
        successes, for `BetaBinomial`); without it, about the probabilities behind them.

    Returns
    -------
    Array, shape (d,)
    """
    return _mean(mixture, *_moment_options(mixture, component, total_count))


def covariance(
    mixture: Mixture, *, component: int | None = None, total_count: ArrayLike | None = None
) -> Array:
    """Return the covariance matrix of the columns, in the user's units.

    Parameters
    ----------
    mixture, component, total_count
        As for `mean`.

    Returns
    -------
    Array, shape (d, d)
    """
    options = _moment_options(mixture, component, total_count)
    # Bounds with a large offset may not differ in float32, so they are subtracted first.
    return _covariance(mixture, to_host(mixture.cells).span, *options)


def cdf(
    mixture: Mixture,
    x: ArrayLike,
    *,
    component: int | None = None,
    total_count: ArrayLike | None = None,
) -> Array:
    """Return P(X ≤ x) under each column's marginal distribution.

    Parameters
    ----------
    mixture : Mixture
    x : array_like, shape (N, d), or (N,) for one column
        Points in the user's units. They may lie outside the bounds, and NaN gives NaN. One row,
        (d,), is accepted too. A number, or shape (N, 1), is used for every column.
    component : int, optional
        Answer for this component alone.
    total_count : array_like, optional
        For count families, the number of trials: one number, one per row, or one per row and
        column. With it `x` holds counts (successes, for `BetaBinomial`), and the time is
        proportional to the largest total. Without it `x` holds the probabilities behind the counts,
        in [0, 1].

    Returns
    -------
    Array, shaped like `x`
    """
    return _ask(mixture, x, component, total_count, "cdf")


def sf(
    mixture: Mixture,
    x: ArrayLike,
    *,
    component: int | None = None,
    total_count: ArrayLike | None = None,
) -> Array:
    """Return P(X > x) for each column. It keeps its digits where 1 − `cdf` rounds to 0.

    Parameters
    ----------
    mixture, x, component, total_count
        As for `cdf`.

    Returns
    -------
    Array, shaped like `x`
    """
    return _ask(mixture, x, component, total_count, "sf")


def ppf(
    mixture: Mixture,
    x: ArrayLike,
    *,
    component: int | None = None,
    total_count: ArrayLike | None = None,
) -> Array:
    """Return each column's quantiles: the least values at which `cdf` reaches `x`.

    They are differentiable in `x` and in the mixture. Quantiles of counts have derivative 0.

    Parameters
    ----------
    mixture, component, total_count
        As for `cdf`.
    x : array_like, shaped as for `cdf`
        Probabilities. 0 and 1 give the ends of the range.

    Returns
    -------
    Array, shaped like `x`
        Under a trace, NaN for a probability outside [0, 1]. A concrete one raises `ValueError`.
    """
    return _ask(mixture, x, component, total_count, "ppf")


def _options(mixture: Mixture, component: Any, total_count: Any) -> tuple[Any, AnyArray | None]:
    check_mixture(mixture)
    totals = mixture.family.encoder.as_trials(total_count)
    return as_index("component", component, mixture.n_components), totals


def _moment_options(mixture: Mixture, component: Any, total_count: Any) -> tuple[Any, Any]:
    component, total = _options(mixture, component, total_count)
    if total is not None and total.ndim:
        raise ValueError(f"total_count must be one number here; got shape {total.shape}.")
    return component, total


def as_points(mixture: Mixture, x: Any, dtype: Any = None) -> AnyArray:
    """Return values that broadcast against the mixture's columns, or raise `ValueError`."""
    x, d = as_floats(x, dtype), mixture.n_columns
    if x.shape[-1:] not in [(), (1,), (d,)] and (d, x.ndim) != (1, 1):
        raise ValueError(
            f"x has shape {x.shape}, but the mixture has {d} column(s). Give shape (N, {d}), or "
            "(N, 1) to use the same values in every column."
        )
    return x


def _ask(mixture: Mixture, x: Any, component: Any, total_count: Any, question: str) -> Array:
    """Check the arguments of `cdf`, `sf` or `ppf`, and answer in the dtype that JAX gives `x`."""
    component, totals = _options(mixture, component, total_count)
    x = as_points(mixture, x, lossless_dtype(x))
    if totals is not None and totals.ndim == 1 and x.ndim == 2:
        totals = totals[:, None]
    if question == "ppf" and certainly(lambda p: (p < 0) | (p > 1), x):
        raise ValueError(f"ppf takes probabilities in [0, 1]; got {x[(x < 0) | (x > 1)][0]!s}.")
    dtype = jax.dtypes.canonicalize_dtype(x.dtype)
    rounded, points = cast(mixture, dtype), split(x, dtype)
    # Points that come rounded meet rounded bounds, so that a point on a bound stays on it.
    bounds = split((rounded if points.rest is None else mixture).cells.bounds, dtype)
    return _answer(rounded, points, bounds, component, totals, question=question)


def in_one_dtype(mixture: Mixture) -> Mixture:
    """Widen the parts of a traced mixture that has, say, float64 weights and float32 shapes."""
    dtype = common_dtype(*jax.tree.leaves(mixture))
    return jax.tree.map(lambda leaf: leaf.astype(dtype), mixture)


def _narrow(mixture: Mixture, component: Array | None) -> Mixture:
    """Return the mixture with normalised weights, or only one of its components."""
    mixture = in_one_dtype(mixture)
    weights, parts = mixture.weights, (mixture.params, mixture.masses)
    if component is not None:
        weights = jnp.ones(1, weights.dtype)
        parts = jax.tree.map(lambda leaf: jnp.take(leaf, component, axis=0)[None], parts)
    return assemble(mixture.family, normalise(weights), parts[0], mixture.cells, parts[1])


def _unit_means(mixture: Mixture) -> Array:
    return means_with_masses(mixture, mixture.family.means(mixture.params))


@program
def _mean(mixture: Mixture, component: Array | None, total: Array | None) -> Array:
    mixture = _narrow(mixture, component)
    unit = (mixture.weights[:, None] * _unit_means(mixture)).sum(axis=0)
    if total is not None:
        return total.astype(unit.dtype) * unit
    return mixture.cells.low + mixture.cells.span * unit


@program
def _covariance(
    mixture: Mixture, span: Array, component: Array | None, total: Array | None
) -> Array:
    mixture = _narrow(mixture, component)
    family, weights, params = mixture.family, mixture.weights, mixture.params
    means = _unit_means(mixture)
    within = covariances_with_masses(mixture, family.means(params), family.covariances(params))
    offsets = means - (weights[:, None] * means).sum(axis=0, keepdims=True)
    between = offsets[:, :, None] * offsets[:, None]
    if total is None:
        span = span.astype(means.dtype)
        each = (within + between) * jnp.outer(span, span)[None]
    else:
        # The trials' own noise is n·A times the covariance of probabilities with concentration A.
        n = total.astype(means.dtype)
        concentrations = family.marginal_shapes(params).sum(axis=-1, keepdims=True)
        each = n * (n + concentrations) * within + n**2 * between
    return (weights[:, None, None] * each).sum(axis=0)


def from_logit(logit: Array, bounds: Array) -> Array:
    """Measure from the nearer bound, so that the bounds themselves come out exactly."""
    low, high = bounds
    distance = (high - low) * jax.nn.sigmoid(jnp.where(logit < 0, logit, -logit))
    return jnp.where(logit < 0, low + distance, high - distance)


@program
def _answer(
    mixture: Mixture,
    x: Precise,
    bounds: Precise,
    component: Array | None,
    totals: Array | None,
    *,
    question: str,
) -> Array:
    mixture = _narrow(mixture, component)
    weights, d = mixture.weights, mixture.n_columns

    def about_values(margin: Margin, x: Precise, bounds: Precise) -> Array:
        if question != "ppf":
            return margin.tail(locate(x, bounds), question == "sf")
        logit, pile = margin.quantile(locate(x))
        smooth, (low, high) = from_logit(logit, bounds.head), bounds.head
        if pile is None:
            return smooth
        on_pile = jnp.where(pile == 1, high, low + (high - low) * jnp.nan_to_num(pile))
        return jnp.where(jnp.isnan(pile), smooth, on_pile)

    def about_counts(shapes: Array, x: Precise, totals: Array) -> Array:
        valid = is_count(totals)
        totals = jnp.where(valid, totals, 0)
        if question == "ppf":
            answers = count_quantile(weights, shapes, locate(x), totals)
        else:
            answers = count_tail(weights, shapes, x, totals, question == "sf")
        return jnp.where(valid, answers, jnp.nan)

    shape, dtype = (
        _answer_shape(x.head.shape, () if totals is None else totals.shape, d),
        x.head.dtype,
    )

    def columns(values: Array) -> Array:
        return jnp.broadcast_to(values, shape).reshape(-1, d).T.astype(dtype)

    margins = Margin.of_each_column(mixture)
    if totals is None:
        answers = jax.vmap(about_values)(margins, jax.tree.map(columns, x), bounds)
    else:
        # With one total, all the rows share one table of probabilities.
        totals = columns(totals) if totals.ndim else jnp.full((d, 1), totals, dtype)
        answers = jax.vmap(about_counts)(margins.shapes, jax.tree.map(columns, x), totals)
    return answers.T.reshape(shape)


def _answer_shape(points: tuple[int, ...], totals: tuple[int, ...], d: int) -> tuple[int, ...]:
    try:
        return np.broadcast_shapes(points, totals, (d,) if d > 1 else ())
    except ValueError:
        raise ValueError(
            f"total_count does not match x, of shape {points}. Give one number, one per row, or "
            "one per row and column."
        ) from None


@program
def component_means(mixture: Mixture) -> Array:
    """Return each component's mean in the user's units, (K, d)."""
    return mixture.cells.to_units(_unit_means(mixture))
