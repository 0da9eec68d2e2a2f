"""The features of the margins, with the place of each value in the tables of normal scores."""

import dataclasses
import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.scipy.special import logit

from betajax.cells import Cells, Encoding
from betajax.cells.geometry import (
    at_edges,
    classify,
    coarse_columns,
    edge_widths,
    half_widths,
    has_coarse_column,
)
from betajax.cells.repeats import merge_repeats
from betajax.data.batch import Batch, DataFlags
from betajax.data.blocks import SINGLE_BLOCK
from betajax.families.beta import AveragedBetaEncoder
from betajax.families.copula import closed_form, score_tables
from betajax.families.copula.gaussian import ABSENT
from betajax.families.core.interval_encoder import IntervalEncoder
from betajax.runtime.tracing import AnyArray, PyTree, certainly

_LEAST_INTERVAL = 2e-3
"""In a box, a value with a smaller step is a point, since float32 would lose its interval."""
_LEAST_NEEDED_INTERVAL = 9e-5
"""The same beside a narrow component, which needs the interval more than its last digits."""


class Boxes(NamedTuple):
    """Each row as a box of cells. The masks are those of `log_box`."""

    marked: Array  # (B,): the rows that count with their box's probability.
    ends: PyTree  # The `Places` of the lower and upper ends, or with no table their logits.
    sides: Array
    points: Array
    sweeps: Array
    halved: Array | None


class CopulaFeatures(NamedTuple):
    """The features of the margins, and the values, (d, B), whose scores the copula needs."""

    margins: Array
    values: Array
    places: score_tables.Places | None
    """None for so few rows that their scores are computed without a table."""
    sides: Array | None  # For the lower bound. See `censored_log_copula`.
    spreads: Array | None  # (2, d, B): the `relative_spreads`, unless the lower bound will do.
    boxes: Boxes | None


def relative_spreads(x: Array, inside: Array, cells: Cells) -> Array:
    """Return each value's standard deviation in its cell, over x and over 1 − x, (2, d, B)."""
    spreads = jnp.where(inside, half_widths(x, cells.step), 0) / 3**0.5
    return jnp.stack([spreads / x, spreads / (1 - x)])


class CopulaEncoder(AveragedBetaEncoder):
    """Reads rows as `Beta` does, and prepares their scores."""

    def find_flags(self, x: AnyArray, cells: Cells) -> DataFlags:
        """Look for edge values, missing values, steps and levels."""
        flags = super().find_flags(x, cells)
        few_levels = certainly(score_tables.has_few_levels, x, cells)
        coarse = has_coarse_column(cells)
        wide = flags.edges or flags.missing or coarse
        return dataclasses.replace(flags, few_levels=few_levels, wide=wide, coarse=coarse)

    def with_missing(self, flags: DataFlags) -> DataFlags:
        """Integrate over the missing values."""
        return dataclasses.replace(flags, missing=True, wide=True)

    def search_flags(self, encoding: Encoding) -> DataFlags | None:
        """Search with a lower bound, unless values are missing, where it is loose.

        Between estimated bounds few values are censored, and approximate scores will do.
        """
        cells, flags = encoding
        if flags.rough or flags.closed_form:
            return None
        if cells.tails is not None:
            return dataclasses.replace(flags.untied, ties=flags.ties, wide=False, closed_form=True)
        if flags.is_linear or flags.missing:
            return None
        return dataclasses.replace(flags, wide=False, coarse=False, rough=True)

    def merge_repeats(self, batch: Batch, cells: Cells) -> Batch | None:
        """Merge even a few repeats, since every row is costly."""
        return merge_repeats(batch, cells, costly=True)

    def row_order(self, x: np.ndarray, encoding: Encoding) -> np.ndarray | None:
        """Put the rows with edge values last, so that few blocks have any."""
        if not encoding.flags.edges or len(x) <= SINGLE_BLOCK:
            return None
        censored = np.logical_or(*at_edges(x.T, encoding.cells)) & encoding.cells.varies[:, None]
        return np.argsort(functools.reduce(np.logical_or, censored), kind="stable")

    def features(self, x: Array, encoding: Encoding) -> tuple[PyTree, Array]:
        """Return the features of the margins, and each value's place in the table of scores."""
        (cells, flags), (margins, offset) = encoding, super().features(x, encoding)
        observed, edges, inside = classify(x.T, encoding)
        values = jnp.where(inside, x.T, self.padding)
        sides = jnp.diff(edges.astype(x.dtype), axis=1)[:, 0]
        if flags.closed_form:
            features, censored = closed_form.features(margins, values, observed, sides, encoding)
            return features, offset + censored
        direct = flags.exact and len(x) <= score_tables.EXACT_NODES // 2
        places = None if direct else score_tables.locate(values, inside, encoding)
        sloped = flags.ties and not (flags.rough or flags.few_levels)
        spreads = relative_spreads(values, inside, cells) if sloped else None
        if not (flags.wide or (flags.exact and flags.ties)):
            sides_or_none = sides if flags.edges else None
            if flags.missing:
                sides_or_none = jnp.where(cells.varies[:, None] & ~observed, ABSENT, sides)
            return CopulaFeatures(margins, values, places, sides_or_none, spreads, None), offset

        boxes, widths = _as_boxes(values, sides, observed, encoding)
        if not direct:
            ends = jnp.unstack(boxes.ends)
            boxes = boxes._replace(ends=tuple(score_tables.locate_logits(e, flags) for e in ends))
        # An interval has its mean density in place of the margin's density at a point.
        logs = margins[: 2 * len(values)].reshape(len(values), 2, -1).sum(axis=1)
        intervals = boxes.marked[None] & observed & ~boxes.points
        offset += jnp.where(intervals, logs - jnp.log(widths), 0).sum(axis=0)
        return CopulaFeatures(margins, values, places, None, spreads, boxes), offset

    def embed(self, features: PyTree, weights: Array, encoding: Encoding) -> Array:
        """Return the points that independent columns would have."""
        return super().embed(features.margins, weights, encoding)

    def lies_on_a_line(self, cells: Cells) -> bool:
        """Deny it, since the log-density is not linear in the features."""
        return False


class AveragedCopulaEncoder(CopulaEncoder):
    """Takes the mean log-density over every cell."""

    def find_flags(self, x: AnyArray, cells: Cells) -> DataFlags:
        """Ask for the lower bound, of rows that are known to be complete."""
        flags = super().find_flags(x, cells)
        return dataclasses.replace(flags, missing=False, wide=False, rough=True)


class IntervalCopulaEncoder(IntervalEncoder, AveragedBetaEncoder):
    """Reads `Intervals` as boxes."""

    def embed(self, features: PyTree, weights: Array, encoding: Encoding) -> Array:
        """Return the points that independent columns would have."""
        return super().embed(features.margins, weights, encoding)

    def features(self, x: Array, encoding: Encoding) -> tuple[CopulaFeatures, Array]:
        """Return the rough features of the margins, and a box for every row."""
        flags = encoding.flags
        low, high, points, intervals, rough, offset = self.limits(x, encoding, _LEAST_INTERVAL)
        sides = jnp.where(intervals & (low == 0), -1, jnp.where(intervals & (high == 1), 1, 0))
        ends = jnp.where(points[None], (low + high)[None] / 2, jnp.stack([low, high]))
        # An interval from bound to bound is a missing value, whose probability is 1.
        intervals &= (low > 0) | (high < 1)
        ends = logit(jnp.where((ends > 0) & (ends < 1), ends, self.padding))
        places = tuple(score_tables.locate_logits(end, flags) for end in jnp.unstack(ends))
        sweeps, marked = jnp.stack([points, intervals]), jnp.ones(len(x), bool)
        boxes = Boxes(marked, places, sides.astype(x.dtype), points, sweeps, _first(intervals))
        return CopulaFeatures(rough, low, places[0], None, None, boxes), offset


def _first(marks: Array) -> Array:
    """Keep only the first mark of each row, (d, B)."""
    return marks & (marks.cumsum(axis=0, dtype=jnp.int32) == 1)


def _as_boxes(x: Array, sides: Array, observed: Array, encoding: Encoding) -> tuple[Boxes, Array]:
    """Return the rows as boxes, and the widths of their intervals, (d, B)."""
    cells, flags = encoding
    least = _LEAST_INTERVAL if cells.grid is None else _LEAST_NEEDED_INTERVAL
    step = jnp.where((cells.step > least) & flags.ties, cells.step, 0)
    inside, at_edge = observed & (sides == 0), sides != 0
    half = jnp.where(inside, half_widths(x, step), 0)
    edge = jnp.where(sides < 0, edge_widths(cells)[:, :1], edge_widths(cells)[:, 1:])
    # The outer bins of a histogram reach the bounds, like edge cells.
    sides = jnp.where(half > 0.99 * x, -1, jnp.where(half > 0.99 * (1 - x), 1, sides))
    widths = jnp.where(at_edge, edge, jnp.where(half > 0, 2 * half, 1))
    moves = np.array([-1, 1], x.dtype)[:, None, None] * jnp.where(sides == 0, half, 0)[None]
    inner = jnp.log(x[None] + moves) - jnp.log(1 - x[None] - moves)
    outer = -sides * logit(jnp.where(sides == 0, 0.5, widths))
    ends = jnp.where(sides[None] == 0, inner, outer[None])
    # Wide intervals leave the least normal distribution behind, so they come last.
    coarse = coarse_columns(cells) & (step > 0)
    wide = at_edge | coarse[:, None]
    sweeps = jnp.stack([observed & ~wide, observed & wide])
    halved = _first(sweeps[1]) & coarse.any() if flags.coarse else None
    marked = cells.varies[:, None] & (wide | ~observed | ((step > 0)[:, None] & flags.exact))
    return Boxes(marked.any(axis=0), ends, sides, inside & (half == 0), sweeps, halved), widths
