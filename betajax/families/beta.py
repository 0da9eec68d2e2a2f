"""Independent Beta distributions, one per column."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.cells.geometry import classify, edge_widths, half_widths, mean_log_shift
from betajax.cells.levels import (
    NO_LEVEL,
    coarse_levels,
    find_all_levels,
    find_levels,
    has_narrow_component,
    is_rounded,
    level_codes,
)
from betajax.data.batch import DataFlags
from betajax.families.core.continuous import ContinuousFamily, Natural
from betajax.families.core.continuous_encoder import ContinuousEncoder, Logs
from betajax.families.core.costs import PRIOR_RANGE, ContinuousCosts, Curvature
from betajax.families.core.draws import log_gamma
from betajax.families.core.interval_encoder import IntervalEncoder, Limits
from betajax.families.core.interval_integral import log_interval_integral
from betajax.families.core.layouts import Pairs, fitted_groups
from betajax.families.core.level_table import (
    Coded,
    count_levels,
    log_cell_ratios,
    look_up,
    tabulate_levels,
)
from betajax.families.core.shapes import information, is_collapsed, solve_shared
from betajax.families.inflated import Inflated
from betajax.families.protocols import Charges, Costs, Family, Prior, SearchHints
from betajax.runtime.arrays import dot
from betajax.runtime.tracing import AnyArray, PyTree

_LEAST_ROWS = 1e-6
"""A component with fewer values in a column keeps its mean there."""
_PRIOR_ROWS = 0.25
"""Enough to keep a component from shrinking onto a few values, and too little to widen others."""


class AveragedBetaEncoder(ContinuousEncoder):
    """Reads each column as the two parts x and 1 − x, with their mean logarithms over a cell."""

    layout = Pairs()

    def logs(self, columns: Array, encoding: Encoding) -> Logs:
        """Return log x and log(1 − x)."""
        observed, edges, inside = classify(columns, encoding)
        x = jnp.where(inside, columns, self.padding)
        sides = [jnp.log(x), jnp.log1p(-x)]
        if encoding.flags.ties:
            half = half_widths(x, encoding.cells.step)
            sides = [sides[0] + mean_log_shift(half / x), sides[1] + mean_log_shift(half / (1 - x))]
        parts = jnp.stack([jnp.where(inside, side, 0) for side in sides], axis=1)
        return Logs(parts, -parts.sum(axis=(0, 1)), edges.reshape(-1, x.shape[1]), observed)

    def parts(self, logs: Array, edges: Array | None) -> Array:
        """Return x and 1 − x."""
        return jnp.exp(logs) * (1 if edges is None else 1 - edges.reshape(logs.shape))


class AveragedBetaCosts(ContinuousCosts):
    """Costs that allow for a shared concentration."""

    def by_column(self, counts: Array, curvature: Curvature, prior: Prior) -> Charges:
        """Charge for each mean, and share out the charge for their one concentration."""
        own, cells = super().by_column(counts, curvature, prior), self.encoding.cells
        if cells.freedom is None:
            return own
        rows, total = curvature.observed, curvature.observed.sum(axis=0, keepdims=True)
        shares, shared = rows / (total + _LEAST_ROWS), _shares_concentration(cells)[..., 0]
        about_mean = self.params.sum(axis=2) ** 2 * (1 / information(self.params).variances).sum(2)
        # A row has an information of about ½ in the logarithm of the concentration.
        message = jnp.log1p(rows * about_mean / 12) + shares * jnp.log1p(
            total * PRIOR_RANGE**2 / 24
        )
        message = jnp.where(shared, message / 2, own.message_length)
        # Without this, equal values would make a column informative at any price.
        collapsed = is_collapsed(self.params) & ((cells.freedom > 0) & cells.varies)[None]
        return own._replace(
            n_parameters=jnp.where(shared, rows.clip(max=1) + shares, own.n_parameters),
            message_length=jnp.where(collapsed, jnp.inf, message),
        )


class AveragedBeta(ContinuousFamily):
    """`Beta` with the mean log-density over each cell, so no component is narrower than a step."""

    encoder = AveragedBetaEncoder("Beta")
    layout = encoder.layout

    def edge_cells(self, shapes: Array, cells: Cells) -> tuple[Array, Array]:
        """Return (a, b) for each lower edge and (b, a) for each upper one."""
        pairs = jnp.stack([shapes, shapes[..., ::-1]], axis=2)
        return pairs.reshape(len(shapes), -1, 2), edge_widths(cells).ravel()

    def maximise(self, params: Array, sums: Natural, cells: Cells, prior: Prior) -> Array:
        """Add the rows of any prior that comes with estimated bounds."""
        wanted, seen = fitted_groups(sums.groups), sums.groups > _LEAST_ROWS
        if cells.mean_logs is not None:
            sums = jax.tree.map(jnp.add, sums, _prior_sums(cells))
        if cells.freedom is None:
            return self._solve(params, sums, wanted, cells, prior)
        shared = _shares_concentration(cells)

        def solve_apart() -> Array:
            return self._solve(params, sums, wanted & ~shared[..., 0], cells, prior)

        def solve_together() -> Array:
            rows = jnp.where(seen & shared[..., 0], sums.groups, 0)
            n = jnp.where(seen, sums.groups, 1)
            logs = jnp.where(seen[..., None], sums.parts / n[..., None], -1)
            solve = jax.vmap(solve_shared, 1, 1)
            return solve(self.share(params, cells), logs, rows, prior.shape / n, prior.rate / n)

        together = jax.lax.cond(shared.any(), solve_together, lambda: params)
        apart = jax.lax.cond((cells.freedom == 1).all(), lambda: params, solve_apart)
        return jnp.where(shared, together, apart)

    def can_choose_columns(self) -> bool:
        """Confirm it."""
        return True

    def share(self, params: Array, cells: Cells) -> Array:
        """Scale both shapes, which keeps their mean."""
        if cells.freedom is None:
            return params
        totals = params.sum(axis=2, keepdims=True)
        return jnp.where(_shares_concentration(cells), params * (totals[:1] / totals), params)

    def pool(self, params: Array, sums: Natural, cells: Cells, prior: Prior) -> Array:
        """Leave the columns with a shared concentration, where one value shows a mean."""
        pooled = super().pool(params, sums, cells, prior)
        return (
            pooled
            if cells.freedom is None
            else jnp.where(_shares_concentration(cells), params, pooled)
        )

    def free_coordinates(self, params: Array, cells: Cells, sums: PyTree = None) -> Array:
        """Under a shared concentration, hold the second shape of all components but the first."""
        free = super().free_coordinates(params, cells, sums)
        if cells.freedom is None:
            return free
        own = (np.arange(len(params))[:, None, None] == 0) | (np.arange(2) == 0)
        return jnp.where(_shares_concentration(cells), own, free)

    def start(
        self, features: PyTree, responsibilities: Array, weights: Array, encoding: Encoding
    ) -> Array:
        """Start a column without values, as one class may have, near the mode of that prior."""
        shapes = super().start(features, responsibilities, weights, encoding)
        observed, mean_logs = self.encoder.split(features, encoding)[2], encoding.cells.mean_logs
        if observed is None or mean_logs is None:
            return shapes
        means = jnp.exp(mean_logs)
        modes = (1 + means / jnp.maximum(1 - means.sum(axis=1, keepdims=True), 1e-6)) / 2
        return jnp.where((dot(observed, weights) > 0)[None, :, None], shapes, modes[None])

    def log_prior(self, params: Array, cells: Cells, prior: Prior) -> Array:
        """Add the log-likelihood of those rows."""
        total = super().log_prior(params, cells, prior)
        if cells.mean_logs is None:
            return total
        parts, groups = jax.tree.map(jnp.multiply, self.natural(params, cells), _prior_sums(cells))
        return total + (parts.sum(axis=2) + groups).sum(axis=1)

    def describe_constants(self, params: Array, cells: Cells) -> Array:
        """Give every component the same narrow Beta for a constant column."""
        return jnp.where(cells.varies[:, None], params, cells.constant)

    def sample(self, key: Array, params: Array, total_count: Array | None) -> Array:
        """Draw one row from each of the components in `params`."""
        logs = log_gamma(key, params)
        return jax.nn.sigmoid(logs[..., 0] - logs[..., 1])

    def costs(self, params: Array, encoding: Encoding) -> Costs:
        """Charge by the expected Fisher information."""
        return AveragedBetaCosts(self, params, encoding)


def _shares_concentration(cells: Cells) -> Array:
    """Mark the columns that vary and have a `freedom` of 1, (1, d, 1)."""
    return ((cells.freedom == 1) & cells.varies)[None, :, None]


def _prior_sums(cells: Cells) -> Natural:
    """Return the statistics of a fraction of a row that is spread like its whole column."""
    rows = _PRIOR_ROWS * (cells.mean_logs[None, :, 0] < 0).astype(cells.mean_logs.dtype)
    return Natural(_PRIOR_ROWS * cells.mean_logs[None], rows)


class BetaEncoder(AveragedBetaEncoder):
    """Also notes the level of each rounded value."""

    def find_levels(self, x: AnyArray, weights: AnyArray | None, cells: Cells) -> AnyArray | None:
        """Find the distinct values of each rounded column."""
        return find_levels(x, weights, cells)

    def find_all_levels(self, x: AnyArray, cells: Cells) -> AnyArray | None:
        """Find the levels only if they leave no value out."""
        return find_all_levels(x, cells)

    def centre_flags(self, encoding: Encoding) -> DataFlags | None:
        """Read rounded values as points if they have no table."""
        flags = encoding.flags
        return flags.untied if flags.ties and flags.levels is None else None

    def search_flags(self, encoding: Encoding) -> DataFlags | None:
        """Leave out the levels of fine columns, whose table costs much and moves maxima little."""
        cells, flags = encoding
        coarse = coarse_levels(flags.levels, cells)
        if flags.levels is None or (coarse is not None and coarse.shape == flags.levels.shape):
            return None
        return flags.with_levels(coarse)

    def features(self, x: Array, encoding: Encoding) -> tuple[PyTree, Array]:
        """Add the codes of any levels to the linear features."""
        linear, offsets = super().features(x, encoding)
        levels, step = encoding.flags.levels, encoding.cells.step
        if levels is None:
            return linear, offsets
        columns = jax.lax.stop_gradient(x.T)
        if not encoding.flags.ties_in_cells:
            return Coded(linear, level_codes(columns, levels), None), offsets
        any_level, blank = (step > 0).any(), jnp.zeros(columns.shape, jnp.int32)
        codes = jax.lax.cond(any_level, lambda: level_codes(columns, levels), lambda: blank)
        return Coded(linear, codes, any_level), offsets

    def split(
        self, features: PyTree, encoding: Encoding
    ) -> tuple[Array, Array | None, Array | None]:
        """Undo the stacking of the linear features."""
        return super().split(features.linear if isinstance(features, Coded) else features, encoding)


class BetaCosts(AveragedBetaCosts):
    """The costs of `Beta`, whose components may be far narrower than a cell."""

    def cell_correction(self, x: Array) -> Array:
        """Integrate over the cell of each value."""
        cells = self.encoding.cells
        rounded = is_rounded(cells)

        def integrate() -> Array:
            values = jnp.where(classify(x.T, self.encoding)[2] & rounded[:, None], x.T, NO_LEVEL)
            return log_cell_ratios(self.params, values, cells.step).sum(axis=0).T

        nothing = jnp.zeros((len(self.params), len(x)), x.dtype)
        return jax.lax.cond(rounded.any(), integrate, lambda: nothing)


class Beta(AveragedBeta):
    """Columns in [0, 1] that are independent Beta(a, b) variables within a component.

    `params` has shape (K, d, 2). Exact zeros and ones are censored, and NaN entries are left out.
    A rounded value counts with the probability of its cell.
    """

    encoder = BetaEncoder("Beta")

    def coefficients(self, natural: Natural, encoding: Encoding) -> PyTree:
        """Add the table of any levels to the linear coefficients."""
        linear, levels = super().coefficients(natural, encoding), encoding.flags.levels
        if levels is None:
            return linear
        step = jax.lax.stop_gradient(encoding.cells.step)
        return *linear, tabulate_levels(natural.parts, levels, step)

    def log_densities(self, coefficients: PyTree, features: PyTree) -> Array:
        """Return the log-densities less the offset, (K, B). A level has its cell's mean density."""
        if not isinstance(features, Coded):
            return super().log_densities(coefficients, features)
        linear = super().log_densities(coefficients[:2], features.linear)
        return linear + look_up(coefficients[2], features)

    def pull_back(self, coefficients: PyTree, features: PyTree, responsibilities: Array) -> PyTree:
        """Return the weighted sums of the features, of the rows, and of the rows at each level."""
        if not isinstance(features, Coded):
            return super().pull_back(coefficients, features, responsibilities)
        linear = super().pull_back(coefficients[:2], features.linear, responsibilities)
        return *linear, count_levels(coefficients[2], features, responsibilities)

    def unresolved_columns(self, params: AnyArray, cells: Cells) -> AnyArray:
        """Tell in which rounded columns some component is only a few steps wide."""
        return has_narrow_component(params, cells)

    def averaged(self) -> AveragedBeta:
        """Return the form without levels."""
        return AveragedBeta()

    def inflated(self) -> Inflated:
        """Return the form with point masses."""
        return Inflated(self, dependent=False)

    def over_intervals(self) -> Family:
        """Return the form that reads `Intervals`."""
        return IntervalBeta()

    def margin_terms(self, natural: Natural) -> Natural:
        """Return the shapes and −log B of each column's margin, from the natural terms."""
        return natural

    def costs(self, params: Array, encoding: Encoding) -> Costs:
        """Charge by the expected Fisher information."""
        return BetaCosts(self, params, encoding)


class IntervalBetaEncoder(IntervalEncoder, AveragedBetaEncoder):
    """Reads `Intervals` as `Limits`."""

    def features(self, x: Array, encoding: Encoding) -> tuple[Limits, Array]:
        """Return the limits and the offsets."""
        limits = self.limits(x, encoding)
        return limits, limits.offset

    def split(self, features: Any, encoding: Encoding) -> tuple[Array, Array | None, Array | None]:
        """Undo the stacking of the rough features."""
        return super().split(features.rough, encoding)


class IntervalBeta(AveragedBeta):
    """`Beta` for rows of `Intervals`."""

    encoder = IntervalBetaEncoder("Beta")
    hints = SearchHints(cost=30)
    pull_back = Family.pull_back
    total_log_density = Family.total_log_density  # type: ignore[assignment]

    def as_shown(self, params: Array, cells: Cells) -> tuple[Family, Array, None]:
        """Return `Beta`."""
        return Beta(), params, None

    def coefficients(self, natural: Natural, encoding: Encoding) -> PyTree:
        """Return the natural terms as they are."""
        return natural

    def log_densities(self, coefficients: PyTree, features: PyTree) -> Array:
        """Return the log probability of the intervals and the log-density of the points, (K, B)."""
        (shapes, normalisers), (low, high, points, intervals, rough, _) = coefficients, features
        logs, observed = jnp.split(rough, [2 * len(low)])
        linear = dot(shapes.reshape(len(shapes), -1), jnp.where(points.repeat(2, 0), logs, 0))
        a, b = jnp.unstack(jnp.where(shapes > 0, shapes, 1)[:, :, None], axis=-1)
        ends = jnp.where(intervals, low, 0.25)[None], jnp.where(intervals, high, 0.75)[None]
        integrals = log_interval_integral(*jnp.broadcast_arrays(a, b, *ends))
        return linear + dot(normalisers, observed) + jnp.where(intervals[None], integrals, 0).sum(1)

    def unresolved_columns(self, params: AnyArray, cells: Cells) -> AnyArray:
        """Treat the exact values as `Beta` does."""
        return has_narrow_component(params, cells)
