"""Finite mixtures of Beta, Dirichlet and Dirichlet-multinomial distributions, in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from betajax import conjugate, segmentation, special
from betajax.cells import Cells
from betajax.data.chunks import Chunks
from betajax.data.intervals import Intervals
from betajax.em import Statistics
from betajax.em.expectation import e_step
from betajax.em.maximisation import expected_log_likelihood, m_step
from betajax.em.steps import em_step, online_step
from betajax.families import (
    Beta,
    BetaBinomial,
    Binomial,
    Categorical,
    CopulaBeta,
    CustomFamily,
    Dirichlet,
    DirichletMultinomial,
    Family,
    MultivariateBeta,
    Product,
)
from betajax.fitting.criteria import Criteria, criteria
from betajax.fitting.fit import find_cells, fit
from betajax.fitting.result import FitResult, Status
from betajax.inference.intervals import ConfidenceIntervals, confidence_intervals
from betajax.inference.regression.fit import regress
from betajax.inference.regression.result import Regression, RegressionCoefficients
from betajax.inference.resampling.bootstrap import Bootstrap, bootstrap
from betajax.inference.resampling.likelihood_ratio import LikelihoodRatioTest, likelihood_ratio_test
from betajax.inference.selection import Selection, select
from betajax.inference.standard_errors import StandardErrors, standard_errors
from betajax.io import load, save
from betajax.mixture import Mixture
from betajax.mixture.coordinates import Unconstrained, constrain, unconstrain
from betajax.mixture.density import log_likelihood, log_prob, responsibilities
from betajax.mixture.difference import difference_cdf, difference_ppf
from betajax.mixture.marginals import cdf, covariance, mean, ppf, sf
from betajax.mixture.sampling import sample
from betajax.mixture.separation import separation
from betajax.mixture.thresholds import states, thresholds
from betajax.segmentation import segment

if TYPE_CHECKING:
    from betajax.estimators import (
        BetaBinomialMixture,
        BetaBinomialRegression,
        BetaMixture,
        BetaRegression,
        BinomialMixture,
        CopulaBetaMixture,
        DirichletMixture,
        DirichletMultinomialMixture,
        DirichletRegression,
        MixtureClassifier,
        MultivariateBetaMixture,
        TableMixture,
    )

__all__ = [
    "Beta",
    "BetaBinomial",
    "BetaBinomialMixture",
    "BetaBinomialRegression",
    "BetaMixture",
    "BetaRegression",
    "Binomial",
    "BinomialMixture",
    "Bootstrap",
    "Categorical",
    "Cells",
    "Chunks",
    "ConfidenceIntervals",
    "CopulaBeta",
    "CopulaBetaMixture",
    "Criteria",
    "CustomFamily",
    "Dirichlet",
    "DirichletMixture",
    "DirichletMultinomial",
    "DirichletMultinomialMixture",
    "DirichletRegression",
    "Family",
    "FitResult",
    "Intervals",
    "LikelihoodRatioTest",
    "Mixture",
    "MixtureClassifier",
    "MultivariateBeta",
    "MultivariateBetaMixture",
    "Product",
    "Regression",
    "RegressionCoefficients",
    "Selection",
    "StandardErrors",
    "Statistics",
    "Status",
    "TableMixture",
    "Unconstrained",
    "bootstrap",
    "cdf",
    "confidence_intervals",
    "conjugate",
    "constrain",
    "covariance",
    "criteria",
    "difference_cdf",
    "difference_ppf",
    "e_step",
    "em_step",
    "expected_log_likelihood",
    "find_cells",
    "fit",
    "likelihood_ratio_test",
    "load",
    "log_likelihood",
    "log_prob",
    "m_step",
    "mean",
    "online_step",
    "ppf",
    "regress",
    "responsibilities",
    "sample",
    "save",
    "segment",
    "segmentation",
    "select",
    "separation",
    "sf",
    "special",
    "standard_errors",
    "states",
    "thresholds",
    "unconstrain",
]


def __getattr__(name: str) -> Any:
    """Load scikit-learn and Matplotlib only when a name needs them."""
    if name == "plot":
        return importlib.import_module("betajax.plot")
    if name in __all__:
        return getattr(importlib.import_module("betajax.estimators"), name)
    raise AttributeError(f"module 'betajax' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "plot"]
