"""Small operations on arrays and pytrees."""

import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.runtime.tracing import AnyArray, namespace


def aligned_empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Return an array that starts at a multiple of 64 bytes, which JAX uses without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    first = -memory.ctypes.data % 64
    return memory[first : first + size].view(dtype).reshape(shape)


def is_count(values: AnyArray) -> AnyArray:
    """Tell which values are finite whole numbers ≥ 0."""
    return (values == abs(values.round())) & (values < math.inf)


def totals(values: AnyArray) -> AnyArray:
    """Sum over the last axis. NumPy's `sum` is slow along a short one."""
    return namespace(values).einsum("...i->...", values)


def dot(left: AnyArray, right: AnyArray) -> Array:
    """Return the matrix product in full precision, where a GPU would keep ten bits of float32."""
    return jnp.matmul(left, right, precision="highest")


def normalise(counts: Array) -> Array:
    """Return the p that maximises Σ nᵢ·log pᵢ under Σ pᵢ = 1, over the last axis.

    With a Lagrange multiplier λ the optimum has nᵢ/pᵢ = λ for every i, so pᵢ = nᵢ/n.
    """
    return counts / jnp.sum(counts, axis=-1, keepdims=True)


def where_leading(condition: AnyArray, if_true: AnyArray, if_false: AnyArray) -> AnyArray:
    """Select by a `condition` on the leading axes, which are those of the rows or components."""
    rank = max(jnp.ndim(if_true), jnp.ndim(if_false))
    mask = condition.reshape(*condition.shape, *[1] * (rank - condition.ndim))
    return namespace(condition, if_true, if_false).where(mask, if_true, if_false)


def choose[T](condition: Array, if_true: T, if_false: T) -> T:
    """Select between two pytrees of the same structure."""
    # A `where` for each leaf would be a kernel to compile for each.
    return jax.lax.cond(condition, lambda: if_true, lambda: if_false)


def take[T](tree: T, index: Any) -> T:
    """Index the first axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def transposed(x: AnyArray) -> AnyArray:
    """Return `x`.T, which NumPy reduces far more quickly if its rows are contiguous."""
    return np.ascontiguousarray(x.T) if namespace(x) is np else x.T


def row_minima(values: AnyArray) -> AnyArray:
    """Return the least value of each row, ignoring NaN, or inf where there is none."""
    if namespace(values) is np:
        return np.fmin.reduce(values, axis=1, initial=np.inf)
    return jnp.where(jnp.isnan(values), jnp.inf, values).min(axis=1)


def running_maxima(values: AnyArray) -> AnyArray:
    """Return the greatest value so far along each row."""
    if namespace(values) is np:
        return np.maximum.accumulate(values, axis=1)
    return jax.lax.cummax(values, axis=1)


def standardise(points: Array, weights: Array, seen: Array | None = None) -> Array:
    """Give each coordinate of `points`, (D, B), mean 0 and variance 1. Unseen entries get 0."""
    seen = jnp.ones_like(points) if seen is None else seen
    n = jnp.maximum(dot(seen, weights), jnp.finfo(points.dtype).tiny)[:, None]
    centred = seen * (points - dot(seen * points, weights[:, None]) / n)
    return centred * jax.lax.rsqrt(dot(centred**2, weights[:, None]) / n + 1e-14)


def first_that_holds(conditions: Mapping[Any, AnyArray], otherwise: AnyArray) -> Array:
    """Return the first integer key whose condition is true: a chain of `if` and `elif`."""
    result = jnp.asarray(otherwise, jnp.int32)
    for key, holds in reversed(list(conditions.items())):
        result = jnp.where(holds, int(key), result)
    return result
