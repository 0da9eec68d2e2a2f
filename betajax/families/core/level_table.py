"""What turns a rounded value's mean log-density into the logarithm of its cell's mean density.

The difference depends on the component, the column and the level, so each pass tabulates it once.
Its gradient moves the mean logarithms to their expectations within the cell, which EM needs.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from betajax.cells.geometry import half_widths, mean_log_shift
from betajax.families.core.cell_integral import log_mean_ratio
from betajax.families.core.edge_integral import log_edge_integral
from betajax.special.elementwise import forward_differentiated

_RUN = 16
"""Levels are tabulated so many at a time, and a run of padding is skipped."""
_TOUCHING = 0.99
"""A cell reaches a bound if half its width is this share of its centre's distance from there."""


class Coded(NamedTuple):
    """A block's `linear` features, (F, B), and each value's row in the table, (d, B)."""

    linear: Array
    codes: Array
    any_level: Array | None  # Whether the block has a level, if that was in doubt.


def tabulate_levels(shapes: Array, levels: Array, step: Array) -> Array:
    """Return the corrections for `shapes`, (K, d, 2), as (d·L + 1, K). The last row is 0."""
    a, b, x, half = _cells(shapes, levels, step)
    averaged = (a - 1) * mean_log_shift(half / x) + (b - 1) * mean_log_shift(half / (1 - x))
    table = log_cell_ratios(shapes, levels, step) - averaged
    return jnp.pad(table.reshape(levels.size, -1), ((0, 1), (0, 0)))


def log_cell_ratios(shapes: Array, levels: Array, step: Array) -> Array:
    """Return the log of each cell's mean density over that at its level, (d, L, K)."""
    a, b, x, half = _cells(shapes, levels, step)
    # The outer cells of a grid that is offset by half a step reach the bounds.
    lower, upper = half > _TOUCHING * x, half > _TOUCHING * (1 - x)
    width = jnp.where(step > 0, jnp.minimum(step, 0.5), 0.5)[:, None, None]
    ends = log_edge_integral(jnp.stack([a, b]), jnp.stack([b, a]), width[None])
    at_level = (a - 1) * jnp.log(x) + (b - 1) * jnp.log1p(-x)
    outer = jnp.where(lower, ends[0], ends[1]) - jnp.log(width) - at_level
    return jnp.where(
        lower | upper, outer, _inner_ratios(a, b, x, jnp.where(lower | upper, 0, half))
    )


def _cells(shapes: Array, levels: Array, step: Array) -> tuple[Array, Array, Array, Array]:
    """Return a and b, (d, 1, K), and the cells' centres and half widths, (d, L, 1)."""
    a, b = jnp.where(shapes > 0, shapes, 1).T[:, :, None]
    x = jnp.where(levels < 1, levels, 0.5)
    return a, b, x[..., None], jnp.where(levels < 1, half_widths(x, step), 0)[..., None]


@forward_differentiated
def _inner_ratios(a: Array, b: Array, x: Array, half: Array) -> Array:
    """Return `log_mean_ratio`, (d, L, K), for shapes (d, 1, K). It is 0 where `half` is."""
    d, n_levels = x.shape[:2]
    padding = (0, 0), (0, -n_levels % _RUN), (0, 0)
    x, half = (jnp.pad(array, padding, "edge").reshape(-1, _RUN) for array in (x, half))

    def visit(run: tuple[Array, Array, Array]) -> Array:
        column, x, half = run

        def integrate() -> Array:
            cells = jnp.where(half > 0, x, 0.5)[None], jnp.where(half > 0, half, 0.1)[None]
            ratios = log_mean_ratio(*jnp.broadcast_arrays(a[column].T, b[column].T, *cells))
            return jnp.where(half[None] > 0, ratios, 0)

        nothing = functools.partial(jnp.zeros, (a.shape[-1], _RUN), a.dtype)
        return jax.lax.cond((half > 0).any(), integrate, nothing)

    runs = jnp.arange(len(x)) // (len(x) // d), x, half
    return jax.lax.map(visit, runs).mT.reshape(d, -1, a.shape[-1])[:, :n_levels]


def look_up(table: Array, block: Coded) -> Array:
    """Return the sum of each row's corrections, (K, B)."""

    def add_up() -> Array:
        return table.at[block.codes].get(mode="promise_in_bounds").sum(axis=0).T

    if block.any_level is None:
        return add_up()
    nothing = functools.partial(jnp.zeros, (table.shape[1], block.codes.shape[1]), table.dtype)
    return jax.lax.cond(block.any_level, add_up, nothing)


def count_levels(table: Array, block: Coded, responsibilities: Array) -> Array:
    """Return the rows of each component at each level, shaped like the `table`."""
    nothing = jnp.zeros_like(table)

    def count() -> Array:
        return nothing.at[block.codes].add(responsibilities.T[None], mode="promise_in_bounds")

    return (
        count()
        if block.any_level is None
        else jax.lax.cond(block.any_level, count, lambda: nothing)
    )
