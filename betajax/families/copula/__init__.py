"""Beta margins joined by a Gaussian copula."""

import dataclasses
import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.cells.levels import beta_variances, has_narrow_component
from betajax.families.beta import AveragedBeta
from betajax.families.copula import closed_form, gaussian, normal_scores
from betajax.families.copula.costs import CopulaCosts
from betajax.families.copula.density import copula_log_densities, tabulate_copula
from betajax.families.copula.encoder import (
    AveragedCopulaEncoder,
    CopulaEncoder,
    CopulaFeatures,
    IntervalCopulaEncoder,
)
from betajax.families.copula.scoring_step import scoring_step
from betajax.families.core.continuous import Natural
from betajax.families.core.layouts import fitted_groups
from betajax.families.inflated import Inflated
from betajax.families.protocols import Costs, Family, GradientStep, Prior, SearchHints
from betajax.runtime.tracing import AnyArray, PyTree, namespace

DEPENDENCES = ("none", "shared", "full")

_LONGEST_STEP = 1.0
_SOFT_EXCESS = 4.0
"""The pull on a column halves where the others explain this multiple of its remaining variance."""
_COMPONENTS = "components"
type _Terms = tuple[Natural, gaussian.Dependence]


class CopulaParams(NamedTuple):
    """The parameters of K components of `CopulaBeta`.

    Attributes
    ----------
    shapes : (K, d, 2)
        The shapes of each column's Beta margin.
    correlation : (K, d, d)
        The correlation matrix of the columns' normal scores.
    """

    shapes: AnyArray
    correlation: AnyArray


_MARGINS = AveragedBeta()


@dataclasses.dataclass(frozen=True)
class CopulaBeta(Family):
    """Columns in [0, 1] with Beta margins, whose normal scores may have any correlation.

    `params` is a ``CopulaBeta.Params`` of `shapes`, (K, d, 2), and `correlation`, (K, d, d). Exact
    zeros and ones are censored, and NaN entries are left out.

    Parameters
    ----------
    shrinkage : float, default 0.25
        A fit pulls each correlation matrix towards the identity, as if the component had
        `shrinkage` × d more rows, with independent columns. The pull fades for a column that the
        others nearly determine. 0 gives maximum likelihood.
    correlation : {"full", "shared"}, default "full"
        One correlation matrix per component, or one for all. `params` then repeats it K times.

    Examples
    --------
    >>> import betajax as bj
    >>> params = bj.CopulaBeta.Params([[[2, 5], [4, 4]]], [[[1, -0.8], [-0.8, 1]]])
    >>> mixture = bj.Mixture(bj.CopulaBeta(), [1.0], params)
    >>> bool(bj.covariance(mixture)[0, 1] < 0)
    True
    """

    shrinkage: float = 0.25
    correlation: str = "full"

    Params: ClassVar[type[CopulaParams]] = CopulaParams
    encoder = CopulaEncoder("CopulaBeta")
    hints = SearchHints(cost=10)
    step_rule = GradientStep()
    weak_shape_prior = _MARGINS.weak_shape_prior

    def __post_init__(self) -> None:
        if not 0 <= self.shrinkage < math.inf:
            raise ValueError(f"shrinkage must be a finite number ≥ 0; got {self.shrinkage!r}.")
        if self.correlation not in ("full", "shared"):
            raise ValueError(f'correlation must be "full" or "shared"; got {self.correlation!r}.')

    @property
    def _shared(self) -> bool:
        return self.correlation == "shared"

    def _kind(self, cells: Cells) -> tuple[AnyArray, AnyArray]:
        """Tell whether the columns are correlated at all, and whether by one matrix."""
        return True, self._shared

    def couples_components(self) -> bool:
        """Tell whether the correlation is shared."""
        return self._shared

    def n_columns(self, params: CopulaParams, batch_rank: int = 0) -> int:
        """Return the width of the data, or raise `ValueError` if `params` are misshapen."""
        if not isinstance(params, CopulaParams):
            raise ValueError(
                "params of CopulaBeta must be CopulaBeta.Params(shapes, correlation); "
                f"got {type(params).__name__}."
            )
        shapes, correlation = params
        d = _MARGINS.n_columns(shapes, batch_rank)
        if correlation.shape != (expected := (*shapes.shape[:-1], d)):
            raise ValueError(f"correlation must have shape {expected}; got {correlation.shape}.")
        if isinstance(correlation, np.ndarray):
            gaussian.check_correlation(correlation)
            if self._shared and (np.ptp(correlation, axis=-3) > 1e-5).any():
                raise ValueError(
                    "With a shared correlation, every component needs the same matrix."
                )
        return d

    def natural(self, params: CopulaParams, cells: Cells) -> _Terms:
        """Return the terms of the margins and of the copula.

        The scores are not linear in the shapes, so their part is taken as its tangent.
        """
        return _MARGINS.natural(params.shapes, cells), _dependence(params, cells)

    def coefficients(self, natural: _Terms, encoding: Encoding) -> PyTree:
        """Tabulate the scores, unless they have a closed form."""
        if encoding.flags.closed_form:
            return closed_form.coefficients(*natural)
        return tabulate_copula(*natural, encoding)

    def log_densities(self, coefficients: PyTree, features: PyTree) -> Array:
        """Return the log-densities less the offset, (K, B)."""
        if isinstance(features, closed_form.Features):
            return closed_form.log_densities(coefficients, features)
        return copula_log_densities(coefficients, features)

    def _prior_rows(self, cells: Cells) -> Array:
        return float(self.shrinkage) * cells.varies.sum(dtype=cells.step.dtype)

    def maximise(
        self, params: CopulaParams, sums: _Terms, cells: Cells, prior: Prior
    ) -> CopulaParams:
        """Take one step of Fisher scoring for each component."""
        correlated, shared = self._kind(cells)

        def objective(params: CopulaParams) -> Array:
            terms = jax.tree.map(lambda s, t: (s * t).sum(), sums, self.natural(params, cells))
            return sum(jax.tree.leaves(terms), self.log_prior(params, cells, prior).sum())

        def improve(
            params: CopulaParams, slopes: CopulaParams, count: Array, fitted: Array
        ) -> CopulaParams:
            shapes, correlation = params.shapes, _in_use(params.correlation, cells)
            n = count + self._prior_rows(cells) + np.finfo(count.dtype).eps
            symmetric = jnp.where(correlated, slopes.correlation + slopes.correlation.T, 0) / 2

            def average(values: Array) -> Array:
                rows = jnp.where(count > 0, n, 0)
                mean = jax.lax.psum(rows * values, _COMPONENTS) / jax.lax.psum(rows, _COMPONENTS)
                return jnp.where(shared, mean, values)

            log_change, change, size = scoring_step(
                shapes,
                correlation,
                jnp.where(fitted, slopes.shapes, 0) / n,
                symmetric / n,
                prior.shape / n,
                None if shared is False else average,
            )
            if shared is not False:
                largest = jax.lax.pmax(jnp.where(count > 0, size, 0), _COMPONENTS)
                size, fitted = (
                    jnp.where(shared, largest, size),
                    jnp.where(shared, fitted & (count > 0), fitted),
                )
            # A straight step in accelerated EM's coordinates stays uphill when it is shortened.
            free, step = jax.jvp(
                _unconstrain,
                (CopulaParams(shapes, correlation),),
                (CopulaParams(shapes * log_change, change),),
            )
            share = _LONGEST_STEP / jnp.maximum(size, _LONGEST_STEP)
            moved = _constrain(jax.tree.map(lambda u, v: u + share * v, free, step))
            return moved._replace(shapes=jnp.where(fitted, moved.shapes, shapes))

        counts = sums[0].groups
        fitted = (fitted_groups(counts) & cells.varies[None])[..., None]
        slopes = jax.grad(objective)(params)
        return jax.vmap(improve, axis_name=_COMPONENTS)(params, slopes, counts.max(axis=1), fitted)

    def pool(self, params: CopulaParams, sums: _Terms, cells: Cells, prior: Prior) -> CopulaParams:
        """Give the margins that have too few values the shapes of their whole column."""
        return params._replace(shapes=_MARGINS.pool(params.shapes, sums[0], cells, prior))

    def unresolved_columns(self, params: CopulaParams, cells: Cells) -> AnyArray:
        """Tell in which rounded columns some component is only a few steps wide."""
        return has_narrow_component(params.shapes, cells)

    def variances_within_rows(self, params: CopulaParams) -> AnyArray | None:
        """Shrink each margin's variance as the other scores shrink that of its score."""
        precisions = namespace(params).linalg.inv(params.correlation).diagonal(axis1=1, axis2=2)
        return beta_variances(params.shapes.clip(1)) / precisions

    def averaged(self) -> Family:
        """Return the form that maximises the lower bound."""
        return AveragedCopulaBeta(self.shrinkage, self.correlation)

    def inflated(self) -> Family | None:
        """Return the form with point masses."""
        return Inflated(self, dependent=True)

    def over_intervals(self) -> Family:
        """Return the form that reads `Intervals`."""
        return IntervalCopulaBeta(self.shrinkage, self.correlation)

    def margin_terms(self, natural: _Terms) -> Natural:
        """Return the shapes and −log B of each column's margin, from the natural terms."""
        return natural[0]

    def start(
        self, features: CopulaFeatures, responsibilities: Array, weights: Array, encoding: Encoding
    ) -> CopulaParams:
        """Match the margins' moments, and take the correlation from the embedding."""
        points = self.encoder.embed(features, weights, encoding)[None]
        counts = responsibilities.sum(axis=1)[:, None, None]
        shares = responsibilities[:, None] / (counts + np.finfo(responsibilities.dtype).eps)
        centred = points - (shares * points).sum(axis=2, keepdims=True)
        identity = jnp.eye(points.shape[1], dtype=points.dtype)[None]
        scatter = jnp.matmul(shares * centred, centred.mT, precision="highest") + 1e-6 * identity
        pull = self._prior_rows(encoding.cells) + 1 + 1e-3 * counts
        correlation = counts * gaussian.as_correlation(scatter) + pull * identity
        correlated, shared = self._kind(encoding.cells)
        correlation = jnp.where(shared, correlation.sum(axis=0, keepdims=True), correlation)
        correlation = jnp.where(correlated, correlation, identity)
        return CopulaParams(
            _MARGINS.start(features.margins, responsibilities, weights, encoding),
            gaussian.as_correlation(correlation),
        )

    def param_ranges(self, params: CopulaParams) -> PyTree:
        """Return the limits of shapes and of correlations."""
        return CopulaParams((0, None), (-1, 1))

    def to_coordinates(self, params: CopulaParams) -> CopulaParams:
        """Return the logarithms of the shapes, and d(d − 1)/2 numbers for each correlation."""
        free = jax.vmap(_unconstrain)(params)
        return free._replace(correlation=free.correlation[:1]) if self._shared else free

    def from_coordinates(self, coordinates: CopulaParams) -> CopulaParams:
        """Invert `to_coordinates`."""
        shapes, free = coordinates
        free = jnp.broadcast_to(free, (len(shapes), free.shape[1]))
        return jax.vmap(_constrain)(CopulaParams(shapes, free))

    def log_prior(self, params: CopulaParams, cells: Cells, prior: Prior) -> Array:
        """Add to the shapes' prior the mean log copula density of independent rows, softened."""
        dependence = _dependence(params, cells)
        # What is left of the full pull keeps the matrix of equal columns positive definite.
        excess, left = dependence.excess, 1e-4 if dependence.excess.dtype == jnp.float64 else 0.1
        softened = left * excess + (1 - left) * _SOFT_EXCESS * jnp.log1p(excess / _SOFT_EXCESS)
        divergence = (dependence.log_determinant + softened.sum(axis=1)) / 2
        copies = self._kind(cells)[1] & (np.arange(len(divergence)) > 0)
        divergence = jnp.where(copies, 0, divergence)
        return (
            _MARGINS.log_prior(params.shapes, cells, prior) - self._prior_rows(cells) * divergence
        )

    def collapsed(self, params: CopulaParams, cells: Cells) -> Array:
        """Tell which components have shrunk to a point, or to a surface."""
        excess = _dependence(params, cells).excess.max(axis=1)
        flat = excess > 0.1 * float(np.finfo(excess.dtype).eps) ** -0.85
        return _MARGINS.collapsed(params.shapes, cells) | flat

    def free_coordinates(
        self, params: CopulaParams, cells: Cells, sums: PyTree = None
    ) -> CopulaParams:
        """Tell which shapes and correlations are in use and not at a limit."""
        rows, columns = np.tril_indices(params.shapes.shape[1], -1)
        n_matrices = 1 if self._shared else len(params.shapes)
        pairs = jnp.tile(cells.varies[rows] & cells.varies[columns], (n_matrices, 1))
        margins = None if sums is None else sums[0]
        return CopulaParams(_MARGINS.free_coordinates(params.shapes, cells, margins), pairs)

    def describe_constants(self, params: CopulaParams, cells: Cells) -> CopulaParams:
        """Make a constant column a narrow Beta that is independent of the others."""
        shapes = _MARGINS.describe_constants(params.shapes, cells)
        return CopulaParams(shapes, _in_use(params.correlation, cells))

    def costs(self, params: CopulaParams, encoding: Encoding) -> Costs:
        """Charge for the margins and the correlations."""
        return CopulaCosts(_MARGINS, params.shapes, encoding, *self._kind(encoding.cells))

    def marginal_shapes(self, params: CopulaParams) -> Array:
        """Return the shapes of each column's Beta marginal, (K, d, 2)."""
        return params.shapes

    def cross_covariances(self, params: CopulaParams) -> Array:
        """Return the covariances by Mehler's formula, (K, d, d)."""

        def add_degree(higher: Array, terms: Array) -> tuple[Array, None]:
            return params.correlation * (higher + terms[:, :, None] * terms[:, None]), None

        terms = jnp.moveaxis(normal_scores.hermite_coefficients(params.shapes), -1, 0)
        cross, _ = jax.lax.scan(add_degree, jnp.zeros_like(params.correlation), terms, reverse=True)
        return cross

    def sample(self, key: Array, params: CopulaParams, total_count: Array | None) -> Array:
        """Draw one row from each of the components in `params`."""
        return self.sample_from(key, params, jnp.arange(len(params.shapes)), total_count)

    def sample_from(
        self, key: Array, params: CopulaParams, labels: Array, total_count: Array | None
    ) -> Array:
        """Factorise each correlation matrix once, rather than for every row."""
        shapes, roots = params.shapes[labels], jnp.linalg.cholesky(params.correlation)[labels]
        noise = jax.random.normal(key, shapes.shape[:-1], shapes.dtype)
        return normal_scores.values_at(shapes, (roots * noise[:, None]).sum(axis=-1))


class AnyCopulaBeta(CopulaBeta):
    """`CopulaBeta` whose `Cells.dependence` is a position in `DEPENDENCES`, and may be traced."""

    def couples_components(self) -> bool:
        """Confirm it, since they may."""
        return True

    def _kind(self, cells: Cells) -> tuple[AnyArray, AnyArray]:
        return cells.dependence[0] > 0, cells.dependence[0] == 1

    def share(self, params: CopulaParams, cells: Cells) -> CopulaParams:
        """Give every component the first one's matrix, if it is shared."""
        matrices = params.correlation
        return params._replace(correlation=jnp.where(self._kind(cells)[1], matrices[:1], matrices))


class AveragedCopulaBeta(CopulaBeta):
    """`CopulaBeta` with the mean log-density over each cell, for rows without missing values."""

    encoder = AveragedCopulaEncoder("CopulaBeta")

    def unresolved_columns(self, params: CopulaParams, cells: Cells) -> AnyArray:
        """Predict from points in every column."""
        return False

    def variances_within_rows(self, params: CopulaParams) -> None:
        """Return None, since no cell is ever integrated."""


class IntervalCopulaBeta(CopulaBeta):
    """`CopulaBeta` for rows of `Intervals`."""

    encoder = IntervalCopulaEncoder("CopulaBeta")  # type: ignore[assignment]

    def inflated(self) -> None:
        """Return None, since intervals have no piles."""

    def as_shown(self, params: CopulaParams, cells: Cells) -> tuple[Family, CopulaParams, None]:
        """Return `CopulaBeta`."""
        return CopulaBeta(self.shrinkage, self.correlation), params, None


def _unconstrain(params: CopulaParams) -> CopulaParams:
    correlation = gaussian.unconstrain_correlation(params.correlation)
    return CopulaParams(_MARGINS.to_coordinates(params.shapes), correlation)


def _constrain(free: CopulaParams) -> CopulaParams:
    correlation = gaussian.constrain_correlation(free.correlation, len(free.shapes))
    return CopulaParams(_MARGINS.from_coordinates(free.shapes), correlation)


def _in_use(correlation: Array, cells: Cells) -> Array:
    """Make the constant columns independent of the others."""
    identity = np.eye(correlation.shape[-1], dtype=correlation.dtype)
    pairs = cells.varies[None] & cells.varies[:, None] & (identity == 0)
    return jnp.where(pairs, correlation, identity)


def _dependence(params: CopulaParams, cells: Cells) -> gaussian.Dependence:
    return gaussian.invert(_in_use(params.correlation, cells))
