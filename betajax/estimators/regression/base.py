"""What the regressors share: their fit, and their answers about new rows."""

import copy
import dataclasses
import functools
import inspect
import warnings
from typing import Any, ClassVar, Self

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import r2_score
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_consistent_length, check_is_fitted

from betajax.data.arguments import check_count
from betajax.data.batch import Covariates
from betajax.data.blocks import pad_rows, padded_size
from betajax.data.frames import only_columns, read_covariates
from betajax.data.validation import as_rows, check_rows
from betajax.estimators.fitted import new_key, to_numpy
from betajax.estimators.reading import check_frame
from betajax.estimators.regression.summary import summarise
from betajax.estimators.regression.terms import INTERCEPT, every_column, finite_matrix, mentions
from betajax.estimators.summary import Summary
from betajax.families import Family
from betajax.fitting.criteria import Criteria
from betajax.fitting.options import MAX_ITER, N_INIT, FitOptions
from betajax.fitting.result import Status
from betajax.inference.regression import model, questions
from betajax.inference.regression.fit import TOL, Design, Regressor, score_solution
from betajax.inference.regression.inputs import CollinearError, as_design
from betajax.inference.regression.result import Regression, RegressionCoefficients
from betajax.runtime.arrays import take

_FRACTIONS = (
    "y holds fractions k/n with small, varying n, so it was rounded to a coarser scale. Give the "
    "counts to BetaBinomialRegression instead, which allows for their sampling noise."
)
_WARNINGS = {
    Status.MAX_ITER: "The fit did not converge. Raise max_iter or tol, or use fewer terms.",
    Status.STALLED: "The fit stalled: no step raised the likelihood. Raise tol, or drop terms.",
    Status.DEGENERATE: (
        "A component has too few rows, copies another, or passes exactly through some rows, so "
        "that its precision has no bound. Use fewer components or terms."
    ),
    Status.SEPARATED: (
        "There is complete separation: some covariates predict a response at a bound, or a row's "
        "component, without error, so their coefficients have no finite estimate. Drop those "
        "terms, or for the mean set ridge."
    ),
}


class RegressionEstimator(RegressorMixin, BaseEstimator):
    """A regression for a proportion, or a mixture of them, fitted by maximum likelihood.

    `X` is an array, or a pandas or polars frame whose text and category columns get a coefficient
    for each level but the first. In a formula, an array's columns are x0, x1, …. A formula is code,
    which `fit` runs. All is computed in float64.

    Parameters
    ----------
    n_components : int or "auto", default 1
    mean : str, optional
        The right-hand side of a formula, such as ``"dose * group"``. By default, every column.
    precision : str, default "1"
        That for the logarithm of the precision, a + b.
    weights : str, default "1"
        That for the multinomial logit of the mixing weights.
    link : {"logit", "probit", "cloglog", "loglog"}, default "logit"
    ridge : float, default 0
        As for `betajax.regress`.
    bounds : array_like, shape (2,), optional
        This and the next five are as for `BetaMixture`.
    resolution : float, optional
    point_masses : bool, default True
    weight_kind : {"auto", "frequency", "relative"}, default "auto"
    n_init : int, default 2
    max_iter : int, default 1000
    tol : float, default 1e-6
    criterion : {"mml", "bic", "aic", "icl", "laplace"}, default "mml"
        "auto" tries K = 1, 2, … until two in a row fail to improve it.
    max_components : int, default 8
    random_state : int, RandomState or None

    Attributes
    ----------
    coef_ : ndarray, shape (K, p), or (K, d − 1, p) for a composition
        The coefficients of the mean, without the intercept. `terms_` names them.
    intercept_ : ndarray, shape (K,), or (K, d − 1)
    terms_ : list of str
    weights_ : ndarray, shape (K,)
        The components' shares of the training rows.
    result_ : Regression
        All the coefficients, in the order of `summary`.
    n_components_, status_, converged_, n_iter_, log_likelihood_
        As for `BetaMixture`.
    """

    family: ClassVar[Family]
    result_: Regression
    _designs: tuple[Any, ...]  # Those of the mean, the precision and any mixing weights.
    _solution: model.Solution | None = None  # It holds the training rows.

    def __init_subclass__(cls, **options: Any) -> None:
        """Complete a built-in regressor's docstring with the text above."""
        super().__init_subclass__(**options)
        if cls.__doc__ and cls.__module__.startswith("betajax."):
            shared = (inspect.getdoc(RegressionEstimator) or "").split("\n", 1)[1]
            cls.__doc__ = f"{inspect.cleandoc(cls.__doc__)}\n{shared}"

    def __init__(
        self,
        n_components: int | str = 1,
        *,
        mean: str | None = None,
        precision: str = "1",
        weights: str = "1",
        link: str = "logit",
        ridge: float = 0.0,
        bounds: Any = None,
        resolution: Any = None,
        point_masses: bool = True,
        weight_kind: str = "auto",
        n_init: int = N_INIT,
        max_iter: int = MAX_ITER,
        tol: float = TOL,
        criterion: str = "mml",
        max_components: int = 8,
        random_state: Any = None,
    ) -> None:
        self.n_components = n_components
        self.mean = mean
        self.precision = precision
        self.weights = weights
        self.link = link
        self.ridge = ridge
        self.bounds = bounds
        self.resolution = resolution
        self.point_masses = point_masses
        self.weight_kind = weight_kind
        self.n_init = n_init
        self.max_iter = max_iter
        self.tol = tol
        self.criterion = criterion
        self.max_components = max_components
        self.random_state = random_state

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        trials: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> Self:
        """Fit the regression. A fit that fails or is interrupted changes nothing.

        Parameters
        ----------
        X : array_like or DataFrame, shape (N, p)
        y : array_like, shape (N,), or (N, d) for a composition
        sample_weight : array_like, shape (N,), optional
        trials : array_like, shape (N,) or (), optional
            For counts, the trials of which `y` holds the successes.
        offset : array_like, shape (N,), optional
            A known term of the mean's linear predictor. Every other method then needs one too.

        Returns
        -------
        self
        """
        draft = copy.copy(self)
        with jax.enable_x64():
            draft._fit(X, y, sample_weight, trials, offset)
        if message := _WARNINGS.get(draft.status_):
            warnings.warn(message, ConvergenceWarning, stacklevel=2)
        if draft.result_.cells.coarsened is not None:
            warnings.warn(_FRACTIONS, UserWarning, stacklevel=2)
        self.__dict__ = draft.__dict__
        return self

    def _fit(self, X: Any, y: Any, sample_weight: Any, trials: Any, offset: Any) -> None:
        if self.mean is not None:
            X = only_columns(
                X, functools.partial(mentions, f"{self.mean} {self.precision} {self.weights}")
            )
        table = check_frame(self, X, reset=True)
        rows, (columns, levels) = self._response(y, trials, table), read_covariates(table)

        def learn(formula: str | None) -> Any:
            if formula is None or formula == "1":
                return INTERCEPT if formula else every_column(columns, levels)
            from betajax.estimators.regression.formulas import read_formula  # Slow to import.

            return read_formula(formula, columns, levels, len(rows))

        gated = self.weights != "1" and self.n_components != 1
        self._designs = (
            learn(self.mean),
            learn(self.precision),
            learn(self.weights) if gated else None,
        )
        self._had_offset = offset is not None
        self._parts = [str(name) for name in getattr(y, "columns", range(rows.shape[1]))]
        design = Design(self._covariates(columns, len(rows), offset), self.link, self.ridge)
        options = FitOptions.among(
            vars(self) | {"family": self.family, "sample_weight": sample_weight}
        )
        try:
            self._solution, k = self._solve(rows, design, options)
        except CollinearError as error:
            faulty: Any = self._designs[Covariates._fields.index(error.design)]
            raise CollinearError(error.design, [faulty.names[j] for j in error.columns]) from None
        result = to_numpy(model.conclude(self._solution))
        coefficients = _first_components(result.coefficients, k)
        self._report(
            dataclasses.replace(result, coefficients=coefficients, weights=result.weights[:k])
        )

    def _solve(
        self, y: np.ndarray, design: Design, options: FitOptions
    ) -> tuple[model.Solution, int]:
        """Return the fit and its number of components, to which it may add spare ones."""
        key = new_key(self.random_state)
        if self.n_components != "auto":
            k = check_count("n_components", self.n_components, 1)
            return Regressor(y, k, design, options).solve(key, k, k), k
        if self.criterion not in Criteria._fields:
            raise ValueError(
                f"criterion must be one of {Criteria._fields}; got {self.criterion!r}."
            )
        most = check_count("max_components", self.max_components, 1)
        return Regressor(y, 1, design, options).select(key, most, self.criterion)

    def _report(self, result: Regression) -> None:
        self.result_, self.weights_, self.n_components_ = (
            result,
            result.weights,
            len(result.weights),
        )
        self.status_, self.n_iter_ = Status(int(result.status)), int(result.n_iter)
        self.converged_ = self.status_ == Status.CONVERGED
        self.log_likelihood_ = float(result.log_likelihood)
        names, mean = self._designs[0].names, result.coefficients.mean
        slopes = np.array(names) != "Intercept"
        self.terms_ = [name for name in names if name != "Intercept"]
        self.coef_, self.intercept_ = mean[..., slopes], mean[..., ~slopes].sum(axis=-1)

    def _response(self, y: Any, trials: Any, table: Any) -> np.ndarray:
        """Return the family's rows."""
        if y is None:
            raise ValueError("A regression requires y to be passed, but the target y is None.")
        y = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
        check_consistent_length(table, y)
        return as_rows(self.family.encoder, self.family.encoder.from_table(y, 1, trials))

    def _covariates(self, columns: Any, n_rows: int, offset: Any) -> Covariates:
        if (offset is not None) != self._had_offset:
            raise ValueError(
                f"The fit had {'an' if self._had_offset else 'no'} offset, and so must this."
            )
        mean, precision, mixing = (d and finite_matrix(d, columns, n_rows) for d in self._designs)
        return Covariates(mean, precision, mixing, offset)

    def _ask(self, question: Any, X: Any, offset: Any, given: Any = lambda table: ()) -> np.ndarray:
        """Answer for each row. ``given(table)`` returns the question's other arguments."""
        check_is_fitted(self)
        if self.mean is not None:
            X = only_columns(X, list(getattr(self, "feature_names_in_", ())).__contains__)
        table = check_frame(self, X, reset=False)
        n, columns = table.shape[0], read_covariates(table)[0]
        # As in scikit-learn, columns go by position unless both tables have names.
        known, by_place = getattr(self, "feature_names_in_", None), [*columns.values()]
        if known is not None:
            columns = dict(zip(known, by_place, strict=True))
        else:
            columns = {str(j): values for j, values in enumerate(by_place)} | columns
            columns |= {f"x{j}": values for j, values in enumerate(by_place)}
        with jax.enable_x64():
            covariates = self._covariates(columns, n, as_design("offset", offset, n, np.float64))
            # Similar numbers of rows share a program.
            rows = pad_rows((covariates, given(table)), padded_size(n), 1)
            result = dataclasses.replace(self.result_, standard_errors=None)
            return np.array(np.asarray(questions.ask(result, *rows, question=question))[:n])

    def _trials(self, trials: Any, table: Any) -> np.ndarray | None:
        """Return each row's trials, if the response is a count."""
        totals = self.family.encoder.as_trials(trials)
        return None if totals is None else np.broadcast_to(totals, table.shape[:1])

    def _observed(self, y: Any, trials: Any, table: Any) -> tuple[np.ndarray]:
        check_rows(
            self.family.encoder, rows := self._response(y, trials, table), None, self.result_.cells
        )
        return (rows,)

    def predict(
        self, X: ArrayLike, *, trials: ArrayLike | None = None, offset: ArrayLike | None = None
    ) -> np.ndarray:
        """Return the mean of y, (N,) or (N, d). For counts without `trials`, it is a share."""
        means = _squeeze(self._ask(questions.mean, X, offset))
        return means if trials is None else means * self._trials(trials, means)

    def predict_quantiles(
        self,
        X: ArrayLike,
        q: ArrayLike,
        *,
        trials: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> np.ndarray:
        """Return the quantiles `q` of y, (N, *q.shape), with a last axis for any parts."""
        q = np.asarray(q, float)
        if not ((q >= 0) & (q <= 1)).all():
            raise ValueError(f"q must hold probabilities; got {q}.")

        def given(table: Any) -> Any:
            return np.tile(q.ravel(), (table.shape[0], 1)), self._trials(trials, table)

        found = self._ask(questions.quantiles, X, offset, given)
        return _squeeze(found.reshape(len(found), *q.shape, -1))

    def sample(
        self, X: ArrayLike, *, trials: ArrayLike | None = None, offset: ArrayLike | None = None
    ) -> np.ndarray:
        """Draw one response for each row, (N,) or (N, d), with the estimator's `random_state`."""

        def given(table: Any) -> Any:
            seeds = check_random_state(self.random_state).randint(
                2**62, size=table.shape[0], dtype=np.int64
            )
            return seeds, self._trials(trials, table)

        return _squeeze(self._ask(questions.draw, X, offset, given))

    def responsibilities(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        trials: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> np.ndarray:
        """Return the posterior probability of each component for each row, (N, K)."""
        return self._ask(
            questions.posterior, X, offset, lambda table: self._observed(y, trials, table)
        )

    def residuals(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        trials: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> np.ndarray:
        """Return quantile residuals, (N,) or (N, d), which are standard normal under the model.

        A count, a rounded value or a value on a pile is spread at random over its probability.
        """
        question = questions.probabilities_around
        ends = self._ask(question, X, offset, lambda table: self._observed(y, trials, table))
        places = check_random_state(self.random_state).uniform(ends[:, 0], ends[:, 1])
        return _squeeze(ndtri(places.clip(1e-300, 1 - 1e-16)))

    def score(
        self,
        X: ArrayLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        trials: ArrayLike | None = None,
        offset: ArrayLike | None = None,
    ) -> float:
        """Return the R² of the predicted mean."""
        check_is_fitted(self)
        with jax.enable_x64():
            rows = self._response(y, trials, X)
        if rows.ndim == 3:
            y, trials = rows[:, 0, 0], rows[:, 0].sum(axis=1)
        return r2_score(
            y, self.predict(X, trials=trials, offset=offset), sample_weight=sample_weight
        )

    @property
    def standard_errors_(self) -> RegressionCoefficients:
        """The standard errors of ``result_.coefficients``, from the observed information."""
        self._complete()
        assert self.result_.standard_errors is not None
        return self.result_.standard_errors

    @property
    def criteria_(self) -> Criteria:
        """The criteria on the training rows. Lower is better."""
        self._complete()
        return jax.tree.map(float, self.result_.criteria)

    def _complete(self) -> None:
        """Work out what costs more than the fit and is often not needed, and forget the rows."""
        check_is_fitted(self)
        if self._solution is not None:
            with jax.enable_x64():
                errors = to_numpy(model.standard_errors(self._solution))
                more = {
                    "standard_errors": _first_components(errors, self.n_components_),
                    "criteria": score_solution(self._solution),
                }
            self.result_, self._solution = dataclasses.replace(self.result_, **more), None  # type: ignore[arg-type]

    def summary(self, level: float = 0.95) -> Summary:
        """Return a table of the coefficients, with standard errors, intervals and p-values."""
        check_is_fitted(self)
        if not 0 < level < 1:
            raise ValueError(f"level must lie between 0 and 1; got {level!r}.")
        return summarise(self, level)


def _first_components(values: RegressionCoefficients, k: int) -> RegressionCoefficients:
    return take(values._replace(masses=None), slice(k))._replace(masses=values.masses)


def _squeeze(answers: np.ndarray) -> np.ndarray:
    """Drop the axis of the parts, if there is only one."""
    return answers[..., 0] if answers.shape[-1] == 1 else answers
