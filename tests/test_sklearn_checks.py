"""scikit-learn's own checks, with their data mapped into each family's support."""

import numpy as np
import pytest
from scipy import sparse, special
from sklearn.model_selection import GridSearchCV
from sklearn.utils import ClassifierTags
from sklearn.utils.estimator_checks import parametrize_with_checks

import betajax as bj
from tests.helpers import THREE, draw

pytestmark = pytest.mark.slow


def squash(table):
    """Map finite values into (0, 1), and leave the others for the estimator to judge."""
    return np.where(np.isfinite(table), special.expit(np.arcsinh(table)), table)


def two_columns(table):
    """Each width is compiled anew, so only `Beta` and `Counts` take all of the checks' widths."""
    # The check of sample weights has 30 columns, without which its noise has many maxima.
    return table if table.shape[1] == 30 else table[:, :2]


class Beta(bj.BetaMixture):
    def _rows(self, table):
        return squash(table)


class MultivariateBeta(bj.MultivariateBetaMixture):
    def _rows(self, table):
        return squash(two_columns(table))


class Copula(bj.CopulaBetaMixture):
    def _rows(self, table):
        return squash(two_columns(table))


class Dirichlet(bj.DirichletMixture):
    def _rows(self, table):
        parts = squash(two_columns(table))
        return parts / np.nan_to_num(parts, posinf=0).sum(axis=1, keepdims=True)


class Counts(bj.DirichletMultinomialMixture):
    def _rows(self, table):
        return np.rint(abs(table * 5)) if not sparse.issparse(table) else abs(table * 5).rint()


class TwoCounts(Counts):
    """The sparse checks take any `predict_proba` for a classifier's, and want two columns of it."""

    def __sklearn_tags__(self):
        tags = super().__sklearn_tags__()
        tags.classifier_tags = ClassifierTags(multi_class=False)
        return tags


class Pairs(bj.BetaBinomialMixture):
    def _rows(self, table):
        successes = np.rint(20 * squash(two_columns(table)))
        return np.stack([successes, 20 - successes], axis=-1)


@parametrize_with_checks(
    [
        *(kind(2) for kind in [Beta, MultivariateBeta, Copula, Dirichlet, Counts, Pairs]),
        bj.MixtureClassifier(Beta(random_state=0)),
    ]
)
# Some checks fit a single row, which rightly warns.
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_scikit_learns_checks(estimator, check):
    if isinstance(estimator, Counts) and "check_estimator_sparse_" in check.func.__name__:
        estimator = TwoCounts(2, random_state=0)
    if isinstance(estimator, Copula | Pairs) and "weight_equivalence" in check.func.__name__:
        # It asks for seven equal digits on 15 × 30 noise, where two components have many maxima.
        estimator = type(estimator)(tol=1e-14)
    if isinstance(estimator, Counts) and "weight_equivalence" in check.func.__name__:
        # It shuffles the rows, so both fits must find the better of two maxima 0.6 nats apart.
        estimator = Counts(2, n_init=100)
    check(estimator)


def test_grid_search_in_two_processes():
    search = GridSearchCV(bj.BetaMixture(random_state=0), {"n_components": [1, 3]}, cv=3, n_jobs=2)
    assert search.fit(draw(THREE, 1000)).best_params_ == {"n_components": 3}
