"""Fractions k/n with small, varying n, which have no common step.

Simple fractions are far commoner than their neighbours, so on a fine scale each would draw a
component. They are rounded to a scale that is about as coarse as their binomial noise.
"""

import math

import numpy as np

from betajax.cells import Cells
from betajax.cells.detection import STEP_ROWS
from betajax.runtime.tracing import AnyArray, namespace

_DENOMINATORS = np.arange(2, 41)
_TOLERANCE = 5.1e-4
"""Fractions may have been written with three decimals."""
_FEWEST_VALUES = 9
_LEAST_RANGE = 0.25
"""So few trials always spread the fractions, whereas near a bound any value is close to one."""
_MATCHED, _ON_ONE_GRID = 0.97, 0.85
"""The share of rows that must be such fractions, and the most that may share a denominator."""


def find_fractions(x: np.ndarray, repeats: np.ndarray | None, cells: Cells) -> np.ndarray | None:
    """Return the `Cells.coarsened` of rows, (N, d), or None if no column holds such fractions."""
    suspects = np.flatnonzero((cells.step > 0) & (cells.step < 1 / _FEWEST_VALUES))
    if not len(suspects):
        return None
    rows = np.arange(len(x)) if repeats is None else np.flatnonzero(repeats)
    rows, n_steps = rows[:: -(-len(rows) // STEP_ROWS)], np.zeros(x.shape[1], x.dtype)
    for j in suspects:
        inner = rows[(x[rows, j] > 0) & (x[rows, j] < 1)]
        values, places = np.unique(x[inner, j], return_inverse=True)
        if len(values) < _FEWEST_VALUES or np.ptp(values) < _LEAST_RANGE:
            continue
        counts = np.bincount(places, None if repeats is None else repeats[inner])
        denominators = np.r_[_DENOMINATORS, round(1 / cells.step[j])]
        multiples, shares = values[:, None] * denominators, counts / counts.sum()
        matches = abs(multiples - multiples.round()) < _TOLERANCE * denominators
        covered = shares @ np.logical_or.accumulate(matches[:, :-1], axis=1) >= _MATCHED
        # A few common values could all be near a fraction by chance.
        varied = np.sort(shares)[1 - _FEWEST_VALUES :].sum() < _MATCHED
        if covered[-1] and varied and (shares @ matches).max() < _ON_ONE_GRID:
            # An even number of steps keeps a half in the middle of a cell.
            n_steps[j] = 2 * round(0.85 * math.sqrt(_DENOMINATORS[covered.argmax()]))
    return n_steps if n_steps.any() else None


def coarsened(cells: Cells, n_steps: AnyArray | None) -> Cells:
    """Return the cells with each column of fractions rounded to its `n_steps`, (d,)."""
    if n_steps is None:
        return cells
    xp = namespace(cells, n_steps)
    step = xp.where(n_steps > 0, 1 / xp.maximum(n_steps, 1), cells.step)
    width, reach = (
        xp.where(n_steps[:, None] > 0, step[:, None] / 2, old) for old in (cells.width, cells.reach)
    )
    return cells._replace(step=step, width=width, reach=reach, coarsened=n_steps)


def coarsen(x: AnyArray, cells: Cells) -> AnyArray:
    """Round the columns of fractions in `x`, (N, d) on the unit scale."""
    if cells.coarsened is None or x.ndim > 2:
        return x
    xp, n_steps = namespace(x, cells), cells.coarsened[None]
    # A fraction half-way between two steps goes to the even one, whatever its rounding error.
    steps = xp.round(xp.round(100 * n_steps * x) / 100)
    return xp.where(n_steps > 0, steps / xp.maximum(n_steps, 1), x)
