"""What a fitted estimator answers. It reads frames and returns NumPy arrays."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from betajax.data.arguments import as_column, check_count
from betajax.data.validation import InvalidValueError
from betajax.data.weights import as_weights
from betajax.em.inputs import ModelOptions
from betajax.estimators.reading import read_table
from betajax.estimators.summary import Summary, summarise
from betajax.estimators.training import Training
from betajax.families.protocols import Family
from betajax.fitting.criteria import Criteria, criteria
from betajax.fitting.options import FitOptions
from betajax.inference.intervals import (
    ConfidenceIntervals,
    confidence_intervals,
    intervals_and_errors,
)
from betajax.inference.resampling.bootstrap import N_REFITS, Bootstrap, bootstrap
from betajax.inference.resampling.likelihood_ratio import (
    N_REPLICATES,
    LikelihoodRatioTest,
    against_one_more,
)
from betajax.inference.standard_errors import StandardErrors, count_coordinates, standard_errors
from betajax.mixture import Mixture, marginals
from betajax.mixture.difference import difference_cdf, difference_ppf
from betajax.mixture.prediction import predict
from betajax.mixture.sampling import sample
from betajax.mixture.separation import separation
from betajax.mixture.thresholds import states, thresholds
from betajax.runtime.compiled import program

_SUMMARY_PARAMETERS = 200


class FittedMixture(DensityMixin, BaseEstimator):
    """The methods of `MixtureEstimator` that use its `mixture_`."""

    family: ClassVar[Family]
    mixture_: Mixture
    weights_: np.ndarray
    random_state: Any
    n_init: int
    tol: float
    max_iter: int
    _training: Training
    _allows_3d: ClassVar[bool] = False

    def _key(self) -> jax.Array:
        return new_key(self.random_state)

    def _rows(self, table: Any) -> Any:
        """Arrange a validated table as the family's rows."""
        return table

    def _table(self, X: Any, reset: bool, dtype: Any) -> Any:
        """Check the form of `X`. A subclass may take keywords that say how it is laid out."""
        table = read_table(self, X, reset=reset, dtype=dtype, allow_nd=self._allows_3d)
        # A memory map stays one, so that it is read piece by piece.
        return X if isinstance(X, np.memmap) and X.dtype == table.dtype else table

    def _column_names(self) -> list[str] | None:
        """Return a name for each of the mixture's columns, if the table had names."""
        names = getattr(self, "feature_names_in_", None)
        return None if names is None else list(names)

    @contextlib.contextmanager
    def _reading(
        self, X: ArrayLike, layout: dict[str, Any], *, reset: bool = False, dtype: Any = None
    ) -> Iterator[Any]:
        """Yield `X` as an array. Inside, JAX computes in its dtype and errors name its columns."""
        if not reset:
            check_is_fitted(self)
        table = self._table(X, reset, dtype, **layout)
        try:
            with jax.enable_x64(table.dtype == np.float64):
                yield self._rows(table)
        except InvalidValueError as error:
            raise error.named(self._column_names()) from None

    @contextlib.contextmanager
    def _rereading(
        self, X: ArrayLike, sample_weight: Any, layout: dict[str, Any]
    ) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Yield the training rows as `_reading` does, and the options of their fit."""
        with self._reading(X, layout) as x:
            yield x, self._training.options_for(x, sample_weight, same_rows=True)

    def _positions(self, columns: Any) -> list[int] | None:
        """Return the positions of one or more columns, which may be given by name."""
        if columns is None:
            return None
        names, listed = self._column_names() or [], np.array(columns, object).ravel()
        return [as_column(j, names) if isinstance(j, str) else j for j in listed]

    def _predict(self, X: ArrayLike, answer: str, layout: dict[str, Any]) -> np.ndarray:
        with self._reading(X, layout) as x:
            return predict(self.mixture_, x, answer)

    def predict(self, X: ArrayLike, **layout: Any) -> np.ndarray:
        """Return the likeliest component of each row, (N,)."""
        return self._predict(X, "labels", layout).astype(np.intp, copy=False)

    def predict_proba(self, X: ArrayLike, **layout: Any) -> np.ndarray:
        """Return the posterior probability of each component for each row, (N, K)."""
        return self._predict(X, "responsibilities", layout)

    def score_samples(self, X: ArrayLike, **layout: Any) -> np.ndarray:
        """Return the log-density of each row, (N,)."""
        return self._predict(X, "log_prob", layout)

    def score(
        self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None, **layout: Any
    ) -> float:
        """Return the mean log-likelihood of the rows. See `betajax.log_likelihood`."""
        with self._reading(X, layout) as x:
            weights = as_weights(sample_weight, x, need_some=True, exact=True)
            if weights is not None:
                x, weights = x[weights > 0], weights[weights > 0]
            scores = predict(self.mixture_, x, "evidence")
        return float(np.average(scores.astype(float), weights=weights))

    def criteria(
        self, X: ArrayLike, sample_weight: ArrayLike | None = None, **layout: Any
    ) -> Criteria:
        """Return all the criteria on `X`, as floats. Lower is better.

        On the training rows they use the weights, labels and row priors of the fit.
        """
        with self._reading(X, layout) as x:
            scores = criteria(self.mixture_, x, **self._training.options_for(x, sample_weight))
        return jax.tree.map(float, scores)

    def bic(self, X: ArrayLike, sample_weight: ArrayLike | None = None, **layout: Any) -> float:
        """Return the Bayesian information criterion on `X`. See `criteria`."""
        return float(self.criteria(X, sample_weight, **layout).bic)

    def aic(self, X: ArrayLike, sample_weight: ArrayLike | None = None, **layout: Any) -> float:
        """Return Akaike's information criterion on `X`. See `criteria`."""
        return float(self.criteria(X, sample_weight, **layout).aic)

    def mml(self, X: ArrayLike, sample_weight: ArrayLike | None = None, **layout: Any) -> float:
        """Return the message length of `X`, in nats. See `criteria`."""
        return float(self.criteria(X, sample_weight, **layout).mml)

    def icl(self, X: ArrayLike, sample_weight: ArrayLike | None = None, **layout: Any) -> float:
        """Return the integrated completed likelihood criterion on `X`. See `criteria`."""
        return float(self.criteria(X, sample_weight, **layout).icl)

    def standard_errors(
        self, X: ArrayLike, sample_weight: ArrayLike | None = None, **layout: Any
    ) -> StandardErrors:
        """Return standard errors, given the training rows. See `betajax.standard_errors`."""
        with self._rereading(X, sample_weight, layout) as (x, options):
            return to_numpy(standard_errors(self.mixture_, x, **options))

    def confidence_intervals(
        self,
        X: ArrayLike,
        level: float = 0.95,
        *,
        columns: Sequence[int | str] | None = None,
        sample_weight: ArrayLike | None = None,
        **layout: Any,
    ) -> ConfidenceIntervals:
        """Return intervals, given the training rows. See `betajax.confidence_intervals`.

        The `columns` may be given by name.
        """
        with self._rereading(X, sample_weight, layout) as (x, options):
            options["columns"] = self._positions(columns)
            return to_numpy(confidence_intervals(self.mixture_, x, level, **options))

    def bootstrap(
        self,
        X: ArrayLike,
        n: int = N_REFITS,
        *,
        parametric: bool = False,
        sample_weight: ArrayLike | None = None,
        **layout: Any,
    ) -> Bootstrap:
        """Refit the mixture to replicates of the training rows. See `betajax.bootstrap`."""
        with self._rereading(X, sample_weight, layout) as (x, options):
            options |= {"parametric": parametric, "tol": self.tol, "max_iter": self.max_iter}
            return to_numpy(bootstrap(self._key(), self.mixture_, x, n, **options))

    def likelihood_ratio_test(
        self,
        X: ArrayLike,
        n: int = N_REPLICATES,
        *,
        sample_weight: ArrayLike | None = None,
        **layout: Any,
    ) -> LikelihoodRatioTest:
        """Test the fit to the training rows. See `betajax.likelihood_ratio_test`."""
        with self._rereading(X, sample_weight, layout) as (x, options):
            options |= {"n_init": self.n_init, "tol": self.tol, "max_iter": self.max_iter}
            start = None if options.get("fixed") is None else self.mixture_
            settings = FitOptions(init=start, **options)
            return to_numpy(against_one_more(self._key(), self.mixture_, x, n, settings))

    def summary(
        self, X: ArrayLike | None = None, sample_weight: ArrayLike | None = None, **layout: Any
    ) -> Summary:
        """Return a readable table of the fit.

        The estimator does not keep `X`, so pass the training rows to get the criteria too, the
        numbers of censored and missing values, and 95% intervals and standard errors if the model
        has at most 200 parameters.
        """
        check_is_fitted(self)
        if X is None:
            return self._summarise(None, {}, None)
        with self._rereading(X, sample_weight, layout) as (x, options):
            return self._summarise(x, options, criteria(self.mixture_, x, **options))

    def _summarise(self, x: Any, options: dict[str, Any], scores: Criteria | None) -> Summary:
        return summarise(self, x, options, scores, *self._uncertainty(x, options))

    def _uncertainty(self, x: Any, options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        """Return the intervals and the standard errors that a summary shows, if any."""
        if x is None or count_coordinates(self.mixture_) > _SUMMARY_PARAMETERS:
            return None, {}
        return to_numpy(intervals_and_errors(self.mixture_, x, 0.95, None, ModelOptions(**options)))

    def separation(self) -> dict[Any, float]:
        """Rank the columns by how well they tell components apart. See `betajax.separation`."""
        scores = self._ask(separation)
        names = self._column_names() or range(len(scores))
        return {names[j]: float(scores[j]) for j in np.argsort(-scores, kind="stable")}

    def _ask(self, question: Any, *args: Any, **options: Any) -> Any:
        """Call a function of the fitted mixture, in the mixture's dtype."""
        check_is_fitted(self)
        with jax.enable_x64(self.weights_.dtype == np.float64):
            return to_numpy(question(self.mixture_, *args, **options))

    def _ask_about(self, question: Any, X: ArrayLike, **options: Any) -> np.ndarray:
        """Call a function of the fitted mixture and of one value per column."""
        if hasattr(X, "columns") and not self._allows_3d:
            validate_data(self, X, reset=False, skip_check_array=True)
        return self._ask(question, np.asarray(X), **options)

    def sample(
        self, n_samples: int = 1, *, total_count: ArrayLike | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return random rows, (n_samples, d), and their components. See `betajax.sample`."""
        n = check_count("n_samples", n_samples, 1)
        return self._ask(lambda mixture: sample(self._key(), mixture, n, total_count=total_count))

    def mean(self, **options: Any) -> np.ndarray:
        """Return the mixture's mean, (d,). See `betajax.mean`."""
        return self._ask(marginals.mean, **options)

    def covariance(self, **options: Any) -> np.ndarray:
        """Return the mixture's covariance, (d, d). See `betajax.covariance`."""
        return self._ask(marginals.covariance, **options)

    def cdf(self, X: ArrayLike, **options: Any) -> np.ndarray:
        """Return each column's distribution function, shaped like `X`. See `betajax.cdf`."""
        return self._ask_about(marginals.cdf, X, **options)

    def sf(self, X: ArrayLike, **options: Any) -> np.ndarray:
        """Return each column's survival function, shaped like `X`. See `betajax.sf`."""
        return self._ask_about(marginals.sf, X, **options)

    def ppf(self, q: ArrayLike, **options: Any) -> np.ndarray:
        """Return each column's quantiles, shaped like `q`. See `betajax.ppf`."""
        return self._ask_about(marginals.ppf, q, **options)

    def thresholds(self, *, column: int | str | None = None) -> np.ndarray:
        """Return the cut points in a column, by position or name. See `betajax.thresholds`."""
        if isinstance(column, str):
            column = as_column(column, self._column_names() or [])
        return self._ask(thresholds, column=column)

    def states(self, X: ArrayLike) -> np.ndarray:
        """Return each value's state by the thresholds, shaped like `X`. See `betajax.states`."""
        return self._ask_about(states, X)

    def difference_cdf(self, other: Any, d: ArrayLike) -> np.ndarray:
        """Return P(this − `other` ≤ d), shaped like `d`. See `betajax.difference_cdf`."""
        return self._ask(difference_cdf, other, d)

    def difference_ppf(self, other: Any, p: ArrayLike) -> np.ndarray:
        """Return quantiles of this − `other`, shaped like `p`. See `betajax.difference_ppf`."""
        return self._ask(difference_ppf, other, p)


def new_key(random_state: Any) -> jax.Array:
    """Draw a PRNG key from anything that scikit-learn takes for a random state."""
    return _seeded_key(np.int32(check_random_state(random_state).randint(2**31 - 1)))


@program
def _seeded_key(seed: jax.Array) -> jax.Array:
    return jax.random.key(seed)


def to_numpy(tree: Any) -> Any:
    """Turn the JAX arrays in `tree` into NumPy arrays that the user may change."""
    return jax.tree.map(lambda leaf: np.array(leaf) if isinstance(leaf, jax.Array) else leaf, tree)
