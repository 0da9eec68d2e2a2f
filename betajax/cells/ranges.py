"""Bounds for columns of unknown range.

A Beta with distant bounds is nearly normal, and with one near bound nearly a Gamma. Each column
gets the bounds under which a few Betas describe it best. One Beta would not do: it would explain
two normal clusters by a U shape with tight bounds, which suit neither of them.
"""

import itertools
from typing import Any

import numpy as np
from scipy.special import betaln

from betajax.cells.detection import find_steps
from betajax.runtime.arrays import transposed

FEW_LEVELS = 16
"""A column with at most so many values is a scale, whose ends are its bounds."""

_GAPS = 3.0 ** np.arange(-9, 2)
"""The distances from an extreme to its bound that are tried, as multiples of the range."""
_ROUND_BOUNDS = np.array([[0, 0, 0], [0, 1, 100]])
_ROUND_BONUS = 1.0
"""The nats by which such a lower or upper bound is likelier than a distant one beforehand."""
_N_POINTS, _MOST_ROWS = 96, 2000
_SIZES = np.array([1, 2, 2, 3, 3, 3])
"""The components of three small mixtures, each marked by the size of its mixture."""
_COMPONENT_PRICE = 2.0
_PLACES = np.sin(np.linspace(0, np.pi / 2, _N_POINTS + 1)) ** 2
"""The probabilities that cut a column into bins, which are finest in the tails."""


def estimate_bounds(
    x: np.ndarray, repeats: np.ndarray | None, resolution: np.ndarray | None
) -> np.ndarray:
    """Return bounds, (d, 2), for rows that were each seen `repeats` times."""
    if repeats is not None:
        x, repeats = x[repeats > 0], repeats[repeats > 0]
    columns = transposed(np.where(np.isfinite(x), x, np.nan))
    steps = find_steps(columns, repeats) if resolution is None else resolution
    parts = (
        _bound_columns(columns[first : first + 64], repeats, steps[first : first + 64])
        for first in range(0, len(columns), 64)
    )
    return np.concatenate(list(parts)).astype(x.dtype)


def _bound_columns(
    columns: np.ndarray, repeats: np.ndarray | None, steps: np.ndarray
) -> np.ndarray:
    summaries = (_summarise(column, repeats) for column in columns)
    extremes, held, points, n_rows = map(np.array, zip(*summaries, strict=True))
    spans, outwards = np.diff(extremes), np.array([-1, 1])
    round_gaps = outwards[:, None] * (_ROUND_BOUNDS - extremes[..., None]) / spans[..., None]
    gaps = np.concatenate([np.broadcast_to(_GAPS, (len(spans), 2, len(_GAPS))), round_gaps], axis=2)
    # A rounded value reaches half a step further, and a pile has been left out of the points.
    least = np.maximum(steps[:, None] / spans / 2, _GAPS[0])[..., None]
    tried = np.where(held[..., None], least, gaps.clip(least, 2 * _GAPS[-1]))
    # Without this penalty a shape below 1 would pull its bound onto the extreme value.
    priors = np.where(np.arange(gaps.shape[2]) < len(_GAPS), -np.log1p(1 / tried), _ROUND_BONUS)
    priors = np.where(
        held[..., None], 0, np.where(gaps.clip(0, 2 * _GAPS[-1]) == gaps, priors, -np.inf)
    )
    choices = _choose_gaps((points - extremes[:, :1]) / spans, n_rows, tried, priors)

    distances = np.take_along_axis(gaps, choices[..., None], axis=2)[..., 0] * spans
    # On a grid, the edge cell then ends where a value's cell would.
    grain = np.where(steps > 0, steps, 1)[:, None]
    distances = np.where(steps[:, None] > 0, (distances / grain).round() * grain, distances)
    round_ones = _ROUND_BOUNDS[[0, 1], (choices - len(_GAPS)).clip(0)]
    bounds = np.where(choices < len(_GAPS), extremes + outwards * distances, round_ones)
    return np.where(held, extremes, bounds)


def _summarise(
    column: np.ndarray, repeats: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray, Any]:
    """Return the extremes, which of them are bounds, a value for each bin, and the rows."""
    seen = column == column
    counts: np.ndarray
    if repeats is None:
        values, counts = np.unique(column[seen], return_counts=True)
    else:
        values, places = np.unique(column[seen], return_inverse=True)
        counts = np.bincount(places, repeats[seen])
    values = values.astype(float)
    if len(values) < 2:
        middle = values.sum()
        values, counts = middle + np.array([-1, 1]) * max(abs(middle), 1), np.ones(2)
    extremes, at_ends = values[[0, -1]], counts[[0, -1]]
    piled = (at_ends >= 5) & (at_ends > counts[[1, -2]] / 2) & (at_ends > 2 * np.median(counts))
    is_scale = len(values) < 3 or (len(values) <= FEW_LEVELS and counts.sum() >= 2 * len(values))
    held = piled | is_scale | ((extremes == 0) & (at_ends > 1) & (len(values) > FEW_LEVELS))
    if not is_scale:
        inner = slice(int(held[0]), len(values) - int(held[1]))
        values, counts = values[inner], counts[inner]
    middles = np.r_[0, (_PLACES[1:-2] + _PLACES[2:-1]) / 2, 1 - 1e-12]
    totals = counts.cumsum()
    return extremes, held, values[np.searchsorted(totals, middles * totals[-1])], totals[-1]


def _choose_gaps(
    points: np.ndarray, n_rows: np.ndarray, gaps: np.ndarray, priors: np.ndarray
) -> np.ndarray:
    """Return the best of the `gaps`, (d, 2, C), on each side of `points` in [0, 1], (d, M)."""
    weights = np.minimum(n_rows, _MOST_ROWS)[:, None] * np.diff(_PLACES)
    moments = _fit_normals(points, weights, gaps.min(axis=(1, 2)))
    # Both bounds move together first, since one alone may only skew the components.
    scores = _log_likelihoods(points, weights, moments, gaps[:, 0], gaps[:, 1]) + priors.sum(axis=1)
    choices = scores.argmax(axis=1)[:, None].repeat(2, axis=1)
    for side in 0, 1, 0:
        ends = list(np.take_along_axis(gaps, choices[..., None], axis=2).swapaxes(0, 1))
        ends[side] = gaps[:, side]
        scores = _log_likelihoods(points, weights, moments, *np.broadcast_arrays(*ends))
        choices[:, side] = (scores + priors[:, side]).argmax(axis=1)
    return choices


def _by_mixture(densities: np.ndarray) -> np.ndarray:
    """Add up the components, on the last axis but one, of each of the three mixtures."""
    return (np.arange(1, 4)[:, None] == _SIZES).astype(densities.dtype) @ densities + 1e-30


def _fit_normals(points: np.ndarray, weights: np.ndarray, least: np.ndarray) -> np.ndarray:
    """Return the weights, means and variances, (3, d, 6), of mixtures of one to three normals."""
    ranks = np.array([*itertools.chain(*map(range, (1, 2, 3)))])[:, None]
    sets = (_PLACES[:-1] * _SIZES[:, None] // 1 == ranks)[None] * 1.0
    shares = weights / weights.sum(axis=1, keepdims=True)
    powers = shares[..., None] * points[..., None] ** np.arange(3)
    floor = least[:, None] ** 2 + 1e-6
    for _ in range(12):
        mixing, sums, squares = np.moveaxis(sets @ powers, 2, 0)
        means = sums / (mixing := mixing + 1e-12)
        variances = np.maximum(squares / mixing - means**2, floor)
        distances = (points[:, None] - means[..., None]) ** 2 / variances[..., None]
        sets = (mixing / variances**0.5)[..., None] * np.exp(-np.minimum(distances / 2, 60))
        sets /= _by_mixture(sets)[:, _SIZES - 1]
    return np.array([mixing, means, variances])


def _log_likelihoods(
    points: np.ndarray, weights: np.ndarray, moments: np.ndarray, low: np.ndarray, high: np.ndarray
) -> np.ndarray:
    """Score the gaps `low` and `high`, (d, C), by the best mixture of Betas with these moments."""
    mixing, means, variances = moments[:, :, None]
    low, span = low[..., None], (1 + low + high)[..., None]
    centres, unit = (means + low) / span, (points[:, None] + low) / span
    totals = np.maximum(centres * (1 - centres) * span**2 / variances - 1, 0.1)
    a, b = centres * totals, (1 - centres) * totals
    coefficients = np.stack([a - 1, b - 1, np.log(mixing / span) - betaln(a, b)], axis=-1)
    terms = coefficients @ np.stack([np.log(unit), np.log1p(-unit), np.ones_like(unit)], axis=2)
    densities = _by_mixture(np.exp(terms.clip(-60, 60).astype(np.float32)))
    scores = (np.log(densities) @ weights[:, None, :, None])[..., 0]
    return (scores - _COMPONENT_PRICE * np.arange(3)).max(axis=2)
