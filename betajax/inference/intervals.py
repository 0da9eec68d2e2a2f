"""Confidence intervals by the delta method, on scales that keep them in range."""

import contextlib
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import ArrayLike

from betajax.data.arguments import as_index, refuse_traced
from betajax.data.precision import keeps_precision
from betajax.em.inputs import ModelInputs, ModelOptions
from betajax.inference.standard_errors import (
    MAX_PARAMETERS,
    Effects,
    count_coordinates,
    effects_on,
    no_error,
    read_model,
)
from betajax.inference.wide_errors import errors_by_component
from betajax.mixture import Mixture
from betajax.mixture.forms import public_form
from betajax.mixture.marginals import component_means
from betajax.mixture.thresholds import thresholds
from betajax.runtime.arrays import normalise
from betajax.runtime.compiled import program
from betajax.runtime.tracing import AnyArray, PyTree, namespace, to_host

type Pair = tuple[PyTree, PyTree] | None


class ConfidenceIntervals(NamedTuple):
    """What `confidence_intervals` returns. Each interval is a pair ``(low, high)``, or None.

    Attributes
    ----------
    weights : (K,)
    means : (K, d)
        In the user's units, point masses included.
    params : shaped like the mixture's
    thresholds : (K − 1,)
        None unless the mixture has one column, or `columns` names one.
    concentrations : (K, d)
        a + b of each column's Beta marginal, and NaN where a column has none.
    masses : (K, d, M)
        None without point masses.
    covariance : (P, P)
        The covariance matrix of the weights, the `params` and any masses, flattened in that order.
    """

    weights: Pair = None
    means: Pair = None
    params: Pair = None
    thresholds: Pair = None
    concentrations: Pair = None
    masses: Pair = None
    covariance: AnyArray = None


@keeps_precision
def confidence_intervals(
    mixture: Mixture,
    x: ArrayLike,
    level: float = 0.95,
    *,
    columns: Sequence[int] | None = None,
    sample_weight: ArrayLike | None = None,
    weight_kind: str = "auto",
    fixed: Any = None,
    labels: ArrayLike | None = None,
    row_prior: ArrayLike | None = None,
    weight_concentration_prior: float | None = None,
    shape_prior: tuple[float, float] | None = None,
    clean: bool = False,
) -> ConfidenceIntervals:
    """Return confidence intervals for a fitted mixture, from the observed information.

    They are symmetric in the logit of a bounded quantity, and in the logarithm of a positive one.
    Where `standard_errors` gives 0 or NaN, both ends are the estimate or NaN. A mixture of more
    than 2,000 parameters gets only those of its weights and means.

    Parameters
    ----------
    mixture : Mixture
    x : array_like, shape (N, d) or (N,)
        The data that it was fitted to.
    level : float, default 0.95
        Static under `jit`.
    columns : sequence of int, optional
        The columns whose means and concentrations are wanted. By default all are.
    sample_weight, weight_kind, fixed, labels, row_prior : optional
        As they were given to `fit`.
    weight_concentration_prior, shape_prior, clean : optional
        As they were given to `fit`.

    Returns
    -------
    ConfidenceIntervals
    """
    return intervals_and_errors(mixture, x, level, columns, ModelOptions.among(locals()))[0]


def intervals_and_errors(
    mixture: Mixture, x: Any, level: float, columns: Any, options: ModelOptions
) -> tuple[ConfidenceIntervals, dict[str, PyTree]]:
    """Return the intervals, and by name the standard errors behind them."""
    refuse_traced("Under jit, level must be a static argument.", level)
    if np.ndim(level) or not 0 < level < 1:
        raise ValueError(f"level must be one number between 0 and 1; got {level!r}.")
    inputs, k = read_model(mixture, x, options), mixture.n_components
    chosen, unknown = np.arange(mixture.n_columns), no_error(inputs.unit.dtype)
    if columns is not None:
        chosen = np.array([as_index("columns", j, len(chosen)) for j in np.ravel(columns)], int)
    if count_coordinates(mixture) > MAX_PARAMETERS:
        (estimates, errors), covariance = to_host(_wide(inputs, chosen, unknown)), None
    else:
        estimates, effects = to_host(_linearise(inputs, chosen))
        estimates = _in_use(estimates, k, axis=0)
        effects = effects._replace(changes=_in_use(effects.changes, k, axis=1))
        errors = effects.errors(unknown)
        parameters = [effects.changes.get(name) for name in ("weights", "params", "masses")]
        covariance = effects._replace(changes=parameters).covariance(unknown)
    ranges, z = _ranges(mixture, chosen), statistics.NormalDist().inv_cdf((1 + float(level)) / 2)

    def ends(name: str) -> Pair:
        low, high = (
            jax.tree.map(
                lambda value, error, limits, z=each: _move(value, z * error, *limits),
                *(estimates[name], errors[name], ranges[name]),
            )
            for each in (-z, z)
        )
        return low, high

    found = ConfidenceIntervals(**{name: ends(name) for name in estimates}, covariance=covariance)
    return jax.device_put(found), errors


def _estimates(mixture: Mixture, columns: Array) -> dict[str, PyTree]:
    """Return by name what has an interval, as far as the family defines it."""
    found = {"weights": normalise(mixture.weights), "params": mixture.params}
    if mixture.masses is not None:
        found["masses"] = mixture.masses
    with contextlib.suppress(NotImplementedError):
        found["means"] = component_means(mixture)[:, columns]
        found["concentrations"] = mixture.family.concentrations(mixture.params)[:, columns]
        if len(columns) == 1:
            found["thresholds"] = thresholds(mixture, column=columns[0])  # type: ignore[arg-type]
    return found


@program
def _linearise(inputs: ModelInputs, columns: Array) -> tuple[dict[str, PyTree], Effects]:
    effects = effects_on(lambda moved: _estimates(moved, columns), inputs)
    return _estimates(public_form(inputs.mixture), columns), effects


@program
def _wide(inputs: ModelInputs, columns: Array, unknown: Array) -> list[dict[str, Array]]:
    def table(mixture: Mixture) -> Array:
        found = _estimates(mixture, columns)
        return jnp.column_stack([found["weights"], found["means"]])

    both = table(public_form(inputs.mixture)), errors_by_component(table, inputs, unknown)
    return [{"weights": each[:, 0], "means": each[:, 1:]} for each in both]


def _in_use(found: dict[str, PyTree], k: int, axis: int) -> dict[str, PyTree]:
    """Drop the spare components along an `axis`. There is one threshold fewer than components."""

    def first(tree: PyTree, size: int) -> PyTree:
        return jax.tree.map(lambda leaf: leaf.take(np.arange(size), axis=axis), tree)

    return {name: first(tree, k - (name == "thresholds")) for name, tree in found.items()}


def _ranges(mixture: Mixture, columns: np.ndarray) -> dict[str, PyTree]:
    """Return by name the pairs of limits. A limit that is None is infinite."""
    cells = to_host(mixture.cells)
    low, high = cells.bounds[columns].T[:, None]
    if cells.categories is not None:
        marks, xp = cells.categories[columns], namespace(cells)
        last_codes = (marks * np.arange(marks.shape[1], dtype=marks.dtype)[None]).max(axis=1)
        high = xp.maximum(high, last_codes[None])
    return {
        "weights": (0, 1),
        "masses": (0, 1),
        "params": mixture.family.param_ranges(mixture.params),
        "means": (low, high),
        "concentrations": (0, None),
        "thresholds": (low[0], high[0]),
    }


@np.errstate(over="ignore", invalid="ignore", divide="ignore")
def _move(value: AnyArray, change: AnyArray, low: AnyArray, high: AnyArray) -> AnyArray:
    """Make a `change` that is right to first order, along the logit or the logarithm."""
    xp = namespace(value, change, low, high)
    if low is None:
        return value + change
    low = xp.asarray(low).astype(value.dtype)
    if high is None:
        moved = low + (value - low) * xp.exp(change / (value - low))
    else:
        high = xp.asarray(high).astype(value.dtype)
        below, above = value - low, high - value
        logit = xp.log(below / above) + change * (1 / below + 1 / above)
        # A value on a limit has no logit.
        inside = (below > 0) & (above > 0)
        moved = xp.where(inside, low + (high - low) / (1 + xp.exp(-logit)), value + change)
        moved = xp.clip(moved, low, high)
    return xp.where(change == 0, value, moved)
