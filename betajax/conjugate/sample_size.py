"""The number of observations that a mixture prior is worth."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from betajax.conjugate.mixtures import Model, as_prior, shapes_of
from betajax.families import Dirichlet
from betajax.families.core.layouts import against_the_rest
from betajax.mixture import Mixture, marginals
from betajax.mixture.prediction import mixture_in
from betajax.mixture.scorer import log_weights
from betajax.runtime.arrays import normalise
from betajax.runtime.compiled import program
from betajax.runtime.tracing import certainly
from betajax.special import betaln

_PANELS = np.sinh(np.linspace(-9, 9, 109))
"""Where each component cuts the logit into panels, in standard deviations from its centre."""
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(8)


def effective_sample_size(mixture: Model, method: str = "moment") -> Array:
    """Return the number of observations that a mixture prior is worth.

    Parameters
    ----------
    mixture : Mixture, FitResult, Selection or fitted estimator
        As for `update_mixture`.
    method : {"moment", "elir"}, default "moment"
        "moment" gives Σα of the single Dirichlet with the same mean m and the same total variance:
        Σ mᵢ(1 − mᵢ)/Σ Var pᵢ − 1. "elir", for two classes, gives the expected local information
        ratio: the prior's mean of −p(1 − p) times the second derivative of its log-density.

    Returns
    -------
    Array, shape (...)

    Raises
    ------
    ValueError
        If ELIR diverges, as it does with a shape below 1 or a point mass. Under a trace it is NaN.
    """
    prior = as_prior(mixture)
    if method == "moment":
        return _by_moments(prior)
    if method != "elir":
        raise ValueError(f'method must be "moment" or "elir"; got {method!r}.')
    if prior.params.shape[-1] != 2:
        raise ValueError(f"ELIR needs a prior for two classes; got {prior.params.shape[-1]}.")
    given = mixture_in(mixture)
    piled = np.False_ if given.masses is None else given.masses.any(axis=(-3, -2, -1))
    if certainly(np.any, piled) or certainly(_diverges, prior):
        raise ValueError(
            "ELIR diverges for a prior with a shape below 1 or a point mass. Use "
            'method="moment", or a prior whose shapes are all at least 1.'
        )
    return _by_information(prior, piled)


def _diverges(prior: Mixture) -> Array:
    return ((shapes_of(prior) < 1).any(axis=-1) & (prior.weights > 0)).any(axis=-1)


@program
def _by_moments(prior: Mixture) -> Array:
    @functools.partial(jnp.vectorize, signature="(m),(m,k)->()")
    def size(weights: Array, shapes: Array) -> Array:
        one = Mixture(Dirichlet(), weights, shapes)
        bernoulli = against_the_rest(marginals.mean(one)).prod(axis=-1).sum()
        return (bernoulli / jnp.trace(marginals.covariance(one)) - 1).astype(shapes.dtype)

    return size(prior.weights, shapes_of(prior))


@program
def _by_information(prior: Mixture, piled: Array) -> Array:
    @functools.partial(jnp.vectorize, signature="(m),(m,2)->()")
    def size(weights: Array, shapes: Array) -> Array:
        own = jnp.where(shapes > 1, shapes[:, ::-1], 0).sum(axis=1)
        return (weights * own).sum() - _lost_by_mixing(weights, shapes)

    shapes = shapes_of(prior)
    sizes = size(normalise(prior.weights).astype(shapes.dtype), jnp.maximum(shapes, 1))
    return jnp.where(_diverges(prior) | piled, jnp.nan, sizes)


def _lost_by_mixing(weights: Array, shapes: Array) -> Array:
    """Return the prior's mean of p(1 − p) times the variance of the components' scores at p."""
    dtype, (a, b) = shapes.dtype, shapes.T[..., None]
    ends = jnp.log(a / b) + jnp.sqrt(1 / a + 1 / b) * _PANELS.astype(dtype)[None]
    ends = jax.lax.stop_gradient(ends).ravel().sort()
    halves = jnp.diff(ends)[:, None] / 2
    logits = (ends[:-1, None] + halves * (1 + _NODES.astype(dtype)[None])).reshape(1, -1)
    log_p, log_q = jax.nn.log_sigmoid(logits), jax.nn.log_sigmoid(-logits)
    # The density of the logit over p(1 − p) is the density of p.
    logs = log_weights(weights)[:, None] + (a - 1) * log_p + (b - 1) * log_q - betaln(a, b)
    scores = (a - 1) * jnp.exp(log_q) - (b - 1) * jnp.exp(log_p)
    centred = scores - (jax.nn.softmax(logs, axis=0) * scores).sum(axis=0, keepdims=True)
    heights = (jnp.exp(logs) * centred**2).sum(axis=0)
    return (heights * (halves * _WEIGHTS.astype(dtype)[None]).ravel()).sum()
