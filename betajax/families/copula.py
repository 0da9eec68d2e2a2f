"""Beta margins joined by a Gaussian copula."""

import dataclasses
import functools
import math
from typing import ClassVar, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.blocks import FILLER, SINGLE_BLOCK
from betajax.cells import Cells, Encoding, Traits, at_edges, edge_widths
from betajax.families import gaussian_copula, normal_scores, score_tables
from betajax.families.base import Family, Prior, Rule
from betajax.families.beta import Beta
from betajax.families.continuous import Natural, classify, refuse_total_count
from betajax.families.copula_step import scoring_step
from betajax.families.grouped import with_variances
from betajax.tracing import AnyArray, PyTree, namespace

_LONGEST_STEP = 1.0
_Terms: TypeAlias = tuple[Natural, gaussian_copula.Dependence]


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


class _Margins(Beta):
    takes_gaps = False


_MARGINS = _Margins()


class _Features(NamedTuple):
    """The features of the margins, and the values, (d, B), whose scores the copula needs."""

    margins: Array
    values: Array
    places: score_tables.Places
    sides: Array | None
    """−1 in the lower edge cell, 1 in the upper one and 0 elsewhere."""


class _Coefficients(NamedTuple):
    margins: tuple[Array, Array]
    shapes: Array
    dependence: gaussian_copula.Dependence
    table: Array
    edges: gaussian_copula.Edges


@dataclasses.dataclass(frozen=True)
class CopulaBeta(Family):
    """Columns in [0, 1] with Beta margins, whose normal scores may have any correlation.

    `params` is a ``CopulaBeta.Params`` of `shapes`, (K, d, 2), and `correlation`, (K, d, d). Exact
    zeros and ones are censored, and NaN is refused.

    Parameters
    ----------
    shrinkage : float, default 0.25
        A fit pulls each correlation matrix towards the identity, as if the component had
        `shrinkage` × d more rows, with independent columns. 0 gives maximum likelihood.

    Examples
    --------
    >>> import betajax as bj
    >>> params = bj.CopulaBeta.Params([[[2, 5], [4, 4]]], [[[1, -0.8], [-0.8, 1]]])
    >>> mixture = bj.Mixture(bj.CopulaBeta(), [1.0], params)
    >>> bool(bj.covariance(mixture)[0, 1] < 0)
    True
    """

    shrinkage: float = 0.25

    Params: ClassVar[type[CopulaParams]] = CopulaParams
    exact_m_step = False
    cost: ClassVar[float] = 10

    def __post_init__(self) -> None:
        if not 0 <= self.shrinkage < math.inf:
            raise ValueError(f"shrinkage must be a finite number ≥ 0; got {self.shrinkage!r}.")

    # Data

    def n_columns(self, params: CopulaParams, batch_rank: int = 0) -> int:
        """Return the width of the data, or raise `ValueError` if `params` are misshapen."""
        if not isinstance(params, CopulaParams):
            raise ValueError(
                "params of CopulaBeta must be CopulaBeta.Params(shapes, correlation); "
                f"got {type(params).__name__}."
            )
        shapes, correlation = params
        d = Beta().n_columns(shapes, batch_rank)
        if correlation.shape != (expected := (*shapes.shape[:-1], d)):
            raise ValueError(f"correlation must have shape {expected}; got {correlation.shape}.")
        if isinstance(correlation, np.ndarray):
            gaussian_copula.check_correlation(correlation)
        return d

    def rules(self, x: AnyArray, cells: Cells) -> list[Rule]:
        """Refuse values outside the bounds, and NaN."""
        remedy = "Fill them in, or use the Beta family, which leaves gaps out."
        gaps = Rule(x != x, f"but CopulaBeta cannot handle missing values. {remedy}")
        return [_MARGINS.range_rule(x, cells), gaps]

    def unclean_rules(self, x: AnyArray, cells: Cells) -> list[Rule]:
        """Refuse edge values."""
        return _MARGINS.unclean_rules(x, cells)

    def find_cells(
        self, x: AnyArray, weights: AnyArray | None, cells: Cells, resolution: AnyArray | None
    ) -> Cells:
        """Find the cells as for independent columns."""
        return _MARGINS.find_cells(x, weights, cells, resolution)

    def find_traits(self, x: AnyArray, cells: Cells) -> Traits:
        """Look for edge values, steps and levels."""
        few_levels = namespace(x, cells) is np and score_tables.has_few_levels(x, cells)
        return dataclasses.replace(_MARGINS.find_traits(x, cells), few_levels=few_levels)

    def fitting_order(self, x: np.ndarray, encoding: Encoding) -> np.ndarray | None:
        """Put the rows with edge values last, so that few blocks have any."""
        if not encoding.traits.edges or len(x) <= SINGLE_BLOCK:
            return None
        censored = np.logical_or(*at_edges(x.T, encoding.cells)) & encoding.cells.varies[:, None]
        return np.argsort(functools.reduce(np.logical_or, censored), kind="stable")

    def features(self, x: Array, encoding: Encoding) -> tuple[_Features, Array]:
        """Return the features of the margins, and each value's place in the table of scores."""
        margins, offset = _MARGINS.features(x, encoding)
        _, edges, inside = classify(x.T, encoding)
        values = jnp.where(inside, x.T, FILLER)
        sides = jnp.diff(edges.astype(x.dtype), axis=1)[:, 0] if encoding.traits.edges else None
        places = score_tables.locate(values, inside, encoding)
        return _Features(margins, values, places, sides), offset

    # Likelihood

    def natural(self, params: CopulaParams, cells: Cells) -> _Terms:
        """Return the terms of the margins and of the copula.

        The scores are not linear in the shapes, so their part is taken as its tangent.
        """
        return _MARGINS.natural(params.shapes, cells), _dependence(params, cells)

    def coefficients(self, natural: _Terms, encoding: Encoding) -> _Coefficients:
        """Tabulate the scores."""
        margins, dependence = natural
        shapes = jnp.where(margins.parts > 0, margins.parts, 1)
        widths = edge_widths(encoding.cells)
        lower = np.array([True, False])
        ends = jnp.where(lower, widths, 1 - widths), jnp.where(lower, 1 - widths, widths)
        nodes = [
            jnp.tile(grid, (len(widths), 1))
            for grid in score_tables.nodes(shapes.dtype, encoding.traits)
        ]
        score = functools.partial(normal_scores.exact_scores, shapes[:, :, None])
        if encoding.traits.exact:
            # Apart, so that a few rows, which need no table, do not pay for it.
            at_ends, at_nodes = score(*ends), score(*nodes)
        else:
            # Together, so that the scores are compiled once.
            at_ends, at_nodes = jnp.split(
                score(*map(jnp.hstack, zip(ends, nodes, strict=True))), [2], axis=-1
            )
        table = score_tables.tabulate(at_nodes)
        if encoding.traits.few_levels:
            table = _tabulate_levels(table, margins.parts, dependence, encoding)
        return _Coefficients(
            _MARGINS.coefficients(margins, Encoding(encoding.cells, Traits())),
            shapes,
            dependence,
            table,
            # A censored value gives back its margin's normaliser, and is spread over its cell.
            gaussian_copula.Edges(
                jnp.where(lower, at_ends, -at_ends),
                -margins.groups[..., None] - jnp.log(widths)[None],
            ),
        )

    def log_densities(self, coefficients: _Coefficients, features: _Features) -> Array:
        """Return the log-densities less the offset, (K, B), with interpolated scores."""
        if features.places.fraction is None:
            scores, terms = score_tables.look_up(coefficients.table, features.places)
            margins = terms + coefficients.margins[1][:, None]
        else:
            scores, variances = score_tables.interpolate(coefficients.table, features.places)
            margins = _log_margins(coefficients, features)
            if variances is not None:
                margins -= _blur_losses(coefficients.dependence, variances).sum(axis=1)
        return margins + _log_copula(coefficients, features, scores)

    def exact_log_densities(self, coefficients: _Coefficients, features: _Features) -> Array:
        """Return the log-densities less the offset, (K, B), from a fine table or with no table."""
        x = features.values
        if x.shape[1] > score_tables.EXACT_NODES // 2:
            return self.log_densities(coefficients, features)
        scores = normal_scores.exact_scores(coefficients.shapes[:, :, None], x, 1 - x)
        return _log_margins(coefficients, features) + _log_copula(coefficients, features, scores)

    def cell_correction(self, params: CopulaParams, x: Array, encoding: Encoding) -> Array:
        """Integrate the margins over their cells. The copula is taken at the centre."""
        return _MARGINS.cell_correction(params.shapes, x, encoding)

    # Fitting

    def _prior_rows(self, cells: Cells) -> Array:
        return float(self.shrinkage) * cells.varies.sum(dtype=cells.step.dtype)

    def maximise(
        self, params: CopulaParams, sums: _Terms, cells: Cells, prior: Prior
    ) -> CopulaParams:
        """Take one step of Fisher scoring for each component."""

        def objective(params: CopulaParams) -> Array:
            terms = jax.tree.map(lambda s, t: (s * t).sum(), sums, self.natural(params, cells))
            return sum(jax.tree.leaves(terms), self.log_prior(params, cells, prior).sum())

        def improve(params: CopulaParams, slopes: CopulaParams, count: Array) -> CopulaParams:
            shapes, correlation = params.shapes, _in_use(params.correlation, cells)
            n = count + self._prior_rows(cells) + np.finfo(count.dtype).eps
            symmetric = (slopes.correlation + slopes.correlation.T) / 2
            log_change, change, size = scoring_step(
                shapes, correlation, slopes.shapes / n, symmetric / n, prior.shape / n
            )
            # A straight step in the climb's own coordinates stays uphill when it is shortened.
            free, step = jax.jvp(
                self.unconstrain,
                (CopulaParams(shapes, correlation),),
                (CopulaParams(shapes * log_change, change),),
            )
            share = _LONGEST_STEP / jnp.maximum(size, _LONGEST_STEP)
            moved = self.constrain(jax.tree.map(lambda u, v: u + share * v, free, step))
            return moved._replace(shapes=jnp.where(cells.varies[:, None], moved.shapes, shapes))

        return jax.vmap(improve)(params, jax.grad(objective)(params), sums[0].groups.max(axis=1))

    def start(
        self, features: _Features, members: Array, weights: Array, encoding: Encoding
    ) -> CopulaParams:
        """Match the margins' moments, and take the correlation from the embedding."""
        points = self.embed(features, weights, encoding)[None]
        counts = members.sum(axis=1)[:, None, None]
        shares = members[:, None] / (counts + np.finfo(members.dtype).eps)
        centred = points - (shares * points).sum(axis=2, keepdims=True)
        identity = jnp.eye(points.shape[1], dtype=points.dtype)[None]
        scatter = jnp.matmul(shares * centred, centred.mT, precision="highest") + 1e-6 * identity
        pull = self._prior_rows(encoding.cells) + 1 + 1e-3 * counts
        correlation = counts * gaussian_copula.as_correlation(scatter) + pull * identity
        return CopulaParams(
            _MARGINS.start(features.margins, members, weights, encoding),
            gaussian_copula.as_correlation(correlation),
        )

    def embed(self, features: _Features, weights: Array, encoding: Encoding) -> Array:
        """Return the coordinates that independent columns would have."""
        return _MARGINS.embed(features.margins, weights, encoding)

    def unconstrain(self, params: CopulaParams) -> CopulaParams:
        """Return the logarithms of the shapes, and d(d − 1)/2 numbers for the correlation."""
        free = gaussian_copula.unconstrain_correlation(params.correlation)
        return CopulaParams(_MARGINS.unconstrain(params.shapes), free)

    def constrain(self, free: CopulaParams) -> CopulaParams:
        """Invert `unconstrain`."""
        correlation = gaussian_copula.constrain_correlation(free.correlation, len(free.shapes))
        return CopulaParams(_MARGINS.constrain(free.shapes), correlation)

    def log_prior(self, params: CopulaParams, cells: Cells, prior: Prior) -> Array:
        """Add to the shapes' prior the mean log copula density of independent rows."""
        dependence = _dependence(params, cells)
        divergence = (dependence.log_determinant + dependence.excess.sum(axis=1)) / 2
        return (
            _MARGINS.log_prior(params.shapes, cells, prior) - self._prior_rows(cells) * divergence
        )

    def collapsed(self, params: CopulaParams, cells: Cells) -> Array:
        """Tell which components have shrunk to a point, or to a surface."""
        excess = _dependence(params, cells).excess.max(axis=1)
        flat = excess > 0.1 * float(np.finfo(excess.dtype).eps) ** -0.85
        return _MARGINS.collapsed(params.shapes, cells) | flat

    def movable(self, params: CopulaParams, cells: Cells) -> CopulaParams:
        """Tell which shapes and correlations are in use and not at a limit."""
        rows, columns = np.tril_indices(params.shapes.shape[1], -1)
        pairs = jnp.tile(cells.varies[rows] & cells.varies[columns], (len(params.shapes), 1))
        return CopulaParams(_MARGINS.movable(params.shapes, cells), pairs)

    def advice(self, params: CopulaParams, cells: Cells) -> str:
        """Give the advice that the margins would."""
        return _MARGINS.advice(params.shapes, cells)

    def describe_constants(self, params: CopulaParams, cells: Cells) -> CopulaParams:
        """Make a constant column a narrow Beta that is independent of the others."""
        shapes = _MARGINS.describe_constants(params.shapes, cells)
        return CopulaParams(shapes, _in_use(params.correlation, cells))

    # Model selection

    def n_parameters(self, params: CopulaParams, cells: Cells) -> Array:
        """Return the number of shapes and correlations in use in one component."""
        return _MARGINS.n_parameters(params.shapes, cells) + _count_pairs(cells)

    def curvature(
        self, params: CopulaParams, features: _Features, members: Array, encoding: Encoding
    ) -> PyTree:
        """Return what the margins need."""
        return _MARGINS.curvature(params.shapes, features.margins, members, encoding)

    def n_identified(self, params: CopulaParams, curvature: PyTree, cells: Cells) -> Array:
        """Return the number of shapes that the data can determine, and of correlations, (K,)."""
        return _MARGINS.n_identified(params.shapes, curvature, cells) + _count_pairs(cells)

    def parameter_costs(
        self, params: CopulaParams, counts: Array, curvature: PyTree, cells: Cells, prior: Prior
    ) -> tuple[Array, Array]:
        """Add to the margins' costs those of correlations uniform on (−1, 1), of information nⱼ."""
        message, laplace = _MARGINS.parameter_costs(params.shapes, counts, curvature, cells, prior)
        half = _count_pairs(cells).astype(counts.dtype) / 2
        return (
            message + half * jnp.log1p(4 * counts / 12),
            laplace + half * jnp.log1p(4 * counts / (2 * math.pi)),
        )

    # Questions

    def marginal_shapes(self, params: CopulaParams) -> Array:
        """Return the shapes of each column's Beta marginal, (K, d, 2)."""
        return params.shapes

    def means(self, params: CopulaParams) -> Array:
        """Return each component's mean on the unit scale, (K, d)."""
        return _MARGINS.means(params.shapes)

    def covariances(self, params: CopulaParams) -> Array:
        """Return each component's covariance matrix on the unit scale, (K, d, d)."""

        def add_degree(higher: Array, terms: Array) -> tuple[Array, None]:
            return params.correlation * (higher + terms[:, :, None] * terms[:, None]), None

        terms = jnp.moveaxis(normal_scores.hermite_coefficients(params.shapes), -1, 0)
        cross, _ = jax.lax.scan(add_degree, jnp.zeros_like(params.correlation), terms, reverse=True)
        return with_variances(params.shapes, cross)

    def sample(self, key: Array, params: CopulaParams, total_count: Array | None) -> Array:
        """Draw one row from each of the components in `params`."""
        return self.sample_from(key, params, jnp.arange(len(params.shapes)), total_count)

    def sample_from(
        self, key: Array, params: CopulaParams, labels: Array, total_count: Array | None
    ) -> Array:
        """Factorise each correlation matrix once, rather than for every row."""
        refuse_total_count(self, total_count)
        shapes, roots = params.shapes[labels], jnp.linalg.cholesky(params.correlation)[labels]
        noise = jax.random.normal(key, shapes.shape[:-1], shapes.dtype)
        return normal_scores.values_at(shapes, (roots * noise[:, None]).sum(axis=-1))


def _in_use(correlation: Array, cells: Cells) -> Array:
    """Make the constant columns independent of the others."""
    identity = np.eye(correlation.shape[-1], dtype=correlation.dtype)
    pairs = cells.varies[None] & cells.varies[:, None] & (identity == 0)
    return jnp.where(pairs, correlation, identity)


def _dependence(params: CopulaParams, cells: Cells) -> gaussian_copula.Dependence:
    return gaussian_copula.invert(_in_use(params.correlation, cells))


def _count_pairs(cells: Cells) -> Array:
    n_varying = cells.varies.sum()
    return n_varying * (n_varying - 1) // 2


def _log_margins(coefficients: _Coefficients, features: _Features) -> Array:
    logs = features.margins[: 2 * len(features.values)]
    return _MARGINS.log_densities(coefficients.margins, logs)


def _log_copula(coefficients: _Coefficients, features: _Features, scores: Array) -> Array:
    """Return the copula's log-density, (K, B), given the scores of the inner values."""
    if features.sides is None:
        return gaussian_copula.log_copula(coefficients.dependence, scores)
    return gaussian_copula.censored_log_copula(
        coefficients.dependence, coefficients.edges, scores, features.sides
    )


def _blur_losses(dependence: gaussian_copula.Dependence, variances: Array) -> Array:
    """Return what the mean over each cell, (K, d, B), is below the log copula at its centre.

    Like the margins' mean logarithms, it keeps equal columns from gaining freely.
    """
    return dependence.excess[..., None] * variances / 2


def _tabulate_levels(
    table: Array, shapes: Array, dependence: gaussian_copula.Dependence, encoding: Encoding
) -> Array:
    """Work out, for each level, all of the log-density that involves one column only."""
    x, places = score_tables.levels(encoding)
    scores, variances = score_tables.interpolate(table, places)
    assert variances is not None
    logs = _MARGINS.logs(x, Encoding(encoding.cells, Traits(edges=True, ties=True))).parts
    terms = (shapes[..., None] * logs[None]).sum(axis=2) - _blur_losses(dependence, variances)
    return score_tables.tabulate_levels(scores, terms)
