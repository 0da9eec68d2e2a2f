"""Rounded and missing values in the families whose whole row is one Dirichlet group.

Both add terms to the linear log-density, and complete rows of exact values are spared them.
"""

import abc
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.cells.geometry import averaging_gap
from betajax.cells.levels import has_narrow_component
from betajax.data.batch import DataFlags
from betajax.families.core.continuous import ContinuousFamily, Natural
from betajax.families.core.continuous_encoder import ContinuousEncoder
from betajax.families.core.costs import ContinuousCosts
from betajax.families.core.marked_rows import zero_unless
from betajax.families.protocols import Costs, ExactStep, GradientStep
from betajax.runtime.arrays import dot, normalise
from betajax.runtime.tracing import AnyArray, PyTree
from betajax.special.gamma import lgamma


class Slopes(NamedTuple):
    """How much the log-density changes over one standard deviation of each value in its cell.

    For shapes a, that is `own`·a − `common`·Σ(`mix`·a) − `constant`. All fields are (P, B).
    """

    own: Array
    common: Array
    mix: Array
    constant: Array


class JointFeatures(NamedTuple):
    """A block that has rounded or missing values."""

    linear: Array
    points: Array  # Linear features in which no recorded value is left out, for starts.
    missing: Array | None  # (P, B): the parts that were not recorded.
    absent: Array | None  # (P, B): the parts that `linear` leaves out.
    slopes: Slopes | None
    wide_cells: PyTree = None  # What the family needs to integrate over absent parts.


class JointEncoder(ContinuousEncoder):
    """Reads each row as one group of parts."""

    @abc.abstractmethod
    def impute(self, parts: Array, missing: Array, means: Array) -> Array:
        """Complete `parts`, (P, B), whose `missing` ones have these `means`, (P, 1)."""

    def completed(self, features: PyTree, weights: Array, encoding: Encoding) -> Array:
        """Return linear features with a rough value for every part."""
        if not isinstance(features, JointFeatures):
            return features
        if features.missing is None:
            return features.points
        logs, edges, _ = self.split(features.points, encoding)
        in_use, seen = self.layout.parts_in_use(encoding.cells).T, ~features.missing
        parts = jnp.where(in_use, self.parts(logs, edges)[0], 0)
        eps = np.finfo(parts.dtype).eps
        sums, counts = (dot(jnp.where(seen, each, 0), weights) for each in (parts, 1 + 0 * parts))
        means = normalise(jnp.where(in_use[:, 0], (sums + eps) / (counts + eps), 0))[:, None]
        filled = jnp.log(jnp.maximum(self.impute(parts, features.missing, means), eps))
        return features.points.at[: len(parts)].set(jnp.where(seen.all(axis=0), logs[0], filled))

    def embed(self, features: PyTree, weights: Array, encoding: Encoding) -> Array:
        """Embed the completed rows."""
        return super().embed(self.completed(features, weights, encoding), weights, encoding)


class JointCosts(ContinuousCosts):
    """Charges as for complete rows."""

    def curvature(self, features: PyTree, responsibilities: Array) -> PyTree:
        """Count the rows."""
        linear = features.linear if isinstance(features, JointFeatures) else features
        return super().curvature(linear, responsibilities)


class JointTerms(NamedTuple):
    """The `linear` coefficients, and the shapes in use, (K, P), and a table for the other terms."""

    linear: tuple[Array, Array]
    shapes: Array
    table: PyTree


class JointFamily(ContinuousFamily):
    """A family of one group, with the probability of a rounded cell to second order."""

    encoder: ClassVar[JointEncoder]

    @abc.abstractmethod
    def log_pooling(self, absent: Array, present: Array) -> Array:
        """Return what absent parts add besides their own lgamma, given both sums of shapes."""

    def coefficients(self, natural: Natural, encoding: Encoding) -> PyTree:
        """Add the shapes to the linear coefficients, unless the rows are plain."""
        linear, shapes = super().coefficients(natural, encoding), natural.parts[:, 0]
        if encoding.flags.is_linear:
            return linear
        return JointTerms(linear, shapes, self.tabulate(shapes, encoding))

    def tabulate(self, shapes: Array, encoding: Encoding) -> PyTree:
        """Do the work that `corrections` would otherwise repeat for every block."""
        return None

    def log_densities(self, coefficients: PyTree, features: PyTree) -> Array:
        """Return the log-densities less the offset, (K, B). A cell has its mean density."""
        if not isinstance(features, JointFeatures):
            return super().log_densities(coefficients, features)
        linear = super().log_densities(coefficients.linear, features.linear)
        return linear + self.corrections(coefficients.shapes, coefficients.table, features, linear)

    def pull_back(self, coefficients: PyTree, features: PyTree, responsibilities: Array) -> PyTree:
        """Return the weighted sums of the features, and the gradient of the other terms."""
        if not isinstance(features, JointFeatures):
            return super().pull_back(coefficients, features, responsibilities)
        linear = super().pull_back(coefficients.linear, features.linear, responsibilities)
        _, backwards = jax.vjp(
            lambda shapes, table: self.corrections(shapes, table, features, responsibilities),
            *coefficients[1:],
        )
        return JointTerms(linear, *backwards(responsibilities))

    def total_log_density(self, coefficients: PyTree, gradient: PyTree, weighted: Array) -> Array:
        """Sum the `weighted` log-densities, unless they are linear."""
        if isinstance(coefficients, JointTerms):
            return weighted.sum()
        return super().total_log_density(coefficients, gradient, weighted)

    def corrections(
        self, shapes: Array, table: PyTree, features: JointFeatures, like: Array
    ) -> Array:
        """Return the terms that are not linear in the shapes, (K, B)."""
        total = jnp.zeros_like(like)
        if (slopes := features.slopes) is not None:
            total += zero_unless(slopes.own.any(), lambda: _gaps(shapes, slopes), like)
        if (absent := features.absent) is not None:
            total += zero_unless(absent.any(), lambda: self._log_margin(shapes, absent), like)
        return total

    def _log_margin(self, shapes: Array, absent: Array) -> Array:
        """Return what turns the normaliser into that of a row's margin, (K, B)."""
        incomplete, marks = absent.any(axis=0, keepdims=True), absent.astype(shapes.dtype)
        pooled = jnp.where(incomplete, dot(shapes, marks), 1)
        own = dot(lgamma(jnp.where(shapes > 0, shapes, 1)), marks)
        return jnp.where(incomplete, own + self.log_pooling(pooled, dot(shapes, 1 - marks)), 0)

    def start(
        self, features: PyTree, responsibilities: Array, weights: Array, encoding: Encoding
    ) -> Array:
        """Match the moments of the completed rows."""
        completed = self.encoder.completed(features, weights, encoding)
        return super().start(completed, responsibilities, weights, encoding)

    def step_rule_for(self, flags: DataFlags) -> ExactStep:
        """Check the step where the statistics are the gradient of an approximation."""
        return GradientStep() if flags.ties or flags.wide else self.step_rule

    def pools_columns(self) -> bool:
        """Deny it, since the shapes of a row's columns are fitted together."""
        return False

    def unresolved_columns(self, params: AnyArray, cells: Cells) -> AnyArray:
        """Tell in which rounded columns some component is only a few steps wide."""
        return has_narrow_component(self.marginal_shapes(params), cells)

    def costs(self, params: Array, encoding: Encoding) -> Costs:
        """Charge by the expected Fisher information."""
        return JointCosts(self, params, encoding)


def _gaps(shapes: Array, slopes: Slopes) -> Array:
    """Return the log of each cell's mean density, less its mean log-density, (K, B)."""
    shared = dot(shapes, slopes.mix)[:, None] * slopes.common[None] + slopes.constant[None]
    return averaging_gap(shapes[..., None] * slopes.own[None] - shared)
