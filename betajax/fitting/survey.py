"""What one reading of chunked data shows: a sample of its rows, and its extremes."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg.blas import dnrm2

from betajax.cells import Cells
from betajax.cells.detection import FEW_VALUES
from betajax.data.batch import Batch
from betajax.data.chunks import Chunks
from betajax.data.validation import InvalidValueError, as_rows, check_rows
from betajax.data.weights import are_frequencies, as_weights, check_weight_kind
from betajax.families.protocols import Encoder
from betajax.fitting.inputs import stated_cells


def read_chunks(
    chunks: Chunks, encoder: Encoder, bounds: Any, resolution: Any, like: Any = None
) -> Iterator[tuple[np.ndarray, Batch]]:
    """Yield pieces, as recorded and as checked, of the width and dtype of `like`.

    Their weights are float64.
    """
    seen = 0
    for x, weights in chunks.pieces():
        piece = as_rows(encoder, x, None if like is None else like.shape[1])
        like = piece[:0] if like is None else like
        piece = piece.astype(like.dtype, copy=False)
        own = np.ones(len(x)) if weights is None else as_weights(weights, piece, exact=True)
        try:
            batch = check_rows(encoder, piece, own, stated_cells(piece, bounds, resolution))
        except InvalidValueError as error:
            raise error.shifted(seen) from None
        seen += len(piece)
        yield piece, batch


class Survey(NamedTuple):
    """What one reading shows."""

    rows: np.ndarray  # A uniform sample of the rows that carry weight, as they were recorded.
    weights: np.ndarray
    total_weight: float
    unit: float  # The weight that is worth one row.
    frequencies: bool  # Whether the weights count repeated rows.
    extremes: np.ndarray  # Six rows on the unit scale, with NaN, that settle the edge cells.
    n_values: np.ndarray  # The number of values in each column, with their repeats.
    has_missing: bool

    def checked(self, encoder: Encoder, bounds: Any, resolution: Any) -> tuple[Any, np.ndarray]:
        """Return the sample on the unit scale, and how often each of its rows was seen."""
        scaled = check_rows(encoder, self.rows, None, stated_cells(self.rows, bounds, resolution)).x
        repeats = self.weights if self.frequencies else np.ones(len(scaled))
        return scaled, repeats.astype(scaled.dtype)

    def find_cells(self, encoder: Encoder, cells: Cells, resolution: Any) -> Cells:
        """Return the cells: steps from the sample, and edges from the true extremes."""
        scaled, repeats = self.checked(encoder, cells.bounds, resolution)
        found = encoder.find_cells(scaled, repeats, cells, resolution)
        scaled = scaled if (filled := encoder.fill_implied(scaled, found)) is None else filled
        # An extreme that is in the sample too must not look like a repeated one.
        inner = np.where(
            (scaled == self.extremes[0]) | (scaled == self.extremes[3]), np.nan, scaled
        )
        # Nor must a column look nearly empty because the sample missed its values.
        missed = (self.n_values > FEW_VALUES) & ((inner == inner).sum(axis=0) < FEW_VALUES)
        middle = np.where(missed, np.fmax(self.extremes[0], self.extremes[2]), np.nan)
        rows = np.concatenate([self.extremes, inner, [middle] * math.ceil(FEW_VALUES)])
        again = encoder.find_cells(rows, None, cells, found.step * cells.span)
        return again._replace(grid=found.grid)


def survey(
    chunks: Chunks,
    encoder: Encoder,
    bounds: Any,
    seed: np.ndarray,
    weight_kind: str = "auto",
    resolution: Any = None,
) -> Survey:
    """Check all the data, and keep a sample and the extremes."""
    check_weight_kind(weight_kind)
    # Salted, so that the sample is independent of data that was simulated from the same seed.
    generator, total, has_missing = np.random.default_rng([0xBE7A, *seed.ravel()]), 0.0, False
    kept: list[np.ndarray] = []
    extremes: list[np.ndarray] = []
    cutoff, norm, frequencies, n_values = 1.0, 0.0, True, np.zeros(())
    for piece, batch in read_chunks(chunks, encoder, bounds, resolution):
        weights = batch.weights
        total, norm = total + weights.sum(), np.hypot(norm, dnrm2(weights))  # Squares may overflow.
        frequencies = frequencies and bool(are_frequencies(weights, weight_kind))
        has_missing = has_missing or bool(np.isnan(batch.x).any())
        used = weights > 0
        repeats = weights if frequencies else used
        n_values = n_values + np.einsum("n,n...->...", repeats, batch.x == batch.x, dtype=float)
        extremes.append(_extremes(batch.x[used], repeats[used]))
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
    return Survey(kept[1], kept[2], total, unit, frequencies, extremes[0], n_values, has_missing)


def _extremes(x: np.ndarray, repeats: np.ndarray | None = None) -> np.ndarray:
    """Return, at both ends of each column, the extreme, a copy if it repeats, and the next."""
    repeats = np.ones(len(x)) if repeats is None else np.where(repeats < 2, 1.0, 2.0)
    low, high = np.fmin.reduce(x, initial=np.inf), np.fmax.reduce(x, initial=-np.inf)
    inner = np.where((x > low) & (x < high), x, np.nan)
    rows = []
    for extreme, nearest in [(low, np.fmin), (np.where(high > low, high, np.nan), np.fmax)]:
        again = np.tensordot(repeats, x == extreme, 1) >= 2
        rows += [extreme, np.where(again, extreme, np.nan), nearest.reduce(inner, initial=np.nan)]
    table = np.array(rows)
    return np.where(np.isfinite(table), table, np.nan).astype(x.dtype)
