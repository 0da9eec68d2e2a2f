"""Estimators in the style of scikit-learn. Only this package imports it."""

from betajax.estimators.classifier import MixtureClassifier
from betajax.estimators.copula import CopulaBetaMixture
from betajax.estimators.mixtures import (
    BetaBinomialMixture,
    BetaMixture,
    BinomialMixture,
    DirichletMixture,
    DirichletMultinomialMixture,
    MultivariateBetaMixture,
)
from betajax.estimators.table import TableMixture

__all__ = [
    "BetaBinomialMixture",
    "BetaMixture",
    "BinomialMixture",
    "CopulaBetaMixture",
    "DirichletMixture",
    "DirichletMultinomialMixture",
    "MixtureClassifier",
    "MultivariateBetaMixture",
    "TableMixture",
]
