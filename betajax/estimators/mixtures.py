"""One estimator for each family."""

import functools
from typing import ClassVar

from betajax.estimators.base import MixtureEstimator
from betajax.estimators.pairs import CountEstimator, PairsEstimator
from betajax.families import (
    Beta,
    BetaBinomial,
    Binomial,
    Dirichlet,
    DirichletMultinomial,
    MultivariateBeta,
)


class BetaMixture(MixtureEstimator):
    """A mixture of independent Beta columns, for values in [0, 1] or within `bounds`.

    Attributes
    ----------
    shapes_ : ndarray, shape (K, d, 2)
        The pair (a, b) of each component and column.

    Examples
    --------
    >>> import betajax as bj
    >>> X = [[0.1], [0.12], [0.15], [0.8], [0.85], [0.9]]
    >>> bj.BetaMixture(2, random_state=0).fit_predict(X).tolist()
    [0, 0, 0, 1, 1, 1]
    """

    family = Beta()
    __init__ = functools.partialmethod(MixtureEstimator.__init__, select_columns="auto")  # type: ignore[assignment]
    _input_tags: ClassVar = {"allow_nan": True}


class MultivariateBetaMixture(MixtureEstimator):
    """A mixture of Olkin–Liu multivariate Beta distributions, whose columns rise together.

    Attributes
    ----------
    shapes_ : ndarray, shape (K, d + 1)
        The shape of each column, and last the one that they share.
    """

    family = MultivariateBeta()
    _input_tags: ClassVar = {"allow_nan": True}


class DirichletMixture(MixtureEstimator):
    """A mixture of Dirichlet distributions, for rows that sum to 1.

    Attributes
    ----------
    shapes_ : ndarray, shape (K, d)
        The Dirichlet shapes.
    """

    family = Dirichlet()
    _input_tags: ClassVar = {"allow_nan": True}


class DirichletMultinomialMixture(CountEstimator):
    """A mixture of Dirichlet-multinomial distributions, for a dense or sparse table of counts.

    Attributes
    ----------
    shapes_ : ndarray, shape (K, d)
        The Dirichlet shapes.
    """

    family = DirichletMultinomial()
    _input_tags: ClassVar = {"sparse": True}


class BetaBinomialMixture(PairsEstimator):
    """A mixture of independent beta-binomial columns, for successes out of trials.

    `X` has shape (N, d, 2), or is a table whose 2d columns are successes and failures in turn. With
    ``trials=``, it holds only the successes, (N, d). The trials are then one number, one per row,
    or one per row and column, and every method that takes `X` needs them.

    Attributes
    ----------
    shapes_ : ndarray, shape (K, d, 2)
        The pair (a, b) of each component and column.

    Examples
    --------
    >>> import betajax as bj
    >>> model = bj.BetaBinomialMixture().fit([[0], [2], [9], [4]], trials=[20, 19, 24, 21])
    >>> model.means_.round(1).tolist()
    [[0.2]]
    """

    family = BetaBinomial()


class BinomialMixture(PairsEstimator):
    """A mixture of independent binomial columns. It takes `X` as `BetaBinomialMixture` does.

    Attributes
    ----------
    probabilities_ : ndarray, shape (K, d)
        The probabilities of success. `shape_prior` adds its shape to the successes and failures.
    """

    family = Binomial()
    _params_name = "probabilities"
