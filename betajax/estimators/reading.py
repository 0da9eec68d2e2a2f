"""scikit-learn's checks of a table's form and column names."""

from typing import Any

import numpy as np
from sklearn.utils import check_array, get_tags
from sklearn.utils.validation import validate_data

from betajax.data.frames import is_frame
from betajax.data.intervals import Intervals


def read_table(estimator: Any, X: Any, *, dtype: Any = None, **options: Any) -> Any:
    """Check a table's form and column names. Its values are left to the family."""
    if isinstance(X, Intervals):
        low = read_table(estimator, X.low, dtype=dtype, **options)
        names, others = (list(getattr(end, "columns", ())) for end in (X.low, X.high))
        if names != others and set(names) == set(others):
            raise ValueError("The limits of Intervals have their columns in different orders.")
        return Intervals(low, check_array(X.high, dtype=low.dtype, ensure_all_finite=False))
    try:
        return validate_data(
            estimator,
            X.astype(float).filled(np.nan) if isinstance(X, np.ma.MaskedArray) else X,
            accept_sparse="csr" if get_tags(estimator).input_tags.sparse else False,
            dtype=dtype or [np.float64, np.float32],
            ensure_all_finite=False,
            **options,
        )
    except ValueError as error:
        if "could not convert string" in str(error):
            error.add_note("For a table with text columns, use TableMixture.")
        raise


def check_frame(estimator: Any, X: Any, reset: bool) -> Any:
    """Return a frame or a 2-D array of any values, after a check of its form and its names."""
    if isinstance(X, np.ma.MaskedArray):
        X = np.where(np.ma.getmaskarray(X), None, X.data.astype(object))  # type: ignore[call-overload]
    if not is_frame(X):
        # NumPy would turn the numbers in a list of mixed rows into text.
        X = check_array(
            X, dtype=object if isinstance(X, list | tuple) else None, ensure_all_finite=False
        )
    elif 0 in X.shape:
        raise ValueError(f"X has no {'rows' if X.shape[0] == 0 else 'columns'}: shape {X.shape}.")
    return validate_data(estimator, X, reset=reset, skip_check_array=True)
