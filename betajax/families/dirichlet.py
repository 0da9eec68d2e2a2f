"""The Dirichlet distribution, for rows that sum to 1."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.cells.geometry import at_edges, edge_widths, half_widths, mean_log_shift, scaling_error
from betajax.data.batch import DataFlags
from betajax.data.validation import Rule
from betajax.families.core.continuous import ContinuousFamily
from betajax.families.core.continuous_encoder import ContinuousEncoder, Logs
from betajax.families.core.draws import dirichlet
from betajax.families.core.layouts import Layout, against_the_rest
from betajax.families.core.shapes import MIN_SHAPE
from betajax.runtime.arrays import totals
from betajax.runtime.tracing import AnyArray, may_hold, namespace


class DirichletEncoder(ContinuousEncoder):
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
        off = abs(totals(x) - 1) > tolerance + slack
        if may_hold(off):
            # Counts and percentages are out of range too, but the sum's remedy is the right one.
            off &= ((x >= -slack) & (x < np.inf)).all(axis=1)
        complaint = (
            f"which is not within {tolerance:g} of the whole. Divide each row by its sum, pass "
            "bounds=(0, 100) for percentages, or use DirichletMultinomial for raw counts."
        )
        return [Rule(off, complaint), *super().rules(x, cells, flags)]

    def find_cells(
        self, x: AnyArray, repeats: AnyArray | None, cells: Cells, resolution: AnyArray | None
    ) -> Cells:
        """Find the cells. Only a part that is always zero can leave the composition."""
        cells = super().find_cells(x, repeats, cells, resolution)
        absent = cells.constant[:, :1] <= MIN_SHAPE
        return cells._replace(constant=namespace(cells).where(absent, cells.constant, 0))

    def logs(self, columns: Array, encoding: Encoding) -> Logs:
        """Return the logarithms of the non-zero parts, renormalised."""
        cells, flags = encoding
        used = jnp.broadcast_to(cells.varies[:, None], columns.shape)
        minor = columns < columns.max(axis=0, keepdims=True)
        zero = at_edges(columns, cells)[0] & minor & used & flags.edges
        inside = used & ~zero
        x = jnp.where(inside, columns, 1)
        total = jnp.where(inside, x, 0).sum(axis=0, keepdims=True)
        logs = jnp.log(jnp.maximum(x, jnp.finfo(x.dtype).tiny))
        logs -= jnp.log(jnp.maximum(total, jnp.finfo(x.dtype).tiny))
        if flags.ties:
            logs += mean_log_shift(half_widths(x, cells.step) / x)
        parts = jnp.where(inside, logs, 0)
        return Logs(parts[None], -parts.sum(axis=0), zero)

    def free_to_vary(self, columns: Array) -> Array:
        """Leave out the largest part, which is one less the others."""
        return jnp.arange(len(columns))[:, None] != columns.argmax(axis=0, keepdims=True)

    def parts(self, logs: Array, edges: Array | None) -> Array:
        """Return the composition."""
        return jnp.exp(logs) * (1 if edges is None else 1 - edges[None])

    def log_volume(self, cells: Cells, observed: Array | None) -> Array:
        """Return the log Jacobian of a simplex, which has one dimension fewer than parts."""
        return super().log_volume(cells, observed) * (
            1 - 1 / cells.varies.sum(dtype=cells.step.dtype)
        )


class Dirichlet(ContinuousFamily):
    """Compositions: rows of d ≥ 2 shares that sum to 1.

    `params` has shape (K, d). Rows are renormalised, and exact zeros are censored.
    """

    encoder = DirichletEncoder("Dirichlet")
    layout = encoder.layout

    def edge_cells(self, shapes: Array, cells: Cells) -> tuple[Array, Array]:
        """Return each part against the rest.

        The product of these integrals is exact for one zero, and for several in narrow cells.
        Otherwise it is a lower bound.
        """
        return against_the_rest(shapes[:, 0]), edge_widths(cells)[:, 0]

    def describe_constants(self, params: Array, cells: Cells) -> Array:
        """Give a part that is always zero the least shape."""
        return jnp.where(cells.varies, params, MIN_SHAPE)

    def sample(self, key: Array, params: Array, total_count: Array | None) -> Array:
        """Draw one row from each of the components in `params`."""
        return dirichlet(key, params)
