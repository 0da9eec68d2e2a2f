"""A classifier that fits one mixture to each class and combines them by Bayes' rule."""

import copy
import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse
from scipy.special import log_softmax
from sklearn import get_config
from sklearn.base import BaseEstimator, ClassifierMixin, MetaEstimatorMixin, clone
from sklearn.utils import Tags, _safe_indexing, get_tags
from sklearn.utils.metadata_routing import (
    MetadataRouter,
    MethodMapping,
    get_routing_for_object,
    process_routing,
)
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    _check_method_params,
    check_consistent_length,
    check_is_fitted,
    has_fit_parameter,
    validate_data,
)

from betajax.cells import new_cells
from betajax.cells.geometry import on_piles
from betajax.data.blocks import SINGLE_BLOCK
from betajax.data.intervals import Intervals
from betajax.data.weights import are_frequencies, as_weights, check_weight_kind, is_wide, weigh
from betajax.estimators.base import MixtureEstimator
from betajax.estimators.reading import check_frame, read_table
from betajax.estimators.table import TableMixture
from betajax.families.inflated import base_part
from betajax.families.protocols import Prior
from betajax.fitting.fit import find_cells
from betajax.runtime.arrays import take
from betajax.runtime.compiled import program
from betajax.runtime.tracing import PyTree

_CHEAP_VALUES = 2**15
"""A fit to so many values takes far less time than its compilation."""


class MixtureClassifier(MetaEstimatorMixin, ClassifierMixin, BaseEstimator):
    """One mixture per class, combined by Bayes' rule.

    All classes share the rounding steps and edge cells of the whole training set, which makes
    their densities comparable. Maximum likelihood would let a column that never varies within a
    class rule that class out on its own, so such a class is fitted with ``shape_prior=(0.1, 0.1)``
    unless `estimator` has a prior already. A fit that fails or is interrupted changes nothing.

    Parameters
    ----------
    estimator : estimator
        Cloned for each class: any mixture estimator of this package, or another density estimator
        with `score_samples`, such as `GaussianMixture`. With ``n_components="auto"`` each class
        chooses its own number of components.
    n_components : int, "auto" or dict, optional
        Overrides that of `estimator`: for all classes, or for those whose labels a dict holds.
    priors : array_like, shape (C,), optional
        The probabilities of the classes, in sorted order. By default, their shares of the data.

    Attributes
    ----------
    classes_ : ndarray, shape (C,)
        The sorted labels of the rows that have weight.
    class_prior_ : ndarray, shape (C,)
    estimators_ : list
        The fitted mixtures, in the order of `classes_`.
    n_features_in_, feature_names_in_
        As in scikit-learn.

    Examples
    --------
    >>> import betajax as bj
    >>> X, y = [[0.1], [0.12], [0.15], [0.8], [0.85], [0.9]], ["low"] * 3 + ["high"] * 3
    >>> bj.MixtureClassifier(bj.BetaMixture()).fit(X, y).predict([[0.2], [0.7]]).tolist()
    ['low', 'high']
    """

    __metadata_request__fit: ClassVar = {"sample_weight": True}

    def __init__(
        self,
        estimator: Any,
        *,
        n_components: int | str | Mapping[Any, int | str] | None = None,
        priors: ArrayLike | None = None,
    ) -> None:
        self.estimator = estimator
        self.n_components = n_components
        self.priors = priors

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags = copy.copy(get_tags(self.estimator).input_tags)
        return tags

    def get_metadata_routing(self) -> MetadataRouter:
        """Route the metadata of `fit` to `estimator`, which gets the weights unless it declines."""
        inner = get_routing_for_object(self.estimator)
        if (
            not isinstance(inner, MetadataRouter)
            and inner.fit.requests.get("sample_weight", 0) is None
        ):
            inner.fit.add_request(param="sample_weight", alias=True)
        router = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        return router.add(
            estimator=inner, method_mapping=MethodMapping().add(caller="fit", callee="fit")
        )

    def fit(
        self, X: ArrayLike, y: ArrayLike, sample_weight: ArrayLike | None = None, **params: Any
    ) -> Self:
        """Fit a mixture to each class.

        Parameters
        ----------
        X : array_like, DataFrame or sparse table, shape (N, d)
            Whatever `estimator` takes.
        y : array_like, shape (N,)
            The labels: numbers or strings.
        sample_weight : array_like, shape (N,), optional
            Weights of the rows, if `estimator` takes them.
        **params
            Passed to the `fit` of `estimator`, cut to the rows of each class. With scikit-learn's
            metadata routing on, they go by its requests.

        Returns
        -------
        self
        """
        draft = copy.copy(self)
        draft._fit(X, y, sample_weight, params)
        self.__dict__ = draft.__dict__
        return self

    def _fit(self, X: Any, y: Any, sample_weight: ArrayLike | None, params: dict[str, Any]) -> None:
        if not hasattr(self.estimator, "score_samples"):
            raise TypeError(
                "estimator must be a density estimator with score_samples, such as "
                f"betajax.BetaMixture(); got {self.estimator!r}."
            )
        template = clone(self.estimator)
        if of_frames := isinstance(template, TableMixture):
            X, labels = check_frame(self, X, reset=True), validate_data(template, y=y)
            table = template._table(X, reset=True, dtype=None)
            check_consistent_length(table, labels)
        else:
            table, labels = read_table(self, _values(X), y=y, allow_nd=True)
        check_classification_targets(labels)
        weights = as_weights(sample_weight, table, need_some=True, exact=True)
        params = self._route(params if weights is None else params | {"sample_weight": weights})
        counted = np.ones(len(labels), bool) if weights is None else weights > 0
        self.classes_ = np.unique(labels[counted])
        members = [np.flatnonzero(counted & (labels == label)) for label in self.classes_]
        self.class_prior_ = self._class_prior(
            [len(rows) if weights is None else weights[rows].sum() for rows in members]
        )
        sizes = self._sizes()
        # Small classes are padded to one size, since each size would be compiled anew.
        cheap_rows = min(_CHEAP_VALUES // math.prod(table.shape[1:]), SINGLE_BLOCK)
        least_rows = max((len(rows) for rows in members if len(rows) <= cheap_rows), default=0)
        # What a class's fit takes from the whole table, and holds only while it runs.
        lent: dict[str, Any] = {"_least_rows": least_rows}

        def fit_class(label: Any, rows: np.ndarray, estimator: Any) -> Any:
            if label in sizes:
                estimator.set_params(n_components=sizes[label])
            options = _check_method_params(table, params, rows)
            if isinstance(estimator, MixtureEstimator):
                estimator.__dict__.update(lent)
            try:
                return estimator.fit(_take_rows(X, rows), **options)
            except ValueError as error:
                error.add_note(f"Raised while fitting class {label!r}, of {len(rows)} row(s).")
                raise
            finally:
                for name in lent:
                    vars(estimator).pop(name, None)

        classes = list(zip(self.classes_.tolist(), members, strict=True))
        _settle_for_all_rows(template, table, weights)
        if of_frames:
            # Its priors already keep a class from ruling a value out.
            with jax.enable_x64():
                lent["_recording"] = template._record(table, weights)
            self.estimators_ = [fit_class(*each, copy.copy(template)) for each in classes]
            return

        X = self._keep_frame(X, table)
        template = _with_shared_cells(template, X, weights)
        varies = _varies(table if weights is None else table[counted])
        unpiled = _without_piles(table, template)
        self.estimators_ = []
        for label, rows in classes:
            estimator = clone(template)
            _refuse_empty_columns(estimator, table[rows], varies, label)
            no_prior = isinstance(estimator, MixtureEstimator) and estimator.shape_prior is None
            if no_prior and (varies & ~_varies(unpiled[rows])).any():
                estimator.set_params(shape_prior=estimator.family.weak_shape_prior)
            self.estimators_.append(fit_class(label, rows, estimator))
        if _has_missing_values(template, unpiled):
            _pool_scarce_columns(self.estimators_)

    def _route(self, params: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments for the `fit` of `estimator`."""
        if "trials" in params:
            raise ValueError(
                "MixtureClassifier takes no trials=. Give successes and failures in X."
            )
        if get_config()["enable_metadata_routing"]:
            return process_routing(self, "fit", **params)["estimator"]["fit"]
        if "sample_weight" in params and not has_fit_parameter(self.estimator, "sample_weight"):
            raise ValueError(f"{type(self.estimator).__name__} does not take sample_weight.")
        return params

    def _keep_frame(self, X: Any, table: Any) -> Any:
        """Prefer a frame to its values, so that the mixtures' errors can name its columns."""
        named = hasattr(self, "feature_names_in_") and hasattr(X, "columns")
        return X if named or isinstance(X, Intervals) else table

    def _class_prior(self, totals: list[float]) -> np.ndarray:
        if self.priors is None:
            return np.array(totals, float) / np.sum(totals, dtype=float)
        priors = np.array(self.priors, float)
        if priors.shape != (len(totals),) or (priors < 0).any() or not np.isclose(priors.sum(), 1):
            raise ValueError(
                f"priors must be {len(totals)} probabilities that sum to 1, one for each of the "
                f"classes {self.classes_.tolist()}; got {self.priors!r}."
            )
        return priors

    def _sizes(self) -> Mapping[Any, int | str]:
        labels, sizes = self.classes_.tolist(), self.n_components
        if not isinstance(sizes, Mapping):
            return {} if sizes is None else dict.fromkeys(labels, sizes)
        if not sizes.keys() <= set(labels):
            raise ValueError(f"The keys of n_components must be among {labels}; got {sizes!r}.")
        return sizes

    def predict_joint_log_proba(self, X: ArrayLike) -> np.ndarray:
        """Return log P(class) + log p(row | class), (N, C)."""
        check_is_fitted(self)
        if isinstance(self.estimator, TableMixture):
            X = check_frame(self, X, reset=False)
        else:
            X = self._keep_frame(X, read_table(self, _values(X), reset=False, allow_nd=True))
        # With each class contiguous, NumPy reduces over the classes several times faster.
        densities = np.stack([_evidence(mixture, X) for mixture in self.estimators_]).T
        with np.errstate(divide="ignore"):
            return densities + np.log(self.class_prior_).astype(densities.dtype)

    def predict_log_proba(self, X: ArrayLike) -> np.ndarray:
        """Return the logarithm of each class's posterior probability, (N, C)."""
        return log_softmax(self.predict_joint_log_proba(X), axis=1)

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return each class's posterior probability, (N, C)."""
        return np.exp(self.predict_log_proba(X))

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return the likeliest class of each row, (N,)."""
        joint = self.predict_joint_log_proba(X)
        # `argmax` would copy the table and then visit each short row on its own.
        is_best = joint == joint.max(axis=1, keepdims=True)
        from_last = np.arange(len(self.classes_), 0, -1, dtype=np.int32)
        return self.classes_[-(is_best * from_last).max(axis=1)]


def _values(X: Any) -> Any:
    """Return a table that shows the form of `X`, and where it is missing."""
    return X.low if isinstance(X, Intervals) else X


def _take_rows(X: Any, rows: np.ndarray) -> Any:
    return X[rows] if isinstance(X, Intervals) else _safe_indexing(X, rows)


def _settle_for_all_rows(template: Any, table: Any, weights: np.ndarray | None) -> None:
    """Decide what is "auto", since one class may have few rows, or weights that look whole."""
    if isinstance(template, MixtureEstimator):
        check_weight_kind(template.weight_kind)
        if weights is not None and not are_frequencies(weights, template.weight_kind):
            template.set_params(weight_kind="relative")
        if template.select_columns == "auto" and not is_wide(table, weights, template.weight_kind):
            template.set_params(select_columns=False)


def _with_shared_cells(template: Any, X: Any, weights: np.ndarray | None) -> Any:
    """Make `template` read every class on the cells of the whole of `X`, and return it."""
    if not isinstance(template, MixtureEstimator) or template.cells is not None:
        return template
    with template._reading(X, {}, reset=True) as x:
        cells = find_cells(
            x,
            family=template.family,
            sample_weight=weights,
            weight_kind=template.weight_kind,
            bounds=template.bounds,
            resolution=template.resolution,
        )
    return template.set_params(cells=cells, bounds=None, resolution=None)


def _without_piles(table: Any, template: Any) -> Any:
    """Return the table with NaN for the values that say nothing about the shapes."""
    cells: Any = getattr(template, "cells", None)
    if getattr(cells, "piles", None) is None or not template.point_masses:
        return table
    unit = template.family.encoder.to_unit_scale(table, cells)
    return np.where(on_piles(unit.T, cells).any(axis=1).T, np.nan, table)


def _evidence(estimator: Any, X: Any) -> np.ndarray:
    """Return the log-density of each row, or of its cell where rounding matters."""
    if isinstance(estimator, MixtureEstimator):
        return estimator._predict(X, "evidence", {})
    return estimator.score_samples(X)


def _has_missing_values(estimator: Any, table: Any) -> bool:
    if not isinstance(estimator, MixtureEstimator) or issparse(table):
        return False
    rows = estimator._rows(table)
    return estimator.family.encoder.find_flags(rows, new_cells(rows, None)).missing


def _refuse_empty_columns(estimator: Any, table: Any, varies: np.ndarray, label: Any) -> None:
    """Raise `ValueError` if a class has no value in a column, and cannot borrow its parameters."""
    if (
        not isinstance(estimator, MixtureEstimator)
        or estimator.family.pools_columns()
        or issparse(table)
    ):
        return
    if len(empty := np.flatnonzero(varies & np.isnan(table).all(axis=0))):
        raise ValueError(
            f"Class {label!r} has no values in column {empty[0]}, which {estimator.family} cannot "
            "take from the other classes. Drop the column, or use CopulaBetaMixture."
        )


def _pool_scarce_columns(estimators: list[Any]) -> None:
    """Give a component with only a few values in a column the shapes of all the classes there."""
    first = estimators[0]
    family, cells, dtype = (
        first.family,
        first.mixture_.cells._replace(freedom=None),
        first.weights_.dtype,
    )

    def counted_in_rows(estimator: Any) -> PyTree:
        weights = estimator._training.per_row.get("sample_weight")
        like = np.empty(0 if weights is None else len(weights), dtype)
        unit = weigh(weights, like, estimator.weight_kind).unit
        return estimator.mixture_.params, base_part(estimator._running.scaled(1 / unit).sums)

    params, sums = jax.tree.map(
        lambda *parts: np.concatenate(parts), *map(counted_in_rows, estimators)
    )
    with jax.enable_x64(dtype == np.float64):
        pooled = program(type(family).pool)(family, params, sums, cells, Prior())
        pooled = jax.tree.map(np.array, pooled)
        ends = np.cumsum([estimator.n_components_ for estimator in estimators])
        for estimator, end in zip(estimators, ends, strict=True):
            own = take(pooled, slice(end - estimator.n_components_, end))
            estimator._keep(estimator.mixture_.replace(params=own))


def _varies(table: Any) -> np.ndarray:
    """Tell which columns hold more than one value, missing values aside."""
    if issparse(table):
        return (table.max(axis=0) - table.min(axis=0)).toarray().ravel() > 0
    table = np.asfortranarray(table)  # Short rows are slow to reduce.
    return np.fmax.reduce(table) > np.fmin.reduce(table)
