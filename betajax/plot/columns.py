"""One column of the data against its marginal distribution."""

from typing import Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike
from matplotlib.axes import Axes
from scipy import stats

from betajax.cells.fractions import coarsen
from betajax.cells.geometry import at_edges, on_piles, rounding_width
from betajax.data.arguments import as_column, check_count
from betajax.families import Beta, BetaBinomial
from betajax.mixture import Mixture, marginals
from betajax.mixture.masses import component_margins, list_masses, unpiled_shares
from betajax.mixture.thresholds import thresholds as cut_points
from betajax.plot.inputs import (
    MARGIN,
    Model,
    as_axes,
    column_names,
    family_rows,
    mixture_of,
    unit_rows,
)
from betajax.runtime.tracing import to_host


class _Column(NamedTuple):
    """One column's observed values on the unit scale, and for counts their numbers of trials."""

    values: np.ndarray  # (N,), or (N, 2) for `Intervals`.
    weights: np.ndarray
    totals: np.ndarray | None


def histogram(
    model: Model,
    x: ArrayLike | None = None,
    *,
    column: int | str = 0,
    bins: int = 50,
    trials: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw one column's histogram under the mixture's density, its components and its thresholds.

    A pile at an edge that would flatten the rest is cut off, and labelled with its share. A point
    mass is a pin, labelled with its probability. For counts, the bars are the observed shares and
    the curves are the probabilities behind them.

    Parameters
    ----------
    model : Mixture, FitResult, Selection or fitted estimator
    x : array_like, optional
        Rows as for `log_prob`, or the flat table that a `BetaBinomialMixture` takes. Without them
        only the curves are drawn.
    column : int or str, default 0
        A position, or a name if `x` is a frame.
    bins : int, default 50
        About how many bars. On rounded data each is a whole number of steps wide.
    trials : array_like, optional
        For `BetaBinomial`, the numbers of trials: one number, one per row, or one per row and
        column. With it `x` holds only the successes.
    sample_weight : array_like, shape (N,), optional
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    mixture, bins = mixture_of(model), check_count("bins", bins, 3)
    column = as_column(column, names := column_names(x, mixture))
    margin, x = _margin(mixture, column), family_rows(model, x, trials)
    (low, high), span = margin.cells.bounds[0], margin.cells.span[0]
    a, b = margin.params[:, 0].T[..., None]
    quantiles = stats.beta.ppf(np.linspace(0.001, 0.999, 200), a, b)
    data = None if x is None else _column(mixture, x, column, sample_weight)
    piles = [(value - low) / span for _, value in list_masses(margin)]
    start, stop = _window(np.append(quantiles if data is None else data.values, piles))
    grid = np.union1d(np.linspace(start, stop, 500), quantiles)
    grid = grid[(grid >= max(start, MARGIN * stop)) & (grid <= min(stop, 1 - MARGIN * (1 - start)))]
    curves = margin.weights[:, None] * unpiled_shares(margin) * stats.beta.pdf(grid, a, b) / span
    curves = curves.reshape(mixture.n_components, -1, len(grid)).sum(axis=1)
    total = curves.sum(axis=0)
    inner = np.minimum(grid, 1 - grid) > (stop - start) / bins
    # The interior sets the height, since a density may be infinite at an edge.
    top = 1.15 * max(min(total.max(), 2 * total[inner].max()), 0.1 / span)

    ax = as_axes(ax)
    if data is not None:
        step = float(mixture.cells.step[column])
        if data.totals is not None and np.ptp(data.totals) == 0:
            step = 1 / data.totals[0]
        edges = _bin_edges(data.values, start, stop, bins, step)
        top = _draw_bars(ax, low + span * edges, _shares_in_bins(data, edges), top)
    for k, curve in enumerate(curves):
        ax.plot(low + span * grid, curve, color=f"C{k}", label=f"component {k}")
    ax.plot(low + span * grid, total, color="black", linewidth=1, label="mixture")
    for i, ((_, value), masses) in enumerate(list_masses(margin).items()):
        height, label = 0.8 * top, None if i else "point mass"
        ax.plot([value] * 2, [0, height], "k-o", markevery=[1], lw=1, clip_on=False, label=label)
        text = f"{100 * margin.weights @ masses:.2g}%"
        ax.annotate(text, (value, height), (0, 6), textcoords="offset points", ha="center")
    cuts = np.asarray(cut_points(mixture, column=column))
    for i, cut in enumerate(cuts[np.isfinite(cuts)]):
        ax.axvline(cut, color="0.3", linestyle=":", label=None if i else "threshold")
    ax.set(xlim=(low + span * start, min(low + span * stop, high)), ylim=(0, top))
    ax.set(xlabel=names[column], ylabel="density")
    if mixture.n_components <= 10:
        ax.legend(fontsize="small")
    return ax


def pp(
    model: Model,
    x: ArrayLike,
    *,
    column: int | str = 0,
    trials: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a P–P plot of one column. A good fit follows the diagonal.

    A rounded value, an edge value or a count is spread evenly over the probability of its cell,
    so ties make no steps.

    Parameters
    ----------
    model, column, trials, sample_weight, ax
        As for `histogram`.
    x : array_like
        Rows as for `histogram`.

    Returns
    -------
    Axes
    """
    mixture = mixture_of(model)
    column = as_column(column, names := column_names(x, mixture))
    x = family_rows(model, x, trials)
    margin, data = _margin(mixture, column), _column(mixture, x, column, sample_weight)
    if data.totals is None:
        ends = _cell_ends(mixture, column, data.values)
        on_unit_scale = margin.cells._replace(bounds=np.array([[0.0, 1.0]]))
        found = marginals.cdf(margin.replace(cells=on_unit_scale), ends.ravel())
    else:
        counts = np.round(data.values * data.totals)
        margin = Mixture(BetaBinomial(), margin.weights, margin.params)
        found = marginals.cdf(
            margin, np.r_[counts - 1, counts], total_count=np.tile(data.totals, 2)
        )
    below, up_to = np.asarray(found, float).reshape(2, -1)
    expected, widths = np.linspace(0, 1, 201), np.maximum(up_to - below, 1e-12)
    observed = [data.weights @ np.clip((p - below) / widths, 0, 1) for p in expected]

    ax = as_axes(ax)
    ax.plot([0, 1], [0, 1], color="0.6", linestyle="--", linewidth=1)
    ax.plot(expected, observed, label=names[column])
    ax.set(xlabel="probability under the mixture", ylabel="share of the data", aspect="equal")
    return ax


def _margin(mixture: Mixture, column: int) -> Mixture:
    """Return one column's marginal distribution, or for counts that of their probability.

    Each component becomes the same number of neighbouring Betas.
    """
    if column in mixture.family.category_probabilities(mixture.params):
        raise ValueError(f"Column {column} holds categories. plot.heatmap draws their shares.")
    shares, shapes, values, masses = to_host(component_margins(mixture))
    shares, cells = shares[:, column].astype(float) + 1e-300, mixture.cells.columns([column])
    weights = (mixture.weights[:, None] * shares / shares.sum(axis=1, keepdims=True)).ravel()
    if values is not None and masses is not None:
        masses = masses[:, [column]].repeat(shares.shape[1], axis=0)
        widths = masses.any(axis=0) * cells.piles[..., 1].max(initial=MARGIN)
        cells = cells._replace(piles=np.dstack([np.asarray(values[column]), widths]))
    shapes = shapes[:, column].reshape(-1, 1, 2).astype(float)
    return Mixture(Beta(), weights / weights.sum(), shapes, cells, masses=masses)


def _column(mixture: Mixture, x: Any, column: int, sample_weight: Any) -> _Column:
    values, weights, totals = unit_rows(mixture, x, sample_weight)
    seen = ~np.isnan(np.atleast_3d(values)[:, column, 0]) & (weights > 0)
    if not seen.any():
        raise ValueError(f"Column {column} has no values to draw.")
    shares = weights[seen] / weights[seen].sum(dtype=float)
    return _Column(values[seen, column], shares, None if totals is None else totals[seen, column])


def _cell_ends(mixture: Mixture, column: int, values: np.ndarray) -> np.ndarray:
    """Return the lower and the upper end of each value's cell, (2, N)."""
    if values.ndim == 2:
        return np.where(
            values[:, 0] < values[:, 1], values.T, _cell_ends(mixture, column, values[:, 0])
        )
    cells = mixture.cells.columns([column])
    values = coarsen(values[:, None], cells)[:, 0]
    lower, upper = at_edges(values[None], cells)
    widths = np.maximum(cells.width[0], rounding_width(values.dtype))
    ends = values + cells.step * np.array([[-0.5], [0.5]])
    ends = np.clip(ends, cells.reach[0, 0], 1 - cells.reach[0, 1])
    if mixture.masses is not None:
        ends[0] -= 1e-5 * on_piles(values[None], cells).any(axis=(0, 1))  # To just below the mass.
    return np.where(lower, [[-1], [widths[0]]], np.where(upper, [[1 - widths[1]], [1]], ends))


def _shares_in_bins(data: _Column, edges: np.ndarray) -> np.ndarray:
    """Return the share of the data between `edges`. An interval is spread evenly."""
    low, high = np.atleast_2d(data.values.T)[[0, -1]]
    wide = low < high
    below = [data.weights[wide] @ ((e - low[wide]) / (high - low)[wide]).clip(0, 1) for e in edges]
    return np.histogram(low[~wide], edges, weights=data.weights[~wide])[0] + np.diff(below)


def _window(values: np.ndarray) -> tuple[float, float]:
    """Return a little more than the range of the values, within [0, 1]."""
    least, most = float(values.min()), float(values.max())
    room = 0.1 * (most - least) if most - least > 1e-9 else 0.05
    return max(least - room, 0), min(most + room, 1)


def _bin_edges(values: np.ndarray, start: float, stop: float, bins: int, step: float) -> np.ndarray:
    if not 0 < step < stop - start:
        return np.linspace(start, stop, bins + 1)
    # Bars that held different numbers of the possible values would look like a comb.
    width = step * max(round((stop - start) / bins / step), 1)
    anchor = float(np.quantile(values, 0.5, method="nearest")) - step / 2
    inner = np.arange(start + (anchor - start) % width, stop, width)
    return np.r_[start, inner[(inner > start + step / 4) & (inner < stop - step / 4)], stop]


def _draw_bars(ax: Axes, edges: np.ndarray, shares: np.ndarray, curves_top: float) -> float:
    """Draw the histogram, label the piles that do not fit, and return the height of the axes."""
    heights = shares / np.diff(edges)
    ax.stairs(heights, edges, fill=True, color="0.85", label="data")
    inner = heights[1:-1].max(initial=0) or heights.max()
    top = max(1.15 * heights[heights <= 2 * inner].max(), min(curves_top, 2 * inner))
    for end, sign, side in [(0, 1, "left"), (-1, -1, "right")]:
        if heights[end] > top:
            place, shift = (edges[end + sign], top), (4 * sign, -4)
            text = f"↑ {100 * shares[end]:.3g}%"
            ax.annotate(text, place, shift, textcoords="offset points", ha=side, va="top")
    return top
