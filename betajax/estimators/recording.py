"""How the columns of a frame were recorded, and which of them may be correlated."""

from typing import Any, NamedTuple

import numpy as np

from betajax.cells import Cells
from betajax.cells.detection import STEP_ROWS
from betajax.cells.piles import find_piles
from betajax.cells.ranges import FEW_LEVELS
from betajax.data.blocks import stratified_rows
from betajax.data.frames import Schema
from betajax.data.weights import weigh
from betajax.families import Family
from betajax.fitting.inputs import read_training_rows
from betajax.fitting.options import FitOptions

_HEAVY_AT_BOUND, _HEAVY_INSIDE = 0.1, 0.25
"""The share of a column's values that a pile must hold. A lighter heap, such as people leave on
round numbers, is not worth the column's correlations."""


class Recording(NamedTuple):
    """What is learnt from a frame before any fit."""

    schema: Schema
    cells: Cells
    continuous: np.ndarray  # (d,): the columns for a copula.


def record(
    schema: Schema, family: Family, x: np.ndarray, weighting: dict[str, Any], point_masses: bool
) -> Recording:
    """Find the cells of encoded rows, (N, d), which `family` takes for independent columns."""
    bounds = "data" if schema.numeric.any() else None
    options = FitOptions(family=family, bounds=bounds, point_masses=False, **weighting)
    cells = read_training_rows(family, x, options)[2]
    repeats = weigh(options.sample_weight, x, options.weight_kind).repeats
    picks = stratified_rows(
        np.ones(len(x)) if repeats is None else repeats, np.full(STEP_ROWS, 0.5)
    )
    sample = np.sort(x[picks], axis=0)
    n_values = 1 + (sample[1:] > sample[:-1]).sum(axis=0)
    # A copula would have to integrate over every row's cell in a scale or a piled column.
    continuous = schema.numeric & cells.varies & ((cells.step == 0) | (n_values > FEW_LEVELS))
    if point_masses:
        cells = cells._replace(piles=_heavy_piles(x, repeats, sample, cells, continuous))
    if cells.piles is not None:
        continuous &= ~cells.has_pile.any(axis=1)
    return Recording(schema, cells, continuous & (continuous.sum() > 1))


def _heavy_piles(
    x: np.ndarray, repeats: np.ndarray | None, sample: np.ndarray, cells: Cells, wanted: np.ndarray
) -> np.ndarray | None:
    """Return the `Cells.piles` of the `wanted` columns, given a `sample` with sorted columns."""
    n_seen = np.maximum((sample == sample).sum(axis=0), 1)
    runs = np.ceil(_HEAVY_AT_BOUND * n_seen).astype(int)
    tied = [
        j for j in np.flatnonzero(wanted) if (sample[runs[j] :, j] == sample[: -runs[j], j]).any()
    ]
    if not tied:
        return None
    own = cells.columns(tied)
    least = _HEAVY_AT_BOUND, _HEAVY_INSIDE
    piles = find_piles((x[:, tied] - own.low) / own.span, repeats, own, False, least)
    if piles is None:
        return None
    whole = np.zeros((x.shape[1], *piles.shape[1:]))
    whole[tied] = piles
    return whole
