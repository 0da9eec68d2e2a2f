"""What an estimator remembers of a fit, so that later answers describe the fitted model."""

import zlib
from typing import Any, NamedTuple

import numpy as np

from betajax.data.arguments import as_floats
from betajax.data.intervals import Intervals
from betajax.data.tables import is_sparse

_VALUES_AT_ONCE = 2**20


class Training(NamedTuple):
    """The options of a fit that its criteria and standard errors depend on."""

    model: dict[str, Any]  # The priors, the kind of weights and any fixed components.
    per_row: dict[str, np.ndarray]  # Any sample weights, labels and row priors.
    fingerprint: tuple[Any, ...]  # Identifies the rows to which `per_row` belongs.

    @classmethod
    def of(cls, x: Any, model: dict[str, Any], per_row: dict[str, Any]) -> Training:
        """Copy the options of a fit to the rows `x`."""
        copies = {name: as_floats(values, np.float64).copy() for name, values in per_row.items()}
        return cls(model, copies, _fingerprint(x) if per_row else ())

    def options_for(self, x: Any, sample_weight: Any, same_rows: bool = False) -> dict[str, Any]:
        """Return the options for a question about `x`, which may have to be the `same_rows`."""
        given = {} if sample_weight is None else {"sample_weight": sample_weight}
        found = _fingerprint(x) if self.per_row else ()
        if found == self.fingerprint:
            return self.model | self.per_row | given
        reordered = found[:-1] == self.fingerprint[:-1]
        if (same_rows or reordered) and (lacking := self.per_row.keys() - given.keys()):
            raise ValueError(
                f"The fit used {' and '.join(sorted(lacking))}, but these are not its rows in the "
                "same order. Pass the training rows as they were, or give their sample_weight."
            )
        return self.model | given


def _fingerprint(x: Any) -> tuple[Any, ...]:
    """Return a table's shape, a checksum of its values in any order, and one of their order."""
    x = x.stacked() if isinstance(x, Intervals) else x
    rows = x.sorted_indices().data if is_sparse(x) else x
    total, ordered, size = 0, 0, max(_VALUES_AT_ONCE // max(rows[:1].size, 1), 1)
    for first in range(0, len(rows), size):
        with np.errstate(over="ignore"):
            values = np.array(rows[first : first + size], np.float32, order="C")
        # Without the zeros, a sparse table equals its dense copy.
        bits = np.nan_to_num(values[values != 0], nan=-1).view(np.uint32)
        total, ordered = total + int(bits.sum(dtype=np.uint64)), zlib.crc32(bits.tobytes(), ordered)
    return x.shape, total, ordered
