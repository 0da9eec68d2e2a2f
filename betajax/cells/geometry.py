"""Where values lie in their cells, and how wide those cells are."""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from betajax.cells import Cells, Encoding
from betajax.runtime.tracing import AnyArray, may_hold, namespace

COARSE_STEP = 1 / 16
"""On a grid with a larger step, the families with dependent columns integrate over every cell."""

_LINEAR_PENALTY = 1e3
"""Beyond this many nats, the penalty grows logarithmically, so that other columns still show."""


def rounding_width(dtype: DTypeLike) -> np.ndarray:
    """Return the narrowest cells at 0 and at 1 that the dtype can tell from the edge."""
    info = np.finfo(dtype)
    return np.array([2 * info.tiny, 4 * info.eps], dtype)


def scaling_error(dtype: DTypeLike) -> float:
    """Return how far rescaling a column with a large offset can move its extremes."""
    return min(4096 * float(np.finfo(dtype).eps), 1e-5)


def edge_widths(cells: Cells) -> AnyArray:
    """Return the edge cells' widths, (d, 2), never narrower than rounding error."""
    return namespace(cells).maximum(cells.width, rounding_width(cells.width.dtype)[None])


def at_edges(columns: AnyArray, cells: Cells) -> tuple[AnyArray, AnyArray]:
    """Tell which values of `columns`, (d, N), lie in the lower and in the upper edge cell."""
    reach = namespace(columns, cells).maximum(cells.reach, rounding_width(columns.dtype)[None])
    lower = columns <= reach[:, :1]
    return lower, (1 - columns <= reach[:, 1:]) & ~lower


def pile_cells(cells: Cells) -> tuple[AnyArray, AnyArray]:
    """Return both ends of each pile's cell, (d, M). An unused place gets a harmless cell."""
    xp, dtype = namespace(cells), cells.piles.dtype
    values, widths = xp.unstack(xp.where(cells.has_pile[..., None], cells.piles, 0.5), axis=-1)
    lower, upper = xp.split(edge_widths(cells), 2, axis=1)
    half = xp.maximum(widths / 2, 2 * np.finfo(dtype).eps * values)
    low, high = xp.maximum(values - half, 0), xp.minimum(values + half, 1)
    return xp.where(values == 1, 1 - upper, low), xp.where(values == 0, lower, high)


def on_piles(columns: AnyArray, cells: Cells) -> AnyArray:
    """Tell on which pile each value of `columns`, (d, B), lies, (d, M, B)."""
    xp = namespace(columns, cells)
    values, widths = cells.piles[..., :1], cells.piles[..., 1:]
    lower, upper = (side[:, None] for side in at_edges(columns, cells))
    # The tolerance lets data in one precision meet a mixture that was fitted in the other.
    near = (abs(columns[:, None] - values) <= xp.minimum(widths / 4, 1e-6)) & ~lower & ~upper
    matches = xp.where(values == 0, lower, xp.where(values == 1, upper, near))
    return matches & cells.has_pile[..., None]


def anomaly_penalty(columns: Array, cells: Cells) -> Array:
    """Return the nats that each row loses by leaving the values of the constant columns, (B,).

    It is the fall of the narrow Beta in `cells.constant` from its peak, in the normal approximation
    that stays finite at the edges. A column that was nearly all missing costs nothing.
    """
    total = cells.constant.sum(axis=1, keepdims=True)
    means = cells.constant / jnp.where(total > 0, total, 1)
    low, high = means[:, :1], means[:, 1:]
    moved = (total > 3) & (jnp.abs(columns - low) > 1e-6)
    x = jnp.clip(jnp.where(moved, columns, 0.5), 1e-12, 1 - 1e-7)
    distances = (jnp.sqrt(x) - jnp.sqrt(low)) ** 2 + (jnp.sqrt(1 - x) - jnp.sqrt(high)) ** 2
    falls = _LINEAR_PENALTY * jnp.log1p(2 * total * distances / _LINEAR_PENALTY)
    return jnp.where(moved, falls, 0).sum(axis=0)


def half_widths(columns: Array, step: Array) -> Array:
    """Return half the width of each inner value's cell, (d, N), which never crosses an edge."""
    room, half = jnp.maximum(jnp.minimum(columns, 1 - columns), 0), step[:, None] / 2
    # A value nearer the edge than half a step is off the grid: it was recorded more finely.
    return jnp.where(room < 0.99 * half, room / 8, jnp.minimum(half, room))


def mean_log_shift(ratio: Array) -> Array:
    """Return the mean of log(1 + v) for v uniform within ±`ratio`, where |ratio| ≤ 1."""
    terms = [1 / (2 * k * (2 * k + 1)) for k in range(1, 10)]
    # The last term stands for the rest of the series, which makes the sum exact at 1.
    total = jnp.full_like(ratio, 1 - math.log(2) - sum(terms))
    for term in reversed(terms):
        total = total * ratio**2 + term
    return -total * ratio**2


def averaging_gap(changes: Array) -> Array:
    """Return the log of each cell's mean density less its mean log-density, (K, B).

    The log-density has these `changes`, (K, d, B), over one standard deviation of each value in
    its cell. The result is right to second order. It stays below 2 for the whole row, or a
    component would gain by becoming narrower than a cell in some direction.
    """
    variance = (changes**2).sum(axis=1)
    return 2 * variance / (4 + variance)


def coarse_columns(cells: Cells) -> AnyArray:
    """Tell which columns, (d,), have cells that the families with dependent columns integrate."""
    return (cells.step > (COARSE_STEP if cells.grid is None else 0)) & cells.varies


def has_coarse_column(cells: Cells) -> bool:
    """Tell whether there may be any `coarse_columns`."""
    return may_hold(coarse_columns(cells))


def classify(columns: Array, encoding: Encoding) -> tuple[Array, Array, Array]:
    """Tell which values are observed, (d, B), at an edge, (d, 2, B), and inside, (d, B)."""
    cells, flags = encoding
    observed = jnp.broadcast_to(cells.varies[:, None], columns.shape)
    if flags.missing:
        observed &= ~jnp.isnan(columns)
    lower, upper = (side & observed & flags.edges for side in at_edges(columns, cells))
    return observed, jnp.stack([lower, upper], axis=1), observed & ~lower & ~upper
