"""Components whose mean and precision are linear in covariates, through a link.

The statistics of an E-step are the gradient in the coefficients and their information, so the
M-step is one step of Fisher scoring. The designs are orthonormal: see `Covariates`.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells import Cells, Encoding
from betajax.cells.geometry import on_piles
from betajax.data.batch import Covariates, Covaried, DataFlags
from betajax.families.inflated import Inflated, WithMasses
from betajax.families.inflated.costs import naming_costs
from betajax.families.protocols import Charges, Costs, Family, GradientStep, Prior, SearchHints
from betajax.families.regression import links, scoring
from betajax.families.regression.encoder import Response, ResponseEncoder, least_squares
from betajax.runtime.arrays import dot, normalise
from betajax.runtime.tracing import AnyArray, PyTree
from betajax.special.gamma import log_normaliser, log_ways

LOG_PRECISION_LIMIT = 23.0
_LOGIT_LIMIT = 25.0
_PRIOR_RANGE = 10.0
"""The criteria take a coefficient of an orthonormal design to be uniform over so wide a range."""


class Coefficients(NamedTuple):
    """The coefficients of K components. All have the same for the masses."""

    mean: Array  # (K, R, p): for one predictor less than the response has parts.
    precision: Array  # (K, q)
    masses: Array | None  # (K, M, p): for each place of `Cells.piles`, against no mass.


class Terms(NamedTuple):
    """The coefficients, and zeros in whose place the statistics hold their information."""

    coefficients: Coefficients
    information: Array
    about_masses: Array | None  # (K, M, p, p)


@dataclasses.dataclass(frozen=True, eq=False)
class Regressed(Family):
    """The family of the `response`, with any point masses, whose parameters follow covariates."""

    response: Any
    link: str
    paired: bool  # The response is one proportion, or one count out of its trials.

    hints = SearchHints(cost=10)
    step_rule = GradientStep()

    @property
    def encoder(self) -> ResponseEncoder:
        """What reads the response."""
        return ResponseEncoder(self.response.encoder.name, self.response.encoder)

    def n_columns(self, params: Coefficients, batch_rank: int = 0) -> int:
        """Return the width of the response."""
        return 1 if self.paired else params.mean.shape[-2] + 1

    def pass_cost(self, flags: DataFlags) -> float:
        """Allow for the integrals of each recorded value."""
        return self.hints.cost * (30 if flags.ties or flags.edges else 1)

    def fewest_rows(self, params: Coefficients) -> float:
        """Ask for more rows than coefficients, since it could otherwise pass through them all."""
        return params.mean.shape[2] + params.precision.shape[1]

    def to_coordinates(self, params: Coefficients) -> Coefficients:
        """Keep one copy of those of the masses."""
        return params._replace(masses=None if params.masses is None else params.masses[:1])

    def from_coordinates(self, coordinates: Coefficients) -> Coefficients:
        """Invert `to_coordinates`."""
        if (masses := coordinates.masses) is None:
            return coordinates
        return coordinates._replace(masses=masses.repeat(len(coordinates.mean), axis=0))

    def free_coordinates(self, params: Coefficients, cells: Cells, sums: PyTree = None) -> PyTree:
        """Leave out the places without a pile."""
        free = super().free_coordinates(params, cells)
        if free.masses is None:
            return free
        return free._replace(masses=free.masses & cells.has_pile.reshape(1, -1, 1))

    # The E-step

    def natural(self, params: Coefficients, cells: Cells) -> Terms:
        """Return the coefficients."""
        (k, r, p), masses = params.mean.shape, params.masses
        size, dtype = r * p + params.precision.shape[1], params.mean.dtype
        about_masses = None if masses is None else jnp.zeros((*masses.shape, p), dtype)
        return Terms(params, jnp.zeros((k, size, size), dtype), about_masses)

    def log_densities(self, coefficients: Terms, features: Covaried) -> Array:
        """Return the log-densities less the offset, (K, B)."""
        predicted = predictors(coefficients.coefficients, features.covariates)
        return self._log_densities(predicted, features.response)

    def row_params(self, predicted: Coefficients, cells: Cells) -> PyTree:
        """Return the parameters of the response's family for each row, on a first axis."""
        shapes = jnp.moveaxis(self._shapes(predicted), -1, 0)
        shapes = shapes[:, :, None] if self.paired else shapes
        if predicted.masses is None:
            return shapes
        logits = jnp.moveaxis(predicted.masses, -1, 0)
        return WithMasses(shapes, logits.reshape(*logits.shape[:2], *cells.has_pile.shape))

    def _shapes(self, predicted: Coefficients) -> Array:
        return links.to_means(self.link, predicted.mean, self.paired) * _precision(predicted)

    def _log_densities(self, predicted: Coefficients, response: Response) -> Array:
        if response.recorded is not None:
            x, encoding = response.recorded
            score = jax.vmap(self._score_row, (0, 0, None), 1)
            return score(self.row_params(predicted, encoding.cells), x, encoding)
        shapes, values = self._shapes(predicted), response.values
        assert values is not None
        if response.trials is None:
            return (shapes * values[None]).sum(axis=1) - log_normaliser(shapes.mT)
        whole = log_ways(_precision(predicted)[:, 0], response.trials[None])
        return log_ways(shapes, values[None]).sum(axis=1) - whole

    def _score_row(self, params: PyTree, row: Array, encoding: Encoding) -> Array:
        """Score a recorded value as a mixture without covariates would, (K,)."""
        family = self.response
        if centred := family.encoder.centre_flags(encoding):
            encoding = encoding._replace(flags=centred)
        features, offset = family.encoder.features(row[None], encoding)
        terms = family.coefficients(family.natural(params, encoding.cells), encoding)
        total = family.log_densities(terms, features) + offset[None]
        if centred:
            total += family.costs(params, encoding).cell_correction(row[None])
        return total[:, 0]

    def pull_back(self, coefficients: Terms, features: Covaried, responsibilities: Array) -> Terms:
        """Return the gradient and the information."""
        response, covariates = features
        predicted, to_coefficients = jax.vjp(
            lambda params: predictors(params, covariates), coefficients.coefficients
        )
        by_row = jax.vjp(lambda each: self._log_densities(each, response), predicted)[1]
        (gradient,) = to_coefficients(*jax.lax.optimization_barrier(by_row(responsibilities)))

        predicted, rows = jax.lax.stop_gradient((predicted, responsibilities * response.seen[None]))
        means, slope = jax.linearize(
            lambda eta: links.to_means(self.link, eta, self.paired), predicted.mean
        )
        axes = np.eye(means.shape[1] - 1, dtype=means.dtype)[:, None, :, None]
        slopes = jnp.stack([slope(axis + 0 * predicted.mean) / means for axis in axes], axis=1)
        about_masses, design = None, covariates.mean
        if predicted.masses is not None:
            assert response.recorded is not None
            in_use = response.recorded[1].cells.has_pile.reshape(1, -1, 1)
            odds = jnp.where(in_use, jnp.exp(predicted.masses), 0)
            shares = odds / (1 + (odds.sum(axis=1, keepdims=True) if self.paired else odds))
            weights = jax.lax.collapse(rows[:, None] * shares * (1 - shares), 0, 2)
            about_masses = scoring.gram(weights, design, design).reshape(*gradient.masses.shape, -1)
            rows *= 1 - shares.sum(axis=1) if self.paired else 1
        each = scoring.row_information(means, slopes, _precision(predicted), response.trials)
        each = jax.lax.optimization_barrier(each * rows[:, None, None])
        return Terms(gradient, scoring.add_up(each, design, covariates.precision), about_masses)

    # The M-step

    def log_prior(self, params: Coefficients, cells: Cells, prior: Prior) -> Array:
        """Return minus the quadratic penalties. That of the masses goes with the first."""
        penalties = prior.penalties
        total = _quadratic(params.mean, penalties.mean)
        total += _quadratic(
            (params.precision - penalties.centre[None])[:, None], penalties.precision
        )
        if params.masses is not None:
            first = np.arange(len(total)) == 0
            total += jnp.where(first, _quadratic(params.masses, penalties.masses), 0)
        return -total / 2

    def maximise(self, params: Coefficients, sums: Terms, cells: Cells, prior: Prior) -> PyTree:
        """Take one step of Fisher scoring."""
        (k, r, _), penalties = params.mean.shape, prior.penalties
        pull = jax.grad(lambda params: self.log_prior(params, cells, prior).sum())(params)
        slopes = jax.tree.map(jnp.add, sums.coefficients, pull)
        ridge = jax.scipy.linalg.block_diag(*[penalties.mean] * r, penalties.precision)
        mean, precision = scoring.scoring_step(
            sums.information + ridge[None], slopes.mean.reshape(k, -1), slopes.precision
        )
        masses = params.masses
        if masses is not None and sums.about_masses is not None:
            information = sums.about_masses.sum(axis=0) + penalties.masses[None]
            (change,) = scoring.scoring_step(information, slopes.masses.sum(axis=0))
            masses += jnp.where(cells.has_pile.reshape(-1, 1), change, 0)[None]
        return Coefficients(
            params.mean + mean.reshape(params.mean.shape), params.precision + precision, masses
        )

    def start(
        self, features: Covaried, responsibilities: Array, weights: Array, encoding: Encoding
    ) -> Coefficients:
        """Fit the linked values by least squares, and match the variance of the residuals."""
        response, covariates = features
        sets, design, masses = responsibilities * response.seen[None], covariates.mean, None
        if isinstance(self.response, Inflated):
            assert response.recorded is not None
            marks = on_piles(response.recorded[0].T, encoding.cells).reshape(-1, len(weights))
            shares = (dot(marks.astype(weights.dtype), weights) + 0.1) / (weights.sum() + 1)
            logits = jnp.where(encoding.cells.has_pile.ravel(), jnp.log(shares / (1 - shares)), 0)
            ones = least_squares(design, weights[None], jnp.ones_like(design[:1]))[0, :, 0]
            masses = jnp.tile(logits[:, None] * ones[None], (len(sets), 1, 1))
            sets = jnp.where(marks.any(axis=0)[None], 0.01 * sets, sets)
        # A value at a bound would have an infinite predictor, and one near it a far too large one.
        shares = 0.98 * response.shares + 0.02 * dot(response.shares, normalise(weights))[:, None]
        linked = links.to_predictors(self.link, shares, self.paired)
        mean = least_squares(design, sets, linked[None] - _or_zero(covariates.offset)).mT
        means = links.to_means(
            self.link, dot(mean, design) + _or_zero(covariates.offset), self.paired
        )

        def add_up(values: Array) -> Array:
            return (values.sum(axis=1) * sets).sum(axis=1)

        # Each coefficient uses up a row, and one more row is spread as widely as can be.
        widest, counts = add_up(means * (1 - means)), sets.sum(axis=1) + 1e-6
        spread = add_up((shares[None] - means) ** 2) / (widest + 1e-30) + 0.1 / (counts + 1) ** 2
        spread *= (counts + len(design)) / counts
        logs = jnp.log(jnp.maximum(1 / spread - 1, 0.5))[:, None, None] + 0 * shares[None, :1]
        logs -= _or_zero(covariates.precision_offset)
        return Coefficients(mean, least_squares(covariates.precision, sets, logs)[..., 0], masses)

    # Reports

    def sort_keys(self, params: Coefficients) -> Array:
        """Return numbers in (0, 1) that tell the components apart."""
        keys = jax.nn.sigmoid(params.mean.sum(axis=(1, 2)))
        return jnp.tile(keys[:, None], (1, self.n_columns(params)))

    def costs(self, params: Coefficients, encoding: Encoding) -> Costs:
        """Charge by the information."""
        return RegressedCosts(self, params, encoding)


class RegressedCosts(Costs):
    """The costs of coefficients, each stated as precisely as its information warrants."""

    def curvature(self, features: Covaried, responsibilities: Array) -> Terms:
        """Return the statistics of an E-step."""
        natural = self.family.natural(self.params, self.encoding.cells)
        return self.family.pull_back(natural, features, responsibilities)._replace(
            coefficients=None
        )

    def charges(self, counts: Array, curvature: Terms, prior: Prior) -> Charges:
        """Charge the masses to the first component, and their slopes under their own prior."""
        diagonal = jnp.diagonal(curvature.information, axis1=1, axis2=2)
        n_parameters, cells = jnp.full_like(counts, diagonal.shape[1]), self.encoding.cells
        message, laplace = (stating_cost(diagonal, each).sum(axis=1) for each in (12, 2 * math.pi))
        if curvature.about_masses is None:
            return Charges(n_parameters, message, laplace)
        about, penalty = curvature.about_masses.sum(axis=0), prior.penalties.masses
        volumes = jnp.linalg.slogdet(about + penalty[None])[1] - jnp.linalg.slogdet(penalty)[1]
        lengths = jnp.einsum("mp,pq,mq->m", self.params.masses[0], penalty, self.params.masses[0])
        in_use, first = cells.has_pile.ravel(), np.arange(len(counts)) == 0
        cost = jnp.where(in_use, (volumes + lengths) / 2, 0).sum() + naming_costs(cells).sum()
        n_more = len(penalty) * in_use.sum(dtype=counts.dtype)
        # The message adds half a nat for each parameter, which that cost already holds.
        more = Charges(n_more, cost - n_more / 2, cost)
        own = Charges(n_parameters, message, laplace)
        return jax.tree.map(lambda own, more: own + jnp.where(first, more, 0), own, more)


def stating_cost(information: Array, lattice: float) -> Array:
    """Return the nats that state coefficients with this `information`."""
    return jnp.log1p(information * _PRIOR_RANGE**2 / lattice) / 2


def predictors(params: Coefficients, covariates: Covariates) -> Coefficients:
    """Return the linear predictors of a block, with the rows in place of the covariates."""
    mean = dot(params.mean, covariates.mean) + _or_zero(covariates.offset)
    precision = dot(params.precision[:, None], covariates.precision)
    precision += _or_zero(covariates.precision_offset)
    if params.masses is None:
        return Coefficients(mean, precision, None)
    return Coefficients(
        mean, precision, dot(params.masses, covariates.mean).clip(-_LOGIT_LIMIT, _LOGIT_LIMIT)
    )


def _precision(predicted: Coefficients) -> Array:
    return jnp.exp(predicted.precision.clip(-LOG_PRECISION_LIMIT, LOG_PRECISION_LIMIT))


def _or_zero(offset: AnyArray | None) -> AnyArray:
    """Return an offset, (R, B), in the form that adds to K components."""
    return 0 if offset is None else offset[None]


def _quadratic(vectors: Array, matrix: Array) -> Array:
    return (dot(vectors, matrix) * vectors).sum(axis=(1, 2))
