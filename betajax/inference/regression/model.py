"""A regression as a problem for EM, and its solution in the user's coordinates."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.cells.geometry import at_edges
from betajax.data.batch import Batch, Covariates
from betajax.em.inputs import ModelInputs
from betajax.families.protocols import Family
from betajax.families.regression import LOG_PRECISION_LIMIT, Regressed, predictors
from betajax.families.regression.gating import Gated
from betajax.families.regression.scoring import gram
from betajax.fitting.inputs import Inputs
from betajax.fitting.result import FitResult, Status
from betajax.inference.regression.result import Regression, RegressionCoefficients
from betajax.inference.standard_errors import effects_on, no_error
from betajax.mixture import Mixture, assemble
from betajax.mixture.forms import public_form
from betajax.runtime.arrays import dot, first_that_holds, normalise, take
from betajax.runtime.compiled import program
from betajax.runtime.tracing import AnyArray, PyTree

_FLAT = 0.02
"""Coefficients with less information than this in some direction are on their way to infinity."""


class Solution(NamedTuple):
    """A fit in orthonormal designs. ``basis @ coefficients`` gives those of the user's design."""

    inputs: Inputs
    result: FitResult
    bases: Covariates


def _layers(family: Any, tree: PyTree) -> tuple[Any, PyTree, PyTree]:
    """Return the family inside any gate, its part of parameters or statistics, and the gate's."""
    return (family.base, *tree) if hasattr(tree, "gate") else (family, tree, None)


def with_covariates(inputs: Inputs, link: str) -> Inputs:
    """Return the inputs of a fit to the response alone, made to follow the batch's covariates."""
    family: Family = inputs.family
    flags, covariates, x = inputs.encoding.flags, inputs.batch.covariates, inputs.batch.x
    if covariates.mean is not None:
        # Each row has its own cell probabilities, so there is no table of them to share.
        family, flags = Regressed(family, link, x.shape[1] == 1), flags.with_levels(None)
    return inputs._replace(
        family=family if covariates.mixing is None else Gated(family),
        encoding=inputs.encoding._replace(flags=flags),
        search_flags=None,
    )


def _reader(solution: Solution) -> tuple[Array, Callable[[Mixture], RegressionCoefficients]]:
    """Return the order of the components by their mean, and what reads the user's coefficients."""
    inputs, result, bases = solution
    covariates, fitted = inputs.batch.covariates, result.mixture
    order = jnp.arange(fitted.n_components)
    if covariates.mean is not None:
        centre = dot(normalise(inputs.batch.weights), covariates.mean)
        levels = dot(_layers(fitted.family, fitted.params)[1].mean[:, 0], centre)
        order = jnp.lexsort((levels, fitted.weights == 0))

    def read(mixture: Mixture) -> RegressionCoefficients:
        _, own, gate = _layers(mixture.family, take(mixture.params, order))
        mixing = None if gate is None else dot(gate - gate[:1], bases.mixing.T)
        if covariates.mean is None:
            return RegressionCoefficients(mixing=mixing)
        mean, masses = dot(own.mean, bases.mean.T), own.masses
        if masses is not None:
            masses = dot(masses[0], bases.mean.T).reshape(*mixture.cells.has_pile.shape, -1)
        mean = mean[:, 0] if mixture.n_columns == 1 else mean
        return RegressionCoefficients(mean, dot(own.precision, bases.precision.T), mixing, masses)

    return order, read


@program
def average_mixture(solution: Solution) -> Mixture:
    """Return the distribution of a row that has the average covariates."""
    mixture, batch = solution.result.mixture, solution.inputs.batch
    family, params, _ = _layers(mixture.family, mixture.params)
    if batch.covariates.mean is not None:
        centre = jax.tree.map(lambda x: dot(normalise(batch.weights), x)[:, None], batch.covariates)
        params = take(family.row_params(predictors(params, centre), mixture.cells), 0)
        family = family.response
    return public_form(assemble(family, mixture.weights, params, mixture.cells))


@program
def conclude(solution: Solution) -> Regression:
    """Return the result as users see it."""
    (order, read), (inputs, result, _) = _reader(solution), solution
    mixture = result.mixture
    family, own, _ = _layers(mixture.family, mixture.params)
    if inputs.batch.covariates.mean is None:
        link, (family, params, masses) = "logit", family.as_shown(own, mixture.cells)
    else:
        link, params, masses = family.link, None, None
        family = getattr(family.response, "base", family.response)
    reached = result.log_likelihood, result.n_iter, _status(solution)
    return Regression(
        family, link, read(mixture), mixture.weights[order], params, masses, mixture.cells, *reached
    )


def _status(solution: Solution) -> Array:
    """Add what shows only in the rows: a precision or a coefficient that has no finite maximum."""
    (inputs, result, bases) = jax.lax.stop_gradient(solution)
    assert result.statistics is not None
    family, batch, active = inputs.family, inputs.batch, inputs.constraints.active
    _, sums, gate = _layers(family, result.statistics.scaled(1 / inputs.unit).sums)
    collapsed, blocks = np.False_, []
    if gate is not None and len(active) > 1:
        blocks.append(_gate_information(result.mixture.params.gate, batch, active)[None])
    if batch.covariates.mean is not None:
        params = _layers(family, result.mixture.params)[1]
        size, ridge = params.mean[0].size, inputs.constraints.prior.penalties.mean
        ridge = jax.scipy.linalg.block_diag(*[ridge] * params.mean.shape[1])
        means = sums.information[:, :size, :size] + ridge[None]
        predicted = predictors(params, jax.tree.map(jnp.transpose, batch.covariates))
        counted = (batch.weights > 0)[None, None] & active[:, None, None]
        if batch.x.ndim == 2:
            # A censored value has information in a step's scale, however far its mean has gone.
            limit = min(LOG_PRECISION_LIMIT - 1, -0.8 * np.log(np.finfo(means.dtype).eps))
            collapsed = (counted & (predicted.precision > limit)).any()
            means = jnp.where(_is_separated(solution, predicted.mean, counted), 0, means)
        blocks.append(means)
    flat = [(active & ~(jnp.linalg.eigvalsh(each)[:, 0] > _FLAT)).any() for each in blocks]
    invalid = ~jnp.isfinite(sum(leaf.sum() for leaf in jax.tree.leaves((bases, batch.covariates))))
    statuses = {
        Status.INVALID_INPUT: invalid | (result.status == int(Status.INVALID_INPUT)),
        Status.DEGENERATE: collapsed | (result.status == int(Status.DEGENERATE)),
        Status.SEPARATED: jnp.array(flat, bool).any(),
    }
    return first_that_holds(statuses, result.status)


def _gate_information(coefficients: Array, batch: Batch, active: Array) -> Array:
    """Return the information of the weights' coefficients, (K·r, K·r), beside the first ones.

    A covariate may separate groups of components, which no single component's block would show.
    """
    design, dtype = batch.covariates.mixing.T, coefficients.dtype
    shares = jax.nn.softmax(dot(coefficients, design), axis=0, where=active[:, None])
    pairs = jax.lax.map(
        lambda own: gram(shares * (own * batch.weights)[None], design, design), shares
    )
    same = np.eye(len(active), dtype=dtype)[..., None, None]
    pairs *= 1 - same
    held = (~active | (np.arange(len(active)) == 0)).repeat(len(design))
    whole = (same * pairs.sum(axis=1, keepdims=True) - pairs).swapaxes(1, 2).reshape(len(held), -1)
    return jnp.where(held[:, None] | held[None], np.eye(len(held), dtype=dtype), whole)


def _is_separated(solution: Solution, predicted: Array, counted: Array) -> AnyArray:
    """Tell whether some direction of the mean's design moves only values at a bound."""
    batch, (cells, flags) = solution.inputs.batch, solution.inputs.encoding
    if not flags.edges:
        return False
    design, inner = batch.covariates.mean, ~jnp.logical_or(*at_edges(batch.x.T, cells))
    least = jnp.linalg.eigvalsh(gram(jnp.where(inner, batch.weights[None], 0), design.T, design.T))[
        :, 0
    ]
    # Values at both bounds, or point masses, may still hold the predictor back.
    far = (counted & (jnp.abs(predicted) > 3)).any()
    return (least < 1e-4).any() & far


def standard_errors(solution: Solution) -> RegressionCoefficients:
    """Return the standard errors of the coefficients, from the observed information."""
    return _standard_errors(solution, no_error(solution.inputs.unit.dtype))


@program
def _standard_errors(solution: Solution, unknown: Array) -> RegressionCoefficients:
    inputs, result, _ = solution
    spare = inputs.constraints._replace(fixed=~inputs.constraints.active)
    flags = dataclasses.replace(inputs.encoding.flags, edges_in_cells=False, ties_in_cells=False)
    model = ModelInputs(result.mixture, inputs.batch, flags, spare, inputs.unit)
    return effects_on(_reader(solution)[1], model).errors(unknown)
