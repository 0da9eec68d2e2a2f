"""The density beyond estimated bounds.

The edge cell then stands for all the values from its inner end outwards. Part of its probability
stays evenly within the cell, and the rest falls away beyond the bound, so the total is still 1.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells
from betajax.cells.detection import STEP_ROWS
from betajax.cells.geometry import at_edges, edge_widths
from betajax.runtime.arrays import transposed

_POWER = 3
"""The probability beyond a distance falls as this power of it, which keeps the variance finite."""


def with_tails(x: np.ndarray, repeats: np.ndarray | None, cells: Cells, free: np.ndarray) -> Cells:
    """Return the cells of rows, (N, d), whose `free` columns have estimated bounds."""
    cells, columns = cells._replace(reach=np.where(free[:, None], cells.width, cells.reach)), x.T
    rows = np.ones(len(x), x.dtype) if repeats is None else repeats
    # As by Good and Turing's rule, about half a row of another sample would fall outside.
    tails = 0.5 / (1 + np.stack([side @ rows for side in at_edges(columns, cells)], axis=1))

    picks = np.flatnonzero(rows)
    picks = picks[:: -(-len(picks) // STEP_ROWS)]
    columns = transposed(x[picks])
    seen = (columns == columns) * rows[picks]
    lower, upper = edge_widths(cells).T[..., None] / 2
    # Both distances must be those of one point, or the prior would have no mode.
    distances = np.fmin(np.fmax([columns, 1 - columns], [lower, upper]), [1 - upper, 1 - lower])
    # Half a row that is spread over the whole range serves a column whose values were all missed.
    mean_logs = ((seen * np.log(distances)).sum(axis=2) - 0.5) / (seen.sum(axis=1) + 0.5)
    used = (free & cells.varies)[:, None]
    tails, mean_logs = (np.where(used, part, 0).astype(x.dtype) for part in (tails, mean_logs.T))
    return cells._replace(tails=tails, mean_logs=mean_logs)


def log_tail_factors(columns: Array, cells: Cells) -> Array:
    """Return what each row, (d, B), adds to the mean log-density of the edge cells it lies in."""
    shares, widths = cells.tails.T[..., None], edge_widths(cells).T[..., None]
    in_use = jnp.stack(at_edges(columns, cells)) & (shares > 0)
    beyond = jnp.where(in_use, jnp.stack([-columns, columns - 1]), 0)
    outside = beyond > 8 * np.finfo(columns.dtype).eps
    falls = jnp.log1p(jnp.where(outside, beyond, 0) / (_POWER * widths))
    terms = jnp.log(jnp.where(outside, shares, 1 - shares)) - (_POWER + 1) * falls
    return jnp.where(in_use, terms, 0).sum(axis=(0, 1))
