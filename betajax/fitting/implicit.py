"""Derivatives of a fit with respect to its data, by the implicit function theorem.

At the optimum the gradient g(θ, data) is zero, so dθ = (−H)⁻¹·∂g/∂data·d(data). The iterations play
no part, and the cells are held fixed.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from betajax.cells import Traits
from betajax.coordinates import constrain, unconstrain
from betajax.families.base import Prior
from betajax.fitting.job import Job
from betajax.fitting.result import FitResult
from betajax.information import information_product, movable, score
from betajax.mixture import Mixture, sum_log_probs
from betajax.tracing import PyTree
from betajax.validation import Checked


def attach_derivatives(result: FitResult, job: Job) -> FitResult:
    """Make a result that was computed without derivatives depend on the job's data and priors."""
    assert result.statistics is not None
    inputs = (job.data._replace(valid=None), job.prior, job.unit)
    found = (result.mixture, result.log_likelihood)
    borrowed = job.family.borrowed(
        result.mixture.params, result.statistics.scaled(1 / job.unit).sums
    )
    mask = movable(result.mixture, borrowed, job.fixed)
    mixture, log_likelihood = _optimum(job.encoding.traits, found, inputs, mask)
    return result._replace(mixture=mixture, log_likelihood=log_likelihood)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _optimum(
    traits: Traits, found: tuple[Mixture, Array], inputs: tuple[Checked, Prior, Array], mask: Array
) -> tuple[Mixture, Array]:
    return found


@_optimum.defjvp
def _optimum_jvp(traits: Traits, primals: PyTree, tangents: PyTree) -> PyTree:
    _, (data, prior, unit), mask = primals
    data_dot, prior_dot, unit_dot = tangents[1]
    mixture, log_likelihood = _optimum(traits, *primals)
    point, unravel = ravel_pytree(unconstrain(mixture))

    def gradient(data: Checked, prior: Prior) -> Array:
        return jnp.where(mask, score(mixture, point, data, traits, prior), 0)

    def solve(product: Callable[[Array], Array], push: Array) -> Array:
        tol, maxiter = float(np.finfo(point.dtype).eps) ** 0.75, min(10 * len(point), 5000)
        return jax.scipy.sparse.linalg.cg(product, push, tol=tol, maxiter=maxiter)[0]

    # JAX 0.10 cannot transpose `cg` on its own.
    shift = jax.lax.custom_linear_solve(
        information_product(mixture, data, traits, prior, mask),
        jax.jvp(gradient, (data, prior), (data_dot, prior_dot))[1],
        solve,
        symmetric=True,
    )

    def outputs(point: Array, data: Checked, unit: Array) -> tuple[Mixture, Array]:
        moved = constrain(jax.lax.stop_gradient(mixture), unravel(point))
        return moved, unit * sum_log_probs(moved, data, traits.untied)

    changes = jax.jvp(outputs, (point, data, unit), (shift, data_dot, unit_dot))[1]
    return (mixture, log_likelihood), changes
