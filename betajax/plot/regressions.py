"""A check of a regression by its quantile residuals."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from scipy.special import betaincinv, ndtri

from betajax.plot.inputs import as_axes


def residuals(
    model: Any, X: ArrayLike, y: ArrayLike, *, ax: Axes | None = None, **per_row: Any
) -> Axes:
    """Draw a normal Q–Q plot of the quantile residuals. A good fit stays near the diagonal.

    The band holds each point with a probability of 95% if the model is right.

    Parameters
    ----------
    model : fitted regressor
    X, y : array_like
    ax : Axes, optional
    **per_row
        Any `trials` and `offset`.

    Returns
    -------
    Axes
    """
    found = np.sort(model.residuals(X, y, **per_row), axis=0)
    ranks = np.arange(1, len(found) + 1)
    low, middle, high = ndtri(betaincinv(ranks, ranks[::-1], [[0.025], [0.5], [0.975]]))
    ax = as_axes(ax)
    ax.fill_between(middle, low, high, color="0.9")
    ax.plot(middle, middle, color="0.6", linestyle="--", linewidth=1)
    ax.plot(middle, found, ".")
    ax.set(xlabel="normal quantile", ylabel="quantile residual")
    return ax
