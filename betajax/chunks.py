"""Data that is read a piece at a time, and what one reading can learn about it."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from betajax.cells import Cells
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

    def read(
        self, family: Family, bounds: Any, like: Any = None
    ) -> Iterator[tuple[np.ndarray, Checked]]:
        """Yield bounded pieces, as recorded and as checked, of the width and dtype of `like`."""
        seen = 0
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
                piece = as_rows(family, x[rows], None if like is None else like.shape[1])
                like = piece[:0] if like is None else like
                piece = piece.astype(like.dtype, copy=False)
                own = as_weights(None if weights is None else weights[rows], piece)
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
    extremes : (6, ...)
        Values on the unit scale that settle each column's edge cells, and NaN.
    has_gaps : bool
    """

    rows: np.ndarray
    weights: np.ndarray
    total_weight: float
    extremes: np.ndarray
    has_gaps: bool

    def find_cells(self, family: Family, cells: Cells, resolution: Any) -> Cells:
        """Return the cells: steps from the sample, and edges from the true extremes."""
        unit = check_rows(family, self.rows, None, cells).x
        step = family.find_cells(unit, self.weights, cells, resolution).step
        # An extreme that is in the sample too must not look like a repeated one.
        inner = np.where((unit == self.extremes[0]) | (unit == self.extremes[3]), np.nan, unit)
        return family.find_cells(
            np.concatenate([self.extremes, inner]), None, cells, step * cells.span
        )


def survey(chunks: Chunks, family: Family, bounds: Any, seed: np.ndarray) -> Survey:
    """Check all the data, and keep a sample and the extremes."""
    # Salted, so that the sample is independent of data that was simulated from the same seed.
    generator, total, has_gaps = np.random.default_rng([0xBE7A, *seed.ravel()]), 0.0, False
    kept: list[np.ndarray] = []
    extremes: list[np.ndarray] = []
    cutoff = 1.0
    for piece, data in chunks.read(family, bounds):
        weights = np.ones(len(piece), piece.dtype) if data.weights is None else data.weights
        total += weights.sum(dtype=float)
        has_gaps = has_gaps or bool(np.isnan(data.x).any())
        used = weights > 0
        extremes.append(_extremes(data.x[used], (weights == 1) | (weights % 1 != 0), used))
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
    return Survey(kept[1], kept[2], total, extremes[0], has_gaps)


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
