"""The levels of rounded columns: the distinct values, whose cells a family can tabulate."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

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
_SIZES = (_COARSE, 128, 256, MAX_LEVELS)
_TRACED_SIZE = 256


def find_levels(x: AnyArray, weights: AnyArray | None, cells: Cells) -> AnyArray | None:
    """Return the inner values of each rounded column in order, (d, L), or None if none has any."""
    if namespace(x, weights, cells) is not np:
        return _find_on_device(*jax.lax.stop_gradient((x, weights, cells)))
    rounded = np.flatnonzero(is_rounded(cells))
    columns = transposed(x if len(rounded) == x.shape[1] else x[:, rounded])
    columns = columns if weights is None or weights.all() else columns[:, weights > 0]
    weights = None if weights is None else weights[weights > 0]
    found = []
    for j, column in zip(rounded, columns, strict=True):
        values = np.unique(column)
        inner = _is_inner(values[None], Cells(*(part[j : j + 1] for part in cells)))[0]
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
    n, d = x.shape
    weights = jnp.ones(n, x.dtype) if weights is None else weights
    none = jnp.full((d, min(n, _TRACED_SIZE)), NO_LEVEL, x.dtype)

    def commonest(column: Array) -> Array:
        values = column.sort()
        counts = jax.ops.segment_sum(weights, jnp.searchsorted(values, column), n)
        counts = jnp.pad(jnp.where(values < 1, counts, 0), (0, 1))
        counts, places = jax.lax.top_k(counts, none.shape[1] + 1)
        return jnp.where(counts[:-1] > counts[-1], values[places[:-1]], NO_LEVEL).sort()

    def find() -> Array:
        usable = is_rounded(cells)[:, None] & _is_inner(x.T, cells)
        return jax.vmap(commonest)(jnp.where(usable, x.T, NO_LEVEL))

    return only_if(is_rounded(cells).any(), find, none)


def is_rounded(cells: Cells) -> AnyArray:
    """Tell which columns in use have a step, and room for two cells of that width."""
    return (cells.step > 0) & (cells.step < 0.501) & cells.varies


def _is_inner(columns: AnyArray, cells: Cells) -> AnyArray:
    lower, upper = at_edges(columns, cells)
    return (columns == columns) & ~lower & ~upper


def level_codes(columns: Array, levels: Array) -> Array:
    """Return the place of each value, (d, B), among all the d·L levels, or d·L if it is none."""
    slack = 2 * np.finfo(columns.dtype).eps * columns  # XLA may compute a value twice, differently.
    places = jax.vmap(jnp.searchsorted)(levels, columns - slack).clip(max=levels.shape[1] - 1)
    found = jnp.abs(jnp.take_along_axis(levels, places, axis=1) - columns) <= slack
    starts = levels.shape[1] * jnp.arange(len(levels), dtype=places.dtype)[:, None]
    return jnp.where(found, starts + places, levels.size)
