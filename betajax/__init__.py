"""Finite mixtures of Beta, Dirichlet and Dirichlet-multinomial distributions, in JAX."""

import importlib
from typing import TYPE_CHECKING, Any

from betajax import conjugate, segmentation, special
from betajax.cells import Cells
from betajax.chunks import Chunks
from betajax.coordinates import Unconstrained, constrain, unconstrain
from betajax.em import Statistics, e_step, em_step, expected_log_likelihood, m_step
from betajax.families import (
    Beta,
    BetaBinomial,
    CopulaBeta,
    CustomFamily,
    Dirichlet,
    DirichletMultinomial,
    Family,
    MultivariateBeta,
)
from betajax.fitting.driver import find_cells, fit
from betajax.fitting.result import FitResult, Status
from betajax.io import load, save
from betajax.marginals import cdf, covariance, mean, ppf, sf, thresholds
from betajax.mixture import Mixture, log_likelihood, log_prob, responsibilities, sample
from betajax.online import online_step
from betajax.scoring import Criteria, criteria
from betajax.segmentation import segment
from betajax.selection import Selection, select
from betajax.uncertainty import StandardErrors, standard_errors

if TYPE_CHECKING:
    from betajax.estimators import (
        BetaBinomialMixture,
        BetaMixture,
        CopulaBetaMixture,
        DirichletMixture,
        DirichletMultinomialMixture,
        MixtureClassifier,
        MultivariateBetaMixture,
    )

__all__ = [
    "Beta",
    "BetaBinomial",
    "BetaBinomialMixture",
    "BetaMixture",
    "Cells",
    "Chunks",
    "CopulaBeta",
    "CopulaBetaMixture",
    "Criteria",
    "CustomFamily",
    "Dirichlet",
    "DirichletMixture",
    "DirichletMultinomial",
    "DirichletMultinomialMixture",
    "Family",
    "FitResult",
    "Mixture",
    "MixtureClassifier",
    "MultivariateBeta",
    "MultivariateBetaMixture",
    "Selection",
    "StandardErrors",
    "Statistics",
    "Status",
    "Unconstrained",
    "cdf",
    "conjugate",
    "constrain",
    "covariance",
    "criteria",
    "e_step",
    "em_step",
    "expected_log_likelihood",
    "find_cells",
    "fit",
    "load",
    "log_likelihood",
    "log_prob",
    "m_step",
    "mean",
    "online_step",
    "ppf",
    "responsibilities",
    "sample",
    "save",
    "segment",
    "segmentation",
    "select",
    "sf",
    "special",
    "standard_errors",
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
