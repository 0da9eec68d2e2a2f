"""Exact values, recorded as some data was."""

import jax.numpy as jnp
from jax import Array

from betajax.cells import Cells
from betajax.cells.geometry import at_edges, on_piles, rounding_width
from betajax.data.batch import DataFlags

_ROWS_FOR_THE_GRID = 256


def round_like(draws: Array, x: Array, cells: Cells, flags: DataFlags | None) -> Array:
    """Round `draws`, (B, d), to the grid of the rows `x`. Avoid the edges if the `flags` do."""
    rounded, (lower, upper) = cells.step[None] > 0, (side.T for side in at_edges(draws.T, cells))
    step = jnp.where(rounded, cells.step[None], 1)
    phase = _phase(x[:: -(-len(x) // _ROWS_FOR_THE_GRID)], step, cells)
    steps = jnp.round(draws / step - phase) + phase
    if flags is not None and not flags.edges:
        steps += (steps < 0.01).astype(x.dtype) - (steps > 1 / step - 0.01).astype(x.dtype)
        draws = draws.clip(*(2 * rounding_width(x.dtype) * [1, -1] + [0, 1]).astype(x.dtype))
        values = steps * step
    else:
        values = jnp.where(lower, 0, jnp.where(upper | (steps > 1 / step - 0.01), 1, steps * step))
    values = jnp.where(rounded & ~_is_piled(draws, cells), values.clip(0, 1), draws)
    return jnp.where(cells.varies[None], values, x)


def round_to_whole(draws: Array, n_steps: Array) -> Array:
    """Round compositions, (B, d), to steps of 1/`n_steps` by the largest remainders."""
    floors, remainders = jnp.divmod(draws * n_steps, 1)
    ranks = (-remainders).argsort(axis=1).argsort(axis=1).astype(draws.dtype)
    raised = ranks < n_steps - floors.sum(axis=1, keepdims=True)
    return (floors + raised.astype(draws.dtype)) / n_steps


def _is_piled(x: Array, cells: Cells) -> Array:
    """Tell which values lie on a pile away from the edges, which need not be on the grid."""
    if cells.piles is None:
        return jnp.zeros(x.shape, bool)
    return (on_piles(x.T, cells).any(axis=1) & ~jnp.logical_or(*at_edges(x.T, cells))).T


def _phase(x: Array, step: Array, cells: Cells) -> Array:
    """Return the share of a step by which each column's grid is shifted from 0, (1, d)."""
    elsewhere = jnp.logical_or(*at_edges(x.T, cells)).T | _is_piled(x, cells)
    # The quarter keeps both whole steps and midpoints away from where the remainder wraps.
    phases = jnp.where(elsewhere, jnp.nan, (x / step + 0.25) % 1 - 0.25)
    phase = jnp.nanquantile(phases, 0.5, axis=0, keepdims=True, method="lower")
    simple = jnp.round(2 * phase) / 2
    return jnp.nan_to_num(jnp.where(abs(phase - simple) < 0.01, simple, phase))
