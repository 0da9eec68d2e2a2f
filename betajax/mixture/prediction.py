"""Row-wise answers for tables of any length, in bounded memory and with few compilations."""

import itertools
from typing import Any

import numpy as np

from betajax.data.tables import is_sparse
from betajax.data.validation import InvalidValueError
from betajax.mixture import Mixture
from betajax.mixture.density import score_rows
from betajax.mixture.inputs import read_points, read_recorded
from betajax.mixture.slots import with_spare_slots
from betajax.runtime.fingerprint import count_cores

_VALUES_PER_CHUNK = 2**20


def mixture_in(model: Any) -> Any:
    """Return the mixture of a `FitResult`, `Selection` or estimator, and anything else as it is.

    They are known by their attributes, since their classes lie above most callers in the package.
    """
    if hasattr(model, "get_params"):
        if getattr(model, "mixture_", None) is None:
            name = type(model).__name__
            raise ValueError(f"This {name} has no mixture_. Fit a mixture estimator first.")
        return model.mixture_
    result = getattr(model, "best", model)
    return getattr(result, "mixture", result)


def chunk_rows(x: Any, n_components: int) -> int:
    """Return how many rows of `x` to handle at a time."""
    width = x.nnz / x.shape[0] * n_components if is_sparse(x) else np.prod(x.shape[1:])
    return 2 ** max(int(np.log2(_VALUES_PER_CHUNK / (width + n_components))), 6)


def predict(mixture: Mixture, x: Any, answer: str) -> np.ndarray:
    """Return `score_rows` of a NumPy, memory-mapped or CSR table, chunk by chunk.

    The answer "evidence" is "log_prob" with rounded values read as for the responsibilities.
    """
    read = read_points if answer == "log_prob" else read_recorded
    answer = "log_prob" if answer == "evidence" else answer
    n, size = x.shape[0], chunk_rows(x, mixture.n_components)

    def read_chunk(first: int) -> tuple[Any, ...]:
        try:
            given, batch, flags = read(mixture, x[first : first + size], pad=True)
        except InvalidValueError as error:
            raise error.shifted(first) from None
        return with_spare_slots(given, batch), batch, flags

    result = None
    for firsts in itertools.batched(range(0, n, size), count_cores(), strict=False):
        found = score_rows.in_threads([*map(read_chunk, firsts)], answer=answer)
        for first, scores in zip(firsts, map(np.asarray, found), strict=True):
            rows = min(size, n - first)
            scores = scores[:rows] if scores.ndim == 1 else scores[:rows, : mixture.n_components]
            if result is None:
                result = np.empty((n, *scores.shape[1:]), scores.dtype)
            result[first : first + rows] = scores
    assert result is not None
    return result
