"""The Dirichlet distribution, for rows that sum to 1."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.cells.detection import measure_cells
from betajax.cells.geometry import at_edges, edge_widths, half_widths, mean_log_shift, scaling_error
from betajax.cells.levels import beta_variances
from betajax.cells.rounding import round_to_whole
from betajax.data.batch import DataFlags
from betajax.data.validation import Rule
from betajax.families.core.continuous_encoder import Logs
from betajax.families.core.draws import dirichlet
from betajax.families.core.joint import JointEncoder, JointFamily, JointFeatures, Slopes
from betajax.families.core.layouts import Layout, against_the_rest
from betajax.families.core.shapes import MIN_SHAPE
from betajax.families.dirichlet import lattice
from betajax.families.dirichlet.absent import AbsentParts
from betajax.runtime.arrays import dot, totals
from betajax.runtime.tracing import AnyArray, PyTree, may_hold, namespace, only_if
from betajax.special.gamma import lgamma, log_normaliser


class DirichletEncoder(JointEncoder):
    """Reads each row as one group of parts."""

    layout = Layout()

    def arrange(self, x: Any) -> Any:
        """Refuse a single column."""
        x = super().arrange(x)
        if x.shape[1] < 2:
            raise ValueError(
                "Dirichlet needs at least 2 columns that sum to 1; got 1 feature(s). "
                "Use Beta for a single proportion."
            )
        return x

    def dimension(self, n_columns: int) -> int:
        """Leave out the part that the others settle."""
        return n_columns - 1

    def rules(self, x: AnyArray, cells: Cells, flags: DataFlags) -> list[Rule]:
        """Refuse what is not a composition."""
        tolerance, slack = min(0.005 * x.shape[1], 0.1), scaling_error(x.dtype)
        sums = totals(x)
        if may_hold(sums != sums):
            # The missing parts make up whatever the others lack.
            xp = namespace(x)
            sums = xp.where(sums == sums, sums, xp.maximum(xp.nansum(x, axis=1), 1))
        off = abs(sums - 1) > tolerance + slack
        if may_hold(off):
            # Parts that were rounded separately may each be off by half a step.
            step = cells.step.max()
            if flags.edges and may_hold(step == 0):
                step = only_if(off.any() & (step == 0), lambda: _step_behind(x, cells), step)
            off &= (abs(sums - 1) > step * x.shape[1] / 2 + slack) | (sums == 0)
            # Counts and percentages are out of range too, but the sum's remedy is the right one.
            off &= ~((x < -slack) | (x == np.inf)).any(axis=1)
        complaint = (
            f"which is not within {tolerance:g} of the whole. Divide each row by its sum, pass "
            "bounds=(0, 100) for percentages or the resolution of rounded shares, or use "
            "DirichletMultinomial for raw counts."
        )
        return [Rule(off, complaint), *super().rules(x, cells, flags)]

    def find_cells(
        self, x: AnyArray, repeats: AnyArray | None, cells: Cells, resolution: AnyArray | None
    ) -> Cells:
        """Find the cells. Only a part that is always zero can leave the composition."""
        cells = super().find_cells(x, repeats, cells, resolution)
        absent = cells.constant[:, :1] <= MIN_SHAPE
        cells = cells._replace(constant=namespace(cells).where(absent, cells.constant, 0))
        return cells._replace(grid=_find_grid(x, repeats, cells, lattice.MAX_STEPS))

    def approximated_columns(self, cells: Cells) -> AnyArray:
        """Include the coarse columns."""
        return np.full(len(cells.step), cells.grid is None)

    def with_grid(self, x: np.ndarray, weights: np.ndarray, cells: Cells) -> Cells:
        """Find a grid of any step."""
        return cells._replace(grid=_find_grid(x, weights, cells, np.inf))

    def fill_implied(self, x: AnyArray, cells: Cells) -> AnyArray | None:
        """Share out evenly what is left for the missing parts."""
        if not may_hold(missing := x != x):
            return None
        xp = namespace(x, cells)
        counts = xp.maximum(missing.sum(axis=1, dtype=x.dtype, keepdims=True), 1)
        return xp.where(missing, _remainders(x.T, cells).T / counts, x)

    def find_flags(self, x: AnyArray, cells: Cells) -> DataFlags:
        """Expect zeros beside missing values, for which the other parts may leave nothing."""
        flags = super().find_flags(x, cells)
        coarse = cells.grid is not None
        closed = coarse and may_hold(cells.grid[1] > 0)
        few = coarse and may_hold(cells.grid[0] < lattice.FEW_STEPS)
        edges = flags.edges or flags.missing
        fine = coarse and may_hold(cells.grid[0] > lattice.MAX_STEPS)
        return dataclasses.replace(
            flags, edges=edges, coarse=coarse, closed=closed, few_levels=few, wide=fine
        )

    def record(self, draws: Array, x: Array, cells: Cells, flags: DataFlags | None) -> Array:
        """Keep the sums, if the rounding of the data did."""
        apart = super().record(draws, x, cells, flags)
        if cells.grid is None:
            return apart
        whole = round_to_whole(draws, cells.grid[0])
        allowed = (whole > 0).all(axis=1, keepdims=True) | (flags is None or flags.edges)
        return jnp.where((cells.grid[1] > 0) & allowed, whole, apart)

    def search_flags(self, encoding: Encoding) -> DataFlags | None:
        """Search on a rough lattice, or with the second-order formula if there are many steps."""
        if not (flags := encoding.flags).coarse:
            return None
        if flags.few_levels:
            return dataclasses.replace(flags, rough=True)
        return dataclasses.replace(flags, coarse=False, closed=False, wide=False)

    def features(self, x: Array, encoding: Encoding) -> tuple[PyTree, Array]:
        """Add the missing parts and the slopes within cells to the linear features."""
        logs = self.logs(x.T, encoding)
        linear, offsets = self.stack(logs, x, encoding)
        if encoding.flags.is_linear:
            return linear, offsets
        shares, _, inside, pooled = _read(x.T, encoding)
        points, rounded, absent, grid = linear, inside & ~pooled, pooled, None
        if encoding.flags.coarse:
            grid = lattice.place_on_lattice(jax.lax.stop_gradient(x), encoding)
            offsets -= jnp.where(grid.marked, logs.offset + _log_fine_volumes(grid, encoding), 0)
            absent &= ~grid.marked[None]
            linear, rounded = jnp.where(grid.marked[None], 0, linear), rounded & ~grid.marked[None]
        halves = _half_widths(shares, rounded, encoding.cells)
        slopes = _slopes(shares, inside, halves) if encoding.flags.ties else None
        missing, left_out = (pooled, absent) if encoding.flags.missing else (None, None)
        return JointFeatures(linear, points, missing, left_out, slopes, grid), offsets

    def logs(self, columns: Array, encoding: Encoding) -> Logs:
        """Return the logarithms of the non-zero parts, renormalised, or of their pooled sum."""
        x, zero, inside, pooled = _read(columns, encoding)
        # Pooled parts count once between them.
        once = jnp.where(pooled, 1 / jnp.maximum(pooled.sum(axis=0, dtype=x.dtype), 1)[None], 1)
        total = jnp.where(inside, once * x, 0).sum(axis=0, keepdims=True)
        logs = jnp.log(jnp.maximum(x, jnp.finfo(x.dtype).tiny))
        logs -= jnp.log(jnp.maximum(total, jnp.finfo(x.dtype).tiny))
        if encoding.flags.ties:
            halves = _half_widths(x, inside & ~pooled, encoding.cells)
            # Beyond two shares, the rounding errors also move the sum that divides them.
            by_sum = (halves**2).sum(axis=0, keepdims=True) / 6 if len(x) > 2 else 0
            logs += mean_log_shift(halves / x) + by_sum
        parts = jnp.where(inside, logs, 0)
        if encoding.flags.missing:
            # A zero that the other parts imply has a cell as wide as the error of their sum.
            widening = jnp.log(_least_remainder(encoding.cells)) - jnp.log(
                edge_widths(encoding.cells)[:, :1]
            )
            parts += jnp.where(zero & jnp.isnan(columns), jnp.maximum(widening, 0), 0)
        observed = jnp.where(inside | zero, once, 0)
        return Logs(parts[None], -(once * parts).sum(axis=0), zero, observed)

    def impute(self, parts: Array, missing: Array, means: Array) -> Array:
        """Share out the pooled part in proportion to the means."""
        wanted = jnp.where(missing, means, 0)
        total = jnp.where(missing, wanted.sum(axis=0, keepdims=True), 1)
        return jnp.where(missing, parts * wanted / total, parts)

    def parts(self, logs: Array, edges: Array | None) -> Array:
        """Return the composition."""
        return jnp.exp(logs) * (1 if edges is None else 1 - edges[None])

    def log_volume(self, cells: Cells, observed: Array | None) -> Array:
        """Return the log Jacobian of a simplex, which has one dimension fewer than parts."""
        mean_log_span = super().log_volume(cells, None) / cells.varies.sum(dtype=cells.step.dtype)
        return super().log_volume(cells, observed) - mean_log_span


def _find_grid(
    x: AnyArray, repeats: AnyArray | None, cells: Cells, max_steps: float
) -> np.ndarray | None:
    """Return the `Cells.grid` of concrete rows, or None if they have none with so few steps."""
    if namespace(x, repeats, cells) is not np or cells.varies.sum() < 2:
        return None
    n_steps = round(1 / cells.step.min(where=cells.step > 0, initial=1))
    if not 1 < n_steps <= max_steps:
        return None
    repeats = np.ones(len(x)) if repeats is None else repeats
    counted = lattice.on_grid(x, n_steps) * repeats
    complete = counted[~np.isnan(totals(x))].sum()
    closed = counted[lattice.keeps_sum(x, n_steps)].sum() > 0.97 * complete
    return np.array([n_steps, closed], x.dtype) if counted.sum() > 0.8 * repeats.sum() else None


def _log_fine_volumes(rows: lattice.GridRows, encoding: Encoding) -> Array | int:
    """Return the cells' log volumes in steps, on a fine grid, whose other fits give densities."""
    cells, flags = encoding
    if not flags.wide:
        return 0
    flat = cells.varies.astype(cells.step.dtype)[None]
    like = jnp.zeros((1, len(rows.marked)), flat.dtype)
    volumes = lattice.log_cell_densities(flat, rows._replace(missing=None), like)[0]
    volumes -= lgamma(flat.sum())
    if rows.missing is not None:
        halved = dot(flat[0], ((rows.nodes == 0) & ~rows.missing).astype(flat.dtype))
        volumes = jnp.where(rows.missing.any(axis=0), -math.log(2) * halved, volumes)
    return jnp.where(cells.grid[0] > lattice.MAX_STEPS, volumes, 0)


def _step_behind(x: AnyArray, cells: Cells) -> AnyArray:
    """Return the step of the rows if it explains their sums, or else 0."""
    xp, d = namespace(x, cells), x.shape[1]
    x = x if xp is np else jax.lax.stop_gradient(x)
    steps = measure_cells(xp.where((x >= 0) & (x <= 1), x, np.nan), None, cells, None).step
    step = xp.where(steps > 0, steps, steps.max()).min()
    errors = x.sum(axis=1) - 1
    # Each error has a variance of step²/12, and twice that allows for their bias near 0.
    excess = xp.where(abs(errors) <= d * step / 2, errors**2 - d * step**2 / 6, 0).sum()
    return xp.where(excess < 0, step, 0)


def _least_remainder(cells: Cells) -> AnyArray:
    """Return how well the sum of a row's recorded parts is known."""
    rounding = 4 * len(cells.step) * np.finfo(cells.step.dtype).eps
    return namespace(cells).maximum(cells.step.max() / 2, rounding)


def _remainders(columns: AnyArray, cells: Cells) -> AnyArray:
    """Return what each row's recorded parts leave for its missing ones, (1, B)."""
    xp = namespace(columns, cells)
    rest = 1 - xp.nansum(columns, axis=0, keepdims=True)
    return xp.where(rest > _least_remainder(cells), rest, 0)


def _read(columns: Array, encoding: Encoding) -> tuple[Array, Array, Array, Array]:
    """Return the shares, and which are zero, are not, and stand for pooled parts, all (d, B)."""
    cells, flags = encoding
    used = jnp.broadcast_to(cells.varies[:, None], columns.shape)
    missing = pooled = jnp.zeros_like(used)
    if flags.missing:
        missing, rest = jnp.isnan(columns) & used, _remainders(columns, cells)
        columns = jnp.where(jnp.isnan(columns), rest, columns)
        pooled = missing & (rest > 0) & (missing.sum(axis=0, keepdims=True) > 1)
    minor = columns < columns.max(axis=0, keepdims=True)
    zero = at_edges(columns, cells)[0] & minor & used & ~pooled & flags.edges
    inside = used & ~zero
    return jnp.where(inside, columns, 1), zero, inside, pooled


def _slopes(x: Array, inside: Array, halves: Array) -> Slopes:
    """Return the slopes for shares that were each rounded, and then divided by their sum."""
    mix = inside.astype(x.dtype)
    if len(x) == 2:
        # Two shares have one rounding error between them, which the first one stands for.
        mix = mix * np.array([[0], [1]], x.dtype) / x
    spreads = halves / 3**0.5
    return Slopes(spreads / x, spreads, mix, spreads * (1 / x - mix.sum(axis=0, keepdims=True)))


def _half_widths(x: Array, rounded: Array, cells: Cells) -> Array:
    return jnp.where(rounded, half_widths(x, cells.step), 0)


class Dirichlet(JointFamily):
    """Compositions: rows of d ≥ 2 shares that sum to 1.

    `params` has shape (K, d). Rows are renormalised, and exact zeros are censored. The NaN
    entries of a row are pooled into one part, which makes up the rest of the whole.
    """

    encoder = DirichletEncoder("Dirichlet")
    layout = encoder.layout

    def edge_cells(self, shapes: Array, cells: Cells) -> tuple[Array, Array]:
        """Return each part against the rest.

        The product of these integrals is exact for one zero, and for several in narrow cells.
        Otherwise it is a lower bound.
        """
        return against_the_rest(shapes[:, 0]), edge_widths(cells)[:, 0]

    def corrections(
        self, shapes: Array, table: None, features: JointFeatures, like: Array
    ) -> Array:
        """Give the rows on the lattice their cell's probability in place of the normaliser."""
        total, grid = super().corrections(shapes, table, features, like), features.wide_cells
        if grid is None:
            return total
        normalisers = jnp.where(grid.marked[None], log_normaliser(shapes)[:, None], 0)
        return total + normalisers + lattice.log_cell_densities(shapes, grid, like)

    def inflated(self) -> AbsentParts:
        """Return the form in which parts may be absent."""
        return AbsentParts(self, dependent=False)

    def variances_within_rows(self, params: AnyArray) -> AnyArray:
        """Return those of the margins."""
        return beta_variances(against_the_rest(params).clip(1))

    def log_pooling(self, absent: Array, present: Array) -> Array:
        """Return the normaliser of the one part that the missing ones make together."""
        return -lgamma(absent)

    def describe_constants(self, params: Array, cells: Cells) -> Array:
        """Give a part that is always zero the least shape."""
        return jnp.where(cells.varies, params, MIN_SHAPE)

    def sample(self, key: Array, params: Array, total_count: Array | None) -> Array:
        """Draw one row from each of the components in `params`."""
        return dirichlet(key, params)
