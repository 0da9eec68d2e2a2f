"""A fitted estimator as JSON values, and back. Only the classes named here are ever built."""

import math
from typing import Any

import jax
import numpy as np
from sklearn.utils.validation import check_is_fitted

from betajax import estimators
from betajax.cells import Cells
from betajax.data.frames import Schema
from betajax.em import Statistics
from betajax.estimators.base import Outcome
from betajax.estimators.regression.terms import Factor, Terms
from betajax.estimators.training import Training
from betajax.fitting.criteria import Criteria
from betajax.fitting.result import FitResult
from betajax.inference.regression.result import Regression, RegressionCoefficients
from betajax.inference.selection import Selection
from betajax.io.mixtures import decode_cells, decode_mixture, encode, encode_mixture
from betajax.mixture import Mixture
from betajax.mixture.forms import working_form

_CLASSES = {name: getattr(estimators, name) for name in estimators.__all__}
_RECORDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (
        Schema,
        Training,
        FitResult,
        Selection,
        Criteria,
        Terms,
        Factor,
        RegressionCoefficients,
    )
}
_ATTRIBUTES = {
    "n_features": "n_features_in_",
    "feature_names": "feature_names_in_",
    "lower_bound": "lower_bound_",
    "schema": "_schema",
    "had_trials": "_had_trials",
    "training": "_training",
    "classes": "classes_",
    "class_prior": "class_prior_",
    "estimators": "estimators_",
    "designs": "_designs",
    "had_offset": "_had_offset",
    "parts": "_parts",
}
"""The keys in a file, and the attributes that an estimator may have for them."""


def encode_estimator(model: Any, fitted: bool = True) -> dict[str, Any]:
    """Return the class, the parameters and what the fit learnt, or raise `ValueError`."""
    name = type(model).__name__
    if _CLASSES.get(name) is not type(model):
        raise ValueError(f"Only betajax's own estimators can be saved, not {name}. Pickle it.")
    if fitted:
        check_is_fitted(model)
    parameters = {key: _pack(value) for key, value in model.get_params(deep=False).items()}
    state = {key: getattr(model, own) for key, own in _ATTRIBUTES.items() if hasattr(model, own)}
    if hasattr(model, "mixture_"):
        history = model.log_likelihood_history_
        reached = model.log_likelihood_, model.n_iter_, int(model.status_), history
        state |= {
            "fit": FitResult(model.mixture_, *reached, None, model._running),
            "selection": model.selection_,
        }
    if hasattr(model, "result_"):
        _refuse_code(model)
        model._complete()
        state["regression"] = vars(model.result_) | {"family": None}
    return {"estimator": name, "parameters": parameters} | {k: _pack(v) for k, v in state.items()}


def decode_estimator(document: dict[str, Any]) -> Any:
    """Invert `encode_estimator`."""
    if document["estimator"] not in _CLASSES:
        raise ValueError(f"this version of betajax has no estimator {document['estimator']!r}.")
    parameters = {key: _unpack(value) for key, value in document["parameters"].items()}
    model = _CLASSES[document["estimator"]](**parameters)
    vars(model).update(
        {own: _unpack(document[k]) for k, own in _ATTRIBUTES.items() if k in document}
    )
    if "fit" in document:
        outcome = Outcome(_unpack(document["fit"]), _unpack(document["selection"]))
        with jax.enable_x64(outcome.result.mixture.weights.dtype == np.float64):
            model._report(outcome)
    if "regression" in document:
        model._report(Regression(**_unpack(document["regression"]) | {"family": model.family}))
    return model


def _refuse_code(model: Any) -> None:
    """Raise `ValueError` if a regression needs formulaic to predict."""
    for design in filter(None, model._designs):
        if not isinstance(design, Terms):
            raise ValueError(
                f"The terms {list(design.names)} cannot be saved, since predicting from them would "
                "run code from the file. Only arithmetic, I, C with treatment contrasts, abs, "
                "exp, sqrt and logarithms can be. Make the other columns beforehand, or pickle it."
            )


def _pack(value: Any) -> Any:
    """Return plain values and lists as they are, and anything else as {its type: its content}."""
    match value:
        case np.generic():
            return _pack(value.item())
        case float() if not math.isfinite(value):
            return {"float": str(value)}
        case None | bool() | int() | float() | str():
            return value
        case list():
            return [*map(_pack, value)]
        case dict():
            return {"dict": [[_pack(key), _pack(entry)] for key, entry in value.items()]}
        case Mixture():
            return {"Mixture": encode_mixture(value)}
        case Cells():
            return {"Cells": encode(value)}
        case Statistics():
            return _pack(jax.tree.leaves(value))
        case tuple() if type(value) in _RECORDS.values():
            fields = value._asdict()  # type: ignore[attr-defined]
            if isinstance(value, FitResult):
                fields["history"] = value.history[: value.n_iter]
            return {type(value).__name__: {key: _pack(field) for key, field in fields.items()}}
        case tuple() | range():
            return {"tuple": _pack(list(value))}
        case np.random.RandomState():
            return {"RandomState": _pack(value.get_state())}
        case _ if hasattr(value, "get_params"):
            return {"estimator": encode_estimator(value, fitted=False)}
        case _ if hasattr(value, "__array__") and np.asarray(value).dtype.kind in "biufUO":
            array = np.asarray(value)
            dtype = "str" if array.dtype.kind == "U" else array.dtype.name
            return {"array": {"dtype": dtype, "values": _pack(array.tolist())}}
    raise ValueError(f"This estimator cannot be saved, since it holds {value!r}. Pickle it.")


def _unpack(entry: Any) -> Any:
    """Invert `_pack`."""
    match entry:
        case list():
            return [*map(_unpack, entry)]
        case None | bool() | int() | float() | str():
            return entry
        case {"float": text}:
            return float(text)
        case {"dict": pairs}:
            return dict(_unpack(pairs))
        case {"tuple": values}:
            return tuple(_unpack(values))
        case {"Mixture": document}:
            return decode_mixture(document)
        case {"Cells": cells}:
            return decode_cells(cells)
        case {"RandomState": state}:
            generator = np.random.RandomState()
            generator.set_state(_unpack(state))
            return generator
        case {"estimator": document}:
            return decode_estimator(document)
        case {"array": {"dtype": str(dtype), "values": values}} if dtype in np.sctypeDict:
            return np.array(_unpack(values), dtype)
    ((name, fields),) = entry.items()
    record = _RECORDS[name](**{key: _unpack(field) for key, field in fields.items()})
    return _with_statistics(record) if isinstance(record, FitResult) else record


def _with_statistics(result: Any) -> FitResult:
    """Give the statistics, which are saved as a list of arrays, the form of the family's."""
    mixture = working_form(result.mixture)
    sums = jax.eval_shape(mixture.family.natural, mixture.params, mixture.cells)
    structure: Any = jax.tree.structure(Statistics(0, sums, 0, 0))  # type: ignore[arg-type]
    return result._replace(statistics=structure.unflatten(result.statistics))
