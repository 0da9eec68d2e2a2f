"""The terms of a design as plain data, and the matrix that they make of a table's columns.

A term holds no text to execute, so it can be saved and loaded. An expression is a tuple: a name
from `TRANSFORMS` with its arguments, ``("column", name)`` or ``("number", value)``.
"""

import functools
import itertools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from betajax.inference.regression.fit import MAX_COEFFICIENTS

_FUNCTIONS = np.abs, np.exp, np.log, np.log10, np.log1p, np.log2, np.sqrt
_ARITHMETIC = np.add, np.subtract, np.multiply, np.divide, np.power, np.negative
TRANSFORMS: dict[str, np.ufunc] = {
    each.__name__.replace("absolute", "abs"): each for each in (*_FUNCTIONS, *_ARITHMETIC)
}

type Columns = Mapping[str, np.ndarray]
"""Floats or, for categories, objects, by name."""


class Factor(NamedTuple):
    """An `expression`. A categorical one has `levels`, of which those `shown` get a column."""

    expression: tuple[Any, ...]
    levels: tuple[Any, ...] | None = None
    shown: tuple[Any, ...] | None = None


class Terms(NamedTuple):
    """The `names` of a design's columns, and its `products` of factors. An empty one is 1."""

    names: tuple[str, ...]
    products: tuple[tuple[Factor, ...], ...]

    def matrix(self, columns: Columns, n_rows: int) -> np.ndarray:
        """Return the design, (N, p)."""
        rows: list[np.ndarray] = []
        one = [[np.ones(())]]
        for factors in self.products:
            # The first factor's levels vary fastest.
            coded = [_encode(factor, columns) for factor in factors][::-1]
            rows += (functools.reduce(np.multiply, v) for v in itertools.product(*coded or one))
        return np.array([np.broadcast_to(row, n_rows) for row in rows], float).T


INTERCEPT = Terms(("Intercept",), ((),))


def every_column(columns: Columns, levels: Mapping[str, tuple[Any, ...]]) -> Terms:
    """Return an intercept and each column. A categorical one has its first level as the base."""
    names, products = [*INTERCEPT.names], [*INTERCEPT.products]
    for name in columns:
        known = levels.get(name)
        if known is not None and len(known) > MAX_COEFFICIENTS:
            raise ValueError(
                f"Column {name!r} has {len(known):,} levels, too many for a covariate."
            )
        names += [name] if known is None else [f"{name}[T.{level}]" for level in known[1:]]
        products.append((Factor(("column", name), known, known and known[1:]),))
    return Terms(tuple(names), tuple(products))


def mentions(formula: str, name: str) -> bool:
    """Tell whether a formula may use this column, by name or by the dot that stands for all."""
    pieces = formula.split("`")  # Every second piece is a quoted name.
    # A dot goes on with a longer name, unless it calls a method.
    whole = rf"(?<![\w.]){re.escape(name)}(?!\w|\.\w+\b(?!\())|(?<![\w.])\.(?![\w.])"
    return name in pieces[1::2] or bool(re.search(whole, " ".join(pieces[::2])))


def complete(name: str, columns: Columns) -> np.ndarray:
    """Return a column, or raise `ValueError` if a value is missing or infinite."""
    values = columns[name]
    lacking = values == None if values.dtype == object else ~np.isfinite(values)  # noqa: E711
    if lacking.any():
        raise ValueError(
            f"Row {lacking.argmax()}, column {name!r} is missing (NaN) or infinite, which a "
            "covariate cannot be. Drop the row, or fill the value in."
        )
    return values


def finite_matrix(design: Any, columns: Columns, n_rows: int) -> np.ndarray:
    """Return a design's matrix, or raise `ValueError` with a term that is not finite."""
    matrix = design.matrix(columns, n_rows)
    if not np.isfinite(matrix).all():
        row, term = np.argwhere(~np.isfinite(matrix))[0]
        raise ValueError(
            f"In row {row}, the term {design.names[term]!r} is {matrix[row, term]}, but covariates "
            "must be finite. Drop the row, or change the term."
        )
    return matrix


def refuse_new_levels(name: Any, values: np.ndarray, levels: Any) -> None:
    """Raise `ValueError` if there is a value that is not among the `levels` of the fit."""
    if new := set(values.tolist()) - set(levels):
        raise ValueError(
            f"Column {name!r} holds the level {min(new, key=str)!r}, which the fit has not seen, "
            "so it has no coefficient."
        )


def _evaluate(expression: tuple[Any, ...], columns: Columns) -> Any:
    name, *arguments = expression
    if name == "column":
        return complete(arguments[0], columns)
    if name == "number":
        return np.float64(arguments[0])
    if name not in TRANSFORMS or len(arguments) != TRANSFORMS[name].nin:
        raise ValueError(f"A term has the unknown transform {name!r}.")
    with np.errstate(all="ignore"):  # The check of the design names a value that is not finite.
        return TRANSFORMS[name](*(_evaluate(each, columns) for each in arguments))


def _encode(factor: Factor, columns: Columns) -> list[np.ndarray]:
    values = _evaluate(factor.expression, columns)
    if factor.levels is None:
        if values.dtype == object:
            raise ValueError(f"Column {factor.expression[-1]!r} held numbers in the fit.")
        return [values]
    refuse_new_levels(factor.expression[-1], values, factor.levels)
    return [1.0 * (values == level) for level in factor.shown or ()]
