"""A density in two dimensions, over the points."""

import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike
from matplotlib.axes import Axes

from betajax.data.arguments import as_column
from betajax.mixture import Mixture
from betajax.mixture.density import log_prob, responsibilities
from betajax.mixture.masses import unpiled_shares
from betajax.mixture.sampling import sample
from betajax.plot.inputs import (
    MARGIN,
    Model,
    as_axes,
    column_names,
    family_rows,
    mixture_of,
    unit_rows,
)

_CONTOUR_MASSES = (0.95, 0.8, 0.5, 0.25)
_MOST_POINTS = 5000
_CORNERS = np.array([[0, 0], [1, 0], [0.5, math.sqrt(3) / 2]])


def contours(
    model: Model,
    x: ArrayLike | None = None,
    *,
    columns: tuple[int | str, int | str] = (0, 1),
    trials: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the joint density of two columns over the points, coloured by likeliest component.

    The contours enclose the densest 25%, 50%, 80% and 95% of the mixture outside any point masses.

    Parameters
    ----------
    model : Mixture, FitResult, Selection or fitted estimator
        Not of compositions, for which there is `ternary`.
    x : array_like, optional
        Rows as for `histogram`. At most 5,000 are drawn, and counts are drawn as shares.
    columns : pair of int or str, default (0, 1)
        Positions, or names if `x` is a frame. The other columns are integrated out.
    trials : array_like, optional
        As for `histogram`.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    mixture = mixture_of(model)
    d, names, x = mixture.n_columns, column_names(x, mixture), family_rows(model, x, trials)
    pair = [as_column(column, names) for column in columns]
    if len(set(pair)) != 2 or len(pair) != 2:
        raise ValueError(f"columns must be two different columns; got {columns!r}.")
    if mixture.family.encoder.dimension(d) < d:
        raise ValueError("contours does not draw compositions. Use ternary, or histogram.")
    low, span = mixture.cells.low[pair], mixture.cells.span[pair]
    latent = _latent(mixture, pair)
    # A column that is marked as constant is left out of the density.
    others = np.where(np.isin(np.arange(d), pair)[:, None], 0, 1 + latent.cells.constant)
    latent = latent.replace(cells=latent.cells._replace(constant=others))

    def rows(square: np.ndarray) -> np.ndarray:
        full = np.full((len(square), d), 0.5)
        full[:, pair] = square
        return full

    ax = as_axes(ax)
    _draw_plane(
        ax, mixture, x, latent, lambda u: low + span * u[:, pair], rows, lambda u: u[:, pair]
    )
    ax.set(xlabel=names[pair[0]], ylabel=names[pair[1]])
    limits = low[:, None] + span[:, None] * np.array([-0.02, 1.02])
    ax.set(xlim=limits[0], ylim=limits[1])
    return ax


def ternary(model: Model, x: ArrayLike | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw a mixture of three-part compositions in a triangle, with contours as in `contours`.

    Parameters
    ----------
    model : Mixture, FitResult, Selection or fitted estimator
        Of `Dirichlet` or `DirichletMultinomial`, with three columns.
    x : array_like, shape (N, 3), optional
        At most 5,000 rows are drawn, and counts are drawn as shares.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    mixture = mixture_of(model)
    latent = _latent(mixture, slice(None))
    if (mixture.n_columns, mixture.family.encoder.dimension(3)) != (3, 2):
        raise ValueError(
            f"ternary needs compositions of 3 parts; got {mixture.family} with "
            f"{mixture.n_columns} column(s)."
        )

    def rows(square: np.ndarray) -> np.ndarray:
        third, second = square.T
        return np.stack([(1 - third) * (1 - second), (1 - third) * second, third], axis=1)

    def square(parts: np.ndarray) -> np.ndarray:
        return np.stack([parts[:, 2], parts[:, 1] / (parts[:, :2].sum(axis=1) + 1e-30)], axis=1)

    ax = as_axes(ax)
    for shift in range(3):
        apex, *base = np.roll(_CORNERS, shift, axis=0)
        for share in (0, 0.2, 0.4, 0.6, 0.8):
            line = share * apex + (1 - share) * np.array(base)
            ax.plot(*line.T, color="0.9" if share else "black", linewidth=0.8, zorder=0.5 - share)
    _draw_plane(ax, mixture, x, latent, lambda parts: parts @ _CORNERS, rows, square)
    for column, lift in enumerate((-12, -12, 10)):
        name, corner = column_names(x, mixture)[column], (_CORNERS[column, 0], _CORNERS[column, 1])
        ax.annotate(name, corner, (0, lift), textcoords="offset points", ha="center", va="center")
    ax.set(xlim=(-0.08, 1.08), ylim=(-0.08, 0.95), aspect="equal")
    ax.set_axis_off()
    return ax


def _latent(mixture: Mixture, columns: Any) -> Mixture:
    """Return the mixture on the unit scale, outside any point masses in these `columns`.

    For counts it is that of the probabilities behind them.
    """
    family, params = mixture.family.latent(mixture.params)
    smooth = mixture.weights * unpiled_shares(mixture)[:, columns].prod(axis=1)
    return Mixture(family, smooth, params)


def _draw_plane(
    ax: Axes,
    mixture: Mixture,
    x: Any,
    latent: Mixture,
    project: Callable[[np.ndarray], np.ndarray],
    to_rows: Callable[[np.ndarray], np.ndarray],
    to_square: Callable[[np.ndarray], np.ndarray],
) -> None:
    """Draw the points and the contours.

    `to_rows` maps the unit square onto the rows to be drawn, `to_square` inverts it, and `project`
    gives a row's place on the axes.
    """
    if x is not None:
        values = np.atleast_3d(unit_rows(mixture, x)[0]).mean(axis=2)
        shown = np.random.default_rng(0).permutation(len(values))[:_MOST_POINTS]
        labels = np.asarray(responsibilities(mixture, x)).argmax(axis=1)[shown]
        colours = [f"C{label}" for label in labels]
        across, up = project(values[shown]).T
        ax.scatter(across, up, s=8, c=colours, alpha=0.45, linewidths=0)

    # Draws set the levels and refine the grid: an even grid misses narrow peaks and edge piles.
    draws = to_square(np.asarray(sample(jax.random.key(0), latent, 4096)[0], float))
    draws = np.clip(draws, MARGIN, 1 - MARGIN)
    even = np.linspace(MARGIN, 1 - MARGIN, 100)
    ticks = [np.sort(np.r_[even, np.quantile(side, even)]) for side in draws.T]
    grid = np.stack(np.meshgrid(*ticks), axis=-1)
    rows = to_rows(np.vstack([draws, grid.reshape(-1, 2)]))
    at_draws, heights = np.split(np.asarray(log_prob(latent, rows), float), [len(draws)])
    if np.ptp(at_draws) < 1e-4:
        return  # A flat density has no contours.
    levels = np.unique(np.quantile(at_draws, 1 - np.array(_CONTOUR_MASSES)))
    places = project(rows[len(draws) :]).T.reshape(2, *grid.shape[:2])
    heights = heights.reshape(grid.shape[:2])
    ax.contour(*places, heights, levels, colors="0.15", linewidths=0.8, linestyles="solid")
