"""Data frames as they come: the kind of each column, and the floats that stand for its values."""

import datetime
import numbers
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import narwhals.stable.v2 as nw
import numpy as np

_KINDS = ("categorical", "numeric")
_DATE = re.compile(r"\s*(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})(\s|T|$)")
_IDENTIFIER = re.compile(r"(?i:(^|[\W_])id)$|[a-z]I[Dd]$")
_TIMES = datetime.date, datetime.time, np.datetime64

type Name = str | int


class _Column(NamedTuple):
    """A column's `values`: floats if its type is numeric, and otherwise objects or None."""

    name: Name
    values: np.ndarray
    declared: bool = False  # Whether its type says that it holds categories.


class Schema(NamedTuple):
    """The columns of a table: their `names`, and the `categories` of those that are not numeric.

    A column without any value has the one category None.
    """

    names: tuple[Name, ...]
    categories: tuple[tuple[Any, ...] | None, ...]
    library: str | None  # That of the training frame, or None for an array.

    @classmethod
    def of(cls, table: Any, kinds: Mapping[Name, str] | None, most: int) -> Schema:
        """Learn a frame or a 2-D array, whose columns may have at `most` so many categories."""
        columns = list(_columns(table))
        names, kinds = tuple(column.name for column in columns), dict(kinds or {})
        for name, kind in kinds.items():
            if name not in names or kind not in _KINDS:
                raise ValueError(
                    f"kinds must give columns of the table one of {_KINDS}; got {name!r}: {kind!r}."
                )
        categories = tuple(_categories(each, kinds.get(each.name), most) for each in columns)
        library = nw.get_native_namespace(table).__name__ if is_frame(table) else None
        return cls(names, categories, library)

    @property
    def numeric(self) -> np.ndarray:
        """Whether each column is numeric."""
        return np.array([known is None for known in self.categories])

    def encode(self, table: Any, unseen: float) -> np.ndarray:
        """Return floats, (N, d): codes for categories, `unseen` for new ones, NaN if missing."""
        x = np.empty((len(self.names), table.shape[0]))
        for row, column, known in zip(x, _columns(table), self.categories, strict=True):
            row[:] = _as_numbers(column) if known is None else _as_codes(column, known, unseen)
        return np.ascontiguousarray(x.T)

    def decode(self, x: np.ndarray) -> Any:
        """Return the table that complete rows of floats stand for, in the training form."""
        columns = [
            column if known is None else np.array(known, object)[column.astype(int)]
            for column, known in zip(x.T, self.categories, strict=True)
        ]
        if self.library is not None:
            named = {k: v.tolist() for k, v in zip(self.names, columns, strict=True)}
            return nw.from_dict(named, backend=self.library).to_native()  # type: ignore[arg-type]
        table = np.column_stack(columns)
        numeric = all(map(_is_number, (v for known in self.categories for v in known or ())))
        return table.astype(float) if numeric else table


def is_frame(table: Any) -> bool:
    """Tell whether this is a data frame of a library that narwhals reads."""
    return nw.dependencies.is_into_dataframe(table)


def only_columns(table: Any, wanted: Callable[[str], Any]) -> Any:
    """Keep a frame's columns whose names are `wanted`, if it has any. An array stays as it is."""
    names = nw.from_native(table, eager_only=True).columns if is_frame(table) else []
    others = [name for name in names if isinstance(name, str) and not wanted(name)]
    return nw.from_native(table).drop(others).to_native() if 0 < len(others) < len(names) else table


def read_covariates(table: Any) -> tuple[dict[str, np.ndarray], dict[str, tuple[Any, ...]]]:
    """Return each column by name, as floats or objects, and the levels of those with objects.

    An array's columns are x0, x1, …. Levels are sorted, unless the column's type orders them.
    """
    columns, levels = {}, {}
    for column in _columns(table):
        name = str(column.name) if is_frame(table) else f"x{column.name}"
        columns[name] = column.values
        if column.values.dtype != object:
            continue
        seen = _distinct(column)
        if column.declared:
            order = _as_levels(nw.from_native(table)[column.name].cat.get_categories())  # type: ignore[index]
            levels[name] = tuple(sorted(seen, key=order.index))
        elif any(isinstance(value, str) for value in seen):
            levels[name] = tuple(seen)
        else:
            columns[name] = _as_numbers(column)
    return columns, levels


def _columns(table: Any) -> Iterator[_Column]:
    if not is_frame(table):
        for j, values in enumerate(table.T):
            if values.dtype.kind in "iuf":
                yield _Column(j, values.astype(float))
            elif values.dtype.kind == "M":
                raise _refusal(j, "dates")
            else:
                yield _Column(j, _objects([None if _is_missing(v) else v for v in values.tolist()]))
        return
    for series in nw.from_native(table, eager_only=True).iter_columns():
        if series.dtype.is_numeric():
            yield _Column(series.name, series.cast(nw.Float64).to_numpy())
        elif series.dtype.is_temporal():
            raise _refusal(series.name, "dates or times")
        else:
            declared = series.dtype in (nw.Categorical, nw.Enum)
            values = _objects(_as_levels(series) if declared else series.to_list())
            values[series.is_null().to_numpy()] = None
            # Polars numbers the values of a Categorical as they come, which is no order.
            unordered = series.dtype == nw.Categorical and series.implementation.is_polars()
            yield _Column(series.name, values, declared and not unordered)


def _as_levels(series: Any) -> list[Any]:
    """Return declared categories as a list, in which others, such as intervals, become text."""
    return [
        v if isinstance(v, str | numbers.Number | np.bool_) else str(v) for v in series.to_list()
    ]


def _objects(values: Sequence[Any]) -> np.ndarray:
    return np.fromiter(values, object, len(values))


def _is_missing(value: Any) -> bool:
    """Tell NaN, and the missing value of pandas, whose comparisons are missing too."""
    return (value == value) not in {True}


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Number) and not isinstance(value, bool | complex)


def _distinct(column: _Column) -> list[Any]:
    """Return the values that occur as plain Python ones, or raise an error for any other."""
    if column.values.dtype != object:
        values = np.unique(column.values[column.values == column.values]).tolist()
        return [int(value) if value.is_integer() else value for value in values]
    for kind in set(map(type, column.values)):
        if issubclass(kind, _TIMES):
            raise _refusal(column.name, "dates or times")
        if not issubclass(kind, str | numbers.Number | np.bool_ | None):
            raise TypeError(
                f"Column {column.name!r} holds a {kind.__name__}, but each value of this argument "
                "must be a string, a Boolean or a number."
            )
    plain = (v.item() if isinstance(v, np.generic) else v for v in set(column.values) - {None})
    return sorted(plain, key=lambda value: (isinstance(value, str), value))


def _categories(column: _Column, kind: str | None, most: int) -> tuple[Any, ...] | None:
    """Return a column's categories, or None if it is numeric. `kind` is the user's word."""
    if kind == "numeric":
        return None
    if kind is None and column.values.dtype != object:
        return _two_values(column.name, column.values)
    values = _distinct(column)
    if kind is None and not column.declared:
        if all(map(_is_number, values)):
            return _two_values(column.name, _as_numbers(column))
        n_values, n_rows = len(values), np.count_nonzero(column.values != None)  # noqa: E711
        if all(isinstance(value, str) and _DATE.match(value) for value in values):
            raise _refusal(column.name, "dates")
        if n_values > max(n_rows / 2, 20) or n_values == n_rows >= 8:
            example = f"{n_values:,} different values in {n_rows:,} rows, such as {values[-1]!r}"
            raise _refusal(column.name, f"identifiers, free text or numbers as text ({example})")
    if len(values) > most:
        raise ValueError(
            f"Column {column.name!r} has {len(values):,} categories, and the limit is {most:,}. "
            "Drop it, or merge its rare categories."
        )
    return tuple(values) or (None,)


def _two_values(name: Name, values: np.ndarray) -> tuple[Any, ...] | None:
    """Return a numeric column's values if it has at most two, which say all that a Beta could."""
    values = values[values == values]
    if np.isinf(values).any():
        return None  # The check of the rows names the place.
    n, low, high = len(values), values.min(initial=np.inf), values.max(initial=-np.inf)
    if ((values == low) | (values == high)).all():
        return tuple(_distinct(_Column(name, values))) or (None,)
    # So many whole measurements in so short a range would repeat.
    suspect = (n >= 30 and high - low < 2 * n) or (n >= 8 and _IDENTIFIER.search(str(name)))
    if suspect and (values == values.round()).all() and len(np.unique(values)) == n:
        raise _refusal(name, "identifiers (whole numbers that never repeat)")
    return None


def _refusal(name: Name, what: str) -> ValueError:
    return ValueError(
        f"Column {name!r} holds {what}, which cannot be modelled as they are. Drop the column, "
        "turn it into numbers or categories, or name its kind in TableMixture's kinds=."
    )


def _as_numbers(column: _Column) -> np.ndarray:
    try:
        return column.values.astype(float, copy=False)
    except ValueError as error:
        raise ValueError(f"Column {column.name!r} must hold numbers: {error}.") from None


def _as_codes(column: _Column, known: tuple[Any, ...], unseen: float) -> np.ndarray:
    codes = {value: code for code, value in enumerate(known)} | {None: np.nan}
    if column.values.dtype == object:
        values, places = column.values, slice(None)
    else:
        values, places = np.unique(column.values, return_inverse=True)  # type: ignore[assignment]
        values = np.where(values == values, values.astype(object), None)  # type: ignore[call-overload]
    found = np.fromiter((codes.get(value, unseen) for value in values), float, len(values))[places]
    given = column.values[found == unseen]
    is_text = {isinstance(value, str) for value in known if value is not None}
    if len(given) and len(is_text) == 1 and isinstance(given[0], str) not in is_text:
        raise ValueError(
            f"Column {column.name!r} holds {given[:1].tolist()[0]!r}, but its categories were of "
            f"another type, such as {known[0]!r}. Convert the column."
        )
    return found
