"""The component distributions. No code outside this package branches on a family."""

from betajax.families.beta import Beta
from betajax.families.binomial import Binomial
from betajax.families.categorical import Categorical
from betajax.families.copula import CopulaBeta
from betajax.families.counts import BetaBinomial, DirichletMultinomial
from betajax.families.custom import CustomFamily
from betajax.families.dirichlet import Dirichlet
from betajax.families.multivariate_beta import MultivariateBeta
from betajax.families.product import Product
from betajax.families.protocols import Family

__all__ = [
    "Beta",
    "BetaBinomial",
    "Binomial",
    "Categorical",
    "CopulaBeta",
    "CustomFamily",
    "Dirichlet",
    "DirichletMultinomial",
    "Family",
    "MultivariateBeta",
    "Product",
]
