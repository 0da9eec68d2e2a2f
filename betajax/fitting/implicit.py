"""Derivatives of a fit with respect to its data, by the implicit function theorem.

At the optimum the gradient g(θ, data) is zero, so dθ = (−H)⁻¹·∂g/∂data·d(data). The iterations play
no part, and the cells are held fixed.
"""

import functools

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
    inputs = (job.data._replace(valid=None), job.prior)
    found = (result.mixture, result.log_likelihood)
    mixture, log_likelihood = _optimum(job.encoding.traits, found, inputs, job.fixed)
    return result._replace(mixture=mixture, log_likelihood=log_likelihood)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _optimum(
    traits: Traits, found: tuple[Mixture, Array], inputs: tuple[Checked, Prior], fixed: Array | None
) -> tuple[Mixture, Array]:
    return found


@_optimum.defjvp
def _optimum_jvp(traits: Traits, primals: PyTree, tangents: PyTree) -> PyTree:
    _, (data, prior), fixed = primals
    mixture, log_likelihood = _optimum(traits, *primals)
    point, unravel = ravel_pytree(unconstrain(mixture))
    mask = movable(mixture, fixed)

    _, push = jax.jvp(lambda d, p: score(mixture, point, d, traits, p), (data, prior), tangents[1])
    shift, _ = jax.scipy.sparse.linalg.cg(
        information_product(mixture, data, traits, prior, mask),
        jnp.where(mask, push, 0),
        tol=float(np.finfo(point.dtype).eps) ** 0.75,
        maxiter=min(10 * len(point), 5000),
    )

    def outputs(point: Array, data: Checked) -> tuple[Mixture, Array]:
        moved = constrain(jax.lax.stop_gradient(mixture), unravel(point))
        return moved, sum_log_probs(moved, data, traits.untied)

    return (mixture, log_likelihood), jax.jvp(outputs, (point, data), (shift, tangents[1][0]))[1]
