"""The component distributions. No code outside this package branches on a family."""

from betajax.families.base import Family
from betajax.families.beta import Beta
from betajax.families.copula import CopulaBeta
from betajax.families.counts import BetaBinomial, DirichletMultinomial
from betajax.families.custom import CustomFamily
from betajax.families.dirichlet import Dirichlet
from betajax.families.multivariate_beta import MultivariateBeta

__all__ = [
    "Beta",
    "BetaBinomial",
    "CopulaBeta",
    "CustomFamily",
    "Dirichlet",
    "DirichletMultinomial",
    "Family",
    "MultivariateBeta",
]
