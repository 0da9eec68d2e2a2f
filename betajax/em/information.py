"""Gradients and Hessian products of the log posterior, in unconstrained coordinates."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from betajax.em import Constraints, Statistics
from betajax.em.expectation import expect_rows
from betajax.em.inputs import ModelInputs
from betajax.em.maximisation import expected_log_likelihood, log_prior
from betajax.mixture import Mixture
from betajax.mixture.coordinates import Unconstrained, constrain_active, flat_coordinates
from betajax.mixture.ties import pool_sums, without_copies
from betajax.runtime.tracing import PyTree


def gradient_from_statistics(
    like: Mixture, free: Unconstrained, stats: Statistics, constraints: Constraints
) -> Array:
    """Return the gradient at `free`, as one vector, given the E-step's statistics there.

    By Fisher's identity it is the gradient of the expected log-likelihood, which needs no data.
    """

    def surrogate(free: Unconstrained) -> Array:
        mixture = constrain_active(like, free, constraints.active)
        return expected_log_likelihood(mixture, stats) + log_prior(mixture, constraints)

    return ravel_pytree(jax.grad(surrogate)(free))[0]


def gradient_at(point: Array, inputs: ModelInputs) -> Array:
    """Return the gradient at `point`, the flat coordinates of a mixture like that of `inputs`."""
    like, batch, flags, constraints, _ = inputs
    free = flat_coordinates(like)[1](point)
    stats = expect_rows(constrain_active(like, free, constraints.active), batch, flags)
    return gradient_from_statistics(like, free, stats, constraints)


def fitted_coordinates(mixture: Mixture, constraints: Constraints, sums: PyTree = None) -> Array:
    """Tell which coordinates the fit chose freely, as one vector.

    Besides those that the family holds, it leaves out the fixed components. The largest weight's
    logit is held too, since adding a constant to all the logits changes nothing.
    """
    logits = (jnp.arange(mixture.n_components) != mixture.weights.argmax()) & constraints.active
    family, cells = mixture.family, mixture.cells
    logits &= not family.has_gate()
    sums = None if sums is None else pool_sums(family, sums, cells)
    params = without_copies(family, family.free_coordinates(mixture.params, cells, sums), cells)
    params = constraints.keep_fixed(jax.tree.map(jnp.zeros_like, params), params)
    return ravel_pytree(Unconstrained(logits, params))[0]


def information_product(inputs: ModelInputs, mask: Array) -> Callable[[Array], Array]:
    """Return v ↦ −H·v for the Hessian H at the mixture, and the identity outside `mask`."""
    point = flat_coordinates(inputs.mixture)[0]

    def product(vector: Array) -> Array:
        tangent = jnp.where(mask, vector, 0)
        change = jax.jvp(lambda point: gradient_at(point, inputs), (point,), (tangent,))[1]
        return jnp.where(mask, -change, vector)

    return product
