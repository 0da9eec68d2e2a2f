"""The estimator for a data frame as it comes."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from betajax.data.frames import Name, Schema, is_frame
from betajax.estimators.base import MixtureEstimator, Outcome
from betajax.estimators.dependence import as_start, exact_model, product, scouting_model
from betajax.estimators.fitted import to_numpy
from betajax.estimators.reading import check_frame
from betajax.estimators.recording import Recording, record
from betajax.estimators.summary import Summary, profile_clusters
from betajax.families import Beta
from betajax.families.categorical import MAX_CATEGORIES
from betajax.families.copula import DEPENDENCES
from betajax.fitting.inputs import chooses_columns
from betajax.fitting.options import MAX_ITER, N_INIT, TOL, FitOptions
from betajax.fitting.point_masses import unless_degenerate
from betajax.inference.intervals import ConfidenceIntervals
from betajax.inference.selection import check_criterion, fit_and_score
from betajax.mixture import Mixture

_MOST_CORRELATED = 100
"""With more continuous columns, "auto" takes them for independent, as a row costs their square."""


class TableMixture(MixtureEstimator):
    """A mixture for a pandas or polars frame, or an array, with no preprocessing.

    Text, category and Boolean columns are categorical, and so are numbers with at most two values.
    Other numbers are Betas between estimated bounds. Any value may be missing. A new category, or a
    number outside the bounds, gets a low score. A column of identifiers, free text or dates is
    refused by name.

    Parameters
    ----------
    n_components : int or "auto", default 1
    dependence : {"auto", "none", "shared", "full"}, default "auto"
        Whether the continuous columns are independent within a component, have one correlation
        matrix for all components, or one for each. "auto" leaves that to `criterion`. Categories,
        scales of at most 16 values and columns with piles are always independent.
    kinds : dict, optional
        "categorical" or "numeric", for any columns by name, or by position in an array.
    criterion : {"mml", "bic", "aic", "icl", "laplace", "cv"}, default "mml"
        What "auto" minimises. For a given K, "mml" stands in for "cv".
    max_components : int, default 32
        This and all the following parameters are as for `BetaMixture`.
    n_init : int, default 2
    tol : float, default 1e-3
    max_iter : int, default 1000
    point_masses : bool, default True
    select_columns : bool or "auto", default "auto"
        Chosen columns are independent, so where it is on, the dependence is "none".
    weight_kind : {"auto", "frequency", "relative"}, default "auto"
    weight_concentration_prior : float ≥ 1, optional
    random_state : int, RandomState or None
    verbose : int, default 0

    Attributes
    ----------
    dependence_ : str
    kinds_ : dict
        The kind of each column.
    categories_ : dict
        The values of each categorical column. Their positions are the codes in `mixture_`.
    probabilities_ : dict
        For each categorical column, the probabilities of its `categories_`, (K, L).
    means_ : ndarray, shape (K, d)
        In the units of the data, and NaN for a column whose categories are not numbers.
    point_masses_ : dict
        For each pair (name, value) that has a point mass, its probability in each component.
    mixture_ : Mixture
        A `Product`, whose groups are "categorical", "independent" and "correlated".
    weights_ : ndarray, shape (K,)
    n_components_, informative_, status_, converged_, n_iter_, log_likelihood_, selection_
        As for `BetaMixture`.

    Examples
    --------
    >>> import betajax as bj
    >>> X = [[21, "a"], [23, "a"], [22, "a"], [25, None], [64, "b"], [None, "b"], [68, "b"]]
    >>> bj.TableMixture().fit(X).kinds_
    {0: 'numeric', 1: 'categorical'}
    """

    family = Beta()  # That of the numeric margins. Each fit builds its own product.
    _params_name = "probabilities"
    _input_tags: ClassVar = {"allow_nan": True}
    # The options of the other estimators that make no sense for a frame.
    init = fixed = shape_prior = None
    warm_start = False
    _recording: Recording | None = None  # That of a classifier's whole table.

    def __init__(
        self,
        n_components: int | str = 1,
        dependence: str = "auto",
        *,
        kinds: Mapping[Name, str] | None = None,
        criterion: str = "mml",
        max_components: int = 32,
        n_init: int = N_INIT,
        tol: float = TOL,
        max_iter: int = MAX_ITER,
        point_masses: bool = True,
        select_columns: bool | str = "auto",
        weight_kind: str = "auto",
        weight_concentration_prior: float | None = None,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.n_components = n_components
        self.dependence = dependence
        self.kinds = kinds
        self.criterion = criterion
        self.max_components = max_components
        self.n_init = n_init
        self.tol = tol
        self.max_iter = max_iter
        self.point_masses = point_masses
        self.select_columns = select_columns
        self.weight_kind = weight_kind
        self.weight_concentration_prior = weight_concentration_prior
        self.random_state = random_state
        self.verbose = verbose

    def _table(self, X: Any, reset: bool, dtype: Any) -> np.ndarray:
        table = check_frame(self, X, reset)
        if reset:
            shared = self._recording
            self._schema = shared.schema if shared else Schema.of(table, self.kinds, MAX_CATEGORIES)
        return self._schema.encode(table, unseen=MAX_CATEGORIES)

    def _column_names(self) -> list[Any]:
        return list(self._schema.names)

    def _record(self, x: np.ndarray, sample_weight: Any) -> Recording:
        """Look at encoded rows."""
        weighting = {"sample_weight": sample_weight, "weight_kind": self.weight_kind}
        return record(self._schema, product(self._schema.numeric), x, weighting, self.point_masses)

    def _solve(self, x: np.ndarray, options: dict[str, Any], warm: bool) -> Outcome:
        """Fit the given dependence, or the one that the criterion prefers."""
        recording = self._recording or self._record(x, options.get("sample_weight"))
        solve = functools.partial(super()._solve, x, warm=False)
        options = options | {"sure_piles": True}
        kinds = self._dependences(x, options, recording)
        if len(kinds) == 1:
            return solve(options | exact_model(recording, kinds[0]))
        options["select_columns"] = False
        scouts = {kind: self._scout(x, options | scouting_model(recording, kind)) for kind in kinds}
        best = min(kinds, key=lambda kind: scouts[kind][0])
        options |= exact_model(recording, best)
        found = (as_start(each, options["family"], recording.cells) for each in scouts[best][1])
        return solve(options | {"searched": tuple(found)})

    def _dependences(
        self, x: np.ndarray, options: dict[str, Any], recording: Recording
    ) -> tuple[str, ...]:
        """Return the kinds of dependence to compare."""
        if self.dependence not in ("auto", *DEPENDENCES):
            raise ValueError(
                f'dependence must be "auto" or one of {DEPENDENCES}; got {self.dependence!r}.'
            )
        if self.dependence != "auto":
            return (self.dependence,)
        independent = FitOptions(**options | exact_model(recording, "none"))
        if (
            chooses_columns(x, independent)
            or not 0 < recording.continuous.sum() <= _MOST_CORRELATED
        ):
            return ("none",)
        # With one component, a correlation of its own is a shared one.
        return DEPENDENCES[: 2 if self.n_components == 1 else 3]

    def _scout(self, x: np.ndarray, options: dict[str, Any]) -> tuple[float, list[Mixture]]:
        """Return the best criterion, and a mixture for each K that was tried."""
        name = check_criterion(self.criterion)
        if isinstance(self.n_components, str):
            sweep = self._select(x, options)
            values: Any = sweep.cv if name == "cv" else getattr(sweep.criteria, name)
            fits, place = sweep.fits, sweep.candidates.index(sweep.n_components)
            result, value = fits[place], values[place]
        else:
            result, scores = fit_and_score(self._key(), x, self.n_components, FitOptions(**options))
            fits, value = (result,), getattr(scores, name.replace("cv", "mml"))
        return float(unless_degenerate(value, result)), [to_numpy(fit.mixture) for fit in fits]

    def _keep(self, mixture: Mixture) -> None:
        self._keep_mixture(mixture)
        (names, categories, _), family = self._schema, mixture.family
        parts = {part.name: part.family for part in family.parts}  # type: ignore[attr-defined]
        self.dependence_ = getattr(parts.get("correlated"), "correlation", "none")
        self.kinds_ = {
            name: "numeric" if known is None else "categorical"
            for name, known in zip(names, categories, strict=True)
        }
        self.categories_, self.probabilities_ = {}, {}
        for j, probabilities in family.category_probabilities(mixture.params).items():
            known = list(categories[j] or ())
            self.categories_[names[j]] = known
            self.probabilities_[names[j]] = shares = probabilities[:, : len(known)]
            is_text = any(isinstance(value, str) for value in known)
            self.means_[:, j] = np.nan if is_text else shares @ np.array(known, float)
        self.point_masses_ = {(names[j], at): p for (j, at), p in self.point_masses_.items()}

    def _summarise(self, x: Any, options: dict[str, Any], scores: Any) -> Summary:
        return profile_clusters(self, x, options, scores, self._uncertainty(x, options)[0])

    def _ask_about(self, question: Any, X: ArrayLike, **options: Any) -> np.ndarray:
        """Answer for the numeric columns, and give NaN for the others."""
        check_is_fitted(self)
        numeric = self._schema.numeric
        if is_frame(X) or np.asarray(X).dtype.kind not in "biuf":
            X = self._table(X, reset=False, dtype=None)
        X = np.asarray(X, float)
        X = np.where(numeric, X, np.nan) if X.shape[-1:] == numeric.shape else X
        return super()._ask_about(question, X, **options)

    def confidence_intervals(
        self, X: ArrayLike, level: float = 0.95, *, columns: Any = None, **options: Any
    ) -> ConfidenceIntervals:
        """Return intervals. Those of categories are in `params`, and their `means` are NaN."""
        found = super().confidence_intervals(X, level, columns=columns, **options)
        numeric = self._schema.numeric[self._positions(columns) or slice(None)]
        low, high = (np.where(numeric, end, np.nan) for end in found.means or ())
        return found._replace(means=(low, high))

    def sample(self, n_samples: int = 1) -> tuple[Any, np.ndarray]:  # type: ignore[override]
        """Return random rows, in the form of the training table, and their components."""
        x, labels = super().sample(n_samples)
        return self._schema.decode(x), labels

    def mean(self, *, component: int | None = None) -> np.ndarray:  # type: ignore[override]
        """Return the mean of each column, (d,), as in `means_`."""
        check_is_fitted(self)
        return self.weights_ @ self.means_ if component is None else self.means_[component]

    def covariance(self, **options: Any) -> np.ndarray:
        """Return the covariance of the numeric columns, (d, d), and NaN for the others."""
        covariance = super().covariance(**options)
        numeric = self._schema.numeric
        return np.where(numeric & numeric[:, None], covariance, np.nan)
