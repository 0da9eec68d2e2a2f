"""Unconstrained coordinates of a mixture, for optimisers and for derivatives."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.flatten_util import ravel_pytree

from betajax.mixture import Mixture, assemble
from betajax.mixture.forms import public_form, working_form
from betajax.mixture.ties import tie
from betajax.runtime.tracing import PyTree

_LOGIT_RANGE = 60
"""No weight falls further below the largest, since EM never leaves one that underflows to 0."""


class Unconstrained(NamedTuple):
    """A mixture's parameters as numbers that may take any real value.

    Attributes
    ----------
    logits : (K,)
        The logarithms of the weights, up to a constant.
    params : pytree
        The family's coordinates: for shapes, their logarithms. With point masses it is a pair, of
        those and the masses' logits.
    """

    logits: Array
    params: PyTree


@jax.jit
def unconstrain(mixture: Mixture) -> Unconstrained:
    """Return the mixture's parameters in coordinates that an optimiser may move freely.

    Parameters
    ----------
    mixture : Mixture

    Returns
    -------
    Unconstrained
    """
    mixture = working_form(mixture)
    logits = jnp.log(jnp.maximum(mixture.weights, np.finfo(mixture.weights.dtype).tiny))
    return Unconstrained(logits, mixture.family.to_coordinates(mixture.params))


@jax.jit
def constrain(like: Mixture, free: Unconstrained) -> Mixture:
    """Invert `unconstrain`.

    Parameters
    ----------
    like : Mixture
        It supplies the family and the cells. Its components of weight zero stay at zero.
    free : Unconstrained

    Returns
    -------
    Mixture
    """
    return public_form(constrain_active(working_form(like), free, like.weights != 0))


def constrain_active(like: Mixture, free: Unconstrained, active: Array) -> Mixture:
    """Invert `unconstrain`, with weight only on the `active` components, (K,)."""
    logits = jnp.maximum(free.logits, jax.lax.stop_gradient(free.logits.max()) - _LOGIT_RANGE)
    weights = jax.nn.softmax(jnp.where(active, logits, -jnp.inf))
    params = tie(like.family, like.family.from_coordinates(free.params), like.cells)
    return assemble(like.family, weights, params, like.cells)


def flat_coordinates(mixture: Mixture) -> tuple[Array, Callable[[Array], Unconstrained]]:
    """Return the coordinates as one vector, and the function that takes such a vector apart."""
    return ravel_pytree(unconstrain(mixture))
