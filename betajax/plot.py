"""Pictures of mixtures and fits. Each draws on `ax`, or on a new figure, and returns the axes."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import numpy as np
from jax.typing import ArrayLike
from scipy import stats

from betajax import marginals
from betajax.cells import at_edges, rounding_width
from betajax.conjugate import COUNT_FAMILIES
from betajax.families import Beta, BetaBinomial, Dirichlet
from betajax.fitting.result import FitResult, Status
from betajax.mixture import Mixture, check_mixture, log_prob, responsibilities, sample
from betajax.scoring import Criteria
from betajax.selection import Selection
from betajax.tracing import to_host
from betajax.validation import as_rows, as_weights, check_count, check_rows, is_sparse

try:
    from matplotlib import pyplot, ticker
    from matplotlib.axes import Axes
except ImportError as error:
    raise ImportError("betajax.plot needs Matplotlib: pip install matplotlib") from error

__all__ = ["contours", "criteria", "histogram", "history", "pp", "ternary"]

Model: TypeAlias = Mixture | FitResult | Selection

_CONTOUR_MASSES = (0.95, 0.8, 0.5, 0.25)
_MOST_POINTS = 5000
_MARGIN = 1e-4
"""Densities are drawn no nearer to an edge than this, where they may be infinite."""
_CORNERS = np.array([[0, 0], [1, 0], [0.5, math.sqrt(3) / 2]])


class _Column(NamedTuple):
    """One column's observed values on the unit scale, and for counts their numbers of trials."""

    values: np.ndarray
    weights: np.ndarray
    totals: np.ndarray | None


def histogram(
    model: Model,
    x: ArrayLike | None = None,
    *,
    column: int = 0,
    bins: int = 50,
    sample_weight: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw one column's histogram under the mixture's density, its components and its thresholds.

    A pile at an edge that would flatten the rest is cut off, and labelled with its share. For
    counts, the bars are the observed shares and the curves are the chances behind them.

    Parameters
    ----------
    model : Mixture, FitResult or Selection
    x : array_like, optional
        Rows as for `log_prob`. Without them only the curves are drawn.
    column : int, default 0
    bins : int, default 50
        About how many bars. On rounded data each is a whole number of steps wide.
    sample_weight : array_like, shape (N,), optional
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    mixture, bins = _mixture_of(model), check_count("bins", bins, 3)
    margin = _margin(mixture, column)
    (low, high), span = margin.cells.bounds[0], margin.cells.span[0]
    a, b = margin.params[:, 0].T[..., None]
    quantiles = stats.beta.ppf(np.linspace(0.001, 0.999, 200), a, b)
    data = None if x is None else _column(mixture, x, column, sample_weight)
    start, stop = _window(quantiles if data is None else data.values)
    grid = np.union1d(np.linspace(start, stop, 500), quantiles)
    grid = grid[
        (grid >= max(start, _MARGIN * stop)) & (grid <= min(stop, 1 - _MARGIN * (1 - start)))
    ]
    curves = margin.weights[:, None] * stats.beta.pdf(grid, a, b) / span
    total = curves.sum(axis=0)
    inner = np.minimum(grid, 1 - grid) > (stop - start) / bins
    # The interior sets the height, since a density may be infinite at an edge.
    top = 1.15 * max(min(total.max(), 2 * total[inner].max()), 0.1 / span)

    ax = _axes(ax)
    if data is not None:
        edges = _bin_edges(data.values, start, stop, bins, float(mixture.cells.step[column]))
        shares = np.histogram(data.values, edges, weights=data.weights)[0]
        top = _draw_bars(ax, low + span * edges, shares, top)
    for k, curve in enumerate(curves):
        ax.plot(low + span * grid, curve, color=f"C{k}", label=f"component {k}")
    ax.plot(low + span * grid, total, color="black", linewidth=1, label="mixture")
    cuts = np.asarray(marginals.thresholds(margin))
    for i, cut in enumerate(cuts[np.isfinite(cuts)]):
        ax.axvline(cut, color="0.3", linestyle=":", label=None if i else "threshold")
    ax.set(xlim=(low + span * start, min(low + span * stop, high)), ylim=(0, top))
    ax.set(xlabel=_name(x, column, mixture), ylabel="density")
    if mixture.n_components <= 10:
        ax.legend(fontsize="small")
    return ax


def contours(
    model: Model,
    x: ArrayLike | None = None,
    *,
    columns: tuple[int, int] = (0, 1),
    ax: Axes | None = None,
) -> Axes:
    """Draw the joint density of two columns over the points, coloured by likeliest component.

    The contours enclose the densest 25%, 50%, 80% and 95% of the mixture.

    Parameters
    ----------
    model : Mixture, FitResult or Selection
        Not of compositions, for which there is `ternary`.
    x : array_like, optional
        Rows as for `log_prob`. At most 5,000 are drawn, and counts are drawn as shares.
    columns : (int, int), default (0, 1)
        The other columns are integrated out.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    mixture = _mixture_of(model)
    chances, d = _chances(mixture), mixture.n_columns
    pair = [marginals.as_index("column", column, mixture.n_columns) for column in columns]
    if len(set(pair)) != 2 or len(pair) != 2:
        raise ValueError(f"columns must be two different columns; got {columns!r}.")
    if chances.family == Dirichlet():
        raise ValueError("contours does not draw compositions. Use ternary, or histogram.")
    low, span = mixture.cells.low[pair], mixture.cells.span[pair]
    # A column that is marked as constant is left out of the density.
    others = np.where(np.isin(np.arange(d), pair)[:, None], 0, 1 + chances.cells.constant)
    chances = chances.replace(cells=chances.cells._replace(constant=others))

    def rows(square: np.ndarray) -> np.ndarray:
        full = np.full((len(square), d), 0.5)
        full[:, pair] = square
        return full

    ax = _axes(ax)
    _draw_plane(
        ax, mixture, x, chances, lambda u: low + span * u[:, pair], rows, lambda u: u[:, pair]
    )
    ax.set(xlabel=_name(x, pair[0], mixture), ylabel=_name(x, pair[1], mixture))
    limits = low[:, None] + span[:, None] * np.array([-0.02, 1.02])
    ax.set(xlim=limits[0], ylim=limits[1])
    return ax


def ternary(model: Model, x: ArrayLike | None = None, *, ax: Axes | None = None) -> Axes:
    """Draw a mixture of three-part compositions in a triangle, with contours as in `contours`.

    Parameters
    ----------
    model : Mixture, FitResult or Selection
        Of `Dirichlet` or `DirichletMultinomial`, with three columns.
    x : array_like, shape (N, 3), optional
        At most 5,000 rows are drawn, and counts are drawn as shares.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    mixture = _mixture_of(model)
    chances = _chances(mixture)
    if (chances.family, chances.n_columns) != (Dirichlet(), 3):
        raise ValueError(
            f"ternary needs compositions of 3 parts; got {mixture.family} with "
            f"{mixture.n_columns} column(s)."
        )

    def rows(square: np.ndarray) -> np.ndarray:
        third, second = square.T
        return np.stack([(1 - third) * (1 - second), (1 - third) * second, third], axis=1)

    def square(parts: np.ndarray) -> np.ndarray:
        return np.stack([parts[:, 2], parts[:, 1] / (parts[:, :2].sum(axis=1) + 1e-30)], axis=1)

    ax = _axes(ax)
    for shift in range(3):
        apex, *base = np.roll(_CORNERS, shift, axis=0)
        for share in (0, 0.2, 0.4, 0.6, 0.8):
            line = share * apex + (1 - share) * np.array(base)
            ax.plot(*line.T, color="0.9" if share else "black", linewidth=0.8, zorder=0.5 - share)
    _draw_plane(ax, mixture, x, chances, lambda parts: parts @ _CORNERS, rows, square)
    for column, lift in enumerate((-12, -12, 10)):
        name, corner = _name(x, column, mixture), (_CORNERS[column, 0], _CORNERS[column, 1])
        ax.annotate(name, corner, (0, lift), textcoords="offset points", ha="center", va="center")
    ax.set(xlim=(-0.08, 1.08), ylim=(-0.08, 0.95), aspect="equal")
    ax.set_axis_off()
    return ax


def criteria(
    selection: Selection,
    *,
    names: Sequence[str] = ("mml", "bic", "aic", "icl"),
    ax: Axes | None = None,
) -> Axes:
    """Draw how far each criterion is above its own minimum, against the number of components.

    Degenerate fits are left out, unless all are degenerate, and marked on the axis.

    Parameters
    ----------
    selection : Selection
    names : sequence of str, default ("mml", "bic", "aic", "icl")
        Fields of `Criteria`.
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    if not isinstance(selection, Selection):
        raise TypeError(f"Expected the Selection that select returns; got {type(selection)}.")
    names = [names] if isinstance(names, str) else names
    if not set(names) <= set(Criteria._fields):
        raise ValueError(f"names must be among {Criteria._fields}; got {names!r}.")
    order = np.argsort(selection.candidates)
    sizes = np.array(selection.candidates)[order]
    degenerate = np.array([int(fit.status) == Status.DEGENERATE for fit in selection.fits])[order]
    shown = ~degenerate | degenerate.all()

    ax = _axes(ax)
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


def history(result: FitResult | Selection, *, ax: Axes | None = None) -> Axes:
    """Draw the log-likelihood after each iteration on all the data.

    Parameters
    ----------
    result : FitResult or Selection
    ax : Axes, optional

    Returns
    -------
    Axes
    """
    result = result.best if isinstance(result, Selection) else result
    if not isinstance(result, FitResult):
        raise TypeError(f"Expected the FitResult that fit returns; got {type(result)}.")
    check_mixture(result.mixture)
    values = np.asarray(result.history)
    (steps,) = np.nonzero(np.isfinite(values))
    ax = _axes(ax)
    ax.plot(steps + 1, values[steps], marker="o", markersize=3)
    ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    ax.ticklabel_format(axis="y", useOffset=False)
    ax.set(xlabel="iteration", ylabel="log-likelihood")
    return ax


def pp(
    model: Model,
    x: ArrayLike,
    *,
    column: int = 0,
    sample_weight: ArrayLike | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a P–P plot of one column. A good fit follows the diagonal.

    A rounded value, an edge value or a count is spread evenly over the probability of its cell,
    so ties make no steps.

    Parameters
    ----------
    model, column, sample_weight, ax
        As for `histogram`.
    x : array_like
        Rows as for `log_prob`.

    Returns
    -------
    Axes
    """
    mixture = _mixture_of(model)
    margin, data = _margin(mixture, column), _column(mixture, x, column, sample_weight)
    if data.totals is None:
        ends = _cell_ends(mixture, column, data.values)
        found = marginals.cdf(Mixture(Beta(), margin.weights, margin.params), ends.ravel())
    else:
        counts = np.round(data.values * data.totals)
        margin = Mixture(BetaBinomial(), margin.weights, margin.params)
        found = marginals.cdf(
            margin, np.r_[counts - 1, counts], total_count=np.tile(data.totals, 2)
        )
    below, up_to = np.asarray(found, float).reshape(2, -1)
    expected, widths = np.linspace(0, 1, 201), np.maximum(up_to - below, 1e-12)
    observed = [data.weights @ np.clip((p - below) / widths, 0, 1) for p in expected]

    ax = _axes(ax)
    ax.plot([0, 1], [0, 1], color="0.6", linestyle="--", linewidth=1)
    ax.plot(expected, observed, label=_name(x, column, mixture))
    ax.set(xlabel="probability under the mixture", ylabel="share of the data", aspect="equal")
    return ax


def _axes(ax: Axes | None) -> Axes:
    return pyplot.subplots(layout="constrained")[1] if ax is None else ax


def _mixture_of(model: Model) -> Mixture:
    model = model.best if isinstance(model, Selection) else model
    mixture = model.mixture if isinstance(model, FitResult) else model
    check_mixture(mixture)
    mixture = to_host(mixture)
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(mixture)):
        raise ValueError("The mixture is not finite, so there is nothing to draw.")
    return mixture


def _name(x: Any, column: int, mixture: Mixture) -> str:
    if hasattr(x, "columns") and len(x.columns) == mixture.n_columns:
        return str(x.columns[column])
    return str(getattr(x, "name", None) or (f"column {column}" if mixture.n_columns > 1 else "x"))


def _margin(mixture: Mixture, column: int) -> Mixture:
    """Return one column's marginal distribution, or for counts that of the chance behind them."""
    column = marginals.as_index("column", column, mixture.n_columns)
    shapes = np.asarray(mixture.family.marginal_shapes(mixture.params), float)[:, [column]]
    weights = mixture.weights / mixture.weights.sum(dtype=float)
    return Mixture(Beta(), weights, shapes, bounds=mixture.cells.bounds[column])


def _chances(mixture: Mixture) -> Mixture:
    """Return the mixture on the unit scale, or for counts that of the chances behind them."""
    priors = {counts: prior for prior, counts in COUNT_FAMILIES.items()}
    return Mixture(priors.get(mixture.family, mixture.family), mixture.weights, mixture.params)


def _unit_rows(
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


def _column(mixture: Mixture, x: Any, column: int, sample_weight: Any) -> _Column:
    values, weights, totals = _unit_rows(mixture, x, sample_weight)
    seen = ~np.isnan(values[:, column]) & (weights > 0)
    if not seen.any():
        raise ValueError(f"Column {column} has no values to draw.")
    shares = weights[seen] / weights[seen].sum(dtype=float)
    return _Column(values[seen, column], shares, None if totals is None else totals[seen, column])


def _cell_ends(mixture: Mixture, column: int, values: np.ndarray) -> np.ndarray:
    """Return the lower and the upper end of each value's cell, (2, N)."""
    cells = jax.tree.map(lambda leaf: leaf[[column]], mixture.cells)
    lower, upper = at_edges(values[None], cells)
    widths = np.maximum(cells.width[0], rounding_width(values.dtype))
    ends = values + cells.step * np.array([[-0.5], [0.5]])
    ends = np.clip(ends, cells.reach[0, 0], 1 - cells.reach[0, 1])
    return np.where(lower, [[0], [widths[0]]], np.where(upper, [[1 - widths[1]], [1]], ends))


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


def _draw_plane(
    ax: Axes,
    mixture: Mixture,
    x: Any,
    chances: Mixture,
    project: Callable[[np.ndarray], np.ndarray],
    to_rows: Callable[[np.ndarray], np.ndarray],
    to_square: Callable[[np.ndarray], np.ndarray],
) -> None:
    """Draw the points and the contours.

    `to_rows` maps the unit square onto the rows to be drawn, `to_square` inverts it, and `project`
    gives a row's place on the axes.
    """
    if x is not None:
        values = _unit_rows(mixture, x)[0]
        shown = np.random.default_rng(0).permutation(len(values))[:_MOST_POINTS]
        labels = np.asarray(responsibilities(mixture, x)).argmax(axis=1)[shown]
        colours = [f"C{label}" for label in labels]
        across, up = project(values[shown]).T
        ax.scatter(across, up, s=8, c=colours, alpha=0.45, linewidths=0)

    # Draws set the levels and refine the grid: an even grid misses narrow peaks and edge piles.
    draws = to_square(np.asarray(sample(jax.random.key(0), chances, 4096)[0], float))
    draws = np.clip(draws, _MARGIN, 1 - _MARGIN)
    even = np.linspace(_MARGIN, 1 - _MARGIN, 100)
    ticks = [np.sort(np.r_[even, np.quantile(side, even)]) for side in draws.T]
    grid = np.stack(np.meshgrid(*ticks), axis=-1)
    rows = to_rows(np.vstack([draws, grid.reshape(-1, 2)]))
    at_draws, heights = np.split(np.asarray(log_prob(chances, rows), float), [len(draws)])
    if np.ptp(at_draws) < 1e-4:
        return  # A flat density has no contours.
    levels = np.unique(np.quantile(at_draws, 1 - np.array(_CONTOUR_MASSES)))
    places = project(rows[len(draws) :]).T.reshape(2, *grid.shape[:2])
    heights = heights.reshape(grid.shape[:2])
    ax.contour(*places, heights, levels, colors="0.15", linewidths=0.8, linestyles="solid")
