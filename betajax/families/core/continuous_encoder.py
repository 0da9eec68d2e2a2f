"""The features of continuous rows, after a change of variable u(x) to Dirichlet groups.

They are log u, then the edge indicators if there are edges, then the indicators of the observed
groups if there are missing values. A log-density is linear in them.
"""

import abc
from typing import ClassVar, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.cells.detection import measure_cells
from betajax.cells.fractions import coarsened, find_fractions
from betajax.cells.geometry import anomaly_penalty, at_edges, scaling_error
from betajax.cells.rounding import round_like
from betajax.data.batch import DataFlags
from betajax.data.validation import Rule
from betajax.families.core.layouts import Layout
from betajax.families.protocols import Encoder
from betajax.runtime.arrays import dot, standardise, where_leading
from betajax.runtime.tracing import AnyArray, PyTree, certainly, may_hold, possibly


class Logs(NamedTuple):
    """A block of B rows after the change of variable."""

    parts: Array  # (G, P, B): the mean of log u over each row's cell.
    offset: Array  # (B,): the part of the log-density that has no parameter, on the unit scale.
    edges: Array  # (E, B): how much of each term of `edge_cells` a row takes.
    observed: Array | None = None  # (d, B): whether each value is there.


class ContinuousEncoder(Encoder):
    """Reads rows in the unit cube, with their steps and edge cells."""

    layout: ClassVar[Layout]

    @abc.abstractmethod
    def logs(self, columns: Array, encoding: Encoding) -> Logs:
        """Change the variables of `columns`, (d, B)."""

    @abc.abstractmethod
    def parts(self, logs: Array, edges: Array | None) -> Array:
        """Recover u, (G, P, B), from the features, with 0 for censored parts."""

    def log_volume(self, cells: Cells, observed: Array | None) -> Array:
        """Return the log Jacobian of the map from the unit scale to the user's."""
        log_spans = jnp.where(cells.varies, jnp.log(cells.span), 0)
        return log_spans.sum() if observed is None else dot(log_spans, observed)

    def marks_missing(self, flags: DataFlags) -> bool:
        """Tell whether the features say which groups are there, as they do for single columns."""
        return flags.missing and self.layout.paired

    def rules(self, x: AnyArray, cells: Cells, flags: DataFlags) -> list[Rule]:
        """Refuse values outside the bounds, and what the `flags` rule out."""
        slack = scaling_error(x.dtype)
        outside = (x < -slack) | (x > 1 + slack) if cells.tails is None else abs(x) == np.inf
        rules = [Rule(outside, lambda: _range_complaint(x, outside, cells))]
        if not flags.edges:
            lower, upper = at_edges(x.T, cells)
            complaint = "but clean=True rules out edges and missing values."
            rules.append(Rule((lower | upper).T | (x != x), complaint))
        return rules

    def free_ranges(self, n_columns: int) -> np.ndarray:
        """Free all the columns, unless they are the parts of a whole."""
        return np.full(n_columns, self.dimension(n_columns) == n_columns)

    def find_cells(
        self, x: AnyArray, repeats: AnyArray | None, cells: Cells, resolution: AnyArray | None
    ) -> Cells:
        """Find each column's step and edge cells, and the columns that never vary."""
        return measure_cells(x, repeats, cells, resolution)

    def with_fractions(self, x: np.ndarray, repeats: np.ndarray | None, cells: Cells) -> Cells:
        """Find the fractions, and the cells of their rounded values."""
        if x.ndim > 2 or self.dimension(x.shape[1]) < x.shape[1]:
            return cells  # Neither limits nor the parts of a whole can be rounded one by one.
        return coarsened(cells, find_fractions(x, repeats, cells))

    def find_flags(self, x: AnyArray, cells: Cells) -> DataFlags:
        """Look for edge values, missing values and steps."""
        missing = possibly(lambda x: np.isnan(x.min()), x)
        ties = may_hold(cells.step > 0)
        in_doubt = ties and not certainly(np.any, cells.step)
        return DataFlags(possibly(_has_edges, x, cells), missing, ties, ties_in_cells=in_doubt)

    def record(self, draws: Array, x: Array, cells: Cells, flags: DataFlags | None) -> Array:
        """Round each value on its own."""
        return round_like(draws, x, cells, flags)

    def special_values(self, x: np.ndarray, cells: Cells) -> dict[str, np.ndarray]:
        """Return the values in each edge cell, and the missing ones."""
        lower, upper = (side.T & cells.varies for side in at_edges(x.T, cells))
        return {"at lower bound": lower, "at upper bound": upper, "missing": np.isnan(x)}

    def features(self, x: Array, encoding: Encoding) -> tuple[PyTree, Array]:
        """Return the features, (F, B), and the offsets, (B,)."""
        return self.stack(self.logs(x.T, encoding), x, encoding)

    def stack(self, logs: Logs, x: Array, encoding: Encoding) -> tuple[Array, Array]:
        """Return the linear features and the offsets of rows that have these `logs`."""
        cells, flags = encoding
        rows = [logs.parts.reshape(-1, len(x))]
        observed = logs.observed if flags.missing else None
        observed = None if observed is None else observed.astype(x.dtype)
        if flags.edges:
            rows.append(logs.edges.astype(x.dtype))
        if observed is not None and self.marks_missing(flags):
            rows.append(observed)
        offset = logs.offset - self.log_volume(cells, observed)
        if flags.constants:
            offset -= anomaly_penalty(x.T, cells)
        return jnp.concatenate(rows), offset

    def split(
        self, features: Array, encoding: Encoding
    ) -> tuple[Array, Array | None, Array | None]:
        """Undo the stacking in `features`."""
        n_groups, n_parts = self.layout.sizes(len(encoding.cells.step))
        marked = self.marks_missing(encoding.flags)
        parts, rest = jnp.split(features, [n_groups * n_parts])
        edges, observed = jnp.split(rest, [len(rest) - n_groups * marked])
        return (
            parts.reshape(n_groups, n_parts, -1),
            edges if encoding.flags.edges else None,
            observed if marked else None,
        )

    def embed(self, features: Array, weights: Array, encoding: Encoding) -> Array:
        """Return standardised square roots of u, whose spread hardly depends on their mean."""
        logs, edges, observed = self.split(features, encoding)
        # In a bin, the mean of an edge indicator can round to just above 1.
        roots = jnp.sqrt(jnp.maximum(self.parts(logs, edges), 0))
        roots = where_leading(self.layout.parts_in_use(encoding.cells), roots, 0)
        points = roots[:, 0] - roots[:, 1] if self.layout.paired else roots[0]
        return standardise(points, weights, observed)

    def lies_on_a_line(self, cells: Cells) -> bool:
        """Tell whether a row is one pair of parts."""
        return self.layout.sizes(len(cells.step)) == (1, 2)

    def position(self, features: Array, encoding: Encoding) -> Array:
        """Order the rows by their logit, and keep edges and missing values apart."""
        logs, edges, observed = self.split(features, encoding)
        logit = logs[0, 0] - logs[0, 1]
        place = 0.5 + 0.5 * logit / (8 + jnp.abs(logit))
        if edges is not None:
            place = jnp.where(edges[0] > 0, -1, jnp.where(edges[-1] > 0, -2, place))
        return place if observed is None else jnp.where(observed[0] > 0, place, -3)


def _has_edges(x: AnyArray, cells: Cells) -> bool:
    # Two scalars rule edges out far more quickly than a look at every value.
    extremes = np.tile([x.min(), x.max()], (x.shape[1], 1))
    suspect = np.isnan(extremes).any() or np.any(at_edges(extremes, cells))
    return bool(suspect) and any(side.any() for side in at_edges(x.T, cells))


def _range_complaint(x: np.ndarray, outside: np.ndarray, cells: Cells) -> str:
    """Suggest bounds that would hold the values."""
    if np.isinf(x[outside][0]):
        return "which is infinite. Remove it, or replace it by a finite value."
    values = (x * cells.span + cells.low)[np.isfinite(x)]
    low, high = cells.bounds[np.argwhere(outside)[0, 1]]
    percentages = values.min() >= 0 and 1.5 < values.max() <= 100 and high < 100
    advice = "bounds=(0, 100) for percentages" if percentages else "bounds=(low, high)"
    return (
        f"which is outside [{low:g}, {high:g}]. The data range from {values.min():g} to "
        f"{values.max():g}. Pass {advice} if the range is known, or "
        'bounds="data" to estimate it.'
    )
