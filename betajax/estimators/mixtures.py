"""One estimator for each family. `MixtureEstimator` documents their parameters and attributes."""

from typing import Any

from betajax.estimators.base import MixtureEstimator
from betajax.families import Beta, BetaBinomial, Dirichlet, DirichletMultinomial, MultivariateBeta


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
    """A mixture of independent beta-binomial columns, for successes and failures.

    `X` has shape (N, d, 2), or is a table whose 2d columns are successes and failures in turn.
    `shapes_` has shape (K, d, 2). See `MixtureEstimator` for the parameters and attributes.
    """

    family = BetaBinomial()

    def _rows(self, table: Any) -> Any:
        if table.ndim != 2:
            return table
        if table.shape[1] % 2:
            raise ValueError(
                "BetaBinomialMixture needs columns in pairs of successes and failures; "
                f"got {table.shape[1]} feature(s)."
            )
        return table.reshape(len(table), -1, 2)
