"""The cell that a recorded value stands for: rounding steps, edges and ranges."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from betajax.tracing import AnyArray, may_hold, namespace, only_if

CLIPPING_ZONE = 1.001e-3
"""A repeated extreme this close to an edge is taken for the user's own clipping."""
STEP_ROWS = 4096
"""Rows that are sorted to find a column's step."""
GOLDEN = (math.sqrt(5) - 1) / 2
HANDFUL = 5.5
"""Fewer values than this, among many missing ones, do not determine a column's shapes."""
_CONSTANT_CONCENTRATION = 1e6
_GREAT_SURPRISE = 1e3
"""Beyond this many nats, surprise grows only logarithmically, so that other columns still show."""


class Cells(NamedTuple):
    """What a mixture remembers about how each of its d columns was recorded.

    All but `bounds` are on the unit scale. Pairs hold the lower side, then the upper one.

    Attributes
    ----------
    bounds : (d, 2)
        The range of each column, in the user's units.
    step : (d,)
        The rounding step, or 0 for a column without ties.
    width : (d, 2)
        The widths of the edge cells.
    reach : (d, 2)
        Values this close to an edge count as that edge: `width` where the cell held training
        values, and 0 elsewhere.
    constant : (d, 2)
        Beta shapes that describe a column which is left out, because it never varied or is nearly
        all missing; 0 for the others.
    """

    bounds: AnyArray
    step: AnyArray
    width: AnyArray
    reach: AnyArray
    constant: AnyArray

    @property
    def varies(self) -> AnyArray:
        """Whether each column takes part in the likelihood."""
        return self.constant[..., 0] == 0

    @property
    def low(self) -> AnyArray:
        """The lower bound of each column."""
        return self.bounds[..., 0]

    @property
    def span(self) -> AnyArray:
        """The length of each column's range."""
        return self.bounds[..., 1] - self.bounds[..., 0]

    def to_units(self, unit: AnyArray) -> AnyArray:
        """Map rows, (N, d), from the unit scale to the user's."""
        return self.low[None] + self.span[None] * unit


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Traits:
    """What the data may hold. Whatever is off is left out of the compiled program."""

    edges: bool = False
    gaps: bool = False
    ties: bool = False
    few_levels: bool = False
    """All values are small multiples of their step, so a family may look them up in a table."""
    exact: bool = False
    """The result goes to the user, so a family must not trade digits for speed."""
    constants: bool = False
    """A column that was constant in training may hold another value."""

    @property
    def untied(self) -> "Traits":
        """The traits for reading each inner value as a point, not as a cell."""
        return Traits(self.edges, self.gaps, constants=self.constants)

    def for_new_rows(self, cells: Cells) -> "Traits":
        """Return the traits for rows other than those from which `cells` were found."""
        return dataclasses.replace(self, constants=may_hold(~cells.varies))


class Encoding(NamedTuple):
    """All that a family needs to turn rows into features and to read them back."""

    cells: Cells
    traits: Traits


def plain_cells(shape: tuple[int, ...], dtype: DTypeLike, bounds: AnyArray = None) -> Cells:
    """Return the cells of exact values, for columns of shape (..., d)."""
    xp = namespace(bounds)
    limits = xp.asarray((0, 1) if bounds is None else bounds, dtype)
    if limits.shape[-1:] != (2,) or limits.shape[-2:-1] not in [(), (1,), shape[-1:]]:
        raise ValueError(
            f"bounds must be one (low, high) pair, or one pair for each of the {shape[-1]} "
            f"columns; got shape {limits.shape}."
        )
    if xp is np and not (np.isfinite(limits).all() and (limits[..., 0] < limits[..., 1]).all()):
        raise ValueError(f"bounds must be finite with low < high; got {bounds!r}.")
    zeros = xp.zeros((*shape, 2), dtype)
    return Cells(xp.broadcast_to(limits, zeros.shape) + zeros, zeros[..., 0], zeros, zeros, zeros)


def rounding_width(dtype: DTypeLike) -> np.ndarray:
    """Return the narrowest cells at 0 and at 1 that the dtype can tell from the edge."""
    info = np.finfo(dtype)
    return np.array([2 * info.tiny, 4 * info.eps], dtype)


def scaling_error(dtype: DTypeLike) -> float:
    """Return how far rescaling a column with a large offset can move its extremes."""
    return min(4096 * float(np.finfo(dtype).eps), 1e-5)


def edge_widths(cells: Cells) -> Array:
    """Return the edge cells' widths, (d, 2), never narrower than rounding error."""
    return jnp.maximum(cells.width, rounding_width(cells.width.dtype)[None])


def at_edges(columns: AnyArray, cells: Cells) -> tuple[AnyArray, AnyArray]:
    """Tell which values of `columns`, (d, N), lie in the lower and in the upper edge cell."""
    reach = namespace(columns, cells).maximum(cells.reach, rounding_width(columns.dtype)[None])
    lower = columns <= reach[:, :1]
    return lower, (1 - columns <= reach[:, 1:]) & ~lower


def surprise(columns: Array, cells: Cells) -> Array:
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
    falls = _GREAT_SURPRISE * jnp.log1p(2 * total * distances / _GREAT_SURPRISE)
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


def spaced_rows(weights: AnyArray, n: int, phase: AnyArray = 0.5) -> AnyArray:
    """Pick `n` rows by inverting the cumulative weight, one from each of `n` equal strata."""
    xp = namespace(weights, phase)
    cumulative, strata = xp.cumsum(weights), np.arange(n)
    # Varying the place within a stratum keeps periodic data from aliasing.
    jitter = (xp.asarray(phase, np.float32) + (strata * GOLDEN % 1).astype(np.float32)) % 1
    places = ((strata.astype(np.float32) + jitter) / n).astype(cumulative.dtype)
    targets = xp.minimum(places, 1 - 1e-6) * cumulative[-1]
    return xp.searchsorted(cumulative, targets, side="right")


def measure_cells(
    x: AnyArray, repeats: AnyArray | None, cells: Cells, resolution: AnyArray | None
) -> Cells:
    """Fill in the steps, edge cells and constant columns of `x`, (N, d) on the unit scale.

    `repeats`, (N,), says how often each row was seen.
    """
    xp = namespace(x, repeats, cells, resolution)
    columns = np.ascontiguousarray(x.T) if xp is np else x.T
    if repeats is not None:
        columns = xp.where(repeats[None] > 0, columns, xp.nan)
    step = _find_steps(columns, repeats) if resolution is None else resolution / cells.span
    lower, upper = (
        _find_edge(distances, repeats, step, floor)
        for distances, floor in zip((columns, 1 - columns), rounding_width(x.dtype), strict=True)
    )
    extreme, width, reach = (xp.stack(pair, axis=-1) for pair in zip(lower, upper, strict=True))

    lowest, highest = _masked_min(columns), -_masked_min(-columns)
    varies = highest - lowest > 4 * np.finfo(x.dtype).eps * xp.abs(highest)
    scarce = xp.zeros_like(varies)
    if may_hold(~varies) or may_hold(columns != columns):
        seen = xp.where(columns == columns, 1 if repeats is None else repeats[None], 0).sum(axis=1)
        seen = seen.astype(x.dtype)
        scarce = (~varies & (seen <= 1)) | (seen < xp.minimum(HANDFUL, seen.max() / 5))
    constant = xp.where((~varies | scarce)[:, None], _describe(extreme, scarce), 0)
    return Cells(cells.bounds, *(part.astype(x.dtype) for part in (step, width, reach, constant)))


def _describe(extreme: AnyArray, scarce: AnyArray) -> AnyArray:
    """Return Beta shapes, (d, 2), for columns whose values lie `extreme` from the edges.

    They are narrow for a constant column. A few values among missing ones do not show that.
    """
    xp = namespace(extreme, scarce)
    wide = 2 * extreme + 1 - extreme.sum(axis=1, keepdims=True)
    return xp.maximum(xp.where(scarce[:, None], wide, _CONSTANT_CONCENTRATION * extreme), 1e-6)


def _masked_min(values: AnyArray) -> AnyArray:
    """Return the least value of each row, ignoring NaN, or inf where there is none."""
    if namespace(values) is np:
        return np.fmin.reduce(values, axis=1, initial=np.inf)
    return jnp.where(jnp.isnan(values), jnp.inf, values).min(axis=1)


def _find_edge(
    distances: AnyArray, repeats: AnyArray | None, step: AnyArray, floor: AnyArray
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """Return the least of each column's `distances` to an edge, that cell's width and its reach."""
    xp = namespace(distances, step)

    def nearest_beyond(limit: AnyArray) -> AnyArray:
        beyond = xp.where(distances > limit[:, None], distances, 1)
        return beyond.min(axis=1)

    extreme = xp.clip(_masked_min(distances), 0, 1)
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


def _find_steps(columns: AnyArray, repeats: AnyArray | None) -> AnyArray:
    """Return the median gap between neighbouring values of each tied column, and 0 for others."""
    xp = namespace(columns, repeats)
    d, n = columns.shape
    if n > STEP_ROWS:
        if repeats is None:
            strata = np.arange(STEP_ROWS)
            rows = ((strata + strata * GOLDEN % 1) * (n / STEP_ROWS)).astype(int)
            columns = columns[:, np.unique(rows)]
        else:
            rows = spaced_rows(repeats, STEP_ROWS)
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
    # Among richer columns, a two-valued one needs cells too, or every component collapses on it.
    # If the two values are 0 and 1, the edges see to that.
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
    latest = np.maximum.accumulate(at_gaps, axis=1) if xp is np else jax.lax.cummax(at_gaps, axis=1)
    return cumulative - xp.pad(latest[:, :-1], ((0, 0), (1, 0)))
