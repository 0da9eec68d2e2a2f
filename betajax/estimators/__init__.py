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
from betajax.estimators.regression import (
    BetaBinomialRegression,
    BetaRegression,
    DirichletRegression,
)
from betajax.estimators.table import TableMixture

__all__ = [
    "BetaBinomialMixture",
    "BetaBinomialRegression",
    "BetaMixture",
    "BetaRegression",
    "BinomialMixture",
    "CopulaBetaMixture",
    "DirichletMixture",
    "DirichletMultinomialMixture",
    "DirichletRegression",
    "MixtureClassifier",
    "MultivariateBetaMixture",
    "TableMixture",
]
