"""Criteria that weigh a mixture's likelihood against its size."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from betajax.blocks import split_rows, sum_blocks
from betajax.cells import Traits
from betajax.em import posterior
from betajax.families.base import Prior
from betajax.mixture import Mixture, encoding_of, log_weights, row_weights, take_in
from betajax.options import as_prior
from betajax.tracing import PyTree
from betajax.validation import Checked

LAPLACE_PRIOR = (0.1, 0.1)
"""The Gamma prior on the shapes in R's DirichletMultinomial."""


class Criteria(NamedTuple):
    """Scores of a mixture on data. Lower is better.

    Attributes
    ----------
    mml : ()
        The message length of Wallace and Freeman, in nats.
    bic, aic : ()
        −2·log L + p·log N and −2·log L + 2p, for p free parameters.
    icl : ()
        `bic` plus twice the entropy of the responsibilities, so it favours separate clusters.
    laplace : ()
        Laplace's approximation to the negative log evidence, in nats. It assumes a mixture at the
        posterior mode under the same `shape_prior`.
    """

    mml: Array
    bic: Array
    aic: Array
    icl: Array
    laplace: Array


def criteria(
    mixture: Mixture,
    x: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    shape_prior: tuple[float, float] | None = None,
    clean: bool = False,
) -> Criteria:
    """Score a mixture by message length, BIC, AIC, ICL and Laplace's approximation.

    For a rounded `Beta` column the likelihood uses each cell's probability, divided by its width.
    Components of weight zero, and constant columns, are not counted.

    Parameters
    ----------
    mixture : Mixture
    x : array_like, shape (N, d) or (N,)
    sample_weight : array_like, shape (N,), optional
        Frequencies; their sum is the N of the criteria.
    shape_prior : (float, float), optional
        The Gamma prior behind `laplace`; by default (0.1, 0.1).
    clean : bool, default False
        As for `log_prob`.

    Returns
    -------
    Criteria
    """
    mixture, data, traits = take_in(mixture, x, sample_weight, clean=clean, ties=True, pad=True)
    prior = as_prior(None, LAPLACE_PRIOR if shape_prior is None else shape_prior, data.x.dtype)
    return score_fit(mixture, data, traits, prior)[0]


@jax.jit
def score_fit(
    mixture: Mixture, data: Checked, traits: Traits, prior: Prior
) -> tuple[Criteria, Array]:
    """Return the criteria, and the log-likelihood behind them."""
    family, params = mixture.family, mixture.params
    encoding = encoding_of(mixture, traits.untied)
    coefficients = family.coefficients(family.natural(params, encoding.cells), encoding)
    priors = log_weights(mixture.weights)

    def visit(block: PyTree) -> PyTree:
        x, weights = block
        features, offset = family.features(x, encoding)
        joint = family.log_densities(coefficients, features) + priors[:, None]
        if traits.ties:
            joint += family.cell_correction(params, x, encoding)
        members, log_probs = posterior(joint, weights)
        entropy = jnp.where(members > 0, members * (log_probs - joint), 0).sum()
        log_likelihood = (weights * (log_probs + offset)).sum()
        return log_likelihood, entropy, weights.sum(), family.curvature(params, features, members)

    log_likelihood, entropy, n, curvature = sum_blocks(visit, split_rows(data.x, row_weights(data)))
    present = mixture.weights != 0
    k = present.sum(dtype=n.dtype)
    log_shares = jnp.where(present, priors, 0)
    n_free = k * family.n_parameters(params, encoding.cells).astype(n.dtype) + k - 1
    costs = family.parameter_costs(
        params, n * jnp.exp(log_shares), curvature, encoding.cells, prior
    )
    message, laplace = (jnp.where(present, cost, 0).sum() for cost in costs)

    message += ((k - 1) * jnp.log(n / 12) - log_shares.sum() + n_free) / 2
    message -= jax.lax.lgamma(k) + jax.lax.lgamma(k + 1)
    # The Hessian over K − 1 weights is taken as diagonal, N/wⱼ, as in R; the largest is left out.
    laplace += ((k - 1) * jnp.log(n / (2 * math.pi)) - log_shares.sum() + priors.max()) / 2
    bic = n_free * jnp.log(n) - 2 * log_likelihood
    return Criteria(
        mml=message - log_likelihood,
        bic=bic,
        aic=2 * n_free - 2 * log_likelihood,
        icl=bic + 2 * entropy,
        laplace=laplace - log_likelihood,
    ), log_likelihood
