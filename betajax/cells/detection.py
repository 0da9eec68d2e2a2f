"""Finding the rounding steps, edge cells and constant columns of training data."""

import numpy as np

from betajax.cells import Cells
from betajax.cells.geometry import rounding_width, scaling_error
from betajax.data.blocks import stratified_rows
from betajax.runtime.arrays import row_minima, running_maxima, transposed
from betajax.runtime.tracing import AnyArray, may_hold, namespace, only_if

CLIPPING_ZONE = 1.001e-3
"""A repeated extreme this close to an edge is taken for the user's own clipping."""

STEP_ROWS = 4096
"""Rows that are sorted to find a column's step."""

FEW_VALUES = 5.5
"""Fewer values than this, among many missing ones, do not determine a column's shapes."""

_CONSTANT_CONCENTRATION = 1e6


def measure_cells(
    x: AnyArray, repeats: AnyArray | None, cells: Cells, resolution: AnyArray | None
) -> Cells:
    """Fill in the steps, edge cells and constant columns of `x`, (N, d) on the unit scale.

    `repeats`, (N,), says how often each row was seen.
    """
    xp = namespace(x, repeats, cells, resolution)
    columns = transposed(x)
    if repeats is not None:
        columns = xp.where(repeats[None] > 0, columns, xp.nan)
    step = find_steps(columns, repeats) if resolution is None else resolution / cells.span
    lower, upper = (
        _find_edge(distances, repeats, step, floor)
        for distances, floor in zip((columns, 1 - columns), rounding_width(x.dtype), strict=True)
    )
    extreme, width, reach = (xp.stack(pair, axis=-1) for pair in zip(lower, upper, strict=True))

    lowest, highest = row_minima(columns), -row_minima(-columns)
    varies = highest - lowest > 4 * np.finfo(x.dtype).eps * xp.abs(highest)
    constant = xp.zeros_like(extreme)
    if may_hold(~varies) or may_hold(columns != columns):
        seen = xp.where(columns == columns, 1 if repeats is None else repeats[None], 0).sum(axis=1)
        seen = seen.astype(x.dtype)
        scarce = (~varies & (seen <= 1)) | (seen < xp.minimum(FEW_VALUES, seen.max() / 5))
        constant = xp.where((~varies | scarce)[:, None], _constant_shapes(extreme, scarce), 0)
    return Cells(cells.bounds, *(part.astype(x.dtype) for part in (step, width, reach, constant)))


def _constant_shapes(extreme: AnyArray, scarce: AnyArray) -> AnyArray:
    """Return Beta shapes, (d, 2), for columns whose values lie `extreme` from the edges.

    They are narrow for a constant column. A few values among missing ones do not show that.
    """
    xp = namespace(extreme, scarce)
    wide = 2 * extreme + 1 - extreme.sum(axis=1, keepdims=True)
    return xp.maximum(xp.where(scarce[:, None], wide, _CONSTANT_CONCENTRATION * extreme), 1e-6)


def _find_edge(
    distances: AnyArray, repeats: AnyArray | None, step: AnyArray, floor: AnyArray
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Return the least of each column's `distances` to an edge, that cell's width and its reach."""
    xp = namespace(distances, step)

    def nearest_beyond(limit: AnyArray) -> AnyArray:
        beyond = xp.where(distances > limit[:, None], distances, 1)
        return beyond.min(axis=1)

    extreme = xp.clip(row_minima(distances), 0, 1)
    held = extreme <= floor
    if may_hold(~held & (extreme <= CLIPPING_ZONE)):
        at_extreme = distances == extreme[:, None]
        count = xp.where(at_extreme, 1 if repeats is None else repeats[None], 0).sum(axis=1)
        held |= (extreme <= CLIPPING_ZONE) & (count >= 2)
    # Rescaling a column with a large offset leaves its maximum many ulps short of 1, on its own.
    suspect = ~held & (extreme <= np.minimum(1024 * floor, scaling_error(distances.dtype)))
    if may_hold(suspect):
        held |= suspect & (nearest_beyond(extreme) > xp.maximum(1e3 * extreme, 1e-4))
    width = xp.maximum(extreme, step) / 2
    if may_hold(held):
        inner = xp.maximum(xp.maximum(extreme, floor), 0.99 * step / 2)
        width = xp.where(held, xp.maximum(extreme + nearest_beyond(inner), step) / 2, width)
    width = xp.clip(width, floor, 0.5)
    return extreme, width, xp.where(held, width, 0)


def find_steps(columns: AnyArray, repeats: AnyArray | None) -> AnyArray:
    """Return the median gap between neighbouring values of each tied column, and 0 for others."""
    xp = namespace(columns, repeats)
    d, n = columns.shape
    if n > STEP_ROWS:
        # A fixed seed, so that the cells depend on the data alone.
        uniforms = np.random.default_rng(0).random(STEP_ROWS, np.float32)
        if repeats is None:
            rows = ((np.arange(STEP_ROWS) + uniforms) * (n / STEP_ROWS)).astype(int)
            columns = columns[:, np.unique(rows)]
        else:
            rows = stratified_rows(repeats, uniforms)
            # With fewer rows in use than picks, a row picked twice is still one row.
            first = xp.diff(rows, prepend=-1) > 0
            few = repeats.sum() <= STEP_ROWS
            columns, repeats = columns[:, rows], xp.where(few, xp.where(first, repeats[rows], 0), 1)
    if repeats is None:
        values = xp.sort(columns, axis=1)
        counts = (values == values).astype(columns.dtype)
    else:
        order = xp.argsort(columns, axis=1)
        values = xp.take_along_axis(columns, order, axis=1)
        counts = xp.where(values == values, repeats[order], 0)

    gaps = xp.diff(values, axis=1)
    is_gap = gaps > 4 * np.finfo(columns.dtype).eps * xp.abs(values[:, 1:])
    distinct = 1 + is_gap.sum(axis=1)
    # Beside columns with more values, a column with two needs a step too, or every component
    # collapses onto one of them. Values of 0 and 1 are censored instead.
    two_valued = (distinct == 2) & (distinct >= 3).any() & (is_gap & (gaps < 0.99)).any(axis=1)
    tied = ((distinct >= 3) | two_valued) & (
        counts.sum(axis=1) >= 2 * distinct.astype(counts.dtype)
    )
    none = xp.zeros(d, columns.dtype)
    if columns.shape[1] < 3:
        return none
    return only_if(tied.any(), lambda: xp.where(tied, _median_gaps(gaps, is_gap, counts), 0), none)


def _median_gaps(gaps: AnyArray, is_gap: AnyArray, counts: AnyArray) -> AnyArray:
    """Return the weighted median of each row of `gaps`, which lie between sorted values."""
    xp = namespace(gaps, counts)
    # Each gap weighs as much as the rarer of the two runs of equal values that it parts.
    before = xp.cumsum(counts, axis=1)
    before, after = before[:, :-1], before[:, -1:] - before[:, :-1]
    left = _run_counts(before, is_gap)
    right = _run_counts(after[:, ::-1], is_gap[:, ::-1])[:, ::-1]
    order = xp.argsort(xp.where(is_gap, gaps, xp.inf), axis=1)
    rarer = xp.where(is_gap, xp.minimum(left, right), 0)
    mass = xp.cumsum(xp.take_along_axis(rarer, order, axis=1), axis=1)
    median = xp.take_along_axis(order, xp.argmax(2 * mass >= mass[:, -1:], axis=1)[:, None], axis=1)
    return xp.take_along_axis(gaps, median, axis=1)[:, 0]


def _run_counts(cumulative: AnyArray, is_gap: AnyArray) -> AnyArray:
    """Return the count gathered since the previous gap, at each place along the last axis."""
    xp = namespace(cumulative)
    at_gaps = xp.where(is_gap, cumulative, 0)
    latest = running_maxima(at_gaps)
    return cumulative - xp.pad(latest[:, :-1], ((0, 0), (1, 0)))
