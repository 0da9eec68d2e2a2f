"""One regressor for each kind of response."""

from typing import Any

import numpy as np
from sklearn.utils import Tags

from betajax.estimators.regression.base import RegressionEstimator
from betajax.families import Beta, BetaBinomial, Dirichlet


class BetaRegression(RegressionEstimator):
    """Beta regression, for a response in [0, 1] or within `bounds`, with any zeros and ones."""

    family = Beta()


class BetaBinomialRegression(RegressionEstimator):
    """Beta-binomial regression, for successes out of `trials`, or paired with failures."""

    family = BetaBinomial()

    def _response(self, y: Any, trials: Any, table: Any) -> np.ndarray:
        if trials is None and np.ndim(y) == 1:
            raise ValueError("Successes need trials=, unless y pairs them with the failures.")
        return super()._response(y, trials, table)


class DirichletRegression(RegressionEstimator):
    """Dirichlet regression, for rows of `y` that sum to 1. The first part is the base."""

    family = Dirichlet()

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output, tags.target_tags.single_output = True, False
        return tags
