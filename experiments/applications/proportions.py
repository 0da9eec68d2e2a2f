"""Regressions on real responses with exact zeros and ones, beside a fractional logit.

Run ``python -m experiments.applications.proportions [data folder]``. The data are those of Glätzle-
Rützler, Sutter and Zeileis (2015), of kidsdata.org, and of Andrew and Underwood (1993).
"""

from pathlib import Path

import formulaic
import jax
import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import KFold

import betajax as bj
from experiments import report
from experiments.applications import frames

TABLES = {
    "LossAversion": (
        "proportions/LossAversion.csv",
        "invest",
        1,
        "grade * (arrangement + age) + male",
    ),
    "AlcoholUse": ("regression/AlcoholUse.csv", "Percentage", 1, "C(Grade) + Days + Gender"),
    "algae cover": ("regression/algae_cover.csv", "ALGAE", 100, "TREAT"),
}
"""Each file, its response, that response's upper bound, and the formula of the mean."""


def fractional_logit(x: np.ndarray, y: np.ndarray) -> LogisticRegression:
    """Fit a logistic regression in which each row is a success with the weight y."""
    model = LogisticRegression(alpha=0, fit_intercept=False, solver="newton-cholesky")
    return model.fit(np.r_[x, x], np.repeat([1, 0], len(y)), np.r_[y, 1 - y])


def shares_at_bounds(result: bj.Regression, design: np.ndarray) -> np.ndarray:
    """Return the mean probabilities of the lowest and of the highest cell."""
    ends = np.array([result.cells.width[0, 0], 1 - result.cells.width[0, 1]])
    with jax.enable_x64():
        below = jax.jit(jax.vmap(bj.cdf, (0, None)))(result.mixtures(design), ends)
    return abs(np.asarray(below).mean(axis=0) - [0, 1])


def compare(table: pd.DataFrame, y: np.ndarray, formula: str) -> list[object]:
    """Return the observed and fitted shares of zeros and ones, and a ratio of squared errors."""
    design = np.asarray(formulaic.model_matrix(formula, table), float)
    model, errors = bj.BetaRegression(mean=formula, random_state=0), np.zeros(2)
    fitted = shares_at_bounds(model.fit(table, y).result_, design)
    for train, test in KFold(5, shuffle=True, random_state=0).split(y):
        # Weights of zero keep one compilation for all the folds.
        ours = model.fit(table, y, np.isin(np.arange(len(y)), train)).predict(table)[test]
        theirs = fractional_logit(design[train], y[train]).predict_proba(design[test])[:, 1]
        errors += ((np.array([ours, theirs]) - y[test]) ** 2).sum(axis=1)
    shares = (f"{np.mean(y == bound):.1%}, {fitted[bound]:.1%}" for bound in (0, 1))
    return [*shares, float(errors[0] / errors[1])]


def main(data: Path | None = None) -> None:
    """Write results/proportions.md."""
    rows = []
    for name, (path, response, top, formula) in TABLES.items():
        table, y = frames.read_table(report.data_path(path, data), response)
        rows.append([name, *compare(table, y / top, formula)])
    header = ["table", "zeros: observed, fitted", "ones", "squared error over a fractional logit's"]
    report.write_tables("proportions", report.table("Five folds", header, rows))


if __name__ == "__main__":
    report.run(main, __doc__)
