"""Criteria that weigh a mixture's likelihood against its size."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from numpy.typing import ArrayLike

from betajax.data.batch import Batch
from betajax.data.blocks import sum_blocks
from betajax.data.precision import keeps_precision
from betajax.em.inputs import ModelInputs, ModelOptions, validate_model
from betajax.fitting.columns.charges import charge_columns, naming_cost
from betajax.mixture import Mixture
from betajax.mixture.scorer import RowScorer, posterior
from betajax.runtime.compiled import program
from betajax.runtime.tracing import PyTree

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

    For a rounded column the likelihood uses each cell's probability, divided by its width.
    Only parameters that the data can determine are counted: not those of fixed or absent
    components or of constant columns, nor a concentration that single trials cannot show. If the
    fit chose its columns, a shared parameter counts once, and every criterion pays to name them.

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
    options = with_laplace_prior(ModelOptions.among(locals()))
    return score_fit(validate_model(mixture, x, options, pad=True, spare_slots=True))[0]


def with_laplace_prior(options: ModelOptions) -> ModelOptions:
    """Fill in the default prior of Laplace's criterion."""
    return options.replace(shape_prior=LAPLACE_PRIOR) if options.shape_prior is None else options


@program
def score_fit(inputs: ModelInputs) -> tuple[Criteria, Array]:
    """Return the criteria, and the log-likelihood behind them."""
    mixture, batch, flags, (prior, active, fixed), _ = inputs
    by_cells, encoder = RowScorer.of(mixture, flags), mixture.family.encoder
    scorer, costs, _ = by_cells

    def visit(rows: Batch) -> PyTree:
        block, log_joint, offsets = by_cells.score(rows)
        responsibilities, log_probs = posterior(log_joint, block.weights)
        surprisals = jnp.where(responsibilities > 0, log_probs[None] - log_joint, 0)
        return (
            (block.weights * (log_probs + offsets)).sum(),
            (responsibilities * surprisals).sum(),
            block.weights.sum(),
            costs.curvature(block.features, responsibilities),
        )

    log_likelihood, entropy, n, curvature = sum_blocks(visit, batch.split(encoder.padding))
    fitted = active if fixed is None else active & ~fixed
    k, log_mixing = active.sum(dtype=n.dtype), jnp.where(active, scorer.log_weights, 0)
    counts, naming = n * jnp.exp(log_mixing), jnp.zeros_like(n)
    if mixture.cells.freedom is None:
        own = costs.charges(counts, curvature, prior)
        charges = [jnp.where(fitted, jnp.asarray(charge, n.dtype), 0) for charge in own]
    else:
        charges = [*charge_columns(costs, counts, curvature, prior, fitted)]
        naming = naming_cost(mixture.cells.freedom)
    n_free, message, laplace = (charge.sum() for charge in charges)
    n_free += k - 1

    message += ((k - 1) * jnp.log(n / 12) - log_mixing.sum() + n_free) / 2 - jax.lax.lgamma(k)
    if batch.log_priors is None:
        # The order of components that nothing tells apart need not be stated.
        message -= jax.lax.lgamma(fitted.sum(dtype=n.dtype) + 1)
    laplace += _laplace_weights_cost(log_mixing, scorer.log_weights.max(), n, k, prior.extra_count)
    misfit = naming - log_likelihood
    bic = n_free * jnp.log(n) + 2 * misfit
    return Criteria(
        mml=message + misfit,
        bic=bic,
        aic=2 * n_free + 2 * misfit,
        icl=bic + 2 * entropy,
        laplace=laplace + misfit,
    ), log_likelihood


def _laplace_weights_cost(
    log_mixing: Array, largest: Array, n: Array, k: Array, extra_count: Array
) -> Array:
    """Return what the weights add to Laplace's criterion, with their prior against a flat one."""
    # The Hessian over K − 1 weights is taken as diagonal, N/wⱼ, as in R; the largest is left out.
    volume = (k - 1) * jnp.log((n + k * extra_count) / (2 * math.pi)) - log_mixing.sum() + largest
    log_gammas = jax.lax.lgamma(jnp.stack([k * (extra_count + 1), k, extra_count + 1]))
    normaliser = log_gammas[0] - log_gammas[1] - k * log_gammas[2]
    return volume / 2 - normaliser - extra_count * log_mixing.sum()
