"""Equal rows of a rounded table, merged into one with their total weight."""

import numpy as np

from betajax.cells import Cells
from betajax.data.batch import Batch
from betajax.data.weights import are_frequencies

_FEWEST_ROWS = 256
_CELLS_PER_ROW = 8
"""A grid with more cells than this for each row is unlikely to have many repeats."""


def merge_repeats(batch: Batch, cells: Cells) -> Batch:
    """Merge concrete rows if that at least halves them, in time linear in their number."""
    x, weights, n = batch.x, batch.weights, batch.x.shape[0]
    rounded = cells.step > 0
    if n <= _FEWEST_ROWS or not rounded.any() or (cells.varies & ~rounded).any():
        return batch
    sizes = np.floor(1 / cells.step[rounded].astype(float)) + 3  # The last is for NaN.
    if np.log(sizes).sum() > np.log(_CELLS_PER_ROW * n) or batch.log_priors is not None:
        return batch
    if weights is not None and not are_frequencies(weights, "auto"):
        return batch  # Cross-validation could not deal out the parts of such a row.

    places = np.zeros(n, np.intp)
    for j, size in zip(np.flatnonzero(rounded), sizes.astype(int), strict=True):
        # The quarter keeps both whole steps and midpoints away from where the floor changes.
        places = size * places + np.fmin(x[:, j] / cells.step[j] + 0.25, size - 1).astype(np.intp)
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
    if 2 * len(kept) > n:
        return batch
    kept = kept[np.argsort(places[kept], kind="stable")]
    return Batch(x[kept], totals[kept].astype(x.dtype))
