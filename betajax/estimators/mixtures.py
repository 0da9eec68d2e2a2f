"""One estimator for each family. `MixtureEstimator` documents their parameters and attributes."""

from typing import Any, ClassVar

import numpy as np

from betajax.estimators.base import MixtureEstimator
from betajax.families import Beta, BetaBinomial, Dirichlet, DirichletMultinomial, MultivariateBeta
from betajax.options import with_failures


class BetaMixture(MixtureEstimator):
    """A mixture of independent Beta columns, for values in [0, 1] or within `bounds`.

    `shapes_` has shape (K, d, 2). See `MixtureEstimator` for the parameters and attributes.

    Examples
    --------
    >>> import betajax as bj
    >>> X = [[0.1], [0.12], [0.15], [0.8], [0.85], [0.9]]
    >>> bj.BetaMixture(2, random_state=0).fit_predict(X).tolist()
    [0, 0, 0, 1, 1, 1]
    """

    family = Beta()


class MultivariateBetaMixture(MixtureEstimator):
    """A mixture of Olkin–Liu multivariate Beta distributions, whose columns rise together.

    `shapes_` has shape (K, d + 1). See `MixtureEstimator` for the parameters and attributes.
    """

    family = MultivariateBeta()


class DirichletMixture(MixtureEstimator):
    """A mixture of Dirichlet distributions, for rows that sum to 1.

    `shapes_` has shape (K, d). See `MixtureEstimator` for the parameters and attributes.
    """

    family = Dirichlet()


class DirichletMultinomialMixture(MixtureEstimator):
    """A mixture of Dirichlet-multinomial distributions, for a dense or sparse table of counts.

    `shapes_` has shape (K, d). See `MixtureEstimator` for the parameters and attributes.
    """

    family = DirichletMultinomial()


class BetaBinomialMixture(MixtureEstimator):
    """A mixture of independent beta-binomial columns, for successes out of trials.

    `X` has shape (N, d, 2), or is a table whose 2d columns are successes and failures in turn. With
    ``trials=``, it holds only the successes, (N, d). The trials are then one number, one per row,
    or one per row and column, and every method that takes `X` needs them.

    `shapes_` has shape (K, d, 2). See `MixtureEstimator` for the parameters and attributes.

    Examples
    --------
    >>> import betajax as bj
    >>> model = bj.BetaBinomialMixture().fit([[0], [2], [9], [4]], trials=[20, 19, 24, 21])
    >>> model.means_.round(1).tolist()
    [[0.2]]
    """

    family = BetaBinomial()

    __metadata_request__fit: ClassVar = {"trials": None}
    __metadata_request__partial_fit: ClassVar = {"trials": None}
    __metadata_request__predict: ClassVar = {"trials": None}
    __metadata_request__predict_proba: ClassVar = {"trials": None}
    __metadata_request__score: ClassVar = {"trials": None}

    def _table(self, X: Any, reset: bool, dtype: Any, trials: Any = None) -> Any:
        if reset:
            self._had_trials = trials is not None
        if self._had_trials != (trials is not None):
            raise ValueError(
                "This estimator was fitted on successes and trials=, so give trials= here too."
                if self._had_trials
                else "This estimator was fitted on successes and failures, so it takes no trials=."
            )
        if trials is None:
            return super()._table(X, reset, dtype)
        successes = np.asarray(X)[:, None] if np.ndim(X) == 1 else X
        return with_failures(super()._table(successes, reset, dtype), trials)

    def _column_names(self) -> list[str] | None:
        names = super()._column_names()
        return names if names is None or self._had_trials else names[::2]

    def _rows(self, table: Any) -> Any:
        if table.ndim != 2:
            return table
        if table.shape[1] % 2:
            raise ValueError(
                "BetaBinomialMixture needs columns in pairs of successes and failures; "
                f"got {table.shape[1]} feature(s)."
            )
        return table.reshape(len(table), -1, 2)
