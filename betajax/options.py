"""Checks on the arguments that go with the data: sizes, priors, cells and labels."""

import numbers
import reprlib
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from betajax.cells import Cells, plain_cells
from betajax.families.base import Prior
from betajax.simplex import is_count
from betajax.tracing import AnyArray, is_traced, namespace
from betajax.validation import as_floats

MAX_COMPONENTS = 1_000
MAX_PARAMETERS = 10_000_000
"""The limit on components × values in a row."""


def new_cells(x: AnyArray, bounds: Any) -> Cells:
    """Return plain cells for the columns of `x`."""
    return plain_cells(x.shape[1:2], x.dtype, bounds)


def as_cells(cells: Any, x: AnyArray) -> Cells:
    """Return the caller's cells in the dtype of `x`, or raise `ValueError`."""
    if not isinstance(cells, Cells) or cells.step.shape != x.shape[1:2]:
        raise ValueError(f"cells must come from find_cells, on data with {x.shape[1]} column(s).")
    return Cells(*(as_floats(part, x.dtype) for part in cells))


def as_log_priors(row_prior: Any, labels: Any, x: AnyArray, n_components: int) -> AnyArray | None:
    """Return the logarithms of each row's factors on the weights, (N, K), or raise `ValueError`."""
    if labels is not None:
        if row_prior is not None:
            raise ValueError("Give labels or row_prior, not both.")
        known = as_floats(labels)
        if known.shape != x.shape[:1] or not (
            is_traced(known) or np.isin(known, range(-1, n_components)).all()
        ):
            raise ValueError(
                f"labels must give each of the {x.shape[0]} rows a component from 0 to "
                f"{n_components - 1}, or -1 where it is unknown."
            )
        known = known[:, None]
        row_prior = (known == np.arange(n_components, dtype=known.dtype)[None]) | (known < 0)
    if row_prior is None:
        return None
    # The logarithms are taken first, since float32 may not hold the factors.
    factors = as_floats(row_prior, x.dtype if is_traced(row_prior) else np.float64)
    if factors.shape != (x.shape[0], n_components):
        raise ValueError(
            f"row_prior must have shape {(x.shape[0], n_components)}; got {factors.shape}."
        )
    if not is_traced(factors) and not (
        ((factors >= 0) & (factors < np.inf)).all() and factors.any(axis=1).all()
    ):
        raise ValueError("row_prior must be finite and ≥ 0, with a positive entry in every row.")
    xp = namespace(factors)
    logs = xp.where(factors == 0, -np.inf, xp.log(xp.where(factors == 0, 1, factors)))
    return logs.astype(x.dtype)


def as_fixed(fixed: Any, n_components: int) -> AnyArray | None:
    """Return a mask of components, or raise `ValueError`."""
    if fixed is None:
        return None
    mask = namespace(fixed).asarray(fixed)
    if mask.shape != (n_components,) or mask.dtype != bool:
        raise ValueError(f"fixed must be one True or False for each component; got {fixed!r}.")
    return mask


def as_resolution(resolution: Any, x: AnyArray) -> AnyArray | None:
    """Return one rounding step a column, or raise `ValueError`."""
    if resolution is None:
        return None
    steps = as_floats(resolution, x.dtype)
    if steps.shape not in [(), x.shape[1:2]] or not (is_traced(steps) or (steps >= 0).all()):
        raise ValueError(f"resolution must be a step ≥ 0, or one a column; got {resolution!r}.")
    return steps + np.zeros(x.shape[1], x.dtype)


def as_prior(weight_concentration: Any, shape_prior: Any, dtype: Any) -> Prior:
    """Return the priors' parameters, or raise `ValueError`."""
    concentration = as_floats(1 if weight_concentration is None else weight_concentration, dtype)
    gamma = as_floats((0, 0) if shape_prior is None else shape_prior, dtype)
    if concentration.shape or not (is_traced(concentration) or 1 <= concentration < np.inf):
        raise ValueError(
            "weight_concentration_prior must be one number ≥ 1, since the posterior has no mode "
            f"below that; got {weight_concentration!r}."
        )
    proper = shape_prior is None or is_traced(gamma) or ((gamma > 0) & (gamma < np.inf)).all()
    if gamma.shape != (2,) or not proper:
        raise ValueError(f"shape_prior must be a positive pair (shape, rate); got {shape_prior!r}.")
    return Prior(concentration - 1, gamma[0], gamma[1])


def as_decay(decay: Any, dtype: Any) -> AnyArray:
    """Return the exponent of online EM's step size, or raise `ValueError`."""
    exponent = as_floats(decay, dtype)
    if exponent.shape or not (is_traced(exponent) or 0.5 < exponent <= 1):
        raise ValueError(
            f"decay must be one number in (0.5, 1], or online EM does not converge; got {decay!r}."
        )
    return exponent


def as_total_count(total_count: Any) -> AnyArray | None:
    """Return numbers of trials as an array, or raise `ValueError`."""
    if total_count is None:
        return None
    totals = as_floats(total_count)
    if not is_traced(totals) and not is_count(totals).all():
        raise ValueError(f"total_count must hold whole numbers ≥ 0; got {total_count!r}.")
    return totals


def with_failures(successes: np.ndarray, trials: Any) -> np.ndarray:
    """Pair successes, (N, d), with the failures among their `trials`, or raise `ValueError`."""
    if successes.ndim != 2:
        raise ValueError(f"With trials=, x holds successes, (N, d); got shape {successes.shape}.")
    totals = as_floats(trials, np.float64)
    if totals.shape not in [(), successes.shape[:1], (len(successes), 1), successes.shape]:
        raise ValueError(
            f"trials has shape {totals.shape}, but x has shape {successes.shape}. Give one "
            "number, one per row, or one per row and column."
        )
    failures = (totals[:, None] if totals.ndim == 1 else totals) - successes
    if (failures < 0).any():
        row, column = np.argwhere(failures < 0)[0]
        raise ValueError(f"Row {row}, column {column} has more successes than trials.")
    return np.stack([successes, failures], axis=-1, dtype=successes.dtype)


def check_key(key: Any) -> None:
    """Raise `TypeError` unless this looks like one of JAX's random keys."""
    if not isinstance(key, jax.Array | np.ndarray) or jnp.issubdtype(key.dtype, jnp.floating):
        raise TypeError(
            f"The first argument must be a PRNG key, such as jax.random.key(0); got {type(key)}."
        )


def check_count(name: str, value: Any, least: int) -> int:
    """Return `value` if it is a plain integer of at least `least`, or raise `ValueError`."""
    if isinstance(value, jax.Array | np.ndarray) and not is_traced(value) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < least:
        hint = " Under jit it must be a static argument." if is_traced(value) else ""
        raise ValueError(f"{name} must be an integer ≥ {least}; got {value!r}.{hint}")
    return int(value)


def as_index(name: str, index: Any, size: int) -> Any:
    """Return `index`, or raise `ValueError` if it is concrete and not in range(size)."""
    if index is None or is_traced(index):
        return index
    if check_count(name, index, 0) >= size:
        raise ValueError(f"{name} must be below {size}; got {index}.")
    return int(index)


def as_column(column: int | str, names: Sequence[str]) -> int:
    """Return the position of a column that is given by position or by name."""
    if not isinstance(column, str):
        return as_index("column", column, len(names))
    if column not in names:
        raise ValueError(f"There is no column {column!r}; the columns are {reprlib.repr(names)}.")
    return names.index(column)


def check_size(n_components: int, x: AnyArray) -> None:
    """Refuse a model that is too large, before any memory goes into it."""
    width = int(np.prod(x.shape[1:]))
    if n_components > MAX_COMPONENTS:
        raise ValueError(f"n_components is {n_components:,}; the limit is {MAX_COMPONENTS:,}.")
    if n_components * width > MAX_PARAMETERS:
        raise ValueError(
            f"{n_components:,} components × {width:,} columns is above the limit of "
            f"{MAX_PARAMETERS:,}. Use fewer of either; if rows are not samples, transpose x."
        )
