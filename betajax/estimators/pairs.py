"""What the estimators for counts share."""

from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from betajax.data.tables import is_sparse, with_failures
from betajax.data.validation import as_rows, check_rows
from betajax.estimators.base import MixtureEstimator
from betajax.mixture.thresholds import states


class CountEstimator(MixtureEstimator):
    """Turns counts into proportions where a question is about those."""

    def states(self, X: ArrayLike, **layout: Any) -> np.ndarray:
        """Return the state of each count's share of its trials, (N, d). See `betajax.states`."""
        with self._reading(X, layout) as x:
            encoder, rows = self.family.encoder, x.toarray() if is_sparse(x) else x
            checked = check_rows(encoder, as_rows(encoder, rows), None, self.mixture_.cells)
        shares = encoder.proportions(checked.x)[0]
        return self._ask(states, shares)


class PairsEstimator(CountEstimator):
    """Reads pairs of counts, a flat table of them, or successes with ``trials=``."""

    _allows_3d = True
    _input_tags: ClassVar = {"allow_nan": True}

    __metadata_request__fit: ClassVar = {"trials": None}
    __metadata_request__partial_fit: ClassVar = {"trials": None}
    __metadata_request__predict: ClassVar = {"trials": None}
    __metadata_request__predict_proba: ClassVar = {"trials": None}
    __metadata_request__score: ClassVar = {"trials": None}

    def _table(self, X: Any, reset: bool, dtype: Any, trials: Any = None) -> Any:
        if reset:
            self._had_trials = trials is not None
        if self._had_trials != (trials is not None):
            raise ValueError(
                "This estimator was fitted on successes and trials=, so give trials= here too."
                if self._had_trials
                else "This estimator was fitted on successes and failures, so it takes no trials=."
            )
        if trials is None:
            return super()._table(X, reset, dtype)
        successes = np.asarray(X)[:, None] if np.ndim(X) == 1 else X
        return with_failures(super()._table(successes, reset, dtype), trials)

    def _column_names(self) -> list[str] | None:
        names = super()._column_names()
        return names if names is None or self._had_trials else names[::2]

    def _rows(self, table: Any) -> Any:
        if table.ndim != 2:
            return table
        if table.shape[1] % 2:
            raise ValueError(
                f"{type(self).__name__} needs columns in pairs of successes and failures; "
                f"got {table.shape[1]} feature(s)."
            )
        return table.reshape(len(table), -1, 2)
