"""Formulas, which formulaic evaluates, and their translation into terms that can be saved."""

import ast
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import formulaic
import numpy as np
import pandas as pd

from betajax.estimators.regression.terms import (
    TRANSFORMS,
    Columns,
    Factor,
    Terms,
    complete,
    mentions,
    refuse_new_levels,
)

_OPERATORS = {
    ast.Add: "add",
    ast.Sub: "subtract",
    ast.Mult: "multiply",
    ast.Div: "divide",
    ast.Pow: "power",
}
_QUOTED = re.compile("`([^`]*)`")


class Code(NamedTuple):
    """A design that only formulaic can evaluate, because a term is beyond the `TRANSFORMS`."""

    names: tuple[str, ...]
    spec: Any
    used: list[str]
    levels: dict[str, tuple[Any, ...]]

    def matrix(self, columns: Columns, n_rows: int) -> np.ndarray:
        """Return the design, (N, p)."""
        for name, known in self.levels.items():
            refuse_new_levels(name, complete(name, columns), known)
        frame = _frame(self.used, columns, self.levels, n_rows)
        return np.asarray(self.spec.get_model_matrix(frame), float)


def read_formula(
    formula: str, columns: Columns, levels: Mapping[str, tuple[Any, ...]], n_rows: int
) -> Terms | Code:
    """Learn the design that a right-hand side describes, or raise `ValueError`."""
    try:
        parsed = formulaic.Formula(
            formula.strip().removeprefix("~"),
            _context={"__formulaic_variables_available__": list(columns)},
        )
        if not isinstance(parsed, formulaic.SimpleFormula):
            raise ValueError(f'{formula!r} must be only a right-hand side, such as "x + group".')
        # Its own list of variables leaves out those inside a stateful transform.
        text = " ".join(factor.expr for term in parsed for factor in term.factors)
        used = [name for name in columns if mentions(text, name)]
        frame = _frame(used, columns, levels, n_rows)
        with np.errstate(all="ignore"):  # `finite_matrix` names a term that is not finite.
            matrix = parsed.get_model_matrix(frame, context={}, na_action="ignore")
    except formulaic.errors.FormulaicError as error:
        raise ValueError(f"The formula {formula!r} cannot be evaluated: {error}") from None
    spec, names = matrix.model_spec, tuple(matrix.columns)
    try:
        products = (term.factors for row in spec.structure for term in row.scoped_terms)
        terms = Terms(names, tuple(tuple(_factor(f, spec) for f in each) for each in products))
        # That catches whatever else formulaic can do, such as other contrasts.
        ours = terms.matrix(columns, n_rows)
        if ours.shape == matrix.shape and np.allclose(ours, matrix, 1e-12, 0, equal_nan=True):
            return terms
    except NotImplementedError:
        pass
    coded = {
        name: tuple(state["categories"])
        for text, (_, state) in spec.encoder_state.items()
        for name in columns
        if "categories" in state and re.fullmatch(rf"(C\(`?)?{re.escape(name)}(`?[,)].*)?", text)
    }
    return Code(names, spec, used, coded)


def _frame(
    used: list[str], columns: Columns, levels: Mapping[str, Any], n_rows: int
) -> pd.DataFrame:
    def series(name: str) -> Any:
        values = complete(name, columns)
        if values.dtype == object:
            return pd.Categorical(values, levels.get(name))
        return values

    return pd.DataFrame({name: series(name) for name in used}, range(n_rows))


def _factor(scoped: Any, spec: Any) -> Factor:
    """Translate one of formulaic's factors, or raise `NotImplementedError`."""
    text, state = scoped.factor.expr, spec.encoder_state[scoped.factor.expr][1]
    expression: tuple[Any, ...] = ("column", text)
    if scoped.factor.factor.eval_method.value != "lookup":
        quoted = _QUOTED.findall(text)
        source = _QUOTED.sub(lambda match: f"_{quoted.index(match[1])}", text)
        aliases = {f"_{place}": name for place, name in enumerate(quoted)}
        expression = _translate(ast.parse(source, mode="eval").body, aliases)
    if "categories" not in state:
        return Factor(expression)
    levels = tuple(np.array(state["categories"], object).tolist())
    base = getattr(state["contrasts"].contrasts, "base", None)
    base = base if base in levels else levels[0]
    return Factor(expression, levels, tuple(v for v in levels if v != base or not scoped.reduced))


def _translate(node: ast.expr, aliases: Mapping[str, str]) -> tuple[Any, ...]:
    match node:
        case ast.Name(name):
            return "column", aliases.get(name, name)
        case ast.Constant(int() | float() as value):
            return "number", value
        case ast.UnaryOp(ast.USub(), operand):
            return "negative", _translate(operand, aliases)
        case ast.BinOp(left, operator, right) if type(operator) in _OPERATORS:
            return _OPERATORS[type(operator)], _translate(left, aliases), _translate(right, aliases)
        case ast.Call(ast.Name("I" | "C"), [first, *_]):
            return _translate(first, aliases)
        case ast.Call(ast.Name(name) | ast.Attribute(ast.Name("np"), name), [only], []) if (
            name in TRANSFORMS
        ):
            return name, _translate(only, aliases)
    raise NotImplementedError
