"""Independent Beta distributions, one a column."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.blocks import FILLER
from betajax.cells import Cells, Encoding, at_edges, edge_widths, half_widths, mean_log_shift
from betajax.families.base import Rule
from betajax.families.continuous import ContinuousFamily, Logs, refuse_total_count
from betajax.tracing import AnyArray

_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(8)


class Beta(ContinuousFamily):
    """Columns in [0, 1] that are independent Beta(a, b) variables within a component.

    `params` has shape (K, d, 2). Exact zeros and ones are censored, and NaN entries are left out.
    """

    paired = True
    takes_gaps = True

    def rules(self, x: AnyArray, cells: Cells) -> list[Rule]:
        """Refuse values outside the bounds."""
        return [self.range_rule(x, cells)]

    def _classify(self, columns: Array, encoding: Encoding) -> tuple[Array, Array, Array]:
        """Tell which values are observed, (d, B), at an edge, (d, 2, B), and inside, (d, B)."""
        cells, traits = encoding
        observed = jnp.broadcast_to(cells.varies[:, None], columns.shape)
        if traits.gaps:
            observed &= ~jnp.isnan(columns)
        lower, upper = (side & observed & traits.edges for side in at_edges(columns, cells))
        return observed, jnp.stack([lower, upper], axis=1), observed & ~lower & ~upper

    def logs(self, columns: Array, encoding: Encoding) -> Logs:
        """Return log x and log(1 − x)."""
        observed, edges, inside = self._classify(columns, encoding)
        x = jnp.where(inside, columns, FILLER)
        sides = [jnp.log(x), jnp.log1p(-x)]
        if encoding.traits.ties:
            half = half_widths(x, encoding.cells.step)
            sides = [sides[0] + mean_log_shift(half / x), sides[1] + mean_log_shift(half / (1 - x))]
        parts = jnp.stack([jnp.where(inside, side, 0) for side in sides], axis=1)
        return Logs(parts, -parts.sum(axis=(0, 1)), edges.reshape(-1, x.shape[1]), observed)

    def edge_cells(self, shapes: Array, cells: Cells) -> tuple[Array, Array]:
        """Return (a, b) for each lower edge and (b, a) for each upper one."""
        pairs = jnp.stack([shapes, shapes[..., ::-1]], axis=2)
        return pairs.reshape(len(shapes), -1, 2), edge_widths(cells).ravel()

    def shares(self, parts: Array, edges: Array | None) -> Array:
        """Return x and 1 − x."""
        return jnp.exp(parts) * (1 if edges is None else 1 - edges.reshape(parts.shape))

    def cell_correction(self, params: Array, x: Array, encoding: Encoding) -> Array:
        """Integrate each column's density over its cells by Gauss–Legendre quadrature.

        A fitted component is never much narrower than a cell, so eight nodes are ample.
        """
        inside = self._classify(x.T, encoding)[2]
        columns = jnp.where(inside, x.T, FILLER)
        halves = inside * half_widths(columns, encoding.cells.step)
        nodes, node_weights = (v.astype(x.dtype)[:, None] for v in (_NODES, _NODE_WEIGHTS / 2))

        def add_column(total: Array, column: tuple[Array, Array, Array]) -> tuple[Array, None]:
            values, half, shapes = column
            a, b = shapes.T[..., None, None] - 1
            moves = nodes * half
            ratios = a * jnp.log1p(moves / values) + b * jnp.log1p(-moves / (1 - values))
            return total + jax.nn.logsumexp(ratios + jnp.log(node_weights), axis=1), None

        zeros = jnp.zeros((len(params), len(x)), x.dtype)
        return jax.lax.scan(add_column, zeros, (columns, halves, params.swapaxes(0, 1)))[0]

    def describe_constants(self, params: Array, cells: Cells) -> Array:
        """Give every component the same narrow Beta for a constant column."""
        return jnp.where(cells.varies[:, None], params, cells.constant)

    def advice(self, params: np.ndarray, cells: Cells) -> str:
        """Point fractions k/n with small, varying n to their own model."""
        # Such a column has piles at both edges, whose cells are wider than its typical step.
        piles = (cells.reach > 0.75 * cells.step[:, None]) & (cells.reach < 0.13)
        fractions = piles.all(axis=1) & (cells.reach.min(axis=1) > 1e-4) & (cells.step > 0)
        found = np.argwhere(fractions & (params.max(axis=-1) < 0.25))
        if len(found) == 0:
            return ""
        return (
            f"Component {found[0, 0]} only describes the exact zeros and ones of column "
            f"{found[0, 1]}. If the values are fractions k/n with small n, give the counts to "
            "BetaBinomialMixture instead."
        )

    def sample(self, key: Array, params: Array, total_count: Array | None) -> Array:
        """Draw one row from each of the components in `params`."""
        refuse_total_count(self, total_count)
        return jnp.exp(self.draw_log_parts(key, params)[..., 0])
