"""The estimator for Beta margins joined by a Gaussian copula."""

from betajax.estimators.base import MixtureEstimator
from betajax.families import CopulaBeta
from betajax.mixture import Mixture


class CopulaBetaMixture(MixtureEstimator):
    """A mixture of Beta columns that may have any correlation within a component.

    `shapes_` has shape (K, d, 2). See `MixtureEstimator` for the parameters and other attributes.

    Attributes
    ----------
    correlations_ : ndarray, shape (K, d, d)
        The correlation matrices of the columns' normal scores.
    """

    family = CopulaBeta()

    def _keep(self, mixture: Mixture) -> None:
        super()._keep(mixture)
        self.correlations_ = mixture.params.correlation
