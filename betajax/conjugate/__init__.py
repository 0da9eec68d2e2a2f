"""Bayesian inference for k class probabilities, under a Dirichlet prior or a mixture of them.

Classes lie on the last axis, and leading axes broadcast. For two classes, `successes=` and
`trials=` may replace `counts`. Results have the dtype of the prior. Invalid concrete input raises
`ValueError`; under a trace it gives NaN for that member of the batch.
"""

from betajax.conjugate.dirichlet import (
    credible_interval,
    jeffreys,
    log_evidence,
    mle,
    multinomial_log_prob,
    posterior_covariance,
    posterior_mean,
    posterior_mode,
    sample_posterior,
    update,
)
from betajax.conjugate.mixtures import (
    add_vague_component,
    log_predictive,
    predictive,
    update_mixture,
)
from betajax.conjugate.sample_size import effective_sample_size

__all__ = [
    "add_vague_component",
    "credible_interval",
    "effective_sample_size",
    "jeffreys",
    "log_evidence",
    "log_predictive",
    "mle",
    "multinomial_log_prob",
    "posterior_covariance",
    "posterior_mean",
    "posterior_mode",
    "predictive",
    "sample_posterior",
    "update",
    "update_mixture",
]
