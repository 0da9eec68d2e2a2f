"""Estimators in the style of scikit-learn. Only this package imports it."""

from betajax.estimators.classifier import MixtureClassifier
from betajax.estimators.copula import CopulaBetaMixture
from betajax.estimators.mixtures import (
    BetaBinomialMixture,
    BetaMixture,
    DirichletMixture,
    DirichletMultinomialMixture,
    MultivariateBetaMixture,
)

__all__ = [
    "BetaBinomialMixture",
    "BetaMixture",
    "CopulaBetaMixture",
    "DirichletMixture",
    "DirichletMultinomialMixture",
    "MixtureClassifier",
    "MultivariateBetaMixture",
]
