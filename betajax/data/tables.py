"""Forms of table besides the dense array: sparse ones, and successes with their trials."""

import sys
from typing import Any

import numpy as np

from betajax.data.arguments import as_floats, float_dtype


def is_sparse(x: Any) -> bool:
    """Tell whether `x` is a SciPy sparse table, without paying for the import if it is not."""
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(x)


def as_sparse_floats(x: Any) -> Any:
    """Return a SciPy sparse table as floats in coordinate form, sorted by row."""
    x = x.tocsr().astype(float_dtype(x.dtype))
    x.sum_duplicates()
    return x.tocoo()


def with_failures(successes: np.ndarray, trials: Any) -> np.ndarray:
    """Pair successes, (N, d), with the failures among their `trials`, or raise `ValueError`."""
    if successes.ndim != 2:
        raise ValueError(f"With trials=, x holds successes, (N, d); got shape {successes.shape}.")
    totals = as_floats(trials, np.float64)
    if totals.shape not in [(), successes.shape[:1], (len(successes), 1), successes.shape]:
        raise ValueError(
            f"trials has shape {totals.shape}, but x has shape {successes.shape}. Give one "
            "number, one per row, or one per row and column."
        )
    failures = (totals[:, None] if totals.ndim == 1 else totals) - successes
    if (failures < 0).any():
        row, column = np.argwhere(failures < 0)[0]
        raise ValueError(f"Row {row}, column {column} has more successes than trials.")
    return np.stack([successes, failures], axis=-1, dtype=successes.dtype)
