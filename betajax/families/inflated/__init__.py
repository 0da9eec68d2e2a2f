"""A family with point masses: each value lies on a pile of its column, or else follows `base`.

A `Mixture` shows its masses beside the base family's parameters. This form joins the two, so that
EM, the criteria and the derivatives treat the masses like any other parameter.
"""

import dataclasses
import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.cells.geometry import pile_cells
from betajax.data.batch import DataFlags
from betajax.families.core.interval_integral import log_interval_integral
from betajax.families.core.wrapper import Wrapper
from betajax.families.inflated.costs import InflatedCosts
from betajax.families.inflated.encoder import InflatedEncoder, InflatedFeatures
from betajax.families.inflated.moments import PiledMoments
from betajax.families.protocols import Costs, ExactStep, Family, GradientStep, Prior
from betajax.runtime.arrays import dot, normalise
from betajax.runtime.compiled import program
from betajax.runtime.tracing import AnyArray, PyTree, namespace

_PRIOR_ROWS = 0.05
"""Each mass, and the rest of its column, counts so many more rows, so that none falls to 0."""
NO_MASS = -1e4
"""The log probability of a mass that is not there."""
_NEGLIGIBLE = 1e-15
_LOGIT_LIMIT = 30


class WithMasses(NamedTuple):
    """Something of the base family, such as parameters or statistics, and that of the masses."""

    base: PyTree
    masses: PyTree


class _Tables(NamedTuple):
    """Logarithms for each kind of value, all (d, M + 2, K)."""

    total: Array  # The probability of no mass, or for a pile its cell's mean density either way.
    unpiled: Array  # The probability of no mass.
    smooth_share: Array  # The part of a pile that comes from the base family. 0 for other values.


@dataclasses.dataclass(frozen=True, eq=False)
class Inflated(Wrapper):
    """`params` holds those of `base`, and the log of each mass over its column's rest, (K, d, M).

    With `dependent` columns, a row with several piled values has an approximate density: where some
    of them come from their masses, the others count with their marginal distributions.
    """

    dependent: bool

    moments: ClassVar[type[PiledMoments]] = PiledMoments
    cost_type: ClassVar[type[InflatedCosts]] = InflatedCosts
    step_rule = property(lambda self: self.base.step_rule)  # type: ignore[assignment]

    @property
    def encoder(self) -> InflatedEncoder:
        """The base family's encoder, with the piles hidden from it."""
        return InflatedEncoder(self.base.encoder.name, self.base.encoder, self.dependent)

    def as_shown(self, params: WithMasses, cells: Cells) -> tuple[Family, PyTree, AnyArray]:
        """Set the masses apart, as probabilities."""
        return self.base, params.base, _probabilities(params.masses, cells)

    def pass_cost(self, flags: DataFlags) -> float:
        """Allow for the second reading of each row."""
        return self.base.pass_cost(flags) * (1 + self.dependent)

    # The E-step

    def natural(self, params: WithMasses, cells: Cells) -> WithMasses:
        """Add the logarithms of the masses and of each column's rest, (K, d, M + 1)."""
        return WithMasses(self.base.natural(params.base, cells), _log_shares(params.masses, cells))

    def coefficients(self, natural: WithMasses, encoding: Encoding) -> WithMasses:
        """Tabulate the two ways in which a value can come to lie in the cell of a pile."""
        cells, (shapes, normalisers) = encoding.cells, self.base.margin_terms(natural.base)
        low, high = (end[None] for end in pile_cells(jax.lax.stop_gradient(cells)))
        a, b = jnp.unstack(jnp.where(shapes > 0, shapes, 1)[:, :, None], axis=-1)
        log_widths, in_use = jnp.log(high - low), cells.has_pile[None]
        margin = log_interval_integral(*jnp.broadcast_arrays(a, b, low, high)) - log_widths
        margin = jnp.where(in_use, margin + normalisers[..., None], 0)
        rest = natural.masses[..., -1:]
        from_mass = jnp.where(in_use, natural.masses[..., :-1] - log_widths, NO_MASS)
        share = jax.nn.log_sigmoid(rest + margin - from_mass)

        def by_kind(piles: Array, others: Array) -> Array:
            return jnp.moveaxis(jnp.concatenate([piles, others, 0 * rest], axis=-1), 0, -1)

        tables = _Tables(
            by_kind(jnp.logaddexp(from_mass, rest + margin), rest),
            by_kind(rest + 0 * share, rest),
            by_kind(share, 0 * rest),
        )
        base = self.base.coefficients(natural.base, encoding)
        return WithMasses(base, tables if self.dependent else tables.total)

    def log_densities(self, coefficients: WithMasses, features: InflatedFeatures) -> Array:
        """Return the log-densities less the offset, (K, B). A pile has its cell's mean density."""
        base = self.base.log_densities(coefficients.base, features.base)

        def add_up(table: Array) -> Array:
            columns = np.arange(len(table), dtype=np.int32)[:, None]
            return table.at[columns, features.kinds].get(mode="promise_in_bounds").sum(axis=0).T

        if features.lift is None:
            return base + add_up(coefficients.masses)
        hidden, whole = jnp.split(base, 2, axis=1)
        total, unpiled, all_smooth = map(add_up, coefficients.masses)
        # Either every piled value comes from the base family, or at least one comes from its mass.
        possible = all_smooth < -_NEGLIGIBLE
        some_mass = jnp.log(-jnp.expm1(jnp.where(possible, all_smooth, -1)))
        none = whole + features.lift[None] + unpiled
        return jnp.where(possible, jnp.logaddexp(none, hidden + total + some_mass), none)

    # The M-step

    def maximise(
        self, params: WithMasses, sums: WithMasses, cells: Cells, prior: Prior
    ) -> WithMasses:
        """Give each mass its expected share of the values."""
        base = self.base.maximise(params.base, sums.base, cells, prior)
        return WithMasses(base, masses_at_mode(sums.masses, cells))

    def step_rule_for(self, flags: DataFlags) -> ExactStep:
        """Check the step where the statistics are the gradient of an approximation."""
        return GradientStep() if self.dependent else self.base.step_rule_for(flags)

    def start(
        self,
        features: InflatedFeatures,
        responsibilities: Array,
        weights: Array,
        encoding: Encoding,
    ) -> WithMasses:
        """Give the masses all the values in their cells, with one more row like the average."""
        sets, rows = map(self.encoder.for_base, (responsibilities, weights), strict=True)
        base = self.base.start(features.base, sets, rows, encoding)
        d, n_kinds = len(features.kinds), encoding.cells.piles.shape[1] + 1
        marks = jax.nn.one_hot(features.kinds.T, n_kinds, dtype=weights.dtype)
        sets = responsibilities + normalise(weights)[None]
        counts = dot(sets, marks.reshape(len(weights), -1)).reshape(-1, d, n_kinds)
        return WithMasses(base, masses_at_mode(counts, encoding.cells))

    def log_prior(self, params: WithMasses, cells: Cells, prior: Prior) -> Array:
        """Add the weak prior of the masses."""
        logs = _log_shares(params.masses, cells)
        return self.base.log_prior(params.base, cells, prior) + _PRIOR_ROWS * logs.sum(axis=(1, 2))

    # Coordinates

    def columns_of(self, tree: WithMasses) -> WithMasses:
        """Add those of the masses."""
        return WithMasses(self.base.columns_of(tree.base), slice(None))

    def share(self, params: WithMasses, cells: Cells) -> WithMasses:
        """Ask the base family."""
        return params._replace(base=self.base.share(params.base, cells))

    def to_coordinates(self, params: WithMasses) -> WithMasses:
        """Add the logits of the masses. A single column has one set for all the components."""
        logits = params.masses[:1] if params.masses.shape[1] == 1 else params.masses
        return WithMasses(self.base.to_coordinates(params.base), logits)

    def from_coordinates(self, coordinates: WithMasses) -> WithMasses:
        """Invert `to_coordinates`."""
        base, logits = self.base.from_coordinates(coordinates.base), coordinates.masses
        shape = len(jax.tree.leaves(base)[0]), *logits.shape[1:]
        return WithMasses(base, jnp.broadcast_to(logits.clip(-_LOGIT_LIMIT, _LOGIT_LIMIT), shape))

    def free_coordinates(self, params: WithMasses, cells: Cells, sums: PyTree = None) -> WithMasses:
        """Add the masses that are in use."""
        base = self.base.free_coordinates(params.base, cells, base_part(sums))
        shape = self.to_coordinates(params).masses.shape
        return WithMasses(base, jnp.broadcast_to(cells.has_pile, shape))

    # Reports

    def costs(self, params: WithMasses, encoding: Encoding) -> Costs:
        """Charge for the masses too."""
        return self.cost_type(self, params, encoding, self.base.costs(params.base, encoding))


def inflate(family: Family) -> Inflated:
    """Return the form with point masses of a family that is known to have one."""
    inflated = family.inflated()
    assert isinstance(inflated, Inflated)
    return inflated


def join_masses(params: PyTree, masses: AnyArray) -> WithMasses:
    """Return the parameters of `Inflated` for masses that are probabilities, (K, d, M)."""
    xp, info = namespace(masses), np.finfo(masses.dtype)
    rest = xp.maximum(1 - masses.sum(axis=-1, keepdims=True), info.eps)
    return WithMasses(params, xp.log(xp.maximum(masses / rest, math.exp(-_LOGIT_LIMIT))))


def base_part(tree: PyTree) -> PyTree:
    """Return parameters or statistics without those of any masses."""
    return tree.base if isinstance(tree, WithMasses) else tree


def _log_shares(logits: Array, cells: Cells) -> Array:
    """Return the logarithms of the masses, or 0 if not in use, and of the rest, (K, d, M + 1)."""
    in_use = jnp.pad(cells.has_pile, ((0, 0), (0, 1)), constant_values=True)[None]
    logits = jnp.where(in_use, jnp.pad(logits, ((0, 0), (0, 0), (0, 1))), NO_MASS)
    return jnp.where(in_use, jax.nn.log_softmax(logits), 0)


@program
def _probabilities(logits: Array, cells: Cells) -> Array:
    return jnp.where(cells.has_pile[None], jnp.exp(_log_shares(logits, cells)[..., :-1]), 0)


def masses_at_mode(counts: Array, cells: Cells) -> Array:
    """Return the logits at the posterior mode, given `counts` of the kinds, (K, d, M + 1)."""
    # A component that is not in use has no rows, and adds no prior.
    in_use = (counts > 0).any(axis=(1, 2), keepdims=True) | ~counts.any()
    totals = counts.clip(0) + _PRIOR_ROWS
    if cells.shares_masses:
        totals = jnp.broadcast_to(jnp.where(in_use, totals, 0).sum(axis=0), counts.shape)
    return jnp.where(cells.has_pile[None], jnp.log(totals[..., :-1] / totals[..., -1:]), 0)
