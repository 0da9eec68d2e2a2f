"""Checks on the arguments that go with the data. A traced value can be checked only for shape."""

import numbers
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.runtime.arrays import aligned_empty, is_count
from betajax.runtime.tracing import AnyArray, PyTree, is_spread, is_traced, namespace

MAX_COMPONENTS = 1_000
MAX_PARAMETERS = 10_000_000
"""The limit on components × values in a row."""


def as_floats(values: Any, dtype: Any = None, *, keep_spread: bool = False) -> AnyArray:
    """Return a NumPy array, or a tracer, in the dtype that JAX gives `values`, at least float32."""
    if isinstance(values, np.ma.MaskedArray):
        values = values.astype(np.result_type(values, np.float32)).filled(np.nan)
    stays = is_traced(values) or (keep_spread and is_spread(values))
    array = jnp.asarray(values) if stays else np.asarray(values)
    if array.dtype == object and hasattr(values, "astype"):
        array = np.asarray(values.astype(float))  # A frame knows its own missing values.
    if array.dtype.kind == "c":
        raise ValueError("Complex data not supported.")
    dtype = np.dtype(dtype or float_dtype(array.dtype))
    if stays or array.dtype.kind not in "iu":
        return array.astype(dtype, copy=False)
    floats = aligned_empty(array.shape, dtype)  # Counts are then copied once, and not again by JAX.
    floats[...] = array
    return floats


def float_dtype(dtype: np.dtype) -> np.dtype:
    """Return the dtype in which values of this dtype are computed."""
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize <= 4
    return jax.dtypes.canonicalize_dtype(np.float32 if narrow else np.float64)


def as_leaf(values: Any) -> AnyArray:
    """Return floats for a pytree: a JAX array as it is, and anything else as a NumPy copy."""
    keep = isinstance(values, Array) or is_traced(values)
    array = jnp.asarray(values) if keep else np.array(values)
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)


def as_number(value: Any, dtype: Any, is_valid: Callable[[Any], Any], demand: str) -> AnyArray:
    """Return one number as an array, or raise `ValueError` with the `demand` that it fails."""
    number = as_floats(value, dtype)
    if number.shape or not (is_traced(number) or is_valid(number)):
        raise ValueError(f"{demand}; got {value!r}.")
    return number


def refuse_traced(message: str, *values: PyTree) -> None:
    """Raise `TypeError` if any of `values` is traced."""
    if is_traced(values):
        raise TypeError(message)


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


def as_total_count(total_count: Any) -> AnyArray | None:
    """Return numbers of trials as an array, or raise `ValueError`."""
    if total_count is None:
        return None
    totals = as_floats(total_count)
    if not is_traced(totals) and not is_count(totals).all():
        raise ValueError(f"total_count must hold whole numbers ≥ 0; got {total_count!r}.")
    return totals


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
