"""Cluster, model and classify labelled tables with Beta mixtures and with their peers.

Every model sees the same numbers, and has the same settings on every table: its library's
defaults, but for `COPULA_TOL`.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from sklearn.base import BaseEstimator
from sklearn.cluster import KMeans
from sklearn.exceptions import ConvergenceWarning
from sklearn.feature_selection import SelectorMixin
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import adjusted_rand_score
from sklearn.mixture import GaussianMixture
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from tqdm import tqdm

import betajax as bj
from experiments import report
from experiments.applications import frames

N_FOLDS = 5
N_SEEDS = 10
MAX_COMPONENTS = 4
COPULA_TOL = 0.3
"""The copula's passes are slow, so it stops about where `GaussianMixture` would: 0.001 a row."""

BETA_MIXTURES: dict[str, type] = {
    "Beta": bj.BetaMixture,
    "CopulaBeta": bj.CopulaBetaMixture,
    "MultivariateBeta": bj.MultivariateBetaMixture,
}
GAUSSIAN_MIXTURES: dict[str, Callable[..., Any]] = {
    "Gaussian, diagonal": partial(GaussianMixture, covariance_type="diag"),
    "Gaussian, full": partial(GaussianMixture, covariance_type="full"),
}

CLUSTERING = "Clustering: adjusted Rand index"
ALL_COLUMNS = "Clustering with the redundant columns left in"
LIKELIHOOD = "Held-out log-likelihood per row and column"
ACCURACY = "Classification: accuracy"
CHOICES = f"Components chosen, of 1 to {MAX_COMPONENTS}, by MML / BIC / AIC / ICL"

type Results = dict[str, dict[str, list[Any]]]
"""One table's values by measure and model: one a fold, a seed or a criterion."""
type Finding = tuple[str, str, Any]
"""A measure, a model and a value."""


class Table(NamedTuple):
    """Features, (N, d), with NaN for gaps, and labels, (N,)."""

    x: np.ndarray
    y: np.ndarray


def load(names: Iterable[str], data: Path | None = None) -> dict[str, Table]:
    """Return some of the `frames` as numbers."""
    return {name: as_numbers(frames.load(name, data)) for name in names}


def as_numbers(table: frames.Table) -> Table:
    """Put its rank in place of each letter code."""
    text = table.x.select_dtypes("str")
    ranks = {name: column.rank(method="dense") - 1 for name, column in text.items()}
    return Table(table.x.assign(**ranks).astype(float).to_numpy(), table.y)


class DropRedundant(SelectorMixin, BaseEstimator):
    """Drop each column that a coarse column determines, such as "has any" beside "how many".

    Such a pair is one fact told twice. A mixture that takes them for independent spends its
    components on that, rather than on the clusters. A column is coarse if it has ten rows a value.
    """

    def fit(self, x: np.ndarray, y: Any = None) -> Self:
        """Choose the columns. The labels play no part."""
        codes = [np.unique(column, return_inverse=True)[1] for column in x.T]

        def determines(i: int, j: int) -> bool:
            n_values = codes[i].max() + 1
            n_pairs = len(np.unique(codes[i] * len(x) + codes[j]))
            return i != j and bool(n_pairs == n_values <= len(x) / 10)

        self.kept_ = np.ones(len(codes), bool)
        for j in reversed(range(len(codes))):
            self.kept_[j] = not any(determines(i, j) for i in np.flatnonzero(self.kept_).tolist())
        return self

    def _get_support_mask(self) -> np.ndarray:
        return self.kept_


def unit_scaler() -> Pipeline:
    """Return the preprocessing of all models: fill gaps, map to [0, 1] and drop redundancy."""
    return make_pipeline(SimpleImputer(strategy="median"), MinMaxScaler(clip=True), DropRedundant())


def folds(table: Table) -> Iterator[tuple[Table, Table]]:
    """Yield training and test rows, both scaled by the training rows alone."""
    for train, test in StratifiedKFold(N_FOLDS, shuffle=True, random_state=0).split(*table):
        scaler = unit_scaler().fit(table.x[train])
        yield (
            Table(scaler.transform(table.x[train]), table.y[train]),
            Table(scaler.transform(table.x[test]), table.y[test]),
        )


def dither(
    train: np.ndarray, test: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Spread values over their grid step, so that no model gains from ties, and map into (0, 1).

    The step is the median gap between a column's distinct training values. The training range
    stops 1/N short of the edges, and test values beyond it are moved to its ends.
    """
    gaps = (np.diff(np.unique(column)) for column in train.T)
    steps = np.array([np.median(gap) if len(gap) else 1 for gap in gaps])
    train, test = (x + steps * rng.uniform(-0.5, 0.5, x.shape) for x in (train, test))
    scaler = MinMaxScaler((1 / len(train), 1 - 1 / len(train)), clip=True).fit(train)
    return scaler.transform(train), scaler.transform(test)


def mixtures(table: Table) -> dict[str, Callable[..., Any]]:
    """Return the mixture estimators for a table, by name."""
    padded = {name: _padded(model, len(table.x)) for name, model in BETA_MIXTURES.items()}
    padded["CopulaBeta"] = partial(padded["CopulaBeta"], tol=COPULA_TOL)
    return padded | GAUSSIAN_MIXTURES


def _padded(model: Any, n_rows: int) -> Callable[..., Any]:
    """Add rows of weight zero to every fit, so that folds and classes share one compilation."""

    class Padded(model):
        def fit(self, x: np.ndarray) -> Any:
            rows = np.arange(n_rows)
            return super().fit(x[rows % len(x)], sample_weight=1.0 * (rows < len(x)))

    return Padded


def cluster(table: Table) -> Iterator[Finding]:
    """Cluster the whole table into as many groups as it has classes."""
    n_classes = len(np.unique(table.y))
    x, whole = (steps.fit_transform(table.x) for steps in (unit_scaler(), unit_scaler()[:-1]))

    def agreement(model: Any, rows: np.ndarray) -> float:
        return adjusted_rand_score(table.y, model.fit(rows).predict(rows))

    for name, model in (mixtures(table) | {"k-means": KMeans}).items():
        for seed in range(N_SEEDS):
            estimator = model(n_classes, random_state=seed)
            score = agreement(estimator, x)
            yield CLUSTERING, name, score
            yield (
                ALL_COLUMNS,
                name,
                score if x.shape == whole.shape else agreement(estimator, whole),
            )


def score_held_out(table: Table) -> Iterator[Finding]:
    """Fit as many components as there are classes to dithered rows, and score the other rows."""
    rng, n_classes = np.random.default_rng(0), len(np.unique(table.y))
    for train, test in folds(table):
        seen, unseen = dither(train.x, test.x, rng)
        for name, model in mixtures(table).items():
            score = model(n_classes, random_state=0).fit(seen).score(unseen)
            yield LIKELIHOOD, name, score / seen.shape[1]


def classify(table: Table) -> Iterator[Finding]:
    """Cross-validate one mixture a class, and logistic regression."""
    models: dict[str, Any] = {
        f"{name}, K = {size}": bj.MixtureClassifier(model(size, random_state=0))
        for size in (1, 2)
        for name, model in mixtures(table).items()
    }
    models["logistic regression"] = make_pipeline(StandardScaler(), LogisticRegression())
    for train, test in folds(table):
        for name, classifier in models.items():
            yield ACCURACY, name, classifier.fit(*train).score(*test)


def choose_sizes(table: Table) -> Iterator[Finding]:
    """Find the number of components that each criterion prefers."""
    x, sizes = unit_scaler().fit_transform(table.x), np.arange(1, MAX_COMPONENTS + 1)
    for name in BETA_MIXTURES:
        model = mixtures(table)[name]("auto", max_components=MAX_COMPONENTS, random_state=0)
        sweep = model.fit(x).selection_
        sound = [fit.status != bj.Status.DEGENERATE for fit in sweep.fits]
        for criterion in ("mml", "bic", "aic", "icl"):
            scores = np.where(sound, getattr(sweep.criteria, criterion), np.inf)
            yield CHOICES, name, sizes[scores.argmin()]
    for name, model in GAUSSIAN_MIXTURES.items():
        fits = [model(size, random_state=0).fit(x) for size in sizes]
        bic, aic = sizes[np.argmin([[fit.bic(x), fit.aic(x)] for fit in fits], axis=0)]
        yield from ((CHOICES, name, choice) for choice in ("–", bic, aic, "–"))


def collect(findings: Iterable[Finding]) -> Results:
    """Run the fits. One that warns is named, and scored like the others."""
    results: Results = {}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ConvergenceWarning)
        for measure, model, value in findings:
            results.setdefault(measure, {}).setdefault(model, []).append(value)
            for warning in caught:
                tqdm.write(f"{model}: {warning.message}")
            caught.clear()
    return results


def format_tables(results: Mapping[str, Results]) -> list[str]:
    """Return a Markdown table for each measure, with a row a model and a column a data set."""
    tables = []
    for measure, models in next(iter(results.values())).items():
        rows: list[list[object]] = []
        for model in models:
            values = [found[measure][model] for found in results.values()]
            if measure == CHOICES:
                rows.append([model, *(" / ".join(map(str, choices)) for choices in values)])
            else:
                rows.append([model, *map(report.spread, values), float(np.mean(values))])
        header = ["model", *results] + ["mean"] * (measure != CHOICES)
        tables.append(report.table(measure, header, rows))
    return tables


def draw(results: Mapping[str, Results]) -> Figure:
    """Plot each model's mean and standard deviation, with a panel a measure."""
    measures = [m for m in (CLUSTERING, LIKELIHOOD, ACCURACY) if m in next(iter(results.values()))]
    figure = Figure(figsize=(2 + 4.5 * len(measures), 5), layout="constrained")
    for axes, measure in zip(
        figure.subplots(1, len(measures), squeeze=False)[0], measures, strict=True
    ):
        axes.set_prop_cycle(color=colormaps["tab10" if len(results) <= 10 else "tab20"](range(20)))
        for place, (name, found) in enumerate(results.items()):
            models, values = list(found[measure]), np.array(list(found[measure].values()))
            heights = np.arange(len(models)) + 0.7 * ((place + 0.5) / len(results) - 0.5)
            axes.errorbar(values.mean(1), heights, xerr=values.std(1, ddof=1), fmt="o", label=name)
        axes.set_yticks(range(len(models)), models)
        axes.set_title(measure)
        axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def compare(
    name: str,
    tables: Mapping[str, Table],
    steps: Sequence[Callable[[Table], Iterator[Finding]]] = (
        cluster,
        score_held_out,
        classify,
        choose_sizes,
    ),
) -> dict[str, Results]:
    """Run the comparisons on every table, and write results/`name`.md and .png."""
    results = {}
    for title, table in tables.items():
        findings = (finding for step in steps for finding in step(table))
        results[title] = collect(tqdm(findings, desc=title, unit=" scores"))
    write(name, results)
    return results


def write(name: str, results: Mapping[str, Results]) -> None:
    """Write results/`name`.md and .png."""
    report.write_tables(name, *format_tables(results))
    report.write_figure(name, draw(results))
