"""The estimator for Beta margins joined by a Gaussian copula."""

from typing import ClassVar

from betajax.estimators.base import MixtureEstimator
from betajax.families import CopulaBeta
from betajax.mixture import Mixture


class CopulaBetaMixture(MixtureEstimator):
    """A mixture of Beta columns that may have any correlation within a component.

    Attributes
    ----------
    shapes_ : ndarray, shape (K, d, 2)
        The pair (a, b) of each component and column.
    correlations_ : ndarray, shape (K, d, d)
        The correlation matrices of the columns' normal scores.
    """

    family = CopulaBeta()
    _input_tags: ClassVar = {"allow_nan": True}

    def _keep(self, mixture: Mixture) -> None:
        super()._keep(mixture)
        self.correlations_ = mixture.params.correlation
