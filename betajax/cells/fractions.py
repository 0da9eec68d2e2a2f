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
_SPARSE_GRIDS = np.arange(2, 71)
"""Written as whole percentages, these grids leave holes where fractions do."""
_TWO_DECIMALS, _THREE_DECIMALS = 5.1e-3, 5.1e-4
"""The errors of fractions that were written with so few decimals."""
_FEWEST_VALUES = 4
_MANY_VALUES = 9
"""Fewer values could all be near a fraction by chance, unless `_FEWEST_TRIALS` account for them."""
_FEWEST_TRIALS = 6
_LEAST_RANGE = 0.25
"""So few trials always spread the fractions, whereas near a bound any value is close to one."""
_MATCHED, _ON_ONE_GRID = 0.97, 0.85
"""The share of rows that must be such fractions, and the most that may share a denominator."""
_LEAST_SHORTFALL = 12
"""The rows that must be absent between the fractions, where two decimals match most values."""


def find_fractions(x: np.ndarray, repeats: np.ndarray | None, cells: Cells) -> np.ndarray | None:
    """Return the `Cells.coarsened` of rows, (N, d), or None if no column holds such fractions."""
    suspects = np.flatnonzero((cells.step > 0) & (cells.step < 1 / (_FEWEST_VALUES + 1)))
    if not len(suspects):
        return None
    rows = np.arange(len(x)) if repeats is None else np.flatnonzero(repeats)
    rows, n_steps = rows[:: -(-len(rows) // STEP_ROWS)], np.zeros(x.shape[1], x.dtype)
    for j in suspects:
        inner = rows[(x[rows, j] > 0) & (x[rows, j] < 1)]
        values, places = np.unique(x[inner, j], return_inverse=True)
        # Two or three trials give only a third, a half and two thirds.
        simplest = _are_fractions(values, _DENOMINATORS[:2], _TWO_DECIMALS).any(axis=1).sum() == 3
        if (len(values) >= _FEWEST_VALUES or simplest) and np.ptp(values) >= _LEAST_RANGE:
            counts = np.bincount(places, None if repeats is None else repeats[inner])
            most = _most_trials(values, counts, cells.step[j], len(inner) < len(rows))
            # An even number of steps keeps a half in the middle of a cell.
            n_steps[j] = 2 * round(0.85 * math.sqrt(most))
    return n_steps if n_steps.any() else None


def _most_trials(values: np.ndarray, counts: np.ndarray, step: float, has_edges: bool) -> int:
    """Return the largest n behind a column's inner `values`, or 0 if they are not fractions."""
    shares = counts / counts.sum()
    percentages = abs(100 * values - (100 * values).round()).max() < 1e-3
    tolerance = _TWO_DECIMALS if percentages else _THREE_DECIMALS
    matches = _are_fractions(values, _DENOMINATORS, tolerance)
    covered = shares @ np.logical_or.accumulate(matches, axis=1) >= _MATCHED
    if not covered[-1]:
        return 0
    most = _DENOMINATORS[covered.argmax()]
    if most <= _FEWEST_TRIALS:
        # Such fractions all lie on some finer grid, but leave out many of its points.
        used = matches[:, : most - 1]
        return most * (has_edges and used.any(axis=1).all() and (shares @ used).max() < _MATCHED)
    if np.sort(shares)[1 - _MANY_VALUES :].sum() >= _MATCHED:
        return 0
    grids = _DENOMINATORS if percentages else np.r_[_DENOMINATORS, round(1 / step)]
    if (shares @ _are_fractions(values, grids, _THREE_DECIMALS)).max() >= _ON_ONE_GRID:
        return 0
    if not percentages:
        return most
    if (shares @ _are_fractions(values, _SPARSE_GRIDS, tolerance)).max() >= _MATCHED:
        return 0
    fitting = (n for n in _DENOMINATORS[most - 2 :] if _has_holes(values, counts, n))
    return next(fitting, 0)


def _are_fractions(values: np.ndarray, denominators: np.ndarray, tolerance: float) -> np.ndarray:
    multiples = values[:, None] * denominators
    return abs(multiples - multiples.round()) < tolerance * denominators


def _has_holes(values: np.ndarray, counts: np.ndarray, most: int) -> bool:
    """Tell whether the percentages that no fraction gives are far rarer than their neighbours."""
    rows = np.bincount((100 * values).round().astype(int), counts, 101)
    grid = np.arange(101)
    possible = _are_fractions(grid / 100, _DENOMINATORS[: most - 1], _TWO_DECIMALS).any(axis=1)
    holes, kept = grid[~possible], rows[possible]
    after = np.searchsorted(grid[possible], holes)
    # The rarer neighbour, since the other may be a heap.
    expected = np.minimum(kept[after - 1], kept[after]).sum()
    return expected > _LEAST_SHORTFALL + 8 * rows[holes].sum()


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
