"""Equal rows of a rounded table, merged into one with their total weight."""

import numpy as np

from betajax.cells import Cells
from betajax.data.batch import Batch

_FEWEST_ROWS = 256
_CELLS_PER_ROW = 8
"""A grid with more cells than this for each row is unlikely to have many repeats."""
_LEFT_IF_COSTLY = 0.9
"""Merging pays sooner where rows are integrated, since those near a bound repeat the most."""
_MANY_ROWS = 2**15
"""With fewer, that gain is not worth compiling for another number of rows."""


def merge_repeats(batch: Batch, cells: Cells, costly: bool = False) -> Batch | None:
    """Merge concrete rows in time linear in their number, or return None if too many are left."""
    x, weights, n = batch.x, batch.weights, batch.x.shape[0]
    rounded = cells.step > 0
    if n <= _FEWEST_ROWS or not rounded.any() or (cells.varies & ~rounded).any():
        return None
    sizes = np.floor(1 / cells.step[rounded].astype(float)) + 3  # The last is for NaN.
    if np.log(sizes).sum() > np.log(_CELLS_PER_ROW * n):
        return None

    places = np.zeros(n, np.intp)
    for j, size in zip(np.flatnonzero(rounded), sizes.astype(int), strict=True):
        # The quarter keeps both whole steps and midpoints away from where the floor changes.
        steps = np.fmin(x[:, j] / cells.step[j] + 0.25, size - 1)
        places = size * places + steps.clip(0).astype(np.intp)
    last_rows = np.empty(sizes.astype(int).prod(), np.intp)
    last_rows[places] = rows = np.arange(n)
    leaders = last_rows[places]
    # A value off the grid shares a place with others, but stays a row of its own.
    theirs = x.take(leaders, axis=0)
    strays = np.flatnonzero(theirs != x)
    strays = strays[~(np.isnan(x.take(strays)) & np.isnan(theirs.take(strays)))] // x.shape[1]
    leaders[strays] = rows[strays]
    totals = np.bincount(leaders, weights)
    kept = np.flatnonzero(totals)
    if len(kept) > n * (_LEFT_IF_COSTLY if costly and n > _MANY_ROWS else 0.5):
        return None
    kept = kept[np.argsort(places[kept], kind="stable")]
    return Batch(x[kept], totals[kept].astype(x.dtype))


def merge_equal_rows(batch: Batch) -> Batch | None:
    """Merge concrete rows of any shape by sorting them, or return None if over half are left."""
    x = np.ascontiguousarray(batch.x)
    if len(x) <= _FEWEST_ROWS:
        return None
    as_bytes = x.reshape(len(x), -1).view(np.dtype((np.void, x[0].nbytes)))[:, 0]
    _, firsts, places = np.unique(as_bytes, return_index=True, return_inverse=True)
    totals = np.bincount(places, batch.weights).astype(x.dtype)
    return None if 2 * len(firsts) > len(x) else Batch(x[firsts], totals)
