"""The likelihood and the M-step of the continuous families.

A log-density is linear in the features of its row, so an E-step is two matrix products.
"""

import abc
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.cells.geometry import classify, half_widths
from betajax.families.core.continuous_encoder import ContinuousEncoder
from betajax.families.core.costs import Curvature, GroupCosts
from betajax.families.core.groups import GroupedFamily
from betajax.families.core.layouts import fitted_groups
from betajax.families.core.shapes import (
    Information,
    borrow_moments,
    information,
    is_collapsed,
    match_moments,
    solve_shapes,
)
from betajax.families.protocols import Costs, Prior
from betajax.runtime.arrays import dot, where_leading
from betajax.special import betaln, log_betainc
from betajax.special.gamma import log_normaliser

_log_normaliser = jax.jit(log_normaliser)  # An EM step needs it three times, and traces it once.
_NODES, _NODE_WEIGHTS = np.polynomial.legendre.leggauss(8)


class Natural(NamedTuple):
    """The shapes, (K, G, P), and −log B of each group, (K, G).

    As statistics, the same fields hold the sums of log u and the rows behind each group.
    """

    parts: Array
    groups: Array


class ContinuousFamily(GroupedFamily):
    """A family of rows in the unit cube that map to Dirichlet groups."""

    encoder: ClassVar[ContinuousEncoder]

    @abc.abstractmethod
    def edge_cells(self, shapes: Array, cells: Cells) -> tuple[Array, Array]:
        """Return the pairs (a, b), (K, E, 2), and widths c, (E,), of the edge terms B_c(a, b)."""

    def natural(self, params: Array, cells: Cells) -> Natural:
        """Return the shapes in use and their log normalisers."""
        shapes = self.layout.used_shapes(params, cells)
        return Natural(shapes, -_log_normaliser(shapes))

    def coefficients(self, natural: Natural, encoding: Encoding) -> tuple[Array, Array]:
        """Return the matrix, (K, F), and the intercepts, (K,), that act on the features."""
        columns = [natural.parts.reshape(len(natural.parts), -1)]
        if encoding.flags.edges:
            pairs, widths = self.edge_cells(natural.parts, encoding.cells)
            a, b = jnp.moveaxis(jnp.where(pairs > 0, pairs, 1), -1, 0)
            # Its gradient is the expected logarithm of a censored value, which EM needs.
            columns.append(log_betainc(a, b, widths[None]) + betaln(a, b) - jnp.log(widths)[None])
        if encoding.flags.missing:
            return jnp.hstack([*columns, natural.groups]), jnp.zeros_like(natural.groups[:, 0])
        return jnp.hstack(columns), natural.groups.sum(axis=1)

    def log_densities(self, coefficients: tuple[Array, Array], features: Array) -> Array:
        """Return the log-densities less the offset, (K, B)."""
        matrix, intercepts = coefficients
        return jnp.matmul(matrix, features, precision="highest") + intercepts[:, None]

    def pull_back(
        self, coefficients: tuple[Array, Array], features: Array, responsibilities: Array
    ) -> tuple[Array, Array]:
        """Return the weighted sums of the features, (K, F), and of the rows, (K,)."""
        # For one column and a few components, XLA's matrix product is mostly overhead.
        if len(features) == 2 and 1 < len(responsibilities) <= 4 and features.dtype == jnp.float64:
            return (responsibilities[:, None] * features[None]).sum(axis=-1), responsibilities.sum(
                axis=1
            )
        return super().pull_back(coefficients, features, responsibilities)

    def maximise(self, params: Array, sums: Natural, cells: Cells, prior: Prior) -> Array:
        """Solve for the shapes of each group that has rows enough. The others keep theirs."""
        return self._solve(params, sums, fitted_groups(sums.groups), cells, prior)

    def rows_behind(self, sums: Natural) -> Array:
        """Return the rows that have a value in each group, (K, G)."""
        return sums.groups

    def pool(self, params: Array, sums: Natural, cells: Cells, prior: Prior) -> Array:
        """Give the groups that are not fitted the shapes of their whole column."""
        pooled = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf.sum(axis=0), leaf.shape), sums)
        return self._solve(params, pooled, ~fitted_groups(sums.groups), cells, prior)

    def _solve(
        self, params: Array, sums: Natural, wanted: Array, cells: Cells, prior: Prior
    ) -> Array:
        has_rows = wanted & (sums.groups > float(np.finfo(params.dtype).tiny) ** 0.25)
        n = jnp.where(has_rows, sums.groups, 1)
        shapes = jnp.where(has_rows[..., None], self.layout.used_shapes(params, cells), 0)
        solve = jax.vmap(jax.vmap(solve_shapes))
        solved = solve(shapes, sums.parts / n[..., None], prior.shape / n, prior.rate / n)
        return self.layout.ungroup(jnp.where(shapes > 0, solved, self.layout.groups(params)))

    def start(
        self, features: Array, responsibilities: Array, weights: Array, encoding: Encoding
    ) -> Array:
        """Match the means and the variances of u."""
        logs, edges, observed = self.encoder.split(features, encoding)
        parts = where_leading(
            self.layout.parts_in_use(encoding.cells), self.encoder.parts(logs, edges), 0
        )
        sets = jnp.vstack([responsibilities, weights])
        if observed is None:
            counts = sets.sum(axis=1, keepdims=True)
        else:
            counts, parts = dot(sets, observed.T), parts * observed[:, None]
        squares = parts**2
        if encoding.flags.ties:
            # A cell's mean logarithms fall short of a composition in proportion to its variance.
            shortfall = jnp.maximum(1 - parts.sum(axis=1, keepdims=True), 0)
            squares += 2 * shortfall * parts * (1 - parts) / (parts.shape[1] - 1)
        powers = jnp.stack([parts, squares])
        first, second = jnp.einsum("kb,mgpb->mkgp", sets, powers, precision="highest")
        moments = counts, first, second
        if observed is not None:
            moments = borrow_moments(*moments)
        return self.layout.ungroup(match_moments(*moments))

    def collapsed(self, params: Array, cells: Cells) -> Array:
        """Tell which components have a group at the limit of concentration, or no data to fit."""
        all_constant = (self.layout.parts_in_use(cells).sum(axis=1) < 2).all()
        return is_collapsed(self.layout.used_shapes(params, cells)).any(axis=1) | all_constant

    def costs(self, params: Array, encoding: Encoding) -> Costs:
        """Charge by the expected Fisher information."""
        return ContinuousCosts(self, params, encoding)


class ContinuousCosts(GroupCosts):
    """The costs of a `ContinuousFamily`."""

    def cell_correction(self, x: Array) -> Array:
        """Integrate each column's marginal density over its cells by Gauss–Legendre quadrature.

        That is exact for independent columns, and close for others. A fitted component is never
        much narrower than a cell, so eight nodes are ample.
        """
        encoding = self.encoding
        inside = classify(x.T, encoding)[2] & self.family.encoder.free_to_vary(x.T)
        columns = jnp.where(inside, x.T, self.family.encoder.padding)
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

        zeros = jnp.zeros((len(self.params), len(x)), x.dtype)
        margins = self.family.marginal_shapes(self.params).swapaxes(0, 1)
        by_column = columns[:, None, None], halves[:, None, None], margins
        return jax.lax.scan(add_column, zeros, by_column)[0]

    def curvature(self, features: Array, responsibilities: Array) -> Curvature:
        """Count the rows behind each group. A column of zeros and ones shows only its mean."""
        parts, edges, observed = self.family.encoder.split(features, self.encoding)
        observed = jnp.ones_like(parts[:, 0]) if observed is None else observed
        inner = observed
        if edges is not None and self.family.layout.paired:
            inner = observed - edges.reshape(parts.shape).sum(axis=1)
        return Curvature(dot(responsibilities, observed.T), dot(responsibilities, inner.T))

    def information(self, shapes: Array, curvature: Curvature, ridge: Array) -> Information:
        """Return the Fisher information of the observed rows."""
        n = curvature.observed
        scaled = jnp.pad(ridge * shapes**2 / n[..., None], ((0, 0), (0, 0), (0, 1)))
        variances, total_variance, slack = information(shapes, scaled)
        return Information(variances / n[..., None], total_variance / n, slack / n)
