"""Finite mixtures of Beta, Dirichlet and Dirichlet-multinomial distributions, in JAX."""

from betajax import special
from betajax.em import Statistics, e_step, em_step, expected_log_likelihood, m_step
from betajax.families import (
    Beta,
    BetaBinomial,
    Dirichlet,
    DirichletMultinomial,
    Family,
    MultivariateBeta,
)
from betajax.fitting.driver import FitResult, Status, fit
from betajax.mixture import Mixture, log_likelihood, log_prob, responsibilities, sample
from betajax.selection import Criteria, Selection, criteria, select

__all__ = [
    "Beta",
    "BetaBinomial",
    "Criteria",
    "Dirichlet",
    "DirichletMultinomial",
    "Family",
    "FitResult",
    "Mixture",
    "MultivariateBeta",
    "Selection",
    "Statistics",
    "Status",
    "criteria",
    "e_step",
    "em_step",
    "expected_log_likelihood",
    "fit",
    "log_likelihood",
    "log_prob",
    "m_step",
    "responsibilities",
    "sample",
    "select",
    "special",
]
