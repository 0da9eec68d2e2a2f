"""The exact probability of the cells that are too wide for an approximation.

Those are the ones, the values near them, and all the values of a coarse column. Given G₀, the
columns are independent, and a cell is an interval of Gᵢ. Given the row's other values, G₀ is a
Gamma variable. So a row's wide cells need one integral, over nodes in log G₀ that all rows share.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.cells.geometry import COARSE_STEP, classify, coarse_columns, edge_widths
from betajax.cells.levels import NO_LEVEL, find_levels
from betajax.families.core.marked_rows import on_marked_rows, zero_unless
from betajax.families.multivariate_beta.gamma_integral import OPEN, log_gamma_mass
from betajax.runtime.arrays import dot
from betajax.runtime.tracing import AnyArray, may_hold, namespace, to_host

_HALF_STEPS = 32
"""Levels lie a whole number of half steps below 1, so that they may be the midpoints of bins."""
_NEAR_ONE = 16
"""On a fine grid with ones, the levels within so many half steps of 1 are wide."""
_TOLERANCE = 0.05
"""A value within this share of a step from a level has that level's cell."""
_TAIL_NODES, _TAIL_GROWTH = 16, 0.5
"""Below the even nodes, a few more spread out exponentially over the long tail of log G₀."""


class WideCells(NamedTuple):
    """The wide cells of a block. Each column has C: the zero, the one and then its levels."""

    codes: Array  # (d, B): each value's cell, or −1 if it is not wide.
    rates: Array  # (B,): 1 + Σ x/(1 − x) over the other values, which is the rate of G₀ given them.


class CellTable(NamedTuple):
    """The wide cells under K components, at Q nodes in log G₀."""

    logs: Array  # (K, Q): the nodes.
    log_spacings: Array  # (Q,)
    log_densities: Array  # (1 + C, d, K, Q): each cell's, given G₀, after 0 for no cell.


def _even_steps(cells: Cells) -> AnyArray:
    """Return the steps, (d, 1), as fractions 1/n where they nearly are: 0.17 is a sixth."""
    xp, step = namespace(cells), cells.step[:, None]
    even = 1 / xp.maximum(xp.round(1 / xp.where(step > 0, step, 1)), 1)
    return xp.where(abs(even - step) < _TOLERANCE * step, even, step)


def find_wide_levels(x: AnyArray, cells: Cells) -> AnyArray | None:
    """Return the inner values whose cells are wide, (d, L), or None if there are none."""
    if cells.grid is not None:
        return jax.lax.stop_gradient(find_levels(x, None, cells))
    xp, step = namespace(cells), _even_steps(cells)
    counts = np.arange(1, _HALF_STEPS + 1, dtype=step.dtype)[None]
    levels = 1 - counts * step / 2
    near_ones = (counts <= _NEAR_ONE) & (cells.reach[:, 1] > 0).any() & (step > 0)
    wide = (near_ones | (step > COARSE_STEP)) & (levels > 0.49 * step) & cells.varies[:, None]
    if namespace(x, cells) is np:
        # The table costs time, so it leaves out the levels that no row has.
        wide, levels, (x, step) = np.array(wide), np.array(levels), to_host((x, step))
        for j in np.flatnonzero(wide.any(axis=1)):
            halves = 2 * (1 - x[:, j]) / step[j]
            halves = np.rint(halves[abs(halves - np.rint(halves)) < 2 * _TOLERANCE])
            wide[j] &= np.isin(counts[0], halves[halves <= _HALF_STEPS])
            if step[j] > COARSE_STEP:
                others = _off_levels(x[:, j], step[j, 0], levels[j, wide[j]])
                free = np.flatnonzero(~wide[j])[: len(others)]
                levels[j, free], wide[j, free] = others[: len(free)], True
    if not may_hold(wide):
        return None
    size = 4 * math.ceil(wide.sum(axis=1).max() / 4) if xp is np else _HALF_STEPS
    return xp.sort(xp.where(wide, levels, NO_LEVEL), axis=1)[:, :size]


def _off_levels(column: np.ndarray, step: float, levels: np.ndarray) -> np.ndarray:
    """Return a coarse column's inner values if they make a grid of their own, such as 0.2, 0.5."""
    values = np.unique(column[np.minimum(column, 1 - column) > 0.49 * step])
    if len(values) > _HALF_STEPS // 2:
        return values[:0]
    return values[~(abs(values[:, None] - levels) < _TOLERANCE * step).any(axis=1)]


def code_wide_cells(columns: Array, encoding: Encoding) -> Array:
    """Return the wide cell of each value, (d, B), or −1."""
    cells, levels = encoding.cells, encoding.flags.levels
    observed, edges, inside = classify(columns, encoding)
    zero, one = jnp.unstack(edges, axis=1)
    codes = jnp.where(one, np.int32(1), np.int32(-1))
    if levels is not None:
        reach = _TOLERANCE * cells.step[:, None]
        places = jax.vmap(jnp.searchsorted)(levels, columns - reach).clip(max=levels.shape[1] - 1)
        found = jnp.abs(jnp.take_along_axis(levels, places, axis=1) - columns) < reach
        codes = jnp.where(inside & found, 2 + places.astype(jnp.int32), codes)
    # A narrow cell at zero has a cheaper term, which holds only beside all the other columns.
    absent = (codes >= 0) | (cells.varies[:, None] & ~observed)
    wide_zero = (cells.width[:, :1] > COARSE_STEP / 2) | coarse_columns(cells)[:, None]
    integrated = (absent | (zero & wide_zero)).any(axis=0)
    return jnp.where(zero & integrated[None], 0, codes)


def _cell_ends(encoding: Encoding) -> tuple[Array, Array, Array]:
    """Return the logits of the cells' ends, (C, 2, d), their widths, (C, d), and which occur."""
    cells, flags = encoding
    widths = edge_widths(cells).T
    cuts = jnp.log(widths) - jnp.log1p(-widths)
    outer = jnp.full_like(cuts[0], OPEN)
    ends = jnp.stack([jnp.stack([-outer, cuts[0]]), jnp.stack([-cuts[1], outer])])
    occur = (cells.reach > 0).any(axis=0) if flags.edges_in_cells else jnp.full(2, flags.edges)
    if flags.levels is None:
        return ends, widths, occur
    levels = flags.levels.T
    in_use = (levels < 1) & (cells.step[None] > 0)
    step = jnp.where(in_use, _even_steps(cells).T, 0.5)
    sides = np.array([-1, 1], step.dtype)[None, :, None]
    x = jnp.where(in_use, levels, 0.5)[:, None] + sides * step[:, None] / 2
    inner = jnp.minimum(x, 1 - x) > 0.01 * step[:, None]
    logits = jnp.where(inner, jax.scipy.special.logit(jnp.where(inner, x, 0.5)), sides * OPEN)
    return jnp.vstack([ends, logits]), jnp.vstack([widths, step]), jnp.r_[occur, in_use.any(axis=1)]


def tabulate_wide_cells(shapes: Array, encoding: Encoding) -> CellTable:
    """Tabulate the cells, on nodes that are as close as the columns together need."""
    own = jnp.where(shapes[:, :-1] > 0, shapes[:, :-1], 1).T[..., None]
    n_even = math.ceil(29 * max(len(own), 3) ** 0.5) * (2 if encoding.flags.exact else 1)
    counts = np.arange(-_TAIL_NODES, n_even, dtype=shapes.dtype)
    tail = np.exp(-_TAIL_GROWTH * counts)
    cells = _cell_ends(encoding)
    logs = _place_nodes(shapes, cells[0][1, 0], (counts - tail) / (n_even - 1))
    blank = jnp.zeros((len(own), *logs.shape), logs.dtype)

    def tabulate(cell: tuple[Array, Array, Array]) -> Array:
        ends, widths, occurs = cell

        def log_mean_densities() -> Array:
            moved = ends[..., None, None] + logs[None, None]
            masses = log_gamma_mass(*jnp.broadcast_arrays(own, *moved))
            return masses - jnp.log(widths)[:, None, None]

        return zero_unless(occurs, log_mean_densities, blank)

    table = jnp.concatenate([blank[None], jax.lax.map(tabulate, cells)])
    return CellTable(logs, jnp.log1p(_TAIL_GROWTH * tail), table)


def integrate_wide_cells(
    shapes: Array, table: CellTable, absent: Array, wide: WideCells, like: Array
) -> Array:
    """Return the log of the mean density over each row's wide cells, given its other values."""
    logs, log_spacings, log_densities = table

    def integrate(rows: tuple[Array, Array, Array]) -> Array:
        codes, rates, present = rows
        columns = np.arange(len(codes), dtype=np.int32)[:, None]
        terms = log_densities.at[codes + 1, columns].get(mode="promise_in_bounds").sum(axis=0)
        # The distribution of G₀ is normalised over the nodes, so no error can add probability.
        given = dot(present.T, shapes.T)[..., None] * logs[None] + log_spacings[None, None]
        given -= rates[:, None, None] * jnp.exp(logs)[None]
        return (jax.nn.logsumexp(given + terms, axis=2) - jax.nn.logsumexp(given, axis=2)).T

    rows = wide.codes, wide.rates, (~absent).astype(shapes.dtype)
    return on_marked_rows(integrate, (wide.codes >= 0).any(axis=0), rows, like)


def _place_nodes(shapes: Array, highest_logits: Array, places: np.ndarray) -> Array:
    """Return nodes, (K, Q), over the values of log G₀ that are not rare and not all ones."""
    own, shared = shapes[:, :-1], shapes[:, -1]
    depth = 16 / shared
    lowest = jnp.log(shared) - (depth + jnp.sqrt(depth * (depth + 8))) / 2
    highest = jnp.log(shared) + jnp.log1p(depth + jnp.sqrt(2 * depth))
    saturated = jnp.log1p(own) - 3 * jax.lax.rsqrt(own + 1) - highest_logits[None]
    saturated = jnp.where(own > 0, saturated, OPEN).min(axis=1)
    lowest = jnp.minimum(jnp.maximum(lowest, saturated), jnp.log(shared))
    return lowest[:, None] + (highest - lowest)[:, None] * places[None]
