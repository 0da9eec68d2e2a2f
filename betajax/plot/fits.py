"""How a fit, or a sweep over K, went."""

from collections.abc import Sequence

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes

from betajax.fitting.criteria import Criteria
from betajax.fitting.result import FitResult, Status
from betajax.inference.selection import Selection
from betajax.mixture import check_mixture
from betajax.plot.inputs import Estimator, as_axes, fitted


def criteria(
    selection: Selection | Estimator,
    *,
    names: Sequence[str] = ("mml", "bic", "aic", "icl"),
    ax: Axes | None = None,
) -> Axes:
    """Draw how far each criterion is above its own minimum, against the number of components.

    Degenerate fits are left out, unless all are degenerate, and marked on the axis.

    Parameters
    ----------
    selection : Selection, or an estimator that was fitted with "auto"
    names : sequence of str, default ("mml", "bic", "aic", "icl")
        Fields of `Criteria`.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    selection = fitted(selection, "selection_")
    if not isinstance(selection, Selection):
        raise TypeError(f"Expected the Selection that select returns; got {type(selection)}.")
    names = [names] if isinstance(names, str) else names
    if not set(names) <= set(Criteria._fields):
        raise ValueError(f"names must be among {Criteria._fields}; got {names!r}.")
    order = np.argsort(selection.candidates)
    sizes = np.array(selection.candidates)[order]
    degenerate = np.array([int(fit.status) == Status.DEGENERATE for fit in selection.fits])[order]
    shown = ~degenerate | degenerate.all()

    ax = as_axes(ax)
    for name in names:
        scores = np.where(shown, np.asarray(getattr(selection.criteria, name))[order], np.nan)
        ax.plot(sizes, scores - np.fmin.reduce(scores), marker="o", markersize=4, label=name)
    if degenerate.any():
        ax.plot(sizes[degenerate], np.zeros(degenerate.sum()), "kx", label="degenerate")
    ax.axvline(selection.n_components, color="0.3", linestyle=":", label="chosen")
    # Too few components cost thousands, and too many only a few.
    ax.set_yscale("symlog", linthresh=10)
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    ax.set(xlabel="number of components", ylabel="excess over the minimum")
    ax.set_ylim(-0.5, 1.5 * max(ax.dataLim.ymax, 1))
    ax.legend(fontsize="small")
    return ax


def history(result: FitResult | Selection | Estimator, *, ax: Axes | None = None) -> Axes:
    """Draw the log-likelihood after each iteration on all the data.

    Parameters
    ----------
    result : FitResult, Selection or fitted estimator
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    result = result.best if isinstance(result, Selection) else result
    if isinstance(result, FitResult):
        check_mixture(result.mixture)
        values = np.asarray(result.history)
    elif (values := fitted(result, "log_likelihood_history_")) is result:
        raise TypeError(f"Expected a FitResult or a fitted estimator; got {type(result)}.")
    (steps,) = np.nonzero(np.isfinite(values))
    ax = as_axes(ax)
    ax.plot(steps + 1, values[steps], marker="o", markersize=3)
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.set(xlabel="iteration", ylabel="log-likelihood")
    return ax
