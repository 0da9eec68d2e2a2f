"""Unconstrained coordinates of a mixture, for optimisers and for derivatives."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.mixture import Mixture, assemble
from betajax.tracing import PyTree

_LOGIT_RANGE = 60
"""No weight falls further below the largest, so none underflows to the 0 that marks it absent."""


class Unconstrained(NamedTuple):
    """A mixture's parameters as numbers that may take any real value.

    Attributes
    ----------
    logits : (K,)
        The logarithms of the weights, up to a constant.
    params : pytree
        The family's coordinates: for shapes, their logarithms.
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
    logits = jnp.log(jnp.maximum(mixture.weights, np.finfo(mixture.weights.dtype).tiny))
    return Unconstrained(logits, jax.vmap(mixture.family.unconstrain)(mixture.params))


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
    logits = jnp.maximum(free.logits, jax.lax.stop_gradient(free.logits.max()) - _LOGIT_RANGE)
    weights = jax.nn.softmax(jnp.where(like.weights == 0, -jnp.inf, logits))
    return assemble(like.family, weights, jax.vmap(like.family.constrain)(free.params), like.cells)
