"""Piles: values that occur far more often than any Beta explains, and may need a point mass.

Each suspect value is tested on its own column, against the Beta density that best fits the values
around it. So the test does not depend on the number of components, and needs no compilation.
"""

import functools
import itertools
import math
from typing import NamedTuple

import numpy as np
from scipy.special import betainc, kl_div, logit, xlogy

from betajax.cells import Cells
from betajax.cells.detection import STEP_ROWS
from betajax.cells.geometry import COARSE_STEP, at_edges, edge_widths, rounding_width
from betajax.runtime.tracing import AnyArray, namespace

MAX_PILES = 32
"""A column keeps only so many of its piles, the clearest ones."""

_SIZES = (2, 8, MAX_PILES)
_FEWEST_ROWS = 5
_FEWEST_LEVELS = 4
"""A Beta can give three cells any probabilities."""
_LEAST_EXCESS = 1.25
"""A pile holds at least this multiple of the rows that the Beta density gives its cell."""
_LEAST_SHAPE = 0.15
"""A Beta with a smaller shape only imitates a point mass at that edge."""
_MOST_POWER = 2.0
"""A steeper rise from a bound may be the flank of another component."""
_MARGIN = 2.0
"""The nats by which a pile must beat what BIC charges for it."""
_GOOD_FIT = 8.0
"""A Beta density that falls short of the bins by fewer nats describes the whole column."""
_SURE_EXCESS, _SURE_GAIN = 10.0, 50.0
"""With this multiple of the rows, and a gain of so many nats, a pile on a fine scale is certain."""
_BINS = 4
"""The bins on each side of an inner value. An edge has twice as many on its one side."""

_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(16)
_LENGTHS = np.array([0, 1, 0.3, 0.03, 0.003, 1e-4])
"""The fractions of a scoring step that are tried. It is far too long if one bin holds most rows."""


class _Levels(NamedTuple):
    """A column's distinct `values` in order, their `counts`, and the `widths` of their cells."""

    values: np.ndarray
    counts: np.ndarray
    widths: np.ndarray
    borders: np.ndarray  # One more: the bounds, and the points half-way between the values.
    totals: np.ndarray  # The rows below each border.


def find_piles(
    x: np.ndarray,
    repeats: np.ndarray | None,
    cells: Cells,
    doubtful: bool,
    least: tuple[float, float] = (0, 0),
) -> np.ndarray | None:
    """Return the `Cells.piles` of rows, (N, d), that were each seen `repeats` times, or None.

    On a coarse scale the peak of a cluster looks like a pile, and only a fit can tell them apart.
    Such `doubtful` piles are left out unless they are asked for. A pile must hold the `least`
    shares of its column's values, at a bound and elsewhere.
    """
    if repeats is not None and not repeats.all():
        x, repeats = x[repeats > 0], repeats[repeats > 0]
    suspects, windows, tests = [], [], []
    possible = _may_repeat(x, repeats, cells) if least[1] < 1 else (cells.reach > 0).any(axis=1)
    for j in np.flatnonzero(cells.varies & possible):
        levels = _count_levels(x[:, j], repeats, cells.columns([j]))
        n = levels.totals[-1]
        for i, *test in _suspects(levels):
            if levels.counts[i] < n * least[int(0 < levels.values[i] < 1)]:
                continue
            suspects.append((j, levels.values[i], levels.widths[i]))
            rows = math.sqrt(n) / 2
            windows += [_window(levels, i, rows, bins) for bins in (2 * _BINS, _BINS)]
            windows.append(_window(levels, i, None))
            tests.append(test)
    if not suspects:
        return None
    prices, rises = np.array(tests).T
    batches = (
        _test(*np.stack(some, axis=1)) for some in itertools.batched(windows, 512, strict=False)
    )
    (near, nearer, whole), misfits = np.hstack(list(batches)).reshape(2, -1, 3).mT
    # A density that does not fit the bins next to an edge says nothing about the edge itself.
    near = np.where(misfits[0] < _GOOD_FIT, near, np.maximum(near, nearer))
    # The whole column is the more powerful test, but only if one Beta describes it.
    one_beta = misfits[2] < _GOOD_FIT
    coarse = cells.step[[j for j, _, _ in suspects]] > COARSE_STEP
    unclear = doubtful * np.maximum(near, np.where(one_beta, 0, rises))
    gains = np.maximum(np.where(coarse, unclear, near), np.where(one_beta, whole, 0)) - prices
    piles = np.zeros((x.shape[1], MAX_PILES, 2), x.dtype)
    sizes = np.zeros(x.shape[1], int)
    for place in np.argsort(-gains)[: (gains > 0).sum()]:
        j, value, width = suspects[place]
        if sizes[j] < MAX_PILES:
            piles[j, sizes[j]] = value, width
            sizes[j] += 1
    return piles[:, : next(n for n in _SIZES if n >= sizes.max())] if sizes.any() else None


def has_edge_pile(x: AnyArray, weights: AnyArray, cells: Cells) -> AnyArray:
    """Tell which columns of `x`, (N, d), plainly have a pile at a bound. It works under a trace.

    Near a bound a Beta's distribution function is a power of the distance. So the counts of cells
    that end at w, 3w and 9w have a steady ratio, and the outer two predict the first.
    """
    xp, widths = namespace(x, weights, cells), edge_widths(cells).T
    distances, edges = xp.stack([x.T, 1 - x.T]), xp.stack(at_edges(x.T, cells))

    def count(inside: AnyArray) -> AnyArray:
        return xp.where(inside, weights[None, None], 0).sum(axis=-1)

    gap, near, far = (count(~edges & (distances < m * widths[..., None])) for m in (1.9, 3, 9))
    # Each count is moved by two standard errors, in the direction that predicts more.
    far = xp.maximum(xp.sqrt(xp.maximum(far - near, 0)) - 1, 0) ** 2
    gap, near = (xp.sqrt(gap) + 1) ** 2, (xp.sqrt(near) + 1) ** 2
    expected = near / (xp.clip(far / near, 3**_LEAST_SHAPE, 3**_MOST_POWER) - 1)
    # A cell that was widened towards distant values has empty space beside it, which says more.
    widened = widths > 0.75 * cells.step[None]
    expected = xp.where(widened, xp.minimum(expected, gap / (1.9**_LEAST_SHAPE - 1)), expected)
    piled = xp.sqrt(count(edges)) > xp.sqrt(2 * expected) + 1
    return piled.any(axis=0) & cells.varies & (cells.step <= COARSE_STEP)


class PiledColumn:
    """The values of a column whose `cells` have piles, to be compared with fits."""

    def __init__(self, column: np.ndarray, repeats: np.ndarray, cells: Cells) -> None:
        self.levels = _count_levels(column[repeats > 0], repeats[repeats > 0], cells)
        values, self.n = cells.piles[cells.has_pile, :1], self.levels.totals[-1]
        self.places = np.array([abs(self.levels.values - value).argmin() for value in values])
        self.windows = [_window(self.levels, i, math.sqrt(self.n) / 2) for i in self.places]
        self.coarse = cells.step[0] > COARSE_STEP

    def has_certain_pile(self) -> bool:
        """Tell whether only a component that stood for one value could match some pile."""
        if self.coarse or len(self.levels.values) < _FEWEST_LEVELS:
            return False
        lows, highs, counts = np.stack(self.windows, axis=1)
        gains, misfits = _test(lows, highs, counts, _SURE_EXCESS)
        return bool((gains > np.maximum(misfits, _SURE_GAIN)).any())

    def shortfalls(self, weights: np.ndarray, shapes: np.ndarray) -> np.ndarray:
        """Return the nats by which a mixture of Betas, (K, 2), falls short around each pile."""
        return np.array([self._misfit(window, weights, shapes) for window in self.windows])

    def most_gain(self, weights: np.ndarray, shapes: np.ndarray) -> float:
        """Return the most nats that this mixture, with masses and fitted again, could gain here."""
        totals, places = self.levels.totals, self.places
        even = np.searchsorted(totals, np.linspace(0, self.n, 4 * _BINS, endpoint=False))
        cuts = np.unique(np.r_[even, places, places + 1, len(totals) - 1])
        ends, counts = self.levels.borders[cuts], np.diff(totals[cuts])
        misfit = self._misfit(np.array([ends[:-1], ends[1:], counts]), weights, shapes)
        smooth = ~np.isin(cuts[:-1], places)
        if np.count_nonzero(weights) > 1 or smooth.sum() < _FEWEST_LEVELS:
            return misfit
        bins = _nodes(ends[None, :-1], ends[None, 1:])
        expected = _fit_kernels(*bins, (counts * smooth)[None], smooth[None])[1][0]
        return misfit - kl_div(counts, expected)[smooth].sum()

    def _misfit(self, bins: np.ndarray, weights: np.ndarray, shapes: np.ndarray) -> float:
        *ends, counts = bins
        below, up_to = (weights @ betainc(*shapes.T[..., None].astype(float), end) for end in ends)
        return kl_div(counts, self.n * (up_to - below).clip(0)).sum()


def _may_repeat(x: np.ndarray, repeats: np.ndarray | None, cells: Cells) -> np.ndarray:
    """Tell which columns may have a pile, at little cost for those that have none."""
    if repeats is not None and repeats.max() > 1:
        return np.ones(x.shape[1], bool)
    sample = np.sort(x[:: -(-len(x) // STEP_ROWS)].T, axis=1)
    return (sample[:, 2:] == sample[:, :-2]).any(axis=1) | (cells.reach > 0).any(axis=1)


def _count_levels(column: np.ndarray, repeats: np.ndarray | None, cells: Cells) -> _Levels:
    counts: np.ndarray
    if repeats is None:
        values, counts = np.unique(column, return_counts=True)
    else:
        values, places, rows = np.unique(column, return_inverse=True, return_counts=True)
        counts, seen = np.bincount(places, repeats), values == values
        counts[seen] = _without_copies(values[seen], counts[seen], rows[seen])
    values, counts = values[values == values], counts[values == values]
    (lower,), (upper,) = at_edges(values[None], cells)
    values = np.where(lower, 0, np.where(upper, 1, values)).astype(float)
    # Means that differ only by rounding error are one value.
    firsts = np.flatnonzero(np.diff(values, prepend=-1) > 8 * np.finfo(column.dtype).eps * values)
    values, counts = values[firsts], np.add.reduceat(counts.astype(float), firsts)

    borders = np.r_[0, (values[1:] + values[:-1]) / 2, 1]
    widths = 2 * np.minimum(values - borders[:-1], borders[1:] - values)
    if (step := cells.step[0]) > 0:
        widths = np.minimum(step, 2 * np.minimum(values, 1 - values))
    edges = np.maximum(cells.width[0], rounding_width(column.dtype))
    widths = np.where(values == 0, edges[0], np.where(values == 1, edges[1], widths))
    uneven = len(values) > 1 / COARSE_STEP and np.mean(abs(np.diff(values) - step) < step / 4) < 0.5
    if (step == 0 or uneven) and len(values) > 2 and np.median(counts) >= 2:
        # Off a grid, if most values repeat, they are copies of rows, which are no new evidence.
        counts = counts / (2 * np.quantile(counts, 0.85, method="lower") - 1)
    return _Levels(values, counts, widths, borders, np.r_[0, counts.cumsum()])


def _without_copies(values: np.ndarray, counts: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return the `counts` of values, or on a continuous scale their numbers of given `rows`.

    There a weight shows a tie only if it lies at a bound, or far beyond the tail of the others.
    """
    gaps, weights = np.sort(np.diff(values)), counts / rows
    # On a grid, however sparsely it is filled, many gaps are the same.
    many = max(len(gaps) // 20, 3)
    if len(values) <= MAX_PILES or (gaps[many:] < 1.002 * gaps[:-many]).any():
        return counts
    usual, heavy = np.median(weights), weights >= _FEWEST_ROWS
    if usual <= 1 and 4 * (weights > 1).sum() <= 5 * heavy.sum():
        return counts  # A table of single values and a few piles.
    # Extend the tail as a power law, to where one table in a thousand has such a weight.
    rank = max(len(values) // 100, 2)
    rise = np.log((np.sort(weights)[-rank] + 1) / usual) / math.log(len(values) / 2 / rank)
    beyond = np.log(weights / usual) > rise * math.log(500 * len(values))
    return np.where(beyond | np.isin(values, (0, 1)), np.maximum(counts / usual, rows), rows)


def _suspects(levels: _Levels) -> list[tuple[int, float, float]]:
    """Return the levels to test, the nats that each must gain, and those over a flat density."""
    values, counts, widths, borders, totals = levels
    if len(values) < _FEWEST_LEVELS:
        return []
    places = np.flatnonzero(counts >= _FEWEST_ROWS)
    inner = (values[places] > 0) & (values[places] < 1)
    prices = math.log(totals[-1]) / 2 + _MARGIN + np.where(inner, math.log(len(values)), 0)
    rows = math.sqrt(totals[-1]) / 2
    below = np.maximum(np.searchsorted(totals, totals[places] - rows, "right") - 1, 0)
    above = np.minimum(np.searchsorted(totals, totals[places + 1] + rows), len(values))
    first, last = np.array([below, places + 1]), np.array([places, above])
    n_cells = np.minimum((borders[last] - borders[first]) / widths[places], last - first)
    expected = ((totals[last] - totals[first]) / np.maximum(n_cells, 1e-30)).max(axis=0) + 1e-300
    seen = counts[places]
    gains = np.where(seen > expected, kl_div(seen, expected), 0)
    # A density may fall steeply towards an edge, where a pile need not stand above its neighbour.
    likely = ~inner | (gains > prices / 2)
    return list(zip(places[likely], prices[likely], gains[likely], strict=True))


def _window(
    levels: _Levels, place: int, rows: float | None, edge_bins: int = 2 * _BINS
) -> np.ndarray:
    """Return bins of at least so many `rows` around a level, or bins that cover its column.

    The result holds their lower ends, upper ends and counts, (3, W). The level's own bin is first.
    """
    values, counts, widths, borders, totals = levels
    low = min(max(values[place] - widths[place] / 2, 0), 1 - widths[place])
    bins = [(low, 1 if values[place] == 1 else low + widths[place], counts[place])]
    n_bins = _BINS if 0 < values[place] < 1 else edge_bins
    for sign, start, end in [(-1, place, bins[0][0]), (1, place + 1, bins[0][1])]:
        last = 0 if sign < 0 else len(values)
        for left in range(n_bins, 0, -1):
            if end in (0, 1):
                break
            target = totals[start] + sign * (rows or abs(totals[last] - totals[start]) / left)
            stop = np.searchsorted(totals, target, "left" if sign > 0 else "right") - (sign < 0)
            stop = int(np.clip(stop, 0, len(values))) if start != last else last
            # The first bin must reach beyond the cell, even if other values lie within it.
            far = sign * max(sign * borders[stop], sign * end + 1e-3 * widths[place])
            far = min(max(far, 0), 1)
            bins.append((min(end, far), max(end, far), abs(totals[stop] - totals[start])))
            start, end = stop, far
    bins += [(0.5, 0.5, 0)] * (2 * _BINS + 1 - len(bins))
    return np.array(bins).T


def _test(
    lows: np.ndarray, highs: np.ndarray, counts: np.ndarray, excess: float = _LEAST_EXCESS
) -> np.ndarray:
    """Return the nats that each window gains by a point mass, and those it then lacks, (2, C)."""
    n = len(counts)
    lows, highs, counts = (np.vstack([part, part]) for part in (lows, highs, counts))
    in_use = highs > lows
    in_use[n:, 0] = False  # A point mass frees the first bin.
    shapes, expected = _fit_kernels(*_nodes(lows, highs), counts * in_use, in_use)
    plain, inflated = xlogy(counts * in_use, counts / expected).sum(axis=1).reshape(2, n)
    seen, explained = counts[:n, 0], expected[n:, 0]
    at_edge = np.stack([lows[:n, 0] == 0, highs[:n, 0] == 1], axis=1)
    imitated = (at_edge & (shapes[:n] < _LEAST_SHAPE)).any(axis=1)
    gains = np.where(imitated, kl_div(seen, explained), plain - inflated)
    return np.array([np.where(seen > excess * explained, gains, 0), inflated])


def _nodes(lows: np.ndarray, highs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return log x and log(1 − x), (C, W, Q, 2), and log weights, for integrals over the logit."""
    low, high = logit(lows)[..., None], logit(highs)[..., None]
    places, weights = (_NODES + 1) / 2, _WEIGHTS / 2
    depths = np.exp(11 * places - 5)  # For a bin that reaches a bound, where the logit has no end.
    with np.errstate(invalid="ignore"):
        inner = low + (high - low) * places
        t = np.where(np.isinf(low), high - depths, np.where(np.isinf(high), low + depths, inner))
    lengths = np.where(np.isfinite(high - low), high - low + 1e-300, 11 * depths)
    return -np.logaddexp(0, np.stack([-t, t], axis=-1)), np.log(lengths * weights)


def _fit_kernels(
    logs: np.ndarray, log_weights: np.ndarray, counts: np.ndarray, in_use: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fit xᵃ⁻¹·(1 − x)ᵇ⁻¹ to the bins `in_use`. Return the shapes, and each bin's expectation."""
    n, add = counts.sum(axis=1, keepdims=True), functools.partial(np.sum, axis=-1, keepdims=True)

    def evaluate(shapes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        terms = np.einsum("cwqi,...ci->...cwq", logs, shapes) + log_weights
        top = np.where(in_use[..., None], terms, -np.inf).max(axis=(-2, -1), keepdims=True)
        terms = np.exp((terms - top).clip(-300, 300))
        masses = terms.sum(axis=-1)
        return masses / add(masses * in_use), terms / masses[..., None]

    shapes, windows = np.ones((len(logs), 2)), np.arange(len(logs))
    shares, within = evaluate(shapes)
    for _ in range(40):
        means = np.einsum("cwq,cwqi->cwi", within, logs)
        means -= np.einsum("cw,cwi->ci", shares * in_use, means)[:, None]
        information = np.einsum("cw,cwi,cwj->cij", n * shares * in_use, means, means)
        information += np.eye(2) * (1e-12 * information + 1e-30)
        score = np.einsum("cw,cwi->ci", counts, means)
        step = np.linalg.solve(information, score[..., None])[..., 0]
        tried = shapes + _LENGTHS[:, None, None] * step
        shares, within = evaluate(tried)
        reached = xlogy(counts, shares).sum(axis=-1)
        best = reached.argmax(axis=0), windows
        shapes, shares, within = tried[best], shares[best], within[best]
        if (reached[best] - reached[0]).max() < 0.05:
            break
    return shapes, n * shares + 1e-300
