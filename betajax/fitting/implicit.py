"""Derivatives of a fit with respect to its data, by the implicit function theorem.

At the optimum the gradient g(θ, data) is zero, so dθ = (−H)⁻¹·∂g/∂data·d(data). The iterations play
no part, and the cells are held fixed.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.data.batch import Batch, DataFlags
from betajax.em.information import fitted_coordinates, gradient_at, information_product
from betajax.em.inputs import ModelInputs
from betajax.families.protocols import Prior
from betajax.fitting.inputs import Inputs
from betajax.fitting.result import FitResult
from betajax.mixture import Mixture
from betajax.mixture.coordinates import constrain_active, flat_coordinates
from betajax.mixture.density import sum_log_probs
from betajax.mixture.inputs import as_recorded
from betajax.runtime.compiled import program
from betajax.runtime.tracing import PyTree


@program
def attach_derivatives(result: FitResult, inputs: Inputs) -> FitResult:
    """Make a result that was computed without derivatives depend on the data and the priors."""
    assert result.statistics is not None
    batch, constraints = inputs.batch._replace(valid=None), inputs.constraints
    # Those flags bring a `cond`, which JAX cannot transpose once `vmap` has batched it.
    flags = dataclasses.replace(inputs.encoding.flags, edges_in_cells=False, ties_in_cells=False)
    model = ModelInputs(result.mixture, batch, flags, constraints, inputs.unit)
    sums = result.statistics.scaled(1 / inputs.unit).sums
    mask = fitted_coordinates(result.mixture, constraints, sums)
    mixture, log_likelihood = _optimum(model, result.log_likelihood, mask)
    return result._replace(mixture=mixture, log_likelihood=log_likelihood)


@jax.custom_jvp
def _optimum(model: ModelInputs, log_likelihood: Array, mask: Array) -> tuple[Mixture, Array]:
    return model.mixture, log_likelihood


@_optimum.defjvp
def _optimum_jvp(primals: PyTree, tangents: PyTree) -> PyTree:
    mixture, log_likelihood = _optimum(*primals)
    model, dots, mask = primals[0]._replace(mixture=mixture), tangents[0], primals[2]
    point, unravel = flat_coordinates(mixture)

    def gradient(batch: Batch, flags: DataFlags, prior: Prior) -> Array:
        constraints = model.constraints._replace(prior=prior)
        moved = model._replace(batch=batch, flags=flags, constraints=constraints)
        return jnp.where(mask, gradient_at(point, moved), 0)

    def solve(product: Callable[[Array], Array], push: Array) -> Array:
        tol, maxiter = float(np.finfo(point.dtype).eps) ** 0.75, min(10 * len(point), 5000)
        return jax.scipy.sparse.linalg.cg(product, push, tol=tol, maxiter=maxiter)[0]

    shift = jax.lax.custom_linear_solve(
        information_product(model, mask),
        jax.jvp(
            gradient,
            (model.batch, model.flags, model.constraints.prior),
            (dots.batch, dots.flags, dots.constraints.prior),
        )[1],
        solve,
        symmetric=True,
    )

    def outputs(point: Array, batch: Batch, flags: DataFlags, unit: Array) -> tuple[Mixture, Array]:
        like = jax.lax.stop_gradient(mixture)
        moved = constrain_active(like, unravel(point), like.weights != 0)
        scored, flags = as_recorded(moved, flags)
        return moved, unit * sum_log_probs(scored, batch, flags)

    changes = jax.jvp(
        outputs,
        (point, model.batch, model.flags, model.unit),
        (shift, dots.batch, dots.flags, dots.unit),
    )[1]
    return (mixture, log_likelihood), changes
