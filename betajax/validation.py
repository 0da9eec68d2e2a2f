"""The one check of the data: a clear error for concrete arrays, and a mask for traced ones."""

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from betajax.blocks import FILLER, pad_rows, padded_size
from betajax.cells import Cells, Traits
from betajax.families.base import Family, Rule
from betajax.tracing import (
    AnyArray,
    is_spread,
    is_traced,
    jit_unless_on_host,
    namespace,
    where_leading,
)


class InvalidValueError(ValueError):
    """A value, or a row, that the family cannot model."""

    def __init__(self, row: int, column: int | str | None, fault: str) -> None:
        super().__init__(row, column, fault)
        self.row, self.column, self.fault = row, column, fault

    def __str__(self) -> str:
        place = "" if self.column is None else f", column {self.column!r}"
        return f"Row {self.row}{place} {self.fault}"

    def shifted(self, rows: int) -> "InvalidValueError":
        """Return the same error for a table that has `rows` more rows before it."""
        return InvalidValueError(self.row + rows, self.column, self.fault)

    def named(self, names: Sequence[str] | None) -> "InvalidValueError":
        """Return the same error with the column's name for its position."""
        if names is None or not isinstance(self.column, int):
            return self
        return InvalidValueError(self.row, str(names[self.column]), self.fault)


class Checked(NamedTuple):
    """Data that is safe to compute with.

    Attributes
    ----------
    x : (N, ...)
        The rows on the unit scale. Rows that do not count hold a filler.
    weights : (N,) or None
        The sample weights.
    valid : (N,) or None
        Whether each row is valid or has no weight. None if that is certain.
    log_priors : (N, K) or None
        The logarithms of each row's own factors on the mixing weights.
    """

    x: AnyArray
    weights: AnyArray
    valid: AnyArray
    log_priors: AnyArray = None

    def padded(self, multiple: int = 1) -> "Checked":
        """Add rows of weight zero to concrete data, up to one of a few sizes."""
        n = self.x.shape[0]
        size = multiple * padded_size(-(-n // multiple))
        weights = np.zeros(size, self.x.dtype)
        weights[:n] = 1 if self.weights is None else self.weights
        log_priors = None if self.log_priors is None else pad_rows(self.log_priors, size, 0)
        return Checked(pad_rows(self.x, size), weights, None, log_priors)


def as_floats(values: Any, dtype: Any = None, *, keep_spread: bool = False) -> AnyArray:
    """Return a NumPy array, or a tracer, in the dtype that JAX gives `values`, at least float32."""
    if isinstance(values, np.ma.MaskedArray):
        values = values.astype(np.result_type(values, np.float32)).filled(np.nan)
    stays = is_traced(values) or (keep_spread and is_spread(values))
    array = jnp.asarray(values) if stays else np.asarray(values)
    if array.dtype == object and hasattr(values, "astype"):
        array = np.asarray(values.astype(float))  # A frame knows how to turn its own gaps into NaN.
    if array.dtype.kind == "c":
        raise ValueError("Complex data not supported.")
    return array.astype(dtype or _float_dtype(array.dtype), copy=False)


def _float_dtype(dtype: np.dtype) -> np.dtype:
    narrow = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize <= 4
    return jax.dtypes.canonicalize_dtype(np.float32 if narrow else np.float64)


def is_sparse(x: Any) -> bool:
    """Tell whether `x` is a SciPy sparse table, without paying for the import if it is not."""
    return "scipy.sparse" in sys.modules and sys.modules["scipy.sparse"].issparse(x)


def as_rows(
    family: Family, x: Any, n_columns: int | None = None, *, keep_spread: bool = False
) -> AnyArray:
    """Return `x` as floats with one row a sample, or raise `ValueError` if it is misshapen."""
    if not isinstance(family, Family):
        raise TypeError(f"family must be an instance such as betajax.Beta(); got {family!r}.")
    if is_sparse(x):
        if not family.takes_sparse:
            raise ValueError(f"{family} does not take sparse data; pass x.toarray().")
        x = x.tocsr().astype(_float_dtype(x.dtype))
        x.sum_duplicates()
        x = x.tocoo()
    else:
        x = as_floats(x, keep_spread=keep_spread)
        if x.ndim == family.row_rank:
            x = x[:, None]
    if x.ndim != family.row_rank + 1:
        expected = "(N, d)" if family.row_rank == 1 else "(N, d, 2)"
        raise ValueError(f"{family} needs data of shape {expected}; got {x.shape}.")
    if 0 in x.shape[:2]:
        raise ValueError(f"x has no {'rows' if x.shape[0] == 0 else 'columns'}: shape {x.shape}.")
    if n_columns is not None and x.shape[1] != n_columns:
        raise ValueError(
            f"x has {x.shape[1]} column(s), but the mixture has {n_columns}. "
            "Rows are samples: a single one needs shape (1, d)."
        )
    family.check_shape(x.shape)
    return x


def as_weights(
    sample_weight: Any, x: AnyArray, *, need_some: bool = False, exact: bool = False
) -> AnyArray | None:
    """Return the sample weights as an array, or raise `ValueError` if they are invalid.

    They get the dtype of `x`, or with `exact`, float64 if they are on the host.
    """
    if sample_weight is None:
        return None
    on_host = not (is_traced(sample_weight) or is_spread(sample_weight))
    dtype = np.float64 if exact and on_host else x.dtype
    if on_host and dtype == np.float32:
        _check_single_range(as_floats(sample_weight, np.float64))
    weights = as_floats(sample_weight, dtype, keep_spread=is_spread(x))
    if weights.shape != x.shape[:1]:
        raise ValueError(
            f"sample_weight has shape {weights.shape}, but x has {x.shape[0]} rows; "
            "give one weight a row."
        )
    if namespace(weights) is np:
        for broken, fault in [(~np.isfinite(weights), "not finite"), (weights < 0, "negative")]:
            if broken.any():
                row = broken.argmax()
                raise ValueError(f"sample_weight is {fault} in row {row}: {weights[row]:g}.")
        if need_some and not weights.any():
            raise ValueError("Every sample_weight is zero; at least one must be positive.")
    return weights


def _check_single_range(weights: np.ndarray) -> None:
    if 0 < weights.max(initial=0) < 1e-30 or 1e30 < weights.max(initial=0) < np.inf:
        raise ValueError(
            f"The largest sample_weight is {weights.max():g}, and sums on that scale do not fit in "
            "float32. Rescale the weights, or use float64 data."
        )


def check_rows(
    family: Family, x: AnyArray, weights: AnyArray | None, cells: Cells, clean: bool = False
) -> Checked:
    """Check the output of `as_rows` against the family's rules, and scale it to the unit range."""
    if is_sparse(x):
        values = x.data if weights is None else np.where(weights[x.row] > 0, x.data, 0)
        for broken, complaint in family.rules(values, cells):
            if broken.any():
                at = broken.argmax()
                fault = f"holds {values[at]:.15g}, {complaint}"
                raise InvalidValueError(int(x.row[at]), int(x.col[at]), fault)
        return Checked(type(x)((values, x.coords), shape=x.shape), weights, None)
    data = _check_dense(family, x, weights, cells, Traits(edges=not clean))
    if is_spread(x) and not is_traced(data):
        if not data.valid.all():
            _blame_shard(family, x, weights, cells, clean, int(data.valid.argmin()))
        return data._replace(valid=None)
    return data


def _blame_shard(
    family: Family, x: AnyArray, weights: AnyArray, cells: Cells, clean: bool, row: int
) -> None:
    """Fetch the one invalid row of sharded data, and raise its error."""
    one = np.asarray(x[row])[None]
    try:
        check_rows(family, one, None, cells, clean)
    except InvalidValueError as error:
        raise error.shifted(row) from None
    raise ValueError(f"sample_weight is negative or not finite in row {row}: {weights[row]}.")


@jit_unless_on_host
def _check_dense(
    family: Family, x: AnyArray, weights: AnyArray | None, cells: Cells, allowed: Traits
) -> Checked:
    xp = namespace(x, weights, cells)
    unit = x
    if family.row_rank == 1 and (xp is not np or (cells.bounds != (0, 1)).any()):
        cells = cells if xp is np else jax.lax.stop_gradient(cells)
        unit = (x - cells.low[None]) / cells.span[None]
    with np.errstate(invalid="ignore", over="ignore"):
        rules = family.rules(unit, cells) + (
            [] if allowed.edges else family.unclean_rules(unit, cells)
        )
    if xp is np:
        for rule in rules:
            _enforce(rule, x, weights)
        if weights is None or weights.all():
            return Checked(unit, weights, None)
        return Checked(where_leading(weights > 0, unit, FILLER), weights, None)

    sound = ~jnp.any(jnp.stack([r.broken.reshape(len(x), -1).any(axis=1) for r in rules]), axis=0)
    if weights is None:
        return Checked(where_leading(sound, unit, FILLER), None, sound)
    valid = (weights == 0) | (sound & (weights > 0) & jnp.isfinite(weights))
    return Checked(where_leading(sound, unit, FILLER), weights, valid)


def _enforce(rule: Rule, x: np.ndarray, weights: np.ndarray | None) -> None:
    if not rule.broken.any():
        return
    places = np.argwhere(rule.broken if weights is None else (rule.broken.T & (weights > 0)).T)
    if len(places) == 0:
        return
    row, *rest = map(int, places[0])
    if not rest:
        raise InvalidValueError(row, None, f"sums to {x[row].sum():.6g}, {rule.complaint}")
    value = x[row, *rest]
    shown = "NaN" if np.isnan(value) else str(value).removesuffix(".0")
    raise InvalidValueError(row, rest[0], f"holds {shown}, {rule.complaint}")
