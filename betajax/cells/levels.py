"""The levels of rounded columns: the distinct values, whose cells a family can tabulate."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.custom_derivatives import SymbolicZero

from betajax.cells import Cells
from betajax.cells.geometry import at_edges
from betajax.runtime.arrays import transposed
from betajax.runtime.compiled import program
from betajax.runtime.tracing import AnyArray, certainly, namespace, only_if, to_host

NO_LEVEL = 2.0
"""Fills up a column's levels, and sorts after them."""

_COARSE = 32
"""A column with at most this many levels is coarse."""
MAX_LEVELS = 1024
"""A column with more keeps only its commonest values, among which narrow components lie."""
_RESOLVED_STEPS = 3
"""In a component whose standard deviation is so many steps, the density is straight in a cell."""
_SIZES = (_COARSE, 128, 256, MAX_LEVELS)
_TRACED_SIZE = 256
_NOISE = 8
"""Values within so many rounding errors of each other, as means often are, make one level."""


def find_levels(x: AnyArray, weights: AnyArray | None, cells: Cells) -> AnyArray | None:
    """Return the inner values of each rounded column in order, (d, L), or None if none has any."""
    if namespace(x, weights, cells) is not np:
        return _find_on_device(x, weights, cells)
    rounded = np.flatnonzero(is_rounded(cells))
    columns = transposed(x if len(rounded) == x.shape[1] else x[:, rounded])
    columns = columns if weights is None or weights.all() else columns[:, weights > 0]
    weights = None if weights is None else weights[weights > 0]
    found = []
    for j, column in zip(rounded, columns, strict=True):
        values = np.unique(column)
        apart = ~(np.diff(values, append=np.inf) <= _NOISE * np.finfo(x.dtype).eps * values)
        inner = _is_inner(values[None], cells.columns([j]))[0] & apart
        if inner.sum() > MAX_LEVELS:
            counts = inner * np.bincount(np.searchsorted(values, column), weights)
            inner = counts > np.sort(counts)[-MAX_LEVELS - 1]
        found.append(values[inner])
    if not (most := max(map(len, found), default=0)):
        return None
    levels = np.full((x.shape[1], next(n for n in _SIZES if n >= most)), NO_LEVEL, x.dtype)
    for j, values in zip(rounded, found, strict=True):
        levels[j, : len(values)] = values
    return levels


def find_all_levels(x: AnyArray, cells: Cells) -> np.ndarray | None:
    """Return `find_levels` if they are known to leave no inner value out, or else None."""
    if namespace(x, cells) is not np:
        return None
    few = all(len(np.unique(column)) <= MAX_LEVELS for column in x.T[is_rounded(cells)])
    return find_levels(x, None, cells) if few else None


def has_narrow_component(shapes: AnyArray, cells: Cells) -> AnyArray:
    """Tell in which rounded columns one of the Beta `shapes`, (K, d, 2), is a few steps wide."""
    least = beta_variances(shapes).min(axis=0)
    return is_rounded(cells) & (least < (_RESOLVED_STEPS * cells.step) ** 2)


def beta_variances(shapes: AnyArray) -> AnyArray:
    """Return the variances of Beta distributions with these `shapes`, (…, 2)."""
    total = shapes.sum(axis=-1)
    return (shapes / total[..., None]).prod(axis=-1) / (total + 1)


def coarse_levels(levels: AnyArray | None, cells: Cells) -> AnyArray | None:
    """Return the `levels` of the coarse columns alone, or None if there is none for certain."""
    if levels is None:
        return None
    if namespace(levels) is np:
        levels = to_host(levels)
        counts = (levels < NO_LEVEL).sum(axis=1)
        coarse = (counts > 0) & (counts <= _COARSE)
    else:
        coarse = cells.step > 1 / _COARSE
    if not certainly(np.any, coarse):
        return None
    return namespace(levels).where(coarse[:, None], levels[:, :_COARSE], NO_LEVEL)


@program
def _find_on_device(x: Array, weights: Array | None, cells: Cells) -> Array:
    weights = jnp.ones(len(x), x.dtype) if weights is None else weights
    return _moving_with(_commonest(*jax.lax.stop_gradient((x, weights, cells))), x, weights)


@jax.custom_jvp
def _moving_with(levels: Array, x: Array, weights: Array) -> Array:
    """Return the `levels`, each with the mean derivative of its values."""
    return levels


@functools.partial(_moving_with.defjvp, symbolic_zeros=True)
def _follow_values(primals: tuple[Array, ...], tangents: tuple[Any, ...]) -> tuple[Array, Any]:
    (levels, x, weights), moves = primals, tangents[1]
    if isinstance(moves, SymbolicZero):
        return levels, SymbolicZero(jax.typeof(levels))
    codes = level_codes(x.T, levels).T
    totals, counts = (
        jnp.zeros(levels.size, x.dtype).at[codes].add(weights[:, None] * each, mode="drop")
        for each in (moves, jnp.ones_like(x))
    )
    return levels, (totals / jnp.where(counts > 0, counts, 1)).reshape(levels.shape)


def _commonest(x: Array, weights: Array, cells: Cells) -> Array:
    n, d = x.shape
    none = jnp.full((d, min(n, _TRACED_SIZE)), NO_LEVEL, x.dtype)

    def in_column(column: Array) -> Array:
        values = column.sort()
        counts = jax.ops.segment_sum(weights, jnp.searchsorted(values, column), n)
        counts = jnp.pad(jnp.where(values < 1, counts, 0), (0, 1))
        counts, places = jax.lax.top_k(counts, none.shape[1] + 1)
        return jnp.where(counts[:-1] > counts[-1], values[places[:-1]], NO_LEVEL).sort()

    def find() -> Array:
        usable = is_rounded(cells)[:, None] & _is_inner(x.T, cells)
        return jax.vmap(in_column)(jnp.where(usable, x.T, NO_LEVEL))

    return only_if(is_rounded(cells).any(), find, none)


def is_rounded(cells: Cells) -> AnyArray:
    """Tell which columns in use have a step, and room for two cells of that width."""
    return (cells.step > 0) & (cells.step < 0.501) & cells.varies


def _is_inner(columns: AnyArray, cells: Cells) -> AnyArray:
    lower, upper = at_edges(columns, cells)
    return (columns == columns) & ~lower & ~upper


def level_codes(columns: Array, levels: Array) -> Array:
    """Return the place of each value, (d, B), among all the d·L levels, or d·L if it is none."""
    slack = 8 * _NOISE * np.finfo(columns.dtype).eps * columns
    low, high = columns - slack, columns + slack
    places = jax.vmap(jnp.searchsorted)(levels, low).clip(max=levels.shape[1] - 1)
    nearest = jnp.take_along_axis(levels, places, axis=1)
    found = (low <= nearest) & (nearest <= high)
    starts = levels.shape[1] * jnp.arange(len(levels), dtype=places.dtype)[:, None]
    return jnp.where(found, starts + places, levels.size)
