"""What every plot does with its arguments."""

from typing import Any, Protocol

import jax
import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes

from betajax.data.tables import is_sparse
from betajax.data.validation import as_rows, check_rows
from betajax.data.weights import as_weights
from betajax.fitting.result import FitResult
from betajax.inference.selection import Selection
from betajax.mixture import Mixture, check_mixture
from betajax.mixture.forms import reading
from betajax.mixture.prediction import mixture_in
from betajax.runtime.tracing import to_host


class Estimator(Protocol):
    """A fitted estimator. Naming its class would load scikit-learn."""

    mixture_: Mixture


type Model = Mixture | FitResult | Selection | Estimator
MARGIN = 1e-4
"""Densities are drawn no nearer to an edge than this, where they may be infinite."""


def as_axes(ax: Axes | None) -> Axes:
    """Return `ax`, or those of a new figure."""
    return pyplot.subplots(layout="constrained")[1] if ax is None else ax


def fitted(model: Any, attribute: str) -> Any:
    """Return that attribute of an estimator, and anything else as it is."""
    if not hasattr(model, "get_params"):
        return model
    if getattr(model, attribute, None) is None:
        remedy = 'n_components="auto"' if attribute == "selection_" else "a mixture estimator"
        raise ValueError(f"This {type(model).__name__} has no {attribute}. Fit {remedy} first.")
    return getattr(model, attribute)


def mixture_of(model: Model) -> Mixture:
    """Return the finite mixture in `model`, with NumPy leaves."""
    mixture = mixture_in(model)
    check_mixture(mixture)
    mixture = to_host(mixture)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(mixture)):
        raise ValueError("The mixture is not finite, so there is nothing to draw.")
    return mixture


def column_names(x: Any, mixture: Mixture) -> list[str]:
    """Return the labels that a frame or a series gives the columns, or plain ones.

    A pair of successes and failures goes by the name of its successes.
    """
    d, labels = mixture.n_columns, [str(name) for name in getattr(x, "columns", ())]
    if len(labels) == d:
        return labels
    if len(labels) == 2 * d:
        return labels[::2]
    return [f"column {j}" for j in range(d)] if d > 1 else [str(getattr(x, "name", None) or "x")]


def family_rows(model: Any, x: Any, trials: Any) -> Any:
    """Arrange a frame or a flat table, with any numbers of trials, as the family's rows."""
    mixture = mixture_of(model)
    if x is not None and hasattr(model, "categories_"):
        x = model._table(x, reset=False, dtype=None)
    if x is None and trials is not None:
        raise ValueError("trials= needs its successes as x.")
    return None if x is None else mixture.family.encoder.from_table(x, mixture.n_columns, trials)


def unit_rows(
    mixture: Mixture, x: Any, sample_weight: Any = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return checked values on the unit scale, (N, d), their weights, and any numbers of trials.

    `Intervals` have their two limits on a last axis.
    """
    encoder = reading(x, mixture.family).encoder
    x = as_rows(encoder, x.toarray() if is_sparse(x) else x, mixture.n_columns)
    batch = check_rows(encoder, x, as_weights(sample_weight, x, need_some=True), mixture.cells)
    values, trials = encoder.proportions(batch.x)
    return values, np.ones(len(x)) if batch.weights is None else batch.weights, trials
