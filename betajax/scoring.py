"""Criteria that weigh a mixture's likelihood against its size."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from betajax.blocks import sum_blocks
from betajax.cells import Traits
from betajax.double_precision import keeps_precision
from betajax.em import posterior, split_data
from betajax.families.base import Prior
from betajax.mixture import Mixture, encoding_of, log_weights, take_in
from betajax.options import as_fixed, as_prior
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


@keeps_precision
def criteria(
    mixture: Mixture,
    x: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    weight_kind: str = "auto",
    fixed: Any = None,
    labels: ArrayLike | None = None,
    row_prior: ArrayLike | None = None,
    weight_concentration_prior: float | None = None,
    shape_prior: tuple[float, float] | None = None,
    clean: bool = False,
) -> Criteria:
    """Score a mixture by message length, BIC, AIC, ICL and Laplace's approximation.

    For a rounded `Beta` column the likelihood uses each cell's probability, divided by its width.
    Only parameters that the data can determine are counted: not those of fixed or absent
    components or of constant columns, nor a concentration that single trials cannot show.

    Parameters
    ----------
    mixture : Mixture
    x : array_like, shape (N, d) or (N,)
    sample_weight, weight_kind : optional
        As for `fit`. The N of the criteria is the sum of frequencies, or Kish's effective sample
        size of relative weights.
    fixed, labels, row_prior, weight_concentration_prior : optional
        As they were given to `fit`.
    shape_prior : (float, float), optional
        The Gamma prior behind `laplace`; by default (0.1, 0.1).
    clean : bool, default False
        As for `log_prob`.

    Returns
    -------
    Criteria
    """
    mixture, data, traits = take_in(
        mixture,
        x,
        sample_weight,
        weight_kind=weight_kind,
        labels=labels,
        row_prior=row_prior,
        clean=clean,
        ties=True,
        pad=True,
    )
    shape_prior = LAPLACE_PRIOR if shape_prior is None else shape_prior
    prior = as_prior(weight_concentration_prior, shape_prior, data.x.dtype)
    return score_fit(mixture, data, traits, prior, as_fixed(fixed, mixture.n_components))[0]


@jax.jit
def score_fit(
    mixture: Mixture, data: Checked, traits: Traits, prior: Prior, fixed: Array | None = None
) -> tuple[Criteria, Array]:
    """Return the criteria, and the log-likelihood behind them."""
    family, params = mixture.family, mixture.params
    encoding = encoding_of(mixture, traits.untied)
    coefficients = family.coefficients(family.natural(params, encoding.cells), encoding)
    priors = log_weights(mixture.weights)

    def visit(rows: Checked) -> PyTree:
        features, offset = family.features(rows.x, encoding)
        joint = family.log_densities(coefficients, features) + priors[:, None]
        if traits.ties:
            joint += family.cell_correction(params, rows.x, encoding)
        if rows.log_priors is not None:
            joint += rows.log_priors.T
        members, log_probs = posterior(joint, rows.weights)
        entropy = (members * jnp.where(members > 0, log_probs[None] - joint, 0)).sum()
        log_likelihood = (rows.weights * (log_probs + offset)).sum()
        curvature = family.curvature(params, features, members, encoding)
        return log_likelihood, entropy, rows.weights.sum(), curvature

    log_likelihood, entropy, n, curvature = sum_blocks(visit, split_data(data))
    present = mixture.weights != 0
    fitted = present if fixed is None else present & ~fixed
    k, log_shares = present.sum(dtype=n.dtype), jnp.where(present, priors, 0)
    by_component = (
        jnp.asarray(family.n_identified(params, curvature, encoding.cells), n.dtype),
        *family.parameter_costs(params, n * jnp.exp(log_shares), curvature, encoding.cells, prior),
    )
    n_free, message, laplace = (jnp.where(fitted, value, 0).sum() for value in by_component)
    n_free += k - 1

    message += ((k - 1) * jnp.log(n / 12) - log_shares.sum() + n_free) / 2 - jax.lax.lgamma(k)
    if data.log_priors is None:
        # The order of components that nothing tells apart need not be stated.
        message -= jax.lax.lgamma(fitted.sum(dtype=n.dtype) + 1)
    laplace += _laplace_weights_cost(log_shares, priors.max(), n, k, prior.extra_count)
    bic = n_free * jnp.log(n) - 2 * log_likelihood
    return Criteria(
        mml=message - log_likelihood,
        bic=bic,
        aic=2 * n_free - 2 * log_likelihood,
        icl=bic + 2 * entropy,
        laplace=laplace - log_likelihood,
    ), log_likelihood


def _laplace_weights_cost(
    log_shares: Array, largest: Array, n: Array, k: Array, extra_count: Array
) -> Array:
    """Return what the weights add to Laplace's criterion, with their prior against a flat one."""
    # The Hessian over K − 1 weights is taken as diagonal, N/wⱼ, as in R; the largest is left out.
    volume = (k - 1) * jnp.log((n + k * extra_count) / (2 * math.pi)) - log_shares.sum() + largest
    log_gammas = jax.lax.lgamma(jnp.stack([k * (extra_count + 1), k, extra_count + 1]))
    normaliser = log_gammas[0] - log_gammas[1] - k * log_gammas[2]
    return volume / 2 - normaliser - extra_count * log_shares.sum()
