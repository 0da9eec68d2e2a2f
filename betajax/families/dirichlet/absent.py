"""Compositions with structural zeros.

In a component, each part with a pile at 0 is absent with its own probability, given that some part
is present. The others follow the Dirichlet distribution of their shapes. A recorded zero is either
absent or small, so a row's likelihood is a sum over the ways to read its zeros.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.data.batch import DataFlags
from betajax.families.core.edge_integral import log_edge_integral
from betajax.families.core.joint import JointFeatures
from betajax.families.core.marked_rows import on_marked_rows
from betajax.families.dirichlet import lattice
from betajax.families.dirichlet.absent_moments import AbsentMoments
from betajax.families.dirichlet.readings import Absence
from betajax.families.inflated import NO_MASS, Inflated, WithMasses, masses_at_mode
from betajax.families.inflated.encoder import InflatedEncoder
from betajax.families.protocols import ExactStep, GradientStep
from betajax.runtime.arrays import dot, normalise
from betajax.runtime.tracing import AnyArray, PyTree, namespace
from betajax.special.gamma import digamma, lgamma, log_normaliser, log_rising

_UNLIKELY = 1e-5
"""A smaller probability that is found as a remainder is lost in rounding error."""


class AbsentFeatures(NamedTuple):
    """A block of B rows. The marks and the logarithms are (d, B)."""

    base: PyTree
    logs: Array  # Of each share. For a zero, that of its cell's width over the usual one.
    piled: Array  # The zeros that may be absent parts.
    small: Array  # The other zeros.
    pooled: Array  # The missing parts that share what the others leave.
    by_rounding: Array  # (B,): the log-density of that remainder as an error of rounding.


class _Terms(NamedTuple):
    """The coefficients. The arrays are (K, d)."""

    base: PyTree
    shapes: Array
    absent: Array  # The log probability that a part is absent.
    present: Array
    edges: Array  # The log of B_c(a, A − a)/Γ(a), for the cell of a zero.
    slopes: Array  # At most how fast that rises as the other shapes fall.
    rises: Array  # The log of Γ(A)/Γ(A − a).
    cells: Cells


class AbsentEncoder(InflatedEncoder):
    """Marks the zeros, which stay in the features of the base encoder."""

    def possible_piles(self, cells: Cells) -> AnyArray:
        """Keep only the piles at 0, since no other share is independent of the rest of its row."""
        xp = namespace(cells)
        widths = xp.where(cells.has_pile & (cells.piles[..., 0] == 0), cells.piles[..., 1], 0)
        widths = widths.max(axis=-1, keepdims=True)
        return xp.stack([0 * widths, widths], axis=-1)

    def flags_with_piles(self, flags: DataFlags) -> DataFlags:
        """Expect zeros."""
        return dataclasses.replace(flags, edges=True)

    def search_flags(self, encoding: Encoding) -> DataFlags | None:
        """Take the base encoder's shortcut."""
        return self.base.search_flags(encoding)

    def features(self, x: Array, encoding: Encoding) -> tuple[Any, Array]:
        """Return the base features, and what each value may stand for."""
        (base, offsets), logs = self.base.features(x, encoding), self.base.logs(x.T, encoding)
        cells, missing = encoding.cells, jnp.isnan(x.T) & encoding.flags.missing
        piled, pooled = (
            logs.edges & cells.has_pile[:, :1],
            missing & cells.varies[:, None] & ~logs.edges,
        )
        # Shares that were rounded separately leave a remainder even if no other part is present.
        variance = (x > 0).sum(axis=1, dtype=x.dtype) * cells.step.max() ** 2 / 12
        spread = jnp.sqrt(jnp.where(variance > 0, variance, 1))
        by_rounding = jax.scipy.stats.norm.logpdf(1 - jnp.nansum(x, axis=1), 0, spread)
        by_rounding = jnp.where(variance > 0, by_rounding, NO_MASS)
        small = logs.edges & ~piled
        return AbsentFeatures(base, logs.parts[0], piled, small, pooled, by_rounding), offsets

    def filled(self, features: AbsentFeatures, weights: Array, encoding: Encoding) -> Array:
        """Return linear features in which the piled zeros have their parts' usual shares."""
        base: Any = self.base
        logs, edges, _ = base.split(base.completed(features.base, weights, encoding), encoding)
        piled, eps = features.piled, np.finfo(weights.dtype).eps
        parts = jnp.where(encoding.cells.varies[:, None], base.parts(logs, edges)[0], 0)
        usual = (dot(parts, weights) + eps) / (dot((~piled).astype(eps.dtype), weights) + eps)
        added = jnp.where(piled, normalise(usual)[:, None], 0)
        parts = parts * (1 - added.sum(axis=0, keepdims=True)) + added
        return jnp.vstack([jnp.log(jnp.maximum(parts, eps**2)), jnp.where(piled, 0, edges)])

    def embed(self, features: Any, weights: Array, encoding: Encoding) -> Array:
        """Add a coordinate for each part, which sets its piled zeros apart."""
        points = self.base.embed(self.filled(features, weights, encoding), weights, encoding)
        return jnp.vstack([points, features.piled.astype(points.dtype)])


class AbsentParts(Inflated):
    """The form of `Dirichlet` with point masses. Its mass of a part is that of its absence."""

    moments = AbsentMoments

    @property
    def encoder(self) -> AbsentEncoder:
        """The base family's encoder, with the piled zeros marked."""
        return AbsentEncoder(self.base.encoder.name, self.base.encoder, self.dependent)

    def pass_cost(self, flags: DataFlags) -> float:
        """Allow for the several readings of a row with zeros."""
        return 4 * self.base.pass_cost(flags)

    def coefficients(self, natural: WithMasses, encoding: Encoding) -> Any:
        """Add the terms of a part that is absent, and of one that is small."""
        cells, shapes = jax.lax.stop_gradient(encoding.cells), natural.base.parts[:, 0]
        pairs, widths = self.base.edge_cells(natural.base.parts, cells)
        a, b = jnp.unstack(jnp.where(pairs > 0, pairs, 1), axis=-1)
        return _Terms(
            self.base.coefficients(natural.base, encoding),
            shapes,
            jnp.where(cells.has_pile[None, :, 0], natural.masses[..., 0], NO_MASS),
            natural.masses[..., -1],
            log_edge_integral(a, b, widths[None]) - lgamma(a),
            a * widths[None] / (a + 1 + b * widths[None]),
            log_rising(b, a),
            cells,
        )

    def log_densities(self, coefficients: Any, features: Any) -> Array:
        """Return the log-densities less the offset, (K, B). A zero has its cell's mean density."""
        terms, base, grid = coefficients, features.base, None
        if isinstance(base, JointFeatures):
            base, grid = base._replace(wide_cells=None), base.wide_cells
        total = self.base.log_densities(terms.base, base)
        change = dot(terms.present, (~(features.piled | features.pooled)).astype(total.dtype))
        rows = features._replace(base=None)
        change += _log_zeros(terms, rows, total)
        if getattr(base, "missing", None) is not None:
            incomplete = features.pooled.any(axis=0)
            change += on_marked_rows(lambda rows: _log_pooled(terms, rows), incomplete, rows, total)
        if grid is not None:
            absence = Absence(terms.absent, terms.present)
            on_grid = lattice.log_cell_densities(terms.shapes, grid, total, absence)
            on_grid += log_normaliser(terms.shapes)[:, None]
            change = jnp.where(grid.marked[None], on_grid, change)
        nothing = jnp.where(terms.cells.varies[None], terms.absent, 0).sum(axis=1, keepdims=True)
        return total + change - jnp.log(-jnp.expm1(jnp.minimum(nothing, -_UNLIKELY)))

    def step_rule_for(self, flags: DataFlags) -> ExactStep:
        """Check the step, since the statistics are the gradient of an approximation."""
        return GradientStep()

    def start(
        self, features: Any, responsibilities: Array, weights: Array, encoding: Encoding
    ) -> WithMasses:
        """Take all the piled zeros for absent parts, with one more row like the average."""
        filled = self.encoder.filled(features, weights, encoding)
        marks = jnp.stack([features.piled, ~features.piled], axis=-1).astype(weights.dtype)
        sets = responsibilities + normalise(weights)[None]
        counts = jnp.einsum("kb,dbm->kdm", sets, marks, precision="highest")
        base = self.base.start(filled, responsibilities, weights, encoding)
        return WithMasses(base, masses_at_mode(counts, encoding.cells))


def _log_zeros(terms: _Terms, rows: AbsentFeatures, like: Array) -> Array:
    """Return the log of the sum over the readings of the piled zeros, (K, B).

    It is relative to the base family's density, which takes them all for small shares. A reading in
    which the small ones have shapes that add up to s weighs Γ(R + s) times a factor for each zero,
    where R adds up the other shapes.
    """
    piled, small = (marks.astype(like.dtype) for marks in (rows.piled, rows.small))
    n_zeros = piled.sum(axis=0)
    # An absent part leaves more room for those that are small.
    all_absent = dot(terms.shapes, piled) * dot(terms.slopes, small)
    all_absent += dot(terms.absent - terms.edges, piled) - dot(terms.shapes, piled * rows.logs)
    several = on_marked_rows(lambda rows: _log_several(terms, rows), n_zeros > 1, rows, like)
    all_absent += jnp.where(n_zeros[None] > 1, several, -dot(terms.rises, piled))
    return jnp.where(n_zeros[None] > 0, jnp.logaddexp(all_absent, dot(terms.present, piled)), 0)


def _log_several(terms: _Terms, rows: AbsentFeatures) -> Array:
    """Return log Γ(R)/Γ(A), plus the log gain from the readings in which only some are absent.

    A tangent to log Γ, at the expected s, turns the sum over those into a product.
    """
    piled, small = (marks.astype(terms.shapes.dtype) for marks in (rows.piled, rows.small))
    a, rest, most = terms.shapes[..., None], dot(terms.shapes, 1 - piled), dot(terms.shapes, piled)

    def add_up(by_part: Array) -> Array:
        return (by_part * piled[None]).sum(axis=1)

    # The log odds that a part is small rather than absent.
    odds = (terms.present + terms.edges - terms.absent)[..., None]
    odds += a * (rows.logs[None] - dot(terms.slopes, small)[:, None])
    expected = add_up(a * jax.nn.sigmoid(odds + a * digamma(rest + most)[:, None]))
    slope = digamma(rest + expected)
    odds += a * slope[:, None] + terms.slopes[..., None] * (most - expected)[:, None]
    # The product also holds the two readings that are known exactly: none small, and all.
    spill = add_up(jnp.log(1 + jnp.exp(-abs(odds))))
    none, every = -add_up(odds.clip(0)) - spill, add_up(odds.clip(max=0)) - spill
    mixed = -jnp.expm1(none) - jnp.exp(every)
    possible = mixed > _UNLIKELY
    at_expected, at_most = log_rising(rest[None], jnp.stack([expected, most]))
    gain = at_expected - slope * expected - none + jnp.log(jnp.where(possible, mixed, 1))
    return jnp.where(possible, jax.nn.softplus(gain), 0) - at_most


def _log_pooled(terms: _Terms, rows: AbsentFeatures) -> Array:
    """Return the log of the density of the missing parts' sum, over that with all present, (K, B).

    The patterns in which several of them are absent are merged into one, with their mean shape.
    """
    pooled = rows.pooled.astype(terms.shapes.dtype)
    whole = jnp.maximum(dot(terms.shapes, pooled), np.finfo(pooled.dtype).tiny ** 0.5)[:, None]
    log_all, log_none = (dot(logs, pooled)[:, None] for logs in (terms.present, terms.absent))
    one_of_many = (rows.pooled & (pooled.sum(axis=0, keepdims=True) > 1))[None]
    log_ones = jnp.where(one_of_many, (terms.absent - terms.present)[..., None], NO_MASS)
    log_weights = jnp.hstack([log_all, log_all + log_ones])
    others = 1 - np.eye(len(pooled), dtype=pooled.dtype)
    but_one = jnp.einsum("ki,ij,ib->kjb", terms.shapes, others, pooled, precision="highest")
    shapes = jnp.hstack([whole, jnp.where(one_of_many, but_one, whole)])

    weights = jnp.exp(log_weights)
    left = 1 - jnp.exp(log_none) - weights.sum(axis=1, keepdims=True)
    moment = dot(terms.shapes * jnp.exp(terms.present), pooled)[:, None]
    moment -= (weights * shapes).sum(axis=1, keepdims=True)
    possible = left > 10 * _UNLIKELY
    left = jnp.where(possible, left, 1)
    log_weights = jnp.hstack([log_weights, jnp.where(possible, jnp.log(left), -jnp.inf)])
    shapes = jnp.hstack([shapes, jnp.where(possible & (moment > 0), moment / left, whole)])

    recorded = dot(terms.shapes, (~(rows.piled | rows.pooled)).astype(pooled.dtype))[:, None]
    log_share = jnp.where(rows.pooled, rows.logs, 0).min(axis=0)[None, None]
    log_densities = (shapes - 1) * log_share + log_rising(shapes, recorded)
    # That lacks a factor which all the Beta densities share, but an error of rounding does not.
    log_rest = jnp.log(jnp.maximum(-jnp.expm1(log_share), _UNLIKELY))
    shared = (recorded - 1) * log_rest - lgamma(jnp.where(recorded > 0, recorded, 1))
    by_rounding = log_none + rows.by_rounding[None, None] - shared
    by_rounding = jnp.where(recorded > 0, by_rounding, -jnp.inf)
    readings = jnp.hstack([log_weights + log_densities, by_rounding])
    return jax.nn.logsumexp(readings - log_densities[:, :1], axis=1)
