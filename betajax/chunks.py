"""Data that is read a piece at a time, and what one reading can learn about it."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.linalg.blas import dnrm2

from betajax.cells import HANDFUL, Cells
from betajax.double_precision import needs_double
from betajax.families.base import Family
from betajax.options import new_cells
from betajax.validation import (
    Checked,
    InvalidValueError,
    as_rows,
    as_weights,
    check_rows,
    is_sparse,
)
from betajax.weighting import are_frequencies, check_weight_kind

VALUES_PER_PIECE = 2**20
_LARGE_MAP = 2**22


@dataclasses.dataclass(frozen=True)
class Chunks:
    """Data too large for memory, as a source that can be read again and again. Pass it to `fit`.

    Parameters
    ----------
    source : iterable or callable
        A list or another re-iterable object, or a function that returns a fresh iterator. It yields
        dense arrays of rows, or tuples ``(x, sample_weight)``, and the same rows at every reading.
    """

    source: Iterable[Any] | Callable[[], Iterable[Any]]

    def __post_init__(self) -> None:
        if isinstance(self.source, Iterator):
            raise TypeError("An iterator can be read only once. Pass a function that makes one.")

    def _pieces(self) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
        """Yield the rows and their weights in pieces of bounded size, unchecked."""
        for chunk in self.source() if callable(self.source) else self.source:
            x, weights = chunk if isinstance(chunk, tuple) else (chunk, None)
            if is_sparse(x):
                raise ValueError("Chunks must be dense. Pass a sparse table to fit whole.")
            x = np.asanyarray(x)
            weights = None if weights is None else np.asarray(weights)
            if weights is not None and weights.shape != x.shape[:1]:
                as_weights(weights, x)
            size = max(VALUES_PER_PIECE // max(x[:1].size, 1), 1)
            for first in range(0, len(x), size):
                rows = slice(first, first + size)
                yield x[rows], None if weights is None else weights[rows]

    def needs_double(self, bounds: Any) -> bool:
        """Tell whether JAX would compute in float32, and lose digits that matter."""
        if jax.config.jax_enable_x64:
            return False
        doubles = itertools.takewhile(lambda piece: piece[0].dtype == np.float64, self._pieces())
        return any(needs_double(x, bounds) for x, _ in doubles)

    def read(
        self, family: Family, bounds: Any, like: Any = None
    ) -> Iterator[tuple[np.ndarray, Checked]]:
        """Yield pieces, as recorded and as checked, of the width and dtype of `like`.

        Their weights are float64.
        """
        seen = 0
        for x, weights in self._pieces():
            piece = as_rows(family, x, None if like is None else like.shape[1])
            like = piece[:0] if like is None else like
            piece = piece.astype(like.dtype, copy=False)
            own = np.ones(len(x)) if weights is None else as_weights(weights, piece, exact=True)
            try:
                data = check_rows(family, piece, own, new_cells(piece, bounds))
            except InvalidValueError as error:
                raise error.shifted(seen) from None
            seen += len(piece)
            yield piece, data


def as_chunks(x: Any, sample_weight: Any) -> Chunks | None:
    """Return `x` as chunks if it is that, or a large memory-mapped array."""
    if isinstance(x, np.memmap) and x.size > _LARGE_MAP:
        return Chunks([(x, sample_weight)])
    if isinstance(x, Chunks) and sample_weight is not None:
        raise ValueError("With Chunks, yield each chunk's weights with it: (x, sample_weight).")
    return x if isinstance(x, Chunks) else None


class Survey(NamedTuple):
    """What one reading shows.

    Attributes
    ----------
    rows, weights : (M, ...), (M,)
        A uniform sample of the rows that carry weight, as they were recorded.
    total_weight : float
    unit : float
        The weight that is worth one row.
    frequencies : bool
        Whether the weights count repeated rows.
    extremes : (6, ...)
        Values on the unit scale that settle each column's edge cells, and NaN.
    n_values : (...)
        The number of values in each column, with their repeats.
    has_gaps : bool
    """

    rows: np.ndarray
    weights: np.ndarray
    total_weight: float
    unit: float
    frequencies: bool
    extremes: np.ndarray
    n_values: np.ndarray
    has_gaps: bool

    def find_cells(self, family: Family, cells: Cells, resolution: Any) -> Cells:
        """Return the cells: steps from the sample, and edges from the true extremes."""
        unit = check_rows(family, self.rows, None, cells).x
        repeats = self.weights if self.frequencies else np.ones(len(unit))
        step = family.find_cells(unit, repeats.astype(unit.dtype), cells, resolution).step
        # An extreme that is in the sample too must not look like a repeated one.
        inner = np.where((unit == self.extremes[0]) | (unit == self.extremes[3]), np.nan, unit)
        # Nor must a column look nearly empty because the sample missed its values.
        missed = (self.n_values > HANDFUL) & ((inner == inner).sum(axis=0) < HANDFUL)
        middle = np.where(missed, np.fmax(self.extremes[0], self.extremes[2]), np.nan)
        rows = np.concatenate([self.extremes, inner, [middle] * math.ceil(HANDFUL)])
        return family.find_cells(rows, None, cells, step * cells.span)


def survey(
    chunks: Chunks, family: Family, bounds: Any, seed: np.ndarray, weight_kind: str = "auto"
) -> Survey:
    """Check all the data, and keep a sample and the extremes."""
    check_weight_kind(weight_kind)
    # Salted, so that the sample is independent of data that was simulated from the same seed.
    generator, total, has_gaps = np.random.default_rng([0xBE7A, *seed.ravel()]), 0.0, False
    kept: list[np.ndarray] = []
    extremes: list[np.ndarray] = []
    cutoff, norm, frequencies, n_values = 1.0, 0.0, True, np.zeros(())
    for piece, data in chunks.read(family, bounds):
        weights = data.weights
        total, norm = total + weights.sum(), np.hypot(norm, dnrm2(weights))  # Squares may overflow.
        frequencies = frequencies and bool(are_frequencies(weights, weight_kind))
        has_gaps = has_gaps or bool(np.isnan(data.x).any())
        used = weights > 0
        repeats = weights if frequencies else used
        n_values = n_values + np.einsum("n,n...->...", repeats, data.x == data.x, dtype=float)
        extremes.append(_extremes(data.x[used], (weights < 2) | (not frequencies), used))
        extremes = [_extremes(np.concatenate(extremes))]

        # The rows with the smallest random tickets are a uniform sample, however many follow.
        tickets = generator.random(len(piece))
        new = [array[used & (tickets < cutoff)] for array in (tickets, piece, weights)]
        kept = [np.concatenate(pair) for pair in zip(kept, new, strict=True)] if kept else new
        most = int(np.clip(2**22 // piece[0].size, 1024, 2**16))
        if len(kept[0]) > most:
            cutoff = np.partition(kept[0], most)[most]
            kept = [array[kept[0] < cutoff] for array in kept]
    if total == 0:
        raise ValueError("The chunks have no rows of positive weight.")
    unit = 1.0 if frequencies else norm * (norm / total)
    return Survey(kept[1], kept[2], total, unit, frequencies, extremes[0], n_values, has_gaps)


def _extremes(
    x: np.ndarray, single: np.ndarray | None = None, used: np.ndarray | None = None
) -> np.ndarray:
    """Return, at both ends of each column, the extreme, a copy if it repeats, and the next."""
    repeats = np.ones(len(x)) if single is None else 2.0 - single[used]
    low, high = np.fmin.reduce(x, initial=np.inf), np.fmax.reduce(x, initial=-np.inf)
    inner = np.where((x > low) & (x < high), x, np.nan)
    rows = []
    for extreme, nearest in [(low, np.fmin), (np.where(high > low, high, np.nan), np.fmax)]:
        again = np.tensordot(repeats, x == extreme, 1) >= 2
        rows += [extreme, np.where(again, extreme, np.nan), nearest.reduce(inner, initial=np.nan)]
    table = np.array(rows)
    return np.where(np.isfinite(table), table, np.nan).astype(x.dtype)
