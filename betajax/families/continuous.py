"""The core of the continuous families: Dirichlet groups after a change of variable u(x).

A log-density is linear in the features of its row, so an E-step is two matrix products. The
features are log u, then the edge indicators if there are edges, then the indicators of the observed
groups if there are gaps.
"""

import abc
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.blocks import FILLER
from betajax.cells import (
    Cells,
    Encoding,
    Traits,
    at_edges,
    half_widths,
    measure_cells,
    scaling_error,
    surprise,
)
from betajax.families.base import Family, Prior, Rule, standardise
from betajax.families.grouped import Curvature, GroupedFamily
from betajax.families.shapes import Information, information, is_collapsed, solve_shapes
from betajax.simplex import dot
from betajax.special import betaln, log_betainc
from betajax.special.gamma import log_normaliser
from betajax.tracing import AnyArray, is_traced, may_hold, where_leading

_log_normaliser = jax.jit(log_normaliser)  # An EM step needs it three times, and traces it once.
_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(8)


class Natural(NamedTuple):
    """The shapes, (K, G, P), and −log B of each group, (K, G).

    As statistics, the same fields hold the sums of log u and the rows behind each group.
    """

    parts: Array
    groups: Array


class Logs(NamedTuple):
    """A block of B rows after the change of variable.

    Attributes
    ----------
    parts : (G, P, B)
        The mean of log u over each row's cell.
    offset : (B,)
        The part of the log-density that has no parameter, on the unit scale.
    edges : (E, B)
        How much of each term of `edge_cells` a row takes.
    observed : (G, B), optional
        Whether each group is there.
    """

    parts: Array
    offset: Array
    edges: Array
    observed: Array | None = None


class ContinuousFamily(GroupedFamily):
    """A family of rows in the unit cube that map to Dirichlet groups."""

    @abc.abstractmethod
    def logs(self, columns: Array, encoding: Encoding) -> Logs:
        """Change the variables of `columns`, (d, B)."""

    @abc.abstractmethod
    def edge_cells(self, shapes: Array, cells: Cells) -> tuple[Array, Array]:
        """Return the pairs (a, b), (K, E, 2), and widths c, (E,), of the edge terms B_c(a, b)."""

    @abc.abstractmethod
    def shares(self, parts: Array, edges: Array | None) -> Array:
        """Recover u, (G, P, B), from the features, with 0 for censored parts."""

    def log_volume(self, cells: Cells, observed: Array | None) -> Array:
        """Return the log Jacobian of the map from the unit scale to the user's."""
        log_spans = jnp.where(cells.varies, jnp.log(cells.span), 0)
        return log_spans.sum() if observed is None else dot(log_spans, observed)

    def rules(self, x: AnyArray, cells: Cells) -> list[Rule]:
        """Refuse values outside the bounds, and NaN."""
        remedy = "Drop or fill in those rows, or use the Beta family, which leaves gaps out."
        return [
            self.range_rule(x, cells),
            Rule(x != x, f"but {type(self).__name__} cannot handle missing values. {remedy}"),
        ]

    def range_rule(self, x: AnyArray, cells: Cells) -> Rule:
        """Refuse values outside the bounds, and suggest bounds that would hold them."""
        slack = scaling_error(x.dtype)
        broken = (x < -slack) | (x > 1 + slack)
        if is_traced(broken) or not broken.any():
            return Rule(broken, "")
        if np.isinf(x[broken][0]):
            return Rule(broken, "which is infinite. Remove it, or replace it by a finite value.")
        values = (x * cells.span + cells.low)[np.isfinite(x)]
        low, high = cells.bounds[np.argwhere(broken)[0, 1]]
        percentages = values.min() >= 0 and 1.5 < values.max() <= 100 and high < 100
        advice = "bounds=(0, 100) for percentages" if percentages else "bounds=(low, high)"
        return Rule(
            broken,
            f"which is outside [{low:g}, {high:g}]. The data range from {values.min():g} to "
            f"{values.max():g}. Pass {advice} if the range is known, or rescale the columns, for "
            "example with sklearn.preprocessing.MinMaxScaler(clip=True).",
        )

    def unclean_rules(self, x: AnyArray, cells: Cells) -> list[Rule]:
        """Refuse edge values and gaps."""
        lower, upper = at_edges(x.T, cells)
        return [Rule((lower | upper).T | (x != x), "but clean=True rules out edges and gaps.")]

    def find_cells(
        self, x: AnyArray, weights: AnyArray | None, cells: Cells, resolution: AnyArray | None
    ) -> Cells:
        """Find each column's step and edge cells, and the columns that never vary."""
        return measure_cells(x, weights, cells, resolution)

    def find_traits(self, x: AnyArray, cells: Cells) -> Traits:
        """Look for edge values, gaps and steps."""
        if is_traced(x, cells):
            return Traits(edges=True, gaps=self.takes_gaps, ties=True)
        extremes = np.array([x.min(), x.max()])
        gaps = bool(np.isnan(extremes).any())
        # Two scalars rule edges out far more quickly than a look at every value.
        suspect = gaps or np.any(at_edges(np.tile(extremes, (x.shape[1], 1)), cells))
        edges = suspect and any(side.any() for side in at_edges(x.T, cells))
        return Traits(edges=bool(edges), gaps=gaps, ties=may_hold(cells.step > 0))

    def features(self, x: Array, encoding: Encoding) -> tuple[Array, Array]:
        """Return the features, (F, B), and the offsets, (B,)."""
        cells, traits = encoding
        logs = self.logs(x.T, encoding)
        rows = [logs.parts.reshape(-1, len(x))]
        observed = logs.observed if traits.gaps else None
        observed = None if observed is None else observed.astype(x.dtype)
        if traits.edges:
            rows.append(logs.edges.astype(x.dtype))
        if observed is not None:
            rows.append(observed)
        offset = logs.offset - self.log_volume(cells, observed)
        return jnp.concatenate(rows), offset - surprise(x.T, cells) if traits.constants else offset

    def _split(
        self, features: Array, encoding: Encoding
    ) -> tuple[Array, Array | None, Array | None]:
        """Undo the stacking in `features`."""
        n_groups, n_parts = self.layout(len(encoding.cells.step))
        parts, rest = jnp.split(features, [n_groups * n_parts])
        edges, observed = jnp.split(rest, [len(rest) - n_groups * encoding.traits.gaps])
        return (
            parts.reshape(n_groups, n_parts, -1),
            edges if encoding.traits.edges else None,
            observed if encoding.traits.gaps else None,
        )

    def natural(self, params: Array, cells: Cells) -> Natural:
        """Return the shapes in use and their log normalisers."""
        shapes = self.used_shapes(params, cells)
        return Natural(shapes, -_log_normaliser(shapes))

    def coefficients(self, natural: Natural, encoding: Encoding) -> tuple[Array, Array]:
        """Return the matrix, (K, F), and the intercepts, (K,), that act on the features."""
        columns = [natural.parts.reshape(len(natural.parts), -1)]
        if encoding.traits.edges:
            pairs, widths = self.edge_cells(natural.parts, encoding.cells)
            a, b = jnp.moveaxis(jnp.where(pairs > 0, pairs, 1), -1, 0)
            # Its gradient is the expected logarithm of a censored value, which EM needs.
            columns.append(log_betainc(a, b, widths[None]) + betaln(a, b) - jnp.log(widths)[None])
        if encoding.traits.gaps:
            return jnp.hstack([*columns, natural.groups]), jnp.zeros_like(natural.groups[:, 0])
        return jnp.hstack(columns), natural.groups.sum(axis=1)

    def log_densities(self, coefficients: tuple[Array, Array], features: Array) -> Array:
        """Return the log-densities less the offset, (K, B)."""
        matrix, intercepts = coefficients
        return jnp.matmul(matrix, features, precision="highest") + intercepts[:, None]

    def pull_back(
        self, coefficients: tuple[Array, Array], features: Array, members: Array
    ) -> tuple[Array, Array]:
        """Return the weighted sums of the features, (K, F), and of the rows, (K,)."""
        # For one column and a few components, XLA's matrix product is mostly overhead.
        if len(features) == 2 and 1 < len(members) <= 4 and features.dtype == jnp.float64:
            return (members[:, None] * features[None]).sum(axis=-1), members.sum(axis=1)
        return super().pull_back(coefficients, features, members)

    def free_to_vary(self, columns: Array) -> Array | bool:
        """Tell which values of `columns`, (d, B), are not settled by the rest of their row."""
        return True

    def cell_correction(self, params: Array, x: Array, encoding: Encoding) -> Array:
        """Integrate each column's marginal density over its cells by Gauss–Legendre quadrature.

        That is exact for independent columns, and close for others. A fitted component is never
        much narrower than a cell, so eight nodes are ample.
        """
        inside = classify(x.T, encoding)[2] & self.free_to_vary(x.T)
        columns = jnp.where(inside, x.T, FILLER)
        halves = jnp.where(inside, half_widths(columns, encoding.cells.step), 0)
        nodes, node_weights = (
            v.astype(x.dtype)[None, :, None] for v in (_NODES, _NODE_WEIGHTS / 2)
        )

        def add_column(total: Array, column: tuple[Array, Array, Array]) -> tuple[Array, None]:
            values, half, shapes = column
            a, b = shapes.T[..., None, None] - 1
            moves = nodes * half
            ratios = a * jnp.log1p(moves / values) + b * jnp.log1p(-moves / (1 - values))
            return total + jax.nn.logsumexp(ratios + jnp.log(node_weights), axis=1), None

        zeros = jnp.zeros((len(params), len(x)), x.dtype)
        margins = self.marginal_shapes(params).swapaxes(0, 1)
        by_column = columns[:, None, None], halves[:, None, None], margins
        return jax.lax.scan(add_column, zeros, by_column)[0]

    def maximise(self, params: Array, sums: Natural, cells: Cells, prior: Prior) -> Array:
        """Solve for the shapes of each group that has rows enough. The others keep theirs."""
        return self._solve(params, sums, self.own_groups(sums.groups), cells, prior)

    def rows_behind(self, sums: Natural) -> Array:
        """Return the rows that have a value in each group, (K, G)."""
        return sums.groups

    def pool(self, params: Array, sums: Natural, cells: Cells, prior: Prior) -> Array:
        """Give the groups that are not fitted the shapes of their whole column."""
        pooled = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf.sum(axis=0), leaf.shape), sums)
        return self._solve(params, pooled, ~self.own_groups(sums.groups), cells, prior)

    def _solve(
        self, params: Array, sums: Natural, wanted: Array, cells: Cells, prior: Prior
    ) -> Array:
        has_rows = wanted & (sums.groups > float(np.finfo(params.dtype).tiny) ** 0.25)
        n = jnp.where(has_rows, sums.groups, 1)
        shapes = jnp.where(has_rows[..., None], self.used_shapes(params, cells), 0)
        solve = jax.vmap(jax.vmap(solve_shapes))
        solved = solve(shapes, sums.parts / n[..., None], prior.shape / n, prior.rate / n)
        return self.ungroup(jnp.where(shapes > 0, solved, self.groups(params)))

    def start(self, features: Array, members: Array, weights: Array, encoding: Encoding) -> Array:
        """Match the means and the variances of u."""
        parts, edges, observed = self._split(features, encoding)
        shares = where_leading(self.parts_in_use(encoding.cells), self.shares(parts, edges), 0)
        sets = jnp.vstack([members, weights])
        if observed is None:
            counts = sets.sum(axis=1, keepdims=True)
        else:
            counts, shares = dot(sets, observed.T), shares * observed[:, None]
        squares = shares**2
        if encoding.traits.ties:
            # A cell's mean logarithms fall short of a composition in proportion to its variance.
            shortfall = jnp.maximum(1 - shares.sum(axis=1, keepdims=True), 0)
            squares += 2 * shortfall * shares * (1 - shares) / (shares.shape[1] - 1)
        powers = jnp.stack([shares, squares])
        first, second = jnp.einsum("kb,mgpb->mkgp", sets, powers, precision="highest")
        moments = counts, first, second
        if observed is not None:
            moments = self.borrow_moments(*moments)
        return self.match_moments(*moments)

    def embed(self, features: Array, weights: Array, encoding: Encoding) -> Array:
        """Return standardised square roots of u, whose spread hardly depends on their mean."""
        parts, edges, observed = self._split(features, encoding)
        # In a bin, the mean of an edge indicator can round to just above 1.
        roots = jnp.sqrt(jnp.maximum(self.shares(parts, edges), 0))
        roots = where_leading(self.parts_in_use(encoding.cells), roots, 0)
        points = roots[:, 0] - roots[:, 1] if self.paired else roots[0]
        return standardise(points, weights, observed)

    def lies_on_a_line(self, cells: Cells) -> bool:
        """Tell whether a row is one pair of parts."""
        return self.layout(len(cells.step)) == (1, 2)

    def position(self, features: Array, encoding: Encoding) -> Array:
        """Order the rows by their logit, with edges and gaps in places of their own."""
        parts, edges, observed = self._split(features, encoding)
        logit = parts[0, 0] - parts[0, 1]
        place = 0.5 + 0.48 * logit / (8 + jnp.abs(logit))
        if edges is not None:
            place = jnp.where(edges[0] > 0, 0, jnp.where(edges[1] > 0, 1, place))
        return place if observed is None else jnp.where(observed[0] > 0, place, 0.01)

    def collapsed(self, params: Array, cells: Cells) -> Array:
        """Tell which components have a group at the limit of concentration, or no data to fit."""
        all_constant = (self.parts_in_use(cells).sum(axis=1) < 2).all()
        return is_collapsed(self.used_shapes(params, cells)).any(axis=1) | all_constant

    def curvature(
        self, params: Array, features: Array, members: Array, encoding: Encoding
    ) -> Curvature:
        """Count the rows behind each group. A column of zeros and ones shows only its mean."""
        parts, edges, observed = self._split(features, encoding)
        observed = jnp.ones_like(parts[:, 0]) if observed is None else observed
        inner = observed
        if edges is not None and self.paired:
            inner = observed - edges.reshape(parts.shape).sum(axis=1)
        return Curvature(dot(members, observed.T), dot(members, inner.T))

    def information(self, shapes: Array, curvature: Curvature, ridge: Array) -> Information:
        """Return the Fisher information of the observed rows."""
        n = curvature.observed
        scaled = jnp.pad(ridge * shapes**2 / n[..., None], ((0, 0), (0, 0), (0, 1)))
        variances, total_variance, slack = information(shapes, scaled)
        return Information(variances / n[..., None], total_variance / n, slack / n)


def classify(columns: Array, encoding: Encoding) -> tuple[Array, Array, Array]:
    """Tell which values are observed, (d, B), at an edge, (d, 2, B), and inside, (d, B)."""
    cells, traits = encoding
    observed = jnp.broadcast_to(cells.varies[:, None], columns.shape)
    if traits.gaps:
        observed &= ~jnp.isnan(columns)
    lower, upper = (side & observed & traits.edges for side in at_edges(columns, cells))
    return observed, jnp.stack([lower, upper], axis=1), observed & ~lower & ~upper


def refuse_total_count(family: Family, total_count: Array | None) -> None:
    """Raise `ValueError` if a continuous family is given a number of trials."""
    if total_count is not None:
        raise ValueError(f"total_count applies to count families, not to {family}.")
