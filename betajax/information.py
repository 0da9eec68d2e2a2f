"""Gradients and Hessian products of the log posterior, in unconstrained coordinates."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jax.flatten_util import ravel_pytree

from betajax.cells import Traits
from betajax.coordinates import Unconstrained, constrain, unconstrain
from betajax.em import Statistics, expect_rows, expected_log_likelihood, log_prior
from betajax.families.base import Prior
from betajax.mixture import Mixture
from betajax.tracing import PyTree, where_leading
from betajax.validation import Checked


def ascent(like: Mixture, free: Unconstrained, stats: Statistics, prior: Prior) -> Array:
    """Return the gradient at `free`, as one vector, given the E-step's statistics there.

    By Fisher's identity it is the gradient of the expected log-likelihood, which needs no data.
    """

    def surrogate(free: Unconstrained) -> Array:
        mixture = constrain(like, free)
        return expected_log_likelihood(mixture, stats) + log_prior(mixture, prior)

    return ravel_pytree(jax.grad(surrogate)(free))[0]


def score(like: Mixture, point: Array, data: Checked, traits: Traits, prior: Prior) -> Array:
    """Return the gradient at `point`, the flattened coordinates of a mixture shaped like `like`."""
    free = ravel_pytree(unconstrain(like))[1](point)
    return ascent(like, free, expect_rows(constrain(like, free), data, traits), prior)


def movable(mixture: Mixture, borrowed: PyTree | None, fixed: Array | None) -> Array:
    """Tell which coordinates the fit chose freely, as one vector.

    The others belong to constant columns or fixed components, are borrowed from a whole column, or
    sit at a limit. The largest weight's logit is held too, since adding a constant to all logits
    changes nothing.
    """
    family, weights = mixture.family, mixture.weights
    logits = (jnp.arange(len(weights)) != weights.argmax()) & (weights > 0)
    params = family.movable(mixture.params, mixture.cells)
    if borrowed is not None:
        params = jax.tree.map(lambda free, taken: free & ~taken, params, borrowed)
    if fixed is not None:
        params = jax.tree.map(lambda leaf: where_leading(fixed, False, leaf), params)
    return ravel_pytree(Unconstrained(logits, params))[0]


def information_product(
    mixture: Mixture, data: Checked, traits: Traits, prior: Prior, mask: Array
) -> Callable[[Array], Array]:
    """Return v ↦ −H·v for the Hessian H at `mixture`, and the identity outside `mask`."""
    point = ravel_pytree(unconstrain(mixture))[0]

    def product(vector: Array) -> Array:
        tangent = jnp.where(mask, vector, 0)
        change = jax.jvp(lambda p: score(mixture, p, data, traits, prior), (point,), (tangent,))[1]
        return jnp.where(mask, -change, vector)

    return product
