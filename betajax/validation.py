"""The one input check: a clear error for concrete arrays, and a mask for traced ones."""

import numbers
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from betajax.blocks import FILLER, pad_rows, padded_size
from betajax.cells import Cells, Traits, plain_cells
from betajax.families.base import Family, Prior, Rule
from betajax.tracing import AnyArray, is_spread, is_traced, jit_unless_on_host, namespace

MAX_COMPONENTS = 1_000
MAX_PARAMETERS = 10_000_000
"""The limit on components × values in a row."""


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


def as_weights(sample_weight: Any, x: AnyArray, *, need_some: bool = False) -> AnyArray | None:
    """Return the sample weights as an array, or raise `ValueError` if they are invalid."""
    if sample_weight is None:
        return None
    weights = as_floats(sample_weight, x.dtype, keep_spread=is_spread(x))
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
        unit = (x - cells.low) / cells.span
    with np.errstate(invalid="ignore", over="ignore"):
        rules = family.rules(unit, cells) + (
            [] if allowed.edges else family.unclean_rules(unit, cells)
        )
    if xp is np:
        for rule in rules:
            _enforce(rule, x, weights)
        if weights is None or weights.all():
            return Checked(unit, weights, None)
        return Checked(_fill(unit, weights > 0), weights, None)

    sound = ~jnp.any(jnp.stack([r.broken.reshape(len(x), -1).any(axis=1) for r in rules]), axis=0)
    if weights is None:
        return Checked(_fill(unit, sound), None, sound)
    valid = (weights == 0) | (sound & (weights > 0) & jnp.isfinite(weights))
    return Checked(_fill(unit, sound), weights, valid)


def _fill(x: AnyArray, keep: AnyArray) -> AnyArray:
    return namespace(x, keep).where(keep.reshape(-1, *[1] * (x.ndim - 1)), x, FILLER)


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


def new_cells(x: AnyArray, bounds: Any) -> Cells:
    """Return plain cells for the columns of `x`."""
    return plain_cells(x.shape[1:2], x.dtype, bounds)


def as_cells(cells: Any, x: AnyArray) -> Cells:
    """Return the caller's cells in the dtype of `x`, or raise `ValueError`."""
    if not isinstance(cells, Cells) or cells.step.shape != x.shape[1:2]:
        raise ValueError(f"cells must come from find_cells, on data with {x.shape[1]} column(s).")
    return Cells(*(as_floats(part, x.dtype) for part in cells))


def as_log_priors(row_prior: Any, labels: Any, x: AnyArray, n_components: int) -> AnyArray | None:
    """Return the logarithms of each row's factors on the weights, (N, K), or raise `ValueError`."""
    if labels is not None:
        if row_prior is not None:
            raise ValueError("Give labels or row_prior, not both.")
        known = as_floats(labels)
        if known.shape != x.shape[:1] or not (
            is_traced(known) or np.isin(known, range(-1, n_components)).all()
        ):
            raise ValueError(
                f"labels must give each of the {x.shape[0]} rows a component from 0 to "
                f"{n_components - 1}, or -1 where it is unknown."
            )
        row_prior = (known[:, None] == np.arange(n_components)) | (known[:, None] < 0)
    if row_prior is None:
        return None
    factors = as_floats(row_prior, x.dtype)
    if factors.shape != (x.shape[0], n_components):
        raise ValueError(
            f"row_prior must have shape {(x.shape[0], n_components)}; got {factors.shape}."
        )
    if not is_traced(factors) and not (
        ((factors >= 0) & (factors < np.inf)).all() and factors.any(axis=1).all()
    ):
        raise ValueError("row_prior must be finite and ≥ 0, with a positive entry in every row.")
    xp = namespace(factors)
    return xp.where(factors == 0, -np.inf, xp.log(xp.where(factors == 0, 1, factors)))


def as_fixed(fixed: Any, n_components: int) -> AnyArray | None:
    """Return a mask of components, or raise `ValueError`."""
    if fixed is None:
        return None
    mask = namespace(fixed).asarray(fixed)
    if mask.shape != (n_components,) or mask.dtype != bool:
        raise ValueError(f"fixed must be one True or False for each component; got {fixed!r}.")
    return mask


def as_resolution(resolution: Any, x: AnyArray) -> AnyArray | None:
    """Return one rounding step a column, or raise `ValueError`."""
    if resolution is None:
        return None
    steps = as_floats(resolution, x.dtype)
    if steps.shape not in [(), x.shape[1:2]] or not (is_traced(steps) or (steps >= 0).all()):
        raise ValueError(f"resolution must be a step ≥ 0, or one a column; got {resolution!r}.")
    return steps + np.zeros(x.shape[1], x.dtype)


def as_prior(weight_concentration: Any, shape_prior: Any, dtype: Any) -> Prior:
    """Return the priors' parameters, or raise `ValueError`."""
    concentration = as_floats(1 if weight_concentration is None else weight_concentration, dtype)
    gamma = as_floats((0, 0) if shape_prior is None else shape_prior, dtype)
    if concentration.shape or not (is_traced(concentration) or 1 <= concentration < np.inf):
        raise ValueError(
            "weight_concentration_prior must be one number ≥ 1, since the posterior has no mode "
            f"below that; got {weight_concentration!r}."
        )
    proper = shape_prior is None or is_traced(gamma) or ((gamma > 0) & (gamma < np.inf)).all()
    if gamma.shape != (2,) or not proper:
        raise ValueError(f"shape_prior must be a positive pair (shape, rate); got {shape_prior!r}.")
    return Prior(concentration - 1, gamma[0], gamma[1])


def as_total_count(total_count: Any) -> AnyArray | None:
    """Return numbers of trials as an array, or raise `ValueError`."""
    if total_count is None:
        return None
    totals = as_floats(total_count)
    if not is_traced(totals) and not (np.isfinite(totals) & (totals == abs(totals.round()))).all():
        raise ValueError(f"total_count must hold whole numbers ≥ 0; got {total_count!r}.")
    return totals


def check_key(key: Any) -> None:
    """Raise `TypeError` unless this looks like one of JAX's random keys."""
    if not isinstance(key, jax.Array | np.ndarray) or jnp.issubdtype(key.dtype, jnp.floating):
        raise TypeError(
            f"The first argument must be a PRNG key, such as jax.random.key(0); got {type(key)}."
        )


def check_count(name: str, value: Any, least: int) -> int:
    """Return `value` if it is a plain integer of at least `least`, or raise `ValueError`."""
    if isinstance(value, jax.Array | np.ndarray) and not is_traced(value) and value.ndim == 0:
        value = value.item()
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or value < least:
        hint = " Under jit it must be a static argument." if is_traced(value) else ""
        raise ValueError(f"{name} must be an integer ≥ {least}; got {value!r}.{hint}")
    return int(value)


def check_size(n_components: int, x: AnyArray) -> None:
    """Refuse a model that is too large, before any memory goes into it."""
    width = int(np.prod(x.shape[1:]))
    if n_components > MAX_COMPONENTS:
        raise ValueError(f"n_components is {n_components:,}; the limit is {MAX_COMPONENTS:,}.")
    if n_components * width > MAX_PARAMETERS:
        raise ValueError(
            f"{n_components:,} components × {width:,} columns is above the limit of "
            f"{MAX_PARAMETERS:,}. Use fewer of either; if rows are not samples, transpose x."
        )
