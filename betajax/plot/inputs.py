"""What every plot does with its arguments."""

from typing import Any, Protocol, TypeAlias

import jax
import numpy as np
from matplotlib import pyplot
from matplotlib.axes import Axes

from betajax.families import BetaBinomial
from betajax.fitting.result import FitResult
from betajax.mixture import Mixture, check_mixture
from betajax.options import with_failures
from betajax.prediction import mixture_in
from betajax.selection import Selection
from betajax.tracing import to_host
from betajax.validation import as_floats, as_rows, as_weights, check_rows, is_sparse


class Estimator(Protocol):
    """A fitted estimator. Naming its class would load scikit-learn."""

    mixture_: Mixture


Model: TypeAlias = Mixture | FitResult | Selection | Estimator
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
    if len(labels) == 2 * d and isinstance(mixture.family, BetaBinomial):
        return labels[::2]
    return [f"column {j}" for j in range(d)] if d > 1 else [str(getattr(x, "name", None) or "x")]


def family_rows(mixture: Mixture, x: Any, trials: Any) -> Any:
    """Arrange a flat table of counts, or successes and their trials, as (N, d, 2).

    Any other data is returned as it is.
    """
    paired = x is not None and isinstance(mixture.family, BetaBinomial) and not is_sparse(x)
    if not paired:
        if trials is not None:
            raise ValueError(
                "trials= needs a BetaBinomial mixture, and its successes as a dense x."
            )
        return x
    table = as_floats(x, np.float64)
    if trials is not None:
        return with_failures(table[:, None] if table.ndim == 1 else table, trials)
    if table.ndim != 2:
        return table
    if table.shape[1] != 2 * (d := mixture.n_columns):
        raise ValueError(
            f"x has {table.shape[1]} column(s), but the mixture needs {2 * d}: successes and "
            "failures in turn. If x holds only successes, pass trials=."
        )
    return table.reshape(len(table), d, 2)


def unit_rows(
    mixture: Mixture, x: Any, sample_weight: Any = None
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """Return checked values on the unit scale, (N, d), their weights, and any numbers of trials."""
    family = mixture.family
    x = as_rows(family, x.toarray() if is_sparse(x) else x, mixture.n_columns)
    data = check_rows(family, x, as_weights(sample_weight, x, need_some=True), mixture.cells)
    weights = np.ones(len(x)) if data.weights is None else data.weights
    if not family.counts_trials:
        return np.clip(data.x, 0, 1), weights, None
    # Counts pair up against the rest just as shapes do.
    pairs = np.asarray(family.marginal_shapes(data.x), float)
    totals = pairs.sum(axis=-1)
    return pairs[..., 0] / np.where(totals > 0, totals, np.nan), weights, totals
