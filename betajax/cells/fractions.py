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
_FEWEST_VALUES = 12
_FINEST_GRID = 100
"""Fractions with a common denominator up to this are an ordinary rounded column."""


def find_fractions(x: np.ndarray, repeats: np.ndarray | None, cells: Cells) -> np.ndarray | None:
    """Return the `Cells.coarsened` of rows, (N, d), or None if no column holds such fractions."""
    suspects = np.flatnonzero((cells.step > 0) & (cells.step < 1 / _FEWEST_VALUES))
    if not len(suspects):
        return None
    rows = x if repeats is None else x[repeats > 0]
    rows, n_steps = rows[:: -(-len(rows) // STEP_ROWS)], np.zeros(x.shape[1], x.dtype)
    for j in suspects:
        values = np.unique(rows[:, j])
        multiples = values[(values > 0) & (values < 1), None] * _DENOMINATORS
        matches = abs(multiples - multiples.round()) < _TOLERANCE * _DENOMINATORS
        if len(matches) >= _FEWEST_VALUES and matches.any(axis=1).all():
            least = _DENOMINATORS[matches.argmax(axis=1)].tolist()
            if math.lcm(*least) > _FINEST_GRID:
                n_steps[j] = round(1.7 * math.sqrt(max(least)))
    return n_steps if n_steps.any() else None


def coarsen(x: AnyArray, cells: Cells) -> AnyArray:
    """Round the columns of fractions in `x`, (N, d) on the unit scale."""
    if cells.coarsened is None or x.ndim > 2:
        return x
    xp, n_steps = namespace(x, cells), cells.coarsened[None]
    # A fraction half-way between two steps goes to the even one, whatever its rounding error.
    steps = xp.round(xp.round(100 * n_steps * x) / 100)
    return xp.where(n_steps > 0, steps / xp.maximum(n_steps, 1), x)
