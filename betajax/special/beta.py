"""The logarithm of the Beta function, for two shapes or many."""

import jax
import jax.numpy as jnp
from jax import Array

from betajax.special.arguments import Numbers, broadcast_floats
from betajax.special.elementwise import blockwise
from betajax.special.gamma import log_normaliser


@jax.jit
def multibetaln(alpha: Numbers) -> Array:
    """Return log B(α) = Σ lgamma(αₚ) − lgamma(Σα), the Dirichlet's log-normaliser.

    Parameters
    ----------
    alpha : array_like, shape (..., P)
        Positive shapes, however unequal.

    Returns
    -------
    Array, shape (...)
        +inf where a shape is 0, and NaN where one is negative or not finite.
    """
    (shapes,) = broadcast_floats(alpha)
    if shapes.ndim == 0:
        raise ValueError("alpha needs a last axis that holds the shapes, got a scalar.")
    value = jnp.where((shapes == 0).any(-1), jnp.inf, log_normaliser(shapes))
    return value * jnp.where((shapes >= 0).all(-1), 1, jnp.nan)


@jax.jit
def betaln(a: Numbers, b: Numbers) -> Array:
    """Return log B(a, b) = lgamma(a) + lgamma(b) − lgamma(a + b).

    Parameters
    ----------
    a, b : array_like
        Positive shapes, however unequal. They broadcast together.

    Returns
    -------
    Array, of the broadcast shape
        +inf where a shape is 0, and NaN where one is negative or not finite.
    """
    return blockwise(lambda *pair: multibetaln(jnp.stack(pair, axis=-1)), *broadcast_floats(a, b))
