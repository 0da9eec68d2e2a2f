"""Rows of `Intervals`, which are arrays (N, d, 2) of lower and upper limits."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.cells.geometry import classify, edge_widths, half_widths, mean_log_shift
from betajax.cells.repeats import merge_equal_rows
from betajax.data.batch import Batch, DataFlags
from betajax.data.validation import Rule
from betajax.families.core.continuous_encoder import ContinuousEncoder, Logs
from betajax.runtime.tracing import AnyArray, namespace


class Limits(NamedTuple):
    """A block's values as points and intervals. The arrays are (d, B) unless stated."""

    low: Array
    high: Array
    points: Array
    intervals: Array  # They include the cells of rounded values and of edge values.
    rough: Array  # (F, B): linear features, which are exact for the points.
    offset: Array  # (B,): the part of the log-density that has no parameter.


class IntervalEncoder(ContinuousEncoder):
    """Reads the limits of values that have Beta margins."""

    def arrange(self, x: Any) -> Any:
        """Give the limits of a single column their axis."""
        return x[:, None] if x.ndim == 2 else x

    def to_unit_scale(self, x: AnyArray, cells: Cells) -> AnyArray:
        """Map both limits."""
        return (x - cells.low[None, :, None]) / cells.span[None, :, None]

    def rules(self, x: AnyArray, cells: Cells, flags: DataFlags) -> list[Rule]:
        """Refuse limits that are outside the bounds, in the wrong order, or alone."""
        (low, high), anything = namespace(x).unstack(x, axis=-1), DataFlags(edges=True)
        lower, upper = (
            super().rules(low, cells, anything)[0],
            super().rules(high, cells, anything)[0],
        )
        stack, never = namespace(x).dstack, low < low
        return [
            Rule(stack([lower.broken, never]), lower.complaint),
            Rule(stack([never, upper.broken]), upper.complaint),
            Rule(stack([low > high, never]), "a lower limit that is above its upper one."),
            Rule(
                (x != x) & (x == x)[..., ::-1],
                "but its other limit is known. Give the bound for a side that has no limit.",
            ),
        ]

    def find_cells(
        self, x: AnyArray, repeats: AnyArray | None, cells: Cells, resolution: AnyArray | None
    ) -> Cells:
        """Find the cells of the exact values. A column is constant only if all its limits are."""
        xp = namespace(x, repeats, cells, resolution)
        low, high = xp.unstack(x, axis=-1)
        exact = super().find_cells(xp.where(low == high, low, np.nan), repeats, cells, resolution)
        steps = exact.step * cells.span
        centred = super().find_cells((low + high) / 2, repeats, cells, steps)
        twice = None if repeats is None else xp.tile(repeats, 2)
        constant = super().find_cells(xp.vstack([low, high]), twice, cells, steps).constant
        return centred._replace(constant=constant, reach=xp.minimum(centred.reach, exact.reach))

    def approximated_columns(self, cells: Cells) -> AnyArray:
        """Return none, since every interval is integrated."""
        return np.zeros(len(cells.step), bool)

    def find_flags(self, x: AnyArray, cells: Cells) -> DataFlags:
        """Expect anything, since every value takes the same path."""
        return DataFlags(missing=True, ties=True, wide=True)

    def merge_repeats(self, batch: Batch, cells: Cells) -> Batch | None:
        """Merge the rows that have the same limits."""
        return merge_equal_rows(batch)

    def lies_on_a_line(self, cells: Cells) -> bool:
        """Deny it, since the log-density is not linear in the features."""
        return False

    def special_values(self, x: np.ndarray, cells: Cells) -> dict[str, np.ndarray]:
        """Return the intervals, and the exact values at the edges."""
        wide = x[..., 0] < x[..., 1]
        exact = super().special_values(np.where(wide, 0.5, x[..., 0]), cells)
        return {"in intervals": wide} | exact

    def limits(self, x: Array, encoding: Encoding, least: float = 0) -> Limits:
        """Read a block. An interval narrower than `least` of its room is taken for a point."""
        cells, flags = encoding
        low, high = jnp.clip(x.T, 0, 1)
        given, centres = (low < high) & cells.varies[:, None], (low + high) / 2
        observed, edges, inside = classify(centres, Encoding(cells, DataFlags(True, True)))
        zero, one = jnp.unstack(edges & ~given[:, None], axis=1)
        value = jnp.where(inside | given, centres, self.padding)
        half = half_widths(value, cells.step) if flags.ties else 0
        lower, upper = jnp.split(edge_widths(cells), 2, axis=1)
        low = jnp.select([given, zero, one], [low, 0, 1 - upper], value - half)
        high = jnp.select([given, zero, one], [high, lower, 1], value + half)

        value = jnp.clip((low + high) / 2, np.finfo(x.dtype).tiny, 1 - np.finfo(x.dtype).epsneg)
        sides = jnp.stack([value, 1 - value], axis=1)
        ratios = jnp.minimum((high - low)[:, None] / (2 * sides), 1)
        intervals = observed & (ratios.max(axis=1) > least)
        points, log_widths = observed & ~intervals, jnp.log(jnp.where(low < high, high - low, 1))
        logs = jnp.log(sides) + jnp.where(intervals[:, None], mean_log_shift(ratios), 0)
        logs = jnp.where(observed[:, None], logs, 0)

        # A given interval counts with its probability, and a value with a density in user units.
        offsets = jnp.where(given, log_widths + jnp.log(cells.span)[:, None], 0)
        offsets -= jnp.where(points, logs.sum(axis=1), jnp.where(intervals, log_widths, 0))
        parts = Logs(logs, offsets.sum(axis=0), jnp.zeros(0), observed)
        # In a constant column, only an interval that misses the constant is an anomaly.
        constants = cells.constant[:, :1] / cells.constant.sum(axis=1, keepdims=True).clip(1)
        rough, offset = self.stack(parts, jnp.clip(constants, *x.T).T, encoding)
        return Limits(low, high, points, intervals, rough, offset)
