"""The likelihood and the M-step of the continuous families.

A log-density is linear in the features of its row, so an E-step is two matrix products.
"""

import abc
import functools
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.families.core.continuous_encoder import ContinuousEncoder
from betajax.families.core.costs import ContinuousCosts
from betajax.families.core.edge_integral import log_edge_integral
from betajax.families.core.groups import GroupedFamily
from betajax.families.core.layouts import fitted_groups
from betajax.families.core.shapes import borrow_moments, is_collapsed, match_moments, solve_shapes
from betajax.families.protocols import Costs, Prior
from betajax.runtime.arrays import dot, where_leading
from betajax.runtime.tracing import PyTree
from betajax.special.gamma import log_normaliser

_log_normaliser = jax.jit(log_normaliser)  # An EM step needs it three times, and traces it once.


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
            columns.append(self._edge_terms(natural.parts, encoding))
        if self.encoder.marks_missing(encoding.flags):
            return jnp.hstack([*columns, natural.groups]), jnp.zeros_like(natural.groups[:, 0])
        return jnp.hstack(columns), natural.groups.sum(axis=1)

    def _edge_terms(self, shapes: Array, encoding: Encoding) -> Array:
        """Return the log of the kernel's mean over each edge cell, (K, E).

        Its gradient is the expected logarithm of a censored value, which EM needs.
        """
        pairs, widths = self.edge_cells(shapes, jax.lax.stop_gradient(encoding.cells))

        def integrate() -> Array:
            a, b = jnp.moveaxis(jnp.where(pairs > 0, pairs, 1), -1, 0)
            return log_edge_integral(a, b, widths[None]) - jnp.log(widths)[None]

        if not encoding.flags.edges_in_cells:
            return integrate()
        used = (encoding.cells.reach > 0).any()
        return jax.lax.cond(used, integrate, lambda: jnp.zeros_like(pairs[..., 0]))

    def log_densities(self, coefficients: tuple[Array, Array], features: Array) -> Array:
        """Return the log-densities less the offset, (K, B)."""
        matrix, intercepts = coefficients
        return jnp.matmul(matrix, features, precision="highest") + intercepts[:, None]

    def pull_back(
        self, coefficients: tuple[Array, Array], features: Array, responsibilities: Array
    ) -> tuple[Array, Array]:
        """Return the weighted sums of the features, (K, F), and of the rows, (K,)."""
        # For one column and a few components, or a few rows, XLA's product is mostly overhead.
        thin = len(features) == 2 and 1 < len(responsibilities) <= 4
        if (
            thin or len(features) * responsibilities.size <= 6000
        ) and features.dtype == jnp.float64:
            sums = (responsibilities[:, None] * features[None]).sum(axis=-1)
            return sums, responsibilities.sum(axis=1)
        return super().pull_back(coefficients, features, responsibilities)

    def total_log_density(self, coefficients: PyTree, gradient: PyTree, _: Array) -> Array:
        """Use that the log-densities are linear in the coefficients."""
        products = ((c * g).sum() for c, g in zip(coefficients, gradient, strict=True))
        return functools.reduce(jnp.add, products)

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
