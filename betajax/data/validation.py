"""The one check of the data: a clear error for concrete arrays, and a mask for traced ones."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from betajax.data.arguments import as_floats
from betajax.data.batch import Batch, DataFlags
from betajax.data.blocks import map_with_padding
from betajax.data.intervals import Intervals
from betajax.data.tables import as_sparse_floats, is_sparse
from betajax.runtime.arrays import take, where_leading
from betajax.runtime.compiled import program
from betajax.runtime.tracing import AnyArray, PyTree, is_traced, namespace, to_host


class InvalidValueError(ValueError):
    """A value, or a row, that the family cannot model."""

    def __init__(self, row: int, column: int | str | None, fault: str) -> None:
        super().__init__(row, column, fault)
        self.row, self.column, self.fault = row, column, fault

    def __str__(self) -> str:
        place = "" if self.column is None else f", column {self.column!r}"
        return f"Row {self.row}{place} {self.fault}"

    def shifted(self, rows: int) -> InvalidValueError:
        """Return the same error for a table that has `rows` more rows before it."""
        return InvalidValueError(self.row + rows, self.column, self.fault)

    def named(self, names: Sequence[str] | None) -> InvalidValueError:
        """Return the same error with the column's name for its position."""
        if names is None or not isinstance(self.column, int):
            return self
        return InvalidValueError(self.row, str(names[self.column]), self.fault)


class Rule(NamedTuple):
    """One way in which data can be invalid."""

    broken: AnyArray  # The values at fault, or the rows, (N,), whose sum is.
    complaint: str | Callable[[], str]  # It follows "… holds 3.5, " or "… sums to 3.5, ".
    values: AnyArray = None  # The array that the message quotes, if a row has several.


class RowFormat(Protocol):
    """What the check needs of a family's `Encoder`, which describes these members."""

    @property
    def padding(self) -> PyTree: ...  # noqa: D102
    def arrange(self, x: Any) -> Any: ...  # noqa: D102
    def to_unit_scale(self, x: Any, cells: Any) -> Any: ...  # noqa: D102
    def rules(self, x: Any, cells: Any, flags: DataFlags) -> list[Rule]: ...  # noqa: D102


def as_rows(
    encoder: RowFormat, x: Any, n_columns: int | None = None, *, keep_spread: bool = False
) -> AnyArray:
    """Return `x` as floats with one row per sample, or raise `ValueError` if it is misshapen."""
    if isinstance(x, Intervals):
        x = x.stacked()
    else:
        x = as_sparse_floats(x) if is_sparse(x) else as_floats(x, keep_spread=keep_spread)
    if 0 in x.shape[:2]:
        raise ValueError(f"x has no {'rows' if x.shape[0] == 0 else 'columns'}: shape {x.shape}.")
    x = encoder.arrange(x)
    if n_columns is not None and x.shape[1] != n_columns:
        raise ValueError(
            f"x has {x.shape[1]} column(s), but the mixture has {n_columns}. "
            "Rows are samples: a single one needs shape (1, d)."
        )
    return x


def check_rows(
    encoder: RowFormat, x: AnyArray, weights: AnyArray | None, cells: PyTree, clean: bool = False
) -> Batch:
    """Check the output of `as_rows` against the family's rules, and map it to the unit scale."""
    allowed = DataFlags(edges=not clean, missing=not clean)
    if is_sparse(x):
        values = x.data if weights is None else np.where(weights[x.row] > 0, x.data, 0)
        for rule in encoder.rules(values, cells, allowed):
            if rule.broken.any():
                at = rule.broken.argmax()
                fault = f"holds {values[at]:.15g}, {_complaint(rule)}"
                raise InvalidValueError(int(x.row[at]), int(x.col[at]), fault)
        return Batch(type(x)((values, x.coords), shape=x.shape), weights)
    if namespace(x, weights, cells) is np:
        return _raise_if_invalid(encoder, x, weights, cells, allowed)
    batch = _mask_invalid(encoder, x, weights, cells, allowed)
    if is_traced(batch):
        return batch
    # The rows lie on several devices, so only an invalid one is fetched.
    if not batch.valid.all():
        row = int(batch.valid.argmin())
        try:
            _raise_if_invalid(encoder, take(to_host(take(x, row)), None), None, cells, allowed)
        except InvalidValueError as error:
            raise error.shifted(row) from None
        raise ValueError(f"sample_weight is negative or not finite in row {row}.")
    return batch._replace(valid=None)


def _raise_if_invalid(
    encoder: RowFormat, x: AnyArray, weights: AnyArray | None, cells: PyTree, allowed: DataFlags
) -> Batch:
    with np.errstate(invalid="ignore", over="ignore"):
        scaled = encoder.to_unit_scale(x, cells)
        for rule in encoder.rules(scaled, cells, allowed):
            _enforce(rule, x if rule.values is None else rule.values, weights)
    if weights is None or weights.all():
        return Batch(scaled, weights)
    return Batch(_pad_unless(weights > 0, scaled, encoder.padding), weights)


@program
def _mask_invalid(
    encoder: RowFormat, x: AnyArray, weights: AnyArray | None, cells: PyTree, allowed: DataFlags
) -> Batch:
    cells = jax.lax.stop_gradient(cells)
    scaled = encoder.to_unit_scale(x, cells)
    broken = [rule.broken.reshape(x.shape[0], -1) for rule in encoder.rules(scaled, cells, allowed)]
    valid = sound = ~jnp.stack([mask.any(axis=1) for mask in broken]).any(axis=0)
    if weights is not None:
        valid = (weights == 0) | (sound & (weights > 0) & jnp.isfinite(weights))
    return Batch(_pad_unless(sound, scaled, encoder.padding), weights, valid)


def _pad_unless(keep: AnyArray, x: PyTree, padding: PyTree) -> PyTree:
    return map_with_padding(functools.partial(where_leading, keep), x, padding)


def _complaint(rule: Rule) -> str:
    return rule.complaint if isinstance(rule.complaint, str) else rule.complaint()


def _enforce(rule: Rule, x: np.ndarray, weights: np.ndarray | None) -> None:
    if not rule.broken.any():
        return
    places = np.argwhere(rule.broken if weights is None else (rule.broken.T & (weights > 0)).T)
    if len(places) == 0:
        return
    row, *rest = map(int, places[0])
    if not rest:
        raise InvalidValueError(row, None, f"sums to {np.nansum(x[row]):.6g}, {_complaint(rule)}")
    value = x[row, *rest]
    shown = "NaN" if np.isnan(value) else str(value).removesuffix(".0")
    raise InvalidValueError(row, rest[0], f"holds {shown}, {_complaint(rule)}")
