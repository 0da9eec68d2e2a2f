"""Data that is read a piece at a time."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import numpy as np

from betajax.data.precision import needs_double
from betajax.data.tables import is_sparse
from betajax.data.weights import as_weights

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

    def pieces(self) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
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
        doubles = itertools.takewhile(lambda piece: piece[0].dtype == np.float64, self.pieces())
        return any(needs_double(x, bounds) for x, _ in doubles)


def as_chunks(x: Any, sample_weight: Any) -> Chunks | None:
    """Return `x` as chunks if it is that, or a large memory-mapped array."""
    if isinstance(x, np.memmap) and x.size > _LARGE_MAP:
        return Chunks([(x, sample_weight)])
    if isinstance(x, Chunks) and sample_weight is not None:
        raise ValueError("With Chunks, yield each chunk's weights with it: (x, sample_weight).")
    return x if isinstance(x, Chunks) else None
