"""Values that are known only to lie between two limits."""

import dataclasses
from typing import Any, NoReturn

import jax
import numpy as np

from betajax.data.arguments import as_floats
from betajax.runtime.tracing import AnyArray, namespace


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Intervals:
    """Data known only to lie in intervals, such as unequal bins. It goes wherever `x` goes.

    An interval counts with its probability. A value whose limits are equal is an ordinary value,
    and one whose limits are both NaN is missing. `Beta` and `CopulaBeta` take intervals.

    Parameters
    ----------
    low, high : array_like or DataFrame, shape (N, d) or (N,)
        The limits of each value, within the bounds.

    Examples
    --------
    >>> import jax, betajax as bj
    >>> bins = bj.Intervals([0, 0.1, 0.5], [0.1, 0.5, 1])
    >>> result = bj.fit(jax.random.key(0), bins, 1, sample_weight=[19, 56, 25])
    >>> [round(float(shape), 1) for shape in result.mixture.params.ravel()]
    [1.0, 2.0]
    """

    low: Any
    high: Any

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of either limit."""
        return np.shape(self.low)

    @property
    def dtype(self) -> np.dtype:
        """The common dtype of the limits."""
        return np.result_type(*(np.asarray(end[:0]) for end in (self.low, self.high)))

    @property
    def columns(self) -> Any:
        """The names of the columns, if the limits are frames."""
        return self.low.columns

    def stacked(self) -> AnyArray:
        """Return floats with the two limits on a last axis, or raise `ValueError`."""
        ends = as_floats(self.low), as_floats(self.high)
        if ends[0].shape != ends[1].shape or ends[0].ndim not in (1, 2):
            raise ValueError(
                "The limits of Intervals must have the same shape, (N, d) or (N,); got "
                f"{ends[0].shape} and {ends[1].shape}."
            )
        dtype = max(end.dtype for end in ends)
        return namespace(ends).stack([end.astype(dtype) for end in ends], axis=-1)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Intervals:
        return Intervals(*(_take_rows(end, rows) for end in (self.low, self.high)))

    def __array__(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError("This function needs values, and cannot take Intervals.")


def _take_rows(end: Any, rows: Any) -> Any:
    if hasattr(end, "iloc"):
        return end.iloc[rows[0] if isinstance(rows, tuple) and rows[1:] == (...,) else rows]
    return (end if hasattr(end, "shape") else np.asarray(end))[rows]
