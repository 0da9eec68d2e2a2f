"""The Dirichlet distribution, for rows that sum to 1."""

import jax.numpy as jnp
from jax import Array

from betajax.cells import (
    Cells,
    Encoding,
    at_edges,
    edge_widths,
    half_widths,
    mean_log_shift,
    scaling_error,
)
from betajax.families.base import Rule
from betajax.families.continuous import ContinuousFamily, Logs, refuse_total_count
from betajax.families.draws import dirichlet
from betajax.families.grouped import against_the_rest
from betajax.families.shapes import MIN_SHAPE
from betajax.simplex import totals
from betajax.tracing import AnyArray, is_traced, namespace


class Dirichlet(ContinuousFamily):
    """Compositions: rows of d ≥ 2 shares that sum to 1.

    `params` has shape (K, d). Rows are renormalised, and exact zeros are censored.
    """

    is_composition = True

    def check_shape(self, shape: tuple[int, ...]) -> None:
        """Refuse a single column."""
        if shape[1] < 2:
            raise ValueError(
                "Dirichlet needs at least 2 columns that sum to 1; got 1 feature(s). "
                "Use Beta for a single proportion."
            )

    def rules(self, x: AnyArray, cells: Cells) -> list[Rule]:
        """Refuse what is not a composition."""
        tolerance = min(0.005 * x.shape[1], 0.1)
        off = abs(totals(x) - 1) > tolerance + scaling_error(x.dtype)
        total = Rule(
            off,
            f"which is not within {tolerance:g} of the whole. Divide each row by its sum, pass "
            "bounds=(0, 100) for percentages, or use DirichletMultinomial for raw counts.",
        )
        outside, missing = super().rules(x, cells)
        # Counts and percentages break both rules, and the sum's remedy is the right one for them.
        if not is_traced(off) and ((x[off] >= 0) & (x[off] < float("inf"))).all():
            return [total, outside, missing]
        return [outside, missing, total]

    def find_cells(
        self, x: AnyArray, weights: AnyArray | None, cells: Cells, resolution: AnyArray | None
    ) -> Cells:
        """Find the cells. Only a part that is always zero can leave the composition."""
        cells = super().find_cells(x, weights, cells, resolution)
        absent = cells.constant[:, :1] <= MIN_SHAPE
        return cells._replace(constant=namespace(cells).where(absent, cells.constant, 0))

    def logs(self, columns: Array, encoding: Encoding) -> Logs:
        """Return the logarithms of the non-zero parts, renormalised."""
        cells, traits = encoding
        used = jnp.broadcast_to(cells.varies[:, None], columns.shape)
        minor = columns < columns.max(axis=0, keepdims=True)
        zero = at_edges(columns, cells)[0] & minor & used & traits.edges
        inside = used & ~zero
        x = jnp.where(inside, columns, 1)
        total = jnp.where(inside, x, 0).sum(axis=0, keepdims=True)
        logs = jnp.log(jnp.maximum(x, jnp.finfo(x.dtype).tiny))
        logs -= jnp.log(jnp.maximum(total, jnp.finfo(x.dtype).tiny))
        if traits.ties:
            logs += mean_log_shift(half_widths(x, cells.step) / x)
        parts = jnp.where(inside, logs, 0)
        return Logs(parts[None], -parts.sum(axis=0), zero)

    def edge_cells(self, shapes: Array, cells: Cells) -> tuple[Array, Array]:
        """Return each part against the rest.

        The product of these integrals is exact for one zero, and for several in narrow cells.
        Otherwise it is a lower bound.
        """
        return against_the_rest(shapes[:, 0]), edge_widths(cells)[:, 0]

    def free_to_vary(self, columns: Array) -> Array:
        """Leave out the largest part, which is one less the others."""
        return jnp.arange(len(columns))[:, None] != columns.argmax(axis=0, keepdims=True)

    def shares(self, parts: Array, edges: Array | None) -> Array:
        """Return the composition."""
        return jnp.exp(parts) * (1 if edges is None else 1 - edges[None])

    def log_volume(self, cells: Cells, observed: Array | None) -> Array:
        """Return the log Jacobian of a simplex, which has one dimension fewer than parts."""
        return super().log_volume(cells, observed) * (
            1 - 1 / cells.varies.sum(dtype=cells.step.dtype)
        )

    def describe_constants(self, params: Array, cells: Cells) -> Array:
        """Give a part that is always zero the least shape."""
        return jnp.where(cells.varies, params, MIN_SHAPE)

    def sample(self, key: Array, params: Array, total_count: Array | None) -> Array:
        """Draw one row from each of the components in `params`."""
        refuse_total_count(self, total_count)
        return dirichlet(key, params)
