"""How the mixture estimators fit, and what they keep."""

import contextlib
import copy
import dataclasses
import inspect
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, Self

import jax
import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import Tags
from tqdm import tqdm

from betajax.data.arguments import check_count
from betajax.em.steps import online_step
from betajax.estimators.fitted import FittedMixture, to_numpy
from betajax.estimators.training import Training
from betajax.fitting.fit import fit_with
from betajax.fitting.options import MAX_ITER, N_INIT, TOL, FitOptions
from betajax.fitting.result import FitResult, Status
from betajax.inference.selection import Selection, fitting_shape_prior, select
from betajax.mixture import Mixture
from betajax.mixture.density import score_rows
from betajax.mixture.inputs import read_recorded
from betajax.mixture.marginals import component_means
from betajax.mixture.masses import list_masses
from betajax.mixture.ties import informative_columns
from betajax.runtime.compiled import on_compilation

_MODEL_OPTIONS = ("weight_kind", "weight_concentration_prior", "shape_prior")
_AUTO_PATIENCE = 3
_ROWS_PER_DEVICE = 50_000
"""With fewer rows than this each, more devices cost more time than they save."""


class Outcome(NamedTuple):
    """A fit, and the sweep over K that chose it, if there was one."""

    result: FitResult
    selection: Selection | None


class MixtureEstimator(FittedMixture):
    """A finite mixture fitted by maximum likelihood, with the interface of `GaussianMixture`.

    Float32 data is computed in float32, and all other data in float64, whatever JAX's global
    setting. Results are NumPy arrays. A fit that fails or is interrupted changes nothing.

    Parameters
    ----------
    n_components : int or "auto", default 1
        The number of components, K. With "auto", K = 1, 2, … are tried until three in a row fail to
        improve `criterion`.
    criterion : {"mml", "bic", "aic", "icl", "laplace", "cv"}, default "mml"
        What "auto" minimises.
    max_components : int, default 32
        The largest K that "auto" tries.
    n_init : int, default 2
        The starts that the search begins with. It adds more while the best maximum is in doubt.
    tol : float, default 1e-3
        A fit stops when the estimated remaining gain in total log-likelihood is below this.
    max_iter : int, default 1000
        The most passes over the data in one run of EM.
    accelerate : bool, default True
        False gives textbook EM.
    weight_kind : {"auto", "frequency", "relative"}, default "auto"
        How sample weights count. "auto" takes them for frequencies if all are whole numbers.
    weight_concentration_prior : float ≥ 1, optional
        The concentration of a symmetric Dirichlet prior on the weights.
    shape_prior : (float, float), optional
        The shape and the rate of a Gamma prior on every shape.
    init : Mixture, optional
        A mixture to start from.
    fixed : array_like of bool, shape (K,), optional
        The components of `init` whose parameters stay as they are.
    warm_start : bool, default False
        Start from the previous fit, if it has the right number of components.
    random_state : int, RandomState or None
    verbose : int, default 0
        If positive, show a progress bar, which also says when the wait is for compilation.
    bounds : array_like, shape (2,) or (d, 2), or "data", optional
        The range of the data, by default [0, 1]. "data" estimates it for each column. This and the
        next two do not apply to counts.
    resolution : float or array_like, shape (d,), optional
        The step to which values were rounded, or 0 if they are exact. By default the ties show it.
    cells : Cells, optional
        The result of `betajax.find_cells`, to use instead of `bounds` and `resolution`.
    point_masses : bool, default True
        Give a value that occurs far more often than any Beta explains a probability of its own,
        where the criterion favours that. One column with a given K above 1 gets none.
    select_columns : bool or "auto"
        Let the columns that do not tell components apart share one distribution. "auto" does so if
        columns outnumber rows. It is the default of `BetaMixture`, and elsewhere that is False.

    Attributes
    ----------
    mixture_ : Mixture
        The fitted model, for the functions of `betajax`.
    n_components_ : int
    weights_ : ndarray, shape (K,)
    means_ : ndarray, shape (K, d)
        In the units of the data. For counts they are the mean proportions.
    point_masses_ : dict
        For each pair (column, value) that has a point mass, its probability in each component.
    informative_ : ndarray of bool, shape (d,)
        The columns in which the components differ. Without `select_columns`, that is all but the
        constant ones.
    status_ : Status
    converged_ : bool
    n_iter_ : int
    log_likelihood_ : float
        The total over the training data.
    lower_bound_ : float
        Its mean per row, as in `GaussianMixture`.
    log_likelihood_history_ : ndarray, shape (n_iter_,)
    selection_ : Selection or None
        With "auto", every candidate's fit and criteria.
    n_features_in_, feature_names_in_
        As in scikit-learn.
    """

    _running: Any
    _params_name: ClassVar[str] = "shapes"
    """What the first part of `params` holds. The attribute of that name gives it."""
    _input_tags: ClassVar[dict[str, bool]] = {}
    _least_rows = 0  # A classifier sets this option of `FitOptions` while it fits a class.

    def __init_subclass__(cls, **options: Any) -> None:
        """Complete a built-in estimator's docstring with the parameters and attributes above."""
        super().__init_subclass__(**options)
        inherits = not inspect.isfunction(vars(cls).get("__init__"))
        if cls.__doc__ and cls.__module__.startswith("betajax.") and inherits:
            shared = (
                "Parameters\n" + (inspect.getdoc(MixtureEstimator) or "").split("Parameters\n")[1]
            )
            cls.__doc__ = inspect.cleandoc(cls.__doc__).replace("Attributes\n----------", shared)

    def __init__(
        self,
        n_components: int | str = 1,
        *,
        criterion: str = "mml",
        max_components: int = 32,
        n_init: int = N_INIT,
        tol: float = TOL,
        max_iter: int = MAX_ITER,
        accelerate: bool = True,
        bounds: Any = None,
        resolution: Any = None,
        cells: Any = None,
        point_masses: bool = True,
        select_columns: bool | str = False,
        weight_kind: str = "auto",
        weight_concentration_prior: float | None = None,
        shape_prior: tuple[float, float] | None = None,
        init: Mixture | None = None,
        fixed: ArrayLike | None = None,
        warm_start: bool = False,
        random_state: Any = None,
        verbose: int = 0,
    ) -> None:
        self.n_components = n_components
        self.criterion = criterion
        self.max_components = max_components
        self.n_init = n_init
        self.tol = tol
        self.max_iter = max_iter
        self.accelerate = accelerate
        self.bounds = bounds
        self.resolution = resolution
        self.cells = cells
        self.point_masses = point_masses
        self.select_columns = select_columns
        self.weight_kind = weight_kind
        self.weight_concentration_prior = weight_concentration_prior
        self.shape_prior = shape_prior
        self.init = init
        self.fixed = fixed
        self.warm_start = warm_start
        self.random_state = random_state
        self.verbose = verbose

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags = dataclasses.replace(tags.input_tags, **self._input_tags)
        return tags

    def fit(
        self,
        X: ArrayLike,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        *,
        labels: ArrayLike | None = None,
        row_prior: ArrayLike | None = None,
        **layout: Any,
    ) -> Self:
        """Fit the mixture.

        The estimator remembers the weights, labels and priors, and uses them again when it is
        asked for criteria, standard errors or a summary on the same rows.

        Parameters
        ----------
        X : array_like or DataFrame, shape (N, d)
        y : ignored
        sample_weight, labels, row_prior : optional
            As for `betajax.fit`.
        **layout
            `trials`, for successes out of trials. Every method that takes `X` takes it.

        Returns
        -------
        self
        """
        draft = copy.copy(self)
        per_row = {"sample_weight": sample_weight, "labels": labels, "row_prior": row_prior}
        draft._warn(draft._fit(X, {k: v for k, v in per_row.items() if v is not None}, layout))
        self.__dict__ = draft.__dict__
        return self

    def fit_predict(
        self,
        X: ArrayLike,
        y: Any = None,
        sample_weight: ArrayLike | None = None,
        *,
        labels: ArrayLike | None = None,
        row_prior: ArrayLike | None = None,
        **layout: Any,
    ) -> np.ndarray:
        """Fit the mixture and return each row's likeliest component, (N,), given any labels."""
        self.fit(X, y, sample_weight, labels=labels, row_prior=row_prior, **layout)
        if labels is None and row_prior is None:
            return self.predict(X, **layout)
        with self._reading(X, layout) as x:
            given = read_recorded(self.mixture_, x, labels=labels, row_prior=row_prior)
            return np.array(score_rows(*given, answer="labels"), np.intp)

    def partial_fit(
        self, X: ArrayLike, y: Any = None, sample_weight: ArrayLike | None = None, **layout: Any
    ) -> Self:
        """Update the mixture with one batch of a stream. See `betajax.online_step`.

        The first batch gets a whole fit, so it should be large enough to show every component.
        `status_`, `n_iter_` and the likelihoods go on describing that fit.
        """
        if not hasattr(self, "mixture_"):
            return self.fit(X, y, sample_weight, **layout)
        with self._reading(X, layout, dtype=self.weights_.dtype) as x:
            step = online_step(
                self.mixture_, self._running, x, sample_weight=sample_weight, **self._training.model
            )
            mixture, self._running = to_numpy(step)
            self._keep(mixture)
            self._training = Training.of(x, self._training.model, {})
        return self

    def _fit(self, X: ArrayLike, per_row: dict[str, Any], layout: dict[str, Any]) -> FitResult:
        warm = self.warm_start and hasattr(self, "mixture_")
        model = {name: getattr(self, name) for name in _MODEL_OPTIONS}
        if self.fixed is not None:
            model["fixed"] = np.array(self.fixed)
        if self.n_components == "auto":
            model["shape_prior"] = fitting_shape_prior(
                self.family, self.criterion, self.shape_prior
            )
        names = FitOptions.__dataclass_fields__.keys() - {"init", "fixed"}
        options = {name: value for name, value in vars(self).items() if name in names}
        options |= model | per_row | {"family": self.family, "least_rows": self._least_rows}
        with self._reading(X, layout, reset=not warm) as x, self._progress() as options["callback"]:
            devices = jax.local_devices()
            if x.shape[0] >= _ROWS_PER_DEVICE * len(devices):
                options["devices"] = devices
            outcome = self._solve(x, options, warm)
            self._report(outcome)
            self._training = Training.of(x, model, per_row)
        weights = self._training.per_row.get("sample_weight")
        total = x.shape[0] if weights is None else weights.sum()
        self.lower_bound_ = self.log_likelihood_ / float(total)
        return outcome.result

    def _solve(self, x: Any, options: dict[str, Any], warm: bool) -> Outcome:
        if isinstance(self.n_components, str):
            selection = self._select(x, options)
            return Outcome(selection.best, selection)
        warm = warm and self.n_components_ == self.n_components
        init = self.mixture_ if warm else self.init
        if warm and self.bounds is None and self.init is None and self.cells is None:
            options["bounds"] = (0, 1)  # Not those of the previous fit.
        settings = FitOptions(init=init, **options)
        return Outcome(to_numpy(fit_with(self._key(), x, self.n_components, settings)), None)

    def _report(self, outcome: Outcome) -> None:
        """Set the attributes that describe a fit."""
        result, self.selection_ = outcome
        self._keep(result.mixture)
        self._running = result.statistics
        self.status_ = Status(int(result.status))
        self.converged_ = self.status_ == Status.CONVERGED
        self.n_iter_ = int(result.n_iter)
        self.log_likelihood_ = float(result.log_likelihood)
        self.log_likelihood_history_ = result.history[: self.n_iter_]

    def _select(self, x: Any, options: dict[str, Any]) -> Selection:
        if self.n_components != "auto":
            raise ValueError(
                f'n_components must be an integer or "auto"; got {self.n_components!r}.'
            )
        if self.init is not None or options.keys() & {"fixed", "labels", "row_prior"}:
            raise ValueError(
                'init, fixed, labels and row_prior name components, so they cannot go with "auto".'
            )
        most = check_count("max_components", self.max_components, 1)
        sizes = range(1, (len(options.get("searched", ())) or most) + 1)
        chosen = select(
            self._key(), x, sizes, criterion=self.criterion, patience=_AUTO_PATIENCE, **options
        )
        return to_numpy(chosen)

    def _keep(self, mixture: Mixture) -> None:
        self._keep_mixture(mixture)
        setattr(self, f"{self._params_name}_", jax.tree.leaves(mixture.params)[0])

    def _keep_mixture(self, mixture: Mixture) -> None:
        self.mixture_ = mixture
        self.n_components_ = mixture.n_components
        self.weights_ = mixture.weights
        self.means_ = np.array(component_means(mixture))
        self.informative_ = informative_columns(mixture)
        self.point_masses_: dict[Any, np.ndarray] = list_masses(mixture)

    def _warn(self, result: FitResult) -> None:
        if (n_steps := self.mixture_.cells.coarsened) is not None:
            j = int(n_steps.argmax())
            advice = (
                f"Column {(self._column_names() or range(len(n_steps)))[j]!r} holds fractions k/n "
                f"with small, varying n, so it was rounded to {n_steps[j]:.0f} steps. Give the "
                "counts to BetaBinomialMixture instead, which allows for their sampling noise."
            )
            warnings.warn(advice, UserWarning, stacklevel=3)
        if self.status_ == Status.MAX_ITER:
            message = (
                f"The fit did not converge in {self.n_iter_} iterations. "
                "Raise max_iter or tol, or use fewer components."
            )
        elif self.status_ == Status.STALLED:
            message = (
                f"The fit stalled after {self.n_iter_} iterations: there is more to gain than tol, "
                "but no step of EM raised the likelihood. Raise tol, or use float64 data."
            )
        elif (
            self.mixture_.cells.freedom is not None
            and self.status_ == Status.DEGENERATE
            and not self.informative_.any()
        ):
            message = "No column tells groups of rows apart, so all the components are the same."
        elif self.status_ == Status.DEGENERATE:
            which = ", ".join(map(str, np.flatnonzero(result.unsound)))
            message = (
                f"Component {which} emptied, collapsed onto one value or copied another. Use fewer "
                "components, give the resolution of rounded values, or set "
                "shape_prior=(0.1, 0.1)."
            )
        else:
            return
        warnings.warn(message, ConvergenceWarning, stacklevel=3)

    @contextlib.contextmanager
    def _progress(self) -> Iterator[Any]:
        """Yield a callback that moves a progress bar, or None."""
        if not self.verbose:
            yield None
            return
        with tqdm(desc=type(self).__name__, unit=" passes") as bar:
            latest = ""

            def show(n_passes: int, log_likelihood: float) -> None:
                nonlocal latest
                was_compiling = bar.postfix != latest
                latest = f"log-likelihood {log_likelihood:.3f}"
                bar.set_postfix_str(latest, refresh=was_compiling)
                bar.update(n_passes)

            with on_compilation(lambda: bar.set_postfix_str("compiling for data of this shape")):
                yield show
                bar.set_postfix_str(latest, refresh=False)
